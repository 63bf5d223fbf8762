"""Deciding whether an engine file can run here, before TensorRT sees it."""

from tfexport.artifact.manifest import EngineRecord
from tfexport.core.errors import Unavailable
from tfexport.core.installation import wheels
from tfexport.core.installation.commands import Mismatch, Remedy
from tfexport.core.installation.wheels import TITLES
from tfexport.core.options import Device
from tfexport.runtime import compatibility, gpus, tensorrt


def require_runtime(name: str, engine: EngineRecord, device: Device) -> tuple[gpus.Gpu, tensorrt.Library]:
    """The GPU and the library to run an engine with. There is no fallback."""
    built_for = f"{TITLES[engine.flavour]} {engine.version} on {tensorrt.describe_gpus(engine)}"

    def mismatch(present: str, remedy: str) -> Unavailable:
        return Unavailable(f"{name} cannot run here.\nBuilt for: {built_for}.\nPresent: {present}.", remedy)

    def to_mend(present: str, remedy: Remedy) -> Mismatch:
        return Mismatch(mismatch(present, "").cause, remedy)

    gpu = gpus.choose(device)
    if gpu is None:
        if device is None and (broken := compatibility.driver_fault()):
            raise mismatch(broken.cause.rstrip("."), broken.remedy)
        present = "the CPU, as asked" if device == "cpu" else "no NVIDIA GPU with a working driver"
        raise mismatch(present, "Run it on such a GPU, or use the .onnx file, which also runs on a CPU.")
    if not tensorrt.runs_on(engine, gpu.capability):
        raise mismatch(str(gpu), "Run `tfexport build` on this machine.")
    release, fault = wheels.release(engine.version), compatibility.tensorrt_fault(engine.flavour, gpu)
    remedy = compatibility.tensorrt_remedy(engine.flavour, gpu, engine.version)
    if fault:
        raise to_mend(
            f"{gpu}, where {fault.cause.rstrip('.')}", remedy if fault.pip_arguments else Remedy(fault.remedy)
        )
    try:
        library = tensorrt.load(engine.flavour)
    except Unavailable as error:
        raise to_mend(f"{gpu}, where {error.cause.rstrip('.')}", remedy) from error
    here = wheels.release(library.version)
    if here != release and not (engine.version_compatible and here > release and here[0] == release[0]):
        raise to_mend(f"{library.title} on {gpu}", remedy).or_else("Or build the engine again on this machine.")
    return gpu, library


def require_foreign_runtime(name: str, device: Device) -> tuple[gpus.Gpu, tensorrt.Library]:
    """Ultralytics builds with standard TensorRT. Only loading its plan shows for which release and GPU."""
    if (gpu := gpus.choose(device)) is None:
        raise Unavailable(
            f"{name} is an engine from Ultralytics, and no NVIDIA GPU is in use here.",
            "Run it on the GPU that built it, or pass its .onnx file, which also runs on a CPU.",
        )
    if fault := compatibility.tensorrt_fault("tensorrt", gpu):
        raise fault
    return gpu, tensorrt.load("tensorrt")
