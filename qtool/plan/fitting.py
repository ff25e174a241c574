"""Runs quantize with scales from the data.

Where a chunk can hold whole blocks, one kernel chooses their scales and writes their codes.
Larger blocks are reduced first, one run of whole blocks at a time, so scales never pile up.
"""

from __future__ import annotations

import math
import threading
from dataclasses import replace
from functools import lru_cache

import numpy as np

from qtool.arrays import Entry, Header, Memory, Reader, Writer
from qtool.errors import InputError
from qtool.ops.base import Chunk, Encoding, Loading, Op, Parameters, Tally
from qtool.ops.calibrate import FLOAT32_MAX, Candidates, Costs, Fit, Histogram, Ranges, block_ranges
from qtool.ops.quantize import Quantize
from qtool.ops.rule import Rule
from qtool.plan.job import copy, position
from qtool.plan.quantize_job import Feed, QuantizeJob, Settings
from qtool.plan.reductions import Reductions
from qtool.run.stream import Stream, cut
from qtool.types.dtype import NDArray
from qtool.types.grid import PER_TENSOR, Granularity
from qtool.types.table import E4M3, E8M0, FLOAT32, INT32, offset_dtype

CALIBRATIONS = ("minmax", "mse", "percentile")
ONE_PASS_CHUNKS = 4  # a chunk may grow this much to hold whole blocks


def candidate_list(calibrate: str, encoding: Encoding) -> Fit:
    """What `mse` multiplies a block's range by. Every ratio is exact in float32."""
    dtype = encoding.dtype
    if calibrate != "mse":
        ratios = [1.0]
    elif encoding.scale_dtype is E8M0:
        ratios = [1.0, 2.0, 0.5]
    elif dtype.is_float:  # a float's grid repeats with each octave
        ratios = [1 + k / 16 for k in (*range(13), -1, -2, -3)]
    elif dtype.bits == 16:
        ratios = [1 - k / 8192 for k in range(16)]
    elif math.prod(encoding.grid.block) <= 256:  # few values leave little to gain from clipping
        ratios = [
            1 - k / (64 if dtype.bits == 4 else 512) for k in range(24 if dtype.bits == 4 else 16)
        ]
    else:
        steps = range(64) if dtype.bits == 4 else range(0, 64, 2)
        ratios = [((64 - k) / 64) ** 2 if dtype.bits == 4 else 1 - k * k / 4096 for k in steps]
    return Fit(tuple(ratios))


@lru_cache  # a model has many tensors and few shapes, so their jobs share ops
def fitting_op(
    source: Loading, encoding: Encoding, rule: Rule, calibrate: str, stats: bool
) -> Quantize:
    return Quantize(source, encoding, rule, candidate_list(calibrate, encoding), stats)


@lru_cache
def _passes(op: Quantize, percentile: float | None) -> tuple[Op, ...]:
    """The ops that do the work of `op` where a block is larger than a chunk."""
    assert op.fit
    ops = [replace(op, fit=None), Ranges(op.source, op.encoding)]
    if len(op.fit.ratios) > 1:
        ops.append(Costs(op.source, op.encoding, op.rule, len(op.fit.ratios)))
    if percentile:
        ops.append(Histogram(op.source, 0, (0, 0)))
    return tuple(ops)


class FittedJob(QuantizeJob):
    chooses_scales = True

    def __init__(
        self,
        source: Entry[Reader],
        grain: Granularity,
        feed: Feed,
        op: Quantize,
        settings: Settings,
        percentile: float | None,
    ) -> None:
        assert op.fit
        encoding, shape = op.encoding, grain.scale_shape(source.values.shape)
        dtype = offset_dtype(encoding.dtype) if encoding.dtype.is_integer else INT32
        offset = (
            Header(dtype, shape) if encoding.offset is None else Memory.of(encoding.offset, dtype)
        )
        super().__init__(
            source, grain, feed, op, settings, Header(encoding.scale_dtype, shape), offset
        )
        self.fit, self.percentile, self.offset_dtype = op.fit, percentile, dtype
        self.clamps_on_purpose = len(op.fit.ratios) > 1 or bool(encoding.dtype.block_size)
        self.ops += _passes(op, percentile)
        self.group = [self]  # the jobs that share an nvfp4 global scale
        self._largest: float | None = None
        self._largest_lock = threading.Lock()
        if encoding.scale_dtype is E4M3:
            self.stored["global_scale"] = Header(FLOAT32, ())

    def rereads(self, stream: Stream) -> bool:
        return "global_scale" in self.stored or not self._one_pass(stream, stream.chunk_values)

    def run(self, stream: Stream, out: Entry[Writer]) -> Tally:
        op, total = self.op, Tally()
        if "global_scale" in self.stored:
            op = replace(
                op, encoding=op.encoding._replace(global_scale=self._global_scale(stream, total))
            )
            self._store(out, "global_scale", 0, np.array([op.encoding.global_scale], np.float32))
        offset = self.stored.get("offset")
        if isinstance(offset, Reader):
            copy(offset, out.parameters.get("offset"))

        reader = self.feed.reader(stream)
        step = stream.chunk_values if self.settings.fake else stream.step(reader, out.values)
        if not reader.size:
            zeros = np.zeros(self.stored["scale"].size, np.float32)
            self._keep(out, op.encoding, 0, self._candidates(op.encoding, 0, zeros, zeros), None)
        elif self._one_pass(stream, step):
            total.add(self._run_in_one_pass(stream, out, op, step))
        else:
            for span in op.encoding.grid.spans(step):
                total.add(self._run_span(stream, out, op, span, step))
        if total.subnormal:
            self.warnings.append(
                f"{total.subnormal} scales are subnormal as {op.encoding.scale_dtype}"
            )
        return self.conclude(total)

    def _one_pass(self, stream: Stream, step: int) -> bool:
        limit = max(step, ONE_PASS_CHUNKS * stream.chunk_values)
        return not self.percentile and self.op.encoding.grid.stride <= limit

    def _run_in_one_pass(
        self, stream: Stream, out: Entry[Writer], op: Quantize, step: int
    ) -> Tally:
        encoding = op.encoding
        names = ("scale", "offset") if encoding.offset is None else ("scale",)

        def place(name: str, window: range) -> NDArray:
            writer = out.parameters.get(name)
            if isinstance(writer, Memory):
                return writer.view(window.start, len(window))
            return np.empty(len(window), self.stored[name].dtype.storage)

        def attach(chunk: Chunk) -> Chunk:
            window = encoding.grid.window(chunk.start, chunk.count)
            return chunk._replace(chosen=Parameters(*(place(name, window) for name in names)))

        def after(chunk: Chunk, tally: Tally) -> None:
            first = encoding.grid.window(chunk.start, chunk.count).start
            if tally.unfit:
                self._explain(encoding, chunk, first)
            for name in names:
                if not isinstance(out.parameters.get(name), Memory):
                    self._store(out, name, first, getattr(chunk.chosen, name))

        return self.convert(stream, out.values, op, attach, encoding.grid.spans(step), after)

    def _run_span(
        self, stream: Stream, out: Entry[Writer], op: Quantize, span: range, step: int
    ) -> Tally:
        encoding, runs = op.encoding, list(cut(span, step))
        reduce = Reductions(stream, self.feed.reader(stream), op.source, encoding, runs)
        low, high = reduce.ranges()
        if self.percentile:
            low, high = reduce.percentiles(self.percentile)
        first = reduce.window.start
        candidates, costs = self._candidates(encoding, first, low, high), None
        if len(self.fit.ratios) > 1:
            costs = reduce.costs(op.rule, encoding.effective(candidates.scale), candidates.offset)
        scale, offset, tally = self._keep(out, encoding, first, candidates, costs)

        def attach(chunk: Chunk) -> Chunk:
            window = encoding.grid.window(chunk.start, chunk.count)
            part = slice(window.start - first, window.stop - first)
            return chunk._replace(
                given=Parameters(scale[part], None if offset is None else offset[part])
            )

        tally.add(reduce.tally)
        tally.add(self.convert(stream, out.values, replace(op, fit=None), attach, runs))
        return tally

    def _candidates(
        self, encoding: Encoding, first: int, low: NDArray, high: NDArray
    ) -> Candidates:
        with np.errstate(all="ignore"):
            candidates = self.fit.candidates(encoding, low, high)
        unfit = np.isinf(candidates.scale[0])
        if unfit.any():
            at = int(np.argmax(unfit))
            where = position(first + at, self.stored["scale"].shape)
            raise InputError(
                f"the scale{f' at {where}' if where else ''}, for the range {low[at]:g} to "
                f"{high[at]:g}, is too large for {encoding.scale_dtype}; use --scale-dtype float32"
            )
        return candidates

    def _keep(
        self,
        out: Entry[Writer],
        encoding: Encoding,
        first: int,
        candidates: Candidates,
        costs: NDArray | None,
    ) -> tuple[NDArray, NDArray | None, Tally]:
        """Write the best candidates of the blocks from `first` on, and return them."""
        scale = np.empty(candidates.scale.shape[1], encoding.scale_dtype.storage)
        offset = (
            np.empty(scale.size, self.offset_dtype.storage) if encoding.offset is None else None
        )
        tally = candidates.store_best(costs, encoding, Parameters(scale, offset))
        self._store(out, "scale", first, scale)
        if offset is not None:
            self._store(out, "offset", first, offset)
        return scale, offset, tally

    def _store(self, out: Entry[Writer], name: str, first: int, data: NDArray) -> None:
        if name in out.parameters and data.size:
            out.parameters[name].write(first, data)

    def _explain(self, encoding: Encoding, chunk: Chunk, first: int) -> None:
        """Raise the error for a chunk in which a kernel found a block without a finite scale."""
        assert chunk.chosen
        values = Reductions.finite(self.op.source, chunk, self.source.values.shape)
        self._candidates(
            encoding, first, *block_ranges(values, encoding.blocks(chunk), chunk.chosen.scale.size)
        )

    def _global_scale(self, stream: Stream, tally: Tally) -> float:
        """The float32 that brings the group's largest value to the top of both nvfp4's types."""
        largest = np.float32(max(job._largest_magnitude(stream, tally) for job in self.group))
        top = np.float32(E4M3.highest * self.op.encoding.dtype.highest)
        with np.errstate(all="ignore"):
            return float(min(top / largest, FLOAT32_MAX)) if largest else 1.0

    def _largest_magnitude(self, stream: Stream, tally: Tally) -> float:
        with self._largest_lock:
            if self._largest is None:
                reader = self.feed.reader(stream)
                whole = self.op.encoding._replace(grid=PER_TENSOR.grid(reader.shape))
                runs = list(cut(range(reader.size), stream.step(reader)))
                self._largest = 0.0
                if runs:
                    reduce = Reductions(stream, reader, self.op.source, whole, runs)
                    self._largest = float(np.abs(reduce.ranges()).max())
                    tally.add(reduce.tally)
            return self._largest
