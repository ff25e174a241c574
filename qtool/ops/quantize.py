"""quantize: floats, or codes with one scale, to codes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qtool.ops.base import Chunk, Encoding, Loading, Op, Tally, count
from qtool.ops.calibrate import Fit, block_costs, block_ranges
from qtool.ops.rule import Rule
from qtool.types.dtype import NDArray


@dataclass(frozen=True)
class Quantize(Op):
    """Writes the code of 0.0 for a NaN, and tallies it.

    With `fit`, the chunk holds whole blocks. Their parameters are written to `chunk.chosen`
    first, and the codes follow from them as stored. If any block is `unfit`, the codes and
    the other counts mean nothing. With `stats`, the error of all finite values is tallied.
    """

    source: Loading
    encoding: Encoding
    rule: Rule = Rule()
    fit: Fit | None = None
    stats: bool = False

    def reference(self, chunk: Chunk) -> Tally:
        values, blocks = self.source.load(chunk), self.encoding.blocks(chunk)
        tally = self._choose(self.fit, chunk, values, blocks) if self.fit else Tally()
        stored = chunk.chosen if self.fit else chunk.given
        assert stored
        scale, offset = (array[blocks] for array in self.encoding.widen(stored))
        codes, tally.saturated = self.rule.codes(values, scale, offset, self.encoding)
        tally.nans = count(np.isnan(values))
        chunk.out[:] = self.encoding.dtype.encode(codes)
        if self.stats:
            finite = np.isfinite(values)
            restored = (codes.astype(np.float32) - offset) * scale
            error = np.abs(values - restored)[finite].astype(np.float64)
            tally.signal = float(np.square(values[finite], dtype=np.float64).sum())
            tally.noise = float(np.square(error).sum())
            tally.max_error = float(error.max(initial=0))
        return tally

    def _choose(self, fit: Fit, chunk: Chunk, values: NDArray, blocks: NDArray) -> Tally:
        assert chunk.chosen
        candidates = fit.candidates(
            self.encoding, *block_ranges(values, blocks, chunk.chosen.scale.size)
        )
        costs = None
        if fit.searches:
            tried = self.encoding.effective(candidates.scale), candidates.offset
            costs = block_costs(self.rule, self.encoding, values, blocks, *tried, chunk.weights)
        return candidates.store_best(costs, self.encoding, chunk.chosen)
