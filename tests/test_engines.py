import json
from types import SimpleNamespace

import pytest

import tfexport
from tests.fake_gpu import FakeGpu
from tfexport import BadInput, CheckFailed, Unavailable
from tfexport.engines import builder, kernels, toolchain
from tfexport.files import read_cache, write_cache
from tfexport.runtime import gpus, tensorrt


@pytest.fixture
def machine(monkeypatch):
    """Describe a machine to the code that chooses a toolchain. Nothing is built with it."""

    def describe(capability=None, standard=None):
        rtx = tensorrt.load("rtx")
        monkeypatch.setattr(gpus, "present", lambda: [gpus.Gpu(0, "Card", capability)] if capability else [])
        monkeypatch.setattr(toolchain, "find_spec", lambda name: standard)
        other = SimpleNamespace(flavour="tensorrt", version=standard, title=f"TensorRT {standard}")
        monkeypatch.setattr(tensorrt, "load", {"rtx": rtx, "tensorrt": other}.get)

    return describe


@pytest.mark.parametrize(
    ("capability", "standard", "options", "tag"),
    [
        (None, None, {}, ""),
        (None, "11.4.0", {}, ""),
        (89, None, {}, ""),
        (75, None, {}, "-sm75"),
        (90, "10.3.0", {}, "-trt-sm90"),
        (89, "11.4.0", {"builder": "rtx"}, ""),
        (90, "11.4.0", {"target": "8.9,sm_86"}, "-sm86-sm89"),
        (90, None, {"builder": "rtx"}, ""),
    ],
)
def test_choice(machine, capability, standard, options, tag):
    machine(capability, standard)
    assert toolchain.choose_toolchain(**options).tag == tag


@pytest.mark.parametrize(
    ("capability", "standard", "options", "error", "message"),
    [
        (90, None, {}, Unavailable, "pip install 'tensorrt>=10.3'"),
        (None, "11.4.0", {"builder": "tensorrt"}, Unavailable, "--builder rtx"),
        (89, "8.6.1", {}, Unavailable, "older than 10.3"),
        (89, "11.4.0", {"builder": "tensorrt", "target": "sm86"}, BadInput, "only for this GPU"),
    ],
)
def test_refusals(machine, capability, standard, options, error, message):
    machine(capability, standard)
    with pytest.raises(error, match=message):
        toolchain.choose_toolchain(**options)


def test_targets_reach_the_builder_and_progress_is_shown(artifact):
    steps = []
    plans = {
        builder.build_engine(
            artifact.onnx.read_bytes(), toolchain.choose_toolchain("rtx", target), lambda *step: steps.append(step)
        ).plan[:64]
        for target in ("sm75", "sm86,sm89", "portable")
    }
    assert len(plans) == 3
    assert any(len(step) == 3 for step in steps)


def test_interrupt_stops_the_builder(artifact):
    def impatient(stage, done=0, total=None):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        builder.build_engine(artifact.onnx.read_bytes(), toolchain.choose_toolchain("rtx"), impatient)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # TensorRT-RTX has the same calls, as no-ops
def test_timing_cache_is_reused_and_a_damaged_one_replaced():
    chosen = toolchain.choose_toolchain("rtx")
    library = chosen.library
    config = library.trt.Builder(library.logger).create_builder_config()
    name = builder._timings_name(chosen)
    write_cache(name, b"damaged")
    write_cache(name, bytes(builder._attach_timings(config, chosen).serialize()))
    assert bytes(builder._attach_timings(config, chosen).serialize()) == read_cache(name) != b"damaged"


def test_unfused_attention_is_reported(checkpoint, tmp_path):
    built = tfexport.build(checkpoint, imgsz=64, precision="fp32", out=tmp_path, builder="rtx", device="cpu")
    assert [it.fused for it in built.record.engine.attentions] == [False]


def test_inspector_json_of_standard_tensorrt():
    tensor = {"Dimensions": [1, 8, 4], "Format/Datatype": "Channel major FP16 format where channel % 8 == 0"}
    layers = [
        {"Name": "_gemm_mha_v2", "Inputs": [tensor], "Outputs": [tensor], "Metadata": "[ONNX Layer: m.1/Softmax_2]"},
        {"Name": "reshape", "LayerType": "NoOp"},
    ]
    (kernel,) = kernels.from_inspector(json.dumps({"Layers": layers}))
    assert (kernel.traffic, kernel.nodes) == (128, ("m.1/Softmax_2",))


def test_engine_is_checked_where_it_can_run(artifact, checkpoint, tmp_path, monkeypatch):
    gpu = FakeGpu(monkeypatch, artifact.onnx)
    options = {"imgsz": (96, 128), "out": tmp_path, "builder": "rtx"}
    assert "RTX 4090" in tfexport.build(checkpoint, **options).record.engine.check.executed
    assert "not for this machine" in tfexport.build(checkpoint, target="sm86", **options).record.engine.not_executed
    right = gpu.session.run
    gpu.session.run = lambda *arguments: [right(*arguments)[0] * 0.5]
    with pytest.raises(CheckFailed, match="RTX 4090"):
        tfexport.build(checkpoint, **options)
