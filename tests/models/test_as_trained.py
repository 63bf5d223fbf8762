"""The size and the score that a checkpoint recorded, and the other files that supply a size."""

import csv
import json

import pytest
import torch

import tfexport
from tests.support import networks, trained
from tests.support.paths import STORED
from tfexport import BadInput
from tfexport.artifact.reading import read_artifact
from tfexport.commands import bench, bench_cases
from tfexport.core.options import Size
from tfexport.core.sources import ModelSource
from tfexport.models.loading import load_model
from tfexport.models.yolo.checkpoint import read_checkpoint

TINY = STORED / "tiny.pt"  # trained at 96
SCALES = STORED / "artifacts" / "tiny-64x96-int8.calib.json"


def load(path):
    return load_model(ModelSource.parse(path))


def resaved(path, source=TINY, **changes):
    content = read_checkpoint(source.read_bytes(), source.name)[1]
    torch.save({**content, **changes}, path)
    return path


@pytest.fixture
def built_for(monkeypatch):
    """The size and batch of each model that a benchmark asks for. Nothing is built."""
    asked = []

    def from_model(name, job, *_):
        asked.append((name, str(job.options.size), job.options.batch))
        stored = read_artifact(STORED / "artifacts" / "tiny-64x96-fp16.onnx")
        return [bench_cases.from_artifact(name, stored, None, "cpu", print)]

    monkeypatch.setattr(bench, "from_model", from_model)
    return asked


def test_a_detector_is_built_at_its_training_size(cli, tmp_path):
    taken = tmp_path / "artifacts" / "tiny-640x640-fp16.onnx"  # in the way only of a build at 640
    taken.parent.mkdir()
    taken.touch()
    assert "tiny-96x96-fp16.onnx" in cli("export", TINY).stdout
    assert tfexport.export_onnx(TINY, source_size="1080x1920").record.contract.size == Size(64, 96)


def test_a_classifier_is_built_at_its_training_size_and_knows_its_top_1(tmp_path):
    last = trained.classifier_from_ultralytics(tmp_path, imgsz=50)
    contract = tfexport.export_onnx(last, out=tmp_path).record.contract
    assert (contract.size, contract.format) == (Size(64, 64), 1)
    with (tmp_path / "run" / "results.csv").open() as file:
        top_1 = float(list(csv.DictReader(file))[-1]["metrics/accuracy_top1"])
    assert top_1 > 0 and load(last).recorded_score == pytest.approx(100 * top_1, abs=0.01)


@pytest.mark.parametrize(
    ("saved", "size"),
    [
        ({"train_args": {"imgsz": 100}}, "128x128"),
        ({"train_args": {"imgsz": [160]}}, "160x160"),
        ({"train_args": {"imgsz": [70, 160]}}, "96x160"),
        ({"train_args": {"imgsz": 160.0}}, "160x160"),
        ({"opt": {"imgsz": 416}}, "416x416"),
        ({}, "640x640"),
    ],
)
def test_each_way_to_record_a_size(tmp_path, saved, size):
    assert str(load(networks.save(networks.tiny(), tmp_path / "m.pt", **saved)).usual_size) == size


def test_a_size_is_rounded_to_the_models_own_stride(tmp_path):
    changes = {"backbone": [[-1, 1, "Conv", [8, 3, 2]]] * 6, "head": [[[4, 5], 1, "Detect", ["nc"]]]}
    path = networks.save(networks.tiny(**changes), tmp_path / "p6.pt", train_args={"imgsz": 96})
    assert load(path).usual_size == Size(128, 128)


def test_a_recorded_size_that_is_none_matters_only_as_the_default(tmp_path):
    path = resaved(tmp_path / "m.pt", train_args={"imgsz": "large"})
    with pytest.raises(BadInput, match=r"(?s)records 'large' as its training size.*--imgsz"):
        tfexport.export_onnx(path, out=tmp_path)
    assert load(path).channels == 3


def test_the_recorded_score_is_of_the_saved_weights(tmp_path):
    assert load(TINY).recorded_score == pytest.approx(71.55)
    measured = {"metrics/mAP50-95(B)": 0.5, "metrics/mAP50-95(M)": 0.3, "fitness": 0.8}
    for changes, score in [
        ({"train_metrics": measured}, 50),
        ({"train_metrics": {**measured, "fitness": None}}, None),
        ({"train_metrics": measured, "optimizer": {}, "train_args": {"val": False}}, None),
        ({"train_metrics": {"metrics/mAP50-95(B)": float("nan")}}, None),
        ({"train_metrics": None, "best_fitness": 0.5}, None),
    ]:
        assert load(resaved(tmp_path / "m.pt", **changes)).recorded_score == score


def test_a_calibration_file_supplies_its_size_and_batch(tmp_path, monkeypatch, built_for):
    assert tfexport.export_onnx(TINY, precision="int8", calib=SCALES, out=tmp_path).onnx.name == "tiny-64x96-int8.onnx"
    batched = tmp_path / "b4.calib.json"
    batched.write_text(json.dumps({**json.loads(SCALES.read_text()), "input_shape": [4, 64, 96, 3]}))
    with pytest.raises(BadInput, match="--batch 4, not --int8 --imgsz 64x96 --batch 1"):
        tfexport.export_onnx(TINY, precision="int8", calib=batched, batch=1, out=tmp_path)
    tfexport.benchmark([TINY], precisions=["int8"], calib=batched, seconds=0, device="cpu")
    assert built_for == [("tiny", "64x96", 4)]


def test_bench_builds_all_models_at_the_largest_training_size_and_says_so(cli, tmp_path, built_for):
    wide = resaved(tmp_path / "wide.pt", train_args={"imgsz": 128})
    text = " ".join(cli("bench", TINY, wide, "yolo11n", "--seconds", 0, "--device", "cpu").stdout.split())
    assert built_for == [(name, "128x128", 1) for name in ("tiny", "wide", "yolo11n")]
    assert "built at 128x128, so that times compare, but tiny was trained at 96x96." in text


def test_a_baseline_supplies_its_size(cli, tmp_path, built_for):
    options = [TINY, "--seconds", 0, "--device", "cpu"]
    cli("bench", *options, "--report", "first.json")
    result = cli("bench", *options, "--baseline", "first.json", "--max-slowdown", "100000%")
    assert built_for == [("tiny", "96x96", 1), ("tiny", "64x96", 1)]  # the stand-in's rows are at 64x96
    assert result.exit_code == 0 and "as in the baseline" in result.stdout


def test_a_model_and_an_artifact_of_one_name_have_rows_of_their_own(tmp_path, built_for):
    (tmp_path / "tiny.onnx").write_bytes((STORED / "artifacts" / "tiny-64x96-fp16.onnx").read_bytes())
    rows = tfexport.benchmark([TINY, tmp_path / "tiny.onnx"], sizes=["64x96"], seconds=0, device="cpu").rows
    assert len({row.key for row in rows}) == 2


def test_an_option_at_its_default_cannot_contradict_an_onnx_file(cli, tmp_path):
    options = {"source_size": "48x64", "letterbox_in_graph": True, "batch": 4, "nms": True, "optimize": False}
    path = tfexport.export_onnx(TINY, imgsz=64, out=tmp_path, **options).onnx
    for name, default in {"batch": 1, "nms": False, "optimize": True, "letterbox_in_graph": False}.items():
        with pytest.raises(BadInput, match=f"its {name.replace('_', ' ')} cannot be set"):
            tfexport.build(path, out=tmp_path, device="cpu", **{name: default})
    for words in (["--batch", 1], ["--optimize"]):
        assert f"its {words[0][2:]} cannot be set" in cli("build", path, *words).stderr
    assert cli("build", path, "--batch", 4, "--no-optimize", "--device", "cpu").exit_code == 0
