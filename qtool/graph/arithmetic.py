"""Add, sub and mul, with broadcasting. `a` and `b` are codes less their offsets."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from qtool.errors import InputError
from qtool.formats.tflite_model import Layer
from qtool.graph.step import (
    HostStep,
    Step,
    activation_limits,
    all_codes,
    clamped,
    looked_up,
    multiplier_of,
    require_shape,
    require_type,
    rescaled,
)
from qtool.ops.gemm import shift_away
from qtool.types.dtype import NDArray
from qtool.types.table import INT8

Formula = Callable[[NDArray, NDArray], NDArray]


def add(layer: Layer, rule: str) -> Step:
    """Add and sub, which differ only in the sign of the second input."""
    method = {"one-shift": _one_shift, "shift": _shifted}.get(rule, _at_common_scale)
    return _pairwise(layer, rule, method(layer, rule, -1 if layer.operator == "sub" else 1))


def mul(layer: Layer, rule: str) -> Step:
    first, second, scale = _scales(layer)
    if rule == "float-even":
        real = first * second / scale
        return _pairwise(layer, rule, lambda a, b: np.rint((a * b).astype(np.float32) * real))
    multiplier = multiplier_of(float(first) * float(second) / float(scale))
    return _pairwise(layer, rule, lambda a, b: rescaled(a * b, multiplier, rule))


def _at_common_scale(layer: Layer, rule: str, sign: int) -> Formula:
    """Both inputs get spare low bits, and are brought to twice the larger of their scales."""
    first, second, scale = map(float, _scales(layer))
    common, spare = 2 * max(first, second), 20 if layer.output.dtype is INT8 else 15
    of_sum = multiplier_of(common / (2**spare * scale))
    rounding = "double" if rule == "shift-first" else rule

    def term(x: NDArray, own: float) -> NDArray:
        m, n = multiplier_of(own / common)
        if rule == "shift-first":  # the multiplier's shift comes first, and so rounds nothing
            return rescaled(x << spare >> n, (m, 0), rounding)
        return rescaled(x << spare, (m, n), rounding)

    return lambda a, b: rescaled(term(a, first) + sign * term(b, second), of_sum, rounding)


def _shifted(layer: Layer, rule: str, sign: int) -> Formula:
    """All scales are powers of two, so a rounding shift brings an input to the output's."""
    *own, wanted = (round(math.log2(scale)) for scale in _scales(layer))
    if max(own) != wanted:
        raise InputError("with powers of two as scales, the output's must be the larger input's")
    return lambda a, b: shift_away(a, wanted - own[0]) + sign * shift_away(b, wanted - own[1])


def _one_shift(layer: Layer, rule: str, sign: int) -> Formula:
    """XNNPACK's: two multipliers of up to 21 bits, and one shift that rounds ties up."""
    first, second, scale = _scales(layer)
    ratios = float(first / scale), float(second / scale)
    shift = 21 - math.frexp(max(ratios))[1]
    of_a, of_b = (round(math.ldexp(ratio, shift)) for ratio in ratios)
    return lambda a, b: (a * of_a + sign * b * of_b + (1 << shift - 1)) >> shift


def _scales(layer: Layer) -> tuple[np.float32, np.float32, np.float32]:
    return layer.input(0).scale, layer.input(1).scale, layer.output.scale


def _pairwise(layer: Layer, rule: str, formula: Formula) -> Step:
    first, second, output = layer.input(0), layer.input(1), layer.output
    require_type(layer, first, second)
    require_shape(layer, np.broadcast_shapes(first.shape, second.shape))
    limits, offsets = activation_limits(layer, rule), (first.offset, second.offset)

    def exact(a: NDArray, b: NDArray) -> NDArray:
        steps = formula(a.astype(np.int64) - offsets[0], b.astype(np.int64) - offsets[1])
        return clamped(steps + output.offset, output, limits)

    table = exact(all_codes(first)[:, None], all_codes(second)) if output.dtype is INT8 else None

    def compute(*arrays: NDArray) -> NDArray:
        rank = len(output.shape) + 1
        a, b = (np.expand_dims(x, tuple(range(1, 1 + rank - x.ndim))) for x in arrays)
        return exact(a, b) if table is None else looked_up(table, a, b)

    return HostStep(layer, (first, second), compute)
