"""Runs quantize to ggml's types."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np

from qtool.arrays import Entry, Header, Reader, Writer, position
from qtool.errors import InputError
from qtool.ops.base import Chunk, Op, Parameters
from qtool.ops.ggml import LEAST_IMPORTANCE, MOST_IMPORTANCE
from qtool.plan.ggml import GgmlJob
from qtool.run.dequantize import overflow_warnings
from qtool.run.quantize import nan_error, values_of
from qtool.run.stream import Stream, cut
from qtool.types.dtype import NDArray
from qtool.types.table import FLOAT32, FLOAT64


def run_ggml(stream: Stream, job: GgmlJob, out: Entry[Writer]) -> list[str]:
    values, dtype = values_of(stream, job.feed), job.op.target
    if not values.size:
        return []
    width, importance = values.shape[-1], job.importance
    # The values that share a row of the importance: an expert's, or all.
    span = values.size * width // importance.size if importance else values.size
    importance_of = lru_cache(stream.threads)(partial(_importance_row, importance, width))
    first_nans: list[int] = []
    peaks: list[tuple[float, int]] = []  # of each chunk with an unfit block: -magnitude, and where
    overflows: list[int] = []

    def encode(chunk: Chunk) -> None:
        given = importance_of(chunk.start // span)
        tally = stream.count(stream.call(job.op, chunk._replace(given=given)))
        if tally.nans and not job.zero_nan:
            first_nans.append(chunk.start + int(np.isnan(_decoded(values, chunk)).argmax()))
        elif tally.unfit:
            magnitudes = np.abs(_decoded(values, chunk))
            index = int(np.nanargmax(magnitudes))
            peaks.append((-float(magnitudes[index]), chunk.start + index))

    def restore(op: Op, chunk: Chunk) -> None:
        overflows.append(stream.call(op, chunk).saturated)

    result = stream.through(values, dtype, encode)
    restored = (FLOAT32, FLOAT64) if out.values.dtype is FLOAT64 else (out.values.dtype,)
    for op, target in zip(job.restore, restored, strict=False):
        result = stream.through(result, target, partial(restore, op))
    # With `fake` the blocks need a buffer, which keeps the chunks small.
    step = stream.step(values, Header(dtype, values.shape) if job.restore else out.values)
    if importance:
        step = max(step - step % width, width)
    stream.map(result, out.values, _chunks(values.size, span, step))

    if first_nans:
        raise nan_error(stream.tally.nans, position(min(first_nans), values.shape))
    if peaks:
        magnitude, index = min(peaks)
        raise InputError(
            f"{dtype} is too narrow for {stream.tally.unfit} of its blocks: the values "
            f"reach {-magnitude:g}, at {position(index, values.shape)}. "
            "Mend the input, or leave the tensor as it is with --skip"
        )
    return overflow_warnings(sum(overflows), out.values.dtype)


def _chunks(size: int, span: int, step: int) -> Iterator[range]:
    for first in range(0, size, span):
        yield from cut(range(first, first + span), step)


def _decoded(values: Reader, chunk: Chunk) -> NDArray:
    return values.dtype.decode(chunk.data, chunk.count)


def _importance_row(importance: Reader | None, width: int, index: int) -> Parameters | None:
    if importance is None:
        return None
    with np.errstate(over="ignore"):
        row = importance.dtype.decode(importance.chunk(index * width, width), width).astype("f4")
    if (wrong := np.flatnonzero(~((row >= 0) & (row <= MOST_IMPORTANCE)))).size:
        place = position(index * width + int(wrong[0]), importance.shape)
        raise InputError(
            f"the importance is {row[wrong[0]]:g} at {place}, and must be from 0 to "
            f"{MOST_IMPORTANCE:g}: measure it again"
        )
    if row.max() < LEAST_IMPORTANCE:  # with zeros, the search would take any scale for as good as 0
        row = row / row.max() if row.any() else np.ones_like(row)
    return Parameters(row)
