"""What every kernel takes and returns, on every device."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from qtool.types.dtype import DType, NDArray
from qtool.types.grid import Grid
from qtool.types.table import FLOAT32

Rounding = Literal["half-even", "half-away", "toward-zero"]


class Parameters(NamedTuple):
    """Scales and offsets of some blocks. `offset` is None if one offset serves all blocks."""

    scale: NDArray
    offset: NDArray | None = None


class Chunk(NamedTuple):
    """One call's work: `count` values, at least one, from the flat index `start` on.

    Arrays are flat, contiguous and of their stored type. An op with an `Encoding` also takes one
    of the three `Parameters`, which covers the blocks `grid.window(start, count)`.
    """

    start: int
    count: int  # type: ignore[assignment]
    data: NDArray
    out: NDArray
    given: Parameters | None = None  # read by Quantize and Dequantize
    chosen: Parameters | None = None  # written by Quantize with a Fit
    candidates: Parameters | None = None  # tried by Costs
    # How much each value's cost counts, as uint32. They repeat: value i has `weights[i % size]`.
    weights: NDArray | None = None


@dataclass
class Tally:
    """What a kernel saw. Counts are equal on every device; the error sums agree closely."""

    saturated: int = 0
    nans: int = 0
    unfit: int = 0  # blocks whose chosen scale is infinite: infinite data, or a narrow scale type
    subnormal: int = 0  # blocks whose chosen scale was rounded up to a subnormal
    signal: float = 0.0  # sum of x^2
    noise: float = 0.0  # sum of (x - dequantized)^2
    max_error: float = 0.0
    # The same two sums for the layer's output, where statistics of its inputs are known.
    output_signal: float = 0.0
    output_noise: float = 0.0
    predicted_kl: float = 0.0  # what it adds to the model's KL divergence, if gradients are known
    seconds: dict[str, float] = field(default_factory=dict)  # by phase

    def add(self, other: Tally) -> None:
        self.saturated += other.saturated
        self.nans += other.nans
        self.unfit += other.unfit
        self.subnormal += other.subnormal
        self.signal += other.signal
        self.noise += other.noise
        self.output_signal += other.output_signal
        self.output_noise += other.output_noise
        self.predicted_kl += other.predicted_kl
        self.max_error = max(self.max_error, other.max_error)
        for phase, seconds in other.seconds.items():
            self.spend(phase, seconds)

    @property
    def sqnr_db(self) -> float | None:
        """The signal-to-noise ratio, or None if there is no noise."""
        return decibels(self.signal, self.noise)

    @property
    def output_sqnr_db(self) -> float | None:
        return decibels(self.output_signal, self.output_noise)

    def spend(self, phase: str, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0.0) + seconds


def decibels(signal: float, noise: float) -> float | None:
    if not noise:
        return None
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


Kernel = Callable[[Chunk], Tally]


class Op:
    """A subclass is a frozen dataclass of parameters. `reference` defines them in NumPy."""

    def reference(self, chunk: Chunk) -> Tally:
        raise NotImplementedError


class Loading(NamedTuple):
    """How a kernel's input becomes float32. Codes are dequantized, with one scale and offset."""

    dtype: DType
    scale: float = 1.0
    offset: int = 0

    def load(self, chunk: Chunk) -> NDArray:
        values = self.dtype.decode(chunk.data, chunk.count).astype(np.float32)
        if self.dtype.quantized:
            return (values - np.float32(self.offset)) * np.float32(self.scale)
        return values


class Encoding(NamedTuple):
    """How codes stand for values: `(code - offset) * scale`, with a scale per block of `grid`."""

    dtype: DType
    grid: Grid
    scale_dtype: DType = FLOAT32
    # The offset of all blocks, or None if chunks bring one per block, as `offset_dtype(dtype)`.
    # It is a float32: Compute Library requantizes with a fractional one.
    offset: float | None = 0
    global_scale: float = 1.0  # divides the stored scales, if the type has a global scale
    narrow: bool = False  # whether the lowest code of a signed integer is left unused

    @property
    def lowest(self) -> float:
        return self.dtype.lowest + self.narrow

    def blocks(self, chunk: Chunk) -> NDArray:
        """Return, for each value of the chunk, its block's place in the chunk's window."""
        window = self.grid.window(chunk.start, chunk.count)
        if len(window) == 1:
            return np.zeros(chunk.count, np.intp)
        return self.grid.block_of(np.arange(chunk.start, chunk.start + chunk.count)) - window.start

    def widen(self, stored: Parameters) -> tuple[NDArray, NDArray]:
        """Return each block's effective scale and its offset, as float32."""
        scale = self.effective(self.scale_dtype.decode(stored.scale, stored.scale.size))
        if stored.offset is None:
            return scale, np.full(scale.shape, self.offset, np.float32)
        return scale, stored.offset.astype(np.float32)

    def effective(self, stored: NDArray) -> NDArray:
        """Return the float32 scales that stored ones stand for."""
        scale = stored.astype(np.float32)
        return scale / np.float32(self.global_scale) if self.dtype.has_global_scale else scale


def round_to_integer(values: NDArray, rounding: Rounding) -> NDArray:
    if rounding == "half-even":
        return np.asarray(np.rint(values))
    whole = np.trunc(values)
    if rounding == "half-away":  # adding 0.5 first would round twice
        return np.where(np.abs(values - whole) >= 0.5, whole + np.sign(values), whole)
    if rounding == "toward-zero":
        return np.asarray(whole)
    raise ValueError(f"there is no rounding {rounding!r}")


def clamp(values: NDArray, lowest: float, highest: float) -> tuple[NDArray, int]:
    """Return the values within their limits, and how many were not."""
    outside = np.count_nonzero((values < lowest) | (values > highest))
    return np.clip(values, lowest, highest), int(outside)


def count(mask: NDArray) -> int:
    return int(np.count_nonzero(mask))
