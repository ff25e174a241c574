"""requantize-gemm: the output stage, alone or fused with an 8-bit matrix product."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qtool import codec
from qtool.dtypes import INT32, DType, NDArray
from qtool.ops.base import Chunk, Op, Tally, clamp, round_to_integer

Variant = Literal[
    "float", "float-even", "float64", "double", "double-up", "single", "integer", "integer-away"
]
FAMILIES: dict[str, tuple[Variant, ...]] = {
    "float": ("float", "float-even", "float64"),
    "fixed-point": ("double", "double-up", "single"),
    "integer": ("integer", "integer-away"),
}


@dataclass(frozen=True, eq=False)
class Stage(Op):
    """Accumulators to codes. A value's column is its flat index modulo the length of `bias`.

    `bias`, `multiplier` and `shift` are equally long: one per column, or 1 if all columns agree.
    All are int32, except for the multipliers of the float variants (float32, or float64).
    Results outside `[lowest, highest]`, which lies within `target`, are tallied as `saturated`.
    """

    source: DType  # int32; 8- and 16-bit codes where a runtime requantizes in fixed point
    target: DType  # an 8- or 16-bit integer
    variant: Variant
    bias: NDArray
    multiplier: NDArray
    shift: NDArray
    offset: int
    lowest: int
    highest: int

    def reference(self, chunk: Chunk) -> Tally:
        column = np.arange(chunk.start, chunk.start + chunk.count) % self.bias.size
        a = chunk.data.astype(np.int32) + self.bias[column]
        scaled = self._scale(a, self.multiplier[column], self.shift[column].astype(np.int64))
        codes, saturated = clamp(scaled, self.lowest, self.highest)
        chunk.out[:] = codec.encode(codes, self.target)
        return Tally(saturated=saturated)

    def _scale(self, a: NDArray, m: NDArray, n: NDArray) -> NDArray:
        z, wide = self.offset, a.astype(np.int64)
        match self.variant:
            case "float":
                return round_to_integer(a.astype(np.float32) * m + np.float32(z), "half-away")
            case "float-even":
                return round_to_integer(a.astype(np.float32) * m, "half-even") + z
            case "float64":
                return round_to_integer(a * m, "half-away") + z
            case "single":
                return np.asarray(((wide * m + (1 << (30 + n))) >> (31 + n)) + z)
            case "integer" | "integer-away":
                product = ((a + np.int32(z)) * m).astype(np.int64)
                return _shift_away(product, n) if self.variant == "integer-away" else product >> n
        shifted = np.clip(wide << np.maximum(-n, 0), INT32.lowest, INT32.highest)
        high, right = (shifted * m + (1 << 30)) >> 31, np.maximum(n, 0)
        if self.variant == "double":
            return _shift_away(high, right) + z
        return np.asarray(((high + (1 << right >> 1)) >> right) + z)


@dataclass(frozen=True, eq=False)
class Product(Op):
    """`sum((A - a_offset) * (B - b_offset))` in wrapping int32, then `stage` if there is one.

    A chunk is whole rows of the result: `start` and `count` are multiples of N, and `data` holds
    the same rows of A. K may be 0; N is at least 1.
    """

    a_dtype: DType  # int8 or uint8
    a_offset: int
    b: NDArray  # [K, N], int8 or uint8, in C or Fortran order
    b_offset: NDArray  # [N], int32, within B's type
    stage: Stage | None

    def reference(self, chunk: Chunk) -> Tally:
        depth, columns = self.b.shape
        a = chunk.data.reshape(chunk.count // columns, depth).astype(np.float64) - self.a_offset
        # Every partial sum is an integer far below 2^53, so float64 is exact in any order.
        exact = a @ (self.b.astype(np.float64) - self.b_offset)
        accumulators = exact.astype(np.int64).astype(np.int32).reshape(-1)
        if self.stage:
            return self.stage.reference(chunk._replace(data=accumulators))
        chunk.out[:] = accumulators
        return Tally()


def fixed_point(multiplier: float) -> tuple[int, int]:
    """The integer `m` and right shift `n` with `multiplier` close to `m * 2^(-31 - n)`."""
    fraction, exponent = math.frexp(multiplier)
    m, n = math.floor(fraction * 2**31 + 0.5), -exponent
    if m == 2**31:
        m, n = m // 2, n - 1
    return (0, 0) if n > 31 else (m, n)


def _shift_away(values: NDArray, shift: NDArray) -> NDArray:
    """`values / 2^shift`, with ties away from zero."""
    return np.asarray(np.sign(values) * ((np.abs(values) + (1 << shift >> 1)) >> shift))
