"""Names that lead from the file, and from TensorRT's kernels, back to PyTorch's modules.

A node is `<module>/<operator>_<number>`. A tensor that equals a module's output is named after the module.
"""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile

import onnx_ir as ir

from tfexport.core.errors import BadInput
from tfexport.graph.editing import MODULE, TAP, inputs


def name_all(model: ir.Model) -> None:
    graph = model.graph
    constants = list(graph.initializers.values())
    graph.initializers.clear()
    named: set[ir.Value] = set()
    taps = {value.name for value in (*graph.inputs, *graph.outputs)}
    for number, node in enumerate(graph):
        node.name = f"{module_of(node)}/{node.op_type}_{number}"
        for index, value in enumerate(node.outputs):
            if not value.is_graph_output():
                tap = value.meta.get(TAP)
                value.name = f"{node.name}:{index}" if tap is None or tap in taps else tap
                taps.add(value.name)
        for index, value in enumerate(inputs(node)):
            if value.const_value is not None and value not in named:
                value.name = f"{node.name}:constant{index}"
                named.add(value)
    for value in constants:
        graph.register_initializer(value)


def read_names(model: ir.Model) -> None:
    """The reverse, for a graph from one of our files that is to be edited and named again."""
    for node in model.graph:
        node.meta[MODULE] = module_of(node)
        for value in node.outputs:
            if "/" not in str(value.name) and not value.is_graph_output():
                value.meta[TAP] = value.name


def partial_tap(tap: str, channels: slice) -> str:
    """The name of a tensor that equals some channels of a module's output."""
    module, known = parse_tap(tap)
    offset = known.start or 0
    return f"{module}[{offset + channels.start}:{offset + channels.stop}]"


def parse_tap(name: str) -> tuple[str, slice]:
    match = re.fullmatch(r"(.*)\[(\d+):(\d+)\]", name)
    return (match[1], slice(int(match[2]), int(match[3]))) if match else (name, slice(None))


def matches(name: str, globs: Sequence[str]) -> bool:
    """A glob names layers, or modules with all that is in them."""
    return any(fnmatchcase(name, glob + ending) for glob in globs for ending in ("", ".*", "[#]*"))


def require_matches(globs: Sequence[str], model: ir.Model, layers: Sequence[str] = ()) -> None:
    modules = [it for it in dict.fromkeys(map(module_of, model.graph)) if it]
    for glob in globs:
        if not any(matches(name, [glob]) for name in (*modules, *layers)):
            examples = ", ".join((layers or modules)[:: len(layers or modules) // 3 + 1])
            raise BadInput(
                f"--keep-float {glob!r} matches no layer.",
                f"Layers are named as PyTorch's modules, such as {examples}.",
            )


def module_of(node: ir.Node) -> str:
    """The module of a node, in a graph being edited or in one read from a file."""
    return str(node.meta[MODULE]) if MODULE in node.meta else (node.name or "").rpartition("/")[0]


def common_module(nodes: Iterable[ir.Node]) -> str:
    """The innermost one that holds them all."""
    levels = zip(*(module_of(it).split(".") for it in nodes), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
