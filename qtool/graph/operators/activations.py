"""Activation functions. Each is worked out for all codes, and then looked up.

Option: `alpha` is a leaky relu's slope below zero.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, partial

import numpy as np

from qtool.errors import InputError
from qtool.graph.codes import (
    activation_limits,
    away,
    clamped,
    exp,
    fits_256ths,
    multiplier_of,
    named,
    power_of_two,
    ratio_in_256ths,
    ratio_of,
    rescaled,
    table_step,
)
from qtool.graph.model import Layer
from qtool.graph.operators.functions import on_values
from qtool.graph.records import (
    BYTES,
    CODES,
    MICRO,
    OLDER,
    OPTIMISED,
    REFERENCE,
    REFERENCE_2_3,
    SIGNED,
    TOSA,
    XNNPACK,
    Operator,
    Rule,
    with_older,
)
from qtool.graph.shapes import require_type
from qtool.graph.step import Step
from qtool.graph.tables import rounded_from_float64, tabulated
from qtool.ops import fixed_point as fixed
from qtool.ops.gemm import shift_away
from qtool.ops.runtimes import Library
from qtool.types.dtype import NDArray
from qtool.types.table import INT8, INT16


def relu(layer: Layer, rule: Rule, ends: tuple[float, float], precision: type = np.float64) -> Step:
    """Rescale to the output's scale, and clamp to these real values."""
    x, output, multiplier = layer.x, layer.output, ratio_of(layer, 1, precision)
    require_type(layer, x)
    limits = activation_limits(replace(layer, options={"activation": ends}), rule)

    def function(codes: NDArray) -> NDArray:
        steps = rescaled(codes - x.offset, multiplier, rule.rounding)
        return clamped(steps + output.offset, output, limits)

    return table_step(layer, function, clamp=list(limits), **named(multiplier))


def clamp_at_six(layer: Layer, rule: Rule) -> Step:
    """Clamp the codes, and do not rescale them, whatever the output's parameters are."""
    x = layer.x
    require_type(layer, x)
    six = int(clamped(x.offset + away(np.asarray(6 / x.scale)), x))
    return table_step(layer, lambda codes: np.clip(codes, x.offset, six), clamp=[x.offset, six])


def leaky_relu(layer: Layer, rule: Rule, precision: type = np.float64) -> Step:
    require_type(layer, layer.x)
    ratio = ratio_in_256ths if rule.libraries is XNNPACK else partial(ratio_of, precision=precision)
    above, below = ratio(layer, 1), ratio(layer, layer.options.get("alpha", 0.0))

    def function(codes: NDArray) -> NDArray:
        a = codes - layer.x.offset
        sides = rescaled(a, above, rule.rounding), rescaled(a, below, rule.rounding)
        return np.where(a >= 0, *sides) + layer.output.offset

    return table_step(layer, function, **named(above), **named(below, "alpha_"))


def hard_swish(layer: Layer, rule: Rule) -> Step:
    """Compute `x * clamp((x + 3) / 6, 0, 1)` in 16-bit fixed point."""
    x, output = layer.x, layer.output
    require_type(layer, x)
    fine = x.scale / np.float32(128)  # the scale once the codes fill 16 bits
    to_output, output_shift = _short_multiplier(fine / output.scale)
    to_thirds, shift = _short_multiplier(fine / np.float32(3 / 32768))
    if output_shift < 0:
        raise InputError("its output's scale is too small beside its input's")

    def function(codes: NDArray) -> NDArray:
        a = (codes - x.offset) << 7
        # x / 3 saturates at -1 and 1. The last doubling comes late, so that it reaches both.
        thirds = fixed.times(fixed.doubled(a, max(-shift - 1, 0), 16), to_thirds, 16)
        thirds = fixed.doubled(thirds, 1, 16) if shift < 0 else shift_away(thirds, shift)
        product = ((thirds + 2**15) >> 1) * fixed.times(a, to_output, 16)
        return shift_away(np.sign(product) * (np.abs(product) >> 15), output_shift) + output.offset

    return table_step(layer, function)


def _short_multiplier(real: np.float32) -> tuple[int, int]:
    m, n = multiplier_of(real)
    return min((m + 2**15) >> 16, 2**15 - 1), n


def logistic(x: NDArray) -> NDArray:
    return np.asarray(1 / (1 + exp(-x)))


def sigmoid_in_32_bits(layer: Layer, rule: Rule, is_tanh: bool) -> Step:
    """Compute a sigmoid of an input with 4 integer bits. The output's scale is fixed."""
    require_type(layer, layer.x)
    multiplier = multiplier_of(float(layer.x.scale) * 2**27)
    radius = math.floor(15 * 2.0 ** (27 + multiplier[1]))

    def function(codes: NDArray) -> NDArray:
        a = codes - layer.x.offset
        x = rescaled(a, multiplier, "double")
        if is_tanh:
            y = shift_away(fixed.tanh(x, 4, 32), 24)
        else:
            y = shift_away(fixed.logistic(x, 4, 32), 23) - 128
        return np.select([a <= -radius, a >= radius], [-128, 127], y)

    return table_step(layer, function, radius=radius, **named(multiplier))


def sigmoid_in_16_bits(layer: Layer, rule: Rule, is_tanh: bool) -> Step:
    """Compute a sigmoid in 16-bit fixed point, of an input with 3 integer bits."""
    require_type(layer, layer.x)
    function, doublings = fixed.tanh if is_tanh else fixed.logistic, math.log2(layer.x.scale) + 12
    return table_step(layer, lambda q: function(fixed.doubled(q, round(doublings), 16), 3, 16))


def sigmoid_by_table(layer: Layer, rule: Rule, is_tanh: bool) -> Step:
    """Look up the input, brought to steps of `1 / (3 * 4096)` by a multiplier of 15 bits."""
    require_type(layer, layer.x)
    multiplier, shift = float(layer.x.scale) * 3 * 4096, 0
    if _has_three_integer_bits(layer, is_tanh):
        multiplier = round(multiplier)
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    if multiplier >= 2**16:
        raise InputError(f"its input's scale, {layer.x.scale:g}, is too large for int16")

    def function(codes: NDArray) -> NDArray:
        steps = (codes - layer.x.offset) * int(multiplier)
        return by_logistic_table((steps + (1 << shift >> 1)) >> shift, is_tanh)

    return table_step(layer, function, **named((int(multiplier), shift - 31)))


def by_logistic_table(x: NDArray, is_tanh: bool) -> NDArray:
    """Draw straight lines through a table of the logistic, as `tanh(x) = 2 logistic(2x) - 1`.

    `x` counts steps of `1 / (3 * 4096)`, and the result steps of `2^-15`.
    """
    bits = 8 if is_tanh else 9  # those that say where x lies between two entries
    entry, between = np.divmod(np.abs(x), 1 << bits)
    low, high = (_logistic_table().take(entry + i, mode="clip") for i in (0, 1))
    y = np.where(entry < 255, (low << bits) + between * (high - low), 65534 + is_tanh << bits)
    if is_tanh:
        return np.asarray(np.sign(x) * ((y - 2**23 + 2**7) >> 8))
    return np.where(x >= 0, y + 2**9, 2**25 - y + 2**9 - 1) >> 10


@cache
def _logistic_table() -> NDArray:
    """Return `65536 * logistic(i / 24)`, each raised by half the gap to the line to the next."""
    here, midway, after = (65536 / (1 + np.exp(-(np.arange(255) + d) / 24)) for d in (0, 0.5, 1))
    return np.append(np.rint(here + (midway - (here + after) / 2) / 2), 65535).astype(np.int64)


def _has_three_integer_bits(layer: Layer, is_tanh: bool) -> bool:
    """Return whether the input's scale is 2^-12. The kernels of tanh take 2^-11 too."""
    return power_of_two(layer.x.scale) in ((-12, -11) if is_tanh else (-12,))


def _slopes_fit_256ths(layer: Layer) -> bool:
    return fits_256ths(layer) and fits_256ths(layer, layer.options.get("alpha", 0))


# fmt: off
def _sigmoid(name: str, is_tanh: bool) -> Operator:
    in_float = partial(tabulated, function=rounded_from_float64(np.tanh) if is_tanh else logistic)
    return Operator(name, ["x"], [
        Rule(MICRO, [INT8], partial(sigmoid_in_32_bits, is_tanh=is_tanh), name="fixed-point"),
        Rule(REFERENCE | TOSA, BYTES, in_float, name="float"),
        Rule(REFERENCE, [INT16], partial(sigmoid_by_table, is_tanh=is_tanh), name="table"),
        Rule(OPTIMISED, [INT16], partial(sigmoid_in_16_bits, is_tanh=is_tanh), name="fixed-point",
             takes=partial(_has_three_integer_bits, is_tanh=is_tanh)),
        Rule(XNNPACK, BYTES, partial(in_float, early=True), name="float-offset"),
    ])


def _clamping(low: float, high: float, earlier: Library) -> list[Rule]:
    on_codes = Rule(REFERENCE, CODES, partial(relu, ends=(low, high)), "double")
    return [*with_older(on_codes, earlier), on_values(lambda x: np.clip(x, low, high))]


RECORDS = [
    _sigmoid("logistic", is_tanh=False),
    _sigmoid("tanh", is_tanh=True),
    Operator("hard_swish", ["x"], [Rule(REFERENCE | TOSA, BYTES, hard_swish, name="fixed-point")]),
    Operator("leaky_relu", ["x"], [
        *with_older(Rule(REFERENCE | TOSA, CODES, leaky_relu, "double"), OLDER),
        Rule(XNNPACK, BYTES, leaky_relu, "single", name="256ths",
             takes=_slopes_fit_256ths),
    ], ["rounding"]),
    Operator("relu", ["x"], _clamping(0, math.inf, OLDER), ["rounding"]),
    Operator("relu6", ["x"], [
        Rule(MICRO, SIGNED, clamp_at_six, name="clamp"), *_clamping(0, 6, REFERENCE_2_3),
    ], ["rounding"]),
    Operator("relu_n1_to_1", ["x"], _clamping(-1, 1, REFERENCE_2_3), ["rounding"]),
    Operator("relu_0_to_1", ["x"], _clamping(0, 1, REFERENCE_2_3), ["rounding"]),
]
# fmt: on
