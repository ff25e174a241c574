"""How a chunk is shared among work-items, and how they find their blocks.

A work-item takes its values in vectors: `width` neighbours that it loads and stores together.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qtool.cl.driver import Traits
from qtool.cl.programs import Defines
from qtool.ops.base import Chunk
from qtool.types.dtype import DType, NDArray
from qtool.types.grid import Grid, ceil_div

MAX_COUNT = 1 << 30  # values in a chunk, and the largest extent that 32-bit indices serve
VECTORS_IN_FLIGHT = 2  # a GPU's work-item loads this many before it uses the first


class Launch(NamedTuple):
    defines: Defines
    groups: tuple[int, ...]


def vector_width(*dtypes: DType) -> int:
    """Return how many values fill 16 bytes in the widest type, and whole bytes in all."""
    return max(min(16, *(128 // dtype.bits for dtype in dtypes)), *(t.group for t in dtypes))


def coding_width(traits: Traits, source: DType, codes: DType) -> int:
    """Return the vector width for making codes.

    It is doubled on a GPU, where making codes is slower than memory unless values share work.
    """
    width = vector_width(source, codes)
    return min(16, 2 * width) if traits.gpu and source.bits > codes.bits else width


def vector_defines(traits: Traits, count: int, width: int, together: int = 1) -> Defines:
    """Define the width, and whether the chunk may end amid `together` vectors (RAGGED)."""
    # On a CPU, a second program without checks for the end would cost more than it gains.
    return {"WIDTH": width, "RAGGED": count % (width * together) != 0 or not traits.gpu}


def elementwise(traits: Traits, count: int, width: int) -> Launch:
    """Return the launch in which every value is visited once."""
    each = VECTORS_IN_FLIGHT if traits.gpu else 1
    defines = {**vector_defines(traits, count, width, traits.group_size * each), "VECTORS": each}
    return Launch(defines, (ceil_div(count, traits.group_size * each * width),))


def block_length(grid: Grid) -> int | None:
    """Return the blocks' length, if they lie end to end and only the last can be shorter."""
    planes, rows, columns = grid.shape
    if grid.block[:2] == (1, 1) and (columns % grid.block[2] == 0 or planes * rows == 1):
        return grid.block[2]
    return None


def _divisor(value: int) -> tuple[int, int, int]:
    """Return the numbers with which the kernels divide by `value`.

    For n below 2^31, n // value is (mul_hi(n, magic) + n) >> shift.
    """
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 32) // value + 1, shift


class Indexing(NamedTuple):
    """What grid.cl needs: its defines, and its struct Grid."""

    defines: Defines
    grid: NDArray

    @classmethod
    def of(cls, grid: Grid, start: int, window: range, width: int) -> Indexing:
        """Describe the grid for values from `start` on, whose parameters are those of `window`."""
        if len(window) == 1:
            return cls({}, np.zeros(21, np.uint32))
        (planes, rows, columns), (_, down, across) = grid.shape, grid.blocks
        line, column = divmod(start, columns)
        plane, row = divmod(line, rows)
        skipped, plane = divmod(plane, grid.block[0])
        first = window.start - skipped * down * across
        aligned = start % width == 0 and (columns % width == 0 or planes * rows == 1)
        dimensions = 2 if planes == 1 else 3
        if length := block_length(grid):
            skipped, column = divmod(start, length)
            dimensions, first, aligned = 1, window.start - skipped, start % width == 0
            plane, row, rows, columns, down, across = 0, 0, 1, 1, 1, 1

        along = "ANY_BLOCK"
        if aligned and grid.block[2] % width == 0:
            along = "SAME_BLOCK"
        elif aligned and grid.block[2] == 1 and window.start % width == 0:
            along = "NEXT_BLOCK"
        extents = rows, columns, *grid.block
        wide = max(extents) > MAX_COUNT
        divisors = [number for extent in extents for number in _divisor(extent)]
        struct = np.array([plane, row, column, *divisors, down, across, first], np.uint64)
        defines: Defines = {"DIMENSIONS": dimensions, "ALONG_VECTOR": along, "WIDE_INDEX": wide}
        return cls(defines, struct if wide else struct.astype(np.uint32))


def indexing(grid: Grid, chunk: Chunk, width: int) -> Indexing:
    return Indexing.of(grid, chunk.start, grid.window(chunk.start, chunk.count), width)


def walk(traits: Traits, grid: Grid, chunk: Chunk, width: int) -> tuple[Launch, NDArray, NDArray]:
    """Return the launch of a reduction over blocks, with the structs Grid and Walk of walk.cl."""
    index = indexing(grid, chunk, width)
    if index.defines.get("ALONG_VECTOR", "SAME_BLOCK") != "SAME_BLOCK":
        width = 1
        index = indexing(grid, chunk, width)
    vectors = ceil_div(chunk.count, width)
    # How many neighbouring vectors share a block. Without defines, the chunk has just one block.
    along = min(grid.block[2], chunk.count) // width if index.defines else vectors
    depth = min(max(vectors // (traits.units * 1024), 8), 256) if traits.gpu else 256
    if index.defines and grid.block[1] > along and grid.shape[2] < chunk.count:
        step, depth = grid.shape[2] // width, min(depth, grid.block[1])  # down the rows
    elif traits.gpu:  # neighbouring work-items read neighbouring vectors
        step = min(max(along // depth, 2), traits.group_size)
        depth = min(depth, max(along // step, 4))
    else:
        step = 1
    depth = min(depth, ceil_div(vectors, step))
    groups = ceil_div(ceil_div(vectors, step * depth) * step, traits.group_size)
    launch = Launch({**vector_defines(traits, chunk.count, width), **index.defines}, (groups,))
    return launch, index.grid, np.array([step, depth], np.uint32)
