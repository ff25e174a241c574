"""Runs cast."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from qtool.arrays import Entry, Writer, position
from qtool.errors import InputError
from qtool.ops.base import Chunk
from qtool.plan.cast import CastJob
from qtool.run.stream import Stream


def run_cast(stream: Stream, job: CastJob, out: Entry[Writer]) -> list[str]:
    def compute(chunk: Chunk) -> None:
        tally = stream.count(stream.call(job.op, chunk))
        if job.strict and tally.saturated + tally.nans:
            raise _overflow(job, chunk)

    stream.map(stream.through(job.source.values, job.op.target, compute), out.values)
    return [f"{stream.tally.nans} NaN became 0"] if stream.tally.nans else []


def _overflow(job: CastJob, chunk: Chunk) -> InputError:
    """Find the first value that does not fit, as the end of the shortest prefix that fails."""
    source, target = job.op.source, job.op.target

    def fails(last: int) -> bool:
        data, out = chunk.data[: source.length(last + 1)], chunk.out[: target.length(last + 1)]
        with np.errstate(all="ignore"):
            tally = job.op.reference(Chunk(0, last + 1, data, out))
        return bool(tally.saturated + tally.nans)

    first = bisect_left(range(chunk.count), True, key=fails)
    value = source.decode(chunk.data, chunk.count)[first]
    at = position(chunk.start + first, job.source.values.shape)
    return InputError(f"{value} at {at} does not fit {target}; see --overflow saturate or wrap")
