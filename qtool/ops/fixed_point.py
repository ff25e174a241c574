"""Exponentials and reciprocals in fixed point, as gemmlowp and TFLite compute them.

Arrays are int64. In `bits` bits, a number with `k` integer bits is held as `x * 2^(bits - 1 - k)`.
"""

from __future__ import annotations

import math

import numpy as np

from qtool.ops.gemm import shift_away
from qtool.types.dtype import NDArray


def constant(x: float, bits: int, integer_bits: int = 0) -> int:
    """The nearest number. For 1 without integer bits, that is just below it."""
    return min(round(math.ldexp(x, bits - 1 - integer_bits)), (1 << bits - 1) - 1)


def times(a: NDArray, b: NDArray | int, bits: int) -> NDArray:
    """The rounded high half of `2 * a * b`. Its integer bits are those of both together."""
    high = (np.multiply(a, b) + (1 << bits - 2)) >> bits - 1
    return np.asarray(np.minimum(high, 2 ** (bits - 1) - 1))


def doubled(x: NDArray, count: int, bits: int) -> NDArray:
    """`x * 2^count`, saturating."""
    return np.asarray(np.clip(x << min(count, bits - 1), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1))


def exp_of_negative(x: NDArray, integer_bits: int, bits: int) -> NDArray:
    """`exp(x)` for `x <= 0`, with up to 5 integer bits.

    x is a part in [-1/4, 0), less whole quarters. The part goes through a Taylor series around
    -1/8, and each bit of the quarters multiplies the result by a constant.
    """
    quarter, one = constant(1 / 4, bits, integer_bits), constant(1, bits)
    part = (x & (quarter - 1)) - quarter
    d = (part << integer_bits) + constant(1 / 8, bits)
    d2 = times(d, d, bits)
    higher = shift_away(times(d2, d2, bits), 2) + times(d2, d, bits)
    series = d + shift_away(times(higher, constant(1 / 3, bits), bits) + d2, 1)
    centre = constant(math.exp(-1 / 8), bits)
    result = np.minimum(centre + times(series, centre, bits), one)
    for bit in range(integer_bits + 2):
        factor = constant(math.exp(-(2**bit) / 4), bits)
        result = np.where((part - x) & (quarter << bit), times(result, factor, bits), result)
    return np.where(x == 0, one, result)


def _two_over_one_plus(x: NDArray, bits: int) -> NDArray:
    """`2 / (1 + x)` for x in [0, 1], with 2 integer bits: three steps of Newton's method."""
    half = (x + constant(1, bits) + 1) >> 1
    guess = constant(48 / 17, bits, 2) + times(half, constant(-32 / 17, bits, 2), bits)
    for _ in range(3):
        error = constant(1, bits, 2) - times(half, guess, bits)
        guess = guess + doubled(times(guess, error, bits), 2, bits)
    return guess


def one_over_one_plus(x: NDArray, bits: int) -> NDArray:
    return doubled(_two_over_one_plus(x, bits), 1, bits)


def logistic(x: NDArray, integer_bits: int, bits: int) -> NDArray:
    """`1 / (1 + exp(-|x|))`, mirrored for negative x."""
    upper = one_over_one_plus(exp_of_negative(-np.abs(x), integer_bits, bits), bits)
    return np.select([x > 0, x < 0], [upper, constant(1, bits) - upper], constant(1 / 2, bits))


def tanh(x: NDArray, integer_bits: int, bits: int) -> NDArray:
    """`2 / (1 + exp(-2|x|)) - 1`, with the sign of x. One more integer bit does the doubling."""
    ratio = _two_over_one_plus(exp_of_negative(-np.abs(x), integer_bits + 1, bits), bits)
    return np.asarray(np.sign(x) * doubled(ratio - constant(1, bits, 2), 2, bits))


def bit_length(x: NDArray) -> NDArray:
    return np.asarray(np.frexp(x)[1], np.int64)
