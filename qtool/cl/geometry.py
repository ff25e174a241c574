"""How a chunk is shared among work-items, and how they find their blocks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qtool.cl.driver import Traits
from qtool.cl.programs import Defines
from qtool.ops.base import Chunk
from qtool.types.dtype import DType, NDArray
from qtool.types.grid import Grid, ceil_div

MAX_COUNT = 1 << 30  # values in a chunk, and the largest extent that 32-bit indices serve
RUNS_IN_FLIGHT = 2


class Launch(NamedTuple):
    defines: Defines
    groups: tuple[int, ...]


def run_length(*dtypes: DType) -> int:
    """How many values fill a 16-byte access in the widest of these types."""
    return min(16, 128 // max(dtype.bits for dtype in dtypes))


def coding_run_length(traits: Traits, source: DType, codes: DType) -> int:
    """Codes take more arithmetic, so on a GPU two loads share a run's index and parameters."""
    run = run_length(source, codes)
    return min(16, 2 * run) if traits.gpu and source.bits > codes.bits else run


def in_runs(traits: Traits, count: int, run: int, together: int = 1) -> Defines:
    """The defines for a kernel that checks for the chunk's end only every `together` runs."""
    # On a CPU, a second program for chunks of whole runs would cost more than it gains.
    return {"RUN": run, "RAGGED": count % (run * together) != 0 or not traits.gpu}


def elementwise(traits: Traits, count: int, run: int) -> Launch:
    """The launch in which every value is visited once."""
    runs = RUNS_IN_FLIGHT if traits.gpu else 1
    defines = {**in_runs(traits, count, run, traits.group * runs), "RUNS": runs}
    return Launch(defines, (ceil_div(count, traits.group * runs * run),))


def block_length(grid: Grid) -> int | None:
    """How long blocks are, if each is the next so many values (the very last may be short)."""
    planes, rows, columns = grid.shape
    if grid.block[:2] == (1, 1) and (columns % grid.block[2] == 0 or planes * rows == 1):
        return grid.block[2]
    return None


def _divisor(value: int) -> tuple[int, int, int]:
    """With these, n // value is (mul_hi(n, magic) + n) >> shift for n below 2^31."""
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 32) // value + 1, shift


class Indexing(NamedTuple):
    """What grid.cl needs: its defines, and its struct Grid."""

    defines: Defines
    grid: NDArray

    @classmethod
    def of(cls, grid: Grid, start: int, window: range, run: int) -> Indexing:
        """For values from `start` on, with parameters for the blocks of `window`."""
        (planes, rows, columns), (_, down, across) = grid.shape, grid.blocks
        line, column = divmod(start, columns)
        plane, row = divmod(line, rows)
        skipped, plane = divmod(plane, grid.block[0])
        first = window.start - skipped * down * across
        aligned = start % run == 0 and (columns % run == 0 or planes * rows == 1)
        dimensions = 2 if planes == 1 else 3
        if length := block_length(grid):
            skipped, column = divmod(start, length)
            dimensions, first, aligned = 1, window.start - skipped, start % run == 0
            plane, row, rows, columns, down, across = 0, 0, 1, 1, 1, 1

        along = "ANY_BLOCK"
        if aligned and grid.block[2] % run == 0:
            along = "SAME_BLOCK"
        elif aligned and grid.block[2] == 1 and window.start % run == 0:
            along = "NEXT_BLOCK"
        if len(window) == 1:
            return cls({}, np.zeros(21, np.uint32))
        extents = rows, columns, *grid.block
        wide = max(extents) > MAX_COUNT
        divisors = [number for extent in extents for number in _divisor(extent)]
        struct = np.array([plane, row, column, *divisors, down, across, first], np.uint64)
        defines: Defines = {"DIMENSIONS": dimensions, "ALONG_RUN": along, "WIDE_INDEX": wide}
        return cls(defines, struct if wide else struct.astype(np.uint32))


def indexing(grid: Grid, chunk: Chunk, run: int) -> Indexing:
    return Indexing.of(grid, chunk.start, grid.window(chunk.start, chunk.count), run)


def walk(traits: Traits, grid: Grid, chunk: Chunk, run: int) -> tuple[Launch, NDArray, NDArray]:
    """The launch of a reduction over blocks, with its structs Grid and Walk."""
    index = indexing(grid, chunk, run)
    if index.defines.get("ALONG_RUN", "SAME_BLOCK") != "SAME_BLOCK":
        run = 1
        index = indexing(grid, chunk, run)
    runs = ceil_div(chunk.count, run)
    along = min(grid.block[2], chunk.count) // run
    depth = min(max(runs // (traits.units * 1024), 8), 256) if traits.gpu else 256
    if grid.block[1] > along and grid.shape[2] < chunk.count:
        step, depth = grid.shape[2] // run, min(depth, grid.block[1])  # down the rows
    elif traits.gpu:  # neighbouring work-items read neighbouring runs
        step = min(max(along // depth, 2), traits.group)
        depth = min(depth, max(along // step, 4))
    else:
        step = 1
    depth = min(depth, ceil_div(runs, step))
    groups = ceil_div(ceil_div(runs, step * depth) * step, traits.group)
    launch = Launch({**in_runs(traits, chunk.count, run), **index.defines}, (groups,))
    return launch, index.grid, np.array([step, depth], np.uint32)
