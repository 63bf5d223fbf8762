"""Ultralytics' trainer, with each step replaced that would download, send, unpickle or lose something."""

import contextlib
import copy
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import distributed
from ultralytics.data.utils import get_split_fraction
from ultralytics.models import yolo
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils import RANK, callbacks
from ultralytics.utils.torch_utils import torch_distributed_zero_first, unwrap_model

from tfexport.core.errors import BadInput, TfexportError, summary
from tfexport.core.files import read_bytes, replacing, writing
from tfexport.core.progress import Progress
from tfexport.models.code.blame import blame
from tfexport.models.yolo.checkpoint import read_checkpoint
from tfexport.models.yolo.user_code import Code
from tfexport.training.yolo.dataset import ReadOnlyDataset
from tfexport.training.yolo.isolation import isolated
from tfexport.training.yolo.job import LOG, Outcome, TrainingJob
from tfexport.training.yolo.preparation import starting_network

_STOCK = {
    "detect": DetectionTrainer,
    "segment": yolo.segment.SegmentationTrainer,
    "pose": yolo.pose.PoseTrainer,
    "obb": yolo.obb.OBBTrainer,
}
_FP16_DEVICES = ("cuda",)
_RESUME_STATE = ("best_fitness", "ema", "optimizer", "scaler", "stopper", "updates")
_REMEDIES = {"memory": "Lower --batch or --imgsz.", "NaN": "Lower lr0, or set amp=false."}
_MAP = "metrics/mAP50-95(B)"


def fit(job: TrainingJob, folder: Path, progress: Progress) -> Outcome:
    # Ultralytics imports its loggers (Comet, MLflow and more) for a class with "Trainer" in its name.
    kind = type("Fitting", (_Overrides, _STOCK[job.arguments["task"]]), {})
    code, trainer = Code.of(job.imports), cast(Any, None)
    with writing(folder), isolated(folder / LOG) as warnings, code.importable():
        try:
            trainer = kind(job, code, folder, progress)
            trainer.train()
        except TfexportError:
            raise
        except Exception as error:
            in_their_code = job.imports and not isinstance(error, OSError)
            if not (in_their_code or isinstance(error, ValueError | RuntimeError | FileNotFoundError)):
                raise
            network = model if isinstance(model := getattr(trainer, "model", None), torch.nn.Module) else None
            remedy = next((it for sign, it in _REMEDIES.items() if sign in str(error)), "Correct that, and run again.")
            raise BadInput(
                f"Ultralytics' trainer stopped: {blame(error, network) if job.imports else summary(error)}",
                f"{remedy} Its log is {folder / LOG}.",
            ) from error
    return Outcome(
        device=f"GPUs {trainer.args.device}" if job.ranks > 1 else str(trainer.device),
        epochs=trainer.epoch + 1,
        resumed_after=trainer.start_epoch,
        metrics={key[8:]: value for key, value in (trainer.metrics or {}).items() if key.startswith("metrics/")},
        arguments=vars(trainer.args),
        notes=[*trainer.notes, *(f"Ultralytics: {text}" for text in warnings)],
    )


class _Overrides(DetectionTrainer):
    last: Path
    best: Path

    def __init__(self, job: TrainingJob, code: Code, folder: Path, progress: Progress) -> None:
        self.code = code
        self.job, self.progress, self.notes, self.batches_done = job, progress, list[str](), 0
        super().__init__(overrides={**job.arguments, "save_dir": str(folder)})
        self.callbacks = callbacks.get_default_callbacks()  # without usage events, for the validator

    def run_callbacks(self, event: str) -> None:
        """Report progress, and run none of Ultralytics' integrations."""
        if event in ("on_train_epoch_start", "on_train_batch_end"):
            self.batches_done = 0 if event == "on_train_epoch_start" else self.batches_done + 1
            validated = self.args.val and self.epoch > self.start_epoch and self.metrics
            score = f", after mAP {100 * self.metrics[_MAP]:.1f}" if validated else ""
            self.progress(f"Epoch {self.epoch + 1} of {self.epochs}{score}", self.batches_done, len(self.train_loader))

    def get_dataset(self) -> dict[str, Any]:
        return self.job.data

    def build_dataset(self, images: list[str], mode: str = "train", batch: int | None = None) -> ReadOnlyDataset:
        self.progress(f"Reading the {mode} labels")
        return ReadOnlyDataset(
            img_path=images,
            data=self.data,
            task=self.args.task,
            hyp=self.args,
            imgsz=self.args.imgsz,
            batch_size=batch,
            stride=self.stride,
            augment=mode == "train",
            rect=self.args.rect or mode != "train",
            pad=0.0 if mode == "train" else 0.5,
            cache=self.args.cache or None,
            single_cls=self.args.single_cls,
            classes=self.args.classes,
            fraction=get_split_fraction(self.args.fraction, mode),
        )

    def check_resume(self, overrides: dict[str, Any]) -> None:
        self.resume = self.args.resume

    def setup_model(self) -> Mapping[str, Any] | None:
        self.model, _, content = starting_network(self.job, self.code)
        return content if self.resume else None

    def resume_training(self, checkpoint: Mapping[str, Any] | None) -> None:
        super().resume_training(checkpoint)
        if checkpoint and RANK <= 0 and self.csv.exists():  # a row is written before its epoch is saved
            rows = self.csv.read_bytes().splitlines(keepends=True)
            with replacing(self.csv) as draft:
                draft.write_bytes(b"".join(rows[: self.start_epoch + 1]))

    def _setup_train(self) -> None:
        """Ultralytics checks FP16 on a model that it downloads. So set up in FP32, and check on this one."""
        self.wanted_amp = self.args.amp
        if self.args.amp != "bf16":
            self.args.amp = False
        super()._setup_train()

    def auto_batch(self) -> Any:
        self._choose_precision()
        return super().auto_batch()

    def _build_train_pipeline(self) -> None:
        self._choose_precision()
        super()._build_train_pipeline()

    def _choose_precision(self) -> None:
        asked, self.args.amp = self.args.amp != self.wanted_amp, self.wanted_amp
        if not asked or self.wanted_amp == "fp32" or self.device.type not in _FP16_DEVICES:
            return
        self.amp = _fp16_works(unwrap_model(self.model), self.data["channels"], self.device)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.amp)
        if not self.amp:
            self.notes.append("Trained in FP32: in FP16 this network's outputs are not finite on this GPU.")

    def save_model(self) -> bool:
        """Ultralytics writes in place, where a kill would cut the only copy short."""
        best, last = self.best, self.last
        drafts = [path.with_name(f".{path.name}") for path in (last, best)]
        drafts[1].unlink(missing_ok=True)
        try:
            with replacing(last, drafts[0]) as self.last, replacing(best, drafts[1]) as self.best:
                super().save_model()
        finally:
            self.best, self.last = best, last
        return True

    def _handle_nan_recovery(self, epoch: int) -> Any:
        """It reloads the last.pt of this process, but drops apostrophes from the path and then tries a download."""
        with self._plain_last() if "'" in str(self.last) and self.last.exists() else contextlib.nullcontext():
            return super()._handle_nan_recovery(epoch)

    @contextlib.contextmanager
    def _plain_last(self) -> Iterator[None]:
        last = self.last
        with tempfile.TemporaryDirectory() as scratch:
            self.last = shutil.copyfile(last, Path(scratch, last.name))
            try:
                yield
            finally:
                self.last = last

    def final_eval(self) -> None:
        """As Ultralytics' own, which would unpickle a best.pt from before a resume, and fetch the dataset again."""
        self.progress("Validating best.pt")
        with torch_distributed_zero_first(RANK):
            if RANK <= 0:
                if not self.best.exists():
                    shutil.copyfile(self.last, self.best)
                for path in (self.best, self.last):
                    self._strip(path)
        with torch.inference_mode():
            self.ema.ema.load_state_dict(self._read(self.best)[0].state_dict())
        # For a trainer's call, the validator first turns its plots off.
        self.validator.add_callback("on_val_start", lambda it: setattr(it.args, "plots", self.args.plots))
        self.metrics = self.validator(self)

    def _strip(self, path: Path) -> None:
        """Leave out what only a resume needs."""
        saved, content = self._read(path)
        network = copy.deepcopy(self.ema.ema).cpu()
        network.load_state_dict(saved.state_dict())
        network.args, network.criterion = vars(self.args), None
        network.half().to(memory_format=torch.contiguous_format)
        finished = {"model": network, "epoch": -1, "train_results": self.read_results_csv()}
        with replacing(path) as draft, draft.open("wb") as file:
            torch.save({**content, **dict.fromkeys(_RESUME_STATE), **finished}, file)

    def _read(self, path: Path) -> tuple[torch.nn.Module, Mapping[str, Any]]:
        return read_checkpoint(read_bytes(path), str(path), self.code)


def _fp16_works(network: Any, channels: int, device: torch.device) -> bool:
    """Some GPUs, such as the GTX 16 series, return NaN from FP16 convolutions."""
    images = torch.rand(2, channels, 128, 128, device=device)
    with torch.no_grad(), torch.autocast(device.type, torch.float16):
        output = copy.deepcopy(network).train()(images)
    output = output.get("one2many", output)
    works = (output["boxes"].isfinite().all() & output["scores"].isfinite().all()).int()
    if distributed.is_initialized():
        distributed.all_reduce(works, distributed.ReduceOp.MIN)
    return bool(works)
