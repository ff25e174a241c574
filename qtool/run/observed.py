"""Runs quantize with statistics of a layer's inputs: GPTQ, and the error of the layer's output.

The device quantizes the tensor into memory. The host then goes over it in bands of rows, with one
expert's statistics at a time, and the result is written last.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from qtool.arrays import Entry, Memory, Reader, Writer, copy
from qtool.errors import InputError
from qtool.ops import gptq
from qtool.ops.base import Chunk, Loading, Parameters, Tally
from qtool.ops.products import diagonal, output_power
from qtool.ops.rounders import BlockScales, StoredScales
from qtool.plan.codes import WIDEN
from qtool.plan.dequantize import DequantizeJob, DequantizePlanner
from qtool.plan.ggml import GgmlJob
from qtool.plan.observed import UNSEEN, ObservedJob
from qtool.plan.options import DequantizeOptions
from qtool.run.dequantize import dequantized, run_dequantize
from qtool.run.jobs import run_job
from qtool.run.quantize import values_of
from qtool.run.stream import Stream, cut
from qtool.types.dtype import DType, NDArray
from qtool.types.table import FLOAT32, FLOAT64

BAND = 1 << 24  # values; longer columns spread Python's cost for each over more of them


def run_observed(stream: Stream, job: ObservedJob, out: Entry[Writer]) -> list[str]:
    layer, seen = HeldLayer(stream, job), job.seen
    statistics = seen.products or seen.importance
    length = statistics.shape[-1]
    rows = job.source.values.size // layer.width // (statistics.size // length)
    for expert in range(statistics.size // length):
        values = statistics.chunk(expert * length, length)
        values = statistics.dtype.decode(values, length).astype(np.float32, copy=False)
        if not np.isfinite(values.sum(dtype=np.float64)):
            raise InputError("its statistics hold NaN or infinity: collect them again")
        bands = list(cut(range(expert * rows, (expert + 1) * rows), max(1, BAND // layer.width)))
        if job.gptq:
            layer.round_again(bands, values, seen.tokens[expert] if seen.tokens else None)
        if job.measures_error:
            for band in bands:
                layer.measure(band, values)
    layer.write(out)
    return [text for text in dict.fromkeys(layer.warnings) if text not in job.warnings]


class HeldLayer:
    """A tensor's codes and scales in memory, beside its original values."""

    def __init__(self, stream: Stream, job: ObservedJob) -> None:
        self.stream, self.job, inner = stream, job, job.inner
        self.width = inner.source.values.shape[-1]
        if job.gptq and inner.importance:
            inner = replace(inner, importance=_damped(inner.importance))
        self.codes = Memory(inner.result.values.dtype, inner.result.values.shape)
        self.chosen = {name: Memory(part.dtype, part.shape) for name, part in inner.chosen.items()}
        quiet = stream.branch()
        quiet.advance = lambda values: None
        outcome = run_job(
            quiet, inner, Entry(inner.source.name, self.codes, parameters=self.chosen)
        )
        stream.count(replace(outcome.tally, saturated=0) if job.gptq else outcome.tally)
        self.warnings = list(outcome.warnings)

    def round_again(self, bands: list[range], products: NDArray, tokens: int | None) -> None:
        started, squares, each = perf_counter(), diagonal(products, self.width), self.stream.each
        if not squares.any():
            self.warnings.append(UNSEEN)
            return
        if not squares.all():
            self.warnings.append(
                "some inputs were always 0, so their weights got the nearest codes"
            )
        if tokens is not None and tokens < self.width:
            self.warnings.append(
                "fewer tokens were seen than there are inputs, so the statistics are singular: "
                "the result is sound, and more text would make it better"
            )
        elif gptq.has_dependent_inputs(products, self.width):
            self.warnings.append(
                "some inputs follow from others, so the statistics are singular: the result is "
                "sound, and more varied text may make it better"
            )
        factor = gptq.factorize(products, self.width, each)
        if factor.damping != gptq.DAMPINGS[0]:
            self.warnings.append(f"the statistics needed a damping of {factor.damping:.0%}")
        self._spend(started)
        for band in bands:
            weights, started, rounder = self._original(band), perf_counter(), self._rounder(band)
            with np.errstate(all="ignore"):
                rounder.store(gptq.codes_of(weights, factor, rounder, each))
            self.stream.count(Tally(saturated=rounder.saturated))
            self._spend(started)

    def measure(self, band: range, statistics: NDArray) -> None:
        """`statistics` are the mean products, or else the mean squares."""
        weights = self._original(band)
        restored = dequantized(self.stream, self._decoder(FLOAT32))
        errors = self._rows(restored, Loading(FLOAT32), band)
        started, sums = perf_counter(), []
        errors -= weights
        largest = float(max(errors.max(), -errors.min()))
        for matrix in (weights, errors):
            columns = np.einsum("ij,ij->j", matrix, matrix, dtype=np.float64)
            if self.job.seen.products:
                output = output_power(matrix, statistics, self.stream.each)
            else:
                output = float(columns @ statistics)
            sums += [float(columns.sum()), output]
        signal, output_signal, noise, output_noise = sums
        self.stream.count(
            Tally(
                signal=signal,
                noise=noise,
                max_error=largest,
                output_signal=output_signal,
                output_noise=output_noise,
            )
        )
        self._spend(started)

    def write(self, out: Entry[Writer]) -> None:
        stream, target = self.stream, out.values
        for name, values in self.chosen.items():
            copy(values, out.parameters.get(name))
        if not self.job.fake:
            stream.map(self.codes, target)
        elif target.dtype is FLOAT64:
            restored = dequantized(stream, self._decoder(FLOAT32))
            stream.map(stream.through(restored, FLOAT64, partial(stream.call, WIDEN)), target)
        else:
            own = stream.branch()  # what it counts as saturated are no codes
            self.warnings += run_dequantize(own, self._decoder(target.dtype), out)
            stream.count(Tally(seconds=own.tally.seconds))

    def _rounder(self, band: range) -> BlockScales | StoredScales:
        inner, chosen = self.job.inner, self.chosen
        if isinstance(inner, GgmlJob):
            return BlockScales(self.codes, band, inner.op.target)
        encoding = inner.op.encoding
        if "global_scale" in chosen:
            encoding = encoding._replace(global_scale=float(chosen["global_scale"].values()))
        stored = Parameters(*(chosen[name].data for name in Parameters._fields if name in chosen))
        return StoredScales(self.codes, band, encoding, stored, inner.op.rule)

    def _decoder(self, dtype: DType) -> DequantizeJob:
        inner = self.job.inner
        parameters = {**inner.given, **self.chosen}
        held = Entry[Reader](inner.source.name, self.codes, inner.granularity, parameters)
        return DequantizePlanner(DequantizeOptions(dtype=dtype)).plan(held)

    def _original(self, band: range) -> NDArray:
        feed = self.job.inner.feed
        return self._rows(values_of(self.stream, feed), feed.loading, band)

    def _rows(self, reader: Reader, loading: Loading, band: range) -> NDArray:
        """As float32. What is not finite counts as 0."""
        start, stop = band.start * self.width, band.stop * self.width
        span = range(start - start % reader.group, min(stop + -stop % reader.group, reader.size))
        values = np.empty(len(span), np.float32)

        def load(part: range) -> None:
            data = self.stream.fetch(reader, part.start, len(part))
            with np.errstate(all="ignore"):
                loaded = loading.load(Chunk(part.start, len(part), data, data))
            loaded[~np.isfinite(loaded)] = 0
            values[part.start - span.start : part.stop - span.start] = loaded

        step = self.stream.chunk_values
        self.stream.each(cut(span, step + -step % reader.group), load)
        return values[start - span.start : stop - span.start].reshape(-1, self.width)

    def _spend(self, started: float) -> None:
        self.stream.count(Tally(seconds={"compute": perf_counter() - started}))


def _damped(importance: Reader) -> Reader:
    """GPTQ moves errors to the columns that count least, so none may count for nothing."""
    return Memory.of(np.apply_along_axis(gptq.damped, -1, importance.values()), FLOAT32)
