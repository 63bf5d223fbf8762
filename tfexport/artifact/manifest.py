"""The JSON file beside an artifact: where it came from, what it needs and how it was checked."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, model_validator

from tfexport.artifact.contract import Contract
from tfexport.artifact.quantization import Quantization, Speed
from tfexport.artifact.stored import Stored, parse_stored
from tfexport.core.errors import BadInput
from tfexport.core.files import read_bytes
from tfexport.core.options import BuilderOptions, Flavour

INFO_KEY = "tfexport.facts"
CHECK_KEY = "tfexport.proof"
_MAX_MEGABYTES = 64
_LISTED = 100


def listing(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)


class Source(Stored):
    name: str
    sha256: str | None  # None for a built-in model
    origin: str  # a hash of the path, which tells two runs' best.pt apart without revealing either


class Measure(Stored):
    """One figure of a parity check. With neither bound, it is reported and does not gate."""

    name: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None
    classes: tuple[str, ...] = ()  # the classes or other groups of boxes that failed, the worst first

    @property
    def passed(self) -> bool:
        # Written so that NaN fails.
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    @property
    def limit(self) -> str:
        if self.at_least is None:
            return "" if self.at_most is None else f"at most {self.at_most:g}"
        return f"at least {self.at_least:g}" if self.at_most is None else f"{self.at_least:g} to {self.at_most:g}"

    @property
    def complaint(self) -> str:
        return f"{self.name} is {self.reading} ({self.limit})" + f" for {listing(self.classes)}" * bool(self.classes)

    @property
    def reading(self) -> str:
        return f"{self.value:{'.0f' if abs(self.value) >= 1000 else '.4g'}} {self.unit}".rstrip()


class Check(Stored):
    """One comparison with the reference model, and what was executed to make it."""

    executed: str
    reference: str
    images: int
    measures: tuple[Measure, ...]
    notes: tuple[str, ...] = ()
    unjudged: tuple[str, ...] = ()  # the classes with too few confident boxes
    # Only for a failed check:
    cause: str | None = None
    module: str | None = None  # the first to diverge

    @property
    def failures(self) -> list[Measure]:
        return [measure for measure in self.measures if not measure.passed]

    @property
    def complaint(self) -> str:
        found = "; ".join(it.complaint for it in self.failures)
        return f"the check on {self.executed} failed: {found}." + (f"\n{self.cause}" if self.cause else "")

    @property
    def values(self) -> dict[str, float]:
        return {measure.name: measure.value for measure in self.measures}

    def __getitem__(self, name: str) -> float:
        return self.values[name]


class Attention(Stored):
    module: str
    tokens: int
    heads: int | None = None  # None, as is the size, for one that is not of the usual form
    head_size: int | None = None
    fused: bool | None = None  # None until a builder has listed its kernels
    reason: str | None = None  # why it is not fused


class GraphInfo(Stored):
    """About the network. The ONNX file carries these too, under INFO_KEY."""

    source_sha256: str | None
    parameters: int
    multiply_adds: int  # for one image, attention included, before any rewrite
    transformer_blocks: int
    attentions: tuple[Attention, ...]
    optimized: bool = True  # if not, a builder takes the graph as it is
    rewrites: dict[str, int]  # how many places each changed
    skipped_rewrites: tuple[str, ...] = ()  # by --skip-rewrite
    kept_fp32: tuple[str, ...]  # modules whose numbers do not fit FP16
    pinned_fp32: tuple[str, ...] = ()  # by --keep-float
    notes: tuple[str, ...] = ()  # how the model was opened and converted

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: Any) -> Any:
        """There, only the rewrites tell."""
        return {"optimized": bool(fields.get("rewrites")), **fields} if isinstance(fields, dict) else fields


class CheckRecord(Stored):
    """How a graph was checked. The ONNX file ends with this, under CHECK_KEY, so that it can travel alone."""

    model: str  # the checkpoint's name
    graph_sha256: str  # of all the file's bytes before it
    check: Check
    quantization: Quantization | None = None


class OnnxRecord(CheckRecord):
    sha256: str
    facts: GraphInfo


class KernelSummary(Stored):
    """From the builder's listing. These are counts, not timings."""

    count: int
    traffic_bytes: int = Field(ge=0, lt=2**63)
    by_precision: dict[str, int]
    eight_bit: int = 0  # convolutions and matrix products on INT8 or FP8
    eight_bit_unfused: int = 0  # those of them that write floats

    @property
    def will_not_pay(self) -> bool:
        """Such a layer has two kernels and more traffic, where FP16 has one."""
        return 2 * self.eight_bit_unfused > self.eight_bit

    def confirms(self, quantization: Quantization) -> bool:
        """Not one kernel for each layer: the builder may merge sibling layers, or keep an odd one in float."""
        return 2 * self.eight_bit >= len(quantization.layers)


class EngineRecord(Stored):
    sha256: str
    flavour: Flavour
    version: str
    target: tuple[int, ...]  # compute capabilities, as 89 for 8.9; empty for TensorRT-RTX's portable default
    cuda: int | None = None  # the CUDA major of a standard TensorRT
    hardware_compatible: bool = False
    version_compatible: bool = False
    options: BuilderOptions = BuilderOptions()
    kernels: KernelSummary | None
    attentions: tuple[Attention, ...]
    not_listed: str | None = None  # why the kernels are unknown
    check: Check | None = None
    not_executed: str | None = None  # why there is no check
    speed: Speed | None = None  # of an INT8 or FP8 engine that was executed
    not_timed: str | None = None  # why such an engine has no speed


class Record(Stored):
    """One build."""

    tfexport: str
    source: Source
    contract: Contract
    onnx: OnnxRecord
    engine: EngineRecord | None = None


class Manifest(Record):
    newest_format: ClassVar[int] = Contract.newest_format
    format: int = 1
    # Earlier builds whose files are still in the folder, so that a kill between renames strands nothing.
    earlier: tuple[Record, ...] = ()

    @property
    def records(self) -> list[Record]:
        return [Record(**{field: getattr(self, field) for field in Record.model_fields}), *self.earlier]


def read_manifest(artifact: Path) -> Manifest:
    """The manifest that belongs to an `.onnx`, `.engine` or `.json` path."""
    path = artifact.with_suffix(".json")
    remedy = "Copy the .json file that was built with it into the same folder, or build it again."
    if not path.exists():
        raise BadInput(f"{artifact} has no manifest: {path.name} is missing.", remedy)
    return parse_stored(Manifest, read_bytes(path, _MAX_MEGABYTES), str(path), remedy)
