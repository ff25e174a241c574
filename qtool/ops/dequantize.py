"""dequantize: codes to floats."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qtool import codec
from qtool.dtypes import DType
from qtool.ops.base import Chunk, Encoding, Op, Tally, count


@dataclass(frozen=True)
class Dequantize(Op):
    """`float32(q - z) * s`, then rounded to `target`. Overflow to infinity is `saturated`."""

    encoding: Encoding
    target: DType  # float32, float16 or bfloat16
    distribute: bool = False  # float32(q) * s + float32(-z) * s, as LiteRT's optimised kernel

    def reference(self, chunk: Chunk) -> Tally:
        blocks = self.encoding.blocks(chunk)
        scale, offset = (array[blocks] for array in self.encoding.parameters(chunk))
        codes = codec.decode(chunk.data, self.encoding.dtype, chunk.count).astype(np.float32)
        # Offsets of int32 codes are 0, so the subtraction is exact in float32.
        values = (
            codes * scale + (0 - offset) * scale if self.distribute else (codes - offset) * scale
        )
        rounded = codec.round_float(values.astype(np.float64), self.target)
        overflow = np.abs(rounded) > self.target.highest
        chunk.out[:] = codec.encode(np.where(overflow, rounded * np.inf, rounded), self.target)
        return Tally(saturated=count(overflow & np.isfinite(codes)))
