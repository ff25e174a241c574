"""`qtool.observe`: runs a model over text, and writes the statistics that `--activations` takes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from time import perf_counter
from typing import Any

from qtool.api.outputs import Progress
from qtool.errors import InputError, Notice, file_errors
from qtool.models.calibration.model_run import ModelRun
from qtool.models.calibration.text import read_text
from qtool.run.files import FilePath, Files, read_options


def observe(
    model: FilePath,
    text: FilePath | Iterable[FilePath] | None = None,
    output: FilePath | None = None,
    *,
    checkpoint: FilePath | None = None,
    field: str | Iterable[str] = (),
    diagonal: bool = False,
    context: int | None = None,
    max_tokens: int | None = None,
    dry_run: bool = False,
    announce: Callable[[dict[str, Any]], None] = lambda report: None,
    progress: Progress = lambda target, total: nullcontext(lambda done: None),
) -> dict[str, Any]:
    """Do what `qtool observe` does, and return its report. `announce` gets that before the run.

    `checkpoint` is the option --model.
    """
    started, model = perf_counter(), os.fspath(model)
    output = _beside(model) if output is None else os.fspath(output)
    if not output.endswith((".safetensors", ".gguf")):
        raise InputError(
            f"-o must end in .safetensors, or in .gguf for llama-imatrix's format: {output!r}"
        )
    with file_errors(), closing(Files(read_options(output))) as files:
        words = read_text(files, text, field, context, max_tokens)
        folder = None if checkpoint is None else os.fspath(checkpoint)
        run = ModelRun(files, files.open(model), folder, words, announce, progress)
        with run.session("observe"):
            from qtool.models.calibration.collect import collect

            report = collect(run, output, diagonal, dry_run)
    if run.follows:
        return {"op": "observe", "helped": True}
    for warning in report["warnings"]:
        warnings.warn(warning, Notice, stacklevel=2)
    return report | {"dry_run": dry_run, "seconds": perf_counter() - started}


def _beside(model: str) -> str:
    """Return the default output. It takes a folder's own name, which `.` and `..` do not show."""
    path = os.path.normpath(model)
    named = os.path.abspath(path) if os.path.basename(path) in (".", "..") else path
    return f"{named.removesuffix('.gguf')}.seen.safetensors"
