"""Pooling and mean."""

from __future__ import annotations

from functools import reduce

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from qtool.formats.tflite_model import Layer, Value
from qtool.graph.step import (
    HostStep,
    Step,
    activation_limits,
    away,
    clamped,
    image_shape,
    integers,
    multiplier_of,
    require_shape,
    require_type,
    rescaled,
    window,
)
from qtool.ops.convolution import Axis, padded
from qtool.types.dtype import NDArray


def max_pool_2d(layer: Layer, rule: str) -> Step:
    axes, limits, output = _windows(layer), activation_limits(layer, rule), layer.output

    def compute(x: NDArray) -> NDArray:
        largest = _pooled(np.maximum, x, axes, int(output.dtype.lowest))
        return clamped(largest, output, limits).reshape(len(x), -1)

    return HostStep(layer, (layer.input(0),), compute)


def average_pool_2d(layer: Layer, rule: str) -> Step:
    """The sum over the count of values inside the image, with ties away from zero."""
    axes, limits = _windows(layer), activation_limits(layer, rule)
    counts = _pooled(np.add, np.ones((1, axes[0].inputs, axes[1].inputs, 1), np.int32), axes, 0)

    def compute(x: NDArray) -> NDArray:
        sums = _pooled(np.add, x.astype(np.int32), axes, 0)
        averages = np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)
        return clamped(averages, layer.output, limits).reshape(len(x), -1)

    return HostStep(layer, (layer.input(0),), compute)


def mean(layer: Layer, rule: str) -> Step:
    x, output = layer.input(0), layer.output
    require_type(layer, x)
    axes = set(normalize_axis_tuple(integers(layer.input(1)).ravel(), len(x.shape), None, True))
    kept = [length for axis, length in enumerate(x.shape) if axis not in axes]
    if [n for n in kept if n != 1] != [n for n in output.shape if n != 1]:
        require_shape(layer, tuple(kept))
    count, summed = x.size // output.size, tuple(axis + 1 for axis in axes)

    def compute(codes: NDArray) -> NDArray:
        sums = codes.sum(summed, np.int32).astype(np.int64)
        return clamped(_mean_codes(sums, count, x, output, rule), output)

    compute(np.empty((0, *x.shape), x.dtype.storage))  # it refuses scales that are too far apart
    return HostStep(layer, (x,), compute)


def _mean_codes(sums: NDArray, count: int, x: Value, output: Value, rule: str) -> NDArray:
    if rule == "float":
        real = x.scale / output.scale * (1 / np.float32(count))
        start = output.offset - count * x.offset * real
        return np.asarray(np.rint(sums.astype(np.float32) * real + start))
    if rule.startswith("biased"):  # the input's offset is taken out afterwards, in whole steps
        bias = output.offset - away(np.asarray(x.offset * x.scale / output.scale))
        multiplier = multiplier_of(x.scale / (count * output.scale))
        return np.asarray(rescaled(sums, multiplier, rule.replace("biased", "double")) + bias)
    # The division by the count becomes a part of the multiplier, whose last digits it cuts off.
    m, n = multiplier_of(float(x.scale) / float(output.scale))
    more = min(count.bit_length() - 1, 31 - n)
    multiplier = (m << more) // count, n + more
    return rescaled(sums - count * x.offset, multiplier, rule) + output.offset


def _windows(layer: Layer) -> tuple[Axis, Axis]:
    require_type(layer, layer.input(0))
    images, height, width, channels = image_shape(layer.input(0))
    down = window(layer, "h", height, layer.options.get("filter_height", 0))
    across = window(layer, "w", width, layer.options.get("filter_width", 0))
    require_shape(layer, (images, down.outputs, across.outputs, channels))
    return down, across


def _pooled(combine: np.ufunc, x: NDArray, axes: tuple[Axis, Axis], fill: int) -> NDArray:
    """Each window's values combined: first its rows, and then the columns of that."""
    down, across = axes
    images = padded(x.reshape(-1, *x.shape[-3:]), down, across, fill)
    rows = reduce(combine, (images[:, down.tap(i)] for i in range(down.taps)))
    return reduce(combine, (rows[:, :, across.tap(i)] for i in range(across.taps)))
