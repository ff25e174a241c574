"""Integer codes in int32 words: shifted to be unsigned, the first in the low bits.

Weights are packed along their rows, each of which is padded to whole words. Zero points are packed
along their columns.
"""

from __future__ import annotations

import threading

import numpy as np

from qtool.arrays import Header, Reader, Writer
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.grid import ceil_div
from qtool.types.table import INT32, UINT4, UINT8


class Packing:
    """A matrix as groups of values that fill the same words: a row, or a few rows."""

    def __init__(self, dtype: DType, bits: int, shape: Shape, down_columns: bool) -> None:
        rows, columns = shape
        self.dtype, self.down_columns, self.per_word = dtype, down_columns, 32 // bits
        self.unsigned = UINT4 if bits == 4 else UINT8
        self.shift = 1 << (bits - 1) if dtype.lowest < 0 else 0
        self.group = columns * self.per_word if down_columns else columns
        self.words = columns if down_columns else ceil_div(columns, self.per_word)
        self.stored = Header(
            INT32, (ceil_div(rows, self.per_word) if down_columns else rows, self.words)
        )

    def in_step(self, start: int, count: int) -> bool:
        """Whether these values are whole words, so that only their sign bits differ."""
        return not (self.down_columns or any(n % self.per_word for n in (start, count, self.group)))

    def flip(self, data: NDArray) -> NDArray:
        signs = self.shift * (0x11 if self.unsigned is UINT4 else 1)
        return data.view(np.uint8) ^ np.uint8(signs)

    def pack(self, groups: NDArray) -> NDArray:
        codes = (groups.astype(np.int16) + self.shift).astype(np.uint8)
        if self.down_columns:
            codes = codes.reshape(len(codes), self.per_word, -1).transpose(0, 2, 1)
        else:
            codes = np.pad(codes, ((0, 0), (0, -self.group % self.per_word)))
        return self.unsigned.encode(codes).view(np.int32)

    def unpack(self, words: NDArray) -> NDArray:
        codes = self.unsigned.decode(words.view(np.uint8), words.size * self.per_word)
        codes = codes.reshape(-1, self.words, self.per_word)
        if self.down_columns:
            codes = codes.transpose(0, 2, 1)
        return (
            codes.reshape(len(codes), -1)[:, : self.group].astype(np.int16).reshape(-1) - self.shift
        )


class PackedReader(Reader):
    def __init__(self, packing: Packing, shape: Shape, stored: Reader) -> None:
        super().__init__(packing.dtype, shape)
        self.packing, self.stored = packing, stored

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        packing = self.packing
        if packing.in_step(start, count):
            words = self.stored.chunk(start // packing.per_word, count // packing.per_word)
            return packing.flip(words).view(self.dtype.storage)
        first, skip = divmod(start, packing.group)
        groups = ceil_div(skip + count, packing.group)
        codes = packing.unpack(self.stored.chunk(first * packing.words, groups * packing.words))
        return self.dtype.encode(codes[skip : skip + count])


class PackedWriter(Writer):
    """Keeps a group that a chunk only begins or ends until the rest of it comes."""

    def __init__(self, packing: Packing, shape: Shape, stored: Writer) -> None:
        super().__init__(packing.dtype, shape)
        self.packing, self.stored = packing, stored
        self._partial: dict[int, tuple[NDArray, int]] = {}
        self._lock = threading.Lock()

    def write(self, start: int, data: NDArray) -> None:
        packing, group = self.packing, self.packing.group
        count = self.count_in(start, data)
        if packing.in_step(start, count) and start % group == count % group == 0:
            self.stored.write(start // packing.per_word, packing.flip(data).view(np.int32))
            return
        codes = self.dtype.decode(data, count)
        head = min(-start % group, count)
        tail = head + (count - head) // group * group
        self._gather(start, codes[:head])
        if tail > head:
            self._store((start + head) // group, codes[head:tail])
        self._gather(start + tail, codes[tail:])

    def _gather(self, start: int, codes: NDArray) -> None:
        if not codes.size:
            return
        group = self.packing.group
        index, skip = divmod(start, group)
        with self._lock:
            padding = np.full(group, -self.packing.shift, np.int16)
            held, missing = self._partial.pop(
                index, (padding, min(group, self.size - index * group))
            )
            held[skip : skip + codes.size] = codes
            if missing > codes.size:
                self._partial[index] = held, missing - codes.size
                return
        self._store(index, held)

    def _store(self, index: int, codes: NDArray) -> None:
        packing = self.packing
        self.stored.write(index * packing.words, packing.pack(codes.reshape(-1, packing.group)))
