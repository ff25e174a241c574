"""Rounds some rows of a tensor one column at a time, with scales that are already chosen.

Each class is a `gptq.Rounder` for one way to keep scales. Its `store` puts the new codes in place.
"""

from __future__ import annotations

import numpy as np

from qtool.arrays import Memory
from qtool.ops.base import Encoding, Parameters
from qtool.ops.rule import Rule
from qtool.types.dtype import NDArray
from qtool.types.ggml import GgmlType


class StoredScales:
    """For codes whose scales lie beside them. It rounds as quantize does."""

    def __init__(
        self, codes: Memory, rows: range, encoding: Encoding, stored: Parameters, rule: Rule
    ) -> None:
        self.codes, self.rows, self.encoding, self.rule = codes, rows, encoding, rule
        self.saturated = 0
        # A value's block is the sum of a number for its row and one for its column.
        width, block_of = codes.shape[-1], encoding.grid.block_of
        across, self._table_row = np.unique(block_of(np.arange(width)), return_inverse=True)
        blocks = across[:, None] + block_of(np.array(rows) * width)
        picked = (None if array is None else array[blocks.reshape(-1)] for array in stored)
        widened = encoding.widen(Parameters(*picked))  # type: ignore[arg-type]
        self._scales, self._offsets = (array.reshape(blocks.shape) for array in widened)

    def __call__(self, column: int, targets: NDArray) -> tuple[NDArray, NDArray]:
        at = self._table_row[column]
        scale, offset = self._scales[at], self._offsets[at]
        codes, saturated = self.rule.codes(targets, scale, offset, self.encoding)
        self.saturated += saturated
        return codes, (codes.astype(np.float32) - offset) * scale

    def store(self, codes: NDArray) -> None:
        dtype, start = self.codes.dtype, self.rows.start * self.codes.shape[-1]
        # The first and the last byte may hold codes of other rows too.
        before = start % dtype.group
        count = before + codes.size
        count = min(count + -count % dtype.group, self.codes.size - start + before)
        data = self.codes.view(start - before, count)
        values = dtype.decode(data, count).copy()
        values[before : before + codes.size].reshape(codes.shape)[:] = codes
        data[:] = dtype.encode(values)


class BlockScales:
    """For ggml's types. It takes the nearest level, and counts nothing as clamped."""

    saturated = 0

    def __init__(self, codes: Memory, rows: range, dtype: GgmlType) -> None:
        self.dtype, width = dtype, codes.shape[-1]
        self._data = codes.view(rows.start * width, len(rows) * width)
        self._blocks = dtype.packing.split(self._data, dtype.sub_blocks)
        self._scales, self._lifts = (
            array.reshape(len(rows), -1).T.copy() for array in dtype.steps(self._blocks)
        )
        self._half_steps = np.where(self._scales == 0, np.inf, self._scales / 2)

        # Levels are whole numbers, so a table by halves holds the nearest. llama.cpp's kernels
        # negate the codes of q8_0, which rules out -128.
        levels = np.array(dtype.element.levels, np.float32)
        self._ends = 2 * max(dtype.element.lowest, -127), 2 * dtype.element.highest
        middles = np.arange(self._ends[0], self._ends[1] + 1) / 2 + 0.25
        self._codes = np.abs(middles[:, None] - levels).argmin(axis=1)
        self._levels = levels[self._codes]

    def __call__(self, column: int, targets: NDArray) -> tuple[NDArray, NDArray]:
        at, (low, high) = column // self.dtype.sub_block, self._ends
        halves = np.floor((targets + self._lifts[at]) / self._half_steps[at])
        index = (np.minimum(np.maximum(halves, low), high) - low).astype(np.intp)
        return self._codes.take(index), self._scales[at] * self._levels.take(index) - self._lifts[
            at
        ]

    def store(self, codes: NDArray) -> None:
        stored = codes.astype(np.uint8, order="C").reshape(self._blocks.codes.shape)
        self._data[:] = self.dtype.packing.join(self._blocks._replace(codes=stored))
