"""Pooling over windows of an image.

Option: with `counted_padding`, an average counts the padding, which holds that code.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from qtool.errors import InputError
from qtool.graph.codes import (
    activation_limits,
    clamped,
    in_pieces,
)
from qtool.graph.model import Layer
from qtool.graph.records import (
    CODES,
    REFERENCE,
    TOSA,
    Operator,
    Rule,
    not_copied,
)
from qtool.graph.shapes import has_activation, image_shape, require_shape, require_type
from qtool.graph.step import HostStep, Step
from qtool.ops.convolution import Axis, padded
from qtool.types.dtype import NDArray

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


DROPPED = not_copied(TOSA, CODES, "its converter drops the fused activation", has_activation)

# fmt: off
RECORDS = [
    Operator("average_pool_2d", ["x"], [
        DROPPED,
        Rule(REFERENCE | TOSA, CODES, average_pool, name="away"),
    ], ("rounding", "pool_padding", "padding_before")),
    Operator("max_pool_2d", ["x"], [DROPPED, Rule(REFERENCE | TOSA, CODES, max_pool)]),
]
# fmt: on
