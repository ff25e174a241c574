"""requantize-gemm: the output stage, alone or fused with a matrix product of codes.

A product of codes counts in steps of `a_scale * b_scale`, and its output in steps of `scale`. So a
stage multiplies each accumulator `a` by `M = a_scale * b_scale / scale`, rounds, and adds the
output's offset `z`. Runtimes differ in how they hold M and in where they round.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from qtool.arrays import Reader
from qtool.ops.base import Chunk, Op, Tally, clamp, round_to_integer
from qtool.types.dtype import DType, NDArray
from qtool.types.table import INT16, INT32, INT64

Variant = Literal[
    "float", "float-even", "float64", "double", "double-up", "single", "integer", "integer-away"
]
FAMILIES: dict[str, tuple[Variant, ...]] = {
    "float": ("float", "float-even", "float64"),
    "fixed-point": ("double", "double-up", "single"),
    "integer": ("integer", "integer-away"),
}
WIDE_SHIFTS = range(-7, 32)  # those that TFLite's rule for int64 accumulators takes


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

    def __post_init__(self) -> None:
        if self.variant not in get_args(Variant):
            raise ValueError(f"there is no output stage {self.variant!r}")

    def reference(self, chunk: Chunk) -> Tally:
        column = np.arange(chunk.start, chunk.start + chunk.count) % self.bias.size
        codes, saturated = clamp(self.scaled(chunk.data, column), self.lowest, self.highest)
        chunk.out[:] = self.target.encode(codes)
        return Tally(saturated=saturated)

    def scaled(self, accumulators: NDArray, column: NDArray) -> NDArray:
        """Return the codes before the clamp, for accumulators of these columns."""
        a = accumulators.astype(np.int32) + self.bias[column]
        m, n = self.multiplier[column], self.shift[column].astype(np.int64)
        return scaled_by(self.variant, a, m, n, self.offset)


@dataclass(frozen=True, eq=False)
class WideStage(Stage):
    """A stage for int64 accumulators and biases. Its variant is "single" or "float64".

    "single" is TFLite's 64-bit rule, which cuts the multiplier to 16 bits so that its product with
    a 48-bit accumulator fits: `(a * min((m + 2^15) >> 16, 2^15 - 1) + 2^(14 + n)) >> (15 + n)`,
    + z. TFLite defines nothing for a larger `a`, which saturates to 48 bits here.
    """

    def scaled(self, accumulators: NDArray, column: NDArray) -> NDArray:
        a, m = accumulators + self.bias[column], self.multiplier[column]
        if self.variant == "float64":
            return round_to_integer(a * m, "half-away") + self.offset
        return scaled_from_48_bits(a, m, self.shift[column].astype(np.int64)) + self.offset


@dataclass(frozen=True, eq=False)
class Product(Op):
    """`sum((A - a_offset) * (B - b_offset))` in its `accumulator`, then `stage` if there is one.

    A chunk is whole rows of the result: `start` and `count` are multiples of N, and `data` holds
    the same rows of A. K may be 0; N is at least 1. B is not read before a kernel's first call.
    """

    a_dtype: DType  # int8, uint8 or int16
    a_offset: int
    b: Reader  # int8 or uint8: [K, N], or [N, K] if `transposed`
    transposed: bool
    b_offset: NDArray  # [N], int32, within B's type
    stage: Stage | None

    @property
    def accumulator(self) -> DType:
        return accumulator_of(self.a_dtype)

    @property
    def depth(self) -> int:
        return self.b.shape[self.transposed]

    @property
    def columns(self) -> int:
        return self.b.shape[not self.transposed]

    def panels(self, values: int) -> Iterator[tuple[slice, slice, NDArray]]:
        """B in pieces of about this many values: each one's rows, columns and [K, N] array."""
        lines, length = self.b.shape
        step = max(1, values // max(length, 1))
        for first in range(0, lines, step):
            part = slice(first, min(first + step, lines))
            panel = self.b.chunk(first * length, (part.stop - first) * length)
            panel = panel.reshape(part.stop - first, length)
            yield (slice(None), part, panel.T) if self.transposed else (part, slice(None), panel)

    def reference(self, chunk: Chunk) -> Tally:
        rows = chunk.count // self.columns
        a = chunk.data.reshape(rows, self.depth).astype(np.float64) - self.a_offset
        # Every partial sum is an integer far below 2^53, so float64 is exact in any order.
        exact = np.zeros((rows, self.columns))
        for inner, columns, b in self.panels(1 << 20):
            exact[:, columns] += a[:, inner] @ (b.astype(np.float64) - self.b_offset[columns])
        accumulators = exact.astype(np.int64).astype(self.accumulator.storage).reshape(-1)
        if self.stage:
            return self.stage.reference(chunk._replace(data=accumulators))
        chunk.out[:] = accumulators
        return Tally()


def accumulator_of(a_dtype: DType) -> DType:
    """int32, which wraps; or for int16 A, int64."""
    return INT64 if a_dtype is INT16 else INT32


def scaled_by(variant: Variant, a: NDArray, m: NDArray, n: NDArray, z: int) -> NDArray:
    """Apply a stage without its clamp. M is `m` in the float variants, else `m * 2^(-31 - n)`."""
    wide = a.astype(np.int64)
    match variant:
        case "float":
            # away(float32(a) * M + z). One multiply-add serves, so z goes in before rounding.
            return round_to_integer(a.astype(np.float32) * m + np.float32(z), "half-away")
        case "float-even":
            # even(float32(a) * M) + z. A vector unit's conversion to integer rounds this way.
            return round_to_integer(a.astype(np.float32) * m, "half-even") + z
        case "float64":
            # away(a * M) + z. Float64 holds every accumulator, where float32 rounds above 2^24.
            return round_to_integer(a * m, "half-away") + z
        case "single":
            # (a * m + half) >> (31 + n), + z. With a 64-bit product, one rounding is enough.
            return np.asarray(((wide * m + (1 << (30 + n))) >> (31 + n)) + z)
        case "integer":
            # ((a + z) * m) >> n, in wrapping int32: for hardware with no wider product.
            return np.asarray(((a + np.int32(z)) * m).astype(np.int64) >> n)
        case "integer-away":
            # The same, rounded to nearest, since a bare shift is half a step low on average.
            return shift_away(((a + np.int32(z)) * m).astype(np.int64), n)
        case "double":
            # away(high / 2^n) + z. Ties go away from zero, so negative values are not biased up.
            return shift_away(_high_half(wide, m, n), np.maximum(n, 0)) + z
        case "double-up":
            # (high + half) >> n, + z: the plain rounding shift, which saves that correction.
            right = np.maximum(n, 0)
            return np.asarray(((_high_half(wide, m, n) + (1 << right >> 1)) >> right) + z)
    raise ValueError(f"there is no output stage {variant!r}")


def scaled_from_48_bits(a: NDArray, m: NDArray, n: NDArray) -> NDArray:
    """Apply TFLite's rule for int64 accumulators, which `WideStage` describes."""
    short = np.minimum((m.astype(np.int64) + (1 << 15)) >> 16, 2**15 - 1)
    return np.asarray((np.clip(a, -(2**47), 2**47 - 1) * short + (1 << (14 + n))) >> (15 + n))


def _high_half(a: NDArray, m: NDArray, n: NDArray) -> NDArray:
    """Return the rounded high half of `2 * a * m`, which is one Neon instruction.

    The "double" variants round here, and again when they shift. A left shift comes first, to lose
    no digits.
    """
    shifted = np.clip(a << np.maximum(-n, 0), INT32.lowest, INT32.highest)
    return np.asarray((shifted * m + (1 << 30)) >> 31)


def real_multiplier(a_scale: NDArray, b_scale: NDArray, scale: NDArray, wide: bool) -> NDArray:
    """M from the float32 scales, worked out in float32 or, if `wide`, in float64."""
    precision = np.float64 if wide else np.float32
    with np.errstate(all="ignore"):
        return np.asarray(a_scale.astype(precision) * b_scale / scale, precision)


def bias_codes(bias: NDArray, a_scale: NDArray, b_scale: NDArray) -> NDArray:
    """Return a real bias in the accumulators' steps, `even(bias / (a_scale * b_scale))`."""
    with np.errstate(all="ignore"):
        return np.asarray(np.rint(bias.astype(np.float32) / (a_scale * b_scale)), np.float64)


def fixed_points(multipliers: NDArray) -> tuple[NDArray, NDArray]:
    """Return int32 arrays `m` and `n`, with each multiplier close to `m * 2^(-31 - n)`."""
    fraction, exponent = np.frexp(multipliers.astype(np.float64))
    m = np.floor(fraction * 2**31 + 0.5)
    m, n = np.where(m == 2**31, (m / 2, -exponent - 1), (m, -exponent))
    return np.where(n > 31, 0, m).astype(np.int32), np.where(n > 31, 0, n).astype(np.int32)


def fixed_point(multiplier: float) -> tuple[int, int]:
    m, n = fixed_points(np.array(multiplier))
    return int(m), int(n)


def shift_away(values: NDArray, shift: NDArray | int) -> NDArray:
    """Return `values / 2^shift`, with ties away from zero."""
    return np.asarray(np.sign(values) * ((np.abs(values) + (1 << shift >> 1)) >> shift))
