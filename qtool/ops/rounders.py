"""Gives a matrix new codes, tile by tile, with scales that are already chosen.

Each class is for one way to keep scales. Its `store` puts the new codes in place.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qtool.arrays import Memory
from qtool.ops.base import Chunk, Encoding, Op, Parameters
from qtool.ops.ggml.grid_tile import RoundGridTile
from qtool.ops.round_tile import Given, RoundTile, Tile
from qtool.ops.rule import Rule
from qtool.ops.sharing import Each, pieces, results_of
from qtool.types.dtype import NDArray
from qtool.types.ggml import GgmlType
from qtool.types.ggml.packing import Blocks

Call = Callable[[Op, Chunk], object]  # runs an op's kernel


class Rounder:
    """A subclass sets the scale and the shift of each row for each of some kinds of column."""

    op: RoundTile | RoundGridTile
    scales: NDArray  # [rows, kinds]
    shifts: NDArray
    kind_of_column: NDArray

    def __init__(self, codes: Memory, rows: range, call: Call, each: Each) -> None:
        self.codes, self.rows, self.width = codes, rows, codes.shape[-1]
        self.call, self.each = call, each

    def fill(self, given: Given, rows: NDArray, columns: NDArray, pivots: NDArray) -> None:
        """Fill in the scales and shifts for these rows and columns of the matrix."""
        kinds = self.kind_of_column[columns]
        given.scales[:] = self.scales[rows].take(kinds, axis=1)
        given.shifts[:] = self.shifts[rows].take(kinds, axis=1)

    def round(self, tile: Tile) -> None:
        self.call(self.op, tile.chunk())

    def store(self, levels: NDArray) -> None:
        """Write the codes for the `levels` that the tiles found, in the matrix's own order."""
        raise NotImplementedError


class StoredScales(Rounder):
    """For codes whose scales lie beside them. It rounds as quantize does."""

    def __init__(
        self,
        codes: Memory,
        rows: range,
        call: Call,
        each: Each,
        encoding: Encoding,
        stored: Parameters,
        rule: Rule,
    ) -> None:
        super().__init__(codes, rows, call, each)
        self.op = RoundTile(encoding, rule)
        # A value's block is the sum of a number for its row and one for its column.
        block_of = encoding.grid.block_of
        across, self.kind_of_column = np.unique(
            block_of(np.arange(self.width)), return_inverse=True
        )
        blocks = block_of(np.array(rows) * self.width)[:, None] + across
        picked = (None if array is None else array[blocks.reshape(-1)] for array in stored)
        widened = encoding.widen(Parameters(*picked))  # type: ignore[arg-type]
        self.scales, self.shifts = (array.reshape(blocks.shape) for array in widened)

    def store(self, levels: NDArray) -> None:
        dtype, start = self.codes.dtype, self.rows.start * self.width
        # The first and the last byte may hold codes of other rows too.
        before = start % dtype.group
        count = before + levels.size
        count = min(count + -count % dtype.group, self.codes.size - start + before)
        first, values = start - before, levels.reshape(-1)
        if count > levels.size:
            values = dtype.decode(self.codes.view(first, count), count).copy()
            values[before : before + levels.size] = levels.reshape(-1)

        def encode(part: slice) -> None:
            self.codes.view(first + part.start, len(values[part]))[:] = dtype.encode(values[part])

        self.each(pieces(count), encode)


class BlockScales(Rounder):
    """For ggml's types. It takes the nearest level, and counts nothing as clamped."""

    def __init__(self, codes: Memory, rows: range, call: Call, each: Each, dtype: GgmlType) -> None:
        super().__init__(codes, rows, call, each)
        self.dtype, self.kind_of_column = dtype, np.arange(self.width) // dtype.sub_block
        self._pieces = pieces(len(rows), self.width)
        self._blocks = results_of(self._pieces, lambda p: dtype.packing.split(self._data(p)), each)
        steps = zip(*results_of(self._blocks, dtype.steps, each), strict=True)
        self.scales, self.shifts = (np.concatenate(parts).reshape(len(rows), -1) for parts in steps)
        # llama.cpp's kernels negate the codes of q8_0, which rules out -128.
        self.op = RoundTile(levels=tuple(int(n) for n in dtype.element.levels if n > -128))

    def store(self, levels: NDArray) -> None:
        def encode(number: int) -> None:
            piece = self._pieces[number]
            blocks = self.with_levels(self._blocks[number], levels[piece])
            self._data(piece)[:] = self.dtype.packing.join(blocks)

        self.each(range(len(self._pieces)), encode)

    def with_levels(self, blocks: Blocks, levels: NDArray) -> Blocks:
        """Return the blocks with the codes of these levels."""
        known = [int(level) for level in self.dtype.element.levels]
        code_of = np.zeros(256, np.uint8)
        code_of[known] = [known.index(level) for level in known]
        codes = code_of[levels.astype(np.int8).view(np.uint8)].reshape(blocks.codes.shape)
        return blocks._replace(codes=codes)

    def _data(self, piece: slice) -> NDArray:
        rows = self.rows[piece]
        return self.codes.view(rows.start * self.width, len(rows) * self.width)


class GridVectors(BlockScales):
    """For ggml's grid types, whose vector for 8 values depends on how much each of those weighs."""

    def __init__(self, codes: Memory, rows: range, call: Call, each: Each, dtype: GgmlType) -> None:
        super().__init__(codes, rows, call, each, dtype)
        self.op = RoundGridTile(dtype)

    def fill(self, given: Given, rows: NDArray, columns: NDArray, pivots: NDArray) -> None:
        given.scales[:] = self.scales[rows].take(self.kind_of_column[columns], axis=1)
        given.shifts[:] = pivots

    def with_levels(self, blocks: Blocks, levels: NDArray) -> Blocks:
        packing, levels = self.dtype.packing, levels.reshape(-1, self.dtype.group)
        codes = np.abs(levels[:, :: packing.together]).astype(np.uint16) - 1
        signs = np.packbits(levels < 0, axis=1, bitorder="little")
        return blocks._replace(codes=codes, signs=signs)
