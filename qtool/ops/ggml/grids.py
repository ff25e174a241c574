"""The search for the grid types, iq2_xxs to iq3_s. It tries every vector of the grid.

llama-quantize only tries the neighbours of a rounded guess, so these bytes are qtool's own. Every
step is a float32 operation in a fixed order, which native/ggml_grids.h keeps too. Axis 0 of `x` and
of its weights `w` runs along the values of a sub-block, and the other axes hold separate problems.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qtool.ops.ggml.fits import F32, as_stored, highest, nearest, ratio, total
from qtool.types.dtype import NDArray
from qtool.types.ggml.packing import SIGNS_TOGETHER, Blocks
from qtool.types.ggml.record import GgmlType, Vectors

LEAST_WEIGHT = F32(2**-24)  # of a block's largest, so that no value is given up altogether
CODE_MASK = 1023  # these bits of an error make room for a code, so that one minimum finds both
SLAB = 32  # vectors that are tried at a time


class GridFit(NamedTuple):
    """The vectors for one step, and the sums that least squares needs of their levels l."""

    codes: NDArray
    signs: NDArray
    xl: NDArray  # sum(w * x * l)
    ll: NDArray  # sum(w * l * l)

    def gain(self, step: NDArray) -> NDArray:
        """Return how much lower the error is with this step than with 0."""
        return np.asarray(step * (self.xl + self.xl - step * self.ll))


def halves(grid: Vectors) -> NDArray:
    """Number the two halves of each vector, by reading their digits as one number each."""
    digits = grid.digits.reshape(len(grid.digits), 2, -1).astype(np.int32)
    return np.asarray(digits @ len(grid.levels) ** np.arange(digits.shape[2])[::-1])


def nearest_vectors(grid: Vectors, x: NDArray, w: NDArray, step: NDArray) -> NDArray:
    """Return the code of the vector l with the least sum(w * (x - step * l)^2) along axis 0.

    The error of a vector is that of its first half plus that of its second, and there are far
    fewer halves than vectors. So a vector costs one addition.
    """
    levels = np.array(grid.levels, F32).reshape(-1, *[1] * (x.ndim - 1))
    misses = x[:, None] - step * levels
    errors = w[:, None] * misses * misses  # [value, level, ...]
    sums = []
    for half in np.split(errors, 2):
        found = half[0]
        for error in half[1:]:
            found = (found[:, None] + error).reshape(-1, *x.shape[1:])
        sums.append(found)
    least = np.full(x.shape[1:], np.iinfo(np.int32).max, np.int32)
    first, second = halves(grid).T
    for codes in np.arange(len(first), dtype=np.int32).reshape(-1, SLAB):
        keys = (sums[0][first[codes]] + sums[1][second[codes]]).view(np.int32) & ~CODE_MASK
        least = np.minimum(least, (keys.T | codes).min(axis=-1).T)
    return least & CODE_MASK


def negated(dtype: GgmlType, x: NDArray, w: NDArray, step: NDArray) -> NDArray:
    """Return which of 8 values along axis 0 are stored as negative.

    Where their number has to be even, the value that loses least by it gets the wrong sign.
    """
    negative = x < 0
    if not dtype.has_even_signs:
        return negative
    smallest = step * F32(dtype.element.lowest)
    wrong, right = np.abs(x) + smallest, np.minimum(np.abs(x) - smallest, F32(0))
    cheapest = (w * (wrong * wrong - right * right)).argmin(axis=0)
    is_cheapest = np.equal.outer(np.arange(SIGNS_TOGETHER), cheapest)
    return np.asarray(negative ^ (is_cheapest & np.logical_xor.reduce(negative)))


def fit_at(dtype: GgmlType, x: NDArray, w: NDArray, step: NDArray) -> GridFit:
    """Choose the signs and the vectors of sub-blocks whose step is given."""
    grid = dtype.element
    assert isinstance(grid, Vectors)

    def cut(values: NDArray, length: int) -> NDArray:
        """Put groups of this length along axis 0."""
        return values.reshape(-1, length, *x.shape[1:]).swapaxes(0, 1)

    negative = negated(dtype, cut(x, SIGNS_TOGETHER), cut(w, SIGNS_TOGETHER), step)
    unsigned = np.where(negative.swapaxes(0, 1).reshape(x.shape), -x, x)
    together = dtype.packing.together
    codes = nearest_vectors(grid, cut(unsigned, together), cut(w, together), step)
    level = np.moveaxis(grid.table[codes], -1, 1).reshape(x.shape)
    signs = np.packbits(negative, axis=0, bitorder="little")[0]
    return GridFit(codes, signs, total(w * level * unsigned), total(w * level * level))


def _free_steps(dtype: GgmlType, x: NDArray, w: NDArray) -> NDArray:
    """Return the best step for each sub-block, if it could be any number."""
    assert dtype.search
    sweep, typical = dtype.search.sweep, np.sqrt(total(w * x * x) / total(w))
    best, most = np.zeros_like(typical), np.zeros_like(typical)
    for k in range(sweep.tries):
        fit = fit_at(dtype, x, w, typical / (F32(sweep.first) + F32(sweep.step) * k))
        step = fit.xl / fit.ll
        gain = fit.gain(step)
        best, most = np.where(gain > most, step, best), np.where(gain > most, gain, most)
    return best


def choose(dtype: GgmlType, x: NDArray, w: NDArray | None) -> Blocks:
    """Choose the fields of blocks that are laid out as [value, sub-block, block].

    The largest free step gives the block's scale. Each sub-block then tries the sub-scales on both
    sides of its own free step, and at last least squares fits the scale to what they chose.
    """
    w = np.ones_like(x) if w is None else ratio(w, w.max(axis=(0, 1))) + LEAST_WEIGHT
    sub_levels = dtype.sub_element.table[:, 0]
    free = _free_steps(dtype, x, w)
    scale = as_stored(highest(free) / sub_levels[-1])
    # The sub-levels are the odd multiples of the first.
    below = nearest(ratio(free, scale * sub_levels[0]) * F32(0.5) - 1, 0, len(sub_levels) - 2)
    below = below.astype(np.intp)
    steps = [scale * sub_levels[below], scale * sub_levels[below + 1]]
    lower, upper = (fit_at(dtype, x, w, step) for step in steps)
    up = upper.gain(steps[1]) > lower.gain(steps[0])
    fit = GridFit._make(np.where(up, *pair) for pair in zip(upper, lower, strict=True))
    chosen = sub_levels[below + up]
    scale = highest((total(chosen * fit.xl) / total(chosen * chosen * fit.ll))[None])
    return Blocks(fit.codes, scale, sub_scales=below + up, signs=fit.signs)
