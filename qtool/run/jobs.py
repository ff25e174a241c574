"""Carries a plan out. The sequence is the same for arrays and for files."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from time import perf_counter
from typing import Any, NamedTuple

from qtool.arrays import Entry, Writer, copy
from qtool.errors import about
from qtool.ops.base import Tally
from qtool.plan.cast import CastJob
from qtool.plan.codes import CalibratedJob
from qtool.plan.dequantize import DequantizeJob
from qtool.plan.gemm import GemmJob
from qtool.plan.ggml import GgmlJob
from qtool.plan.job import Job, Plan
from qtool.plan.quantize import QuantizeJob
from qtool.run.blas import one_blas_thread
from qtool.run.calibrated import run_calibrated
from qtool.run.cast import run_cast
from qtool.run.dequantize import run_dequantize
from qtool.run.fitting import reads_once, run_quantize
from qtool.run.gemm import run_gemm
from qtool.run.ggml import run_ggml
from qtool.run.stream import Stream


def run_copy(stream: Stream, job: Job, out: Entry[Writer]) -> list[str]:
    stream.map(job.source.values, out.values)
    return []


# For each kind of job, the function that writes its values and chosen parameters, and returns its
# warnings.
RUNNERS: dict[type[Job], Callable[[Stream, Any, Entry[Writer]], list[str]]] = {
    Job: run_copy,
    CastJob: run_cast,
    DequantizeJob: run_dequantize,
    QuantizeJob: run_quantize,
    GgmlJob: run_ggml,
    CalibratedJob: run_calibrated,
    GemmJob: run_gemm,
}
TINY_VALUES = 1 << 15


class Outcome(NamedTuple):
    """What became of a job."""

    job: Job
    tally: Tally
    seconds: float = 0.0
    warnings: tuple[str, ...] = ()  # beside those of the job

    @property
    def has_output(self) -> bool:
        """Whether the error of the layer's output is known."""
        return self.tally.output_signal > 0

    @property
    def sqnr_db(self) -> float | None:
        """The figure to judge by: the output's where it is known, and else the weights'."""
        return self.tally.output_sqnr_db if self.has_output else self.tally.sqnr_db

    @property
    def failure(self) -> str | None:
        """Why the result fails `--min-sqnr`, if it does."""
        least = self.job.min_sqnr
        if least is None or (sqnr := self.sqnr_db) is None or sqnr >= least:
            return None
        figure = "output SQNR" if self.has_output else "SQNR"
        return f"{figure} {sqnr:.2f} dB is below --min-sqnr {least:g}"


def not_run(plan: Plan) -> list[Outcome]:
    nothing = Tally()
    return [Outcome(job, nothing) for job in plan.jobs]


def check_support(stream: Stream, plan: Plan) -> None:
    """Have the device refuse what it cannot do, before any output is opened."""
    first: dict[int, Job] = {}  # tensors of one shape share their ops
    for job in plan.jobs:
        if first.setdefault(id(job.ops), job) is job:
            with about(plan.subject(job.source.name)):
                for op in job.ops:
                    stream.kernel(op)


def rereads(stream: Stream, job: Job) -> bool:
    """Tell whether the job reads its values twice or out of order, which a pipe forbids."""
    if job.on_host:
        return True
    if isinstance(job, QuantizeJob) and job.chosen:
        return "global_scale" in job.chosen or not reads_once(stream, job)
    return isinstance(job, GemmJob) and bool(job.batches and job.batches.repeats_a)


def run_plan(
    stream: Stream, plan: Plan, writers: Callable[[Job], Entry[Writer] | None]
) -> list[Outcome]:
    """Run the jobs. Large tensors take all threads in turn, and small ones a thread each.

    Tiny ones stay on this thread: their work is mostly Python's, which threads only fight over.
    A job that is given no writers is passed over.
    """
    outcomes = not_run(plan)

    def run(index: int, threads: int) -> None:
        job = plan.jobs[index]
        if out := writers(job):
            with about(plan.subject(job.source.name)):
                outcomes[index] = run_job(stream, job, out, threads)

    sizes = [job.result.values.size for job in plan.jobs]
    share = min(sum(sizes) // (8 * stream.threads), 32 * stream.chunk_values)
    tiny, small = min(TINY_VALUES, stream.chunk_values // 8), []
    for index, size in enumerate(sizes):
        if size > max(stream.chunk_values, share) or len(sizes) == 1:
            run(index, stream.threads)
        elif size <= tiny:
            run(index, 1)
        else:
            small.append(index)
    uses_blas = any(plan.jobs[index].on_host for index in small)
    with one_blas_thread() if uses_blas else nullcontext():
        stream.each(small, lambda index: run(index, 1))
    return outcomes


def run_job(stream: Stream, job: Job, out: Entry[Writer], threads: int | None = None) -> Outcome:
    started, own = perf_counter(), stream.branch(threads)
    for name, reader in job.given.items():
        copy(reader, out.parameters.get(name))
    warnings = RUNNERS[type(job)](own, job, out)
    return Outcome(job, own.tally, perf_counter() - started, tuple(warnings))
