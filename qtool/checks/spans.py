"""Reads any stretch of a tensor as numbers, even one that begins inside a byte or a block."""

from __future__ import annotations

import numpy as np

from qtool.arrays import Reader
from qtool.run.stream import Stream
from qtool.types.dtype import NDArray


def read_span(
    reader: Reader, span: range, stream: Stream | None = None, role: str = "in"
) -> NDArray:
    """Return these values. With a `stream`, they lie in its buffer `role` until its next use."""
    first = span.start - span.start % reader.group
    count = min(span.stop + -span.stop % reader.group, reader.size) - first
    data = stream.fetch(reader, first, count, role) if stream else reader.chunk(first, count)
    return reader.dtype.decode(data, count)[span.start - first : span.stop - first]


def gather(reader: Reader, indices: NDArray) -> NDArray:
    """Return the values at these flat indices. Those that lie close together are read at once."""
    order = np.argsort(indices, kind="stable")
    wanted, values = indices[order], np.empty(indices.size, reader.dtype.widened)
    breaks = np.flatnonzero((np.diff(wanted) > 4096) | (np.diff(wanted >> 20) > 0)) + 1
    for places, run in zip(np.split(order, breaks), np.split(wanted, breaks), strict=True):
        values[places] = read_span(reader, range(run[0], run[-1] + 1))[run - run[0]]
    return values


def within(span: range, part: range) -> slice:
    """Return where `span` lies in an array that holds the values of `part`."""
    return slice(span.start - part.start, span.stop - part.start)
