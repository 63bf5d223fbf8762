"""Why a package did not import."""

import subprocess
import sys
import traceback
from functools import cache
from pathlib import Path

from tfexport.core import machine
from tfexport.core.errors import Unavailable, summary
from tfexport.core.installation import wheels
from tfexport.core.installation.commands import Mismatch, pip_install, requirements_list, short

_RUNTIME_LIST = ("PIL", "av", "cv2", "filelock", "numpy", "onnxruntime", "platformdirs", "pydantic", "rich")
_BUILD_LIST = ("faster_coco_eval", "matplotlib", "onnx", "onnx_ir", "pynvml", "scipy", "yaml")


def explain(error: ImportError) -> Unavailable | None:
    """None for an error that is not the installation's."""
    if isinstance(error, ModuleNotFoundError):
        return missing(str(error.name).partition(".")[0])
    files = (Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__))
    if any(file.parent.name == "cv2" for file in files) and (version := wheels.version("opencv-python")):
        # Ultralytics requires the build with windows. The other one has the same module, and needs no X libraries.
        remedy = pip_install("--force-reinstall", "--no-deps", f"opencv-python-headless=={version}")
        return Mismatch(f"OpenCV needs a desktop's libraries, which this machine lacks ({summary(error)}).", remedy)
    return None


def missing(module: str) -> Unavailable:
    cause = f"this command needs the package {module}, which is not installed."
    if module in _RUNTIME_LIST:
        return Unavailable(cause, pip_install("-r", short(requirements_list("runtime"))).text)
    if module == "transformers":
        return Unavailable(cause, pip_install("timm", "transformers>=5.17").text)
    if module not in _BUILD_LIST:
        return Unavailable(cause, "Install tfexport with its dependencies, without --no-deps.")
    remedy = pip_install("-r", short(requirements_list("build"))).text
    return Unavailable(
        cause, f"{remedy}\nThat serves ONNX files and engines. For a checkpoint, install tfexport without --no-deps."
    )


@cache
def onnxruntime_crash() -> Unavailable | None:
    """On Arm, some releases abort the process as they load, so another process tries first."""
    if "onnxruntime" in sys.modules or not machine.is_arm() or sys.platform != "linux" or not sys.executable:
        return None
    program = "import sys; sys.path[:] = sys.argv[1:]; import onnxruntime"
    if subprocess.run([sys.executable, "-c", program, *sys.path], capture_output=True).returncode >= 0:
        return None
    return Unavailable(
        "ONNX Runtime crashes as it loads on this machine, as it does where some cores are switched off.",
        "Use the engine, which does not need it. Or choose a power mode with every core, with `nvpmodel`.",
    )
