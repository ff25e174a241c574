"""Which nodes ONNX Runtime runs in an integer kernel, and those nodes as the graph's operators.

Each function takes the layer with its inputs `x`, `x1` and `x2` as the file orders them. It returns
None if ONNX Runtime has no such kernel for it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qtool.arrays import Memory
from qtool.errors import InputError
from qtool.formats.onnx.model import Constant, OnnxNode, quantized
from qtool.graph.channels import channels_last, from_file
from qtool.graph.model import Layer, Value
from qtool.graph.records import BYTES
from qtool.graph.tflite import MOST_PADDING
from qtool.ops.convolution import Axis
from qtool.ops.gemm import bias_codes
from qtool.types.table import FLOAT32, INT8, INT32, INT64

Translation = Callable[[Layer], Layer | None]


def as_kernel(layer: Layer, node: OnnxNode) -> Layer | None:
    x, output = layer.inputs.get("x"), layer.outputs[0]
    if x is None or len(layer.outputs) != 1:
        return None
    if node.operator in ("quantize", "dequantize"):
        fits = all(_has_bytes(value) or value.dtype is FLOAT32 for value in (x, output))
        return _as(layer, node.operator, x=x) if fits and x.data is None else None
    is_integer = _has_bytes(x) and _has_bytes(output) and x.dtype is output.dtype
    if not (is_integer and node.operator in TRANSLATIONS and _clamps_nothing(node, output)):
        return None
    # Only MaxPool means the same on bare codes as on their real values.
    if not all(operand.scale for operand in (*node.operation.inputs[:2], *node.operation.outputs)):
        return _max_pool(layer) if node.operator == "maxpool" else None
    return TRANSLATIONS[node.operator](layer)


def _has_bytes(value: Value) -> bool:
    return value.dtype in BYTES and value.scales.size == 1


def _clamps_nothing(node: OnnxNode, output: Value) -> bool:
    """Return whether saturation does all that a Relu or Clip does, so that it is dropped."""
    ends = np.array(node.options.get("activation", (-math.inf, math.inf)), np.float32)
    return bool(quantized(output, ends).tolist() == [output.dtype.lowest, output.dtype.highest])


def _as(
    layer: Layer, operator: str, options: dict[str, Any] | None = None, **inputs: Value
) -> Layer:
    kept = {"definition": layer.options["definition"]}
    return replace(layer, operator=operator, inputs=inputs, options=kept | (options or {}))


def _convolution(layer: Layer) -> Layer | None:
    x, weights = layer.x, layer.input("x1")
    if not x.stored:
        return None
    filters, depth, *taps = weights.shape
    weights = replace(weights, shape=(filters, depth, *[1, *taps][-2:]))
    options = {"window": _window(layer, taps), "weight_axes": (0, 2, 3, 1)}
    is_depthwise = depth == 1 < x.shape[-1]
    return _weighted(layer, "depthwise_conv_2d" if is_depthwise else "conv_2d", weights, options)


def _gemm(layer: Layer) -> Layer | None:
    stated, weights = layer.node.options, layer.input("x1")
    if stated.get("transA") or (stated.get("alpha", 1), stated.get("beta", 1)) != (1, 1):
        return None
    axes = (0, 1) if stated.get("transB") else (1, 0)
    return _weighted(layer, "fully_connected", weights, {"weight_axes": axes})


def _matmul(layer: Layer) -> Layer | None:
    x, y = layer.x, layer.input("x1")
    if y.data is not None and len(y.shape) == 2 and not x.stored:
        return _gemm(layer)
    is_matrix = min(len(x.shape), len(y.shape)) >= 2 and y.axis in (None, len(y.shape) - 1)
    return _as(layer, "matmul", x=x, y=y) if is_matrix and _multiplies(x, y) else None


def _multiplies(x: Value, weights: Value) -> bool:
    """Return whether a kernel multiplies these types. None has uint8 weights for int8 input."""
    return bool(weights.scales.size) and weights.dtype in (INT8, x.dtype)


def _weighted(layer: Layer, operator: str, weights: Value, options: dict[str, Any]) -> Layer | None:
    x, bias, along = layer.x, layer.inputs.get("x2"), options["weight_axes"][0]
    if weights.data is None or not _multiplies(x, weights) or weights.axis not in (None, along):
        return None
    if bias is None:
        return _as(layer, operator, options, x=x, weights=weights)
    if bias.data is None or bias.size != weights.shape[along]:
        return None
    if bias.dtype is FLOAT32:  # ONNX Runtime quantizes it as it loads the model
        steps = bias_codes(bias.constant().values().ravel(), np.asarray(x.scale), weights.scales)
        bias = Constant.of(bias.name, Memory.of(np.clip(steps, INT32.lowest, INT32.highest), INT32))
    return (
        _as(layer, operator, options, x=x, weights=weights, bias=bias)
        if bias.dtype is INT32
        else None
    )


def _pairwise(layer: Layer, operator: str) -> Layer | None:
    x, y, output = layer.x, layer.input("x1"), layer.output
    if not (_has_bytes(y) and y.dtype is x.dtype):
        return None
    # Along the last axis that has several values, the kernel takes a repeated input as its second.
    lengths = (value.in_file.shape[::-1] + (1,) * 8 for value in (x, output))
    swapped = next((own == 1 for own, whole in zip(*lengths, strict=False) if whole > 1), True)
    return _as(layer, operator, {"swapped": swapped}, x=_beside(x, output), y=_beside(y, output))


def _beside(value: Value, output: Value) -> Value:
    """Return an operand whose axes line up with those of the output, which may be turned."""
    rank = len(output.in_file.shape)
    if not output.stored or value.size == 1 or (len(value.in_file.shape) == rank and value.stored):
        return value
    if value.data is None:
        raise InputError(f"qtool lacks it for {value.name!r}, which has fewer axes than an image")
    shape = (1,) * (rank - len(value.shape)) + value.shape
    image = channels_last(replace(value, shape=shape))
    turned = from_file(image, value.constant().values().reshape(1, *shape))[0]
    return replace(image, reader=Memory.of(turned, value.dtype), stored=None)  # type: ignore[call-arg]


def _max_pool(layer: Layer) -> Layer | None:
    if not (layer.x.stored and layer.x.has_parameters_of(layer.output)):
        return None
    window = _window(layer, layer.node.options["kernel_shape"])
    return _as(layer, "max_pool_2d", {"window": window}, x=layer.x)


def _average_pool(layer: Layer) -> Layer | None:
    x, stated = layer.x, layer.node.options
    if not x.stored:
        return None
    window = _window(layer, stated["kernel_shape"])
    if all(axis.taps == axis.inputs and axis.outputs == 1 and not axis.before for axis in window):
        return _global_average(layer)
    counted = {"counted_padding": x.offset} if stated.get("count_include_pad") else {}
    return _as(layer, "average_pool_2d", {"window": window, **counted}, x=x)


def _global_average(layer: Layer) -> Layer | None:
    axes = Constant.of("axes", Memory.of([1, 2], INT64))
    return _as(layer, "mean", {"keep_dims": True}, x=layer.x, axes=axes) if layer.x.stored else None


def _softmax(layer: Layer) -> Layer:
    """Before opset 13, a row is all axes from `axis` on."""
    node, shape = layer.node, layer.x.in_file.shape
    assert isinstance(node, OnnxNode)
    is_flat = node.options.get("opset", node.opsets[""]) < 13
    axis = range(len(shape))[node.options.get("axis", 1 if is_flat else -1)]
    apart = 1 if is_flat else math.prod(shape[axis + 1 :])
    rows = math.prod(shape[axis:]) // apart, apart
    is_last_axis = rows == (shape[-1], 1) and not layer.x.stored  # all that TFLite's rules take
    return _as(layer, "softmax", {"rows": rows, "beta": float(is_last_axis)}, x=layer.x)


def _of_one_code(layer: Layer, operator: str) -> Layer:
    return _as(layer, operator, {"alpha": layer.node.options.get("alpha", 0.01)}, x=layer.x)


def _window(layer: Layer, taps: list[int]) -> tuple[Axis, Axis]:
    """Work out a window's axes. The output's shape is known, so only the first padding counts."""
    stated, axes, ones = layer.node.options, [], [1] * len(taps)
    sides = (value.in_file.shape[2:] for value in (layer.x, layer.output))
    steps = stated.get("strides", ones), stated.get("dilations", ones)
    for numbers, pad in zip(
        zip(*sides, taps, *steps, strict=True), stated.get("pads", [0, 0]), strict=False
    ):
        axis = Axis._make((*numbers, pad, 1))
        if stated.get("auto_pad", "").startswith("SAME"):
            total = max(0, axis.places - axis.inputs)
            axis = axis._replace(before=(total + (stated["auto_pad"] == "SAME_LOWER")) // 2)
        if axis.places - axis.inputs > MOST_PADDING or min(axis[:5]) < 1:
            raise InputError(f"it has {axis.taps} taps and pads by {axis.places - axis.inputs:,}")
        axes.append(axis)
    down, across = [Axis(1, 1), *axes][-2:]
    return down, across


TRANSLATIONS: dict[str, Translation] = {
    "conv": _convolution,
    "gemm": _gemm,
    "matmul": _matmul,
    "add": partial(_pairwise, operator="add"),
    "mul": partial(_pairwise, operator="mul"),
    "maxpool": _max_pool,
    "averagepool": _average_pool,
    "globalaveragepool": _global_average,
    "softmax": _softmax,
    "sigmoid": partial(_of_one_code, operator="logistic"),
    "leakyrelu": partial(_of_one_code, operator="leaky_relu"),
    "relu": partial(_of_one_code, operator="relu"),
}
