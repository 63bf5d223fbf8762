"""benchmarks/gpu_check.py, on a project whose tests and benchmarks end in every way that they can."""

import importlib
from pathlib import Path

import pytest

from tests.support.fake_gpu import FakeGpu
from tests.support.paths import ROOT
from tfexport.core.installation import wheels
from tfexport.runtime import gpus

TESTS = """
import os, pytest
pytestmark = pytest.mark.gpu
def test_dies(): os.kill(os.getpid(), 9)
@pytest.mark.parametrize("number", [1, 2])
def test_some(number): assert number == 1, "two is not one"
def test_skips(): pytest.skip("no <b>|card")
"""
FINE = "import sys; print(*sys.argv[1:])"


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("gpu_check")
    monkeypatch.setattr(module, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.chdir(tmp_path)
    return module


def plant(**files):
    for name, text in {"tfexport____init__": "", "tfexport____main__": FINE, **files}.items():
        path = Path(name.replace("__", "/", 1) + ".py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def test_it_goes_on_after_each_kind_of_failure(script, monkeypatch):
    FakeGpu(monkeypatch)
    plant(
        tests__test_card=TESTS,
        benchmarks__rewrites="raise SystemExit(2)",
        benchmarks__runtime="print('| a | >= 2x MISSED |'); raise SystemExit(1)",
    )
    assert script.main(["--peer", "absent"]) == 1
    report = Path("reports/gpu-check.md").read_text()
    for words in (
        "**4 passed, 4 failed, 2 skipped.**",
        "GPU: GeForce RTX 4090 (sm89)",
        "Builder: TensorRT-RTX",
        "cuda-bindings 1",
        "yolo11n-tf (untrained",
        "test_dies | **crashed (signal 9)**",
        r"test_some\[1] | passed",
        r"test_some\[2] | **failed**",
        "two is not one",
        r"skipped: no \<b>\|card",
        "effect | **failed (exit code 2)**",
        "Ultralytics | **missed a target**",
        "skipped: run make peer first",
    ):
        assert words in report


def test_own_checkpoints_and_a_clean_run(script, monkeypatch, checkpoint):
    FakeGpu(monkeypatch)
    passing = "import pytest\n@pytest.mark.gpu\ndef test_fine(): ..."
    plant(tests__test_card=passing, **{f"benchmarks__{it}": FINE for it in ("rewrites", "runtime", "engines")})
    assert script.main([str(checkpoint), "--peer", ".", "--out", "mine.md"]) == 0
    report = Path("mine.md").read_text()
    assert "**7 passed, 0 failed, 0 skipped.**" in report and f"    bench {checkpoint}" in report


def test_a_step_that_hangs_is_stopped_and_an_unfinished_report_says_so(script, tmp_path):
    script.Check(tmp_path / "r.md", "", tmp_path, 0.5).command("Sleep", "-c", "import time; time.sleep(60)")
    assert "Not finished" in (report := Path("r.md").read_text()) and "stopped after 0.5 s" in report


def test_without_tensorrt_rtx_the_scripts_list_with_the_machines_own(script, monkeypatch):
    FakeGpu(monkeypatch, gpus=[("Orin", 87)], standard=True)
    monkeypatch.setattr(wheels, "folder", lambda module: None)
    assert importlib.import_module("common").listing_toolchain().tag == "-trt-sm87"


def test_no_gpu_or_no_checkpoint(script, monkeypatch, capsys):
    monkeypatch.setattr(gpus, "present", list)
    assert (script.main([]), script.main(["absent.pt"])) == (3, 2)
    assert "no NVIDIA GPU" in capsys.readouterr().err and not Path("reports").exists()
