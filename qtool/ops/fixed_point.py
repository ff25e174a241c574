"""Exponentials and reciprocals in fixed point, as gemmlowp and TFLite compute them.

Arrays are int64. In `bits` bits, a number with `k` integer bits is held as `x * 2^(bits - 1 - k)`.
"""

from __future__ import annotations

import math

import numpy as np

from qtool.ops.gemm import shift_away
from qtool.types.dtype import NDArray


def constant(x: float, bits: int, integer_bits: int = 0) -> int:
    """Return the nearest fixed-point number. For 1 without integer bits, it is just below."""
    return min(round(math.ldexp(x, bits - 1 - integer_bits)), (1 << bits - 1) - 1)


def times(a: NDArray, b: NDArray | int, bits: int) -> NDArray:
    """Return the rounded high half of `2 * a * b`, which has the integer bits of both."""
    high = (np.multiply(a, b) + (1 << bits - 2)) >> bits - 1
    return np.asarray(np.minimum(high, 2 ** (bits - 1) - 1))


def doubled(x: NDArray, count: int, bits: int) -> NDArray:
    """Return `x * 2^count`, saturating."""
    return np.asarray(np.clip(x << min(count, bits - 1), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1))


def exp_of_negative(x: NDArray, integer_bits: int, bits: int) -> NDArray:
    """Return `exp(x)` for `x <= 0`, which has up to 5 integer bits.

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
    """Return `2 / (1 + x)` for x in [0, 1], with 2 integer bits, by three of Newton's steps."""
    half = (x + constant(1, bits) + 1) >> 1
    guess = constant(48 / 17, bits, 2) + times(half, constant(-32 / 17, bits, 2), bits)
    for _ in range(3):
        error = constant(1, bits, 2) - times(half, guess, bits)
        guess = guess + doubled(times(guess, error, bits), 2, bits)
    return guess


def one_over_one_plus(x: NDArray, bits: int) -> NDArray:
    return doubled(_two_over_one_plus(x, bits), 1, bits)


def logistic(x: NDArray, integer_bits: int, bits: int) -> NDArray:
    """Return `1 / (1 + exp(-|x|))`, mirrored for negative x."""
    upper = one_over_one_plus(exp_of_negative(-np.abs(x), integer_bits, bits), bits)
    return np.select([x > 0, x < 0], [upper, constant(1, bits) - upper], constant(1 / 2, bits))


def tanh(x: NDArray, integer_bits: int, bits: int) -> NDArray:
    """Return `2 / (1 + exp(-2|x|)) - 1` with the sign of x. One more integer bit doubles x."""
    ratio = _two_over_one_plus(exp_of_negative(-np.abs(x), integer_bits + 1, bits), bits)
    return np.asarray(np.sign(x) * doubled(ratio - constant(1, bits, 2), 2, bits))


def bit_length(x: NDArray) -> NDArray:
    return np.asarray(np.frexp(x)[1], np.int64)


def reciprocal(x: NDArray) -> tuple[NDArray, NDArray]:
    """Return `r` in (1/2, 1] and `k`, for positive integers, so that `1 / x` is `r / 2^k`."""
    bits = bit_length(x)
    return one_over_one_plus((x << 32 >> bits) - 2**31, 32), bits - 1


def inverse_square_root(x: NDArray) -> tuple[NDArray, NDArray]:
    """Return `1 / sqrt(x)` of integers as a multiplier and a right shift. 0 counts as 1.

    x is brought into [1/4, 1) by powers of four, for five steps of Newton's method.
    """
    fours = (29 - bit_length(np.maximum(x, 2))) // 2
    half = shift_away((x << np.maximum(2 * fours, 0) >> np.maximum(-2 * fours, 0)) >> 1, 1)
    guess = np.full_like(x, constant(1, 32, 3))
    for _ in range(5):
        cube = doubled(times(times(guess, guess, 32), guess, 32), 6, 32)
        guess = doubled(times(guess, constant(1.5, 32, 3), 32) - times(half, cube, 32), 3, 32)
    root, shift = times(guess, constant(math.sqrt(0.5), 32), 32), 11 - fours
    multiplier = np.where(x > 1, root << np.maximum(-shift, 0), 2**31 - 1)
    return multiplier, np.where(x > 1, np.maximum(shift, 0), 0)


def logarithm(x: NDArray) -> NDArray:
    """Return `log(x)` with 5 integer bits, for `x >= 1` with 12.

    x is a power of `sqrt(2)` times an `r` near `2^(-1/4)`, whose logarithm is a fraction.
    """
    root, fourth_root = constant(math.sqrt(0.5), 32), 2**0.25
    spare, other_spare = 31 - bit_length(x), 31 - bit_length(times(x, root, 32))
    r = np.minimum(
        doubled(times(x << spare, root, 32), 1, 32), np.minimum(x << other_spare, 2**31 - 1)
    )
    exponent = np.maximum((11 - spare << 25) + 2**23, (12 - other_spare << 25) - 2**23)
    centre = constant(1 / fourth_root, 32)
    p, q = (r + centre + 1) >> 1, 2 * (r - centre)
    square = times(q, q, 32)
    cube = times(times(q, square, 32), constant(11 / 240 * fourth_root, 32), 32)
    factor = constant(2 / fourth_root - fourth_root, 32) + q
    factor += times(square, constant(fourth_root / 20, 32), 32)
    below = times(p, factor, 32) + times(q, constant(fourth_root / 4, 32), 32)
    rest = times(shift_away(times(q, r, 32) + cube, 6), one_over_one_plus(below, 32), 32)
    return doubled(times(exponent, constant(math.log(2), 32), 32) + rest, 1, 32)
