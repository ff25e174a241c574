"""Softmax along the last axis. Each formula takes how far a code lies below its row's largest.

Option: `beta` multiplies the inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from qtool.errors import InputError
from qtool.graph.codes import away, clamped, exp, in_pieces, multiplier_of, named, rescaled
from qtool.graph.model import Layer
from qtool.graph.records import MICRO, OPTIMISED, REFERENCE, Operator, Rule
from qtool.graph.shapes import require_shape
from qtool.graph.step import HostStep, Step
from qtool.ops import fixed_point as fixed
from qtool.ops.gemm import fixed_point, shift_away
from qtool.types.dtype import NDArray
from qtool.types.table import INT8, INT16

Formula = Callable[[NDArray], NDArray]


def in_float(layer: Layer, rule: Rule) -> Step:
    table = exp(-layer.x.scale * _beta(layer) * np.arange(256, dtype=np.float32))
    scale, offset = layer.output.scale, layer.output.offset

    def formula(below: NDArray) -> NDArray:
        powers = table[below]
        total = np.cumsum(powers, -1)[..., -1:]  # in order, as `sum` would not add them
        return away(powers * (1 / (total * scale))) + offset

    return _on_rows(layer, formula, exponentials=table)


def in_fixed_point(layer: Layer, rule: Rule) -> Step:
    """Differences have 5 integer bits, and the sum of their exponentials has 12."""
    multiplier = fixed_point(min(float(_beta(layer)) * float(layer.x.scale) * 2**26, 2**31 - 1))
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

    stored = table.astype(np.int32)
    return _on_rows(layer, formula, **named(multiplier), radius=radius, exponentials=stored)


def interpolated(layer: Layer, rule: Rule, tables: type, product: type = np.float64) -> Step:
    """int16 has tables of `exp` on [-10, 0] and of `1 / (1 + x)` on [0, 1].

    `tables` is the precision in which they are made, and `product` that of the scale times beta.
    """
    multiplier = multiplier_of(float(product(layer.x.scale) * _beta(layer)) / (10 / 65535))
    exponential = _sampled(exp, 10, 32767, tables)
    reciprocal = _sampled(lambda x: 1 / (1 + x), 1, -32768, tables)

    def formula(below: NDArray) -> NDArray:
        powers = _looked_up(exponential, rescaled(-below, multiplier, rule.rounding) + 32767)
        total = powers.sum(-1, keepdims=True)
        bits = fixed.bit_length(total)
        inverse = _looked_up(reciprocal, (((total << 31 - bits) + 2**13) >> 14) - 3 * 2**15)
        return np.asarray((powers * inverse + (1 << bits - 2)) >> bits - 1)

    stored = {"exponentials": np.int16(exponential), "reciprocals": np.int16(reciprocal)}
    return _on_rows(layer, formula, **named(multiplier), **stored)


def _beta(layer: Layer) -> np.float32:
    beta = np.float32(layer.options.get("beta", 0))
    if not 0 < beta < np.inf:
        raise InputError(f"qtool lacks it with beta {beta}")
    return beta


def _on_rows(layer: Layer, formula: Formula, **numbers: ArrayLike) -> Step:
    x, output = layer.x, layer.output
    require_shape(layer, x.shape)
    if output.dtype not in (x.dtype, INT16) or not x.shape:
        raise InputError(f"qtool lacks it from {x.dtype} {list(x.shape)} to {output.dtype}")

    def function(codes: NDArray) -> NDArray:
        return clamped(formula(codes.max(-1, keepdims=True).astype(np.int32) - codes), output)

    compute = partial(in_pieces, function, output, row=x.shape[-1])
    return HostStep(layer, (x,), compute, numbers=numbers)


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


# fmt: off
RECORDS = [
    Operator("softmax", ["x"], [
        Rule(REFERENCE, [INT8], in_fixed_point, name="fixed-point"),
        Rule(OPTIMISED, [INT8], in_float, name="float"),
        Rule(MICRO, [INT16], partial(interpolated, tables=np.float32), "double",
             name="table-double"),
        Rule(REFERENCE, [INT16], partial(interpolated, tables=np.float64), "double",
             name="table64"),
    ]),
]
# fmt: on
