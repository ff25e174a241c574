"""Names the outputs of `convert`, and writes them. Each appears whole, or not at all."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from qtool import formats
from qtool.arrays import copy
from qtool.errors import CheckError, Error, InputError, file_errors
from qtool.formats.base import Input
from qtool.models.choices import Request
from qtool.plan.operations import OPERATIONS
from qtool.report.run import RunReport
from qtool.run.stream import Stream
from qtool.run.together import run_plans, total_values

# Told the target and the number of values, it gives a function that counts those that are done.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


def named_outputs(
    requests: Sequence[Request], given: str | None, limit: str | None
) -> list[Request]:
    """Give each request the path of its output. If there are several, `given` is their folder."""
    if given is not None and len(requests) == 1:
        return [requests[0]._replace(output=given)]
    return [
        request._replace(output=_default_name(request, limit, given, len(requests) > 1))
        for request in requests
    ]


def _default_name(
    request: Request, limit: str | None, folder: str | None, among_several: bool
) -> str:
    source, options, word = request.source, request.options, OPERATIONS[request.op].word
    usual = formats.default_output(source, word)
    if request.op != "quantize":
        return usual
    label = request.scheme or limit or ""
    if among_several or (label and usual.endswith(".gguf")):
        return _labelled(source, usual, word, f"{label}-fake" if options.fake else label, folder)
    chooses_scales = options.scale is None and not options.fake
    if chooses_scales and not formats.keeps_parameters(usual, source, bare=False):
        return f"{os.path.splitext(usual)[0]}.npy"
    return usual


def _labelled(source: Input, usual: str, word: str, label: str, folder: str | None) -> str:
    """Turn the usual name, `m-bf16.quantized.gguf`, into `m-LABEL.gguf`."""
    if usual == "-":
        raise InputError(f"several outputs are named after their input, not after {source.label}")
    stem, _, suffix = usual.rpartition(f".{word}")
    stem = re.sub(r"(?i)[-.](f16|bf16|f32)$", "", stem)
    if folder is not None:
        if not os.path.isdir(folder):
            raise InputError(
                f"with several schemes, -o is the folder for their outputs, and there is no folder "
                f"{folder}: make it first"
            )
        stem = os.path.join(folder, os.path.basename(stem))
    return f"{stem}-{label}{suffix}"


def write_all(
    runs: Sequence[RunReport], progress: Progress, before_keeping: Callable[[], None]
) -> None:
    """Write all outputs in one pass. If that fails, write those that can be, one by one."""
    if len(runs) == 1:
        return _write(runs, progress, before_keeping)
    with suppress(Error, OSError):
        return _write(runs, progress, before_keeping)
    errors: dict[str, Error] = {}
    for run in runs:
        try:
            with file_errors():
                if not run.kept:
                    run.stream = Stream(
                        run.stream.device, run.stream.threads, run.stream.spool_folder
                    )
                    _write([run], progress, before_keeping)
        except Error as error:
            errors[run.planned.output.target] = error
    if errors:
        first = next(iter(errors.values()))
        kept = ", ".join(run.planned.output.target for run in runs if run.kept) or "none"
        raise type(first)(f"{first}. Not written: {', '.join(errors)}. Written: {kept}")


def _write(
    runs: Sequence[RunReport], progress: Progress, before_keeping: Callable[[], None]
) -> None:
    """Run the plans. An output is kept only once all that can fail has been done."""
    stream, plans = runs[0].stream, [run.planned.plan for run in runs]
    with ExitStack() as everything:
        bar = progress(runs[0].planned.output.target, total_values(plans))
        stream.advance = everything.enter_context(bar)
        outputs = [everything.enter_context(ExitStack()) for _ in runs]
        stored = [
            output.enter_context(formats.create_output(run.planned.output))
            for run, output in zip(runs, outputs, strict=True)
        ]
        for run, writers in zip(runs, stored, strict=True):
            for name, constant in run.planned.layout.constants.items():
                copy(constant, writers[name].values)
        outcomes = run_plans(
            stream, plans, lambda number, job: runs[number].writers(job, stored[number])
        )
        for run, own in zip(runs, outcomes, strict=True):
            run.outcomes = own
        before_keeping()
        for run, output in zip(runs, outputs, strict=True):
            with suppress(CheckError), output:  # an error discards the output
                if run.failed:
                    raise CheckError
            run.kept = not run.failed
