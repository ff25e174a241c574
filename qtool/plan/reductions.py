"""Statistics of blocks that are larger than a chunk: kernels see chunks, and this merges them."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence

import numpy as np

from qtool.arrays import Reader
from qtool.errors import InputError
from qtool.ops.base import Chunk, Encoding, Loading, Parameters, Tally
from qtool.ops.calibrate import HISTOGRAM_BITS, Costs, Histogram, Ranges
from qtool.ops.rule import Rule
from qtool.plan.job import position
from qtool.run.stream import Stream
from qtool.types.dtype import NDArray, Shape


class Reductions:
    """Over `runs`, which together are whole blocks: those of `window`."""

    def __init__(
        self,
        stream: Stream,
        reader: Reader,
        source: Loading,
        encoding: Encoding,
        runs: Sequence[range],
    ) -> None:
        self.stream, self.reader, self.runs = stream, reader, runs
        self.source, self.encoding = source, encoding
        self.window = encoding.grid.window(runs[0].start, runs[-1].stop - runs[0].start)
        self.tally = Tally()
        self._lock = threading.Lock()

    def ranges(self) -> NDArray:
        """Each block's least and greatest value, as two rows."""
        op, total = Ranges(self.source, self.encoding), np.zeros((2, len(self.window)), np.float32)

        def visit(start: int, count: int, data: NDArray) -> None:
            low, high = total[:, self._part(start, count)]
            out = np.empty((2, low.size), np.float32)
            chunk = Chunk(start, count, data, out.reshape(-1))
            self.stream.call(op, chunk, counted=False)
            if np.isinf(out).any():
                self.finite(self.source, chunk, self.reader.shape)
            with self._lock:
                np.minimum(low, out[0], out=low)
                np.maximum(high, out[1], out=high)

        self._reduce(visit)
        return total

    def costs(self, rule: Rule, scale: NDArray, offset: NDArray) -> NDArray:
        op, total = (
            Costs(self.source, self.encoding, rule, len(scale)),
            np.zeros(scale.shape, np.uint64),
        )

        def visit(start: int, count: int, data: NDArray) -> None:
            part = self._part(start, count)
            scales, offsets = scale[:, part].ravel(), offset[:, part].ravel()
            out = np.empty(scales.size, np.uint64)
            self.stream.call(
                op,
                Chunk(start, count, data, out, candidates=Parameters(scales, offsets)),
                counted=False,
            )
            with self._lock:
                total[:, part] += out.reshape(len(scale), -1)

        self._reduce(visit)
        return total

    def percentiles(self, percentile: float) -> NDArray:
        """The range that `percentile` leaves, by nearest rank from each end, widened to 0."""
        from fractions import Fraction

        prefixes, ranks = [0, 0], [0, 0]
        for shift in (2 * HISTOGRAM_BITS, HISTOGRAM_BITS, 0):
            counts = self._histogram(Histogram(self.source, shift, (prefixes[0], prefixes[1])))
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

    @staticmethod
    def finite(source: Loading, chunk: Chunk, shape: Shape) -> NDArray:
        """The chunk's values, unless one is infinite."""
        with np.errstate(all="ignore"):
            values = source.load(chunk)
        if np.isinf(values).any():
            at = position(chunk.start + int(np.argmax(np.isinf(values))), shape)
            raise InputError(
                f"the value at {at} is infinite as a float32, so no scale fits the data; "
                "with --scale it is clamped"
            )
        return values

    def _histogram(self, op: Histogram) -> NDArray:
        total = np.zeros(2 << HISTOGRAM_BITS, np.int64)

        def visit(start: int, count: int, data: NDArray) -> None:
            out = np.empty(total.size, np.uint32)
            self.stream.call(op, Chunk(start, count, data, out), counted=False)
            with self._lock:
                total[:] += out

        self._reduce(visit)
        return total.reshape(2, -1)

    def _part(self, start: int, count: int) -> slice:
        window = self.encoding.grid.window(start, count)
        return slice(window.start - self.window.start, window.stop - self.window.start)

    def _reduce(self, visit: Callable[[int, int, NDArray], None]) -> None:
        self.tally.add(self.stream.reduce(self.reader, visit, self.runs))
