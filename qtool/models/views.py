"""Views show an input or an array in another form. They change nothing, and hold little."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from weakref import WeakValueDictionary

import numpy as np

from qtool.arrays import Entry, Reader, Writer
from qtool.formats.base import Input, Vendor
from qtool.formats.folder import FolderInput
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.grid import ceil_div

BAND_BYTES = 4 << 20  # how much of an array is transposed at once
PIECE_BYTES = 1 << 18  # how much of that is read at once: it is transposed within the cache
GAP_BYTES = 16 << 10  # reading this much in vain takes about as long as one more read
ARRAYS_IN_USE = 6  # by one thread: the codes, scales and offsets of two tensors


def with_entries(
    source: Input,
    entries: dict[str, Entry[Reader]],
    origins: Mapping[str, str],
    vendor: Vendor | None = None,
) -> Input:
    """Return the same files with other entries. A new one lies in the shard of its origin."""
    view = copy.copy(source)
    view.entries, view.vendor = entries, vendor or source.vendor
    if isinstance(view, FolderInput):
        view.shard_of = view.shard_of | {new: view.shard_of[old] for new, old in origins.items()}
    return view


class _InUse(threading.local):
    """The band that this thread is reading, for each of the arrays that it read last."""

    def __init__(self) -> None:
        self.bands: dict[Reader, NDArray] = {}


_IN_USE = _InUse()


class Transposed(Reader):
    """An array of whole bytes with its last two axes exchanged.

    It is read in bands of stored columns. Threads share a band, which lives while one is using it.
    """

    def __init__(self, stored: Reader) -> None:
        *outer, rows, columns = stored.shape
        super().__init__(stored.dtype, (*outer, columns, rows))
        self.stored = stored
        self._bands: WeakValueDictionary[tuple[int, int], NDArray] | None = None
        self._lock = threading.Lock()

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        rows, columns = self.stored.shape[-2:]
        width = max(1, BAND_BYTES // self.dtype.nbytes(rows))
        done = 0
        while done < count:
            plane, within = divmod(start + done, rows * columns)
            index, skip = divmod(within, rows * width)
            band = self._band(plane, range(index * width, min((index + 1) * width, columns)))
            wanted = band[skip : skip + count - done]
            buffer[done : done + wanted.size] = wanted
            done += wanted.size
            _IN_USE.bands.pop(self, None)
            if skip + wanted.size < band.size:
                _IN_USE.bands[self] = band
        if len(_IN_USE.bands) > ARRAYS_IN_USE:
            del _IN_USE.bands[next(iter(_IN_USE.bands))]
        return buffer

    def _band(self, plane: int, columns: range) -> NDArray:
        with self._lock:
            if self._bands is None:  # a model has many tensors, and few are being read
                self._bands = WeakValueDictionary()
            band = self._bands.get((plane, columns.start))
            if band is None:
                band = self._bands[plane, columns.start] = self._load(plane, columns)
            return band

    def _load(self, plane: int, columns: range) -> NDArray:
        rows, length = self.stored.shape[-2:]
        band = np.empty((len(columns), rows), self.dtype.storage)
        whole_rows = self.dtype.nbytes(length - len(columns)) <= GAP_BYTES
        step = max(1, PIECE_BYTES // self.dtype.nbytes(length if whole_rows else len(columns)))
        for first in range(0, rows, step):
            lines = range(plane * rows + first, plane * rows + min(first + step, rows))
            if whole_rows:
                piece = self.stored.chunk(lines.start * length, len(lines) * length)
                piece = piece.reshape(-1, length)[:, columns.start : columns.stop]
            else:
                starts = (line * length + columns.start for line in lines)
                piece = np.stack([self.stored.chunk(at, len(columns)) for at in starts])
            band[:, first : first + step] = piece.T
        return band.reshape(-1)


class TransposedPart(Writer):
    """Writes some rows of what `Transposed` would show of an array: the matrix from `start` on.

    It holds a band of rows until that is complete, and then writes it as a band of columns.
    """

    def __init__(self, stored: Writer, shape: Shape, start: int) -> None:
        super().__init__(stored.dtype, shape)
        width, self.stride = stored.shape[-2:]
        plane, within = divmod(start, width * self.stride)
        self.stored, self.corner = stored, plane * width * self.stride + within // width
        self._partial: dict[int, tuple[NDArray, int]] = {}
        self._lock = threading.Lock()

    def write(self, start: int, data: NDArray) -> None:
        width = self.shape[1]
        length = max(1, BAND_BYTES // self.dtype.nbytes(width)) * width
        for first in range(start - start % length, start + data.size, length):
            size = min(length, self.size - first)
            piece = data[max(first - start, 0) : first + size - start]
            skip = max(start - first, 0)
            with self._lock:
                band, missing = self._partial.pop(first, None) or (np.empty(size, data.dtype), size)
                band[skip : skip + piece.size] = piece
                if missing > piece.size:
                    self._partial[first] = band, missing - piece.size
                    continue
            for index, column in enumerate(np.ascontiguousarray(band.reshape(-1, width).T)):
                self.stored.write(self.corner + index * self.stride + first // width, column)


class Unfolded(Reader):
    """Codes from a matrix of words, each of which holds one column of several rows.

    `places[i]` says where in the word the code of the i-th of those rows lies, counted in codes
    from the lowest bits. `dtype` may be wider than the codes' `bits`.
    """

    def __init__(self, dtype: DType, words: Reader, bits: int, places: Sequence[int]) -> None:
        *outer, rows, columns = words.shape
        super().__init__(dtype, (*outer, rows * len(places), columns))
        self.words, self.bits, self.places = words, bits, places

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        columns, cycle = self.shape[-1], self.shape[-1] * len(self.places)
        first, skip = divmod(start, cycle)
        cycles = ceil_div(skip + count, cycle)
        words = self.words.chunk(first * columns, cycles * columns)
        data = words.view(np.uint8).reshape(cycles, columns, -1)
        codes = np.empty((cycles, len(self.places), columns), np.uint8)
        for row, place in enumerate(self.places):
            byte, shift = divmod(place * self.bits, 8)
            codes[:, row] = data[:, :, byte]
            codes[:, row] >>= shift
        codes &= (1 << self.bits) - 1
        return self.dtype.packing.pack(codes.reshape(-1)[skip : skip + count], self.dtype.bits)


class Gathered(Reader):
    """A parameter for each value of a matrix: `groups[row, g_idx[column]]`."""

    def __init__(self, groups: Reader, g_idx: Reader) -> None:
        super().__init__(groups.dtype, (groups.shape[0], g_idx.size))
        self.groups, self.g_idx = groups, g_idx

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        width, per_row = self.shape[1], self.groups.size // self.shape[0]
        first, skip = divmod(start, width)
        rows = ceil_div(skip + count, width)
        stored = self.groups.chunk(first * per_row, rows * per_row).reshape(rows, per_row)
        return stored.take(self.g_idx.values(), axis=1).reshape(-1)[skip : skip + count]


class Mapped(Reader):
    """What a function makes of each item of another array, one for one."""

    def __init__(
        self, dtype: DType, shape: Shape, stored: Reader, function: Callable[[NDArray], NDArray]
    ) -> None:
        super().__init__(dtype, shape)
        self.stored, self.function = stored, function

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        return self.function(self.stored.chunk(start, count))
