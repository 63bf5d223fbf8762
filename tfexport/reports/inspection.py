"""The page for `inspect`."""

from collections.abc import Iterator

from tfexport.inspecting import Inspection, Subject
from tfexport.reports.build import describe_model
from tfexport.reports.page import UNTRAINED, Page, Table
from tfexport.runtime import tensorrt


def inspection_page(inspection: Inspection) -> Page:
    machine, subject = inspection.environment, inspection.subject
    rows = [
        ["CPU", machine.cpu],
        ["GPUs", ", ".join(machine.gpus) or "none"],
        ["Packages", ", ".join(f"{name} {version}" for name, version in machine.packages.items())],
        ["Builds", machine.builds],
        ["Runs", machine.runs],
    ]
    tables = [*(_tables(subject) if subject else ()), Table("This machine", ["", ""], rows)]
    title = describe_model(subject.name, subject.contract) if subject else "tfexport"
    return Page(title, list(_summary(subject)) if subject else [], tables, {"ok": True, **inspection.model_dump()})


def _summary(subject: Subject) -> Iterator[str]:
    contract, facts = subject.contract, subject.facts
    if not contract.trained:
        yield UNTRAINED
    yield f"{facts.parameters:,} parameters, {2 * facts.multiply_adds / 1e9:.1f} GFLOPs for each image"
    yield f"Input: uint8 {list(contract.input_shape)}, letterboxed" + ", BGR" * (contract.channels == 3)
    yield f"Output: FP32 {list(contract.output_shape)}, x1 y1 x2 y2 score class"
    if facts.rewrites:
        yield f"Rewrites: {', '.join(f'{name} ({count})' for name, count in facts.rewrites.items())}"
    if facts.kept_fp32:
        yield f"Kept in FP32: {', '.join(facts.kept_fp32)}"


def _tables(subject: Subject) -> Iterator[Table]:
    contract, head, engine = subject.contract, subject.facts.head, subject.engine
    channels = head.input_channels or ["?"] * len(contract.strides)
    levels = [
        [str(stride), f"{width} x {rows} x {columns}", str(rows * columns)]
        for stride, width, (rows, columns) in zip(contract.strides, channels, contract.grids, strict=True)
    ]
    layout = (
        f"one prediction for each cell: {head.box_channels or '?'} box channels, then {len(contract.names)} for classes"
    )
    yield Table(
        f"Head: {head.kind}", ["Stride", "Features", "Anchors"], levels, [f"{subject.anchors} anchors; {layout}."]
    )

    if attentions := engine.attentions if engine else subject.facts.attentions:
        fused = {True: "yes", False: "no", None: "unknown"}
        rows = [[it.module, *map(str, (it.tokens, it.heads, it.head_size)), fused[it.fused]] for it in attentions]
        yield Table("Attention", ["Module", "Tokens", "Heads", "Head size", "Fused"], rows)
    if engine and (kernels := engine.kernels):
        rows = [[name, str(count)] for name, count in (*kernels.by_precision.items(), ("all", kernels.count))]
        notes = [f"{kernels.traffic_bytes / 1e6:.0f} MB of traffic. Counts are not latencies.", subject.engine_status]
        yield Table(
            f"Kernels of {tensorrt.TITLES[engine.flavour]} {engine.version}", ["Input type", "Kernels"], rows, notes
        )
