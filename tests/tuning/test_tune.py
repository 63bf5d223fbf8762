"""`tune`, as a user runs it. Which candidate is fastest is the machine's answer, so no test depends on that."""

import json
import shlex
import shutil
from pathlib import Path

import onnx
import pytest

import tfexport
from tests.support.fake_gpu import FakeGpu
from tests.support.paths import STORED
from tfexport import shapes
from tfexport.bench import latency
from tfexport.calib import engine, narrowing, quantize
from tfexport.data.datasets import load_dataset
from tfexport.reports import tuning
from tfexport.reports.formats import as_text
from tfexport.tuning import halves, trials, workshop

MODEL = STORED / "tiny.pt"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return shapes.generate(tmp_path_factory.mktemp("shapes"), train=8, val=24)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for module, name in (
        (trials, "SECONDS"),
        (engine, "_SECONDS"),
        (latency, "_WARM_UP_SECONDS"),
        (latency, "_TURN_SECONDS"),
    ):
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(latency, "_RESAMPLES", 20)


def test_on_a_cpu_it_writes_one_artifact_a_chart_and_the_command(cli, data, tmp_path):
    model = shutil.copy(MODEL, tmp_path / "<my> $model.pt")
    document = json.loads(cli("tune", model, "--data", data, "--imgsz", 96, "--device", "cpu", "--json").stdout)
    rows, chosen, files = document["candidates"], document["chosen"], document["files"]
    (plain,) = (it for it in rows if it["plain"])
    assert (document["metric"], document["goal"]["max_loss"], document["images"]) == ("mAP", 1, [12, 12])
    assert max(chosen["loss"], chosen["confirmed_loss"]) <= 1 and chosen["latency_ms"] <= plain["latency_ms"]
    assert not plain["optimize"] and {"fp16", "fp32"} == {it["precision"] for it in rows}
    assert all(it["latency_ms"] is None for it in rows if (it["loss"] or 0) > 1) and document["builds"] < len(rows)
    written = sorted(
        it.name.partition("-fp")[2][2:].removeprefix("-unoptimized") for it in tmp_path.glob("artifacts/*")
    )
    assert written == ["", ".json", ".onnx", ".tune.html", ".tune.svg"] and files["engine"] is None  # and the lock
    page = Path(files["report"]).read_text()
    assert (
        "this answer is for this CPU" in page
        and "<my>" not in page
        and "&lt;my&gt;" in Path(files["chart"]).read_text()
    )
    graph = onnx.load(files["onnx"]).graph
    Path(files["onnx"]).unlink()
    assert cli(*shlex.split(document["command"])[1:]).exit_code == 0 and onnx.load(files["onnx"]).graph == graph


def test_it_stops_at_its_time_limit_and_resumes(data, tmp_path, monkeypatch):
    options, exported = {"data": data.parent / "images" / "val", "imgsz": "64x96", "out": tmp_path, "device": "cpu"}, []
    first = tfexport.tune(MODEL, time_limit="1us", precisions=["fp16"], **options)
    assert first.chosen.plain and not first.complete and (first.metric, first.goal.max_loss) == ("agreement", 5)
    assert "The same command goes on" in as_text(tuning.write_beside_artifact(first))
    measure = trials.Judge.score
    monkeypatch.setattr(trials.Judge, "score", lambda *given: exported.append(given[3]) or measure(*given))
    second = tfexport.tune(MODEL, precisions=["fp16"], **options)
    assert second.complete and second.resumed and exported and "tiny 64x96 FP16" not in exported
    assert not list(tmp_path.glob(".tfexport-tune*"))


def test_on_a_gpu_it_tries_int8_and_the_builders_options_and_writes_the_timed_engine(cli, data, tmp_path, monkeypatch):
    FakeGpu(monkeypatch)
    built, calibrated, calibrate = [], [], quantize.calibrate

    def open_plan(plan, *given):
        runner = tfexport.runtime.loading.open_plan(plan, *given)
        built.append(plan)
        runner.record = given[2]
        return runner

    monkeypatch.setattr(narrowing, "narrow", lambda *_: {})
    monkeypatch.setattr(quantize, "calibrate", lambda *given: calibrated.append(given[2]) or calibrate(*given))
    monkeypatch.setattr(workshop, "open_plan", open_plan)
    monkeypatch.setattr(latency, "_turn", lambda worker, *_: [[made_up_time(worker.runner)]] * 2)
    folder = data.parent / "images" / "val"
    found = tfexport.tune(MODEL, data=folder, imgsz="64x96", max_loss=10, out=tmp_path, workspace="1GiB")
    record = found.artifact.record
    assert (record.contract.precision, record.engine.options.aux_streams, record.engine.check.failures) == (
        "int8",
        0,
        [],
    )
    assert found.artifact.engine.read_bytes() in built and found.chosen.latency_ms == pytest.approx(1)
    assert calibrated[0].dataset.samples and not set(calibrated[0].dataset.samples) & set(
        halves.halves(load_dataset(folder))["confirming"].samples
    )
    again = json.loads(cli(*shlex.split(found.command)[1:], "--json").stdout)
    assert again["engine"]["options"] == {"optimization_level": None, "aux_streams": 0, "workspace_bytes": 2**30}
    assert again["onnx"]["graph_sha256"] == record.onnx.graph_sha256


def made_up_time(runner):
    options = getattr(runner, "record", None) and runner.record.options
    return 3 - (runner.contract.precision == "int8") - bool(options and options.aux_streams == 0)


def test_masks_compare_across_sizes_and_a_latency_picks_the_most_accurate(learned, tmp_path):
    it = learned("segment")
    options = {"data": it.images, "imgsz": 96, "out": tmp_path, "device": "cpu", "precisions": ["fp16"]}
    found = tfexport.tune([it.model], max_latency="10s", **options)
    accuracies = {row.size: row.accuracy for row in found.candidates if row.accuracy is not None}
    assert found.chosen.accuracy == max(accuracies.values()) > 99 and 20 < accuracies["64x96"] < 99


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "tune needs --data"),
        ("--data one", "too few images"),
        ("--data DATA --max-latency fast", "--max-latency is 'fast'"),
        ("--data DATA --time-limit 0", "--time-limit is '0'"),
        ("--data DATA --max-loss -1", "from 0 to 100"),
        ("--data DATA --optimization-level 6", "from 0 to 5"),
        ("--data DATA --workspace 4096", "up to 256GiB"),
        ("--data DATA --calib SCALES", "fits one input size"),
        ("--data DATA --out one/00000.png", "cannot write"),
    ],
)
def test_refusals_come_before_any_work(cli, data, tmp_path, arguments, message):
    (tmp_path / "one").mkdir()
    shutil.copy(next(data.parent.glob("images/val/*")), tmp_path / "one" / "00000.png")
    paths = {"DATA": data, "SCALES": STORED / "scales.calib.json"}
    result = cli("tune", MODEL, "--device", "cpu", *(paths.get(it, it) for it in arguments.split()))
    assert result.exit_code == 2 and message in result.stderr and "Loading" not in result.stderr


def test_models_that_cannot_be_compared_are_refused(data, checkpoint, tmp_path):
    for other, message in ((checkpoint, "other classes"), (STORED / "artifacts/tiny-64x96-fp16.onnx", "already built")):
        with pytest.raises(tfexport.BadInput, match=message):
            tfexport.tune(
                [MODEL, other], data=data.parent / "images" / "val", imgsz="64x96", out=tmp_path, device="cpu"
            )
