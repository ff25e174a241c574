"""Runs quantize. Scales from the data are chosen in the way that the blocks' shape allows.

- Where a chunk can hold whole blocks, one kernel chooses their scales and writes their codes.
- Larger blocks are reduced first, and then quantized, one span of whole blocks at a time.
- Where blocks run across rows that are very long, even one span has too many scales to work on at
  once. These are chosen for one slab of columns after another.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from qtool.arrays import Entry, Memory, Reader, Shifted, Slab, Writer, copy, position
from qtool.errors import InputError
from qtool.ops.base import Chunk, Parameters, Tally
from qtool.ops.calibrate import Candidates, block_ranges, global_scale
from qtool.ops.dequantize import Dequantize
from qtool.ops.quantize import Quantize
from qtool.plan.codes import Feed
from qtool.plan.quantize import QuantizeJob
from qtool.run.quantize import Coder, values_of
from qtool.run.reductions import Locator, Reductions, finite_values
from qtool.run.stream import Stream, cut
from qtool.run.weights import Weights
from qtool.storage.disk import Region, Spool
from qtool.types.dtype import NDArray
from qtool.types.grid import PER_TENSOR, Granularity
from qtool.types.table import FLOAT32

ONE_PASS_CHUNKS = 4  # a chunk may grow this much to hold whole blocks
MOST_CANDIDATES = 1 << 18  # how many (block, candidate) pairs are worked on at once
MOST_ABREAST = 1 << 15  # how many unfinished blocks one call of a kernel keeps track of
MOST_HELD = 1 << 20  # more scales than this wait for their codes in a spool file

# From an index in the array at hand to the index in the tensor; `int` if they are the same.
Origin = Callable[[int], int]


def reads_once(stream: Stream, job: QuantizeJob, step: int = 0) -> bool:
    """Tell whether each chunk's scales follow from that chunk alone."""
    grid, limit = job.op.encoding.grid, max(step, ONE_PASS_CHUNKS * stream.chunk_values)
    is_wide = grid.abreast > MOST_ABREAST or _too_wide(job.op)
    return not (job.percentile or is_wide) and grid.stride(job.group) <= limit


def _too_wide(op: Quantize) -> bool:
    assert op.fit
    return op.encoding.grid.abreast * len(op.fit.ratios) > MOST_CANDIDATES


def run_quantize(stream: Stream, job: QuantizeJob, out: Entry[Writer]) -> list[str]:
    coder = Coder(stream, job, out.values)
    if job.chosen:
        Fitting(coder, out).run()
    else:
        coder.write_given(job.op, job.given, range(out.values.size))
    return coder.conclude()


class Fitting:
    def __init__(self, coder: Coder, out: Entry[Writer]) -> None:
        self.coder, self.stream, self.job, self.out = coder, coder.stream, coder.job, out
        self.op = self.job.op
        self.names = [name for name in Parameters._fields if name in self.job.chosen]
        self._in_hand: dict[int, Parameters] = {}  # by the start of their chunk
        self._weights: Weights | None = None
        if self.job.importance and self.op.fit and self.op.fit.searches and coder.values.size:
            self._weights = Weights(self.job.importance, coder.values.shape, self.job.granularity)

    def run(self) -> None:
        if "global_scale" in self.job.chosen:
            self._choose_global_scale()
        coder, grid = self.coder, self.op.encoding.grid
        if not coder.values.size:
            zeros = np.zeros(self.job.chosen["scale"].size, np.float32)
            self._store(0, self._best(self._candidates(0, zeros, zeros), None))
        elif self.job.peers and self.job.granularity.per_tensor:
            self._run_with_peers()
        elif reads_once(self.stream, self.job, coder.step):
            coder.write(self.op, self._call, grid.spans(coder.step, self.job.group))
        else:
            for span in grid.spans(coder.step, self.job.group):
                self._run_span(span)

    def _run_with_peers(self) -> None:
        """Take the scale from the range of all peers, so that each of them gets the same."""
        high = np.full(1, self._largest_of_peers(), np.float32)
        chosen = self._best(self._candidates(0, -high, high), None)
        self._store(0, chosen)
        scale = Memory(self.job.chosen["scale"].dtype, (), chosen.scale)
        whole = range(self.coder.values.size)
        self.coder.write_given(replace(self.op, fit=None), {"scale": scale}, whole)

    def _largest_of_peers(self) -> float:
        return max(
            self.stream.once(feed.entry.values, partial(_largest, self.stream, self.op, feed))
            for feed in self.job.peers or [self.job.feed]
        )

    def _choose_global_scale(self) -> None:
        scale = global_scale(self._largest_of_peers(), self.op.encoding)
        self.op = replace(self.op, encoding=self.op.encoding._replace(global_scale=scale))
        copy(Memory.of(scale, FLOAT32), self.out.parameters.get("global_scale"))

    def _call(self, op: Quantize | Dequantize, chunk: Chunk) -> Tally:
        """Choose a chunk's parameters along with its codes; or use them again, for `fake`."""
        if isinstance(op, Dequantize):
            return self.stream.call(op, chunk._replace(given=self._in_hand.pop(chunk.start)))
        window = self.op.encoding.grid.window(chunk.start, chunk.count)
        writers = [self.out.parameters.get(name) for name in self.names]
        views = [w.view(window.start, len(window)) for w in writers if isinstance(w, Memory)]
        in_place = len(views) == len(writers)
        chosen = Parameters(*views) if in_place else self._room(len(window))
        weights = self._weigh(self.coder.values, chunk.start, chunk.count)
        tally = self._fit(self.op, chunk._replace(chosen=chosen, weights=weights), window.start)
        if not in_place:
            self._store(window.start, chosen)
        if self.job.fake:
            self._in_hand[chunk.start] = chosen
        return tally

    def _run_span(self, span: range) -> None:
        window = self.op.encoding.grid.window(span.start, len(span))
        with closing(Spool(self.stream.spool_folder, "the scales")) as spool:
            held: dict[str, Memory | Region] = {}
            for name in self.names:
                dtype, shape = self.job.chosen[name].dtype, (len(window),)
                if len(window) <= MOST_HELD:
                    held[name] = Memory(dtype, shape)
                else:
                    held[name] = Region(dtype, shape, *spool.reserve(dtype.nbytes(len(window))))

            def keep(first: int, chosen: Parameters) -> None:
                self._store(first, chosen)
                for name, array in held.items():
                    array.write(first - window.start, getattr(chosen, name))

            if _too_wide(self.op):
                self._choose_in_slabs(span, keep)
            else:
                keep(window.start, self._reduce(self.coder.values, self.op, span, window.start))
            given = {
                name: Shifted(array, self.job.chosen[name].shape, -window.start)
                for name, array in held.items()
            }
            self.coder.write_given(replace(self.op, fit=None), given, span)

    def _choose_in_slabs(self, span: range, keep: Callable[[int, Parameters], None]) -> None:
        """Choose the scales for one slab at a time: a small matrix, one block high."""
        assert self.op.fit
        stream, grid = self.stream, self.op.encoding.grid
        blocks = MOST_CANDIDATES // len(self.op.fit.ratios)
        in_a_chunk = min(
            ONE_PASS_CHUNKS * stream.chunk_values // math.prod(grid.block), MOST_ABREAST
        )
        one_kernel = in_a_chunk >= min(blocks, 1024)  # narrower slabs take too many small reads

        def choose(slab: Slab) -> None:
            first = int(grid.block_of(np.array(slab.origin(0))))
            own = Granularity(block_size=(slab.shape[0], grid.block_width)).grid(slab.shape)
            op = replace(self.op, encoding=self.op.encoding._replace(grid=own))
            if one_kernel:
                data = stream.fetch(slab, 0, slab.size, "slab")
                unused = stream.buffer("codes", op.encoding.dtype, slab.size)
                chosen = self._room(math.prod(own.blocks))
                weights = self._weigh(slab, 0, slab.size)
                chunk = Chunk(0, slab.size, data, unused, chosen=chosen, weights=weights)
                stream.count(Tally(subnormal=self._fit(op, chunk, first, slab.origin).subnormal))
            else:
                chosen = self._reduce(slab, op, range(slab.size), first, slab.origin)
            keep(first, chosen)

        width = (min(blocks, in_a_chunk) if one_kernel else blocks) * grid.block_width
        slabs = (
            Slab(self.coder.values, band, grid.line, columns)
            for band in grid.bands(span)
            for columns in cut(range(grid.line), width)
        )
        if one_kernel:
            stream.each(slabs, choose)
        else:
            for slab in slabs:
                choose(slab)

    def _fit(self, op: Quantize, chunk: Chunk, first: int, origin: Origin = int) -> Tally:
        """Call the kernel that chooses scales, and explain any block for which it finds none."""
        tally = self.stream.call(op, chunk)
        if tally.unfit:
            assert chunk.chosen
            values = finite_values(op.source, chunk, self._locator(origin))
            blocks = op.encoding.blocks(chunk)
            self._candidates(first, *block_ranges(values, blocks, chunk.chosen.scale.size))
        return tally

    def _reduce(
        self, values: Reader, op: Quantize, span: range, first: int, origin: Origin = int
    ) -> Parameters:
        """Return the parameters of the blocks in `span`, from passes over its values."""
        reductions = Reductions(self.stream, values, op, span)
        low, high = reductions.ranges(self._locator(origin))
        if self.job.percentile:
            low, high = reductions.percentiles(self.job.percentile)
        candidates = self._candidates(first, low, high)
        costs = None
        if len(candidates.scale) > 1:
            costs = reductions.costs(candidates, partial(self._weigh, values))
        return self._best(candidates, costs)

    def _weigh(self, values: Reader, start: int, count: int) -> NDArray | None:
        """Return the weights of a chunk of `values`, which is the tensor or a slab of it."""
        if self._weights is None:
            return None
        if values is self.coder.values:
            return self._weights.of(start, count)
        assert isinstance(values, Slab)
        return self._weights.of_slab(values, start, count)

    def _candidates(self, first: int, low: NDArray, high: NDArray) -> Candidates:
        """Return the candidates of the blocks from `first` on, or refuse too large a scale."""
        assert self.op.fit
        with np.errstate(all="ignore"):
            candidates = self.op.fit.candidates(self.op.encoding, low, high)
        unfit = np.isinf(candidates.scale[0])
        if unfit.any():
            at, stored = int(np.argmax(unfit)), self.job.chosen["scale"]
            where = position(first + at, stored.shape)
            raise InputError(
                f"the scale{f' at {where}' if where else ''}, for the range {low[at]:g} to "
                f"{high[at]:g}, is too large for {stored.dtype}; use --scale-dtype float32"
            )
        return candidates

    def _best(self, candidates: Candidates, costs: NDArray | None) -> Parameters:
        chosen = self._room(candidates.scale.shape[1])
        self.stream.count(candidates.store_best(costs, self.op.encoding, chosen))
        return chosen

    def _room(self, blocks: int) -> Parameters:
        return Parameters(*(np.empty(blocks, self.job.chosen[n].dtype.storage) for n in self.names))

    def _store(self, first: int, chosen: Parameters) -> None:
        for name in self.names:
            if name in self.out.parameters and chosen.scale.size:
                self.out.parameters[name].write(first, getattr(chosen, name))

    def _locator(self, origin: Origin) -> Locator:
        return lambda index: position(origin(index), self.coder.values.shape)


def _largest(stream: Stream, op: Quantize, feed: Feed) -> float:
    """Return the largest magnitude in a tensor."""
    values = values_of(stream, feed)
    if not values.size:
        return 0.0
    whole = Quantize(feed.loading, op.encoding._replace(grid=PER_TENSOR.grid(values.shape)))
    reductions = Reductions(stream, values, whole, range(values.size))
    return float(np.abs(reductions.ranges(partial(position, shape=values.shape))).max())
