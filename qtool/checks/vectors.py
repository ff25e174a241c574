"""`qtool vectors`: a small input on which different rules give different results.

Every rule is monotonic in its input. So bisection finds, for each rule and each code, the first
input that reaches this code, and two rules differ somewhere exactly if they differ at one of these.
"""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np

from qtool.arrays import Entry, Memory, Reader, Writer
from qtool.devices import open_device
from qtool.errors import InputError
from qtool.ops.gemm import FAMILIES, Stage
from qtool.ops.runtimes import DEFAULT, RUNTIMES
from qtool.plan.job import Job, Planner
from qtool.run.jobs import run_job
from qtool.run.stream import Stream
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.table import INT32

SEARCHED = 1 << 20  # codes times channels; with more, evenly spaced codes are searched
PER_PAIR = 4  # inputs that separate each pair of rules
LANES = 16  # the length is a multiple of this, so that no value falls in a scalar tail


class ProbeSearch:
    """Inputs are held as keys, integers that sort as the values do, in [probe, channel] arrays."""

    def __init__(self, planner: Planner, dtype: DType, axis: int | None, channels: int) -> None:
        self.dtype, self.axis, self.channels = dtype, axis, channels
        self.device = open_device("auto")[0]
        self.planners = {DEFAULT.name: planner}
        sample = self._entry(np.zeros((1, channels), np.int64))
        self.job = planner.plan(sample)
        self.names: dict[str, list[str]] = {repr(self.job.rule()): [DEFAULT.name]}
        for runtime in RUNTIMES:
            try:
                other = planner.matching(runtime)
                self.names.setdefault(repr(other.plan(sample).rule()), []).append(runtime)
                self.planners[runtime] = other
            except InputError:
                continue  # this runtime lacks the type, the granularity or the stage
        self.rules = [names[0] for names in self.names.values()]

    def run(self) -> tuple[Entry[Reader], dict[str, Any]]:
        """Return the input, and which runtimes it tells apart."""
        low, high = _domain(self.dtype, self.job)
        codes = _codes(self.job.result.values.dtype, SEARCHED // self.channels)
        thresholds = {rule: self._bisect(rule, codes, low, high) for rule in self.rules}

        parts = self._landmarks(thresholds[DEFAULT.name], low, high)
        for first, second in combinations(thresholds.values(), 2):
            apart = np.flatnonzero((first != second).any(axis=1))
            if apart.size:
                chosen = apart[np.linspace(0, apart.size - 1, PER_PAIR).astype(np.intp)]
                parts.append(np.minimum(first, second)[chosen])
        keys = np.unique(np.clip(np.concatenate(parts), low, high), axis=0)
        keys = np.resize(keys, (len(keys) + -len(keys) % LANES, self.channels))

        groups: dict[bytes, list[str]] = {}
        for names in self.names.values():
            groups.setdefault(self._results(names[0], keys).tobytes(), []).extend(names)
        entry = self._entry(keys)
        shape = list(entry.values.shape)
        return entry, {
            "op": "vectors",
            "shape": shape,
            "dtype": self.dtype.name,
            "groups": list(groups.values()),
        }

    def _bisect(self, rule: str, codes: NDArray, low: int, high: int) -> NDArray:
        """Find for each code and channel the first key that reaches it, or else `high + 1`."""
        below = np.full((codes.size, self.channels), low - 1, np.int64)
        above = np.full_like(below, high + 1)
        while (open_ := above - below > 1).any():
            middle = np.clip((below + above) >> 1, low, high)
            reached = self._results(rule, middle) >= codes[:, None]
            above = np.where(open_ & reached, middle, above)
            below = np.where(open_ & ~reached, middle, below)
        return above

    def _landmarks(self, thresholds: NDArray, low: int, high: int) -> list[NDArray]:
        """Zero; ties with their neighbours, near 0 and across the range; values beyond its ends."""
        zero = np.zeros_like(thresholds[:1])
        ties = thresholds[((thresholds > low) & (thresholds <= high)).any(axis=1)]
        if not len(ties):
            return [zero, zero + low, zero + high]
        middle, last = int(np.searchsorted(ties[:, 0], 0)), len(ties) - 1
        spread = np.linspace(0, last, 5).astype(np.intp)
        picked = ties[np.clip([*range(middle - 3, middle + 3), *spread, 1, last - 1], 0, last)]
        ends = ties[[0, -1]]
        # A float doubles when its exponent grows by one.
        doubled = ends + (
            np.sign(ends) << self.dtype.as_float.mantissa_bits if self.dtype.is_float else ends
        )
        return [zero, doubled, -doubled, *(picked + step for step in (-2, -1, 0, 1))]

    def _results(self, rule: str, keys: NDArray) -> NDArray:
        job = self.planners[rule].plan(self._entry(keys))
        out = Memory(job.result.values.dtype, job.result.values.shape)
        run_job(Stream(self.device), job, Entry[Writer]("", out))
        values = out.values()
        return (values if self.axis is None else np.moveaxis(values, self.axis, -1)).reshape(
            keys.shape
        )

    def _entry(self, keys: NDArray) -> Entry[Reader]:
        keys = keys.reshape(-1 if self.axis is None else self._shape(len(keys)))
        keys = np.moveaxis(keys, -1, self.axis or 0)
        if not self.dtype.is_float:
            return Entry("data", Memory.of(keys, self.dtype))
        codes = np.abs(keys) | (keys < 0) << (self.dtype.bits - 1)
        values = self.dtype.element.decode(codes.astype(f"u{self.dtype.storage.itemsize}"))
        return Entry("data", Memory.of(values, self.dtype))

    def _shape(self, probes: int) -> Shape:
        """Before the channels move to their axis: just enough dimensions to have that axis."""
        assert self.axis is not None
        rank = max(2, self.axis + 1, -self.axis)
        return (*[1] * (rank - 2), probes, self.channels)


def _domain(dtype: DType, job: Job) -> tuple[int, int]:
    """Return the keys of the finite inputs for which no step of the job wraps around."""
    if dtype.is_float:
        return -dtype.as_float.highest_code, dtype.as_float.highest_code
    op = job.ops[0]
    if not (isinstance(op, Stage) and dtype is INT32):
        return int(dtype.lowest), int(dtype.highest)
    reach, shifted = int(INT32.highest), op.bias.astype(np.int64)
    if op.variant in FAMILIES["integer"]:
        if (op.multiplier <= 0).any():
            raise InputError("vectors needs a positive --multiplier")
        reach, shifted = reach // int(op.multiplier.max()), shifted + op.offset
    low = max(-reach - int(shifted.min()), int(INT32.lowest))
    return low, max(low, min(reach - int(shifted.max()), int(INT32.highest)))


def _codes(dtype: DType, most: int) -> NDArray:
    """Return the results whose first inputs are sought, in order: all but the lowest."""
    if dtype.is_float:
        values = dtype.element.decode(np.arange(1 << dtype.bits, dtype=np.uint8))
        return np.unique(values[np.isfinite(values)])[1:]
    # Beyond 2^24, float32 has no fractions left to round.
    low, high = max(int(dtype.lowest), -(1 << 24)) + 1, min(int(dtype.highest), 1 << 24)
    if high - low < max(most, 256):
        return np.arange(low, high + 1)
    spaced = np.linspace(low, high, max(most, 256)).astype(np.int64)
    return np.union1d(spaced, np.arange(max(low, -128), 129))
