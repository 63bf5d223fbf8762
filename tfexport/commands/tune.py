"""`tune`: the best build for this machine, found by measuring."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from typing_extensions import Unpack

from tfexport import __version__
from tfexport.artifact.store import Destination
from tfexport.calib.options import QuantizationOptions
from tfexport.commands import settings, tune_options
from tfexport.commands.repeating import build_command
from tfexport.commands.signatures import with_keywords
from tfexport.core.errors import BadInput
from tfexport.core.files import user_path
from tfexport.core.keywords import BuildSetKeywords, TuneKeywords
from tfexport.core.machine import describe_cpu
from tfexport.core.options import DEFAULT_MAX_LOSS, DEFAULT_OUT, EIGHT_BITS, GraphOptions
from tfexport.core.progress import silent
from tfexport.core.sources import ModelLike
from tfexport.data.datasets import Dataset, load_dataset
from tfexport.runtime import gpus
from tfexport.tuning import halves
from tfexport.tuning.results import Goal, Tuning

if TYPE_CHECKING:
    from tfexport.models.original import Original

_MAX_MAP_LOSS = 1.0
_FOR_RANGES = 4  # images
_CHECKED_IMAGES = 64
_FEW_IMAGES = 200
_NOT_MEASURED = ("progress", "time_limit", "max_latency", "force", "out")  # no measurement depends on these


@with_keywords
def tune(models: ModelLike | Sequence[ModelLike], **options: Unpack[TuneKeywords]) -> Tuning:
    """Write the fastest artifact within `max_loss`, or the most accurate within `max_latency`.

    The loss is counted from the first model, in FP32 at `imgsz`. The same call resumes a search that was cut short.
    """
    sources, (latency, allowed) = tune_options.sources_of(models), tune_options.limits_of(options)
    if options.get("data") is None:
        raise BadInput("tune needs --data.", "Pass typical images: a folder, a data.yaml or a COCO JSON file.")
    sizes = [it] if (it := options.get("imgsz")) is not None else []
    for_graphs = cast(BuildSetKeywords, {**options, "imgsz": sizes, "source_size": [], "portrait": None, "calib": None})
    first, out = next(iter(sources)), user_path(options.get("out") or DEFAULT_OUT)
    graph, builder = settings.first_graph(for_graphs, sources[first]), settings.builder_options(options)
    cameras = settings.cameras([it] if (it := options.get("source_size")) else [], options.get("portrait"))
    dataset, gpu = load_dataset(options.get("data")), gpus.choose(device := options.get("device"))
    toolchain, notes = tune_options.toolchain_for(options, graph, gpu)
    precisions, images = tune_options.precisions_for(options, toolchain, gpu is not None), halves.halves(dataset)
    quantization, stamps = tune_options.quantization_for(options, precisions, images), halves.stamps(images)
    Destination(out, "tune", "", force=True)  # which proves that the folder can be written to

    from tfexport import pipeline
    from tfexport.parity.references import open_reference
    from tfexport.tuning import accuracy, candidates, choice
    from tfexport.tuning.journal import Journal
    from tfexport.tuning.search import Search
    from tfexport.tuning.trials import Trials
    from tfexport.tuning.workshop import Workshop

    progress = choice.TimeLimit(allowed, options.get("progress", silent))
    loading = settings.loading(options, len(sources) > 1)
    loaded = {name: pipeline.load(it, loading, progress) for name, it in sources.items()}
    graphs = _largest_graphs(loaded, for_graphs)
    contracts = {name: it.contract(replace(graphs[name], precision="fp32")) for name, it in loaded.items()}
    metric = accuracy.metric_for(contracts, dataset)
    goal, quantization = _goal(options.get("max_loss"), latency, metric, quantization)

    hardware = str(gpu or describe_cpu())
    asked = sorted((key, str(it)) for key, it in options.items() if key not in _NOT_MEASURED)
    machine = __version__, hardware, toolchain and toolchain.library.title
    journal = Journal(out, (machine, [it.source for it in loaded.values()], asked, goal.max_loss, stamps))
    job = pipeline.Job(halves.first(images["choosing"], _FOR_RANGES), toolchain, quantization, progress)
    judge = accuracy.Judge(images, metric, lambda: open_reference(loaded[first], contracts[first]), progress)
    plain = candidates.Candidate(first, replace(graphs[first], optimize=False), builder)
    trials = Trials(Workshop(loaded, job, device, journal), judge, journal, progress, plain)
    frame = cameras[0] if cameras else candidates.typical_frame(images["choosing"].samples)
    ladders = {name: candidates.ladders(it, graphs[name].size, frame) for name, it in loaded.items()}
    search = Search(trials, goal, ladders, precisions)

    trials.start()
    complete = progress.attempt(search.run)
    winner, result = choice.choose(search, halves.first(images["confirming"], _CHECKED_IMAGES), complete)
    source, used = sources[winner.model], trials.workshop.toolchain(winner)
    name = f"{source.stem}-{winner.graph.tag}{used.tag if used else ''}"
    artifact = Destination(out, name, source.origin, bool(options.get("force"))).commit(result)
    if complete:
        journal.discard()
    return Tuning(
        artifact=artifact,
        command=build_command(source, winner.graph, used, artifact, options),
        goal=goal,
        metric=metric,
        reference=f"{first} in FP32 at {plain.graph.size}",
        images=(len(images["choosing"].samples), len(images["confirming"].samples)),
        executed=trials.executed,
        hardware=hardware if trials.on_gpu else describe_cpu(),
        on_gpu=trials.on_gpu,
        complete=complete,
        resumed=journal.resumed,
        candidates=tuple(choice.rows(search, winner)),
        notes=(*notes, *dataset.notes, *_doubts(dataset, metric)),
    )


def _largest_graphs(models: Mapping[str, "Original"], options: BuildSetKeywords) -> dict[str, GraphOptions]:
    from tfexport.models.imported.own import OwnFile

    graphs = {name: settings.graphs_for(it, options)[0] for name, it in models.items()}
    for name, graph in graphs.items():
        if graph.precision in EIGHT_BITS or isinstance(models[name], OwnFile):
            raise BadInput(f"{name} is already built, so little is left to choose.", "Pass its checkpoint.")
    return graphs


def _goal(
    max_loss: float | None, latency: float | None, metric: str, quantization: QuantizationOptions | None
) -> tuple[Goal, QuantizationOptions | None]:
    """A quantization's own budget is in points of agreement, and the two defaults give the rate."""
    usual = DEFAULT_MAX_LOSS if metric == "agreement" else _MAX_MAP_LOSS
    max_loss = usual if max_loss is None and latency is None else max_loss
    if quantization and max_loss is not None:
        quantization = replace(quantization, max_loss=min(max_loss * DEFAULT_MAX_LOSS / usual, 100))
    return Goal(max_loss=max_loss, max_latency_ms=latency), quantization


def _doubts(dataset: Dataset, metric: str) -> list[str]:
    doubts = {
        "The labels are not of the models' classes, so they were not used.": dataset.labelled and metric == "agreement",
        f"On {len(dataset.samples)} images, {metric} moves by a point or more by chance. More make the choice surer.": (
            len(dataset.samples) < _FEW_IMAGES
        ),
    }
    return [text for text, holds in doubts.items() if holds]
