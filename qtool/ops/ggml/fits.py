"""The searches for a scale s, and perhaps a min m, with which integers l stand for values x.

Each lowers the error sum(w * (s*l + m - x)^2) for weights w. Axis 0 of `x` and `w` runs along the
values that share a scale, and all other axes hold separate problems.

To give ggml's bytes, every step is a float32 operation in ggml's order: sums run by index,
`w * l * l` is `(w * l) * l`, and comparisons are strict, so that the first of equals wins.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qtool.types.dtype import NDArray
from qtool.types.ggml.record import Sweep

F32 = np.float32
NEGLIGIBLE = F32(1e-15)  # values that all lie below this get the scale 0, with no search


class BlockFit(NamedTuple):
    scale: NDArray
    codes: NDArray  # whole numbers from 0 up, as float32
    min: NDArray | None = None


def total(terms: NDArray, start: float = 0.0) -> NDArray:
    """Add up along axis 0, by index. NumPy's own sum may add in pairs."""
    return np.asarray(sum(terms, F32(start)))


def nearest(x: NDArray, lowest: float = -np.inf, highest: float = np.inf) -> NDArray:
    """Round half to even, and then clamp.

    Adding 1.5 * 2^23 leaves the rounded number in the mantissa, where ggml reads it. Beyond 2^22
    that gives nonsense, and NaN gives 0. Nearly constant and subnormal blocks do get there.
    """
    mantissa = (x + F32(3 << 22)).view(np.int32) & (1 << 23) - 1
    return np.clip((mantissa - (1 << 22)).astype(F32), F32(lowest), F32(highest))


def nearest_code(levels: Sequence[float], x: NDArray) -> NDArray:
    """Return the index of the nearest level: the upper on a tie, and the last for NaN."""
    midpoints = np.array([(low + high) / 2 for low, high in pairwise(levels)], F32)
    return np.searchsorted(midpoints, x, side="right")


def pick(x: NDArray, index: NDArray) -> NDArray:
    """Unlike `min` and `max`, picking the first by its index settles the sign of a zero."""
    return np.take_along_axis(x, index[None], axis=0)[0, ...]


def peak(x: NDArray) -> NDArray:
    """Return the first value of the largest magnitude, with its sign. NaN is passed over."""
    x = np.where(np.abs(x) > 0, x, F32(0))
    return pick(x, np.abs(x).argmax(axis=0))


def highest(x: NDArray) -> NDArray:
    """Return the largest positive value, or else 0."""
    return np.asarray(np.where(x > 0, x, F32(0)).max(axis=0))


def ratio(top: NDArray | float, bottom: NDArray) -> NDArray:
    """Return the quotient, or 0 where it would divide by 0."""
    return np.where(bottom != 0, top / bottom, F32(0))


def as_stored(scale: NDArray) -> NDArray:
    return scale.astype(np.float16).astype(F32)


def low_byte(integers: NDArray) -> NDArray:
    return (integers.astype(np.int32) & 255).astype(F32)


def _best_scale(
    inverses: Iterable[NDArray], sums: Callable[[NDArray], tuple[NDArray, NDArray]]
) -> tuple[NDArray, NDArray]:
    """Return the best scale, and the inverse scale among those tried that gave its integers.

    `sums` gives xl = sum(w*x*l) and ll = sum(w*l*l) for an inverse. Least squares then has
    s = xl / ll, which takes xl^2 / ll off the error: that is the merit.
    """
    winner, *others = inverses
    xl, ll = sums(winner)
    scale = ratio(xl, ll)
    merit = scale * xl
    for inverse in others:
        xl, ll = sums(inverse)
        better = (ll > 0) & (xl * xl > merit * ll)
        winner = np.where(better, inverse, winner)
        scale = np.where(better, xl / ll, scale)
        merit = np.where(better, scale * xl, merit)
    return scale, winner


def _unless_negligible(largest: NDArray, scale: NDArray, codes: NDArray) -> BlockFit:
    negligible = np.abs(largest) < NEGLIGIBLE
    return BlockFit(np.where(negligible, F32(0), scale), np.where(negligible, F32(0), codes))


def fit_centred(x: NDArray, w: NDArray, half: int) -> BlockFit:
    """Fit integers from -half to half - 1. The peak goes to -half, or up to 0.9 to either side."""
    largest = peak(x)

    def sums(inverse: NDArray) -> tuple[NDArray, NDArray]:
        level = nearest(inverse * x, -half, half - 1)
        return total(w * x * level), total(w * level * level)

    tenths = [0, *range(-9, 0), *range(1, 10)]
    scale, inverse = _best_scale((-(half + F32(0.1) * k) / largest for k in tenths), sums)
    return _unless_negligible(largest, scale, nearest(inverse * x, -half, half - 1) + half)


def fit_uneven(x: NDArray, w: NDArray, levels: Sequence[float]) -> NDArray:
    """Fit the scale for a table of levels. The peak goes to 127, and then to -134 up to -120."""
    largest, table = peak(x), np.array(levels, F32)

    def sums(inverse: NDArray) -> tuple[NDArray, NDArray]:
        level = table[nearest_code(levels, inverse * x)]
        return total(w * level * x), total(w * level * level)

    inverses = [1 / (largest / -table[0]), *((k + table[0]) / largest for k in range(-7, 8))]
    return np.where(np.abs(largest) < NEGLIGIBLE, F32(0), _best_scale(inverses, sums)[0])


def _refine(x: NDArray, w: NDArray, level: NDArray, lowest: float, top: int) -> NDArray:
    """Change one integer at a time while that raises the merit xl^2 / ll, and give the scale.

    `level` is changed in place. With no `lowest`, it is kept in unsigned bytes, as ggml keeps it.
    """
    unsigned = lowest == -np.inf
    stored = low_byte if unsigned else np.asarray
    xl, ll = total(w * x * level), total(w * level * level)
    level[:] = stored(level)
    for i in [*range(len(x))] * 5:
        # The others' sums give a scale, and that scale gives this value's integer.
        rest_xl, rest_ll = xl - w[i] * x[i] * level[i], ll - w[i] * level[i] * level[i]
        new = nearest(x[i] * rest_ll / rest_xl, lowest, top)
        new_xl, new_ll = rest_xl + w[i] * x[i] * new, rest_ll + w[i] * new * new
        better = (rest_xl > 0) & ((rest_ll if unsigned else new_ll) > 0) & (new != level[i])
        better &= new_xl * new_xl * ll > xl * xl * new_ll
        level[i] = np.where(better, stored(new), level[i])
        xl, ll = np.where(better, new_xl, xl), np.where(better, new_ll, ll)
    return np.where(ll > 0, xl / ll, F32(0))


def fit_refined(x: NDArray, w: NDArray, half: int) -> BlockFit:
    """Fit integers from -half to half - 1. The peak goes to -half, and then each is refined."""
    largest = peak(x)
    level = nearest(-half / largest * x, -half, half - 1)
    scale = _refine(x, w, level, -half, half - 1)
    return _unless_negligible(largest, scale, level + half)


def fit_unsigned(x: NDArray, w: NDArray, top: int) -> BlockFit:
    """Fit integers from 0 to `top`. The largest value goes to `top`, or up to 0.4 to either side.

    A negative value, which only rounding errors bring here, wraps around to a code above `top`.
    """
    largest = highest(x)

    def error(inverse: NDArray, level: NDArray) -> NDArray:
        miss = x - 1 / inverse * level
        return total(w * miss * miss)

    winner = top / largest
    least = error(winner, low_byte(nearest(winner * x)))
    for k in (*range(-4, 0), *range(1, 5)):
        inverse = (F32(0.1) * k + top) / largest
        found = error(inverse, nearest(inverse * x, highest=top))
        winner = np.where(found < least, inverse, winner)
        least = np.where(found < least, found, least)
    level = nearest(winner * x, highest=top)
    scale = _refine(x, w, level, -np.inf, top)
    return _unless_negligible(largest, scale, level)


def fit_with_min(x: NDArray, w: NDArray, top: int, sweep: Sweep) -> BlockFit:
    """Fit integers from 0 to `top`, and a min of at most 0.

    It starts from the plain range, and then spreads that over `top` codes plus each of the sweep.
    """
    low, high = pick(x, x.argmin(axis=0)), x.max(axis=0)
    low = np.where(low > 0, F32(0), low)
    flat, flat_low = high == low, low
    sum_w, sum_x = total(w, -0.0), total(w * x, -0.0)

    def error(scale: NDArray, low: NDArray, level: NDArray) -> NDArray:
        miss = scale * level + low - x
        return total(w * (np.abs(miss) if sweep.absolute else miss * miss))

    inverse = top / (high - low)
    scale, codes = 1 / inverse, nearest(inverse * (x - low), 0, top)
    least = error(scale, low, codes)
    for k in range(sweep.tries):
        # The range begins at the best min so far, so each try rests on those before it.
        inverse = (F32(sweep.first) + F32(sweep.step) * k + top) / (high - low)
        level = nearest(inverse * (x - low), 0, top)
        sum_l, ll, xl = total(w * level), total(w * level * level), total(w * level * x)
        # Least squares for both numbers; or, if that gives a positive min, for the scale alone.
        determinant = sum_w * ll - sum_l * sum_l
        new_scale = (sum_w * xl - sum_x * sum_l) / determinant
        new_low = (ll * sum_x - sum_l * xl) / determinant
        new_scale = np.where(new_low > 0, xl / ll, new_scale)
        new_low = np.where(new_low > 0, F32(0), new_low)
        found = error(new_scale, new_low, level)
        better = (determinant > 0) & (found < least)
        scale, low = np.where(better, new_scale, scale), np.where(better, new_low, low)
        least, codes = np.where(better, found, least), np.where(better, level, codes)
    return BlockFit(
        np.where(flat, F32(0), scale), np.where(flat, F32(0), codes), np.where(flat, flat_low, low)
    )
