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
from qtool.graph.codes import Numbers, away, clamped, exp, in_pieces, multiplier_of, named, rescaled
from qtool.graph.model import Layer
from qtool.graph.operators.functions import IN_VECTORS
from qtool.graph.records import (
    BYTES,
    MICRO,
    OPTIMISED,
    REFERENCE,
    REFERENCE_2_3,
    TOSA,
    Operator,
    Rule,
    with_older,
)
from qtool.graph.shapes import require_shape
from qtool.graph.step import HostStep, Step
from qtool.graph.tables import interpolated, sampled
from qtool.ops import fixed_point as fixed
from qtool.ops.gemm import fixed_point, shift_away
from qtool.ops.libm import expf, logf
from qtool.types.dtype import NDArray
from qtool.types.table import FLOAT32, INT16, UINT8

Formula = Callable[[NDArray], NDArray]


def in_float(layer: Layer, rule: Rule) -> Step:
    table = exp(-layer.x.scale * _beta(layer) * np.arange(256, dtype=np.float32))
    scale, offset = layer.output.scale, layer.output.offset

    def formula(below: NDArray) -> NDArray:
        powers = table[below]
        steps = powers * (1 / (_sum_in_order(powers) * scale))
        return np.trunc(steps + 0.5) if layer.x.dtype is UINT8 else away(steps) + offset

    return _on_rows(layer, formula, exponentials=table)


def in_fixed_point(layer: Layer, rule: Rule) -> Step:
    """Differences have 5 integer bits, and the sum of their exponentials has 12."""
    _, table, numbers = _exponentials(layer, _beta(layer))
    terms, dtype = shift_away(table, 12), layer.output.dtype

    def formula(below: NDArray) -> NDArray:
        inverse, shift = fixed.reciprocal(terms[below].sum(-1, keepdims=True))
        shares = fixed.times(table[below], inverse, 32)
        return shift_away(shares, shift + 12 - dtype.bits) + dtype.lowest

    return _on_rows(layer, formula, **numbers)


def logarithm_in_fixed_point(layer: Layer, rule: Rule) -> Step:
    """Compute log_softmax. The output's scale is 1/16, and its highest code stands for 0."""
    differences, table, numbers = _exponentials(layer, np.float32(1))
    terms, dtype = shift_away(table, 12), layer.output.dtype
    radius = int(np.asarray(numbers["radius"]))

    def formula(below: NDArray) -> NDArray:
        logarithm = fixed.logarithm(terms[below].sum(-1, keepdims=True))
        codes = shift_away(differences[below] - logarithm, 22) + dtype.highest
        return np.where(below <= radius, codes, dtype.lowest)

    return _on_rows(layer, formula, **numbers)


def logarithm_in_float(layer: Layer, rule: Rule) -> Step:
    """Compute log_softmax in floats, from the codes themselves and not their differences."""
    x, output = layer.x, layer.output
    table, ratio = exp(-x.scale * np.arange(256, dtype=np.float32)), x.scale / output.scale

    def function(codes: NDArray) -> NDArray:
        largest = codes.max(-1, keepdims=True)
        total = _sum_in_order(table[largest.astype(np.int32) - codes])
        start = (x.scale * largest + logf(total)) / output.scale
        return clamped(np.rint(ratio * codes - start) + output.offset, output)

    return _by_rows(layer, function)


def of_floats(layer: Layer, rule: Rule) -> Step:
    beta = _beta(layer)

    def function(x: NDArray) -> NDArray:
        powers = expf((x - x.max(-1, keepdims=True)) * beta)
        return np.asarray(powers / _sum_in_order(powers))

    return _by_rows(layer, function)


def logarithm_of_floats(layer: Layer, rule: Rule) -> Step:
    def function(x: NDArray) -> NDArray:
        differences = x - x.max(-1, keepdims=True)
        return np.asarray(differences - logf(_sum_in_order(expf(differences))))

    return _by_rows(layer, function)


def _sum_in_order(rows: NDArray) -> NDArray:
    """NumPy's `sum` would add them in pairs, and so round otherwise."""
    return np.cumsum(rows, -1)[..., -1:]


def _exponentials(layer: Layer, beta: np.float32) -> tuple[NDArray, NDArray, Numbers]:
    """Return each difference in fixed point, its exponential, and the numbers behind them."""
    multiplier = fixed_point(min(float(beta) * float(layer.x.scale) * 2**26, 2**31 - 1))
    radius, steps = math.floor(31 * 2.0 ** (26 + multiplier[1])), np.arange(256)
    differences = rescaled(-steps, multiplier, "double")
    table = np.where(steps <= radius, fixed.exp_of_negative(differences, 5, 32), 0)
    numbers: Numbers = {"radius": radius, "exponentials": table.astype(np.int32)}
    return differences, table, named(multiplier) | numbers


def by_tables(layer: Layer, rule: Rule, tables: type, precision: type = np.float64) -> Step:
    """int16 has tables of `exp` on [-10, 0] and of `1 / (1 + x)` on [0, 1].

    `tables` is the precision in which they are made, and `precision` that of the scale times beta.
    """
    multiplier = multiplier_of(float(precision(layer.x.scale) * _beta(layer)) / (10 / 65535))
    target = np.float32(2 / 65535), 0
    exponential = sampled(exp, (np.float32(10 / 65535), 32767), target, tables)
    reciprocal = sampled(lambda x: 1 / (1 + x), (np.float32(1 / 65535), -32768), target, tables)

    def formula(below: NDArray) -> NDArray:
        powers = interpolated(exponential, rescaled(-below, multiplier, rule.rounding) + 32767)
        total = powers.sum(-1, keepdims=True)
        bits = fixed.bit_length(total)
        inverse = interpolated(reciprocal, (((total << 31 - bits) + 2**13) >> 14) - 3 * 2**15)
        return np.asarray((powers * inverse + (1 << bits - 2)) >> bits - 1)

    stored = {"exponentials": np.int16(exponential), "reciprocals": np.int16(reciprocal)}
    return _on_rows(layer, formula, **named(multiplier), **stored)


def _beta(layer: Layer) -> np.float32:
    beta = np.float32(layer.options.get("beta", 0))
    if not 0 < beta < np.inf:
        raise InputError(f"qtool lacks it with beta {beta}")
    return beta


def _on_rows(layer: Layer, formula: Formula, **numbers: ArrayLike) -> Step:
    def function(codes: NDArray) -> NDArray:
        below = codes.max(-1, keepdims=True).astype(np.int32) - codes
        return clamped(formula(below), layer.output)

    return _by_rows(layer, function, **numbers)


def _by_rows(layer: Layer, function: Formula, **numbers: ArrayLike) -> Step:
    x, output = layer.x, layer.output
    require_shape(layer, x.shape)
    if output.dtype not in (x.dtype, INT16) or not x.shape:
        raise InputError(f"qtool lacks it from {x.dtype} {list(x.shape)} to {output.dtype}")
    compute = partial(in_pieces, function, output, row=x.shape[-1])
    return HostStep(layer, (x,), compute, numbers=numbers)


# fmt: off
RECORDS = [
    Operator("softmax", ["x"], [
        Rule(REFERENCE | TOSA, BYTES, in_fixed_point, name="fixed-point"),
        Rule(OPTIMISED, BYTES, in_float, name="float"),
        Rule(MICRO, [INT16], partial(by_tables, tables=np.float32), "double",
             name="table-double"),
        *with_older(Rule(REFERENCE, [INT16], partial(by_tables, tables=np.float64), "double",
                         name="table64"), REFERENCE_2_3),
        Rule(REFERENCE, [FLOAT32], of_floats, name="float"),
        IN_VECTORS,
    ]),
    Operator("log_softmax", ["x"], [
        Rule(REFERENCE, BYTES, logarithm_in_fixed_point, name="fixed-point"),
        Rule(OPTIMISED, BYTES, logarithm_in_float, name="float"),
        Rule(REFERENCE, [FLOAT32], logarithm_of_floats, name="float"),
        IN_VECTORS,
    ]),
]
# fmt: on
