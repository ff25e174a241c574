"""Puts an ONNX model into the terms of the neutral graph.

A node for which ONNX Runtime has an integer kernel becomes one of the graph's own operators, in
`kernels.py`. Any other is computed as the standard defines it, in floats.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from qtool.errors import InputError
from qtool.formats.base import listed
from qtool.formats.graph_file import StoredGraph
from qtool.formats.onnx.model import OnnxNode, require_static
from qtool.graph.channels import channels_last
from qtool.graph.model import Graph, Layer, Value
from qtool.graph.onnx.kernels import as_kernel
from qtool.graph.operators import explained
from qtool.types.dtype import NDArray
from qtool.types.table import INT8

# These move or choose values, or round once as IEEE 754 says, so every program agrees on them.
EXACT = set(
    """abs add and argmax argmin cast ceil clip concat depthtospace dequantize div equal expand
    flatten floor gather gatherelements gathernd globalmaxpool greater identity leakyrelu less max
    maxpool min mul neg not or pad prelu quantize reducemax reducemin relu reshape round slice
    spacetodepth split sqrt squeeze sub tile transpose unsqueeze where dropout""".split()  # noqa: SIM905
)


def graph_of(stored: StoredGraph) -> Graph:
    """Return the graph. A layer that qtool lacks says so, and is refused only if it is needed."""
    require_static(stored)
    computed = [*stored.inputs, *(value for node in stored.nodes for value in node.outputs)]
    if not any(value.scales.size or "scales" in (value.unreadable or "") for value in computed):
        raise InputError(
            "this is a float model (at most its weights are quantized), and trace runs integer "
            "ones: convert it with onnxruntime.quantization.quantize_static"
        )
    has_rows = any("conv" in n.operator and len(n.outputs[0].shape) == 3 for n in stored.nodes)
    images = {
        v: channels_last(v) for v in computed if len(v.shape) in ((3, 4) if has_rows else (4,))
    }
    layers = [_layer(cast(OnnxNode, node), images) for node in stored.nodes]
    inputs, outputs = (
        tuple(images.get(v, v) for v in end) for end in (stored.inputs, stored.outputs)
    )
    notices = tuple(_notices(layers))
    return Graph(tuple(layers), inputs, outputs, runtime="onnxruntime", notices=notices)


def _layer(node: OnnxNode, images: Mapping[Value, Value]) -> Layer:
    inputs = {f"x{i or ''}": images.get(v, v) for i, v in enumerate(node.inputs) if v}
    outputs = tuple(images.get(value, value) for value in node.outputs)
    is_nearest = node.operator == "resize" and node.options.get("mode", "nearest") == "nearest"
    options = {
        "definition": partial(_evaluated, node),
        "inexact": not (node.operator in EXACT or is_nearest),
    }
    layer = Layer(node, "as_defined", inputs, outputs, options)
    try:
        if node.custom:
            raise InputError(f"qtool lacks the custom operator {node.operator}")
        if node.unreadable:
            raise InputError(f"qtool lacks it with {node.unreadable}")
        for value in (*inputs.values(), *outputs):
            if value.dtype and -1 in value.shape:
                raise InputError(f"the shape of {value.name!r} depends on the input's values")
        with explained():
            return as_kernel(layer, node) or _with_plain_outputs(layer)
    except InputError as error:
        return replace(layer, lacking=str(error))


def _with_plain_outputs(layer: Layer) -> Layer:
    for value in layer.outputs:
        if not value.dtype.in_numpy:
            raise InputError(f"qtool lacks it with {value.dtype} results")
    return layer


def _evaluated(node: OnnxNode, computed: Sequence[NDArray]) -> list[NDArray]:
    """Return a node's results for one example, given its inputs that are no constants."""
    rest = iter(computed)

    def array_of(value: Value) -> NDArray:
        return next(rest) if value.data is None else value.constant().values()

    return node.evaluate([array_of(value) if value else None for value in node.inputs])


def _notices(layers: Sequence[Layer]) -> Iterator[str]:
    """Say where ONNX Runtime, as it is set up by default, may give other integers."""
    usable = [layer for layer in layers if not layer.lacking]
    if inexact := [layer.name for layer in usable if layer.options.get("inexact")]:
        yield (
            f"ONNX Runtime runs {listed(inexact, show=str)} in floats whose last bits it does not "
            "promise, so there and in later layers its results may differ"
        )
    nodes = [cast(OnnxNode, layer.node) for layer in usable]
    in_qdq = (node for node in nodes if node.operation.stated is node.proto)
    if any(node.operation.outputs[0].scale and node.outputs[0].dtype is INT8 for node in in_qdq):
        yield (
            "these are ONNX Runtime's integers with the session option session.qdqisint8allowed=1: "
            "on x86 it otherwise runs some layers of an int8 QDQ model in floats"
        )
    rounded_again = (n for n in nodes if n.operator == "quantize" and n.operation.inputs[0].scale)
    if names := [node.label for node in rounded_again]:
        yield (
            f"ONNX Runtime may merge {listed(names, show=str)} with the rounding before it, unless "
            "the session option session.disable_double_qdq_remover=1 is set"
        )
