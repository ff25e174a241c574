"""Tells the kernels of `mse` how much each value's error counts, from its column's importance."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from qtool.arrays import Reader, Slab, position
from qtool.errors import InputError
from qtool.ops.calibrate import column_weights
from qtool.types.dtype import NDArray, Shape
from qtool.types.grid import Granularity


class Weights:
    """A tensor's weights, as `Chunk.weights` takes them. They are held once for each expert."""

    def __init__(self, importance: Reader, shape: Shape, granularity: Granularity) -> None:
        width = shape[-1]
        # Seen as a tensor with one row in each matrix, the importance falls into the same blocks.
        flat = (
            (*shape[:-2], 1, width) if importance.size > width else (1,) * len(shape[1:]) + (width,)
        )
        grid = granularity.grid(flat)
        repeats = math.prod(granularity.grid(shape).block) // math.prod(grid.block)
        blocks = grid.block_of(np.arange(importance.size))
        self.table = column_weights(_checked(importance), blocks, repeats).reshape(-1, width)
        self.rows = math.prod(shape[:-1]) // len(self.table)  # that share a row of the table

    def of(self, start: int, count: int) -> NDArray:
        """Return the weights of `count` values of the tensor from `start` on."""
        width = self.table.shape[1]
        (first, column), last = divmod(start, width), (start + count - 1) // width
        if first // self.rows == last // self.rows:
            row = self.table[first // self.rows]
            return np.concatenate([row[column : column + count], row[: column * (last > first)]])
        rows = self.table[np.arange(first, last + 1) // self.rows]
        return rows.reshape(-1)[column : column + count]

    def of_slab(self, slab: Slab, start: int, count: int) -> NDArray:
        """Return the weights of `count` values of a slab of the tensor from `start` on."""
        width, stop = slab.shape[1], start + count
        lines = pairwise([start, *range(start + width - start % width, stop, width), stop])
        return np.concatenate([np.resize(self.of(slab.origin(a), b - a), b - a) for a, b in lines])


def _checked(importance: Reader) -> NDArray:
    with np.errstate(over="ignore"):
        values = importance.values().astype(np.float32).reshape(-1)
    if (wrong := np.flatnonzero(~(np.isfinite(values) & (values >= 0)))).size:
        raise InputError(
            f"the importance is {values[wrong[0]]:g} at {position(wrong[0], importance.shape)}, "
            "and must be a finite float32 of 0 or more: measure it again"
        )
    return values
