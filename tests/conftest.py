import functools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import tfexport
import tfexport.models.yolo  # imports Ultralytics offline, before any test does
from tests.support import networks, offline, trained  # noqa: F401 - offline acts as it is imported
from tests.support.speed import own_trace, set_up_once, trace_once  # noqa: F401 - fixtures
from tfexport.core.images import read_image, stock_photographs
from tfexport.runtime import gpus

DATA = Path(os.environ.get("TFEXPORT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpus.present():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(request, tmp_path_factory):
    """But not for a run of the GPU tests: without its timing cache, standard TensorRT takes minutes for each build."""
    with pytest.MonkeyPatch.context() as patch:
        if not (gpus.present() and any(item.get_closest_marker("gpu") for item in request.session.items)):
            patch.setenv("TFEXPORT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("needs the trained checkpoints and photographs (TFEXPORT_TEST_DATA)")
    return DATA


@pytest.fixture(scope="session")
def photographs():
    return [read_image(path) for path in stock_photographs()]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A small three-class model with a Transformer block, biased so that it finds boxes."""
    return networks.save(networks.tiny(), tmp_path_factory.mktemp("model") / "tiny.pt")


@pytest.fixture(scope="session")
def artifact(checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("artifact")
    return tfexport.build(checkpoint, imgsz=(96, 128), out=out, builder="rtx", device="cpu")


@pytest.fixture(scope="session")
def batched(checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("batched")
    return tfexport.build(checkpoint, imgsz=(96, 128), batch=3, out=out, builder="rtx", device="cpu")


@pytest.fixture(scope="session")
def yolo11n(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("yolo11n")
    return tfexport.build(data / "models" / "yolo11n.pt", out=out, builder="rtx", device="cpu")


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """For a kind of head: a checkpoint that finds generated shapes, its validation images, and its FP16 artifact."""
    folder, out = tmp_path_factory.mktemp("trained"), tmp_path_factory.mktemp("heads")

    @functools.cache
    def make(kind):
        model = trained.trained(kind, folder)
        images, imgsz = trained.validation_images(kind, folder), 96 if kind == "classify" else (64, 96)
        artifact = tfexport.build(model, imgsz=imgsz, out=out, builder="rtx", device="cpu")
        return SimpleNamespace(model=model, images=images, imgsz=imgsz, artifact=artifact)

    return make


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run the command in this process, in an empty folder."""
    from typer.testing import CliRunner

    from tfexport.cli import app

    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
