"""The switches that tell one runtime's quantize from another's."""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

import numpy as np

from qtool.ops.base import Encoding, Rounding, clamp, round_to_integer
from qtool.types.dtype import NDArray

Moment = Literal["after", "before", "fused"]


class Rule(NamedTuple):
    """How `x`, scale `s` and offset `z` make a code. Each step is one float32 operation."""

    reciprocal: bool = False  # x * (1/s) in place of x / s
    offset: Moment = "after"  # when z goes in; fused needs reciprocal
    rounding: Rounding = "half-even"

    @property
    def is_known(self) -> bool:
        """Whether its names are spelt rightly."""
        return self.offset in get_args(Moment) and self.rounding in get_args(Rounding)

    def __str__(self) -> str:
        name = {"half-even": "even", "half-away": "away", "toward-zero": "trunc"}[self.rounding]
        scaled = "x*r" if self.reciprocal else "x/s"
        forms = {"after": f"({scaled}) + z", "before": f"({scaled} + z)", "fused": "(fma(x, r, z))"}
        return name + forms[self.offset]

    def codes(
        self, x: NDArray, scale: NDArray, offset: NDArray, encoding: Encoding
    ) -> tuple[NDArray, int]:
        """Return the codes' values as float64, and how many were clamped."""
        dtype = encoding.dtype
        if dtype.is_float:
            adds_zero = dtype.scaling and dtype.scaling.adds_zero
            rounded = dtype.as_float.round(x / scale + 0 if adds_zero else x / scale)
            return clamp(np.where(np.isnan(x), 0.0, rounded), dtype.lowest, dtype.highest)
        scaled = x * _inverse(scale) if self.reciprocal else x / scale
        if self.offset == "after":
            rounded = round_to_integer(scaled, self.rounding) + offset
        else:
            fused = self.offset == "fused"
            shifted = fma(x, _inverse(scale), offset) if fused else scaled + offset
            rounded = round_to_integer(shifted, self.rounding)
        rounded = np.where(np.isnan(x), offset, rounded).astype(np.float64)
        return clamp(rounded, encoding.lowest, dtype.highest)


def _inverse(scale: NDArray) -> NDArray:
    """Return `1 / scale`, kept finite for a subnormal scale so that 0 still gives z."""
    return np.minimum(1 / scale, np.finfo(np.float32).max)


def fma(a: NDArray, b: NDArray | np.float32, c: NDArray | np.float32) -> NDArray:
    """Return `a * b + c` in float32, with one rounding.

    The product is exact in float64. The sum is rounded to odd there, which keeps enough of what
    was lost for the rounding to float32 to be right.
    """
    product = a.astype(np.float64) * b
    total = product + c
    from_c = total - product
    lost = (product - (total - from_c)) + (c - from_c)
    nudge = (lost != 0) & np.isfinite(total) & (total.view(np.int64) & 1 == 0)
    odd = np.where(nudge, np.nextafter(total, np.copysign(np.inf, lost)), total)
    return odd.astype(np.float32)
