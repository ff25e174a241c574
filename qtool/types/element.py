"""Elements: how the bits of one value stand for a number."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

NDArray = np.ndarray[Any, np.dtype[Any]]


class Element:
    """Each kind has `bits`, and its finite values run from `lowest` to `highest`."""

    bits: int
    widened: np.dtype[Any]  # the smallest NumPy type that holds every value
    lowest: float
    highest: float

    def decode(self, codes: NDArray) -> NDArray:
        """Return the value of each unsigned code, exactly."""
        raise NotImplementedError

    def encode(self, values: NDArray) -> NDArray:
        """Return the unsigned code of each value, all of which this element holds exactly."""
        raise NotImplementedError


class Bool(Element):
    bits, widened, lowest, highest = 8, np.dtype(bool), 0, 1

    def decode(self, codes: NDArray) -> NDArray:
        return np.not_equal(codes, 0)

    def encode(self, values: NDArray) -> NDArray:
        return values.astype(bool).view(np.uint8)


class Integer(Element):
    """Two's complement, or unsigned. The limits are exact Python integers."""

    def __init__(self, *, bits: int, signed: bool) -> None:
        self.bits, self.signed = bits, signed
        self.widened = np.dtype(f"{'i' if signed else 'u'}{max(bits // 8, 1)}")
        self.highest = (1 << (bits - signed)) - 1
        self.lowest = -self.highest - 1 if signed else 0

    def decode(self, codes: NDArray) -> NDArray:
        spare = 8 * codes.itemsize - self.bits  # shifting through these extends the sign
        return (codes << spare).view(self.widened) >> spare if spare else codes.view(self.widened)

    def encode(self, values: NDArray) -> NDArray:
        codes = values.astype(self.widened).view(f"u{self.widened.itemsize}")
        return codes & ((1 << self.bits) - 1) if self.bits < 8 else codes


@dataclass(frozen=True, kw_only=True)
class Float(Element):
    """A sign, an exponent and a mantissa, with subnormals. Its special codes are one of:

    ieee  the top exponent holds the infinities and the NaNs
    nan   the top magnitude is NaN, and there is no infinity ("fn")
    fnuz  the code of -0 is NaN, and there is no infinity
    none  every code is a finite number
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["ieee", "nan", "fnuz", "none"]

    def __post_init__(self) -> None:
        bits, one = 1 + self.exponent_bits + self.mantissa_bits, 1 << self.mantissa_bits
        vars(self).update(bits=bits, widened=np.dtype({64: "f8"}.get(bits, "f4")))
        if self.highest_code < one or (self.specials == "ieee" and not self.mantissa_bits):
            raise ValueError(f"{self} lacks the bits for a normal value, or for its NaN")
        highest = math.ldexp(1 + self.highest_code % one / one, self.max_exponent)
        vars(self).update(lowest=-highest, highest=highest)

    @cached_property
    def highest_code(self) -> int:
        """The bits of the largest finite value."""
        reserved = {"ieee": 1 << self.mantissa_bits, "nan": 1}.get(self.specials, 0)
        return (1 << (self.bits - 1)) - 1 - reserved

    @property
    def nan_code(self) -> int:
        """The bits of the one NaN that qtool writes."""
        quiet = 1 << (self.mantissa_bits - 1) if self.specials == "ieee" else 0
        return self.highest_code + 1 + quiet

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        return (self.highest_code >> self.mantissa_bits) - self.bias

    @property
    def smallest(self) -> float:
        """The least positive value, which is also the spacing of the subnormals."""
        return 2.0 ** (self.min_exponent - self.mantissa_bits)

    def round(self, values: NDArray) -> NDArray:
        """Round values to this precision, as float64, ties to even, with no upper limit."""
        values = values.astype(np.float64)
        exponent = np.maximum(np.frexp(values)[1] - 1, self.min_exponent) - self.mantissa_bits
        steps = np.ldexp(values, -exponent)
        if not self.mantissa_bits:  # the even code is then the one with the even exponent
            steps = np.where(
                (np.abs(steps) == 1.5) & ((exponent + self.bias) % 2 == 0), steps / 1.5, steps
            )
        return np.asarray(np.ldexp(np.rint(steps), exponent))

    def decode(self, codes: NDArray) -> NDArray:
        if self.bits <= 8:
            return self._values.take(codes)
        if self._is_cut_float32:
            return (codes.astype(np.uint32) << (32 - self.bits)).view(np.float32)
        return codes.view(f"f{codes.itemsize}")

    def encode(self, values: NDArray) -> NDArray:
        unsigned, sign = f"u{max(self.bits // 8, 1)}", 1 << (self.bits - 1)
        if self.bits <= 8:
            codes = np.searchsorted(self._values[:sign], np.abs(values)).astype(unsigned)
            codes[values < 0 if self.specials == "fnuz" else np.signbit(values)] |= sign
        elif self._is_cut_float32:
            codes = (values.astype(np.float32).view(np.uint32) >> (32 - self.bits)).astype(unsigned)
        else:
            codes = values.astype(f"f{self.bits // 8}").view(unsigned)
        codes[np.isnan(values)] = 0 if self.specials == "none" else self.nan_code
        return codes

    @property
    def _is_cut_float32(self) -> bool:
        return self.exponent_bits == 8 and self.bits < 32

    @cached_property
    def _values(self) -> NDArray:
        """The value of every code."""
        one = 1 << self.mantissa_bits
        exponent, mantissa = np.divmod(np.arange(1 << (self.bits - 1)), one)
        significand = np.where(exponent > 0, mantissa + one, mantissa) / one
        values = np.ldexp(significand, np.maximum(exponent, 1) - self.bias)
        special = values > self.highest
        values[special] = np.where(
            (mantissa[special] == 0) & (self.specials == "ieee"), np.inf, np.nan
        )
        values = np.concatenate([values, -values]).astype(np.float32)
        if self.specials == "fnuz":
            values[self.nan_code] = np.nan
        return values


class PowerOfTwo(Element):
    """An exponent alone: the code c stands for 2^(c - 127), and 255 for NaN."""

    bits, widened, lowest, highest = 8, np.dtype(np.float32), 2.0**-127, 2.0**127

    def decode(self, codes: NDArray) -> NDArray:
        return np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype("f4").take(codes)

    def encode(self, values: NDArray) -> NDArray:
        return np.where(np.isnan(values), 255, np.frexp(values)[1] + 126).astype(np.uint8)
