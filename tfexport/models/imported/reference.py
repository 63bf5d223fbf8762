"""An ONNX graph as the reference of a check."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from tfexport.artifact.contract import Contract
from tfexport.graph.editing import Array
from tfexport.graph.probe import Probe, values_by_name
from tfexport.graph.selections import pin_selections
from tfexport.graph.simulation.sessions import describe_runtime, open_session
from tfexport.runtime.layouts import feed
from tfexport.runtime.runner import Outputs, Runner


class GraphReference(Runner):
    def __init__(self, model: ir.Model, contract: Contract, taps: Mapping[str, str], title: str, batch: int) -> None:
        """`taps` name each module's output. It is run on as many images as `batch`, or on one at a time."""
        self._model, self._taps, self._own = model, taps, contract
        self._session, self.modules = open_session(model), list(taps)
        self.backend = f"{title} ({describe_runtime()})"
        self.contract = contract if contract.batch == batch else contract.model_copy(update={"batch": 1})
        self.input = np.zeros(self.contract.input_shape, np.uint8)

    def _pixels(self) -> Array:
        return np.broadcast_to(self.input, self._own.input_shape).copy()

    def _run(self) -> Outputs:
        names = [spec.name for spec in self._own.outputs]
        return dict(zip(names, self._session.run(names, feed(self._own, self._pixels())), strict=True))

    def watch(self, modules: Iterable[str], visit: Callable[[str, Array], None], selections: Sequence[Array]) -> None:
        """Show `visit` these modules' outputs for the first image, with each top-k's indices as given."""
        model, wanted = self._model.clone(), set(modules)
        pin_selections(model, [it.repeat(self._own.batch, axis=0) for it in selections])
        values, names = values_by_name(model), [it for it in self._taps if it in wanted]
        if names:
            probe = Probe(model, [values[self._taps[it]] for it in names], self._own, as_written=True)
            for name, output in zip(names, probe.run(self._pixels()), strict=True):
                visit(name, output[:1])

    def fork(self) -> "GraphReference":
        forked = copy.copy(self)
        forked.input = np.zeros_like(self.input)
        return forked
