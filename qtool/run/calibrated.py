"""Runs quantize with a method that chooses the codes, or with the error of the layer's output.

The tensor is held in memory, and converted by matrices: a layer, or one of its experts.
The device chooses the scales. The host's CPU then chooses the codes and measures their error.
"""

from __future__ import annotations

from dataclasses import replace
from time import perf_counter

import numpy as np

from qtool.arrays import Entry, Memory, Reader, Writer
from qtool.errors import InputError
from qtool.ops.base import Chunk, Loading, Op, Parameters, Tally
from qtool.ops.factor import factorize
from qtool.ops.output_error import measure
from qtool.ops.products import MatrixStatistics, diagonal
from qtool.ops.rounders import BlockScales, GridVectors, Rounder, StoredScales
from qtool.plan.codes import NO_INPUT, CalibratedJob, Feed
from qtool.plan.ggml import GgmlJob
from qtool.plan.quantize import QuantizeJob
from qtool.plan.statistics import TensorStatistics
from qtool.run.blas import one_blas_thread
from qtool.run.dequantize import dequantized
from qtool.run.held import HeldTensor
from qtool.run.matrices import each_matrix
from qtool.run.quantize import values_of
from qtool.run.stream import Stream, cut
from qtool.types.dtype import NDArray
from qtool.types.ggml import GgmlType
from qtool.types.table import FLOAT32

FEW_TOKENS = (
    "fewer tokens were seen than there are inputs: the result is sound, and more text would make "
    "it better"
)


def run_calibrated(stream: Stream, job: CalibratedJob, out: Entry[Writer]) -> list[str]:
    held = HeldTensor(stream, job)
    if job.finished:
        held.load(job.finished)
    elif job.statistics:
        _convert_all(held, job.statistics)
    else:
        raise InputError(f"--calibrate {job.method.name} needs a model to run, and not one tensor")
    held.write(out)
    stream.count(held.tally)
    return [text for text in dict.fromkeys(held.warnings) if text not in job.warnings]


def _convert_all(held: HeldTensor, statistics: TensorStatistics) -> None:
    """Convert every matrix: side by side, unless they share scales or bytes."""

    def convert(number: int, stream: Stream) -> Matrix:
        matrix = Matrix(held, number, stream)
        weights = matrix.original()
        matrix.convert(weights, statistics.matrix(number, weights))
        return matrix

    if held.job.one_matrix:
        sizes = [held.height * held.width] * held.job.matrices
        matrices = each_matrix(held.stream, sizes, convert)
    else:
        matrices = [convert(number, held.stream.branch()) for number in range(held.job.matrices)]
    for matrix in matrices:
        matrix.finish()


class Matrix:
    """One matrix of a held tensor, with its own branch of the stream and its own warnings."""

    def __init__(self, held: HeldTensor, number: int, stream: Stream) -> None:
        self.held, self.job, self.number, self.stream = held, held.job, number, stream
        self.warnings: list[str] = []

    def original(self) -> NDArray:
        """Return the matrix as the input has it, in float32."""
        feed = self.job.whole.feed
        return self._read(values_of(self.stream, feed), feed.loading, self.number)

    def restored(self) -> NDArray:
        """Return what its codes stand for, in float32."""
        if self.job.one_matrix:  # the other matrices may have no scales yet
            codes, number = self.held.share_of(self.job.one_matrix, self.number), 0
        else:
            codes, number = self.held.whole, self.number
        values = dequantized(self.stream, codes.decoder(FLOAT32))
        return self._read(values, Loading(FLOAT32), number)

    @one_blas_thread()
    def convert(self, weights: NDArray, known: MatrixStatistics) -> None:
        """Choose its scales and codes. `weights` are its original values."""
        tally, dtype = self.stream.tally, self.held.codes.dtype
        started, busy = perf_counter(), sum(tally.seconds.values())
        choose_codes, each = self.job.method.choose_codes, self.stream.each
        if not np.isfinite(weights.sum(dtype=np.float64)):
            weights = self._without_nan(weights)
        target = weights if known.target is None else known.target
        if choose_codes and known.products is not None and known.products.any():
            together = dtype.together if isinstance(dtype, GgmlType) else 1
            columns = np.arange(self.held.width)
            factor = factorize(known.products, columns, known.tokens, each, together)
            self._warn_of(known, factor.extra_damping)
            self._choose_scales(target, factor.pivots)
            choose_codes(target, known, factor, self._rounder(), each)
        else:
            if choose_codes and known.products is not None:
                self.warnings.append(NO_INPUT)
            self.stream.count(Tally(saturated=self._choose_scales(target, known.squares)))
        if self.job.measures_error:
            restored, fitted = self.restored(), choose_codes is not None
            self.stream.count(measure(weights, restored, known, fitted, each))
        counted = sum(tally.seconds.values()) - busy
        tally.spend("compute", max(0, perf_counter() - started - counted))

    def finish(self) -> None:
        """Hand the counts and the warnings to the tensor."""
        self.held.tally.add(self.stream.tally)
        self.held.warnings += self.warnings

    def _without_nan(self, weights: NDArray) -> NDArray:
        """Return the weights with 0 in place of NaN, if `--nan zero` allows that."""
        if np.isinf(weights).any() or not self.job.whole.zero_nan:
            # This refuses them, and names their place in the tensor.
            self.held.whole.fill(self.stream, self.warnings)
        if self.job.one_matrix:  # otherwise they are counted as the whole tensor gets its scales
            self.stream.count(Tally(nans=int(np.isnan(weights).sum())))
        return np.nan_to_num(weights)

    def _warn_of(self, known: MatrixStatistics, extra_damping: float | None) -> None:
        assert known.products is not None
        if not diagonal(known.products).all():
            self.warnings.append(
                "some inputs were always 0, so their weights got the nearest codes"
            )
        if known.tokens is not None and known.tokens < self.held.width:
            self.warnings.append(FEW_TOKENS)
        if extra_damping:
            self.warnings.append(f"the statistics needed a damping of {extra_damping:.0%}")

    def _choose_scales(self, weights: NDArray, importance: NDArray) -> int:
        """Give it its scales and nearest codes, and return how many of those are clamped."""
        job = self.job.one_matrix
        if job is None:
            return self.held.fill_once(self.stream, self.warnings)
        values = Memory(FLOAT32, job.source.values.shape, weights.reshape(-1))
        entry = Entry[Reader](job.source.name, values)
        job = replace(
            job,
            source=entry,
            feed=Feed(entry, Loading(FLOAT32)),
            importance=Memory.of(importance, FLOAT32) if job.importance else None,
        )
        return self.held.share_of(job, self.number).fill(self.stream, self.warnings)

    def _rounder(self) -> Rounder:
        whole, chosen, height = self.job.whole, self.held.chosen, self.held.height
        rows = range(self.number * height, (self.number + 1) * height)
        common = self.held.codes, rows, self._call_on_host, self.stream.each
        if isinstance(whole, GgmlJob):
            rounder = GridVectors if whole.op.target.together > 1 else BlockScales
            return rounder(*common, whole.op.target)
        assert isinstance(whole, QuantizeJob)
        encoding = whole.op.encoding
        if "global_scale" in chosen:
            encoding = encoding._replace(global_scale=float(chosen["global_scale"].values()))
        stored = Parameters(*(chosen[name].data for name in Parameters._fields if name in chosen))
        return StoredScales(*common, encoding, stored, whole.op.rule)

    def _call_on_host(self, op: Op, chunk: Chunk) -> None:
        self.stream.count(self.stream.host_kernel(op)(chunk))

    def _read(self, reader: Reader, loading: Loading, number: int) -> NDArray:
        height, width = self.held.height, self.held.width
        start, stop = (n * height * width for n in (number, number + 1))
        span = range(start - start % reader.group, min(stop + -stop % reader.group, reader.size))
        values = np.empty(len(span), np.float32)

        def load(part: range) -> None:
            data = self.stream.fetch(reader, part.start, len(part))
            with np.errstate(all="ignore"):
                loaded = loading.load(Chunk(part.start, len(part), data, data))
            values[part.start - span.start : part.stop - span.start] = loaded

        step = self.stream.chunk_values
        self.stream.each(cut(span, step + -step % reader.group), load)
        return values[start - span.start : stop - span.start].reshape(-1, width)
