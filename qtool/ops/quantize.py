"""quantize: floats, or codes with one scale, to codes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qtool import codec
from qtool.dtypes import NDArray
from qtool.ops.base import Chunk, Encoding, Op, Source, Tally, count
from qtool.ops.calibrate import Fit, block_costs, block_ranges
from qtool.ops.rule import Rule


@dataclass(frozen=True)
class Quantize(Op):
    """Writes the code of 0.0 for a NaN, and tallies it.

    With `fit`, the chunk holds whole blocks, and its `scale` and `offset` are outputs: they are
    chosen first, and the codes follow from them as stored. If any block is `unfit`, the codes and
    the other counts mean nothing. With `stats`, the error of all finite values is tallied.
    """

    source: Source
    encoding: Encoding
    rule: Rule = Rule()
    fit: Fit | None = None
    stats: bool = False

    def reference(self, chunk: Chunk) -> Tally:
        values, blocks = self.source.load(chunk), self.encoding.blocks(chunk)
        tally = self._choose(self.fit, chunk, values, blocks) if self.fit else Tally()
        scale, offset = (array[blocks] for array in self.encoding.parameters(chunk))
        codes, tally.saturated = self.rule.codes(values, scale, offset, self.encoding.dtype)
        tally.nans = count(np.isnan(values))
        chunk.out[:] = codec.encode(codes, self.encoding.dtype)
        if self.stats:
            finite = np.isfinite(values)
            restored = (codes.astype(np.float32) - offset) * scale
            error = np.abs(values - restored)[finite].astype(np.float64)
            tally.signal = float(np.square(values[finite], dtype=np.float64).sum())
            tally.noise, tally.max_error = (
                float(np.square(error).sum()),
                float(error.max(initial=0)),
            )
        return tally

    def _choose(self, fit: Fit, chunk: Chunk, values: NDArray, blocks: NDArray) -> Tally:
        assert chunk.scale is not None
        candidates = fit.candidates(self.encoding, *block_ranges(values, blocks, chunk.scale.size))
        costs = None
        if len(fit.ratios) > 1:
            scale = self.encoding.effective(candidates.scale)
            costs = block_costs(
                self.rule, self.encoding.dtype, values, blocks, scale, candidates.offset
            )
        return candidates.store_best(costs, self.encoding, chunk.scale, chunk.offset)
