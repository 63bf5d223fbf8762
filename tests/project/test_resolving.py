"""The requirements resolve on every platform, to wheels that suit it. These tests read the package index."""

import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tfexport.core.installation import remedies

PLATFORMS = {"x86": "x86_64-manylinux_2_35", "arm": "aarch64-manylinux_2_35", "windows": "x86_64-pc-windows-msvc"}


def resolve(python, platform, *arguments, also=""):
    pytest.importorskip("uv")
    target = "--python-version", python, "--python-platform", PLATFORMS[platform], "--python", sys.executable
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", *arguments, *target, "--no-config", "--quiet"]
    result = subprocess.run(command, cwd=ROOT, input=also, capture_output=True, text=True)
    if re.search("Failed to fetch|error sending request", result.stderr):
        pytest.skip("needs the package index")
    assert result.returncode == 0, result.stderr
    return dict(re.findall(r"^([\w-]+)==(\S+)", result.stdout, re.MULTILINE))


@pytest.mark.parametrize(
    ("python", "platform"), [("3.10", "x86"), ("3.10", "arm"), ("3.12", "arm"), ("3.12", "windows")]
)
def test_each_list(python, platform):
    full, build = (resolve(python, platform, it) for it in ("pyproject.toml", "requirements-build.txt"))
    assert "torch" not in build and {"onnx", "matplotlib", "cuda-bindings"} <= build.keys() & full.keys()
    for found in (full, build):
        assert ("tensorrt-rtx" in found, "onnxruntime" in found) == (platform != "arm", platform == "arm")


@pytest.mark.parametrize("version", ["8.0.227", "8.2.103"])
def test_an_installed_fork_can_stay(version):
    assert resolve("3.11", "x86", "pyproject.toml", also=f"ultralytics=={version}")["ultralytics"] == version


@pytest.mark.parametrize("python", ["3.10", "3.12"], ids=["JetPack 6", "JetPack 7"])
@pytest.mark.parametrize("wanted", [("pyproject.toml", "--extra", "dev"), ("requirements-build.txt",)], ids=str)
def test_jetson(python, wanted):
    found = resolve(python, "arm", *wanted, "--constraint", "constraints-jetson.txt")
    assert not [name for name in found if name.startswith("tensorrt")] and found["numpy"].startswith("1.")
    if python == "3.10":
        assert found["cuda-bindings"].startswith("12.") and not [it for it in found if re.search("cu13|toolkit", it)]


@pytest.mark.parametrize("python", ["3.10", "3.12"])
def test_the_remedy_for_cuda_12_leaves_one_cudnn(python, monkeypatch):
    monkeypatch.setattr(remedies.wheels, "cuda_major", lambda module: 13)
    monkeypatch.setattr(remedies.machine, "is_arm", lambda: False)
    found = resolve(python, "x86", "pyproject.toml", also="\n".join(remedies.onnxruntime(12).pip_arguments))
    assert [name for name in found if "cudnn" in name] == ["nvidia-cudnn-cu12"]
