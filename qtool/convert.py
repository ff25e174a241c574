"""One run of an operation, from files to a file: plan all, check all, then write."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from time import perf_counter
from typing import Any, NamedTuple

from qtool import formats
from qtool.devices import open_device
from qtool.errors import CheckError, InputError
from qtool.files import Files
from qtool.formats.base import Input, Output, Writers
from qtool.layouts import Layout
from qtool.plan.job import Job, about
from qtool.plan.select import Selection
from qtool.report.run import Outcome, run_report
from qtool.run.stream import Stream

Progress = Callable[[int], AbstractContextManager[Callable[[int], None]]]

OUTPUT_WORDS = {
    "quantize": "quantized",
    "dequantize": "dequantized",
    "cast": "cast",
    "requantize-gemm": "requantized",
}


class Request(NamedTuple):
    op: str
    output: str | None
    force: bool
    bare: bool
    device: str | None
    threads: int | None
    expect: str | None
    dry_run: bool
    started: float  # by perf_counter


def convert(
    request: Request,
    files: Files,
    source: Input,
    selection: Selection,
    layout: Layout,
    progress: Progress,
) -> dict[str, Any]:
    """Run, and return the report. Checks that fail are listed in it, under "failures"."""
    target = target_of(request, source)
    warnings: list[str] = []
    jobs = _plan(source, selection, warnings)
    device, notice = open_device(request.device)
    stream = Stream(device, request.threads)
    piped = any(job.source.values.sequential for job in jobs.values())
    if piped and (request.expect or any(job.rereads(stream) for job in jobs.values())):
        source.spool()
        jobs = _plan(source, selection, [])
    for job in jobs.values():
        with about(_subject(source, job)):
            for op in job.ops:
                stream.kernel(op)

    outcomes = [Outcome(job) for job in jobs.values()]
    if formats.is_container(target, source):
        outcomes += [
            Outcome(Job(e), copied=True) for n, e in source.entries.items() if n not in jobs
        ]
    results = {outcome.job.result.name: outcome.job.result for outcome in outcomes}
    planned = [results[name] for name in source.entries if name in results]
    output = Output(target, planned, source, tuple(files.inputs), request.force, request.bare)
    output = layout.arrange(output)
    _check_parameters_survive(output, list(jobs.values()))
    formats.check_output(output)
    warnings += filter(None, (notice, formats.left_out(output)))
    if source.codes_warning and any(entry.parameters for entry in output.entries):
        warnings.append(source.codes_warning)
    own = formats.table.BY_SUFFIX.get(source.suffix)
    if formats.is_container(target, source) and (
        formats.table.BY_SUFFIX.get(formats.foreign.suffix_of(target), own) is own
    ):
        warnings += source.cautions(output.entries)
    expectation = None
    if request.expect:
        from qtool.checks.expect import Expectation

        expectation = Expectation(files, request.expect, list(jobs.values()))

    setup = perf_counter() - request.started
    if not request.dry_run:
        with suppress(CheckError), progress(sum(e.values.size for e in planned)) as advance:
            stream.advance = advance
            with formats.create_output(output) as stored:
                _run(stream, source, outcomes, layout, stored)
                for opened in files.inputs:
                    opened.finish()
                if any(outcome.failure for outcome in outcomes):
                    raise CheckError
    report = run_report(request.op, stream, output, outcomes, warnings, request.dry_run)
    if expectation and not request.dry_run:
        planners = selection.assign(source, [])
        report["expect"] = expectation.check(planners, lambda: Stream(device, request.threads))
    report["seconds"] |= {"setup": setup, "total": perf_counter() - request.started}
    return report


def target_of(request: Request, source: Input) -> str:
    if request.output is not None:
        return request.output
    if request.expect:
        return os.devnull
    return formats.default_output(source, OUTPUT_WORDS[request.op])


def _plan(source: Input, selection: Selection, warnings: list[str]) -> dict[str, Job]:
    jobs = {}
    for name, planner in selection.assign(source, warnings).items():
        with about(_subject(source, Job(source.entries[name]))):
            jobs[name] = planner.plan(source.entries[name])
    return jobs


def _subject(source: Input, job: Job) -> str:
    return f"{source.label}: tensor {job.source.name!r}" if source.container else source.label


def _check_parameters_survive(output: Output, jobs: list[Job]) -> None:
    if not formats.keeps_parameters(output.target, output.source, output.bare):
        for job in jobs:
            scale = job.result.parameters.get("scale")
            if job.chooses_scales and scale and (scale.shape or len(job.result.parameters) > 2):
                raise InputError(
                    f"{output.target} would hold the codes without the {scale.size} scales that "
                    "qtool chose: write a normal file, and make this one from it with qtool cast"
                )


def _run(
    stream: Stream, source: Input, outcomes: list[Outcome], layout: Layout, stored: Writers
) -> None:
    """Large tensors take all threads in turn, and small ones a thread each."""

    def run(outcome: Outcome) -> None:
        if out := layout.writer(outcome.job.result.name, stored):
            with about(_subject(source, outcome.job)):
                outcome.run(stream, out)

    total = sum(outcome.job.result.values.size for outcome in outcomes)
    limit = max(stream.chunk_values, min(total // (8 * stream.threads), 32 * stream.chunk_values))
    small = []
    for outcome in outcomes:
        if outcome.job.result.values.size > limit:
            run(outcome)
        else:
            small.append(outcome)
    stream.each(small, run)
