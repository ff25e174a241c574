"""Arrays that a file holds in another order, or compressed, are decoded once into a spool file.

A box is a slice of each axis. Tiles are the equal boxes into which an array is cut for decoding.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterator

import numpy as np

from qtool import system
from qtool.arrays import Memory, Reader, Writer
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
        self.spooled = self.nbytes > SMALL_BYTES
        self._fill = fill
        self._spool = spool
        self._work: tuple[Region, Iterator[int]] | None = None
        self._ready = 0
        self._failure: Exception | None = None  # which ends the other threads' reads too

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        if not self.spooled:
            whole = Memory(self.dtype, self.shape)
            with _ONE_AT_A_TIME:
                for _ in self._fill(whole):
                    pass
            buffer[:] = whole.view(start, count)
            return buffer
        while self._work is None or self._ready < start + count:
            with _ONE_AT_A_TIME:
                self._advance(start + count)
        return self._work[0].read(start, count, buffer)

    def _advance(self, wanted: int) -> None:
        """Decode one more step, unless another thread has got that far or has failed."""
        if self._failure:
            raise self._failure
        if self._work is None:
            region = Region(self.dtype, self.shape, *self._spool.reserve(self.nbytes))
            self._work = region, self._fill(region)
        if self._ready < wanted:
            try:
                self._ready = next(self._work[1])
            except Exception as error:
                self._failure = error
                raise
            if self._ready == self.size:
                next(self._work[1], None)  # lets go of its buffers


class Tiled(Reader, Writer):
    """An array whose values lie in `stored` tile after tile, and are read or written in C order.

    A tall, narrow tile is then one run in the spool, where C order would make a run of each row.
    """

    def __init__(self, stored: Reader, extents: Shape) -> None:
        super().__init__(stored.dtype, stored.shape)
        self._stored, self._extents = stored, extents
        self._strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(extents))]

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        for position, part in self._parts(start, buffer):
            part[...] = self._stored.chunk(position, part.size).reshape(part.shape)
        return buffer

    def write(self, start: int, data: NDArray) -> None:
        assert isinstance(self._stored, Writer)
        for position, part in self._parts(start, data):
            self._stored.write(position, part.ravel())

    def _parts(self, start: int, data: NDArray) -> Iterator[tuple[int, NDArray]]:
        """Cut a chunk into views within one tile each, with their positions in `stored`."""
        while data.size:
            box = self._leading_box(start, data.size)
            count = math.prod(box_shape(box))
            view = data[:count].reshape(box_shape(box))
            for sides in itertools.product(*map(_cuts, box, self._extents, self.shape)):
                tile = within = 0  # the values before this tile, and before this part in it
                across = 1  # the product of the tile's lengths along the axes so far
                for (first, length, skipped, _), stride in zip(sides, self._strides, strict=True):
                    tile += first * across * stride
                    within = within * length + skipped
                    across *= length
                yield tile + within, view[tuple(side[3] for side in sides)]
            start, data = start + count, data[count:]

    def _leading_box(self, start: int, count: int) -> Box:
        """Return the largest box of up to `count` values that is one run from `start`."""
        box = []
        for length, stride in zip(self.shape, self._strides, strict=True):
            index = start // stride % length
            whole = 0 if start % stride else min(count // stride, length - index)
            box.append(slice(index, index + max(1, whole)))
        return tuple(box)


def _cuts(side: slice, extent: int, length: int) -> Iterator[tuple[int, int, int, slice]]:
    """Return the tiles that one side of a box crosses.

    For each: its start and its length, how far into it the box begins, and its share of the side.
    """
    for first in range(side.start - side.start % extent, side.stop, extent):
        share = slice(max(0, first - side.start), first + extent - side.start)
        yield first, min(extent, length - first), max(0, side.start - first), share


def in_c_order(shape: Shape, extents: Shape) -> bool:
    """Say whether tiles of these extents, one after another, hold the values in C order."""
    axis = next((axis for axis, extent in enumerate(extents) if extent > 1), len(shape))
    return extents[axis + 1 :] == shape[axis + 1 :]


def decoded(
    dtype: DType, shape: Shape, extents: Shape, decode: Callable[[Box], NDArray], spool: Spool
) -> Reader:
    """Return an array whose tiles `decode` gives, each when it is first needed."""

    def fill(out: Memory | Region) -> Iterator[int]:
        ready = 0
        for box in boxes(shape, extents):
            out.write(ready, decode(box).reshape(-1))
            ready += math.prod(box_shape(box))
            yield ready

    staged = Staged(dtype, shape, fill, spool)
    if in_c_order(shape, extents):
        return staged
    staged.spooled = True  # however small, since each read of the array is many reads of this
    return Tiled(staged, extents)


def boxes(shape: Shape, extents: Shape) -> Iterator[Box]:
    """Cut an array into tiles, in C order."""
    for corner in itertools.product(*map(range, [0] * len(shape), shape, extents)):
        ends = map(min, map(sum, zip(corner, extents, strict=True)), shape)
        yield tuple(map(slice, corner, ends))


def grown(shape: Shape, unit: Shape, values: int) -> Shape:
    """Return the largest box of whole units within `values`, grown from the last axis."""
    shape = tuple(max(1, length) for length in shape)
    extents = list(map(min, unit, shape))
    for axis in reversed(range(len(shape))):
        extents[axis] = min(shape[axis], extents[axis] * max(1, values // math.prod(extents)))
    return tuple(extents)


def box_shape(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def empty_box(dtype: DType, box: Box) -> NDArray:
    """Allocate a box in memory that goes back to the system.

    The allocator would keep a box for every thread.
    """
    shape = box_shape(box)
    if (nbytes := dtype.nbytes(math.prod(shape))) <= SMALL_BYTES:
        return np.empty(shape, dtype.storage)
    return np.ndarray(shape, dtype.storage, system.new_pages(nbytes))


def transposed(stored: Reader, spool: Spool) -> Reader:
    """Return the array with its axes reversed: what a Fortran-order file means."""
    shape = stored.shape[::-1]

    def turned(box: Box) -> NDArray:
        view, copy = _gather(stored, box[::-1]).T, empty_box(stored.dtype, box)
        for piece in boxes(view.shape, _square(view.shape, _CACHED_VALUES)):
            copy[piece] = view[piece]
        return copy

    extents = _square(shape, BOX_BYTES // stored.dtype.storage.itemsize)
    return decoded(stored.dtype, shape, extents, turned, spool)


def _gather(array: Reader, box: Box) -> NDArray:
    starts, length = _runs(array.shape, box)
    data = empty_box(array.dtype, box)
    for start, row in zip(starts, data.reshape(-1, length), strict=True):
        if (found := array.read(start, length, row)) is not row:
            row[:] = found
    return data


def _square(shape: Shape, values: int) -> Shape:
    """Return a box that has long runs in Fortran order and in C order, whole pages where it can."""
    side = 1 << ((values.bit_length() - 1) // 2)
    leading = grown(shape[::-1], (1,) * len(shape), side)[::-1]
    return grown(shape[::-1], grown(shape, leading, values)[::-1], values)[::-1]


def _runs(shape: Shape, box: Box) -> tuple[list[int], int]:
    """Return where each contiguous run of a box starts, and the length that they all have."""
    split = max((i for i, n in enumerate(box_shape(box)) if n < shape[i]), default=0)
    starts = np.zeros(1, np.int64)
    for axis, side in enumerate(box[: split + 1]):
        indices = np.arange(side.start, side.stop if axis < split else side.start + 1)
        starts = np.add.outer(starts, indices * math.prod(shape[axis + 1 :])).reshape(-1)
    return starts.tolist(), math.prod(box_shape(box)[split:])
