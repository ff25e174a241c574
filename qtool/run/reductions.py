"""Statistics of blocks that are larger than a chunk: kernels see chunks, and this merges them."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

import numpy as np

from qtool.arrays import Reader
from qtool.errors import InputError
from qtool.ops.base import Chunk, Loading, Parameters
from qtool.ops.calibrate import HISTOGRAM_BITS, Candidates, Costs, Histogram, Ranges
from qtool.ops.quantize import Quantize
from qtool.run.stream import Stream, cut
from qtool.types.dtype import NDArray

# Gives the coordinates, for a message, of the value with this flat index.
Locator = Callable[[int], list[int]]


class Reductions:
    """Passes over the values in `span`, which are whole blocks of `op`'s grid."""

    def __init__(self, stream: Stream, reader: Reader, op: Quantize, span: range) -> None:
        self.stream, self.reader, self.op, self.span = stream, reader, op, span
        self.window = op.encoding.grid.window(span.start, len(span))
        self._lock = threading.Lock()

    def ranges(self, locate: Locator) -> NDArray:
        """Each block's least and greatest value, as two rows."""
        op = Ranges(self.op.source, self.op.encoding)
        total = np.zeros((2, len(self.window)), np.float32)

        def visit(start: int, count: int, data: NDArray) -> None:
            low, high = total[:, self._part(start, count)]
            out = np.empty((2, low.size), np.float32)
            chunk = Chunk(start, count, data, out.reshape(-1))
            self.stream.call(op, chunk)
            if np.isinf(out).any():
                finite_values(op.source, chunk, locate)
            with self._lock:
                np.minimum(low, out[0], out=low)
                np.maximum(high, out[1], out=high)

        self._reduce(visit)
        return total

    def costs(self, candidates: Candidates) -> NDArray:
        """The error of each [candidate, block]."""
        scale = self.op.encoding.effective(candidates.scale)
        op = Costs(self.op.source, self.op.encoding, self.op.rule, len(scale))
        total = np.zeros(scale.shape, np.uint64)

        def visit(start: int, count: int, data: NDArray) -> None:
            part = self._part(start, count)
            tried = Parameters(scale[:, part].ravel(), candidates.offset[:, part].ravel())
            out = np.empty(tried.scale.size, np.uint64)
            self.stream.call(op, Chunk(start, count, data, out, candidates=tried))
            with self._lock:
                total[:, part] += out.reshape(len(scale), -1)

        self._reduce(visit)
        return total

    def percentiles(self, percentile: float) -> NDArray:
        """The range that `percentile` leaves, by nearest rank from each end, widened to 0."""
        from fractions import Fraction

        prefixes, ranks = [0, 0], [0, 0]
        for shift in (2 * HISTOGRAM_BITS, HISTOGRAM_BITS, 0):
            counts = self._histogram(Histogram(self.op.source, shift, (prefixes[0], prefixes[1])))
            if shift == 2 * HISTOGRAM_BITS:
                size = int(counts[0].sum())
                if not size:
                    return np.zeros((2, 1), np.float32)
                rank = math.ceil(Fraction(str(percentile)) * size / 100)
                ranks = [size - rank, rank - 1]
            for end in (0, 1):
                digit = int(np.searchsorted(np.cumsum(counts[end]), ranks[end], side="right"))
                ranks[end] -= int(counts[end, :digit].sum())
                prefixes[end] = prefixes[end] << HISTOGRAM_BITS | digit
        keys = np.array(prefixes, np.uint32)
        low, high = np.where(keys >> 31, keys ^ 1 << 31, ~keys).view(np.float32)
        return np.array([[min(0, low)], [max(0, high)]], np.float32)

    def _histogram(self, op: Histogram) -> NDArray:
        total = np.zeros(2 << HISTOGRAM_BITS, np.int64)

        def visit(start: int, count: int, data: NDArray) -> None:
            out = np.empty(total.size, np.uint32)
            self.stream.call(op, Chunk(start, count, data, out))
            with self._lock:
                total[:] += out

        self._reduce(visit)
        return total.reshape(2, -1)

    def _part(self, start: int, count: int) -> slice:
        window = self.op.encoding.grid.window(start, count)
        return slice(window.start - self.window.start, window.stop - self.window.start)

    def _reduce(self, visit: Callable[[int, int, NDArray], None]) -> None:
        def fetch(part: range) -> None:
            visit(part.start, len(part), self.stream.fetch(self.reader, part.start, len(part)))

        self.stream.each(cut(self.span, self.stream.step(self.reader)), fetch)


def finite_values(loading: Loading, chunk: Chunk, locate: Locator) -> NDArray:
    """The chunk's values, unless one is infinite."""
    with np.errstate(all="ignore"):
        values = loading.load(chunk)
    if np.isinf(values).any():
        at = locate(chunk.start + int(np.argmax(np.isinf(values))))
        raise InputError(
            f"the value at {at} is infinite as a float32, so no scale fits the data; "
            "with --scale it is clamped"
        )
    return values
