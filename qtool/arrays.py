"""Arrays that are read and written in chunks: what files, memory and the stream agree on.

A chunk is a run of values in C order, held as a flat, contiguous, native-endian array of
`dtype.storage`. It starts at a multiple of `dtype.group`, so that no two chunks share a byte.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import pairwise
from types import MappingProxyType
from typing import Generic, NamedTuple, Never, TypeVar

import numpy as np

from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.grid import PER_TENSOR, Granularity


class Header:
    """An array's type and logical shape."""

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = math.prod(shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.packing.nbytes(self.size, self.dtype.bits)

    @property
    def stored_shape(self) -> Shape:
        return self.dtype.stored_shape(self.shape)


class Reader(Header):
    """An array that any number of threads read."""

    sequential = False  # if so, it can be read only once, and in order

    @property
    def group(self) -> int:
        """Every chunk of this array starts at a multiple of this number."""
        return self.dtype.group

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        """Return `count` values from `start` on: in `buffer`, which is that long, or as a view."""
        raise NotImplementedError

    def chunk(self, start: int, count: int) -> NDArray:
        """Read `count` values from `start` on into new memory."""
        buffer = np.empty(self.dtype.length(count), self.dtype.storage)
        return self.read(start, count, buffer) if count else buffer

    def values(self) -> NDArray:
        """Return the whole array in its logical shape, widened. This is for small arrays."""
        return self.dtype.decode(self.chunk(0, self.size), self.size).reshape(self.shape)


class Writer(Header):
    """An array that any number of threads write, each value once."""

    sequential = False  # if so, its chunks must come in order

    def write(self, start: int, data: NDArray) -> None:
        """Store the chunk that begins at value `start`. The caller reuses `data` afterwards."""
        raise NotImplementedError

    def count_in(self, start: int, data: NDArray) -> int:
        """Return how many values a chunk holds. A last byte of packed codes may not be full."""
        return min(self.dtype.count(data.nbytes), self.size - start)


class Memory(Reader, Writer):
    """An array in memory. Kernels work on its views, so nothing is copied."""

    def __init__(self, dtype: DType, shape: Shape, data: NDArray | None = None) -> None:
        super().__init__(dtype, shape)
        self.data = np.empty(dtype.length(self.size), dtype.storage) if data is None else data

    @classmethod
    def of(cls, values: object, dtype: DType) -> Memory:
        """Hold `values`, each of which `dtype` represents exactly."""
        array = np.asarray(values)
        return cls(dtype, array.shape, dtype.encode(array))

    def view(self, start: int, count: int) -> NDArray:
        return self.data[self.dtype.length(start) : self.dtype.length(start + count)]

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        return self.view(start, count)

    def write(self, start: int, data: NDArray) -> None:
        first = self.dtype.length(start)
        self.data[first : first + data.size] = data


class Shifted(Reader):
    """An array whose value `i` is the value `i + shift` of another."""

    def __init__(self, whole: Reader, shape: Shape, shift: int) -> None:
        super().__init__(whole.dtype, shape)
        self.whole, self.shift = whole, shift

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        return self.whole.read(start + self.shift, count, buffer)


class Slab(Reader):
    """Some `columns` of the values `band` of an array, seen as lines of `length` values."""

    def __init__(self, whole: Reader, band: range, length: int, columns: range) -> None:
        super().__init__(whole.dtype, (len(band) // length, len(columns)))
        self.whole, self.corner, self.length = whole, band.start + columns.start, length

    def origin(self, index: int) -> int:
        """Return the index in the whole array of this part's value `index`."""
        line, column = divmod(index, self.shape[1])
        return self.corner + line * self.length + column

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        dtype, width, pieces = self.dtype, self.shape[1], []
        for first, stop in pairwise(
            [start, *range(start + width - start % width, start + count, width), start + count]
        ):
            skip = self.origin(first) % self.whole.group
            data = self.whole.chunk(self.origin(first) - skip, skip + stop - first)
            pieces.append(dtype.packing.unpack(data, skip + stop - first, dtype.bits)[skip:])
        return dtype.packing.pack(np.concatenate(pieces), dtype.bits).view(dtype.storage)


def copy(reader: Reader, writer: Writer | None, step: int = 1 << 18) -> None:
    """Copy on this thread. An output that keeps no parameters has no writer for them."""
    if writer:
        for start in range(0, reader.size, step):
            writer.write(start, reader.chunk(start, min(step, reader.size - start)))


def in_memory(reader: Reader) -> Memory:
    if isinstance(reader, Memory):
        return reader
    memory = Memory(reader.dtype, reader.shape)
    copy(reader, memory)
    return memory


def position(index: int, shape: Shape) -> list[int]:
    """Return the coordinates of a flat index."""
    return [int(i) for i in np.unravel_index(index, shape)]


Part = TypeVar("Part", bound=Header, covariant=True)
NO_PARAMETERS: Mapping[str, Never] = MappingProxyType({})  # shared by up to a million entries


class Entry(NamedTuple, Generic[Part]):
    """A tensor with its parameters: of Readers as input, Headers as planned, Writers as output.

    `parameters` is empty for a plain tensor, and for ggml's types. Otherwise it has `scale`, whose
    shape is `granularity.scale_shape(values.shape)`; for integer codes `offset`, of that shape or
    0-d; for two-level scaling the 0-d `global_scale`; and for a product's accumulators `a_scale`
    and `b_scale`.
    """

    name: str
    values: Part
    granularity: Granularity = PER_TENSOR
    parameters: Mapping[str, Part] = NO_PARAMETERS

    @property
    def quantized(self) -> bool:
        """Say whether it holds codes together with the scales that give them meaning."""
        return bool(self.parameters) or self.values.dtype.self_scaled

    @property
    def nbytes(self) -> int:
        total = self.values.nbytes
        for part in self.parameters.values():
            total += part.nbytes
        return total
