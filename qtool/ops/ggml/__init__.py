"""To and from ggml's types, with the bytes of llama-quantize's default x86-64 build (b9222).

fits.py has the searches for a scale, and blocks.py says how each type puts them to use. Only the
grid types have a search of qtool's own, in grids.py.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qtool.ops.base import Chunk, Loading, Op, Tally, count
from qtool.ops.ggml.blocks import encode
from qtool.types.dtype import DType
from qtool.types.ggml import GgmlType

TOO_LARGE = 2.0**30  # no block reaches this: the most is 65504 * 128 * 32, in q6_k
LEAST_IMPORTANCE = 1e-20  # of the most important column: with less, the weighted sums could vanish
MOST_IMPORTANCE = 1e15  # with more, the weighted sums could overflow float32


@dataclass(frozen=True)
class EncodeBlocks(Op):
    """Floats to whole blocks. A NaN is taken for 0.0, and tallied.

    If `weighted`, the chunk holds whole rows, and `chunk.given.scale` is the float32 importance of
    each column. With `stats`, it also weighs the squares in the sums for the output. A block is
    `unfit` if it has a value of `TOO_LARGE` or more, or if float16 cannot hold its scale or its
    min. The bytes and the error sums then mean nothing.
    """

    source: DType  # float16, bfloat16, float32 or float64
    target: GgmlType
    weighted: bool = False
    stats: bool = False

    def reference(self, chunk: Chunk) -> Tally:
        values = Loading(self.source).load(chunk)
        nans = np.isnan(values)
        values[nans] = 0
        blocks = encode(self.target, values, chunk.given.scale if chunk.given else None)
        chunk.out[:] = self.target.packing.join(blocks)

        fits = np.abs(values).reshape(len(blocks.codes), -1).max(axis=1) < TOO_LARGE
        for stored in (blocks.scale, blocks.min):
            if stored is not None:
                fits &= np.isfinite(stored[:, 0])
        tally = Tally(nans=count(nans), unfit=count(~fits))
        if self.stats:
            error = np.abs(values - self.target.values(blocks).reshape(-1)).astype(np.float64)
            squares = np.square([values, error])
            tally.signal, tally.noise = squares.sum(axis=1).tolist()
            tally.max_error = float(error.max())
            if chunk.given:
                weighted = squares.reshape(2, -1, chunk.given.scale.size) * chunk.given.scale
                tally.output_signal, tally.output_noise = weighted.sum(axis=(1, 2)).tolist()
        return tally


@dataclass(frozen=True)
class DecodeBlocks(Op):
    """Whole blocks to float32, then rounded to `target`. Overflow to infinity is `saturated`."""

    source: GgmlType
    target: DType  # float32, float16 or bfloat16

    def reference(self, chunk: Chunk) -> Tally:
        values = self.source.decode(chunk.data, chunk.count)
        rounded = self.target.as_float.round(values)
        overflow = np.abs(rounded) > self.target.highest
        chunk.out[:] = self.target.encode(np.where(overflow, rounded * np.inf, rounded))
        return Tally(saturated=count(overflow & np.isfinite(values)))
