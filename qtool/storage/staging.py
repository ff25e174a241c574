"""Arrays that a file holds in another order, or compressed, are decoded once into a spool file."""

from __future__ import annotations

import itertools
import math
import mmap
import threading
from collections.abc import Callable, Iterator

import numpy as np

from qtool.arrays import Memory, Reader
from qtool.storage.disk import Region, Spool
from qtool.types.dtype import DType, NDArray, Shape

Box = tuple[slice, ...]
# Writes an array into its argument, step by step, and yields how many leading values are ready.
Fill = Callable[[Memory | Region], Iterator[int]]

BOX_BYTES = 8 << 20
SMALL_BYTES = 1 << 16  # up to this size, decoding at each read costs less than a spool
_CACHED_VALUES = 1 << 14  # a piece that is transposed within the first-level cache or near it
# Decoders such as zipfile share one position in their file, so threads take turns with them.
_ONE_AT_A_TIME = threading.RLock()


class Staged(Reader):
    """An array that is decoded as far as it has been read, so that a run can stop in between."""

    def __init__(self, dtype: DType, shape: Shape, fill: Fill, spool: Spool) -> None:
        super().__init__(dtype, shape)
        self._fill = fill
        self._spool = spool
        self._work: tuple[Region, Iterator[int]] | None = None
        self._ready = 0

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        if self.nbytes <= SMALL_BYTES:
            whole = Memory(self.dtype, self.shape)
            with _ONE_AT_A_TIME:
                for _ in self._fill(whole):
                    pass
            buffer[:] = whole.view(start, count)
            return buffer
        while self._work is None or self._ready < start + count:
            with _ONE_AT_A_TIME:
                if self._work is None:
                    region = Region(self.dtype, self.shape, *self._spool.reserve(self.nbytes))
                    self._work = region, self._fill(region)
                if self._ready < start + count:
                    self._advance(*self._work)
        return self._work[0].read(start, count, buffer)

    def _advance(self, region: Region, steps: Iterator[int]) -> None:
        try:
            self._ready = next(steps)
        except BaseException:
            self._work = region, self._fill(region)  # so that other threads meet the same error
            raise
        if self._ready == self.size:
            next(steps, None)  # lets go of its buffers


def boxes(shape: Shape, extents: Shape) -> Iterator[Box]:
    """Cut an array into boxes, in C order."""
    for corner in itertools.product(*map(range, [0] * len(shape), shape, extents)):
        ends = map(min, map(sum, zip(corner, extents, strict=True)), shape)
        yield tuple(map(slice, corner, ends))


def grown(shape: Shape, unit: Shape, values: int) -> Shape:
    """The largest box of whole units with at most `values` values, grown from the last axis."""
    extents = list(map(min, unit, shape))
    for axis in reversed(range(len(shape))):
        extents[axis] = min(shape[axis], extents[axis] * max(1, values // math.prod(extents)))
    return tuple(extents)


def box_shape(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def empty_box(dtype: DType, box: Box) -> NDArray:
    """Memory that goes back to the system. The allocator would keep a box for every thread."""
    shape = box_shape(box)
    if (nbytes := dtype.nbytes(math.prod(shape))) <= SMALL_BYTES:
        return np.empty(shape, dtype.storage)
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0))
    return np.ndarray(shape, dtype.storage, pages)


def gather(array: Reader, box: Box) -> NDArray:
    starts, length = _runs(array.shape, box)
    data = empty_box(array.dtype, box)
    for start, row in zip(starts, data.reshape(-1, length), strict=True):
        if (found := array.read(start, length, row)) is not row:
            row[:] = found
    return data


def scatter(array: Memory | Region, box: Box, data: NDArray) -> int:
    """Store a box. Gives how many leading values are there, if boxes come in C order."""
    starts, length = _runs(array.shape, box)
    for start, row in zip(starts, data.reshape(-1, length), strict=True):
        array.write(start, row)
    ready, stride = 0, array.size
    for axis, side in enumerate(box):
        stride //= array.shape[axis]
        if all(s.stop == n for s, n in zip(box[axis + 1 :], array.shape[axis + 1 :], strict=True)):
            return int(ready + side.stop * stride)
        ready += side.start * stride
    return array.size


def transposed(stored: Reader, spool: Spool) -> Reader:
    """The array with its axes reversed: what a Fortran-order file means."""
    shape = stored.shape[::-1]

    def turned(box: Box) -> NDArray:
        view, copy = gather(stored, box[::-1]).T, empty_box(stored.dtype, box)
        for piece in boxes(view.shape, _square(view.shape, _CACHED_VALUES)):
            copy[piece] = view[piece]
        return copy

    def fill(out: Memory | Region) -> Iterator[int]:
        for box in boxes(shape, _square(shape, BOX_BYTES // stored.dtype.storage.itemsize)):
            yield scatter(out, box, turned(box))

    return Staged(stored.dtype, shape, fill, spool)


def _square(shape: Shape, values: int) -> Shape:
    """A box that has long runs in Fortran order and in C order, whole pages where it can."""
    side = 1 << ((values.bit_length() - 1) // 2)
    leading = grown(shape[::-1], (1,) * len(shape), side)[::-1]
    return grown(shape[::-1], grown(shape, leading, values)[::-1], values)[::-1]


def _runs(shape: Shape, box: Box) -> tuple[list[int], int]:
    """Where each contiguous run of a box starts, and the length that they all have."""
    split = max((i for i, n in enumerate(box_shape(box)) if n < shape[i]), default=0)
    starts = np.zeros(1, np.int64)
    for axis, side in enumerate(box[: split + 1]):
        indices = np.arange(side.start, side.stop if axis < split else side.start + 1)
        starts = np.add.outer(starts, indices * math.prod(shape[axis + 1 :])).reshape(-1)
    return starts.tolist(), math.prod(box_shape(box)[split:])
