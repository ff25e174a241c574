"""The rules of ONNX Runtime's CPU kernels. Each step is one float32 operation, and ties go to even.

Options: a softmax's `rows` are how long a row is and how far apart its values lie, in the file's
order. An add with `swapped` has the kernel's two inputs change roles. `definition` computes one
example of an operator that has no record of its own, and `inexact` says that no runtime promises
its last bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from qtool.graph.channels import from_file, to_file
from qtool.graph.codes import clamped, in_pieces, table_step
from qtool.graph.model import Layer, Value
from qtool.graph.operators import conversions, pooling, weighted
from qtool.graph.operators.pairs import pairwise
from qtool.graph.records import ANY_TYPE, BYTES, Operator, Rule
from qtool.graph.step import HostStep, Step
from qtool.ops import runtimes
from qtool.ops.convolution import padded
from qtool.ops.rule import fma
from qtool.ops.runtimes import Library
from qtool.types.dtype import NDArray
from qtool.types.table import FLOAT32

ONNX, F32 = Library.ONNX, np.float32
# Its logistic function is 0.5 + x * P(x^2) / Q(x^2). The highest power comes first.
LOGISTIC_P = (
    *(4.37031012579801e-11, 1.15627324459942e-07, 6.08574864600143e-05),
    *(8.51377133304701e-03, 2.48287947061529e-01),
)
LOGISTIC_Q = (
    *(6.10247389755681e-13, 5.76102136993427e-09, 6.29106785017040e-06),
    *(1.70198817374094e-03, 1.16817656904453e-01, 9.93151921023180e-01),
)


def add(layer: Layer, rule: Rule) -> Step:
    """Add the codes by two fused multiply-adds to one constant, which holds both offsets."""
    x, y, output = layer.x, layer.input("y"), layer.output
    order = slice(None, None, -1 if layer.options.get("swapped") else 1)
    (of_a, za), (of_b, zb) = [(v.scale / output.scale, F32(v.offset)) for v in (x, y)][order]
    start = output.offset - fma(np.array([of_a]), za, of_b * zb)

    def function(*codes: NDArray) -> NDArray:
        a, b = codes[order]
        return clamped(np.rint(fma(a, of_a, fma(b, of_b, start))), output)

    ratios = {
        "input_multiplier": x.scale / output.scale,
        "second_multiplier": y.scale / output.scale,
    }
    return pairwise(layer, function, **ratios, bias=start)


def product(layer: Layer, rule: Rule) -> Step:
    x, y, output = layer.x, layer.input("y"), layer.output
    real = x.scale * y.scale / output.scale

    def function(a: NDArray, b: NDArray) -> NDArray:
        steps = (_centred(x, a) * _centred(y, b)).astype(F32) * real
        return clamped(np.rint(steps + output.offset), output)

    return pairwise(layer, function, multiplier=real)


def matrix_product(layer: Layer, rule: Rule) -> Step:
    """Multiply stacks of matrices, both of which may be computed. Float64 holds the sums."""
    x, y, output = layer.x, layer.input("y"), layer.output
    real, rank = x.scale * y.scales / output.scale, 1 + len(output.in_file.shape)

    def compute(*arrays: NDArray) -> NDArray:
        a, b = to_file(x, arrays[0] - x.offsets), to_file(y, arrays[1] - y.offsets)
        a, b = (np.expand_dims(m, tuple(range(1, 1 + rank - m.ndim))) for m in (a, b))
        sums = np.matmul(a, b, dtype=np.float64).astype(F32)
        return from_file(output, clamped(np.rint(sums * real) + output.offset, output))

    return HostStep(layer, (x, y), compute, numbers={"multiplier": real})


def mean(layer: Layer, rule: Rule) -> Step:
    """Average each channel of an image."""
    x, output, count = layer.x, layer.output, layer.x.size // layer.output.size
    real = x.scale / (output.scale * count)

    def compute(codes: NDArray) -> NDArray:
        sums = codes.sum((2, 3), np.int32) - count * x.offset
        return clamped(np.rint(sums.astype(F32) * real) + output.offset, output)

    return HostStep(layer, (x,), compute, numbers={"multiplier": real})


def average_pool(layer: Layer, rule: Rule) -> Step:
    """Add a window's real values in the order of its rows, and divide by their count."""
    x, output, (down, across) = layer.x, layer.output, layer.options["window"]
    counted = layer.options.get("counted_padding")

    def sums(images: NDArray, fill: float) -> NDArray:
        whole = padded(images.reshape(-1, *images.shape[-3:]), down, across, fill)  # type: ignore[arg-type]
        taps = np.ndindex(down.taps, across.taps)
        return np.asarray(sum(whole[:, down.tap(i), across.tap(j)] for i, j in taps))

    counts = sums(np.ones((*x.shape[1:3], 1), F32), counted is not None)
    fill = 0 if counted is None else (counted - x.offset) * x.scale

    def compute(codes: NDArray) -> NDArray:
        means = sums(x.real(codes), fill) / counts
        return clamped(np.rint(means / output.scale + output.offset), output)

    return HostStep(layer, (x,), compute)


def softmax(layer: Layer, rule: Rule) -> Step:
    """Compute softmax from exponentials that are scaled up nearly as far as their sum allows."""
    x, output = layer.x, layer.output
    length, apart = layer.options.get("rows", (x.shape[-1], 1))
    headroom = math.log(np.finfo(F32).max / length) - 5
    table = np.exp(headroom - np.arange(256) * float(x.scale)).astype(F32)
    steps = np.floor(1 / output.scale)

    def function(rows: NDArray) -> NDArray:
        powers = table[rows.max(-1, keepdims=True).astype(np.int32) - rows]
        total = np.cumsum(powers, -1)[..., -1:]  # in order, as `sum` would not add them
        return clamped(np.rint(powers * steps / total) + output.offset, output)

    def compute(codes: NDArray) -> NDArray:
        rows = to_file(x, codes).reshape(-1, length, apart).swapaxes(1, 2)
        result = in_pieces(function, output, rows, row=length).swapaxes(1, 2)
        return from_file(output, result.reshape(-1, *output.in_file.shape))

    return HostStep(layer, (x,), compute, numbers={"exponentials": table})


def through_floats(
    layer: Layer, rule: Rule, function: Callable[[NDArray, Layer], NDArray] = lambda x, _: x
) -> Step:
    """Dequantize each code, apply a function, and quantize the result."""
    x, output = layer.x, layer.output
    return table_step(
        layer, lambda q: np.rint(function(x.real(q), layer) / output.scale) + output.offset
    )


def as_defined(layer: Layer, rule: Rule) -> Step:
    reads = tuple(value for value in layer.inputs.values() if value.data is None)

    def compute(*arrays: NDArray) -> list[NDArray]:
        count = max(map(len, arrays), default=1)
        given = [np.broadcast_to(a, (count, *a.shape[1:])) for a in map(to_file, reads, arrays)]
        results = map(layer.options["definition"], zip(*given, strict=True) if reads else [()])
        stacks = map(np.stack, zip(*results, strict=True))
        return list(map(from_file, layer.outputs, stacks))

    return HostStep(layer, reads, compute)


def _centred(value: Value, codes: NDArray) -> NDArray:
    return codes.astype(np.int32) - value.offset


def _logistic(x: NDArray, layer: Layer) -> NDArray:
    x = np.clip(x, -18, 18)
    p, q = np.zeros((2, *x.shape), F32)
    for coefficient in np.array(LOGISTIC_P, F32):
        p = fma(p, x * x, coefficient)
    for coefficient in np.array(LOGISTIC_Q, F32):
        q = fma(q, x * x, coefficient)
    return np.asarray(np.clip(p * x / q + 0.5, 0, 1))


def _leaky_relu(x: NDArray, layer: Layer) -> NDArray:
    return np.where(x >= 0, x, x * F32(layer.options.get("alpha", 0)))


def _is_onnx(layer: Layer) -> bool:
    """Return whether a layer is ONNX's. TFLite's layers may fuse what these kernels lack."""
    return "definition" in layer.options


def _is_inexact(layer: Layer) -> bool:
    return bool(layer.options["inexact"])


def _rule(make: Callable[[Layer, Rule], Step], name: str | None = None) -> Rule:
    return Rule(ONNX, BYTES, make, name=name, takes=_is_onnx)


TO_EVEN = partial(conversions.quantize, rounder=runtimes.EVEN)
# fmt: off
RULES = {
    "conv_2d": [Rule(ONNX, BYTES, weighted.convolution, "float-even", takes=_is_onnx)],
    "depthwise_conv_2d": [Rule(ONNX, BYTES, weighted.convolution, "float-even", takes=_is_onnx)],
    "fully_connected": [Rule(ONNX, BYTES, weighted.fully_connected, "float-even", takes=_is_onnx)],
    "add": [_rule(add, "fused")],
    "mul": [_rule(product, "float-offset")],
    "mean": [_rule(mean, "float-even")],
    "average_pool_2d": [_rule(average_pool, "float-offset")],
    "max_pool_2d": [_rule(pooling.max_pool)],
    "softmax": [_rule(softmax, "float-table")],
    "logistic": [_rule(partial(through_floats, function=_logistic), "float")],
    "leaky_relu": [_rule(partial(through_floats, function=_leaky_relu), "float")],
    "relu": [_rule(partial(through_floats, function=lambda x, _: np.maximum(x, 0)), "float")],
    "quantize": [Rule(ONNX, [FLOAT32], TO_EVEN, name="even", takes=_is_onnx),
                 _rule(through_floats, "float")],
    "dequantize": [_rule(conversions.dequantize)],
}
RECORDS = [
    Operator("matmul", ("x", "y"), [_rule(matrix_product, "float-even")]),
    Operator("as_defined", ["x"], [
        Rule(~Library(0), ANY_TYPE, as_defined, name="inexact", takes=_is_inexact),
        Rule(~Library(0), ANY_TYPE, as_defined),
    ]),
]
# fmt: on
