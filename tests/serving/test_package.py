"""What both consumers share: reading the artifact, the plan, and writing the folder."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import tfexport
from tests.support.package_artifacts import edited
from tfexport import BadInput
from tfexport.serving import folder as folders

PLANS = {"triton": "detector_plan/1/model.plan", "deepstream": "model.engine"}


def snapshot(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def written(artifact, tmp_path):
    return tfexport.package(artifact.onnx, "triton", out=tmp_path / "out").folder


def test_command(cli, artifact):
    document = json.loads(cli("package", artifact.engine, "--for", "triton", "--name", "cats", "--json").stdout)
    folder = Path("artifacts", f"{artifact.engine.stem}-triton")
    assert (document["folder"], document["plan"]) == (str(folder), None)
    assert all((folder / name).is_file() for name in document["files"])
    assert (folder / "cats/1/model.onnx").read_bytes() == artifact.onnx.read_bytes()

    refused = cli("package", artifact.onnx, "--for", "triton")
    assert (refused.exit_code, "--force" in refused.stderr) == (2, True)
    text = cli("package", artifact.engine, "--for", "triton", "--force").stdout
    assert "NO PLAN yet: a TensorRT-RTX engine" in text
    assert "tfexport build detector/1/model.onnx --builder tensorrt" in text
    assert (folder / "README.txt").read_text() in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--for", "kubernetes"], "triton, deepstream"),
        (["--for", "triton", "--name", "../up"], "part of a URL"),
        (["--for", "triton", "--name", ""], "part of a URL"),
        (["--for", "deepstream", "--name", "x"], "Leave --name out"),
        (["--for", "deepstream"], "tfexport export MODEL --layout deepstream --imgsz 96x128 --fp16"),
        (["--for", "triton", "--out", "."], "a folder inside it"),
    ],
)
def test_bad_options(cli, artifact, tmp_path, options, message):
    result = cli("package", artifact.onnx, *options)
    assert (result.exit_code, message in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_files_must_be_of_one_build(artifact, batched, checkpoint, tmp_path):
    def refusal(path):
        with pytest.raises(BadInput) as caught:
            tfexport.package(path, "triton", out=tmp_path / "out")
        return caught.value.cause

    engine = edited(artifact, tmp_path)
    onnx = shutil.copy(batched.onnx, engine.with_suffix(".onnx"))
    assert "is not beside it" in refusal(engine)
    assert "not the file that was checked" in refusal(onnx)
    shutil.copy(batched.engine, engine)
    assert "not the engine that its manifest describes" in refusal(engine)
    assert "not an .onnx or .engine" in refusal(checkpoint)
    assert "cannot read" in refusal(tmp_path / "absent.onnx")
    assert not (tmp_path / "out").exists()

    engine.with_suffix(".json").unlink()
    assert any("no manifest" in line for line in tfexport.package(onnx, "triton", out=tmp_path / "out").guide)


@pytest.mark.parametrize(
    ("consumer", "layout"), [("triton", "native"), ("triton", "ultralytics"), ("deepstream", "deepstream")]
)
@pytest.mark.parametrize("flavour", ["tensorrt", "rtx"])
def test_only_a_standard_plan_is_handed_over_and_it_is_bare(artifact, tmp_path, consumer, layout, flavour):
    engine = edited(artifact, tmp_path, flavour=flavour, layout=layout)
    package = tfexport.package(engine, consumer, out=tmp_path / "out")
    place = package.folder / PLANS[consumer]
    if flavour == "tensorrt":
        assert (package.plan, place.read_bytes()) == (place, artifact.engine.read_bytes())
    else:
        assert (package.plan, place.exists()) == (None, False)


@pytest.mark.parametrize("consumer", PLANS)
def test_the_script_puts_the_plan_in_its_place(artifact, tmp_path, consumer):
    """There is no trtexec here. Its stand-in keeps its arguments, and shows only where the script reads and writes."""
    engine = edited(artifact, tmp_path, layout="deepstream", stem="it's $(a) 猫")
    folder = tfexport.package(engine, consumer, out=tmp_path / "a 'b' $c").folder
    trtexec = tmp_path / "trtexec"
    trtexec.write_text('#!/bin/sh\ntest -s "${1#--onnx=}" && echo "$@" > "${2#--saveEngine=}" && test "$6" != --fail')
    trtexec.chmod(0o755)

    def run(*arguments):
        variables = {"PATH": f"{tmp_path}:{os.defpath}"}
        return subprocess.run(["sh", folder / "build-plan.sh", *arguments], env=variables).returncode

    before = snapshot(folder)
    assert (run("--fail"), snapshot(folder)) == (1, before)
    assert run("--device=1") == 0
    assert {"--stronglyTyped", "--noTF32", "--device=1"} <= set((folder / PLANS[consumer]).read_text().split())
    if consumer == "triton":
        assert (folder / "detector_plan/config.pbtxt").read_text() == (folder / "detector_plan.pbtxt").read_text()


def test_the_script_has_the_engines_builder_options(artifact, tmp_path):
    options = {"optimization_level": 5, "aux_streams": 0, "workspace": "2GiB", "builder": "rtx", "device": "cpu"}
    engine = tfexport.build(artifact.onnx, out=tmp_path, **options).engine
    script = (tfexport.package(engine, "triton", out=tmp_path / "served").folder / "build-plan.sh").read_text()
    assert ' --builderOptimizationLevel=5 --maxAuxStreams=0 --memPoolSize=workspace:2048 "$@"' in script


def test_force_replaces_a_package_that_a_server_has_run(written, artifact, tmp_path):
    (written / "detector/1/__pycache__").mkdir()
    (written / "detector/1/__pycache__/model.cpython-311.pyc").touch()
    link = tmp_path / "link"
    link.symlink_to(written)
    tfexport.package(written / "detector/1/model.onnx", "triton", out=link, name="other", force=True)
    assert [path.name for path in link.iterdir() if path.is_dir()] == ["other"]
    assert (link.is_symlink(), sorted(tmp_path.iterdir())) == (True, [link, written])


@pytest.mark.parametrize(
    "change",
    [
        lambda out: (out / "notes.txt").write_text("mine"),
        lambda out: (out / "detector/config.pbtxt").write_text("tuned"),
        lambda out: (out / "detector/2").mkdir(),
        lambda out: (out / "detector/1/link").symlink_to("absent"),
        lambda out: (out / "tfexport-package.json").unlink(),
        lambda out: (out / "tfexport-package.json").write_text("[]"),
    ],
)
def test_force_keeps_a_users_files(written, artifact, change):
    change(written)
    before = snapshot(written)
    with pytest.raises(BadInput, match="--out"):
        tfexport.package(artifact.onnx, "triton", out=written, force=True)
    assert snapshot(written) == before


def test_where_a_folder_can_go(artifact, tmp_path):
    (tmp_path / "file").write_text("mine")
    for out, message in (("file", "is a file"), ("file/out", "cannot write"), ("x" * 300, "cannot write")):
        with pytest.raises(BadInput, match=message):
            tfexport.package(artifact.onnx, "triton", out=tmp_path / out, force=True)
    assert snapshot(tmp_path) == {Path("file"): b"mine"}
    (tmp_path / "empty").mkdir()
    assert (tfexport.package(artifact.onnx, "triton", out=tmp_path / "empty").folder / "README.txt").exists()


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize(
    ("owner", "name", "call"), [(folders, "write_synced", 3), (Path, "rename", 1), (Path, "rename", 2)]
)
def test_a_failure_leaves_the_earlier_package(written, batched, tmp_path, monkeypatch, error, owner, name, call):
    real, calls, before = getattr(owner, name), [], snapshot(tmp_path)

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise error
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)
    with pytest.raises((BadInput, KeyboardInterrupt)):
        tfexport.package(batched.onnx, "triton", out=written, force=True)
    assert snapshot(tmp_path) == before
