"""The inner loop of GPTQ for the grid types, which round 8 neighbours of a row as one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qtool.ops.base import Chunk, Op, Tally
from qtool.ops.ggml.grids import fit_at
from qtool.ops.round_tile import Tile, sweep
from qtool.types.dtype import NDArray
from qtool.types.ggml import GgmlType


@dataclass(frozen=True)
class RoundGridTile(Op):
    """Rounds the `Tile` that made its chunk, whose shifts say how much each value's error weighs.

    In place of its level, each value gets its vector's code plus one, with its own sign.
    """

    target: GgmlType

    def reference(self, chunk: Chunk) -> Tally:
        tile, dtype = Tile.of(chunk), self.target
        given, found = tile.arrays()

        def round_some(rows: NDArray, columns: NDArray, targets: NDArray) -> NDArray:
            at = rows[:, None], columns
            steps, weights = given.scales[at], given.shifts[at]
            fit = fit_at(dtype, targets.T, weights.T, steps[:, 0])
            negative = np.unpackbits(fit.signs.T, axis=1, bitorder="little")
            signs, codes = np.where(negative, np.float32(-1), np.float32(1)), fit.codes.T
            found.levels[at] = signs * (codes + 1).repeat(dtype.packing.together, axis=1)
            return np.asarray(steps * dtype.element.decode(codes) * signs)

        sweep(tile, round_some, dtype.together)
        return Tally()
