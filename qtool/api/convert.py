"""`qtool.convert`: one operation from files to files. It plans all, checks all, then writes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from time import perf_counter
from typing import Any

from qtool import formats
from qtool.api.outputs import Progress, output_name, write_all
from qtool.devices import open_device
from qtool.errors import CheckError, InputError, Notice, about, file_errors
from qtool.formats.base import Input, Output
from qtool.models.choices import Request, Target, plan_request
from qtool.models.schemes import LAYOUTS, scheme_name
from qtool.plan.files import FilePlan
from qtool.plan.likely import input_types
from qtool.plan.operations import OPERATIONS
from qtool.plan.options import canonical
from qtool.plan.parsing import as_list, choice, key_values, refuse_unused
from qtool.plan.recipe import RecipeEntry, read_recipe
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
    layout: str | None = None,
    scheme: str | Iterable[str] | None = None,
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
    output, recipe, expect, report, save_stage = (
        None if path is None else os.fspath(path)
        for path in (output, recipe, expect, report, save_stage)
    )
    if "" in (recipe, expect, report):
        raise InputError("--recipe, --expect and --report cannot be empty: name a file")
    options = {name: value for name, value in options.items() if name not in PRINTING}
    options = canonical(options | {"activations": activations})
    activations = options.pop("activations")
    schemes = list(dict.fromkeys(map(scheme_name, [] if scheme is None else as_list(scheme))))
    if op != "quantize":
        refuse_unused("is for quantize", layout=layout, scheme=schemes or None, recipe=recipe)
        refuse_unused("is for quantize", activations=activations)
    if len(schemes) > 1:
        refuse_unused("takes one output: give one --scheme", expect=expect)
    elif expect and output is None:
        output = os.devnull
    reading = read_options(output, **{key: options.pop(key) for key in READING & options.keys()})

    with file_errors(), closing(Files(reading)) as files, ExitStack() as side_files:
        source = files.open(
            os.fspath(input), reading._replace(likely_types=input_types(op, options))
        )
        flags = files.options_of(OPERATIONS[op].options, options)
        if activations is not None:
            flags = _with_statistics(flags, source, files, activations)
        common = Request(
            op,
            source,
            flags,
            layout=None if layout is None else choice(layout, LAYOUTS, "--layout"),
            recipe=_recipe(recipe, files) if recipe else (),
            tensors=as_list(tensor),
            skips=as_list(skip),
        )
        requests = [common._replace(scheme=name) for name in schemes] or [common]
        requests = [r._replace(output=output_name(r, output, len(requests) > 1)) for r in requests]
        if report:
            used = [*(request.output for request in requests), expect, save_stage, *files.paths()]
            check_side_file(report, "--report", filter(None, used))
        save = side_files.enter_context(drafted(report)) if report else None

        how = Output("", [], source, tuple(files.inputs), force, bare)._replace(
            metadata=key_values(metadata), word_bits=reading.word_bits
        )
        plans = [_planned(request, how) for request in requests]
        opened, notice = open_device(device)
        stream = Stream(opened, threads, reading.spool_folder)
        piped = [job for job in plans[0].plan.jobs if job.source.values.sequential]
        if any(expect or rereads(stream, job) for job in piped):
            source.spool()
            plans = [_planned(request, how) for request in requests]
        for planned in plans:
            check_support(stream, planned.plan)
        runs = [RunReport(op, flags.match, stream, p, notice, dry_run, started) for p in plans]

        def save_report() -> None:
            if save:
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


def _with_statistics(flags: Any, source: Input, files: Files, path: FilePath) -> Any:
    from qtool.models.calibration.lookup import ModelStatistics
    from qtool.models.targets.llama_cpp.model import LlamaCppModel

    statistics = ModelStatistics(files.activations(path), source, LlamaCppModel(source).shapes)
    return replace(flags, statistics=statistics)


def _recipe(path: str, files: Files) -> list[RecipeEntry]:
    entries = read_recipe(path, files.read(path), files.numbers)
    for index, entry in enumerate(entries):
        if entry.values and "scheme" in entry.values:
            with about(entry.label):
                named = {**entry.values, "scheme": scheme_name(entry.values["scheme"])}
            entries[index] = entry._replace(values=named)
    return entries


def _planned(request: Request, how: Output) -> FilePlan:
    source, target = request.source, Target(request)
    in_a_models_format = source.suffix in ("", ".safetensors", ".gguf")
    for_a_model = request.layout or request.scheme or formats.is_gguf(request.output, source)
    if in_a_models_format or for_a_model or request.recipe:
        from qtool.models.targets.table import target_for

        target = target_for(request)
    return plan_request(target, how._replace(target=request.output))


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
