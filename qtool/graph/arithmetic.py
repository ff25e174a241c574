"""Add, sub and mul, with broadcasting. `a` and `b` are codes less their offsets."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from qtool.formats.tflite_model import Layer
from qtool.graph.step import (
    HostStep,
    Step,
    activation_limits,
    all_codes,
    clamped,
    multiplier_of,
    require_shape,
    require_type,
    rescaled,
    unsigned,
)
from qtool.types.dtype import NDArray
from qtool.types.table import INT8

Formula = Callable[[NDArray, NDArray], NDArray]


def add(layer: Layer, rule: str) -> Step:
    sign = -1 if layer.operator == "sub" else 1
    return _pairwise(
        layer, _one_shift(layer, sign) if rule == "one-shift" else _sum(layer, rule, sign)
    )


def mul(layer: Layer, rule: str) -> Step:
    first, second, scale = _scales(layer)
    if rule == "float-even":
        real = first * second / scale
        return _pairwise(layer, lambda a, b: np.rint((a * b).astype(np.float32) * real))
    multiplier = multiplier_of(float(first) * float(second) / float(scale))
    return _pairwise(layer, lambda a, b: rescaled(a * b, multiplier, rule))


def _sum(layer: Layer, rule: str, sign: int) -> Formula:
    """Both inputs get spare low bits, and are brought to twice the larger of their scales."""
    first, second, scale = map(float, _scales(layer))
    common, spare = 2 * max(first, second), 20 if layer.output.dtype is INT8 else 15
    of_a, of_b = multiplier_of(first / common), multiplier_of(second / common)
    of_sum = multiplier_of(common / (2**spare * scale))

    def formula(a: NDArray, b: NDArray) -> NDArray:
        total = rescaled(a << spare, of_a, rule) + sign * rescaled(b << spare, of_b, rule)
        return rescaled(total, of_sum, rule)

    return formula


def _one_shift(layer: Layer, sign: int) -> Formula:
    """XNNPACK's: two multipliers of up to 21 bits, and one shift that rounds ties up."""
    first, second, scale = _scales(layer)
    ratios = float(first / scale), float(second / scale)
    shift = 21 - math.frexp(max(ratios))[1]
    of_a, of_b = (round(math.ldexp(ratio, shift)) for ratio in ratios)
    return lambda a, b: (a * of_a + sign * b * of_b + (1 << shift - 1)) >> shift


def _scales(layer: Layer) -> tuple[np.float32, np.float32, np.float32]:
    return layer.input(0).scale, layer.input(1).scale, layer.output.scale


def _pairwise(layer: Layer, formula: Formula) -> Step:
    first, second, output = layer.input(0), layer.input(1), layer.output
    require_type(layer, first, second)
    require_shape(layer, np.broadcast_shapes(first.shape, second.shape))
    limits, offsets = activation_limits(layer), (first.offset, second.offset)

    def exact(a: NDArray, b: NDArray) -> NDArray:
        steps = formula(a.astype(np.int64) - offsets[0], b.astype(np.int64) - offsets[1])
        return clamped(steps + output.offset, output, limits)

    table = exact(all_codes(first)[:, None], all_codes(second)) if output.dtype is INT8 else None

    def compute(*arrays: NDArray) -> NDArray:
        rank = len(output.shape) + 1
        a, b = (np.expand_dims(x, tuple(range(1, 1 + rank - x.ndim))) for x in arrays)
        if table is None:
            return exact(a, b)
        return np.asarray(table.take(unsigned(a).astype(np.uint16) << 8 | unsigned(b)))

    return HostStep(layer, (first, second), compute)
