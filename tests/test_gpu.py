"""What only a card can show: `pytest -m gpu`, or `make gpu-check`. Nothing here needs TensorRT-RTX."""

import contextlib
import functools
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

import tfexport
from tests.support import trained
from tests.support.videos import write_video
from tfexport import BadInput, Detector, Unavailable
from tfexport.core.images import find_files, read_image
from tfexport.core.installation.imports import onnxruntime_crash
from tfexport.engines.toolchain import choose_toolchain
from tfexport.runtime import compatibility, cuda, gpus, tensorrt
from tfexport.runtime.loading import open_artifact

pytestmark = pytest.mark.gpu
needs_torch = pytest.mark.skipif("not torch.cuda.is_available()", reason="this PyTorch cannot use the GPU")
needs_onnxruntime = pytest.mark.skipif(bool(onnxruntime_crash()), reason="ONNX Runtime crashes on this machine")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """For a kind of head: a checkpoint that finds generated shapes, their images, and a way to build it here."""
    folder = tmp_path_factory.mktemp("trained")

    @functools.cache
    def make(kind="detect"):
        model, images = trained.trained(kind, folder), trained.validation_images(kind, folder)
        imgsz = 96 if kind == "classify" else (64, 96)

        def build(**options):
            artifact = tfexport.build(model, **{"imgsz": imgsz, "out": tmp_path_factory.mktemp("gpu"), **options})
            assert artifact.record.engine.check, artifact.record.engine.not_executed
            return artifact

        frames = [cv2.resize(read_image(it), (96, 64)) for it in find_files(images)[:7]]
        return SimpleNamespace(model=model, images=images, frames=frames, build=build)

    return make


@pytest.fixture(scope="module")
def built(case):
    return case().build()


@pytest.fixture
def frames(case):
    return case().frames


@pytest.fixture
def standard():
    if choose_toolchain().library.flavour != "tensorrt":
        pytest.skip("needs standard TensorRT")


@pytest.fixture
def upload():
    """Puts an array on the GPU without PyTorch."""
    with cuda.using(0), contextlib.closing(cuda.Stream()) as stream:

        def on_gpu(array):
            stream.upload(address := stream.allocate(array.nbytes), array)
            stream.synchronize()
            return SimpleNamespace(__cuda_array_interface__={**array.__array_interface__, "data": (address, False)})

        yield on_gpu


def assert_equal(found, expected):
    """For one engine, reached in two ways."""
    assert sum(map(len, expected))
    for one, other in zip(found, expected, strict=True):
        for field in ("xyxy", "confidence", "class_id"):
            np.testing.assert_array_equal(getattr(one, field), getattr(other, field))


def assert_finds(found, expected, pixels=1):
    """For two runtimes, whose rounding may swap near ties and move a box across `conf`."""
    sure = [it.above(0.5) for it in expected]
    errors = [
        np.abs(one.xyxy - box).max(axis=1).min(initial=np.inf)
        for one, other in zip(found, sure, strict=True)
        for box in other.xyxy
    ]
    assert len(errors) >= 3 and np.mean(np.less(errors, pixels)) >= 0.8, errors
    assert abs(sum(map(len, found)) - sum(map(len, expected))) <= 2


def assert_verifies(artifact, subject):
    check = tfexport.verify(artifact.engine, subject.model, data=subject.images).check
    assert not check.failures, check.complaint
    assert "TensorRT" in check.executed and check["reference boxes"] >= 20


def test_default_model_runs_and_fuses(tmp_path):
    engine = tfexport.build(out=tmp_path).record.engine
    assert engine.check.images == 2
    assert [it.fused for it in engine.attentions] == [True] * 3


@pytest.mark.parametrize("name", ["yolo11n", "yolo11n-transformer"])
def test_engines_agree_with_pytorch(data, tmp_path, name):
    artifact = tfexport.build(data / "models" / f"{name}.pt", data=data / "coco" / "data.yaml", out=tmp_path)
    assert artifact.record.engine.check["agreement"] >= 99


@pytest.mark.parametrize("kind", trained.KINDS)
def test_each_head(case, kind):
    assert_verifies(case(kind).build(), case(kind))


@pytest.mark.parametrize("precision", ["fp32", "int8", "fp8"])
def test_each_precision(case, precision):
    capability, flavour = gpus.choose(0).capability, choose_toolchain().library.flavour
    if (precision == "fp8" and capability < 89) or (precision, capability, flavour) == ("int8", 75, "rtx"):
        pytest.skip(f"no {precision.upper()} on this GPU")
    artifact = case().build(precision=precision, calib=None if precision == "fp32" else case().images)
    assert_verifies(artifact, case())
    if precision != "fp32":
        assert artifact.record.engine.kernels.eight_bit and artifact.record.engine.speed.milliseconds > 0


def test_tune_writes_a_checked_engine(case, tmp_path):
    tuned = tfexport.tune(case().model, data=case().images, imgsz="64x96", out=tmp_path)
    assert tuned.on_gpu and tuned.artifact.record.engine.check and tuned.chosen.latency_ms <= tuned.plain.latency_ms
    assert any(it.aux_streams == 0 and it.latency_ms for it in tuned.candidates)


def test_qat_trains_on_the_gpu(case, tmp_path):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch cannot use this GPU")
    options = {"imgsz": "64x96", "precision": "int8", "calib": case().images, "qat": True}
    training = tfexport.export_onnx(case().model, out=tmp_path, **options).record.onnx.quantization.training
    assert training.device == str(gpus.choose(0)) and training.error_left < 1.5


@pytest.mark.parametrize("kind", ["detect", "yolo26"])
def test_nms_in_the_engine_is_the_hosts(case, kind):
    artifact, frames = case(kind).build(nms=True, batch=2), case(kind).frames
    with open_artifact(artifact.engine) as runner:
        runner.input[:] = frames[:2]
        outputs = runner.run()
        assert outputs["count"].any() and not outputs["overflow"].any()
    with Detector(artifact.engine) as detector:
        assert "without a CUDA graph" not in detector.backend
        assert_finds(detector(frames), detector(frames, max_det=299), pixels=0.01)  # other options go to the host


@needs_onnxruntime
def test_whole_frames_on_the_gpu(case, frames, upload):
    artifact = case().build(imgsz=96, source_size="270x480", letterbox_in_graph=True, nms=True, batch=2)
    whole = [cv2.resize(frame, (480, 270)) for frame in frames]
    with Detector(artifact.engine) as detector, Detector(artifact.onnx, "cpu") as reference:
        expected = detector(whole)
        assert_finds(expected, reference(whole), pixels=5)  # a pixel of the network's
        assert_equal(detector([upload(it) for it in whole]), expected)
        assert_equal(detector([whole[0], upload(whole[1])]), expected[:2])


@pytest.mark.parametrize("layout", ["ultralytics", "deepstream"])
def test_other_layouts(standard, case, frames, upload, layout):
    artifact = case().build(layout=layout)
    assert_verifies(artifact, case())
    with Detector(artifact.engine) as detector, pytest.raises(BadInput, match="native layout"):
        detector(upload(frames[0]))


@needs_torch
def test_ultralytics_loads_its_engine(standard, case, frames):
    from ultralytics import YOLO

    engine = case().build(layout="ultralytics").engine
    model = YOLO(str(engine))
    theirs = [SimpleNamespace(xyxy=model(it, iou=0.7, verbose=False)[0].boxes.xyxy.cpu().numpy()) for it in frames]
    with Detector(engine) as detector:
        for ours, other in zip(detector(frames), theirs, strict=True):
            np.testing.assert_allclose(np.sort(ours.xyxy, axis=0), np.sort(other.xyxy, axis=0), atol=1)
    assert sum(len(it.xyxy) for it in theirs)


def test_a_set_of_sizes(case, frames, tmp_path):
    paths = [it.engine for it in tfexport.build_set(case().model, imgsz=["64x96", "96x64"], out=tmp_path)]
    mixed = [np.rot90(frame, index % 2).copy() for index, frame in enumerate(frames)]
    with Detector(paths) as both, Detector(paths[0]) as wide, Detector(paths[1]) as tall:
        assert_equal(list(both.stream(mixed)), [(wide, tall)[index % 2](it) for index, it in enumerate(mixed)])


def test_a_lone_onnx_file_builds(built, case, tmp_path):
    artifact = tfexport.build(shutil.copy(built.onnx, tmp_path), data=case().images, out=tmp_path / "engines")
    assert "CPU" in artifact.record.engine.check.reference
    assert_verifies(artifact, case())


@pytest.mark.parametrize("option", ["hardware_compatible", "version_compatible"])
def test_compatible_builds(standard, case, option):
    capability = gpus.choose(0).capability
    if option == "hardware_compatible" and (capability < tensorrt.AMPERE or capability in tensorrt.JETSONS):
        pytest.skip("needs an Ampere or newer GPU that is no Jetson")
    try:
        artifact = case().build(**{option: True})
    except Unavailable as error:
        if "lean runtime" not in error.cause:
            raise
        pytest.skip(error.remedy)
    assert_verifies(artifact, case())


def test_both_tensorrts_in_one_process(standard, built, case, frames):
    try:
        tensorrt.load("rtx")
    except Unavailable:
        pytest.skip("needs TensorRT-RTX")
    if (capability := gpus.choose(0).capability) not in tensorrt.RTX_TARGETS:
        pytest.skip("TensorRT-RTX does not support this GPU")
    other = case().build(builder="rtx", target=f"sm{capability}")
    with Detector(built.engine) as one, Detector(other.engine) as two:
        assert two.backend.startswith("TensorRT-RTX") and one.backend != two.backend
        assert_finds(two(frames), one(frames))


def test_graph_and_plain_enqueue_agree(built, frames, monkeypatch):
    with Detector(built.engine) as graph:
        expected = graph(frames)
        assert "without a CUDA graph" not in graph.backend
    monkeypatch.setattr(cuda.Stream, "capture", lambda stream, work: None)
    with Detector(built.engine) as plain:
        assert_equal(plain(frames), expected)


def test_threads_mix_host_and_gpu_frames(built, frames, upload):
    on_gpu = [upload(it) for it in frames]
    with Detector(built.engine) as detector, ThreadPoolExecutor(6) as threads:
        expected = [detector(it) for it in frames]
        assert_equal(list(threads.map(detector, (on_gpu + frames) * 5)), expected * 10)


@needs_torch
def test_torch_may_synchronize_while_a_stream_starts(built, frames):
    with Detector(built.engine) as detector:
        for _ in detector.stream(frames * 20):
            torch.cuda.synchronize()
        assert_equal(list(detector.stream(frames)), [detector(it) for it in frames])


@needs_torch
def test_a_torch_frame_that_is_still_being_written(built, frames):
    with Detector(built.engine) as detector, torch.cuda.stream(torch.cuda.Stream()):
        for frame in frames:
            source, busy = torch.from_numpy(frame).cuda(), torch.rand(4096, 4096, device="cuda")
            target = torch.zeros_like(source)
            for _ in range(5):
                busy @ busy
            found = detector(target.copy_(source))
            np.testing.assert_array_equal(found.xyxy, detector(frame).xyxy)


def test_pycuda_frames_in_their_own_context(built, frames):
    pycuda = pytest.importorskip("pycuda.driver")
    from pycuda import gpuarray

    pycuda.init()
    context = pycuda.Device(0).make_context()
    try:
        with Detector(built.engine) as detector:
            assert_equal([detector(gpuarray.to_gpu(it)) for it in frames], detector(frames))
        assert (gpuarray.to_gpu(frames[0]).get() == frames[0]).all()
    finally:
        context.pop()


@needs_torch
def test_closing_returns_the_memory(built, frames):
    def cycle():
        with Detector(built.engine) as detector:
            detector(frames)
        return torch.cuda.mem_get_info()[0]

    free = [cycle() for _ in range(12)]
    assert free[1] - free[-1] < 8 * 2**20


@needs_onnxruntime
def test_onnx_uses_cuda(built, frames):
    if fault := compatibility.onnxruntime_fault(gpus.choose(0)):
        pytest.skip(fault.cause)
    with Detector(built.onnx, 0) as detector, Detector(built.onnx, "cpu") as reference:
        assert "CUDA on" in detector.backend
        assert_finds(detector(frames), reference(frames))


def test_video_on_the_gpu_gives_the_cpus_results(built, frames, tmp_path):
    video = write_video(tmp_path / "a.mp4", [cv2.resize(it, (640, 480)) for it in frames] * 4)
    with Detector(built.engine) as detector:
        ours, plain = (
            tfexport.predict(detector, video, gpu_video=it, out=tmp_path / str(it), keep_results=True)
            for it in (True, False)
        )
    assert ours.results == plain.results and not ours.unreadable
    assert cv2.VideoCapture(str(tmp_path / "True" / "a.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == ours.frames
    if ours.decoders != ["h264 on NVDEC"] or ours.encoders != ["h264_nvenc"]:
        pytest.skip(f"this machine used {ours.decoders} and {ours.encoders}")
