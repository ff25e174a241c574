"""The layers that combine the values along some axes, and the product of two computed matrices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from qtool.graph.codes import (
    away,
    clamped,
    in_pieces,
    multiplier_of,
    named,
    ratio_of,
    rescaled,
    rescaled_from_48_bits,
)
from qtool.graph.model import Layer
from qtool.graph.operators.moving import axis_of
from qtool.graph.operators.pairs import PAIR, aligned
from qtool.graph.records import (
    BYTES,
    CODES,
    MICRO,
    OPTIMISED,
    REFERENCE,
    SIGNED,
    TOSA,
    XNNPACK,
    Lanes,
    Operator,
    Rule,
    exact,
)
from qtool.graph.shapes import channels_of, integers, require_shape, require_type
from qtool.graph.step import HostStep, Step
from qtool.ops import fixed_point as fixed
from qtool.types.dtype import NDArray
from qtool.types.table import BOOL, INT8, INT16, UINT8


def total(layer: Layer, rule: Rule, is_mean: bool) -> Step:
    """Sum the codes. A mean's division becomes part of the multiplier, and cuts off its digits."""
    count, (m, n) = _count(layer), ratio_of(layer)
    if is_mean:
        more = min(count.bit_length() - 1, 31 - n)
        m, n = (m << more) // count, n + more
    start, offset = count * layer.x.offset, layer.output.offset
    return _of_sums(
        layer, lambda s: rescaled(s - start, (m, n), rule.rounding) + offset, **named((m, n))
    )


def biased_mean(layer: Layer, rule: Rule) -> Step:
    """Average the raw codes, and take the input's offset out afterwards, in whole steps."""
    x, output = layer.x, layer.output
    bias = output.offset - int(away(np.asarray(x.offset * x.scale / output.scale)))
    multiplier = multiplier_of(x.scale / (_count(layer) * output.scale))
    numbers = named(multiplier) | {"bias": bias}
    return _of_sums(layer, lambda s: rescaled(s, multiplier, rule.rounding) + bias, **numbers)


def total_to_even(layer: Layer, rule: Rule, is_mean: bool) -> Step:
    x, output, count = layer.x, layer.output, _count(layer)
    real = x.scale / output.scale * (1 / np.float32(count if is_mean else 1))
    start = output.offset - count * x.offset * real
    return _of_sums(layer, lambda s: np.rint(s.astype(np.float32) * real + start), multiplier=real)


def sum_in_float(layer: Layer, rule: Rule) -> Step:
    real, offset = layer.x.scale / layer.output.scale, layer.output.offset
    start = -layer.x.offset * real * _count(layer)
    return _of_sums(
        layer, lambda s: away(s.astype(np.float32) * real + start) + offset, multiplier=real
    )


def reduced(layer: Layer, rule: Rule, combine: np.ufunc) -> Step:
    require_type(layer, layer.x)
    return HostStep(layer, (layer.x,), partial(combine.reduce, axis=_axes(layer)))


def running_sum(layer: Layer, rule: Rule) -> Step:
    """Options: `exclusive` leaves out each value itself, and `reverse` starts at the end."""
    x, output = layer.x, layer.output
    require_type(layer, x)
    require_shape(layer, x.shape)
    axis, offsets = axis_of(x, integers(layer.input("axis")).item()), (x.offset, output.offset)
    flips = (axis,) if layer.options.get("reverse") else ()
    multiplier = multiplier_of(2 * float(x.scale) / (2**20 * float(output.scale)))

    def codes_of(sums: NDArray) -> NDArray:
        sums = sums - offsets[0]  # the kernel takes the offset off once too often
        return clamped(rescaled(sums << 19, multiplier, rule.rounding) + offsets[1], output)

    def compute(codes: NDArray) -> NDArray:
        terms = np.flip(codes.astype(np.int32) - offsets[0], flips)
        sums = terms.cumsum(axis, np.int32) - (terms if layer.options.get("exclusive") else 0)
        return in_pieces(codes_of, output, np.flip(sums, flips))

    return HostStep(layer, (x,), compute, numbers=named(multiplier))


def l2_normalization(layer: Layer, rule: Rule) -> Step:
    """Divide each row by its length. The output's scale is 1/128."""
    x, output, offset = layer.x, layer.output, layer.x.offset
    require_type(layer, x)
    require_shape(layer, x.shape)

    def function(codes: NDArray) -> NDArray:
        a = codes.astype(np.int64) - offset
        m, n = fixed.inverse_square_root((a * a).sum(-1, keepdims=True))
        if x.dtype is UINT8:
            return clamped(rescaled(128 * a, (m, n), rule.rounding) + 128, output)
        return clamped(rescaled(a, (m, n - 7), rule.rounding), output)

    return HostStep(layer, (x,), partial(in_pieces, function, output, row=x.shape[-1]))


def batch_matmul(layer: Layer, rule: Rule, precision: type = np.float64) -> Step:
    """Options: `adj_x` and `adj_y` transpose an operand. `precision` is that of the two scales."""
    x, y, output = layer.x, layer.input("y"), layer.output
    require_type(layer, x, y)
    real = float(precision(x.scale) * y.scale) / float(output.scale)
    multiplier, offsets = multiplier_of(real), (x.offset, y.offset)

    def codes_of(sums: NDArray) -> NDArray:
        if rule.rounding == "float-even":
            steps = np.rint(sums.astype(np.float32) * (x.scale * y.scale / output.scale))
        elif x.dtype is INT16:
            steps = rescaled_from_48_bits(sums.astype(np.int64), multiplier)
        else:
            steps = rescaled(sums, multiplier, rule.rounding)
        return clamped(steps + output.offset, output)

    def compute(*arrays: NDArray) -> NDArray:
        a, b = (
            (codes.mT if layer.options.get(option) else codes).astype(np.float64) - offset
            for codes, option, offset in zip(
                aligned(output.shape, arrays), ("adj_x", "adj_y"), offsets, strict=True
            )
        )
        return in_pieces(codes_of, output, a @ b)  # float64 holds every sum exactly

    require_shape(layer, compute(np.empty((0, *x.shape)), np.empty((0, *y.shape))).shape[1:])
    return HostStep(layer, (x, y), compute, numbers=named(multiplier))


def _axes(layer: Layer) -> tuple[int, ...]:
    """Return the axes of the input's array that the layer reduces."""
    shape = layer.x.shape
    axes = set(normalize_axis_tuple(integers(layer.input("axes")).ravel(), len(shape), None, True))
    kept = [length for axis, length in enumerate(shape) if axis not in axes]
    if [n for n in kept if n != 1] != [n for n in layer.output.shape if n != 1]:
        require_shape(layer, tuple(kept))
    return tuple(axis + 1 for axis in axes)


def _of_sums(layer: Layer, formula: Callable[[NDArray], NDArray], **numbers: ArrayLike) -> Step:
    """Make a step from a formula that turns the sums of codes into the output's codes."""
    axes, output = _axes(layer), layer.output
    require_type(layer, layer.x)

    def codes_of(sums: NDArray) -> NDArray:
        return clamped(formula(sums.astype(np.int64)), output)

    def compute(x: NDArray) -> NDArray:
        return in_pieces(codes_of, output, x.sum(axes, np.int32))

    return HostStep(layer, (layer.x,), compute, numbers=numbers)


def _count(layer: Layer) -> int:
    return layer.x.size // layer.output.size


def _averages_images(layer: Layer) -> bool:
    is_image = len(layer.x.shape) == 4 and bool(layer.options.get("keep_dims"))
    return is_image and sorted(integers(layer.input("axes")).ravel().tolist()) == [1, 2]


def _is_symmetric(layer: Layer) -> bool:
    return layer.input("y").offset == 0


ALONG = ("x", "axes")

# fmt: off
RECORDS = [
    Operator("mean", ALONG, [
        Rule(REFERENCE | TOSA, CODES, partial(total, is_mean=True), "double"),
        Rule(OPTIMISED, BYTES, biased_mean, "double-up", name="biased-up", takes=_averages_images,
             lanes=Lanes(16, channels_of, Rule(OPTIMISED, BYTES, biased_mean, "double"))),
        Rule(XNNPACK, BYTES, partial(total_to_even, is_mean=True), name="float"),
    ], ["rounding"]),
    Operator("sum", ALONG, [
        Rule(REFERENCE, CODES, partial(total, is_mean=False), "double"),
        Rule(OPTIMISED, CODES, sum_in_float, name="float"),
        Rule(XNNPACK, BYTES, partial(total_to_even, is_mean=False), name="float"),
    ], ["rounding"]),
    exact("reduce_max", ALONG, partial(reduced, combine=np.maximum)),
    exact("reduce_min", ALONG, partial(reduced, combine=np.minimum)),
    exact("reduce_all", ALONG, partial(reduced, combine=np.logical_and), [BOOL]),
    exact("reduce_any", ALONG, partial(reduced, combine=np.logical_or), [BOOL]),
    Operator("cumsum", ("x", "axis"), [Rule(MICRO, [INT8], running_sum, "double")], ["rounding"]),
    Operator("l2_normalization", ["x"], [Rule(REFERENCE, BYTES, l2_normalization, "double")]),
    Operator("batch_matmul", PAIR, [
        Rule(REFERENCE | TOSA, SIGNED, batch_matmul, "double"),
        Rule(XNNPACK, [INT8], batch_matmul, "float-even", takes=_is_symmetric),
    ], ["rounding"]),
]
# fmt: on
