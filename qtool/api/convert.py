"""`qtool.convert`: one operation from files to a file. It plans all, checks all, then writes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from time import perf_counter
from typing import Any

from qtool import formats
from qtool.devices import open_device
from qtool.errors import CheckError, InputError, Notice, file_errors
from qtool.formats.base import Output
from qtool.plan.files import plan_files
from qtool.plan.likely import input_types
from qtool.plan.operations import OPERATIONS
from qtool.plan.parsing import as_list, choice, key_values
from qtool.plan.planners import choose_planners
from qtool.report.run import RunReport
from qtool.report.terminal import as_json
from qtool.run.files import READING, FilePath, Files, read_options
from qtool.run.jobs import check_support, rereads, run_plan
from qtool.run.stream import Stream
from qtool.storage.side_file import check_side_file, drafted

# Told the target and the number of values, it gives a function that counts those that are done.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


def convert(
    op: str,
    input: FilePath,
    output: FilePath | None = None,
    *,
    tensor: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    layout: str | None = None,
    scheme: str | None = None,
    recipe: FilePath | None = None,
    activations: FilePath | None = None,
    metadata: Mapping[str, str] | Iterable[str] = (),
    force: bool = False,
    bare: bool = False,
    device: str | None = None,
    threads: int | None = None,
    expect: FilePath | None = None,
    save_stage: FilePath | None = None,
    dry_run: bool = False,
    report: FilePath | None = None,
    progress: Progress = lambda target, total: nullcontext(lambda done: None),
    **options: Any,
) -> dict[str, Any]:
    """Do what the command `op` does, and return its report. Keywords are the options' names."""
    started = perf_counter()
    op = choice(op.replace("_", "-"), list(OPERATIONS), "the operation")
    output, recipe, expect, report = (
        None if path is None else os.fspath(path) for path in (output, recipe, expect, report)
    )
    if "" in (recipe, expect, report):
        raise InputError("--recipe, --expect and --report cannot be empty: name a file")
    reading = read_options(output, **{key: options.pop(key) for key in READING & options.keys()})
    with file_errors(), closing(Files(reading)) as files, ExitStack() as side_files:
        source = files.open(
            os.fspath(input), reading._replace(likely_types=input_types(op, options))
        )
        if output is None:
            output = os.devnull if expect else formats.default_output(source, OPERATIONS[op].word)
        chosen = files.options_of(OPERATIONS[op].options, options)
        selection, arrangement = choose_planners(
            op,
            OPERATIONS[op].make_planner,
            chosen,
            source,
            output,
            layout=layout,
            scheme=scheme,
            recipe=recipe,
            activations=None if activations is None else files.activations(activations),
            numbers=files.numbers,
        )
        selection = selection._replace(tensors=as_list(tensor), skips=as_list(skip))
        if report:
            used = [output, expect, recipe, save_stage, *files.paths()]
            check_side_file(report, "--report", map(str, filter(None, used)))
        save = side_files.enter_context(drafted(report)) if report else None

        target = Output(
            output, [], source, tuple(files.inputs), force, bare, metadata=key_values(metadata)
        )._replace(word_bits=reading.word_bits)
        planned = plan_files(source, selection, arrangement, target)
        opened, notice = open_device(device)
        stream = Stream(opened, threads, reading.spool_folder)
        piped = [job for job in planned.plan.jobs if job.source.values.sequential]
        if any(expect or rereads(stream, job) for job in piped):
            source.spool()
            planned = plan_files(source, selection, arrangement, target)
        check_support(stream, planned.plan)
        run = RunReport(op, chosen.match, stream, planned, notice, dry_run, started)
        stage_file = None if save_stage is None else os.fspath(save_stage)
        _write(run, files, expect, progress, save, stage_file)
        result = run.as_dict()
        if save:
            save(_encoded(result))

    for warning in result["warnings"]:
        warnings.warn(warning, Notice, stacklevel=2)
    if result["failures"]:
        error = CheckError(result["failures"][0])
        error.report = result
        raise error
    return result


def _write(
    run: RunReport,
    files: Files,
    expect: str | None,
    progress: Progress,
    save: Callable[[bytes], None] | None,
    stage_file: str | None,
) -> None:
    """Run the plan. The output is kept only once all that can fail has been done."""
    stream, planned, expectation = run.stream, run.planned, None
    if expect:
        from qtool.checks.expect import Expectation

        expectation = Expectation(files, expect, [j for j in planned.plan.jobs if not j.is_copy])
    formats.check_word_bits(
        files.options.word_bits, files.inputs, planned.output.target, stage_file
    )
    stage: AbstractContextManager[None] = nullcontext()
    if stage_file is not None:
        from qtool.run.stage_file import saving_stage

        stage = saving_stage(stage_file, planned, files)
    run.setup = perf_counter() - run.started
    if run.dry_run:
        return
    total = sum(job.result.values.size for job in planned.plan.jobs)
    with (
        suppress(CheckError),
        stage,
        progress(planned.output.target, total) as stream.advance,
        formats.create_output(planned.output._replace(inputs=tuple(files.inputs))) as stored,
    ):
        run.outcomes = run_plan(
            stream,
            planned.plan,
            lambda job: run.watch(job, planned.layout.writer(job.result, stored)),
        )
        if expectation:
            run.expect = expectation.check(
                planned.planners, lambda: Stream(stream.device, stream.threads)
            )
        for opened in files.inputs:
            opened.finish()
        if save:
            save(_encoded(run.as_dict()))
        if any(outcome.failure for outcome in run.outcomes):
            raise CheckError


def _encoded(report: dict[str, Any]) -> bytes:
    return f"{as_json(report)}\n".encode()
