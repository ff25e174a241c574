"""Statistics of blocks that are larger than a chunk: kernels see chunks, and this merges them."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

import numpy as np

from qtool.arrays import Reader
from qtool.errors import InputError
from qtool.ops.base import Chunk, Loading, Op, Parameters
from qtool.ops.calibrate import HISTOGRAM_BITS, Candidates, Costs, Histogram, Ranges
from qtool.ops.quantize import Quantize
from qtool.run.stream import Stream, cut
from qtool.types.dtype import NDArray

# Gives the coordinates, for a message, of the value with this flat index.
Locator = Callable[[int], list[int]]
Merge = Callable[[NDArray, NDArray, Chunk], None]
# Gives the weights of a chunk, if it has any, from its start and its count.
Weigh = Callable[[int, int], NDArray | None]


class Reductions:
    """Passes over the values in `span`, which are whole blocks of `op`'s grid."""

    def __init__(self, stream: Stream, reader: Reader, op: Quantize, span: range) -> None:
        self.stream, self.reader, self.op, self.span = stream, reader, op, span
        self.window = op.encoding.grid.window(span.start, len(span))
        self._lock = threading.Lock()

    def ranges(self, locate: Locator) -> NDArray:
        """Return each block's least and greatest value, as two rows."""
        op = Ranges(self.op.source, self.op.encoding)
        total = np.zeros((2, len(self.window)), np.float32)

        def widen(so_far: NDArray, found: NDArray, chunk: Chunk) -> None:
            if np.isinf(found).any():
                finite_values(op.source, chunk, locate)
            np.minimum(so_far[0], found[0], out=so_far[0])
            np.maximum(so_far[1], found[1], out=so_far[1])

        return self._reduce(op, total, widen)

    def costs(self, candidates: Candidates, weigh: Weigh) -> NDArray:
        """Return the error of each [candidate, block]."""
        tried = self.op.encoding.effective(candidates.scale), candidates.offset
        op = Costs(self.op.source, self.op.encoding, self.op.rule, len(candidates.scale))
        return self._reduce(op, np.zeros(candidates.scale.shape, np.uint64), _add, tried, weigh)

    def percentiles(self, percentile: float) -> NDArray:
        """Return the range within `percentile`, by nearest rank, widened to hold 0."""
        from fractions import Fraction

        prefixes, ranks = [0, 0], [0, 0]
        for shift in (2 * HISTOGRAM_BITS, HISTOGRAM_BITS, 0):
            op = Histogram(self.op.source, shift, (prefixes[0], prefixes[1]))
            counts = np.zeros((2, 1 << HISTOGRAM_BITS), np.int64)
            self._reduce(op, counts.reshape(-1, 1), _add)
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

    def _reduce(
        self,
        op: Op,
        total: NDArray,
        merge: Merge,
        tried: tuple[NDArray, ...] = (),
        weigh: Weigh | None = None,
    ) -> NDArray:
        """Merge `op`'s result for each chunk into `total`, which has a column for each block."""

        def visit(part: range) -> None:
            window = self.op.encoding.grid.window(part.start, len(part))
            blocks = slice(window.start - self.window.start, window.stop - self.window.start)
            dtype = np.uint32 if isinstance(op, Histogram) else total.dtype
            found = np.empty(total[:, blocks].shape, dtype)
            data = self.stream.fetch(self.reader, part.start, len(part))
            candidates = Parameters(*(a[:, blocks].ravel() for a in tried)) if tried else None
            chunk = Chunk(part.start, len(part), data, found.reshape(-1), candidates=candidates)
            weights = weigh(part.start, len(part)) if weigh else None
            self.stream.call(op, chunk._replace(weights=weights))
            with self._lock:
                merge(total[:, blocks], found, chunk)

        self.stream.each(cut(self.span, self.stream.step(self.reader)), visit)
        return total


def _add(so_far: NDArray, found: NDArray, chunk: Chunk) -> None:
    so_far += found


def finite_values(loading: Loading, chunk: Chunk, locate: Locator) -> NDArray:
    """Return the chunk's values, unless one is infinite."""
    with np.errstate(all="ignore"):
        values = loading.load(chunk)
    if np.isinf(values).any():
        at = locate(chunk.start + int(np.argmax(np.isinf(values))))
        raise InputError(
            f"the value at {at} is infinite as a float32, so no scale fits the data; "
            "with --scale it is clamped"
        )
    return values
