"""What the machine does while it is timed: GPU clocks and throttling, and memory."""

import contextlib
import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml

from tfexport.bench.results import GpuState
from tfexport.runtime.gpus import Gpu
from tfexport.runtime.runner import Runner

# NVML's bits. The others, such as idling or a clock that was locked on purpose, are not throttling.
_THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class Monitor:
    """Where there is no NVML, as on Jetson, it knows only the GPU's name."""

    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self._handle: Any = None
        self._driver: str | None = None
        self._clocks: list[tuple[int, int]] = []
        self._reasons = 0
        if gpu:
            from tfexport.runtime import cuda

            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._driver = pynvml.nvmlSystemGetDriverVersion()
                self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(cuda.pci_address(gpu.index))

    def sample(self) -> None:
        if self._handle is not None:
            with contextlib.suppress(pynvml.NVMLError):
                sm, memory = (
                    pynvml.nvmlDeviceGetClockInfo(self._handle, it)
                    for it in (pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM)
                )
                self._clocks.append((sm, memory))
                self._reasons |= pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)

    def state(self) -> GpuState | None:
        if self._gpu is None:
            return None
        sm, memory = [(min(it), max(it)) for it in zip(*self._clocks, strict=True)] if self._clocks else (None, None)
        throttled = dict.fromkeys(name for bit, name in _THROTTLES.items() if self._reasons & bit)
        return GpuState(
            name=self._gpu.name,
            driver=self._driver,
            sm_clock_mhz=sm,
            memory_clock_mhz=memory,
            throttled=tuple(throttled),
        )

    def open(self, opener: Callable[[], Runner]) -> tuple[Runner, int | None]:
        """A runner, and the memory that loading and one run of it took on its device."""
        host_before, gpu_before = _reset_host_peak(), self._gpu_used()
        runner = opener()
        runner.run()
        if not runner.on_gpu:
            return runner, host_before and _host_bytes("VmHWM") - host_before
        gpu_after = self._gpu_used()
        return runner, runner.own_gpu_bytes() or (gpu_after - gpu_before if gpu_after and gpu_before else None)

    def _gpu_used(self) -> int | None:
        if self._handle is not None:
            with contextlib.suppress(pynvml.NVMLError):
                return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).used)
        return None


def _reset_host_peak() -> int | None:
    """Resident bytes now; None off Linux."""
    gc.collect()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the runner would reuse freed pages, unseen
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _host_bytes("VmRSS")


def _host_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 if match else 0
