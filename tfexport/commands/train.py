"""`train`: check everything, claim a run folder, and hand over to Ultralytics' trainer."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfexport.core.errors import BadInput
from tfexport.core.files import user_path
from tfexport.core.installation import wheels
from tfexport.core.options import StrPath
from tfexport.core.progress import Progress, silent
from tfexport.core.sources import ModelSource
from tfexport.runtime import gpus
from tfexport.runtime.compatibility import torch_fault
from tfexport.training import runs
from tfexport.training.data import read_data
from tfexport.training.settings import checked_settings

if TYPE_CHECKING:
    from tfexport.training.yolo.job import Outcome, Start, TrainingJob


@dataclass(frozen=True)
class Run:
    folder: Path
    best: Path
    last: Path
    start: "Start"
    outcome: "Outcome"
    imports: tuple[str, ...] = ()  # that a build of it needs


def train(
    model: StrPath | None = None,
    *,
    data: StrPath | None = None,
    start_from: StrPath | None = None,
    out: StrPath | None = None,
    resume: StrPath | None = None,
    imports: Sequence[str] = (),
    allow_large_attention: bool = False,
    progress: Progress = silent,
    on_start: Callable[[Path, "Start"], None] = lambda folder, start: None,
    **settings: Any,
) -> Run:
    """Train `model` on `data`, or finish the run `resume`. `settings` are Ultralytics' training arguments.

    `on_start` gets the run's folder and its new layers before the first epoch.
    """
    settings = checked_settings(settings, resuming=resume is not None)
    _require_torch_for(settings.get("device"))
    for fork in (
        it for it in imports if (user_path(it) / "ultralytics").is_dir() or (user_path(it) / "models").is_dir()
    ):
        raise BadInput(
            f"`train` runs the installed Ultralytics, and {fork} is a fork.",
            "Train with the fork's own trainer, or --import a file that defines your layers.",
        )
    if resume is not None:
        if any(it is not None for it in (model, start_from, out)):
            raise BadInput("a resumed run keeps its model, weights and folder.", "Drop MODEL, --from and --out.")
        return _resume(runs.find(resume), data, settings, imports, progress, on_start)
    if model is None or data is None:
        raise BadInput(
            "training needs a model and a dataset.",
            "Run `tfexport train yolo11s-tf-p5 --data data.yaml --from yolo11s.pt`, or pass --resume RUN.",
        )
    source = ModelSource.parse(model)
    if not source.is_yolo_file:
        raise BadInput(f"`train` does not take {source.name}.", "Name a checkpoint, a model YAML or a built-in model.")
    weights = _starting_checkpoint(source, start_from)
    wanted = None if out is None else runs.require_unused(user_path(out))
    dataset = read_data(data)

    progress("Building the network")
    from tfexport.training.yolo.preparation import new_job

    job, start = new_job(source, weights, imports, dataset, settings, allow_large_attention)
    with runs.claim(wanted, source.stem) as folder:
        runs.describe(folder, start.model_dump_json(indent=2), job.config)
        return _fit(job, folder, start, progress, on_start)


def _require_torch_for(device: str | None) -> None:
    """A PyTorch for a newer CUDA than the driver's sees no GPU, and would train for days on the CPU."""
    gpu = None if device in ("cpu", "mps") else gpus.choose(None)
    if gpu and wheels.cuda_major("torch") and (fault := torch_fault(gpu)):
        raise fault.or_else("To train on the CPU, pass --device cpu.")


def _starting_checkpoint(source: ModelSource, start_from: StrPath | None) -> Path | None:
    if start_from is None:
        return source.path if source.is_checkpoint else None
    if source.is_checkpoint:
        raise BadInput(f"{source.name} has weights of its own.", "Drop --from, or name a model YAML as MODEL.")
    path = user_path(start_from)
    if not path.is_file():
        raise BadInput(f"there is no file {path}, and nothing is ever downloaded.", "--from takes a .pt checkpoint.")
    return path


def _resume(
    folder: Path,
    data: StrPath | None,
    settings: dict[str, Any],
    imports: Sequence[str],
    progress: Progress,
    on_start: Callable[[Path, "Start"], None],
) -> Run:
    with runs.lock(folder):
        progress("Reading the last checkpoint")
        from tfexport.training.yolo.preparation import resumed_job

        job, start = resumed_job(
            folder / runs.LAST, folder / runs.RECORD, lambda saved: read_data(data or saved), settings, imports
        )
        return _fit(job, folder, start, progress, on_start)


def _fit(
    job: "TrainingJob", folder: Path, start: "Start", progress: Progress, on_start: Callable[[Path, "Start"], None]
) -> Run:
    from tfexport.training.yolo import ranks, trainer

    on_start(folder, start)
    try:
        outcome = (ranks.fit if job.ranks > 1 else trainer.fit)(job, folder, progress)
    except KeyboardInterrupt:
        if (folder / runs.LAST).exists():
            words = ["--resume", str(folder), *(word for it in job.imports for word in ("--import", str(it)))]
            raise KeyboardInterrupt(f"Go on with: tfexport train {shlex.join(words)}") from None
        raise
    return Run(folder, folder / runs.BEST, folder / runs.LAST, start, outcome, tuple(map(str, job.imports)))
