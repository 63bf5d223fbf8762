"""What `bench` measures. Its JSON is what --baseline reads."""

from tfexport.artifact.manifest import Check, KernelSummary
from tfexport.artifact.stored import Stored


class GpuState(Stored):
    name: str
    driver: str | None = None
    sm_clock_mhz: tuple[int, int] | None = None  # lowest and highest while timing
    memory_clock_mhz: tuple[int, int] | None = None
    throttled: tuple[str, ...] = ()


class Hardware(Stored):
    cpu: str
    gpu: GpuState | None

    def __str__(self) -> str:
        return f"{self.gpu.name}; {self.cpu}" if self.gpu else f"{self.cpu}; no GPU"


class Ratio(Stored):
    to: str
    value: float
    low: float  # a 95% interval
    high: float


class Latency(Stored):
    """Milliseconds for one batch."""

    median: float
    p90: float
    p99: float
    images_per_second: float
    samples: int
    quantiles: tuple[float, ...]  # 0 to 100 in steps of 5, for plots
    ratio: Ratio | None = None


class Row(Stored):
    model: str
    trained: bool
    size: str
    batch: int
    precision: str
    variant: str = ""  # another layout, or NMS in the graph
    runtime: str  # PyTorch, ONNX Runtime or TensorRT
    parameters: int | None  # unknown for an engine from Ultralytics
    flops: int | None  # for one image: twice the multiply-adds, attention included
    kernels: KernelSummary | None = None
    not_run: str | None = None
    executed: str | None = None
    clock: str | None = None
    network: Latency | None = None
    frame_to_boxes: Latency | None = None
    memory_bytes: int | None = None
    parity: Check | None = None

    @property
    def setting(self) -> str:
        return f"{self.size}, batch {self.batch}, {self.precision.upper()}" + f", {self.variant}" * bool(self.variant)

    @property
    def key(self) -> str:
        return f"{self.model}, {self.setting}, {self.runtime}"


class ModuleTime(Stored):
    model: str
    setting: str
    module: str
    kind: str
    milliseconds: float


class ObjectSizes(Stored):
    """The square root of a box's area, in percent of its image's longer side."""

    objects: int
    p5: float
    p95: float


class Change(Stored):
    """One timing against the baseline's."""

    key: str
    before: float
    now: float | None  # None if it no longer runs
    passed: bool


class Benchmark(Stored):
    format: int = 1
    tfexport: str
    hardware: Hardware
    rows: tuple[Row, ...]
    modules: tuple[ModuleTime, ...] = ()
    object_sizes: ObjectSizes | None = None
    changes: tuple[Change, ...] = ()
    notes: tuple[str, ...] = ()  # where the size came from, if that is not plain

    @property
    def passed(self) -> bool:
        parity_holds = not any(row.parity and row.parity.failures for row in self.rows)
        return parity_holds and all(change.passed for change in self.changes)
