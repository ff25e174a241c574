"""A function of two bytes, as a table of all pairs. A trace adds and multiplies codes with it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qtool.ops.base import Chunk, Op, Tally
from qtool.types.dtype import NDArray


@dataclass(frozen=True, eq=False)
class LookUp(Op):
    """Each result is `table[a, b]`. A chunk has `a` as its data, and `b` as its scales."""

    table: NDArray  # uint8 [256, 256]

    def reference(self, chunk: Chunk) -> Tally:
        assert chunk.given
        chunk.out[:] = self.table.take(chunk.data * np.uint16(256) + chunk.given.scale)
        return Tally()
