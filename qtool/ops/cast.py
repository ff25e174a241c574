"""cast: stored values to another element type, rounded once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qtool.ops.base import Chunk, Op, Rounding, Tally, clamp, count, round_to_integer
from qtool.types.dtype import DType, NDArray
from qtool.types.element import PowerOfTwo
from qtool.types.table import FLOAT64


@dataclass(frozen=True)
class Cast(Op):
    """Tallies the values out of range as `saturated`, and `nans` where the target has no NaN."""

    source: DType
    target: DType
    wrap: bool = False
    rounding: Rounding = "toward-zero"  # from a float to an integer
    # ONNX's conventions for floats of 8 bits: an infinity overflows like any large value, an
    # overflow that becomes NaN keeps its sign, the NaN of an fnuz type (whose code is that of -0)
    # is negative, and a power of two is rounded up.
    as_onnx: bool = False

    def reference(self, chunk: Chunk) -> Tally:
        values = self.source.decode(chunk.data, chunk.count)
        if self.source.is_bool:
            values = values.astype(np.uint8)
        if self.target.is_bool:
            result, tally = values != 0, Tally()
        elif self.target.is_float:
            if self.source.is_integer and self.source.bits == 64 and self.target is not FLOAT64:
                values = _round_to_odd(values)
            is_power = isinstance(self.target.element, PowerOfTwo)
            convert = self._to_power_of_two if is_power else self._to_float
            chunk.out[:], tally = convert(values.astype(np.float64))
            return tally
        elif self.source.is_float:
            result, tally = self._float_to_integer(values.astype(np.float64))
        else:
            result, tally = self._integer_to_integer(values)
        chunk.out[:] = self.target.encode(result)
        return tally

    def _to_float(self, values: NDArray) -> tuple[NDArray, Tally]:
        target = self.target.as_float
        rounded = target.round(values)
        overflow = np.abs(rounded) > target.highest
        if target.specials == "ieee" and not (self.as_onnx and target.bits <= 8):
            overflow &= np.isfinite(values)
        beyond = {"ieee": np.inf, "none": target.highest}.get(target.specials, np.nan)
        limit = np.copysign(beyond if self.wrap else target.highest, values)
        result = np.where(overflow, limit, rounded)
        codes = target.encode(result)
        if self.as_onnx and target.specials in ("ieee", "nan"):
            is_fnuz = getattr(self.source.element, "specials", None) == "fnuz"
            codes[np.isnan(result) & ((values < 0) | is_fnuz)] |= 1 << (target.bits - 1)
        stored = self.target.packing.pack(codes, target.bits).view(self.target.storage)
        nans = count(np.isnan(values)) if target.specials == "none" else 0
        return stored, Tally(saturated=count(overflow), nans=nans)

    def _to_power_of_two(self, values: NDArray) -> tuple[NDArray, Tally]:
        """Return the nearest power, with ties up. Zero and negative values are below the range."""
        fraction, exponent = np.frexp(values)
        up = fraction > 0.5 if self.as_onnx else fraction >= 0.75
        rounded = np.where((values > 0) & (values < np.inf), np.ldexp(0.5, exponent + up), values)
        inside, outside = clamp(rounded, self.target.lowest, self.target.highest)
        result = np.where(inside == rounded, inside, np.nan) if self.wrap else inside
        return self.target.encode(result), Tally(saturated=outside)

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
    """Cut 64-bit integers to fit float64, with a sticky bit for the next rounding."""
    sticky = np.where(values & 0x7FF != 0, (values | 0x800) >> 11 << 11, values)
    return np.where(np.abs(values.astype(np.float64)) >= 2.0**53, sticky, values)
