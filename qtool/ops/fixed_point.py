"""Exponentials and reciprocals in 32-bit fixed point, as gemmlowp and TFLite compute them.

Arrays are int64. A number with `k` integer bits is held as `x * 2^(31 - k)`; by default k is 0.
"""

from __future__ import annotations

import math

import numpy as np

from qtool.ops.gemm import shift_away
from qtool.types.dtype import NDArray

ONE = 2**31 - 1  # the nearest that no integer bits can hold


def constant(x: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(x, 31 - integer_bits))


def times(a: NDArray, b: NDArray | int, bits: int = 32) -> NDArray:
    """The rounded high half of `2 * a * b`. Its integer bits are those of both together."""
    high = (np.multiply(a, b) + (1 << bits - 2)) >> bits - 1
    return np.asarray(np.minimum(high, 2 ** (bits - 1) - 1))


def doubled(x: NDArray, count: int, bits: int = 32) -> NDArray:
    """`x * 2^count`, saturating."""
    return np.asarray(np.clip(x << min(count, bits - 1), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1))


def exp_of_negative(x: NDArray, integer_bits: int) -> NDArray:
    """`exp(x)` for `x <= 0`, with up to 5 integer bits.

    x is a part in [-1/4, 0), less whole quarters. The part goes through a Taylor series around
    -1/8, and each bit of the quarters multiplies the result by a constant.
    """
    quarter = 1 << (29 - integer_bits)
    part = (x & (quarter - 1)) - quarter
    d = (part << integer_bits) + constant(1 / 8)
    d2 = times(d, d)
    higher = times(shift_away(times(d2, d2), 2) + times(d2, d), constant(1 / 3))
    centre = constant(math.exp(-1 / 8))
    result = centre + times(d + shift_away(higher + d2, 1), centre)
    for bit in range(integer_bits + 2):
        factor = constant(math.exp(-(2**bit) / 4))
        result = np.where((part - x) & (quarter << bit), times(result, factor), result)
    return np.where(x == 0, ONE, result)


def _two_over_one_plus(x: NDArray) -> NDArray:
    """`2 / (1 + x)` for x in [0, 1], with 2 integer bits: three steps of Newton's method."""
    half = (x + ONE + 1) >> 1
    guess = constant(48 / 17, 2) + times(half, constant(-32 / 17, 2))
    for _ in range(3):
        guess = guess + doubled(times(guess, constant(1, 2) - times(half, guess)), 2)
    return guess


def one_over_one_plus(x: NDArray) -> NDArray:
    return doubled(_two_over_one_plus(x), 1)


def logistic(x: NDArray, integer_bits: int) -> NDArray:
    """`1 / (1 + exp(-|x|))`, mirrored for negative x."""
    upper = one_over_one_plus(exp_of_negative(-np.abs(x), integer_bits))
    return np.select([x > 0, x < 0], [upper, ONE - upper], constant(1 / 2))


def tanh(x: NDArray, integer_bits: int) -> NDArray:
    """`2 / (1 + exp(-2|x|)) - 1`, with the sign of x. One more integer bit does the doubling."""
    power = exp_of_negative(-np.abs(x), integer_bits + 1)
    return np.asarray(np.sign(x) * doubled(_two_over_one_plus(power) - constant(1, 2), 2))


def bit_length(x: NDArray) -> NDArray:
    return np.asarray(np.frexp(x)[1], np.int64)
