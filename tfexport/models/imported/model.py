"""An ONNX file of Ultralytics or one of its forks, as a model."""

import math
import re
from functools import cache

import onnx
import onnx_ir as ir

from tfexport.artifact import foreign
from tfexport.artifact.contract import Contract, TensorSpec
from tfexport.artifact.fitting import contract_for
from tfexport.artifact.foreign import ForeignContract
from tfexport.artifact.manifest import Source
from tfexport.core.errors import BadInput
from tfexport.core.installation import wheels
from tfexport.core.options import GraphOptions, Size
from tfexport.graph.decoding import spell_out_sigmoids
from tfexport.graph.editing import producer, shape
from tfexport.graph.naming import name_all
from tfexport.graph.simulation.rounding import rounded
from tfexport.graph.simulation.widening import as_fp32
from tfexport.models.imported import ends, freezing, scales
from tfexport.models.imported.base import OnnxModel
from tfexport.models.imported.reference import GraphReference

_TYPES: dict[int, str] = {onnx.TensorProto.FLOAT: "float32", onnx.TensorProto.FLOAT16: "float16"}
_RESIZES_RT_DETR = (8, 4, 190)  # a dynamic file of 8.3.253 runs at any size, and gives other boxes there
_CUT = {
    True: "Its own NMS is left out, with its thresholds: `Detector` and `predict` do that step, or --nms in the graph.",
    False: "Its own top-k is left out: `Detector` and `predict` do that step, or --nms in the graph.",
}


class ImportedModel(OnnxModel):
    own: ForeignContract

    def __init__(self, proto: onnx.ModelProto, source: Source) -> None:
        self.source, self._proto, name = source, proto, source.name
        self._metadata = foreign.from_text({it.key: it.value for it in proto.metadata_props})
        self._release = str(self._metadata.get("version", "0"))
        weights = {it.name for it in proto.graph.initializer}
        declared = [_declared(it) for it in proto.graph.input if it.name not in weights]
        self._image = foreign.image_input(name, self._metadata, declared)
        self.fixed_batch, _, *fixed = (int(it) if foreign.is_static(it) else None for it in declared[0][2])
        self._fixed_size = all(fixed)
        self.quantized = any("uantizeLinear" in it.op_type for it in proto.graph.node)
        self.parameters = sum(math.prod(it.dims) for it in proto.graph.initializer if it.data_type != it.INT64)
        self._opened = cache(self._open)
        self._converted = cache(lambda: freezing.in_our_opset(proto, name))
        _, self.own, self.whole = self._opened(self._image.shape[0], Size(*self._image.shape[2:]))
        self.keeps_proportions = not self._fixed_size and self.own.preprocessing.resize == "letterbox"
        self.notes = [_CUT[bool(self.own.suppressed_at)]] * (self.whole is not self.own)
        self.notes += [scales.KEPT] * self.quantized
        layers = (int(found[1]) for it in proto.graph.node if (found := re.match(r"/model\.(\d{1,4})/", it.name)))
        self.head_name = self.head_name if (last := max(layers, default=None)) is None else f"model.{last}"

    def contract(self, options: GraphOptions) -> Contract:
        name, own = self.source.name, self.own
        if self._fixed_size and options.size != own.size:
            raise _fixed(name, f"size, {own.size}", "--imgsz")
        if own.relative and options.size != own.size and wheels.release(self._release) < _RESIZES_RT_DETR:
            raise BadInput(
                f"{name} is an RT-DETR from an earlier Ultralytics, which is right only at {own.size}.",
                "Leave --imgsz out, or pass the checkpoint.",
            )
        if self.fixed_batch not in (None, options.batch):
            raise _fixed(name, f"batch, {self.fixed_batch}", "--batch")
        options.size.require_multiple_of(self.size_multiple)
        if options.branch and (options.branch == "one-to-one") != own.one_to_one:
            raise BadInput(f"{name} holds no {options.branch} branch.", "Leave --branch out.")
        theirs = self._opened(options.batch, options.size)[1]
        return contract_for(options, name, theirs.head, theirs.preprocessing, own.names, own.channels)

    def graph(self, contract: Contract) -> ir.Model:
        """What tracing gives for a checkpoint."""
        model = self._frozen(as_fp32(self._opened(contract.batch, contract.size)[0]))
        freezing.restore_splits(model)
        scales.require_usable(model, self.source.name)
        model.metadata_props.clear()
        model.doc_string = model.graph.doc_string = None
        ends.give_our_outputs(model, self._opened(contract.batch, contract.size)[1], contract)
        ends.take_our_input(model, contract)
        return model

    def reference(self, contract: Contract) -> GraphReference:
        model, theirs, _ = self._opened(self.fixed_batch or 1, contract.size)
        model = as_fp32(model)
        spell_out_sigmoids(model)
        taps = {name: str(it.name) for name, it in freezing.label(model).items()}
        if contract.frame:
            theirs = theirs.model_copy(update={"frame": contract.frame})
            pixels = contract.model_copy(update={"batch": theirs.batch})
            ends.take_our_input(model, pixels, fold=False)
            theirs = theirs.model_copy(update={"specs": (pixels.input, *theirs.predictions)})
        return GraphReference(model, theirs, taps, self.source.name, contract.batch)

    def as_candidate(self) -> GraphReference:
        """To be checked itself. Each FP16 result is rounded, as a GPU does."""
        model = rounded(self._opened(self.own.batch, self.own.size)[0])
        spell_out_sigmoids(model)
        how = ", rounding every FP16 tensor" * (self.own.precision == "fp16")
        return GraphReference(model, self.own, {}, self.source.name + how, self.own.batch)

    def named(self) -> ir.Model:
        """Static and in its own precision, with our names for its modules."""
        name_all(model := self._frozen(self._opened(self.own.batch, self.own.size)[0].clone()))
        return model

    def _frozen(self, model: ir.Model) -> ir.Model:
        freezing.fold_constants(model, self.source.name)
        freezing.label(model)
        return model

    def _open(self, batch: int, size: Size) -> tuple[ir.Model, ForeignContract, ForeignContract]:
        """The graph at one shape, up to any top-k or NMS of its own; its contract; and that of all the file."""
        name = self.source.name
        image = TensorSpec(self._image.name, "float32", (batch, self._image.shape[1], size.height, size.width))
        model = freezing.shaped(self._converted(), image, name)
        precision = "int8" if self.quantized else foreign.precision_of(self._metadata, self._image, b" ")

        def described() -> ForeignContract:
            values = list(model.graph.outputs)
            outputs = dict(zip((str(it.name) for it in values), freezing.computed(model, values, name), strict=True))
            return foreign.foreign_contract(name, self._metadata, image, outputs, precision)

        whole = described()
        kept = [it for spec in whole.predictions for it in model.graph.outputs if it.name == spec.name]
        raw, centres = _before_selection(model, whole)
        model.graph.outputs.clear()
        model.graph.outputs.extend([raw or kept[0], *kept[1:]])
        model = freezing.without_unused(model)
        if raw is None:
            return model, whole, whole
        cut = described()
        head = cut.head.model_copy(update={"nms_free": whole.one_to_one})
        known = {"one_to_one": whole.one_to_one, "suppressed_at": whole.suppressed_at}
        return model, cut.model_copy(update={"head": head, "centres": centres, **known}), whole


def _declared(value: onnx.ValueInfoProto) -> tuple[str, str, list[int | str]]:
    tensor = value.type.tensor_type
    dtype = _TYPES.get(tensor.elem_type) or onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    return value.name, dtype, [it.dim_value or it.dim_param for it in tensor.shape.dim]


def _fixed(name: str, what: str, flag: str) -> BadInput:
    return BadInput(f"{name} was exported with a fixed {what}.", f"Leave {flag} out, or export it with dynamic=True.")


def _before_selection(model: ir.Model, whole: ForeignContract) -> tuple[ir.Value | None, bool]:
    """Every anchor's box and scores, in a YOLO file that ends with a top-k or NMS. And whether boxes have centres."""
    if whole.form != "rows" or whole.relative:
        return None, False
    width = 4 + len(whole.names) + whole.head.extra
    values = (it for node in reversed(model.graph) if node.op_type == "Concat" for it in node.outputs if it.shape)
    fitting = (it for it in values if len(shape(it)) == 3 and shape(it)[:2] == (whole.batch, width))
    boxes = raw = next((it for it in fitting if foreign.strides_of(whole.size, shape(it)[2])), None)
    while node := producer(boxes, "Concat", "Mul"):
        boxes = node.inputs[1 if shape(node.inputs[0])[1:2] == (2,) else 0]
    # Releases differ. A far corner is a sum, and a size is a difference; an oriented box has only a size.
    last = producer(boxes, "Add", "Sub")
    return (raw, last.op_type == "Sub" or whole.head.task == "obb") if last else (None, False)
