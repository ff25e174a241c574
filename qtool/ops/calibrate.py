"""Scales from the data: the formulas, and the reductions that feed them.

Nothing here depends on the order of the values: ranges are minima and maxima, and errors are
summed as integers. So every device, thread count and chunk size chooses the same scales.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qtool.ops.base import Chunk, Encoding, Loading, Op, Parameters, Tally, count
from qtool.ops.rule import Rule
from qtool.types.dtype import DType, NDArray

FLOAT32_MAX = np.finfo(np.float32).max
STEP_PARTS = 128  # errors are measured in this many parts of min-max's widest step
COST_LIMIT = 2.0**31 - 128  # one value's cost; only a result that overflowed reaches it
WEIGHT_TOTAL = 2**31  # what the weights of one block share, so that its cost fits 64 bits
HISTOGRAM_BITS = 11


class Candidates(NamedTuple):
    """Parameters as [candidate, block] arrays. Candidate 0 is min-max."""

    scale: NDArray  # float32, exact in the encoding's scale type; infinite if it does not fit
    offset: NDArray  # float32
    subnormal: NDArray

    def store_best(self, costs: NDArray | None, encoding: Encoding, into: Parameters) -> Tally:
        """Write each block's first cheapest candidate `into` arrays of the stored types."""
        scale, offset = into
        best = 0 if costs is None else np.argmin(costs, axis=0)
        chosen = best, np.arange(scale.size)
        unfit = np.isinf(self.scale[0])
        scale[:] = encoding.scale_dtype.encode(np.where(unfit, 1, self.scale[chosen]))
        if offset is not None:
            offset[:] = np.where(unfit, 0, self.offset[chosen])
        return Tally(unfit=count(unfit), subnormal=count(self.subnormal[chosen]))


class Fit(NamedTuple):
    """Choose each block's parameters from its range: asymmetric if it has an offset of its own.

    Each of `ratios` (float32 values, the first 1) scales the range to make one candidate.

    Symmetric integers have one code more below the offset than above it. A `signed` fit gives that
    code to the value of largest size, so the scale is negative where this value is positive. It
    needs a rule that divides: only a positive scale's reciprocal is kept finite.
    """

    ratios: tuple[float, ...] = (1.0,)
    signed: bool = False

    @property
    def searches(self) -> bool:
        return len(self.ratios) > 1

    def candidates(self, encoding: Encoding, low: NDArray, high: NDArray) -> Candidates:
        ratios = np.array(self.ratios, np.float32)[:, None]
        infinite = np.isinf(low) | np.isinf(high)
        negative = self.signed & (high > -low)
        low, high = np.maximum(low * ratios, -FLOAT32_MAX), np.minimum(high * ratios, FLOAT32_MAX)
        scale, subnormal = _scale(encoding, low, high, self.signed)
        scale = np.where(negative & np.isfinite(scale), -scale, scale)
        if encoding.offset is None:
            lowest, highest = encoding.lowest, encoding.dtype.highest
            offset = np.clip(np.rint(np.float32(lowest) - low / scale), lowest, highest)
        else:
            offset = np.full(scale.shape, encoding.offset, np.float32)
        return Candidates(np.where(infinite, np.float32(np.inf), scale), offset, subnormal)


def least_squares_fit(encoding: Encoding, signed: bool = False) -> Fit:
    """Return the ratios that `mse` multiplies a block's range by."""
    dtype = encoding.dtype
    few = math.prod(encoding.grid.block) <= 256  # few values leave little to gain from clipping
    if dtype.scaling and dtype.scaling.method == "power-of-two":
        ratios = [1.0, 2.0, 0.5]
    elif dtype.is_float:  # a float's grid repeats with each octave
        ratios = [1 + k / 16 for k in (*range(13), -1, -2, -3)]
    elif dtype.bits > 8:
        ratios = [1 - k / 8192 for k in range(16)]
    elif (
        signed and few and dtype.bits in (4, 8)
    ):  # above 1, the other end of the range is clamped less
        ratios = [1 + k / (3 * 2**dtype.bits) for k in (*range(6), *range(-1, -11, -1))]
    elif dtype.bits == 8:
        ratios = [1 - k / 512 for k in range(16)] if few else [1 - (k / 32) ** 2 for k in range(32)]
    elif few:
        ratios = [1 - k / (16 * dtype.bits) for k in range(24)]
    else:
        ratios = [(1 - k / 64) ** 2 for k in range(64)]
    return Fit(tuple(np.array(ratios, np.float32).tolist()), signed)


def global_scale(largest: float, encoding: Encoding) -> float:
    """Return the float32 that brings the largest value to the top of the codes and the scales."""
    top = np.float32(encoding.scale_dtype.highest * encoding.dtype.highest)
    with np.errstate(all="ignore"):
        return float(min(top / np.float32(largest), FLOAT32_MAX)) if largest else 1.0


def _scale(
    encoding: Encoding, low: NDArray, high: NDArray, signed: bool
) -> tuple[NDArray, NDArray]:
    """Return the size of each range's scale, and whether it is subnormal in its stored type."""
    dtype, stored = encoding.dtype, encoding.scale_dtype
    largest, never = np.maximum(high, 0 - low), np.zeros(low.shape, bool)
    method = dtype.scaling and dtype.scaling.method
    if method == "power-of-two":
        exponent = np.where(
            largest > 0, np.frexp(largest)[1] - 1 - dtype.as_float.max_exponent, -127
        )
        return np.ldexp(1.0, np.maximum(exponent, -127)).astype(np.float32), never
    if method == "two-level":
        wanted = largest / np.float32(dtype.highest) * np.float32(encoding.global_scale)
        rounded = stored.as_float.round(wanted)
        return np.clip(rounded, stored.as_float.smallest, stored.highest).astype(np.float32), never

    if encoding.offset is None:
        width, steps = high - low, np.float32(dtype.highest - encoding.lowest)
        wanted = np.where(np.isinf(width), high / steps - low / steps, width / steps)
    else:
        end = encoding.lowest if signed else dtype.highest
        width, steps = largest, np.float32(abs(end - encoding.offset))
        wanted = width / steps
    scale = stored.as_float.round(wanted)
    # A subnormal has few digits: where it cannot span the range, take the next one up.
    subnormal = (wanted < 2.0**stored.as_float.min_exponent) & (width > 0)
    short = scale.astype(np.float32) * steps < width
    scale += (subnormal & short) * stored.as_float.smallest
    scale = np.where(scale > stored.highest, np.inf, np.where(width > 0, scale, 1))
    return scale.astype(np.float32), subnormal


def block_ranges(values: NDArray, blocks: NDArray, size: int) -> tuple[NDArray, NDArray]:
    """Return each block's least and greatest value, widened to include 0. NaN is passed over."""
    low, high = np.zeros((2, size), np.float32)
    np.minimum.at(low, blocks, np.where(values < 0, values, 0))
    np.maximum.at(high, blocks, np.where(values > 0, values, 0))
    return low, high


def widest_step(dtype: DType) -> float:
    """Return the largest gap between neighbouring codes."""
    octaves = dtype.as_float.max_exponent - dtype.as_float.mantissa_bits if dtype.is_float else 0
    return 2.0**octaves


def column_weights(importance: NDArray, blocks: NDArray, repeats: int) -> NDArray:
    """Return each column's share of its block's importance, as a uint32 of at least 1.

    A block has `repeats` values in each of its columns. Where its importances are all equal, or all
    zero, so are its weights, and they change no choice.
    """
    totals = np.bincount(blocks, importance)[blocks]  # in float64, and in order
    shares = importance / np.where(totals > 0, totals, 1)
    return (shares * (WEIGHT_TOTAL // repeats)).astype(np.uint32) + np.uint32(1)


def block_costs(
    rule: Rule,
    encoding: Encoding,
    values: NDArray,
    blocks: NDArray,
    scale: NDArray,
    offset: NDArray,
    weights: NDArray | None = None,
) -> NDArray:
    """Return the squared error of each [candidate, block], as a weighted sum of integers.

    Min-max's terms are rounded down and the others' up, by more than float32 can have erred, so a
    candidate that costs less is better in exact arithmetic too.
    """
    costs, parts = np.zeros(scale.shape, np.uint64), STEP_PARTS / widest_step(encoding.dtype)
    values = np.where(np.isnan(values), 0, values)
    weights = None if weights is None else np.resize(weights, values.size)
    for k in range(len(scale)):
        s, z = scale[k][blocks], offset[k][blocks]
        restored = (rule.codes(values, s, z, encoding)[0].astype(np.float32) - z) * s
        error = (values - restored) / scale[0][blocks] * np.float32(parts)
        cost = np.fmin(error * error, np.float32(COST_LIMIT)).astype(np.uint64)
        cost = cost + (cost >> 19) + 2 if k else cost
        np.add.at(costs[k], blocks, cost if weights is None else cost * weights)
    return costs


@dataclass(frozen=True)
class Ranges(Op):
    """Writes `block_ranges` of the chunk's window into float32 `out`: all lows, then all highs."""

    source: Loading
    encoding: Encoding

    def reference(self, chunk: Chunk) -> Tally:
        values, blocks = self.source.load(chunk), self.encoding.blocks(chunk)
        chunk.out[:] = np.concatenate(block_ranges(values, blocks, chunk.out.size // 2))
        return Tally()


@dataclass(frozen=True)
class Costs(Op):
    """Writes `block_costs` of the chunk into uint64 `out`.

    `out` and both of `candidates` are flattened [candidate, block of the window] arrays. The
    latter are float32 whatever the encoding stores, and the scales are the effective ones.
    """

    source: Loading
    encoding: Encoding
    rule: Rule
    candidates: int

    def reference(self, chunk: Chunk) -> Tally:
        assert chunk.candidates
        values, blocks = self.source.load(chunk), self.encoding.blocks(chunk)
        scale, offset = np.reshape(np.array(chunk.candidates), (2, self.candidates, -1))
        costs = block_costs(self.rule, self.encoding, values, blocks, scale, offset, chunk.weights)
        chunk.out[:] = costs.flat
        return Tally()


@dataclass(frozen=True)
class Histogram(Op):
    """One step of a radix search for two ranks, over keys that sort as the float32 values do.

    For each of the two `prefixes`, uint32 `out` counts the 11-bit digit `key >> shift` among the
    keys whose higher bits equal that prefix. NaNs are tallied and not counted.
    """

    source: Loading
    shift: int
    prefixes: tuple[int, int]

    def reference(self, chunk: Chunk) -> Tally:
        values = self.source.load(chunk)
        bits = values[~np.isnan(values)].view(np.uint32)
        keys = np.where(bits >> 31, ~bits, bits | 1 << 31) >> self.shift
        bins = 1 << HISTOGRAM_BITS
        for out, prefix in zip(chunk.out.reshape(2, bins), self.prefixes, strict=True):
            out[:] = np.bincount(keys[keys // bins == prefix] % bins, minlength=bins)
        return Tally(nans=values.size - bits.size)
