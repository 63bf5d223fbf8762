"""The page for `inspect`."""

import textwrap
from collections.abc import Iterator

from tfexport.artifact.contract import Preprocessing
from tfexport.commands.inspect import InspectedModel, Inspection
from tfexport.core.installation.wheels import TITLES
from tfexport.reports.build import describe_model
from tfexport.reports.page import UNTRAINED, Page, Table

_LONGEST = 400  # characters


def inspection_page(inspection: Inspection) -> Page:
    machine, subject = inspection.environment, inspection.subject
    built_for = {name: f" (CUDA {major})" for name, major in machine.cuda_majors.items()}
    rows = [
        ["CPU", machine.cpu],
        ["GPUs", ", ".join(machine.gpus) or "none"],
        ["Driver", machine.driver or "none"],
        ["Packages", ", ".join(f"{name} {it}{built_for.get(name, '')}" for name, it in machine.packages.items())],
        ["Builds", machine.builds],
        ["Runs", machine.runs],
    ]
    tables = [*(_tables(subject) if subject else ()), Table("This machine", ["", ""], rows)]
    for problem in machine.problems:
        tables.append(Table(f"{problem.stops}: not available", [""], [], [problem.cause, *problem.remedy.splitlines()]))
    title = subject.name if subject else "tfexport"
    title = describe_model(title, subject.contract) if subject and subject.contract else title
    summary = [*inspection.notes, *(_summary(subject) if subject else ())]
    return Page(title, summary, tables, {"ok": True, **inspection.model_dump()})


def _summary(subject: InspectedModel) -> Iterator[str]:
    contract, facts = subject.contract, subject.facts
    if contract and not contract.trained:
        yield UNTRAINED
    yield from (f"{key}: {textwrap.shorten(str(it), _LONGEST)}" for key, it in (subject.stated or {}).items())
    if facts:
        yield from facts.notes
        yield f"{facts.parameters:,} parameters, {2 * facts.multiply_adds / 1e9:.3g} GFLOPs for each image"
    if contract:
        yield f"Layout: {contract.layout}. Frames: {_preprocessing(contract.preprocessing)}"
        for role, specs in (("Input", [contract.input]), ("Output", contract.outputs)):
            yield from (f"{role} {spec.name}: {spec.dtype} {list(spec.shape)}" for spec in specs)
    if facts and facts.rewrites:
        yield f"Rewrites: {', '.join(f'{name} ({count})' for name, count in facts.rewrites.items())}"
    if not (subject.engine and subject.engine.kernels):
        yield subject.engine_status
    if facts and facts.kept_fp32:
        yield f"Kept in FP32: {', '.join(facts.kept_fp32)}"


def _preprocessing(steps: Preprocessing) -> str:
    resize = "letterbox, in the top left corner" if steps.resize == "corner" else steps.resize
    normalized = [f"mean {list(steps.mean)}", f"deviation {list(steps.std)}"] * steps.normalizes
    return ", ".join([resize, *["antialiased"] * steps.antialias, *normalized])


def _tables(subject: InspectedModel) -> Iterator[Table]:
    if (contract := subject.contract) is None:
        return
    head, engine = contract.head, subject.engine
    levels = [
        [str(it.stride), f"{width} x {it.rows} x {it.columns}", str(it.anchors.stop - it.anchors.start)]
        for it, width in zip(contract.levels, head.features or ["?"] * len(head.strides), strict=True)
    ]
    notes = [f"Channels: {', then '.join(f'{count} {name}' for name, count in head.channels)}."]
    if levels:
        notes.append(f"{subject.anchors} anchors, {head.anchors_per_cell} for each cell.")
    if head.queries:
        notes.append(f"{head.queries} candidates{', picked by a top-k' * head.top_k}{', with no NMS' * head.nms_free}.")
    elif head.nms_free:
        notes.append("The one-to-one branch, which needs no NMS.")
    yield Table(
        f"Head: {head.kind} ({head.task})", ["Stride", "Features", "Anchors"] if levels else [""], levels, notes
    )

    if attentions := engine.attentions if engine else subject.facts and subject.facts.attentions:
        fused = {True: "yes", False: "no", None: "unknown"}
        rows = [
            [
                it.module,
                *(str(n or "") for n in (it.tokens, it.heads, it.head_size)),
                f"no: {it.reason}" if it.reason else fused[it.fused],
            ]
            for it in attentions
        ]
        yield Table("Attention", ["Module", "Tokens", "Heads", "Head size", "Fused"], rows)
    if engine and (kernels := engine.kernels):
        rows = [[name, str(count)] for name, count in (*kernels.by_precision.items(), ("all", kernels.count))]
        notes = [f"{kernels.traffic_bytes / 1e6:.0f} MB of traffic. Counts are not latencies.", subject.engine_status]
        yield Table(f"Kernels of {TITLES[engine.flavour]} {engine.version}", ["Input type", "Kernels"], rows, notes)
