"""Which values share a scale. Every granularity is one block shape over three dimensions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qtool.errors import InputError
from qtool.types.dtype import NDArray, Shape

Triple = tuple[int, int, int]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Grid(NamedTuple):
    """A tensor seen as planes of rows of columns, cut into blocks; the last ones may be short.

    Values and blocks are both numbered in C order, and no extent of `block` is 0.
    """

    shape: Triple
    block: Triple

    @property
    def blocks(self) -> Triple:
        planes, rows, columns = map(ceil_div, self.shape, self.block)
        return planes, rows, columns

    def block_of(self, index: NDArray) -> NDArray:
        """Return the block that holds each flat index."""
        line, column = np.divmod(index, self.shape[2])
        plane, row = np.divmod(line, self.shape[1])
        _, rows, columns = self.blocks
        block_line = plane // self.block[0] * rows + row // self.block[1]
        return np.asarray(block_line * columns + column // self.block[2])

    def window(self, start: int, count: int) -> range:
        """Return a run of blocks that has all that these values touch, and maybe more."""
        if count == math.prod(self.shape):
            return range(math.prod(self.blocks))
        first, last = self._position(start), self._position(start + count - 1)
        low = high = 0
        apart = split = False
        for a, b, block, blocks in zip(first, last, self.block, self.blocks, strict=True):
            # Inside one block of an outer dimension, the range wraps around the inner ones.
            low, high = low * blocks, high * blocks
            low += 0 if split else a // block
            high += blocks - 1 if split else b // block
            apart = apart or a != b
            split = split or (apart and block > 1)
        return range(low, high + 1)

    def spans(self, target: int, group: int = 1) -> Iterator[range]:
        """Cut the values into spans of whole blocks, of about `target` values where possible.

        Every span starts at a multiple of `group`, so that none shares a byte of packed codes.
        """
        size, period, unit = self._boundaries()
        start = 0
        while start < size:
            base, within = divmod(start + target, period)
            stop = base * period + (0 if period <= target else within // unit * unit)
            while stop < size and (stop <= start or stop % group):
                stop = min(stop + unit, (stop // period + 1) * period)
            yield range(start, min(stop, size))
            start = stop

    def stride(self, group: int) -> int:
        """Return by how much a span can be longer than its target."""
        size, period, unit = self._boundaries()
        if math.gcd(unit, group) == 1 < group:
            return min(size, (2 * group - 1) * unit)
        if period % group and period < size:
            return min(size, group * period)
        return min(size, math.lcm(unit, group))

    @property
    def line(self) -> int:
        """After this many values, the blocks either repeat or are left behind for good."""
        return self.shape[2] * (self.shape[1] if self.block[0] > 1 else 1)

    @property
    def block_width(self) -> int:
        """How many values of a line are in one block."""
        return self.block[2] * (self.block[1] if self.block[0] > 1 else 1)

    @property
    def abreast(self) -> int:
        """How many blocks a line touches without finishing them."""
        return ceil_div(self.line, self.block_width) if max(self.block[:2]) > 1 else 0

    def bands(self, span: range) -> Iterator[range]:
        """Cut a span into the runs of lines that share their blocks."""
        _, period, unit = self._boundaries()
        start = span.start
        while start < span.stop:
            stop = min(start + unit, (start // period + 1) * period)
            yield range(start, stop)
            start = stop

    def _boundaries(self) -> Triple:
        """Return the size, `period` and `unit`.

        Whole blocks end every `unit` values, counted anew in each `period`.
        """
        planes, rows, columns = self.shape
        size = planes * rows * columns
        if self.block[0] > 1:
            return size, size, size
        if self.block[1] > 1:
            return size, rows * columns, self.block[1] * columns
        return size, columns, self.block[2]

    def _position(self, index: int) -> Triple:
        line, column = divmod(index, self.shape[2])
        return (*divmod(line, self.shape[1]), column)


class Granularity(NamedTuple):
    """One scale per tensor, per index of `axis`, per block along `block_axis`, or per tile."""

    axis: int | None = None
    block_size: int | tuple[int, int] | None = None
    block_axis: int | None = None

    @property
    def per_tensor(self) -> bool:
        return self.axis is None and self.block_size is None

    def __str__(self) -> str:
        if isinstance(self.block_size, tuple):
            return "{}x{} tiles".format(*self.block_size)
        if self.block_size:
            return f"blocks of {self.block_size} along axis {self.block_axis}"
        return "per tensor" if self.per_tensor else f"per axis {self.axis}"

    def resolve(self, shape: Shape) -> Granularity:
        """Check this against a shape, and count its axes from the front."""
        if self.axis is not None and self.block_size is not None:
            raise InputError("--axis and --block-size exclude each other: blocks take --block-axis")
        if self.block_axis is not None and not isinstance(self.block_size, int):
            raise InputError("--block-axis needs --block-size N")
        if self.axis is not None:
            return Granularity(axis=_axis(self.axis, shape, "--axis"))
        if self.block_size is None:
            return self
        if np.min(self.block_size) < 1:
            raise InputError(f"--block-size must be 1 or more, not {self.block_size}")
        if isinstance(self.block_size, tuple):
            if len(shape) < 2:
                raise InputError(f"--block-size RxC needs a matrix, and the shape is {shape}")
            return self
        along = -1 if self.block_axis is None else self.block_axis
        return Granularity(None, self.block_size, _axis(along, shape, "--block-axis"))

    def scale_shape(self, shape: Shape) -> Shape:
        """Return the shape of the scales, as ONNX defines it.

        This and `grid` come after `resolve`.
        """
        if isinstance(self.block_size, tuple):
            return (*shape[:-2], *map(ceil_div, shape[-2:], self.block_size))
        if self.block_size is not None:
            size = self.block_size
            return tuple(
                ceil_div(n, size) if i == self.block_axis else n for i, n in enumerate(shape)
            )
        return () if self.axis is None else (shape[self.axis],)

    def grid(self, shape: Shape) -> Grid:
        along = self.block_axis if self.axis is None else self.axis
        if isinstance(self.block_size, tuple):
            view, block = (math.prod(shape[:-2]), shape[-2], shape[-1]), (1, *self.block_size)
        elif along is None:
            view = block = (1, 1, math.prod(shape))
        else:
            view = (math.prod(shape[:along]), shape[along], math.prod(shape[along + 1 :]))
            block = (1, self.block_size, 1) if self.block_size else (view[0], 1, view[2])
        while view[2] == 1 and view != (1, 1, 1):  # kernels run along rows, so make them long
            view, block = (1, view[0], view[1]), (1, block[0], block[1])
        planes, rows, columns = (max(1, min(pair)) for pair in zip(view, block, strict=True))
        return Grid(view, (planes, rows, columns))


PER_TENSOR = Granularity()


def _axis(axis: int, shape: Shape, option: str) -> int:
    if not -len(shape) <= axis < len(shape):
        raise InputError(f"{option} {axis} is out of range for the shape {shape}")
    return axis % len(shape)
