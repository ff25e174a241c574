"""Writes the codes of a quantize job, or with `fake` the values that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np

from qtool.arrays import Header, Reader, Writer, position
from qtool.errors import InputError
from qtool.ops.base import Chunk, Tally
from qtool.ops.dequantize import Dequantize
from qtool.ops.quantize import Quantize
from qtool.plan.codes import WIDEN, Feed
from qtool.plan.quantize import QuantizeJob
from qtool.run.dequantize import call_given, dequantized, overflow_warnings
from qtool.run.stream import Stream
from qtool.types.table import FLOAT32, FLOAT64

# Calls a kernel on a chunk, with the parameters of its blocks.
Call = Callable[[Quantize | Dequantize, Chunk], Tally]


def values_of(stream: Stream, feed: Feed) -> Reader:
    return dequantized(stream, feed.decoder) if feed.decoder else feed.entry.values


def nan_error(count: int, first: list[int]) -> InputError:
    return InputError(f"{count} NaN, the first at {first}; --nan zero gives NaN the code of 0.0")


class Coder:
    """One job's pass that writes its result, and what that pass finds."""

    def __init__(self, stream: Stream, job: QuantizeJob, out: Writer) -> None:
        self.stream, self.job, self.out = stream, job, out
        self.values = values_of(stream, job.feed)
        # With `fake` the codes need a buffer, which keeps the chunks small.
        self._codes = Header(job.op.encoding.dtype, out.shape) if job.fake else out
        self.step = stream.step(self.values, self._codes)
        self._first_nans: list[int] = []
        self._overflows: list[int] = []

    def write_given(self, op: Quantize, given: Mapping[str, Reader], span: range) -> None:
        """Quantize the values of `span` with parameters that are known."""
        call = partial(call_given, self.stream, given=given)
        self.write(op, call, self.stream.parts(span, self.values, self._codes))

    def write(self, op: Quantize, call: Call, parts: Iterable[range]) -> None:
        stream, job = self.stream, self.job

        def encode(chunk: Chunk) -> None:
            if job.shortcut:
                tally = stream.call(job.shortcut.op, chunk._replace(given=job.shortcut.given))
            else:
                tally = call(op, chunk)
            if stream.count(tally).nans and not job.zero_nan:
                with np.errstate(all="ignore"):
                    nans = np.isnan(op.source.load(chunk))
                self._first_nans.append(chunk.start + int(np.argmax(nans)))

        result = stream.through(self.values, op.encoding.dtype, encode)
        if job.fake:  # float64 is reached through float32
            back = Dequantize(op.encoding, FLOAT32 if self.out.dtype is FLOAT64 else self.out.dtype)
            count = self._overflows.append
            result = stream.through(result, back.target, lambda c: count(call(back, c).saturated))
        if self.out.dtype is FLOAT64:
            result = stream.through(result, FLOAT64, partial(stream.call, WIDEN))
        stream.map(result, self.out, parts)

    def conclude(self) -> list[str]:
        """Return the warnings, or raise the error for NaN, now that all of them are counted."""
        job, tally = self.job, self.stream.tally
        if self._first_nans:
            raise nan_error(tally.nans, position(min(self._first_nans), self.values.shape))
        encoding, warnings = job.op.encoding, []
        if tally.subnormal:
            warnings.append(f"{tally.subnormal} scales are subnormal as {encoding.scale_dtype}")
        fit = job.op.fit
        clamps_on_purpose = encoding.dtype.block_size or (fit and (fit.searches or fit.signed))
        if tally.saturated * 100 > self.values.size and not clamps_on_purpose:
            warnings.append(f"over 1% of the values were clamped to the range of {encoding.dtype}")
        return warnings + overflow_warnings(sum(self._overflows), self.out.dtype)
