"""Runs dequantize, and any other kernel whose scales and offsets are known."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from qtool.arrays import Entry, Reader, Writer
from qtool.ops.base import Chunk, Parameters, Tally
from qtool.ops.dequantize import Dequantize
from qtool.ops.quantize import Quantize
from qtool.plan.dequantize import DequantizeJob
from qtool.run.stream import Stream
from qtool.types.dtype import DType
from qtool.types.grid import Grid

WIDE_WINDOW = 1 << 18  # blocks; see `call_given`


def run_dequantize(stream: Stream, job: DequantizeJob, out: Entry[Writer]) -> list[str]:
    def compute(chunk: Chunk) -> None:
        stream.count(_decode(stream, job, chunk))

    stream.map(stream.through(job.source.values, job.op.target, compute), out.values)
    return overflow_warnings(stream.tally.saturated, job.op.target)


def dequantized(stream: Stream, job: DequantizeJob) -> Reader:
    """Return the job's result, computed as it is read."""
    return stream.through(job.source.values, job.op.target, partial(_decode, stream, job))


def _decode(stream: Stream, job: DequantizeJob, chunk: Chunk) -> Tally:
    if isinstance(job.op, Dequantize):
        return call_given(stream, job.op, chunk, job.given)
    return stream.call(job.op, chunk)


def overflow_warnings(count: int, dtype: DType) -> list[str]:
    return [f"{count} values are too large for {dtype}, and became infinite"] if count else []


def call_given(
    stream: Stream, op: Quantize | Dequantize, chunk: Chunk, given: Mapping[str, Reader]
) -> Tally:
    """Call a kernel with the scales and offsets of the chunk's blocks."""
    grid = op.encoding.grid
    readers = [given[name] for name in Parameters._fields[: 1 + (op.encoding.offset is None)]]
    window = grid.window(chunk.start, chunk.count)
    if len(window) <= max(WIDE_WINDOW, 2 * chunk.count):
        arrays = (reader.chunk(window.start, len(window)) for reader in readers)
        return stream.call(op, chunk._replace(given=Parameters(*arrays)))

    # The chunk runs from the end of a long line into the start of the next, so its window is
    # all of that line's scales. Its two parts need only their own.
    codes = op.encoding.dtype
    source, target = (op.source.dtype, codes) if isinstance(op, Quantize) else (codes, op.target)
    group, end = max(source.group, target.group), -chunk.start % grid.line
    total = Tally()
    cuts = {0, end - end % group, min(end + -end % group, chunk.count), chunk.count}
    for first, stop in pairwise(sorted(cuts)):
        data = chunk.data[source.length(first) : source.length(stop)]
        out = chunk.out[target.length(first) : target.length(stop)]
        part = Chunk(chunk.start + first, stop - first, data, out)
        if first < end < stop:  # one byte holds codes of both lines: give each its own scale
            blocks = grid.block_of(part.start + np.arange(part.count)).tolist()
            arrays = (np.concatenate([reader.chunk(b, 1) for b in blocks]) for reader in readers)
            each = op.encoding._replace(grid=Grid((1, 1, part.count), (1, 1, 1)))
            part = part._replace(start=0, given=Parameters(*arrays))
            total.add(stream.call(replace(op, encoding=each), part))
        else:
            total.add(call_given(stream, op, part, given))
    return total
