"""Convolution of codes. Depthwise, transposed and fully-connected layers are cases of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

import numpy as np

from qtool.ops.base import Chunk, Op, Tally
from qtool.ops.gemm import Product, Stage
from qtool.types.dtype import DType, NDArray
from qtool.types.table import INT64


class Axis(NamedTuple):
    """How a window moves down an image, or across it.

    Tap `t` of output `o` reads the place `o * stride + t * dilation`. Input `i` lies at the place
    `before + i * spacing`, and all other places are padding.
    """

    inputs: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    spacing: int = 1  # a transposed convolution is an ordinary one on inputs that lie apart

    @property
    def places(self) -> int:
        """How many places the windows cover."""
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """How many places of padding follow the last input."""
        return max(0, self.places - self.before - (self.inputs - 1) * self.spacing - 1)

    def tap(self, index: int) -> slice:
        """Return the place that this tap reads, for each output."""
        first = index * self.dilation
        return slice(first, first + (self.outputs - 1) * self.stride + 1, self.stride)

    def covered(self) -> tuple[slice, slice]:
        """Return the inputs that lie within `places`, and where they lie."""
        first = max(0, -(self.before // self.spacing))
        stop = max(first, min(self.inputs, -((self.before - self.places) // self.spacing)))
        start = self.before + first * self.spacing
        return slice(first, stop), slice(start, start + (stop - first) * self.spacing, self.spacing)


def padded(images: NDArray, down: Axis, across: Axis, fill: int) -> NDArray:
    """Images [N, height, width, channels] with each input at its place, and `fill` elsewhere."""
    result = np.full((len(images), down.places, across.places, images.shape[3]), fill, images.dtype)
    (rows, to_rows), (columns, to_columns) = down.covered(), across.covered()
    result[:, to_rows, to_columns] = images[:, rows, columns]
    return result


@dataclass(frozen=True, eq=False)
class Convolution(Op):
    """`sum((x - offset) * weights)` over each window, then `stage` if there is one.

    The input's channels and the filters are each cut into `groups`, and a filter sees only its own
    group. A chunk is whole images, [height, width, channels] in and [height, width, filters] out.
    """

    source: DType  # int8 or int16
    offset: int
    padding: int  # the code that padding holds: the offset, so that it adds nothing
    weights: NDArray  # [filters, down, across, a group's channels]: int8, or 9 bits for int16
    groups: int
    down: Axis
    across: Axis
    accumulator: DType  # int32, which wraps; or for int16 input, int64
    stage: Stage | None

    @property
    def filters(self) -> int:
        return len(self.weights)

    @property
    def channels(self) -> int:
        return self.groups * int(self.weights.shape[3])

    @property
    def target(self) -> DType:
        return self.stage.target if self.stage else self.accumulator

    def fields(self) -> list[int]:
        """Return the op's numbers, in the order in which the fast devices take them."""
        counts = self.filters, self.groups, self.channels // self.groups
        return [*self.down, *self.across, *counts, self.offset, self.padding, self.accumulator.bits]

    def images(self, chunk: Chunk) -> int:
        return chunk.count // (self.down.outputs * self.across.outputs * self.filters)

    def reference(self, chunk: Chunk) -> Tally:
        down, across, groups, count = self.down, self.across, self.groups, self.images(chunk)
        images = chunk.data.reshape(count, down.inputs, across.inputs, self.channels)
        # Every partial sum is an integer far below 2^53, so float64 is exact in any order.
        x = padded(images, down, across, self.padding).astype(np.float64) - self.offset
        pixels, depth = chunk.count // self.filters, self.channels // groups
        exact = np.zeros((groups, pixels, self.filters // groups))
        for row, column in np.ndindex(down.taps, across.taps):
            seen = x[:, down.tap(row), across.tap(column)].reshape(pixels, groups, depth)
            taps = self.weights[:, row, column].reshape(groups, self.filters // groups, depth)
            exact += seen.transpose(1, 0, 2) @ taps.transpose(0, 2, 1).astype(np.float64)
        sums = exact.transpose(1, 0, 2).astype(np.int64).astype(self.accumulator.storage).ravel()
        if self.stage:
            return self.stage.reference(chunk._replace(data=sums))
        chunk.out[:] = sums
        return Tally()


def is_convolution(op: Op) -> TypeGuard[Convolution | Product]:
    """Return whether the fast devices run this op as a convolution."""
    return isinstance(op, Convolution) or (isinstance(op, Product) and op.accumulator is INT64)


def as_convolution(op: Product) -> Convolution:
    """Read B, and make a product with int16 A a convolution of images of one pixel."""
    weights = np.empty((op.columns, 1, 1, op.depth), np.int16)
    for inner, columns, b in op.panels(1 << 20):
        weights[columns, 0, 0, inner] = (b - op.b_offset[columns]).T
    pixel = Axis(1, 1)
    return Convolution(
        op.a_dtype, op.a_offset, op.a_offset, weights, 1, pixel, pixel, INT64, op.stage
    )
