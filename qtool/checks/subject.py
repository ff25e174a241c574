"""A result on which mistakes are tried, and the arithmetic that all kinds of result share.

The changed formulas run in NumPy, on a part of the tensor at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qtool.arrays import Reader
from qtool.checks.mistakes import Change, Mistake, other_signedness
from qtool.checks.stretches import Picture
from qtool.ops.gemm import FAMILIES, Stage, WideStage
from qtool.ops.truncation import TRUNCATIONS, WRONG_MULTIPLIERS
from qtool.types.dtype import DType, NDArray

STEP = 1 << 16  # values in a part, where the subject may choose
# The values of a span within one part under a change; None if the change has no meaning here.
Trial = Callable[[Change, range], NDArray | None]
STAGE_CHANGES = frozenset(
    ["rounding", "clamp", "sum_bits", "stuck_sum", "bias", "late_bias", "first_scale", "multiplier"]
)


class Number(NamedTuple):
    """A number that a mistake may get wrong. Each value of the result is monotonic in it."""

    right: int
    dtype: DType  # of the codes whose offset it is


class Subject(NamedTuple):
    result: Reader
    trial: Callable[[range], Trial] = lambda part: lambda change, span: None
    changes: Collection[str] = ()  # the keys of a change that `trial` knows, beside `numbers`
    numbers: Mapping[str, Number] = {}
    step: int = STEP  # the length of a part
    source: DType | None = None  # the type of its input
    channel_axis: int = -1
    known: NDArray | None = None  # which values of each part were dumped, if not all
    # Gives the faults that it fits to a part, from the dump's values and where they differ.
    fitted: Callable[[range, NDArray, NDArray], Iterable[Mistake]] = lambda *evidence: ()
    # Gives the ways in which a part may lie in memory. Without it, the whole result lies in order.
    pictures: Callable[[range], Iterable[Picture]] | None = None


def wrapped(values: NDArray, dtype: DType) -> NDArray:
    """Return the low bits of whole numbers, as values of `dtype`."""
    return dtype.element.decode(dtype.element.encode(values.astype(np.int64)))


def finished(
    values: NDArray, dtype: DType, limits: tuple[float, float], offset: int | None, change: Change
) -> NDArray:
    """Return codes from values before their clamp. `offset` is the right one, if there is one."""
    moved = 0 if offset is None else change.get("output_offset", offset) - offset
    (low, high), other = limits, other_signedness(dtype)
    clamp = change.get("clamp")
    named: dict[object, tuple[float, float]] = {
        None: (low, high),
        "moved": (low + moved, high if high == dtype.highest else high + moved),
        "none": (-np.inf, np.inf),
        "low": (low, np.inf),
        "type": (dtype.lowest, dtype.highest),
        "other": (other.lowest, other.highest),
        "narrow": (max(low, dtype.lowest + 1), high),
        "zero": (0 if offset == low else low, high),
    }
    bounds = clamp if isinstance(clamp, tuple) else named[clamp]
    if (low, high) == bounds and values.dtype.kind == "i":
        return np.asarray(np.clip(values, low, high)).astype(dtype.widened)
    if change.get("clamp") == "moved":
        bounds = max(bounds[0], dtype.lowest), min(bounds[1], dtype.highest)
    return wrapped(np.clip(values, *bounds), dtype)


def truncated(real: NDArray, offset: NDArray | int, rounding: str) -> NDArray | None:
    """Return real values as codes before their clamp, without rounding to nearest."""
    if rounding == "after-offset":
        return np.asarray(np.trunc(real + offset))
    cut = {"floor": np.floor, "toward-zero": np.trunc}.get(rounding)
    return None if cut is None else cut(real) + offset


def changed_stage(stage: Stage, change: Change) -> Stage:
    """Return the stage with the biases, the multipliers and the offset of a change."""
    bias = change.get("bias", np.asarray)(stage.bias).astype(stage.bias.dtype)
    m, n, variant = stage.multiplier, stage.shift, stage.variant
    if change.get("first_scale"):
        m, n = np.full_like(m, m[0]), np.full_like(n, n[0])
    if wrong := WRONG_MULTIPLIERS.get(change.get("multiplier", "")):
        if variant in FAMILIES["float"]:
            fraction, exponent = np.frexp(m.astype(np.float64))
            whole, shift = wrong.of((fraction * 2**31).astype(np.int64), -exponent)
            m = np.ldexp(whole, -31 - shift).astype(m.dtype)
        else:
            m, n = (x.astype(np.int32) for x in wrong.of(m.astype(np.int64), n))
            variant = wrong.variant or variant
    offset = change.get("output_offset", stage.offset)
    return replace(stage, variant=variant, bias=bias, multiplier=m, shift=n, offset=offset)


def staged(stage: Stage | None, sums: NDArray, span: range, change: Change) -> NDArray | None:
    """Return what a stage makes of int64 accumulators, which are those of `span`."""
    if stage is None:
        return _accumulated(sums, change)
    other, width = changed_stage(stage, change), stage.bias.size
    if span.start % width or len(span) % width:
        column = np.arange(span.start, span.stop) % width
    else:  # whole rows need no index for each value
        column, sums = np.arange(width), sums.reshape(-1, width)
    bias = other.bias[column]
    a = _accumulated(sums if change.get("late_bias") else sums + bias, change)
    if "rounding" in change:
        m, n = other.multiplier[column], other.shift[column].astype(np.int64)
        values = _truncated_stage(other, a, m, n, other.offset, change["rounding"])
    else:
        values = replace(other, bias=np.zeros_like(other.bias)).scaled(a, column)
    if values is None:
        return None
    values = (values + bias if change.get("late_bias") else values).reshape(-1)
    return finished(values, stage.target, (stage.lowest, stage.highest), stage.offset, change)


def _accumulated(sums: NDArray, change: Change) -> NDArray:
    if bits := change.get("sum_bits"):
        return np.asarray(sums << 64 - bits >> 64 - bits)
    return np.asarray(change.get("stuck_sum", np.asarray)(sums))


def _truncated_stage(
    stage: Stage, a: NDArray, m: NDArray, n: NDArray, offset: int, rounding: str
) -> NDArray | None:
    if stage.variant in FAMILIES["float"]:
        return truncated(a.astype(m.dtype) * m, offset, rounding)
    if rounding not in TRUNCATIONS:
        return None
    m = m.astype(np.int64)
    if stage.variant in FAMILIES["integer"]:
        return TRUNCATIONS[rounding](a + offset, m, n - 31)
    if isinstance(stage, WideStage):
        m, n = np.minimum(m + (1 << 15) >> 16, 2**15 - 1), n - 16
    return TRUNCATIONS[rounding](a, m, n) + offset


class Sums:
    """The accumulators `sum(w * (x - offset))` of one input, under another offset or signedness.

    They are linear in `x`, so a few calls of the layer's own kernel serve for every offset.
    """

    def __init__(self, kernel: Callable[[NDArray], NDArray], x: NDArray, offset: int) -> None:
        self._kernel, self._x, self._offset = kernel, x, offset

    def of(self, codes: NDArray) -> NDArray:
        return self._kernel(codes).astype(np.int64).reshape(-1)

    @cached_property
    def right(self) -> NDArray:
        return self.of(self._x)

    @cached_property
    def weight(self) -> NDArray:
        """For each accumulator, the sum of its weights, without those that meet padding."""
        return self._weight_at(np.ones(self._x.shape, bool))

    def under(self, change: Change, window: slice) -> NDArray:
        sums, x = self.right[window], self._x
        if "input_offset" in change:
            sums = sums + (self._offset - change["input_offset"]) * self.weight[window]
        if change.get("other_input"):
            gain = (1 if x.dtype.kind == "i" else -1) << 8 * x.itemsize
            sums = sums + gain * self._weight_at(x.view(f"i{x.itemsize}") < 0)[window]
        return sums

    def _weight_at(self, where: NDArray) -> NDArray:
        """Return for each accumulator the sum of the weights that meet these inputs."""
        sign = 1 if self._offset < np.iinfo(self._x.dtype).max else -1
        return sign * self.of((self._offset + sign * where).astype(self._x.dtype))
