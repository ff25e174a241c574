"""Pooling, and the mean along some axes.

Option: with `counted_padding`, an average counts the padding, which holds that code.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from qtool.errors import InputError
from qtool.graph.codes import (
    activation_limits,
    away,
    clamped,
    in_pieces,
    multiplier_of,
    named,
    ratio_of,
    rescaled,
)
from qtool.graph.model import Layer
from qtool.graph.records import (
    OPTIMISED,
    REFERENCE,
    SIGNED,
    XNNPACK,
    Lanes,
    Operator,
    Rule,
)
from qtool.graph.shapes import image_shape, integers, require_shape, require_type
from qtool.graph.step import HostStep, Step
from qtool.ops.convolution import Axis, padded
from qtool.types.dtype import NDArray
from qtool.types.table import INT8

# How an average divides: with ties away from zero, or under a mistake that --expect tries.
DIVISIONS: dict[str | None, Callable[[NDArray, NDArray], NDArray]] = {
    None: lambda sums, counts: np.sign(sums) * ((np.abs(sums) + counts // 2) // counts),
    "floor": np.floor_divide,
    "toward-zero": lambda sums, counts: np.sign(sums) * (np.abs(sums) // counts),
}


def max_pool(layer: Layer, rule: Rule) -> Step:
    axes, limits, output = _window(layer), activation_limits(layer, rule), layer.output

    def compute(x: NDArray) -> NDArray:
        largest = _pooled(np.maximum, x, axes, int(output.dtype.lowest), x.dtype)
        return clamped(largest, output, limits)

    return HostStep(layer, (layer.x,), compute, numbers={"clamp": list(limits)})


def average_pool(layer: Layer, rule: Rule) -> Step:
    """Divide each window's sum by the count of its values inside the image."""
    axes, limits, output = _window(layer), activation_limits(layer, rule), layer.output
    if rule.rounding not in DIVISIONS:
        raise InputError(f"an average has no rounding {rule.rounding}")
    divided, fill = DIVISIONS[rule.rounding], layer.options.get("counted_padding")
    image, int32 = np.ones((1, axes[0].inputs, axes[1].inputs, 1), np.int8), np.dtype(np.int32)
    counts = _pooled(np.add, image, axes, fill is not None, int32)

    def averages(sums: NDArray, counts: NDArray) -> NDArray:
        return clamped(divided(sums, counts), output, limits)

    def compute(x: NDArray) -> NDArray:
        return in_pieces(averages, output, _pooled(np.add, x, axes, fill or 0, int32), counts)

    return HostStep(layer, (layer.x,), compute, numbers={"clamp": list(limits)})


def mean(layer: Layer, rule: Rule) -> Step:
    """The division by the count becomes a part of the multiplier, whose last digits it cuts off."""
    count, (m, n) = _count(layer), ratio_of(layer)
    more = min(count.bit_length() - 1, 31 - n)
    multiplier = (m << more) // count, n + more
    start, offset = count * layer.x.offset, layer.output.offset
    return _of_sums(
        layer,
        lambda s: rescaled(s - start, multiplier, rule.rounding) + offset,
        **named(multiplier),
    )


def biased_mean(layer: Layer, rule: Rule) -> Step:
    """The input's offset is taken out afterwards, in whole steps."""
    x, output = layer.x, layer.output
    bias = output.offset - int(away(np.asarray(x.offset * x.scale / output.scale)))
    multiplier = multiplier_of(x.scale / (_count(layer) * output.scale))
    return _of_sums(
        layer,
        lambda s: rescaled(s, multiplier, rule.rounding) + bias,
        bias=bias,
        **named(multiplier),
    )


def mean_in_float(layer: Layer, rule: Rule) -> Step:
    x, output, count = layer.x, layer.output, _count(layer)
    real = x.scale / output.scale * (1 / np.float32(count))
    start = output.offset - count * x.offset * real
    return _of_sums(layer, lambda s: np.rint(s.astype(np.float32) * real + start), multiplier=real)


def reduced_axes(layer: Layer) -> tuple[int, ...]:
    """Return the axes of the input's array that the layer reduces."""
    shape = layer.x.shape
    axes = set(normalize_axis_tuple(integers(layer.input("axes")).ravel(), len(shape), None, True))
    kept = [length for axis, length in enumerate(shape) if axis not in axes]
    if [n for n in kept if n != 1] != [n for n in layer.output.shape if n != 1]:
        require_shape(layer, tuple(kept))
    return tuple(axis + 1 for axis in axes)


def _of_sums(layer: Layer, formula: Callable[[NDArray], NDArray], **numbers: ArrayLike) -> Step:
    """Make a step from a formula that turns the sums of codes into the output's codes."""
    axes, output = reduced_axes(layer), layer.output
    require_type(layer, layer.x)

    def codes(sums: NDArray) -> NDArray:
        return clamped(formula(sums.astype(np.int64)), output)

    return HostStep(
        layer,
        (layer.x,),
        lambda x: in_pieces(codes, output, x.sum(axes, np.int32)),
        numbers=numbers,
    )


def _count(layer: Layer) -> int:
    return layer.x.size // layer.output.size


def _window(layer: Layer) -> tuple[Axis, Axis]:
    require_type(layer, layer.x)
    (images, _, _, channels), (down, across) = image_shape(layer.x), layer.options["window"]
    require_shape(layer, (images, down.outputs, across.outputs, channels))
    return down, across


def _pooled(
    combine: np.ufunc, x: NDArray, axes: tuple[Axis, Axis], fill: int, dtype: np.dtype[np.generic]
) -> NDArray:
    """Combine each window's values in `dtype`: first its rows, and then the columns of that."""

    def combined(parts: list[NDArray]) -> NDArray:
        first = parts[0].astype(dtype)
        return reduce(lambda total, part: combine(total, part, out=total), parts[1:], first)

    down, across = axes
    images = padded(x.reshape(-1, *x.shape[-3:]), down, across, fill)
    rows = combined([images[:, down.tap(i)] for i in range(down.taps)])
    return combined([rows[:, :, across.tap(i)] for i in range(across.taps)])


def _averages_images(layer: Layer) -> bool:
    is_image = len(layer.x.shape) == 4 and bool(layer.options.get("keep_dims"))
    return is_image and sorted(integers(layer.input("axes")).ravel().tolist()) == [1, 2]


def _channels(layer: Layer) -> int:
    return layer.output.shape[-1]


# fmt: off
RECORDS = [
    Operator("average_pool_2d", ["x"], [
        Rule(REFERENCE, SIGNED, average_pool, name="away"),
    ], ("rounding", "pool_padding", "padding_before")),
    Operator("max_pool_2d", ["x"], [Rule(REFERENCE, SIGNED, max_pool)]),
    Operator("mean", ("x", "axes"), [
        Rule(REFERENCE, SIGNED, mean, "double"),
        Rule(OPTIMISED, [INT8], biased_mean, "double-up", name="biased-up", takes=_averages_images,
             lanes=Lanes(16, _channels, Rule(OPTIMISED, [INT8], biased_mean, "double"))),
        Rule(XNNPACK, [INT8], mean_in_float, name="float"),
    ], ["rounding"]),
]
# fmt: on
