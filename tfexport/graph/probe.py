"""Running a graph for the sake of its inner tensors."""

from collections.abc import Sequence

import onnx_ir as ir

from tfexport.artifact.contract import Contract
from tfexport.core.images import Image
from tfexport.graph.editing import Array, Builder, tidy
from tfexport.graph.simulation.sessions import open_session
from tfexport.runtime.layouts import feed


class Probe:
    """It takes the model over: `outputs` become the only ones. `as_written` runs its nodes unfused and in order."""

    def __init__(
        self,
        model: ir.Model,
        outputs: Sequence[ir.Value],
        contract: Contract,
        gpu: int | None = None,
        as_written: bool = False,
    ) -> None:
        model.graph.outputs.clear()
        model.graph.outputs.extend(outputs)
        tidy(model)
        self._others = [str(it.name) for it in model.graph.inputs[1:]]
        self._session, self._contract = open_session(model, gpu, as_written), contract

    def run(self, pixels: Image, others: Sequence[Array] = ()) -> list[Array]:
        """`others` are for the inputs that were added to the graph."""
        given = dict(zip(self._others, others, strict=True))
        return list(self._session.run(None, {**feed(self._contract, pixels), **given}))


def values_by_name(model: ir.Model) -> dict[str | None, ir.Value]:
    """Names lead from a graph to its copies."""
    return {value.name: value for node in model.graph for value in node.outputs}


def after(value: ir.Value) -> Builder:
    """Adds nodes ahead of the first one that reads `value`."""
    return Builder(value.consumers()[0])
