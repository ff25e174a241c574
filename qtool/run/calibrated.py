"""Runs quantize with a method that chooses the codes, or with the error of the layer's output.

The tensor is held in memory, and converted by matrices: a layer, or one of its experts.
The device chooses the scales. The host's CPU then chooses the codes and measures their error.
"""

from __future__ import annotations

import json
from copy import copy as shallow_copy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import IO, NamedTuple

import numpy as np

from qtool.arrays import Entry, Header, Memory, Reader, Writer, copy
from qtool.errors import InputError
from qtool.ops.base import Chunk, Loading, Op, Parameters, Tally
from qtool.ops.factor import damped, factorize
from qtool.ops.output_error import measure
from qtool.ops.products import MatrixStatistics, diagonal
from qtool.ops.rounders import BlockScales, GridVectors, Rounder, StoredScales
from qtool.plan.codes import NO_INPUT, WIDEN, CalibratedJob, CodesJob, Feed
from qtool.plan.dequantize import DequantizeJob, DequantizePlanner
from qtool.plan.ggml import GgmlJob
from qtool.plan.options import DequantizeOptions
from qtool.plan.quantize import QuantizeJob
from qtool.plan.statistics import TensorStatistics
from qtool.run.blas import one_blas_thread
from qtool.run.dequantize import dequantized, run_dequantize
from qtool.run.fitting import run_quantize
from qtool.run.ggml import run_ggml
from qtool.run.matrices import each_matrix
from qtool.run.quantize import values_of
from qtool.run.stream import Stream, cut
from qtool.types.dtype import DType, NDArray
from qtool.types.ggml import GgmlType
from qtool.types.table import FLOAT32, FLOAT64

FEW_TOKENS = (
    "fewer tokens were seen than there are inputs: the result is sound, and more text would make "
    "it better"
)


def run_calibrated(stream: Stream, job: CalibratedJob, out: Entry[Writer]) -> list[str]:
    held = HeldTensor(stream, job)
    if job.finished:
        held.load(job.finished)
    elif job.statistics:
        held.convert_all(job.statistics)
    else:
        raise InputError(f"--calibrate {job.method.name} needs a model to run, and not one tensor")
    held.write(out)
    stream.count(held.tally)
    return [text for text in dict.fromkeys(held.warnings) if text not in job.warnings]


class _Part(NamedTuple):
    """The codes and scales of a whole tensor or of one matrix, with the job that writes them."""

    job: CodesJob
    codes: Memory
    chosen: dict[str, Memory]

    def decoder(self, dtype: DType) -> DequantizeJob:
        parameters = {**self.job.given, **self.chosen}
        held = Entry[Reader](self.job.source.name, self.codes, self.job.granularity, parameters)
        return DequantizePlanner(DequantizeOptions(dtype=dtype)).plan(held)


class HeldTensor:
    """A tensor's codes and scales in memory, while its matrices are converted."""

    def __init__(self, stream: Stream, job: CalibratedJob) -> None:
        self.stream, self.job, whole = stream.branch(), job, job.whole
        self.stream.advance = lambda values: None
        self.tally = self.stream.tally
        self.codes = Memory(whole.result.values.dtype, whole.result.values.shape)
        self.chosen = {name: Memory(part.dtype, part.shape) for name, part in whole.chosen.items()}
        self.width = self.codes.shape[-1]
        self.height = self.codes.size // self.width // job.matrices
        self.warnings: list[str] = []
        self._whole, self._has_all_scales = _Part(whole, self.codes, self.chosen), False
        self._advance = stream.advance

    def original(self, number: int) -> NDArray:
        """Return a matrix as the input has it, in float32."""
        feed = self.job.whole.feed
        return self._matrix(values_of(self.stream, feed), feed.loading, number)

    def restored(self, number: int) -> NDArray:
        """Return what the codes of a matrix stand for, in float32."""
        if self.job.one_matrix:  # the other matrices may have no scales yet
            part, number = self._share(self.job.one_matrix, number), 0
        else:
            part = self._whole
        values = dequantized(self.stream, part.decoder(FLOAT32))
        return self._matrix(values, Loading(FLOAT32), number)

    def convert_all(self, statistics: TensorStatistics) -> None:
        """Convert every matrix: side by side, unless they share scales or bytes."""

        def convert(held: HeldTensor, number: int) -> None:
            weights = held.original(number)
            held.convert(number, weights, statistics.matrix(number, weights))

        def convert_apart(number: int, stream: Stream) -> HeldTensor:
            held = shallow_copy(self)  # it has the same codes and scales
            held.stream, held.tally, held.warnings = stream, stream.tally, []
            convert(held, number)
            return held

        if self.job.one_matrix is None:
            for number in range(self.job.matrices):
                convert(self, number)
            return
        sizes = [self.height * self.width] * self.job.matrices
        for held in each_matrix(self.stream, sizes, convert_apart):
            self.tally.add(held.tally)
            self.warnings += held.warnings

    @one_blas_thread()
    def convert(self, number: int, weights: NDArray, known: MatrixStatistics) -> None:
        """Choose the scales and codes of a matrix, whose original values are `weights`."""
        started, busy = perf_counter(), sum(self.tally.seconds.values())
        choose_codes, each = self.job.method.choose_codes, self.stream.each
        if not np.isfinite(weights.sum(dtype=np.float64)):
            weights = self._without_nan(weights)
        target = weights if known.target is None else known.target
        if choose_codes and known.products is not None and known.products.any():
            together = self.codes.dtype.together if isinstance(self.codes.dtype, GgmlType) else 1
            factor = factorize(known.products, np.arange(self.width), known.tokens, each, together)
            self._warn_of(known, factor.extra_damping)
            self._choose_scales(number, target, factor.pivots)
            choose_codes(target, known, factor, self._rounder(number), each)
        else:
            if choose_codes and known.products is not None:
                self.warnings.append(NO_INPUT)
            self.stream.count(Tally(saturated=self._choose_scales(number, target, known.squares)))
        if self.job.measures_error:
            restored, fitted = self.restored(number), choose_codes is not None
            self.stream.count(measure(weights, restored, known, fitted, each))
        counted = sum(self.tally.seconds.values()) - busy
        self.tally.spend("compute", max(0, perf_counter() - started - counted))

    def save(self, file: IO[bytes]) -> None:
        """Write all that `load` needs."""
        notes = json.dumps({"tally": asdict(self.tally), "warnings": self.warnings})
        arrays = {name: part.data for name, part in self.chosen.items()}
        np.savez(file, allow_pickle=False, notes=notes, codes=self.codes.data, **arrays)

    def load(self, path: Path) -> None:
        with np.load(path) as saved:
            for name, part in {"codes": self.codes, **self.chosen}.items():
                part.data[:] = saved[name]
            notes = json.loads(saved["notes"].item())
        self.tally.add(Tally(**notes["tally"]))
        self.warnings = notes["warnings"]

    def write(self, out: Entry[Writer]) -> None:
        stream, target = self.stream.branch(), out.values
        stream.advance = self._advance
        for name, values in self.chosen.items():
            copy(values, out.parameters.get(name))
        if not self.job.fake:
            stream.map(self.codes, target)
        elif target.dtype is FLOAT64:
            restored = dequantized(stream, self._whole.decoder(FLOAT32))
            stream.map(stream.through(restored, FLOAT64, partial(stream.call, WIDEN)), target)
        else:
            self.warnings += run_dequantize(stream, self._whole.decoder(target.dtype), out)
        self.tally.add(Tally(seconds=stream.tally.seconds))  # what it saturated are no codes

    def _without_nan(self, weights: NDArray) -> NDArray:
        """Return the weights with 0 in place of NaN, if `--nan zero` allows that."""
        if np.isinf(weights).any() or not self.job.whole.zero_nan:
            self._convert_whole()  # this refuses them, and names their place in the tensor
        if self.job.one_matrix:  # otherwise they are counted as the whole tensor gets its scales
            self.stream.count(Tally(nans=int(np.isnan(weights).sum())))
        return np.nan_to_num(weights)

    def _warn_of(self, known: MatrixStatistics, extra_damping: float | None) -> None:
        assert known.products is not None
        if not diagonal(known.products).all():
            self.warnings.append(
                "some inputs were always 0, so their weights got the nearest codes"
            )
        if known.tokens is not None and known.tokens < self.width:
            self.warnings.append(FEW_TOKENS)
        if extra_damping:
            self.warnings.append(f"the statistics needed a damping of {extra_damping:.0%}")

    def _choose_scales(self, number: int, weights: NDArray, importance: NDArray) -> int:
        """Give a matrix its scales and nearest codes, and return how many of those are clamped."""
        job = self.job.one_matrix
        if job is None:
            return self._convert_whole()
        values = Memory(FLOAT32, job.source.values.shape, weights.reshape(-1))
        entry = Entry[Reader](job.source.name, values)
        job = replace(
            job,
            source=entry,
            feed=Feed(entry, Loading(FLOAT32)),
            importance=Memory.of(importance, FLOAT32) if job.importance else None,
        )
        return self._run(self._share(job, number))

    def _share(self, job: CodesJob, number: int) -> _Part:
        """Return one matrix's share of the codes and scales. `job` is that for one matrix."""

        def share(whole: Memory, like: Header) -> Memory:
            start = number * like.size if like.shape else 0
            return Memory(whole.dtype, like.shape, whole.view(start, like.size))

        chosen = {name: share(self.chosen[name], like) for name, like in job.chosen.items()}
        return _Part(job, share(self.codes, job.source.values), chosen)

    def _convert_whole(self) -> int:
        """Give the whole tensor its scales and nearest codes, once."""
        if self._has_all_scales:
            return 0
        self._has_all_scales, job = True, self.job.whole
        if self.job.method.choose_codes and job.importance:
            # Errors will move to the columns that count least, so none may count for nothing.
            raised = np.apply_along_axis(damped, -1, job.importance.values())
            job = replace(job, importance=Memory.of(raised, FLOAT32))
        return self._run(self._whole._replace(job=job))

    def _run(self, part: _Part) -> int:
        job, codes, chosen = part
        own, out = self.stream.branch(), Entry[Writer](job.source.name, codes, parameters=chosen)
        if isinstance(job, GgmlJob):
            self.warnings += run_ggml(own, job, out)
        else:
            assert isinstance(job, QuantizeJob)
            self.warnings += run_quantize(own, job, out)
        self.stream.count(replace(own.tally, saturated=0))
        return own.tally.saturated

    def _rounder(self, number: int) -> Rounder:
        whole, chosen = self.job.whole, self.chosen
        rows = range(number * self.height, (number + 1) * self.height)
        common = self.codes, rows, self._call_on_host, self.stream.each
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

    def _matrix(self, reader: Reader, loading: Loading, number: int) -> NDArray:
        start, stop = (n * self.height * self.width for n in (number, number + 1))
        span = range(start - start % reader.group, min(stop + -stop % reader.group, reader.size))
        values = np.empty(len(span), np.float32)

        def load(part: range) -> None:
            data = self.stream.fetch(reader, part.start, len(part))
            with np.errstate(all="ignore"):
                loaded = loading.load(Chunk(part.start, len(part), data, data))
            values[part.start - span.start : part.stop - span.start] = loaded

        step = self.stream.chunk_values
        self.stream.each(cut(span, step + -step % reader.group), load)
        return values[start - span.start : stop - span.start].reshape(-1, self.width)
