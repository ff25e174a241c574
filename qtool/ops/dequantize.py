"""dequantize: codes to floats."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qtool.ops.base import Chunk, Encoding, Op, Tally, count
from qtool.types.dtype import DType


@dataclass(frozen=True)
class Dequantize(Op):
    """`float32(q - z) * s`, then rounded to `target`. Overflow to infinity is `saturated`.

    A scale may be any finite number, negative or zero.
    """

    encoding: Encoding
    target: DType  # float32, float16 or bfloat16
    distribute: bool = False  # float32(q) * s + float32(-z) * s, as LiteRT's optimised kernel

    def reference(self, chunk: Chunk) -> Tally:
        assert chunk.given
        blocks = self.encoding.blocks(chunk)
        scale, offset = (array[blocks] for array in self.encoding.widen(chunk.given))
        codes = self.encoding.dtype.decode(chunk.data, chunk.count).astype(np.float32)
        # Offsets of int32 codes are 0, so the subtraction is exact in float32.
        plain = not self.distribute
        values = (codes - offset) * scale if plain else codes * scale + (0 - offset) * scale
        rounded = self.target.as_float.round(values)
        overflow = np.abs(rounded) > self.target.highest
        chunk.out[:] = self.target.encode(np.where(overflow, rounded * np.inf, rounded))
        return Tally(saturated=count(overflow & np.isfinite(codes)))
