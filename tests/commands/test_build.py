import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tfexport
from tests.support import networks
from tests.support.paths import STORED
from tfexport.core.images import find_files, stock_photographs
from tfexport.engines import builder
from tfexport.models.yolo import traced

# Fails the process on any attempt to reach the network.
OFFLINE = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(99))
from tfexport.cli import main
main()
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_main_job_in_an_empty_folder(tmp_path):
    home, folder = tmp_path / "home", tmp_path / "work"
    home.mkdir()
    folder.mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", OFFLINE, "build", "--imgsz", "640", "--fp16"]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for words in ("UNTRAINED", "NOT executed", "3 of 3 attentions fused", "TensorRT-RTX", "sm89"):
        assert words in result.stdout
    assert (folder / "artifacts" / "yolo11s-tf-640x640-fp16.engine").read_bytes()[1:4] == b"trt"  # a bare plan
    assert not list(home.rglob("settings.json"))


def test_yolo11n_agrees_in_fp16(data, tmp_path):
    artifact = tfexport.export_onnx(data / "models" / "yolo11n.pt", data=data / "coco" / "data.yaml", out=tmp_path)
    check = artifact.record.onnx.check
    assert check.images == 128
    assert check["agreement"] >= 99
    assert check["reference mAP"] == pytest.approx(44.7, abs=0.05)


def test_the_transformer_checkpoint_agrees_in_fp16(data, tmp_path):
    (tmp_path / "some").mkdir()
    for image in find_files(data / "coco" / "images" / "val")[:24]:
        (tmp_path / "some" / image.name).symlink_to(image)
    artifact = tfexport.export_onnx(data / "models" / "yolo11n-transformer.pt", data=tmp_path / "some", out=tmp_path)
    assert artifact.record.onnx.check["agreement"] >= 99


def test_json_and_awkward_paths(cli, checkpoint, tmp_path):
    model = tmp_path / "Ann's [red]模型" / "it's a model.pt"
    model.parent.mkdir()
    model.write_bytes(checkpoint.read_bytes())
    result = cli("build", model, "--imgsz", "64x96", "--out", "出力 d'été", "--json", "--device", "cpu")
    document = json.loads(result.stdout)
    assert document["files"]["engine"] == "出力 d'été/it's a model-64x96-fp16.engine"
    assert document["engine"]["check"] is None
    assert "ONNX Runtime" in document["onnx"]["check"]["executed"]
    assert cli("predict", document["files"]["onnx"], stock_photographs()[0]).exit_code == 0


def test_no_report_holds_an_absolute_out(cli, tmp_path):
    reports = [part for it in ("md", "json", "html") for part in ("--report", f"a.{it}")]
    result = cli("build", STORED / "artifacts" / "tiny-64x96-fp16.onnx", "--out", tmp_path / "private", *reports)
    assert str(tmp_path / "private") in result.stdout
    for text in (Path(it).read_text() for it in reports[1::2]):
        assert ".engine" in text and "private" not in text


def test_no_artifact_holds_a_local_path(artifact, checkpoint):
    folders = [checkpoint.parent, artifact.onnx.parent, Path(tfexport.__file__).parent, "site-packages"]
    for content in contents(artifact.onnx.parent).values():
        assert not any(os.fsencode(folder) in content for folder in folders)


@pytest.mark.own_trace
def test_failed_check_exits_1_and_changes_nothing(cli, checkpoint, tmp_path, monkeypatch):
    assert cli("export", checkpoint, "--imgsz", "64").exit_code == 0
    before = contents(tmp_path / "artifacts")
    monkeypatch.setattr(traced, "to_planes", lambda images, _: images.permute(0, 3, 1, 2).flip(1).float())
    result = cli("export", checkpoint, "--imgsz", "64", "--json")
    assert result.exit_code == 1
    assert "logit error" in result.stderr
    assert json.loads(result.stdout)["ok"] is False
    assert contents(tmp_path / "artifacts") == before


def test_two_runs_keep_their_artifacts(cli, tmp_path):
    runs = [networks.save(networks.tiny(), tmp_path / run / "weights" / "best.pt") for run in ("a/train", "b/train")]
    assert "train-best-64x64-fp16.onnx" in cli("export", runs[0], "--imgsz", "64").stdout
    refused = cli("export", runs[1], "--imgsz", "64")
    assert (refused.exit_code, "--force" in refused.stderr) == (2, True)
    assert cli("export", runs[1], "--imgsz", "64", "--force").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--imgsz", "0"], "out of range"),
        (["--imgsz", "8192"], "up to 4096"),
        (["--imgsz", "650"], "640x640 or 672x672"),
        (["--imgsz", "big"], "height first"),
        (["--batch", "0"], "from 1 to"),
        (["--fp16", "--fp32"], "exclude each other"),
        (["--builder", "tvm"], "auto, tensorrt, rtx"),
        (["--target", "sm87"], "cannot target sm87"),
        (["--data", "nowhere"], "does not exist"),
        (["--out", "file/below"], "cannot write"),
        (["yolo11n.pt"], "nothing is ever downloaded"),
    ],
)
def test_bad_options_fail_before_any_work(cli, tmp_path, arguments, message):
    (tmp_path / "file").touch()
    result = cli("build", "--device", "cpu", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert "Loading" not in result.stderr


def test_the_builders_options_reach_it_and_a_rewrite_can_be_left_out(cli, checkpoint, artifact, monkeypatch):
    seen, apply = [], builder._apply_options

    def spy(config, toolchain):
        apply(config, toolchain)
        workspace = config.get_memory_pool_limit(toolchain.library.trt.MemoryPoolType.WORKSPACE)
        seen.append((config.builder_optimization_level, config.max_aux_streams, workspace))

    monkeypatch.setattr(builder, "_apply_options", spy)
    options = "--imgsz 96x128 --device cpu --optimization-level 1 --aux-streams 0 --workspace 0.5 --skip-rewrite"
    result = cli("build", checkpoint, *options.split(), "best_class")
    assert seen == [(1, 0, 2**29)] and "optimization level 1, auxiliary streams 0, workspace 512 MiB" in result.stdout
    rewrites = json.loads(next(Path().glob("artifacts/*.json")).read_text())["onnx"]["facts"]["rewrites"]
    assert artifact.record.onnx.facts.rewrites.keys() - rewrites.keys() == {"best_class"}
    assert "not a known rewrite" in cli("build", checkpoint, *options.split(), "best").stderr
