"""Functions of one code. Each is worked out for all codes, and then looked up."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from qtool.errors import InputError
from qtool.formats.tflite_model import Layer
from qtool.graph.step import (
    Step,
    activation_limits,
    away,
    by_ratio,
    multiplier_of,
    power_of_two,
    require_type,
    rescaled,
    table_step,
)
from qtool.ops import fixed_point as fixed
from qtool.ops.gemm import shift_away
from qtool.types.dtype import NDArray
from qtool.types.table import INT16


def relu(layer: Layer, rule: str) -> Step:
    """Relu and relu6. The rule "clamp" does not rescale, whatever the output's parameters are."""
    x, output = layer.input(0), layer.output
    require_type(layer, x)
    if rule == "clamp":
        six = x.offset + away(np.asarray(6 / x.scale))
        return table_step(layer, lambda q: np.clip(q, x.offset, six))
    limits = activation_limits(layer, rule, layer.operator)
    return table_step(
        layer, lambda q: np.clip(by_ratio(layer, q - x.offset, rule) + output.offset, *limits)
    )


def leaky_relu(layer: Layer, rule: str) -> Step:
    require_type(layer, layer.input(0))

    def function(codes: NDArray) -> NDArray:
        a, alpha = codes - layer.input(0).offset, layer.options.get("alpha", 0.0)
        steps = np.where(a >= 0, by_ratio(layer, a, rule), by_ratio(layer, a, rule, alpha))
        return steps + layer.output.offset

    return table_step(layer, function)


def hard_swish(layer: Layer, rule: str) -> Step:
    """`x * clamp((x + 3) / 6, 0, 1)`, in 16-bit fixed point."""
    x, output = layer.input(0), layer.output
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


def sigmoid(layer: Layer, rule: str) -> Step:
    """Logistic and tanh."""
    require_type(layer, layer.input(0))
    methods = {"table": _interpolated, "fixed-point": _in_fixed_point}
    method, offset = methods.get(rule, _in_float), layer.input(0).offset
    return table_step(layer, lambda codes: method(layer, codes - offset, rule))


def _in_float(layer: Layer, a: NDArray, rule: str) -> NDArray:
    x, output = a.astype(np.float32) * layer.input(0).scale, layer.output
    y = np.tanh(x.astype(np.float64)) if layer.operator == "tanh" else 1 / (1 + exp(-x))
    steps = y.astype(np.float32) * (1 / output.scale)
    return away(steps + output.offset) if rule == "float-offset" else away(steps) + output.offset


def exp(x: NDArray) -> NDArray:
    """Float32 is rounded from float64, so that it is the same on every CPU."""
    return np.asarray(np.exp(x.astype(np.float64)), x.dtype)


def _in_fixed_point(layer: Layer, a: NDArray, rule: str) -> NDArray:
    """int8 gets 4 integer bits of 32, and int16 has 3 of 16. The output's scale is fixed."""
    function = fixed.tanh if layer.operator == "tanh" else fixed.logistic
    if layer.output.dtype is INT16:
        x = fixed.doubled(a, round(math.log2(layer.input(0).scale)) + 12, 16)
        return function(x, 3, 16)
    multiplier = multiplier_of(float(layer.input(0).scale) * 2**27)
    radius = math.floor(15 * 2.0 ** (27 + multiplier[1]))
    y = function(rescaled(a, multiplier, "double"), 4, 32)
    codes = shift_away(y, 24) if layer.operator == "tanh" else shift_away(y, 23) - 128
    return np.select([a <= -radius, a >= radius], [-128, 127], codes)


def _interpolated(layer: Layer, codes: NDArray, rule: str) -> NDArray:
    """int16: straight lines through a table of the logistic, as `tanh(x) = 2 logistic(2x) - 1`."""
    scale, is_tanh = float(layer.input(0).scale), layer.operator == "tanh"
    # The input is brought to steps of 1 / (3 * 4096), with a multiplier of 15 bits.
    multiplier, shift = scale * 3 * 4096, 0
    if power_of_two(layer.input(0).scale) in (-12, -12 + is_tanh):
        multiplier = round(multiplier)
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    if multiplier >= 2**16:
        raise InputError(f"its input's scale, {scale:g}, is too large for int16")
    x = (codes * int(multiplier) + (1 << shift >> 1)) >> shift
    bits = 8 if is_tanh else 9  # those that say where x lies between two entries
    entry, between = np.divmod(np.abs(x), 1 << bits)
    low, high = (_logistic_table().take(entry + i, mode="clip") for i in (0, 1))
    y = np.where(entry < 255, (low << bits) + between * (high - low), 65534 + is_tanh << bits)
    if is_tanh:
        return np.asarray(np.sign(x) * ((y - 2**23 + 2**7) >> 8))
    return np.where(x >= 0, y + 2**9, 2**25 - y + 2**9 - 1) >> 10


@cache
def _logistic_table() -> NDArray:
    """`65536 * logistic(i / 24)`, each raised by half of what the line to the next falls short."""
    here, midway, after = (65536 / (1 + np.exp(-(np.arange(255) + d) / 24)) for d in (0, 0.5, 1))
    return np.append(np.rint(here + (midway - (here + after) / 2) / 2), 65535).astype(np.int64)
