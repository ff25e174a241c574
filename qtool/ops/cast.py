"""cast: stored values to another element type, rounded once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qtool import codec
from qtool.dtypes import FLOAT64, DType, NDArray
from qtool.ops.base import Chunk, Op, Rounding, Tally, count, round_to_integer


@dataclass(frozen=True)
class Cast(Op):
    """Tallies the values out of range as `saturated`, and `nans` where the target has no NaN."""

    source: DType
    target: DType
    wrap: bool = False
    rounding: Rounding = "toward-zero"  # from a float to an integer

    def reference(self, chunk: Chunk) -> Tally:
        values = codec.decode(chunk.data, self.source, chunk.count)
        if self.source.kind == "bool":
            values = values.astype(np.uint8)
        if self.target.kind == "bool":
            result, tally = values != 0, Tally()
        elif self.target.is_float:
            result, tally = self._to_float(values)
        elif self.source.is_float:
            result, tally = self._float_to_integer(values.astype(np.float64))
        else:
            result, tally = self._integer_to_integer(values)
        chunk.out[:] = codec.encode(result, self.target)
        return tally

    def _to_float(self, values: NDArray) -> tuple[NDArray, Tally]:
        target = self.target
        if self.source.is_integer and self.source.bits == 64 and target is not FLOAT64:
            values = _round_to_odd(values)
        wide = values.astype(np.float64)
        rounded = codec.round_float(wide, target)
        overflow = np.abs(rounded) > target.highest
        if target.specials == "ieee":
            overflow &= np.isfinite(wide)
        beyond = np.inf if target.specials == "ieee" else np.nan
        limit = np.copysign(beyond if self.wrap else target.highest, wide)
        return np.where(overflow, limit, rounded), Tally(saturated=count(overflow))

    def _float_to_integer(self, values: NDArray) -> tuple[NDArray, Tally]:
        rounded, nan = round_to_integer(values, self.rounding), np.isnan(values)
        # The limits of 64-bit types are not float64 values, but one past the highest is.
        low, high = rounded < float(self.target.lowest), rounded >= float(self.target.highest + 1)
        result = np.where(low | high | nan, 0, rounded).astype(self.target.widened)
        result[low], result[high] = self.target.lowest, self.target.highest
        return result, Tally(saturated=count(low | high), nans=count(nan))

    def _integer_to_integer(self, values: NDArray) -> tuple[NDArray, Tally]:
        lowest = max(self.source.lowest, self.target.lowest)
        highest = min(self.source.highest, self.target.highest)
        clamped = np.clip(values, lowest, highest)
        return values if self.wrap else clamped, Tally(saturated=count(clamped != values))


def _round_to_odd(values: NDArray) -> NDArray:
    """64-bit integers cut to fit float64, with a sticky bit so that the next rounding is right."""
    sticky = np.where(values & 0x7FF != 0, (values | 0x800) >> 11 << 11, values)
    return np.where(np.abs(values.astype(np.float64)) >= 2.0**53, sticky, values)
