"""Softmax along the last axis. Each rule takes how far a code lies below its row's largest."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from qtool.errors import InputError
from qtool.formats.tflite_model import Layer
from qtool.graph.activations import exp
from qtool.graph.step import HostStep, Step, away, clamped, multiplier_of, require_shape, rescaled
from qtool.ops import fixed_point as fixed
from qtool.ops.gemm import fixed_point, shift_away
from qtool.types.dtype import NDArray
from qtool.types.table import INT16

Formula = Callable[[NDArray], NDArray]


def softmax(layer: Layer, rule: str) -> Step:
    x, output, beta = layer.input(0), layer.output, np.float32(layer.options.get("beta", 0))
    require_shape(layer, x.shape)
    if output.dtype not in (x.dtype, INT16) or not x.shape or not 0 < beta < np.inf:
        raise InputError(
            f"qtool lacks it from {x.dtype} {list(x.shape)} to {output.dtype}, beta {beta}"
        )
    methods = {"float": _in_float, "fixed-point": _in_fixed_point}
    formula = methods.get(rule, _interpolated)(layer, beta, rule)

    def compute(codes: NDArray) -> NDArray:
        return clamped(formula(codes.max(-1, keepdims=True).astype(np.int32) - codes), output)

    return HostStep(layer, (x,), compute)


def _in_float(layer: Layer, beta: np.float32, rule: str) -> Formula:
    table = exp(-layer.input(0).scale * beta * np.arange(256, dtype=np.float32))
    scale, offset = layer.output.scale, layer.output.offset

    def formula(below: NDArray) -> NDArray:
        powers = table[below]
        total = np.cumsum(powers, -1)[..., -1:]  # in order, as `sum` would not add them
        return away(powers * (1 / (total * scale))) + offset

    return formula


def _in_fixed_point(layer: Layer, beta: np.float32, rule: str) -> Formula:
    """Differences have 5 integer bits, and the sum of their exponentials has 12."""
    multiplier = fixed_point(min(float(beta) * float(layer.input(0).scale) * 2**26, 2**31 - 1))
    radius, steps = math.floor(31 * 2.0 ** (26 + multiplier[1])), np.arange(256)
    powers = fixed.exp_of_negative(rescaled(-steps, multiplier, "double"), 5, 32)
    table, dtype = np.where(steps <= radius, powers, 0), layer.output.dtype
    terms = shift_away(table, 12)

    def formula(below: NDArray) -> NDArray:
        total = terms[below].sum(-1, keepdims=True)
        bits = fixed.bit_length(total)  # the total is (1 + x) * 2^(bits - 20), with x in [0, 1)
        inverse = fixed.one_over_one_plus((total << 32 >> bits) - 2**31, 32)
        shares = fixed.times(table[below], inverse, 32)
        return shift_away(shares, bits + 11 - dtype.bits) + dtype.lowest

    return formula


def _interpolated(layer: Layer, beta: np.float32, rule: str) -> Formula:
    """int16: tables of `exp` on [-10, 0] and of `1 / (1 + x)` on [0, 1]."""
    multiplier = multiplier_of(float(layer.input(0).scale * beta) / (10 / 65535))
    rounding = "single" if rule == "table-single" else "double"
    precision = np.float64 if rule == "table64" else np.float32
    exponential = _sampled(exp, 10, 32767, precision)
    reciprocal = _sampled(lambda x: 1 / (1 + x), 1, -32768, precision)

    def formula(below: NDArray) -> NDArray:
        powers = _looked_up(exponential, rescaled(-below, multiplier, rounding) + 32767)
        total = powers.sum(-1, keepdims=True)
        bits = fixed.bit_length(total)
        inverse = _looked_up(reciprocal, (((total << 31 - bits) + 2**13) >> 14) - 3 * 2**15)
        return np.asarray((powers * inverse + (1 << bits - 2)) >> bits - 1)

    return formula


def _sampled(function: Formula, width: int, offset: int, precision: type) -> NDArray:
    """513 samples, each moved by half of the error midway to the next."""
    ends: NDArray = np.array([-32768 - offset, 32767 - offset], precision)
    first, last = ends * np.float32(width / 65535)
    step, gain = (last - first) / 512, 65536 / (precision(np.float32(2 / 65535)) * 65535)
    x = first + np.arange(513, dtype=precision) * step
    y, midway = function(x) * gain, away(function(x[:-1] + step / 2) * gain)
    errors = away((y[1:] + away(y[:-1])) / 2) - midway
    samples = np.append(away(y[:-1]) - away(errors / 2), away(function(np.asarray(last)) * gain))
    return np.asarray(np.minimum(samples, 32767), np.int64)


def _looked_up(table: NDArray, x: NDArray) -> NDArray:
    entry, between = np.divmod(np.clip(x, -32768, 32767) + 32768, 128)
    return np.asarray(table[entry] + (((table[entry + 1] - table[entry]) * between + 64) >> 7))
