"""Integer codes in int32 words: shifted to be unsigned, the first in the low bits.

Weights are packed along their rows, each of which is padded to whole words. Zero points are packed
along their columns.
"""

from __future__ import annotations

import math
import threading

import numpy as np

from qtool.arrays import Header, Reader, Writer
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.grid import ceil_div
from qtool.types.table import INT32, TYPES


class WordPacking:
    """How a matrix lies in words. A `cycle` of values fills `words` words, with any padding."""

    def __init__(self, dtype: DType, bits: int, shape: Shape, down_columns: bool) -> None:
        rows, columns = shape
        self.dtype, self.down_columns, self.per_word = dtype, down_columns, 32 // bits
        self.unsigned = TYPES[f"uint{bits}"]
        self.shift = 1 << (bits - 1) if dtype.lowest < 0 else 0
        # The top bit of each code in a byte.
        self._signs = np.uint8(self.shift * (255 // int(self.unsigned.highest)))
        if down_columns:
            self.stored = Header(INT32, (ceil_div(rows, self.per_word), columns))
            self.cycle = columns * self.per_word
        else:
            self.stored = Header(INT32, (rows, ceil_div(columns, self.per_word)))
            is_padded = columns % self.per_word > 0
            self.cycle = columns if is_padded else self.per_word
        self.words = ceil_div(self.cycle, self.per_word)

    def in_step(self, start: int, count: int) -> bool:
        """Return whether these values are whole words, so that only their sign bits differ."""
        return not (self.down_columns or math.gcd(start, count, self.cycle) % self.per_word)

    def flip(self, data: NDArray) -> NDArray:
        return data.view(np.uint8) ^ self._signs

    def pack(self, cycles: NDArray) -> NDArray:
        codes = (cycles.astype(np.int16) + self.shift).astype(np.uint8)
        if self.down_columns:
            codes = codes.reshape(len(codes), self.per_word, -1).transpose(0, 2, 1)
        else:
            codes = np.pad(codes, ((0, 0), (0, -self.cycle % self.per_word)))
        return self.unsigned.encode(codes).view(np.int32)

    def unpack(self, words: NDArray) -> NDArray:
        codes = self.unsigned.decode(words.view(np.uint8), words.size * self.per_word)
        codes = codes.reshape(-1, self.words, self.per_word)
        if self.down_columns:
            codes = codes.transpose(0, 2, 1)
        return (
            codes.reshape(len(codes), -1)[:, : self.cycle].astype(np.int16).reshape(-1) - self.shift
        )


class PackedReader(Reader):
    def __init__(self, packing: WordPacking, shape: Shape, stored: Reader) -> None:
        super().__init__(packing.dtype, shape)
        self.packing, self.stored = packing, stored

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        packing = self.packing
        if packing.in_step(start, count):
            words = self.stored.chunk(start // packing.per_word, count // packing.per_word)
            return packing.flip(words).view(self.dtype.storage)
        first, skip = divmod(start, packing.cycle)
        cycles = ceil_div(skip + count, packing.cycle)
        codes = packing.unpack(self.stored.chunk(first * packing.words, cycles * packing.words))
        return self.dtype.encode(codes[skip : skip + count])


class PackedWriter(Writer):
    """Packs codes into words. It holds an incomplete cycle until the rest of it arrives."""

    def __init__(self, packing: WordPacking, shape: Shape, stored: Writer) -> None:
        super().__init__(packing.dtype, shape)
        self.packing, self.stored = packing, stored
        self._partial: dict[int, tuple[NDArray, int]] = {}
        self._lock = threading.Lock()

    def write(self, start: int, data: NDArray) -> None:
        packing, cycle = self.packing, self.packing.cycle
        count = self.count_in(start, data)
        if packing.in_step(start, count):
            self.stored.write(start // packing.per_word, packing.flip(data).view(np.int32))
            return
        codes = self.dtype.decode(data, count)
        head = min(-start % cycle, count)
        tail = head + (count - head) // cycle * cycle
        self._gather(start, codes[:head])
        if tail > head:
            self._store((start + head) // cycle, codes[head:tail])
        self._gather(start + tail, codes[tail:])

    def _gather(self, start: int, codes: NDArray) -> None:
        if not codes.size:
            return
        cycle = self.packing.cycle
        index, skip = divmod(start, cycle)
        with self._lock:
            padding = np.full(cycle, -self.packing.shift, np.int16)
            held, missing = self._partial.pop(
                index, (padding, min(cycle, self.size - index * cycle))
            )
            held[skip : skip + codes.size] = codes
            if missing > codes.size:
                self._partial[index] = held, missing - codes.size
                return
        self._store(index, held)

    def _store(self, index: int, codes: NDArray) -> None:
        packing = self.packing
        self.stored.write(index * packing.words, packing.pack(codes.reshape(-1, packing.cycle)))
