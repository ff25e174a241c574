"""Plans cast."""

from __future__ import annotations

from typing import NamedTuple, get_args

import numpy as np

from qtool.arrays import Entry, Header, Reader, Writer
from qtool.errors import InputError
from qtool.ops.base import Chunk, Rounding, Tally
from qtool.ops.cast import Cast
from qtool.plan.job import Job, Planner, position
from qtool.plan.options import choice
from qtool.run.stream import Computed, Stream
from qtool.types import table as dtypes

OVERFLOWS = ("saturate", "wrap", "error")


class CastOptions(NamedTuple):
    dtype: object
    overflow: str = "saturate"
    rounding: str | None = None


class CastPlanner(Planner):
    def __init__(self, options: CastOptions) -> None:
        self.dtype = dtypes.parse(options.dtype, dtypes.ELEMENT_TYPES)
        self.overflow = choice(options.overflow, OVERFLOWS, "--overflow")
        rounding = options.rounding or ("half-even" if self.dtype.is_float else "toward-zero")
        self.rounding: Rounding = choice(rounding, get_args(Rounding), "--rounding")
        if self.dtype.is_float and self.rounding != "half-even":
            raise InputError(f"--rounding is for integer output: {self.dtype} rounds half-even")

    def by_default(self, entry: Entry[Reader]) -> bool:
        source = entry.values.dtype
        return (self.accepts(entry) and source.is_float) or (
            source.is_integer and not self.dtype.is_float
        )

    def accepts(self, entry: Entry[Reader]) -> bool:
        return entry.values.dtype is not dtypes.E8M0

    def plan(self, entry: Entry[Reader]) -> Job:
        source = entry.values.dtype
        if source not in dtypes.ELEMENT_TYPES:
            raise InputError(f"{source} means nothing without its scales: use dequantize")
        op = Cast(source, self.dtype, self.overflow == "wrap", self.rounding)
        return CastJob(entry, op, self.overflow == "error")


class CastJob(Job):
    def __init__(self, source: Entry[Reader], op: Cast, strict: bool) -> None:
        super().__init__(source, Entry(source.name, Header(op.target, source.values.shape)))
        self.op, self.strict = op, strict
        self.ops = [op]
        if source.parameters:
            self.warnings.append("cast drops the scale and offset; dequantize applies them")

    def run(self, stream: Stream, out: Entry[Writer]) -> Tally:
        def compute(chunk: Chunk) -> None:
            tally = stream.call(self.op, chunk)
            if self.strict and tally.saturated + tally.nans:
                raise self._overflow(chunk)

        tally = stream.map(
            Computed(stream, self.source.values, self.op.target, compute), out.values
        )
        if tally.nans:
            self.warnings.append(f"{tally.nans} NaN became 0")
        return tally

    def _overflow(self, chunk: Chunk) -> InputError:
        """Find the first value that does not fit, as the shortest prefix with a count."""
        source, target = self.op.source, self.op.target
        fits, fails = 0, chunk.count
        while fails - fits > 1:
            count = (fits + fails) // 2
            prefix = Chunk(
                0, count, chunk.data[: source.length(count)], chunk.out[: target.length(count)]
            )
            with np.errstate(all="ignore"):
                tally = self.op.reference(prefix)
            fits, fails = (fits, count) if tally.saturated + tally.nans else (count, fails)
        value = source.decode(chunk.data, chunk.count)[fits]
        at = position(chunk.start + fits, self.source.values.shape)
        return InputError(f"{value} at {at} does not fit {target}; see --overflow saturate or wrap")
