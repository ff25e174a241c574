"""How each of the four operations computes its result under a mistake."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from qtool.arrays import Entry, Reader, Writer
from qtool.checks.mistakes import Change, other_signedness
from qtool.checks.spans import gather, read_span, within
from qtool.checks.subject import (
    STAGE_CHANGES,
    STEP,
    Number,
    Subject,
    Sums,
    Trial,
    finished,
    staged,
    truncated,
    wrapped,
)
from qtool.formats.record import Retyped
from qtool.ops.base import Chunk, Encoding, Kernel
from qtool.ops.dequantize import Dequantize
from qtool.ops.gemm import Product, Stage
from qtool.plan.cast import CastJob
from qtool.plan.dequantize import DequantizeJob
from qtool.plan.gemm import GemmJob
from qtool.plan.job import Job
from qtool.plan.quantize import QuantizeJob
from qtool.run.jobs import run_job
from qtool.run.quantize import values_of
from qtool.run.stream import Stream
from qtool.storage.disk import Region, Spool
from qtool.types.dtype import DType, NDArray
from qtool.types.table import INT32


def subject_of(stream: Stream, job: Job, spool: Spool) -> Subject:
    """Run the job again, into `spool`, and say how to compute its result under each mistake."""
    result, *chosen = (
        Region(part.dtype, part.shape, *spool.reserve(part.nbytes))
        for part in (job.result.values, *job.chosen.values())
    )
    parameters = dict(zip(job.chosen, chosen, strict=True))
    run_job(stream, job, Entry[Writer](job.result.name, result, parameters=parameters))
    axis = job.granularity.axis
    plain = Subject(
        result, source=job.source.values.dtype, channel_axis=-1 if axis is None else axis
    )
    match job:
        case GemmJob(op=Product() as product):
            return _product(stream, job, product, plain)
        case GemmJob(op=Stage() as stage):
            return _stage(job.source.values, stage, plain)
        case QuantizeJob(fake=False) if result.dtype.is_integer:
            if job.shortcut and isinstance(job.shortcut.op, Stage):
                return _requantize(job, job.shortcut.op, plain)
            return _quantize(stream, job, {**job.given, **parameters}, plain)
        case DequantizeJob(op=Dequantize() as op):
            return _dequantize(job, op, plain)
        case CastJob():
            return _cast(job, plain)
    return plain


def _stage(sums: Reader, stage: Stage, plain: Subject) -> Subject:
    def run(change: Change, span: range) -> NDArray | None:
        return staged(stage, read_span(sums, span).astype(np.int64), span, change)

    numbers = {"output_offset": Number(stage.offset, stage.target)}
    return plain._replace(trial=lambda part: run, changes=STAGE_CHANGES, numbers=numbers)


def _requantize(job: QuantizeJob, stage: Stage, plain: Subject) -> Subject:
    """Describe a requantization by an output stage, whose bias holds the input's offset."""
    right, stage = -int(stage.bias[0]), replace(stage, bias=np.zeros_like(stage.bias))

    def run(change: Change, span: range) -> NDArray | None:
        codes = _input(job.source.values, span, change).astype(np.int64)
        return staged(stage, codes - change.get("input_offset", right), span, change)

    numbers = {
        "output_offset": Number(stage.offset, stage.target),
        "input_offset": Number(right, stage.source),
    }
    changes = {"rounding", "clamp", "other_input"}
    return plain._replace(trial=lambda part: run, changes=changes, numbers=numbers)


def _product(stream: Stream, job: GemmJob, op: Product, plain: Subject) -> Subject:
    batches, bare = job.batches, replace(op, stage=None)
    assert batches

    @lru_cache(1)
    def kernel_for(matrix: int) -> Kernel:
        return stream.device.prepare(replace(bare, b=batches.b_matrix(matrix)))

    def trial(part: range) -> Trial:
        (row, matrix), rows = batches.operands_of(part.start // op.columns), len(part) // op.columns
        a, b = job.source.values.chunk(row * op.depth, rows * op.depth), batches.b_matrix(matrix)

        def multiply(kernel: Kernel, codes: NDArray) -> NDArray:
            out = np.empty(len(part), op.accumulator.storage)
            kernel(Chunk(0, out.size, codes, out))
            return out.astype(np.int64)

        sums = Sums(partial(multiply, kernel_for(matrix)), a, op.a_offset)

        def run(change: Change, span: range) -> NDArray | None:
            found = sums.under(change, slice(None))
            if change.get("transposed"):
                turned = replace(bare, b=Retyped(b.dtype, b.shape[::-1], b))
                found = multiply(replace(turned, transposed=not op.transposed).reference, a)
            if change.get("other_weights"):
                other = _Viewed(b)
                found = multiply(replace(bare, b=other).reference, a)
            if "second_offset" in change:
                row_sums = (a.astype(np.int64) - op.a_offset).reshape(rows, op.depth).sum(axis=1)
                found = found + np.outer(row_sums, op.b_offset - change["second_offset"]).ravel()
            return staged(op.stage, found[within(span, part)], span, change)

        return run

    numbers = {"input_offset": Number(op.a_offset, op.a_dtype)}
    if (op.b_offset == op.b_offset[0]).all():
        numbers["second_offset"] = Number(int(op.b_offset[0]), op.b.dtype)
    changes = {"transposed", "other_weights", "other_input", "sum_bits"}
    if op.stage:
        numbers["output_offset"] = Number(op.stage.offset, op.stage.target)
        changes |= STAGE_CHANGES
    rows = max(1, 4 * STEP // max(op.depth, op.columns))
    if batches.rows * op.columns < plain.result.size:  # a part stays within one batch
        rows = next(n for n in range(min(rows, batches.rows), 0, -1) if batches.rows % n == 0)
    return plain._replace(trial=trial, changes=changes, numbers=numbers, step=rows * op.columns)


class _Viewed(Reader):
    """The same bits, with the other signedness."""

    def __init__(self, stored: Reader) -> None:
        super().__init__(other_signedness(stored.dtype), stored.shape)
        self._stored = stored

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        return self._stored.chunk(start, count).view(self.dtype.storage)


def _quantize(
    stream: Stream, job: QuantizeJob, given: Mapping[str, Reader], plain: Subject
) -> Subject:
    source, encoding, rule = job.op.source, job.op.encoding, job.op.rule
    values, limits = values_of(stream, job.feed), (encoding.lowest, encoding.dtype.highest)
    unclamped = encoding._replace(dtype=INT32, narrow=False)

    def run(change: Change, span: range) -> NDArray | None:
        x = _input(values, span, change).astype(np.float32)
        if source.dtype.quantized:
            x = (x - change.get("input_offset", source.offset)) * np.float32(source.scale)
        scale, right = _parameters(encoding, given, span, change)
        offset = np.float32(change.get("output_offset", right * change.get("offsets", 1)))
        codes: NDArray | None = rule.codes(x, scale, np.asarray(offset), unclamped)[0]
        if "rounding" in change:
            real = x * (1 / scale) if rule.reciprocal else x / scale
            codes = truncated(np.nan_to_num(real), np.asarray(offset), change["rounding"])
        return None if codes is None else finished(codes, encoding.dtype, limits, None, change)

    changes, numbers = {"rounding", "clamp", "first_scale"}, {}
    if (offset := _one_offset(encoding, given)) is None:
        changes.add("offsets")
    else:
        numbers["output_offset"] = Number(offset, encoding.dtype)
    if source.dtype.is_integer:
        numbers["input_offset"] = Number(source.offset, source.dtype)
        changes.add("other_input")
    return plain._replace(trial=lambda part: run, changes=changes, numbers=numbers)


def _dequantize(job: DequantizeJob, op: Dequantize, plain: Subject) -> Subject:
    def run(change: Change, span: range) -> NDArray:
        codes = _input(job.source.values, span, change).astype(np.float32)
        scale, right = _parameters(op.encoding, job.given, span, change)
        offset = np.float32(change.get("input_offset", right * change.get("input_offsets", 1)))
        real = codes * scale - offset * scale if op.distribute else (codes - offset) * scale
        return op.target.as_float.round(real)

    changes, numbers, codes = {"first_scale"}, {}, op.encoding.dtype
    if codes.is_integer:
        offset = _one_offset(op.encoding, job.given)
        changes |= {"other_input", "input_offsets"} if offset is None else {"other_input"}
        numbers = {} if offset is None else {"input_offset": Number(offset, codes)}
    return plain._replace(trial=lambda part: run, changes=changes, numbers=numbers)


def _cast(job: CastJob, plain: Subject) -> Subject:
    op, target = job.op, job.op.target

    def run(change: Change, span: range) -> NDArray | None:
        x = _input(job.source.values, span, change)
        if "rounding" in change:
            return _cut(x.astype(np.float64), target, change["rounding"])
        if change.get("clamp") not in (None, "none"):
            return None
        source = other_signedness(op.source) if change.get("other_input") else op.source
        out = np.empty(target.length(x.size), target.storage)
        if "clamp" in change and source.is_float and target.is_integer:
            wide = np.empty(x.size, np.int32)
            replace(op, target=INT32).reference(Chunk(0, x.size, source.encode(x), wide))
            return wrapped(wide, target)
        changed = replace(op, source=source, wrap=op.wrap or "clamp" in change)
        changed.reference(Chunk(0, x.size, source.encode(x), out))
        return target.decode(out, x.size)

    changes = {"clamp", "other_input" if op.source.is_integer else "rounding"}
    return plain._replace(trial=lambda part: run, changes=changes)


def _cut(x: NDArray, target: DType, rounding: str) -> NDArray | None:
    """Cut floats to the precision of `target`: their lower bits are dropped, not rounded."""
    step: NDArray | float = 1.0
    if target.is_float and target.lowest < 0:
        element = target.as_float
        exponent = np.maximum(np.frexp(x)[1] - 1, element.min_exponent) - element.mantissa_bits
        step = np.ldexp(1.0, exponent)
    if (steps := truncated(x / step, 0, rounding)) is None:
        return None
    kept = target.is_float & ~np.isfinite(x)
    return np.where(kept, x, np.clip(steps * step, target.lowest, target.highest))


def _input(values: Reader, span: range, change: Change) -> NDArray:
    found = read_span(values, span)
    return wrapped(found, other_signedness(values.dtype)) if change.get("other_input") else found


def _parameters(
    encoding: Encoding, given: Mapping[str, Reader], span: range, change: Change
) -> tuple[NDArray, NDArray]:
    """Return the float32 scale and offset of each value."""
    blocks = encoding.grid.block_of(np.arange(span.start, span.stop))
    scale = gather(given["scale"], np.zeros_like(blocks) if change.get("first_scale") else blocks)
    offset = gather(given["offset"], blocks) if encoding.offset is None else encoding.offset
    return encoding.effective(scale), np.asarray(offset, np.float32)


def _one_offset(encoding: Encoding, given: Mapping[str, Reader]) -> int | None:
    if encoding.offset is not None:
        return int(encoding.offset)
    return int(given["offset"].values().item()) if given["offset"].size == 1 else None
