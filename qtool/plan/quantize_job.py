"""Runs quantize with given scales, and has what a job that chooses them needs too."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from qtool.arrays import Entry, Header, Memory, Reader, Writer
from qtool.errors import InputError
from qtool.ops.base import Chunk, Encoding, Loading, Parameters, Tally
from qtool.ops.cast import Cast
from qtool.ops.dequantize import Dequantize
from qtool.ops.gemm import Stage
from qtool.ops.quantize import Quantize
from qtool.ops.runtimes import Requantize
from qtool.plan import parameters, requantize
from qtool.plan.dequantize import DequantizeJob, overflow_warnings
from qtool.plan.job import Job, copy, position
from qtool.run.stream import Computed, Stream, cut
from qtool.types.grid import Granularity
from qtool.types.table import FLOAT32, FLOAT64

WIDEN = Cast(FLOAT32, FLOAT64)


class Settings(NamedTuple):
    zero_nan: bool
    fake: bool
    min_sqnr: float | None


class Feed:
    """A tensor as a quantize kernel reads it. Codes with many scales are dequantized on the way."""

    def __init__(self, entry: Entry[Reader], decoder: DequantizeJob | None = None) -> None:
        self.values, self.source = entry.values, Loading(entry.values.dtype)
        self.warnings = decoder.warnings if decoder else []
        self.decoder = decoder
        if decoder and decoder.scale.shape == () and not entry.values.dtype.block_size:
            scale, offset = float(decoder.scale.values()), int(decoder.offset.values())
            self.source, self.decoder = Loading(entry.values.dtype, scale, offset), None
        elif decoder:
            self.source = Loading(FLOAT32)

    def reader(self, stream: Stream) -> Reader:
        return self.decoder.reader(stream) if self.decoder else self.values


class QuantizeJob(Job):
    clamps_on_purpose = False

    def __init__(
        self,
        source: Entry[Reader],
        grain: Granularity,
        feed: Feed,
        op: Quantize,
        settings: Settings,
        scale: Header,
        offset: Header,
    ) -> None:
        codes, shape = op.encoding.dtype, source.values.shape
        self.stored = {"scale": scale} | ({"offset": offset} if codes.is_integer else {})
        result = Entry(source.name, Header(codes, shape), grain, self.stored)
        restored = source.values.dtype if source.values.dtype.is_wide_float else FLOAT32
        super().__init__(
            source, Entry(source.name, Header(restored, shape)) if settings.fake else result
        )
        self.feed, self.op, self.settings = feed, op, settings
        self.measures_error, self.min_sqnr = op.stats, settings.min_sqnr
        self.warnings += feed.warnings
        self.ops = [op, *(feed.decoder.ops if feed.decoder else [])]
        if settings.fake:
            self.ops += [self._restorer(op.encoding), *[WIDEN] * (restored is FLOAT64)]
            self.applied, self.granularity = self.stored, grain
        self._special: tuple[Quantize | Stage, Reader | None] | None = None
        self._lock = threading.Lock()
        self._first_nan = source.values.size
        self._overflowed = 0

    def requantize_as(self, kind: Requantize) -> None:
        """Replace "dequantize, then quantize" by a runtime's shortcut."""
        given = self.stored["scale"]
        assert isinstance(given, Reader)
        arguments = kind, self.op.source, self.op.encoding, float(given.values())
        if kind.startswith("acl"):
            op, ratio = requantize.compute_library(*arguments, self.op.rule)
            self._special = op, Memory.of(ratio, FLOAT32)
        else:
            self._special = requantize.fixed_point_stage(*arguments), None
        self.ops[0] = self._special[0]

    def rule(self) -> object:
        return repr(self.ops[0])

    def run(self, stream: Stream, out: Entry[Writer]) -> Tally:
        scale, offset = self.stored["scale"], self.stored.get("offset")
        assert isinstance(scale, Reader) and isinstance(offset, Reader | None)
        for name, given in (("scale", scale), ("offset", offset)):
            if given:
                copy(given, out.parameters.get(name))

        def attach(chunk: Chunk) -> Chunk:
            return parameters.attach(chunk, self.op.encoding, scale, offset)

        return self.conclude(self.convert(stream, out.values, self.op, attach))

    def convert(
        self,
        stream: Stream,
        out: Writer,
        op: Quantize,
        attach: Callable[[Chunk], Chunk],
        runs: Iterable[range] | None = None,
        after: Callable[[Chunk, Tally], None] = lambda chunk, tally: None,
    ) -> Tally:
        """Quantize the runs. `attach` gives a chunk its parameters, and `after` sees the result."""

        def compute(chunk: Chunk) -> None:
            coded = chunk = attach(chunk)
            if self.settings.fake:
                coded = chunk._replace(out=stream.buffer("codes", op.encoding.dtype, chunk.count))
            if self._special:
                special, scale = self._special
                tally = stream.call(
                    special, coded._replace(given=Parameters(scale.chunk(0, 1)) if scale else None)
                )
            else:
                tally = stream.call(op, coded)
            after(coded, tally)
            if tally.nans and not self.settings.zero_nan:
                self.find_nan(chunk)
            if self.settings.fake:
                self._restore(
                    stream,
                    op.encoding,
                    chunk._replace(data=coded.out, given=chunk.chosen or chunk.given),
                )

        if runs is None and self.settings.fake:
            runs = cut(range(out.size), stream.chunk_values)
        return stream.map(Computed(stream, self.feed.reader(stream), out.dtype, compute), out, runs)

    def find_nan(self, chunk: Chunk) -> None:
        with self._lock, np.errstate(all="ignore"):
            if chunk.start < self._first_nan:
                first = int(np.argmax(np.isnan(self.op.source.load(chunk))))
                self._first_nan = chunk.start + first

    def conclude(self, tally: Tally) -> Tally:
        values = self.source.values
        if tally.nans and not self.settings.zero_nan:
            raise InputError(
                f"{tally.nans} NaN, the first at {position(self._first_nan, values.shape)}; "
                "--nan zero gives NaN the code of 0.0"
            )
        if tally.saturated * 100 > values.size and not self.clamps_on_purpose:
            dtype = self.op.encoding.dtype
            self.warnings.append(f"over 1% of the values were clamped to the range of {dtype}")
        self.warnings += overflow_warnings(self._overflowed, self.result.values.dtype)
        return tally

    def _restorer(self, encoding: Encoding) -> Dequantize:
        dtype = self.result.values.dtype
        return Dequantize(encoding, FLOAT32 if dtype is FLOAT64 else dtype)

    def _restore(self, stream: Stream, encoding: Encoding, chunk: Chunk) -> None:
        widen = self.result.values.dtype is FLOAT64
        out = stream.buffer("restored", FLOAT32, chunk.count) if widen else chunk.out
        tally = stream.call(self._restorer(encoding), chunk._replace(out=out), counted=False)
        with self._lock:
            self._overflowed += tally.saturated
        if widen:
            stream.call(WIDEN, Chunk(chunk.start, chunk.count, out, chunk.out), counted=False)
