"""How each of ggml's types chooses the fields of its blocks.

Values are laid out as [value, sub-block, block]. A fit along axis 0 gives each sub-block a scale.
A second one, along the same axis of those scales, gives the block's scale and its sub-scales.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qtool.ops.base import round_to_integer
from qtool.ops.ggml import fits, grids
from qtool.ops.ggml.fits import F32, NEGLIGIBLE, BlockFit, as_stored, nearest, peak, ratio, total
from qtool.types.dtype import NDArray
from qtool.types.ggml.packing import Blocks
from qtool.types.ggml.record import GgmlType, Kind, Spill, Sweep

WEIGHTED_SWEEP = Sweep(first=-0.9, step=0.05, tries=37)  # with importance, for types with a min


def encode(dtype: GgmlType, values: NDArray, importance: NDArray | None) -> Blocks:
    """Choose the fields for flat float32 values. With `importance`, they are whole rows."""

    def laid_out(flat: NDArray) -> NDArray:
        return np.ascontiguousarray(flat.reshape(-1, dtype.sub_blocks, dtype.sub_block).T)

    search, weights = dtype.search, None
    assert search
    if importance is not None:
        weights = np.tile(importance, values.size // importance.size)
        if search.spread:
            squares = np.square(values).reshape(
                -1, importance.size if search.by_row else dtype.group
            )
            mean = search.spread * np.cumsum(squares, axis=1)[:, -1:] / F32(squares.shape[1])
            weights *= np.sqrt(mean + squares).reshape(-1)
        weights = laid_out(weights)
    found = CHOOSERS[search.kind](dtype, laid_out(values), weights)

    def by_block(field: NDArray | None, stored: type) -> NDArray | None:
        return None if field is None else field.T.reshape(field.shape[-1], -1).astype(stored)

    stored = (np.uint16, np.float16, np.float16, np.uint8, np.uint8, np.uint8)
    return Blocks._make(map(by_block, found, stored))


def _finite(codes: NDArray) -> NDArray:
    """Give 0 for the codes of a subnormal scale, whose inverse is infinite, as x86 does."""
    return np.where(np.isfinite(codes), codes, F32(0))


# Blocks of 32. With no importance there is no search, and the codes come from the unrounded scale.


def _bytes(dtype: GgmlType, x: NDArray, w: NDArray | None) -> Blocks:
    scale = np.abs(x).max(axis=0) / 127
    level = round_to_integer(x * ratio(1, scale), "half-away")
    return Blocks(fits.low_byte(_finite(level)), scale)


def _centred(dtype: GgmlType, x: NDArray, w: NDArray | None) -> Blocks:
    half = -int(dtype.lowest)
    if w is not None:
        fit = fits.fit_centred(x, w, half)
        return Blocks(fit.codes, fit.scale)
    scale = peak(x) / -half
    codes = np.trunc(_finite(x * ratio(1, scale) + F32(half + 0.5)))
    return Blocks(np.minimum(codes, 2 * half - 1), scale)


def _with_min(dtype: GgmlType, x: NDArray, w: NDArray | None) -> Blocks:
    top = int(dtype.highest)
    if w is not None:
        fit = fits.fit_with_min(x, w, top, WEIGHTED_SWEEP)
        return Blocks(fit.codes, fit.scale, fit.min)
    low, high = fits.pick(x, x.argmin(axis=0)), fits.pick(x, x.argmax(axis=0))
    scale = (high - low) / top
    return Blocks(np.trunc(_finite((x - low) * ratio(1, scale) + F32(0.5))), scale, low)


def _power_of_two(dtype: GgmlType, x: NDArray, w: NDArray | None) -> Blocks:
    """Choose the exponent floor(log2(largest)) - 2, where the logarithm is a float32 number.

    Just below a power of two that rounds up, and there it equals its tangent.
    """
    largest = np.abs(x).max(axis=0)
    fraction, exponent = np.frexp(largest)
    is_rounded_up = exponent.astype(F32) + (fraction - 1) * F32(1.442695) == exponent
    sub_scales = np.where(largest > 0, exponent + is_rounded_up + 124 & 255, 0)
    values = dtype.element.table[..., None, None] * dtype.sub_element.decode(sub_scales)
    return Blocks(np.abs(values - x).argmin(axis=0), sub_scales=sub_scales)


# Blocks of 256. The codes are made again for the scales as stored. Where a stored scale is 0 they
# do not matter, and those of the search stay.


def _recoded(dtype: GgmlType, x: NDArray, step: NDArray, searched: NDArray) -> NDArray:
    codes = nearest(x / step, dtype.lowest, dtype.highest) - dtype.lowest
    return np.where(step != 0, codes, searched)


def _k_with_min(dtype: GgmlType, x: NDArray, w: NDArray | None) -> Blocks:
    top, sub_top = int(dtype.highest), int(dtype.sub_element.highest)

    def shared(numbers: NDArray) -> BlockFit:
        if w is not None:
            return fits.fit_unsigned(numbers, total(w), sub_top)
        largest = fits.highest(numbers)
        return BlockFit(
            largest / sub_top, fits.low_byte(nearest(ratio(sub_top, largest) * numbers))
        )

    if w is None:
        assert dtype.search
        sweep = dtype.search.sweep
        base = 0 if sweep.absolute else np.sqrt(total(x * x) / len(x))
        fit = fits.fit_with_min(x, base + np.abs(x), top, sweep)
    else:
        fit = fits.fit_with_min(x, w, top, WEIGHTED_SWEEP)
    assert fit.min is not None
    scales, mins = shared(fit.scale), shared(-fit.min)
    sub_scales, sub_mins = _within_bits(dtype, scales.codes, mins.codes, w is not None)
    step, lift = as_stored(scales.scale) * sub_scales, as_stored(mins.scale) * sub_mins
    codes = _recoded(dtype, x + lift, step, fit.codes)
    return Blocks(codes, scales.scale, mins.scale, sub_scales, sub_mins)


def _within_bits(dtype: GgmlType, scales: NDArray, mins: NDArray, weighted: bool) -> NDArray:
    """Treat codes that wrapped around as ggml does: cap them, or let their top bits spill."""
    assert dtype.search
    both, spill = np.stack([scales, mins]).astype(np.uint8), dtype.search.spill
    if spill is Spill.INTO_MINS:
        both[1] |= both[0] >> 4
        return both & 15
    if spill is Spill.INTO_LATER and weighted:
        both[:, 4:] |= both[:, :4] >> 6 << 4
        return both & 63
    return np.minimum(both, 63)


def _by_peak(scales: NDArray, half: int) -> tuple[NDArray, NDArray]:
    """Return the block's scale with which the peak of `scales` is -half, and their integers."""
    inverse = -half / peak(scales)
    return 1 / inverse, nearest(inverse * scales, -half, half - 1)


def _three_bits(dtype: GgmlType, x: NDArray, w: NDArray | None) -> Blocks:
    if w is None:
        fit = fits.fit_refined(x, x * x, 4)
        scale, level = _by_peak(fit.scale, 32)
        used = peak(fit.scale) != 0
        shared = BlockFit(np.where(used, scale, F32(0)), np.where(used, level + 32, F32(0)))
    else:
        fit = fits.fit_centred(x, w, 4)
        shared = fits.fit_centred(fit.scale, total(w), 32)
    codes = _recoded(dtype, x, as_stored(shared.scale) * (shared.codes - 32), fit.codes)
    return Blocks(codes, shared.scale, sub_scales=shared.codes)


def _six_bits(dtype: GgmlType, x: NDArray, w: NDArray | None) -> Blocks:
    fit = fits.fit_centred(x, x * x if w is None else w, 32)
    scale, level = _by_peak(fit.scale, 128)
    codes = _recoded(dtype, x, as_stored(scale) * level, fit.codes)
    used = np.abs(peak(fit.scale)) >= NEGLIGIBLE
    codes, scale, level = (np.where(used, field, F32(0)) for field in (codes, scale, level))
    return Blocks(codes, scale, sub_scales=fits.low_byte(level))


def _uneven(dtype: GgmlType, x: NDArray, w: NDArray | None) -> Blocks:
    """Fit iq4_nl and iq4_xs, whose codes come from scales that are not yet rounded to float16."""
    levels = dtype.element.levels
    scale = step = fits.fit_uneven(x, x * x if w is None else w, levels)
    sub_scales = None
    if dtype.sub_blocks > 1:
        scale = -peak(step) / 32
        level = nearest(ratio(1, scale) * step, -32, 31)
        step, sub_scales = scale * level, level + 32
    return Blocks(fits.nearest_code(levels, ratio(1, step) * x), scale, sub_scales=sub_scales)


# Each takes the values and their weights, or None if there is no importance.
CHOOSERS: dict[Kind, Callable[[GgmlType, NDArray, NDArray | None], Blocks]] = {
    Kind.BYTES: _bytes,
    Kind.CENTRED: _centred,
    Kind.WITH_MIN: _with_min,
    Kind.K_WITH_MIN: _k_with_min,
    Kind.THREE_BITS: _three_bits,
    Kind.SIX_BITS: _six_bits,
    Kind.UNEVEN: _uneven,
    Kind.POWER_OF_TWO: _power_of_two,
    Kind.GRID: grids.choose,
}
