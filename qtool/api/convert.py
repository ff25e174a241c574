"""`qtool.convert`: one operation from files to files. It plans all, checks all, then writes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from time import perf_counter
from typing import Any

from qtool import formats
from qtool.api.outputs import Progress, named_outputs, write_all
from qtool.api.requests import ModelFlags, Requests
from qtool.devices import open_device
from qtool.errors import CheckError, InputError, Notice, file_errors
from qtool.formats.base import Output
from qtool.models.calibration.model_run import ModelRun
from qtool.models.calibration.running import Helped, converted_live
from qtool.models.calibration.text import read_text
from qtool.models.choices import Request
from qtool.plan.likely import input_types
from qtool.plan.operations import OPERATIONS
from qtool.plan.options import canonical
from qtool.plan.parsing import as_list, byte_count, choice, key_values, refuse_unused
from qtool.report.run import RunReport, combined
from qtool.report.terminal import as_json
from qtool.run.files import READING, FilePath, Files, read_options
from qtool.run.jobs import check_support, rereads
from qtool.run.stage_file import saving_stage
from qtool.run.stream import Stream
from qtool.storage.side_file import check_side_file, drafted

__all__ = ["Progress", "convert"]

PRINTING = ("json", "quiet", "debug")  # flags that change nothing here, as nothing is printed


def convert(
    op: str,
    input: FilePath,
    output: FilePath | None = None,
    *,
    tensor: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    model: FilePath | None = None,
    text: FilePath | Iterable[FilePath] | None = None,
    field: str | Iterable[str] = (),
    context: int | None = None,
    max_tokens: int | None = None,
    metadata: Mapping[str, str] | Iterable[str] = (),
    split_size: int | str | None = None,
    force: bool = False,
    bare: bool = False,
    device: str | None = None,
    threads: int | None = None,
    expect: FilePath | None = None,
    save_stage: FilePath | None = None,
    dry_run: bool = False,
    report: FilePath | None = None,
    progress: Progress = lambda target, total: nullcontext(lambda done: None),
    announce: Callable[[dict[str, Any]], None] = lambda forecast: None,
    **options: Any,
) -> dict[str, Any]:
    """Do what the command `op` does, and return its report. Keywords are the options' names."""
    started = perf_counter()
    op = choice(op.replace("_", "-"), list(OPERATIONS), "the operation")
    options = canonical({name: value for name, value in options.items() if name not in PRINTING})
    of_model = ModelFlags.taken_from(op, options)
    output, expect, report, save_stage, save_recipe = (
        None if path is None else os.fspath(path)
        for path in (output, expect, report, save_stage, of_model.save_recipe)
    )
    if "" in (of_model.recipe, save_recipe, expect, report):
        raise InputError("a recipe, --expect and --report cannot be empty: name a file")
    if len(as_list(of_model.scheme or ())) > 1:
        refuse_unused("takes one output: give one --scheme", expect=expect)
    elif expect and output is None:
        output = os.devnull
    reading = read_options(output, **{key: options.pop(key) for key in READING & options.keys()})

    result: dict[str, Any] = {"op": op, "helped": True, "warnings": [], "failures": []}
    with (
        suppress(Helped),
        file_errors(),
        closing(Files(reading)) as files,
        ExitStack() as side_files,
    ):
        source = files.open(
            os.fspath(input), reading._replace(likely_types=input_types(op, options))
        )
        flags = files.options_of(OPERATIONS[op].options, options)
        words = read_text(files, text, field, context, max_tokens)
        folder = None if model is None else os.fspath(model)
        model_run = ModelRun(files, source, folder, words, announce, progress)
        common = Request(op, source, flags, tensors=as_list(tensor), skips=as_list(skip))
        requests = Requests(common, of_model, files)
        requests.each = named_outputs(requests.each, output, of_model.limit)
        used = [*(request.output for request in requests.each), expect, save_stage, *files.paths()]
        save = _side_file(side_files, report, "--report", [*used, save_recipe])
        keep_recipe = _side_file(side_files, save_recipe, "--save-recipe", used)

        how = Output("", [], source, tuple(files.inputs), force, bare)._replace(
            metadata=key_values(metadata),
            word_bits=reading.word_bits,
            split_bytes=None if split_size is None else byte_count(split_size, "--split-size"),
        )
        opened, notice = open_device(device)
        stream = Stream(opened, threads, reading.spool_folder)
        if of_model.limit is not None:
            keep_recipe(requests.fit_limit(how, stream, model_run))
        plans = requests.plans(how)
        piped = [job for job in plans[0].plan.jobs if job.source.values.sequential]
        if any(expect or rereads(stream, job) for job in piped):
            source.spool()
            plans = requests.plans(how)
        for planned in plans:
            check_support(stream, planned.plan)
        if requests.lack_ranges and not dry_run:
            requests.observe(model_run)
            plans = requests.plans(how)
        runs = []
        for planned in plans:
            live = converted_live(model_run, planned, stream, dry_run)
            planned, facts = side_files.enter_context(live)
            runs.append(RunReport(op, flags.match, stream, planned, notice, dry_run, started))
            runs[-1].model_run = facts
        if model_run.follows:
            raise Helped
        if not (model_run.was_used or requests.lack_ranges):
            reason = "is for a run of the model, such as --calibrate best"
            refuse_unused(
                reason, text=words.label, model=model, context=context, max_tokens=max_tokens
            )

        def save_report() -> None:
            if report:
                save(f"{as_json(combined(runs))}\n".encode())

        _write(runs, files, expect, progress, save_report, save_stage)
        save_report()
        result = combined(runs)

    for warning in result["warnings"]:
        warnings.warn(warning, Notice, stacklevel=2)
    if result["failures"]:
        error = CheckError(result["failures"][0])
        error.report = result
        raise error
    return result


def _side_file(
    stack: ExitStack, path: str | None, flag: str, used: Iterable[str | None]
) -> Callable[[bytes], None]:
    """Return a function that drafts the file, which appears if the stack ends well."""
    if not path:
        return lambda content: None
    check_side_file(path, flag, filter(None, used))
    return stack.enter_context(drafted(path))


def _write(
    runs: Sequence[RunReport],
    files: Files,
    expect: str | None,
    progress: Progress,
    save_report: Callable[[], None],
    stage_file: str | None,
) -> None:
    """Write the outputs. `--expect` and `--save-stage` are about the only one."""
    run, planned, expectation = runs[0], runs[0].planned, None
    if expect:
        from qtool.checks.expect import Expectation

        expectation = Expectation(files, expect, [j for j in planned.plan.jobs if not j.is_copy])
        run.planned = planned._replace(output=planned.output._replace(inputs=tuple(files.inputs)))
    formats.check_word_bits(
        files.options.word_bits, files.inputs, planned.output.target, stage_file
    )
    stage = nullcontext() if stage_file is None else saving_stage(stage_file, planned, files)
    for each in runs:
        each.setup = perf_counter() - each.started
    if run.dry_run:
        return

    def before_keeping() -> None:
        if expectation:
            device, threads = run.stream.device, run.stream.threads
            run.expect = expectation.check(planned.planners, lambda: Stream(device, threads))
        for opened in files.inputs:
            opened.finish()
        save_report()

    with stage:
        write_all(runs, progress, before_keeping)
