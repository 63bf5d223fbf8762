"""The two TensorRT packages, and the GPUs that their engines run on."""

import contextlib
import importlib
import signal
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from tfexport.errors import Unavailable, summary
from tfexport.manifest import EngineRecord
from tfexport.options import Flavour

MODULES: dict[Flavour, str] = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
TITLES: dict[Flavour, str] = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}
AMPERE = 80
JETSONS = (87, 101, 110)  # Orin and Thor
RTX_TARGETS = (75, 80, 86, 89, 120, 121)


def install_command(flavour: Flavour, version: str | None = None) -> str:
    package = MODULES[flavour].replace("_", "-")
    if version:
        return f"pip install '{package}=={version}.*'"
    return "pip install 'tensorrt>=10.3'" if flavour == "tensorrt" else f"pip install {package}"


def runs_on(engine: EngineRecord, capability: int) -> bool:
    """No target means TensorRT-RTX's portable default."""
    if engine.hardware_compatible:
        return capability >= AMPERE and capability not in JETSONS
    return capability in engine.target if engine.target else capability in (80, 86, 89) or capability >= 120


def describe_gpus(engine: EngineRecord) -> str:
    return f"sm{AMPERE} and newer, except Jetson" if engine.hardware_compatible else describe_target(engine.target)


def describe_target(target: tuple[int, ...]) -> str:
    if target:
        return ", ".join(f"sm{capability}" for capability in target)
    return "sm80, sm86, sm89, sm120 and newer (A100, RTX 30 series and later; not Turing, Hopper or Jetson)"


class Library:
    """An imported TensorRT package with its logger. TensorRT keeps one logger for a whole process."""

    def __init__(self, flavour: Flavour, module: Any) -> None:
        self.flavour = flavour
        self.trt = module
        self.version: str = module.__version__
        self.title = f"{TITLES[flavour]} {self.version}"
        self._lock = threading.RLock()
        self._log: Log | None = None
        library = self

        class Logger(module.ILogger):
            def log(self, severity: Any, message: str) -> None:
                if library._log is not None:
                    library._log.add(int(severity) <= int(module.ILogger.Severity.ERROR), message)

        self.logger = Logger()

    @contextlib.contextmanager
    def logging(self) -> Iterator["Log"]:
        """Collect TensorRT's messages. One thread at a time, so that they are this job's.

        Ctrl-C surfaces in the next Python code to run, which is a callback, and TensorRT swallows what those raise.
        So it is kept in the log, and raised when the block ends.
        """
        with self._lock, contextlib.ExitStack() as handlers:
            log = self._log = Log()
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if callable(handler := signal.getsignal(number)):
                        handlers.callback(signal.signal, number, handler)
                        signal.signal(number, partial(log.shielded, handler))
            try:
                yield log
            finally:
                self._log = None
                if log.interruption:
                    raise log.interruption from None

    def start(self, kind: str, log: "Log") -> Any:
        """A "Builder" or a "Runtime"."""
        try:
            return getattr(self.trt, kind)(self.logger)
        except TypeError as error:  # how the bindings report a null pointer, as when CUDA does not start
            package = MODULES[self.flavour].replace("_", "-")
            raise Unavailable(
                f"{self.title} cannot start: {log.reason}",
                f"If `nvidia-smi` shows CUDA 12, update the driver, or install {package}-cu12 in place of {package}.",
            ) from error


class Log:
    def __init__(self) -> None:
        self.errors: list[str] = []
        self.listing: str | None = None
        self.interruption: BaseException | None = None

    def shielded(self, function: Callable[..., object], *arguments: object) -> None:
        try:
            function(*arguments)
        except BaseException as error:
            self.interruption = error

    def add(self, is_error: bool, message: str) -> None:
        if is_error:
            self.errors.append(message.strip())
        elif message.startswith("Layers:"):
            self.listing = message

    @property
    def reason(self) -> str:
        return " ".join(self.errors[:2])[:600] or "it gave no reason"


def load_lean() -> None:
    """For version-compatible plans, TensorRT opens its lean runtime by name. Pip's copy is found once it is loaded."""
    with contextlib.suppress(ImportError):
        importlib.import_module("tensorrt_lean_libs")


@cache
def load(flavour: Flavour) -> Library:
    try:
        return Library(flavour, importlib.import_module(MODULES[flavour]))
    except (ImportError, OSError, AttributeError) as error:  # the last from a mere folder of that name
        raise Unavailable(
            f"{TITLES[flavour]} cannot be imported: {summary(error)}.", f"Run: {install_command(flavour)}"
        ) from error
