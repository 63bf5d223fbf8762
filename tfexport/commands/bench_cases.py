"""The rows of a benchmark before they are timed: each model on each runtime, and each artifact on its own."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

from tfexport.artifact.contract import Contract
from tfexport.artifact.description import Description
from tfexport.artifact.manifest import Check, GraphInfo, KernelSummary
from tfexport.artifact.reading import ArtifactFile
from tfexport.bench.results import Row
from tfexport.commands import foreign
from tfexport.core.errors import BadInput, Unavailable
from tfexport.core.options import EIGHT_BITS, Device
from tfexport.core.progress import Progress
from tfexport.data.datasets import Dataset
from tfexport.engines.toolchain import Toolchain
from tfexport.parity.accuracy import LABEL_MEASURES
from tfexport.parity.checking import check_against
from tfexport.parity.comparison import label_measures
from tfexport.parity.gate import Expectations
from tfexport.pipeline import Loaded, check, export, finish, make
from tfexport.runtime import gpus
from tfexport.runtime.compatibility import torch_fault
from tfexport.runtime.loading import open_file, open_onnx, open_plan
from tfexport.runtime.runner import Runner

if TYPE_CHECKING:
    from tfexport.models.model import Model


@dataclass(frozen=True)
class BenchmarkCase:
    row: Row
    contract: Contract
    facts: GraphInfo | None  # an engine from Ultralytics does not say
    open: Callable[[], Runner]  # raises Unavailable if it cannot run here
    parity: Callable[[Runner], Check | None]

    @property
    def has_transformer(self) -> bool:
        return bool(self.facts and self.facts.transformer_blocks) or bool(self.contract.head.queries)


def from_model(name: str, loaded: Loaded, toolchain: Toolchain | Unavailable, device: Device) -> list[BenchmarkCase]:
    from tfexport.models.torch_runner import TorchRunner  # PyTorch is loaded by now; artifacts alone never need it

    model, job = loaded.model, replace(loaded.job, toolchain=toolchain if isinstance(toolchain, Toolchain) else None)
    graph = check(finish(export(replace(loaded, job=job))))
    result = make(graph)
    onnx, engine = result.record.onnx, result.record.engine
    contract = result.record.contract
    made = [onnx.check, *([engine.check] if engine and engine.check else [])]

    def parity(runner: Runner) -> Check:
        if isinstance(runner, TorchRunner):
            return check_against(model, runner, None, job.dataset, job.progress, Expectations()).check
        earlier = next((it for it in made if it.executed.startswith(runner.backend)), None)  # and says how it rounded
        return earlier or graph.compare(runner)

    def open_engine() -> Runner:
        if isinstance(toolchain, Unavailable):
            raise toolchain
        assert engine and result.plan
        if engine.not_executed:
            raise Unavailable(f"built but not executed: {engine.not_executed}.", "")
        return open_plan(result.plan, name, contract, engine, device)

    def open_pytorch() -> Runner:
        if (gpu := gpus.choose(device)) and (fault := torch_fault(gpu)):
            raise fault
        return TorchRunner.deployed(cast("Model", model), contract, gpu)

    changes = [contract.tensors.for_other_tool and contract.layout, loaded.options.branch, contract.nms and "NMS"]
    variant = ", ".join(it for it in changes if isinstance(it, str))
    case = partial(_case, name, contract, onnx.facts, parity, variant=variant)
    in_pytorch = case("PyTorch", open_pytorch)
    return [
        *([] if contract.precision in EIGHT_BITS else [in_pytorch]),  # it would run in float under that name
        case("ONNX Runtime", lambda: open_onnx(result.onnx, name, device)),
        case("TensorRT", open_engine, engine.kernels if engine else None),
    ]


def from_artifact(
    name: str, file: ArtifactFile, dataset: Dataset | None, device: Device, progress: Progress
) -> BenchmarkCase:
    """Its parity is the one that its build recorded, since the model is not at hand. Its mAP is measured now."""
    opener = partial(open_file, file, device)

    def parity(recorded: Check | None, runner: Runner) -> Check | None:
        if dataset is None or not (recorded or file.is_foreign):
            return recorded
        recorded = recorded or Check(executed=runner.backend, reference="nothing", images=0, measures=())
        measures = [it for it in recorded.measures if it.name not in LABEL_MEASURES]  # those were on other images
        measures += label_measures(runner, dataset, progress)
        return recorded.model_copy(update={"measures": tuple(measures)}) if measures else None

    if file.header is not None:
        with opener() as runner:  # only the loaded plan knows its shapes
            return _case(name, runner.contract, None, partial(parity, None), "TensorRT", opener)
    if file.is_foreign:
        model = foreign.imported(file)
        return _case(name, model.whole, foreign.as_it_is(model).facts, partial(parity, None), "ONNX Runtime", opener)
    artifact = Description(file)
    contract, facts, check = artifact.contract, artifact.facts, None
    if engine := artifact.engine:
        return _case(name, contract, facts, partial(parity, engine.check), "TensorRT", opener, engine.kernels)
    with contextlib.suppress(BadInput):  # an edited graph is timed all the same
        check = artifact.onnx.record(name).check if artifact.onnx else None
    return _case(name, contract, facts, partial(parity, check), "ONNX Runtime", opener)


def _case(
    name: str,
    contract: Contract,
    facts: GraphInfo | None,
    parity: Callable[[Runner], Check | None],
    runtime: str,
    opener: Callable[[], Runner],
    kernels: KernelSummary | None = None,
    variant: str = "",  # an artifact's name says that already
) -> BenchmarkCase:
    row = Row(
        model=name,
        trained=contract.trained,
        size=str(contract.size),
        batch=contract.batch,
        precision=contract.precision,
        variant=variant,
        runtime=runtime,
        parameters=facts.parameters if facts else None,
        flops=2 * facts.multiply_adds if facts else None,
        kernels=kernels,
    )
    return BenchmarkCase(row, contract, facts, opener, parity)
