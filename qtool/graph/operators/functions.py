"""Functions of one value that are no activations: of codes, or of plain numbers."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import partial

import numpy as np

from qtool.graph.codes import in_pieces, multiplier_of, named, ratio_of, rescaled, table_step
from qtool.graph.model import Layer
from qtool.graph.records import (
    ANY_TYPE,
    MICRO,
    MICRO_2026_09,
    NUMBERS,
    OLDER,
    OPTIMISED,
    REFERENCE,
    REFERENCE_2_3,
    SIGNED,
    XNNPACK,
    Operator,
    Rule,
    not_copied,
    with_older,
)
from qtool.graph.shapes import require_shape, require_type
from qtool.graph.step import HostStep, Step
from qtool.graph.tables import Function, rounded_from_float64, tabulated
from qtool.ops import fixed_point as fixed
from qtool.ops.libm import expf, logf
from qtool.types.dtype import DType, NDArray
from qtool.types.table import BOOL, FLOAT32, INT8, INT16


def as_stored(layer: Layer, rule: Rule, function: Function) -> Step:
    """Apply a function to the values as they are. The result is cast to the output's type."""
    require_shape(layer, layer.x.shape)
    return HostStep(layer, (layer.x,), partial(in_pieces, function, layer.output))


def on_values(function: Function, types: Collection[DType] = (FLOAT32,)) -> Rule:
    return Rule(REFERENCE, types, partial(as_stored, function=function))


def absolute(layer: Layer, rule: Rule, precision: type = np.float64) -> Step:
    x, output = layer.x, layer.output
    require_type(layer, x)
    multiplier = ratio_of(layer, precision=precision)

    def function(codes: NDArray) -> NDArray:
        return rescaled(np.abs(codes - x.offset), multiplier, rule.rounding) + output.offset

    return table_step(layer, function, **named(multiplier))


def inverse_square_root(layer: Layer, rule: Rule, precision: type = np.float64) -> Step:
    """Compute `1 / sqrt(x)` with 20 bits after the point. Zero gives the highest code."""
    x, output = layer.x, layer.output
    require_type(layer, x)
    m, n = multiplier_of(1 / float(np.sqrt(precision(x.scale)) * output.scale))

    def function(codes: NDArray) -> NDArray:
        root, shift = fixed.inverse_square_root(np.maximum(codes - x.offset, 0))
        roots = rescaled(np.ones_like(codes), (root, shift - 20), rule.rounding)
        steps = rescaled(roots, (m, n + 20), rule.rounding)
        return np.where(codes > x.offset, steps + output.offset, output.dtype.highest)

    return table_step(layer, function, **named((m, n)))


def inverse_square_root_by_table(layer: Layer, rule: Rule) -> Step:
    highest = 32767 * layer.output.scale
    return tabulated(layer, rule, lambda x: np.where(x > 0, 1 / np.sqrt(x), highest))


def square_root(layer: Layer, rule: Rule) -> Step:
    """Compute the square root, and cut it off without rounding."""
    x, output = layer.x, layer.output
    require_type(layer, x)

    def function(codes: NDArray) -> NDArray:
        real = np.maximum(codes - x.offset, 0).astype(np.float32) * x.scale
        return np.asarray(np.trunc(np.sqrt(real) / output.scale) + output.offset)

    return table_step(layer, function)


def logarithm(layer: Layer, rule: Rule) -> Step:
    lowest = np.float32(layer.output.dtype.lowest - layer.output.offset) * layer.output.scale
    return tabulated(layer, rule, lambda x: np.where(x > 0, logf(x), lowest))


def gelu(layer: Layer, rule: Rule) -> Step:
    """Option: `approximate` takes tanh in place of the error function."""

    def function(x: NDArray) -> NDArray:
        if layer.options.get("approximate"):
            return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
        return np.asarray(x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)))

    return tabulated(layer, rule, rounded_from_float64(function))


def elu(layer: Layer, rule: Rule) -> Step:
    return tabulated(layer, rule, rounded_from_float64(lambda x: np.where(x < 0, np.expm1(x), x)))


IN_VECTORS = not_copied(OPTIMISED | XNNPACK, [FLOAT32], "its vector code approximates the function")
IN_XNNPACK = not_copied(XNNPACK, [FLOAT32], "its vector code approximates the function")

# fmt: off
RECORDS = [
    Operator("abs", ["x"], [
        *with_older(Rule(REFERENCE, SIGNED, absolute, "double"), OLDER), on_values(np.abs, NUMBERS),
    ]),
    Operator("rsqrt", ["x"], [
        *with_older(Rule(MICRO, SIGNED, inverse_square_root, "double"), MICRO_2026_09),
        *with_older(Rule(REFERENCE, [INT8], inverse_square_root, "double"), REFERENCE_2_3),
        Rule(REFERENCE, [INT16], inverse_square_root_by_table, name="table"),
        on_values(lambda x: 1 / np.sqrt(x)),
        IN_XNNPACK,
    ]),
    Operator("sqrt", ["x"], [
        Rule(REFERENCE, SIGNED, square_root, name="float"), on_values(np.sqrt), IN_XNNPACK,
    ]),
    Operator("exp", ["x"], [
        Rule(REFERENCE, SIGNED, partial(tabulated, function=expf), name="float"),
        on_values(expf),
        IN_VECTORS,
    ]),
    Operator("log", ["x"], [
        Rule(REFERENCE, SIGNED, logarithm, name="float"), on_values(logf), IN_XNNPACK,
    ]),
    Operator("elu", ["x"], [Rule(REFERENCE, [INT8], elu, name="float")]),
    Operator("gelu", ["x"], [Rule(REFERENCE, [INT8], gelu, name="float")]),
    Operator("neg", ["x"], [on_values(np.negative, NUMBERS)]),
    Operator("square", ["x"], [on_values(np.square)]),
    Operator("floor", ["x"], [on_values(np.floor)]),
    Operator("ceil", ["x"], [on_values(np.ceil)]),
    Operator("round", ["x"], [
        on_values(lambda x: np.rint(x) + 0),  # this kernel has no negative zero
        Rule(XNNPACK, [FLOAT32], partial(as_stored, function=np.rint)),
    ]),
    Operator("logical_not", ["x"], [on_values(np.logical_not, [BOOL])]),
    Operator("cast", ["x"], [on_values(np.asarray, [row for row in ANY_TYPE if row.in_numpy])]),
    Operator("zeros_like", ["x"], [on_values(np.zeros_like, (*NUMBERS, INT8))]),
]
# fmt: on
