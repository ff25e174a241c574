"""`qtool.observe`: a checkpoint and some text to the file of `--activations`."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext, redirect_stderr
from time import perf_counter
from typing import TYPE_CHECKING, Any

from qtool import formats
from qtool.api.convert import Progress
from qtool.arrays import Entry
from qtool.errors import InputError, Notice, file_errors
from qtool.formats import statistics_file as observed
from qtool.formats.base import Input, Output, listed
from qtool.models import frameworks
from qtool.models.calibration.text import Text, read_text
from qtool.run.files import FilePath, Files, read_options

if TYPE_CHECKING:
    from qtool.models.frameworks.observe import Observer


def observe(
    model: FilePath,
    text: FilePath | Iterable[FilePath],
    output: FilePath | None = None,
    *,
    field: str | Iterable[str] = (),
    diagonal: bool = False,
    context: int | None = None,
    max_tokens: int | None = None,
    dry_run: bool = False,
    announce: Callable[[dict[str, Any]], None] = lambda report: None,
    progress: Progress = lambda target, total: nullcontext(lambda done: None),
) -> dict[str, Any]:
    """Do what `qtool observe` does, and return its report. `announce` gets that before the run."""
    started, model = perf_counter(), os.fspath(model)
    if not os.path.isdir(model):
        raise InputError(
            f"{model} is no folder: observe takes a checkpoint folder, and its result serves "
            "that model's GGUF too"
        )
    output = _beside(model) if output is None else os.fspath(output)
    if not output.endswith(".safetensors"):
        raise InputError(f"-o must end in .safetensors, the statistics' format, and is {output!r}")
    with file_errors(), closing(Files(read_options(output))) as files:
        source, words = files.open(model), read_text(files, text, field, context, max_tokens)
        if not words.files:
            raise InputError("observe needs --text")
        if source.vendor or any(entry.quantized for entry in source.entries.values()):
            raise InputError(
                f"{model} is quantized: observe its original, or the result of qtool dequantize"
            )
        target = Output(output, [], None, tuple(files.inputs))
        formats.check_output(target)
        with frameworks.session("observe", "greenlet"):
            observer, report = _prepare(source, words)
        layers = observer.layers.values()
        entries = [
            Entry(layer.name + suffix, header)
            for layer in layers
            for suffix, header in observed.Sizes(layer.experts, layer.width).headers().items()
            if suffix in (".tokens", ".squares") or (suffix == ".products" and not diagonal)
        ]
        metadata = observed.metadata_of(
            observer.weights, os.path.basename(words.files[0].label), report["windows"]
        )
        target = formats.check_output(target._replace(entries=entries, metadata=metadata))
        report |= {"output": output, "bytes": target.placement.size, "diagonal": diagonal}
        announce(report)
        if not dry_run:
            _write(observer, target, diagonal, progress)
    if idle := [layer.name for layer in layers if 0 in layer.tokens]:
        count = sum(layer.tokens.count(0) for layer in layers)
        report["warnings"].append(
            f"{count:,} inputs of experts saw no token, in {listed(idle, 2)}: give more text, "
            "or more varied text"
        )
    for warning in report["warnings"]:
        warnings.warn(warning, Notice, stacklevel=2)
    return report | {"dry_run": dry_run, "seconds": perf_counter() - started}


def _beside(model: str) -> str:
    """The default output. It takes the folder's own name, which `.` and `..` do not show."""
    path = os.path.normpath(model)
    named = os.path.abspath(path) if os.path.basename(path) in (".", "..") else path
    return f"{named}.seen.safetensors"


def _prepare(source: Input, text: Text) -> tuple[Observer, dict[str, Any]]:
    from qtool.models.frameworks import corpus
    from qtool.models.frameworks.models import load_model
    from qtool.models.frameworks.observe import Observer
    from qtool.models.frameworks.samples import LENGTHS, kind_of
    from qtool.models.frameworks.text import load_tokenizer

    folder, cautions = source.label, []
    model, missing, _ = load_model(folder, attention=None, experts_implementation="eager")
    if kind_of(model) not in LENGTHS:
        raise InputError(f"{folder} is a model for {kind_of(model)}, and observe has only text")
    if (tokenizer := load_tokenizer([folder])) is None:
        raise InputError(f"{folder} has no tokenizer: copy the model's tokenizer files into it")
    windows, whole = corpus.read_windows(text, tokenizer, model.config)
    observer = Observer(model, tokenizer, source, windows)
    if not observer.weights:
        raise InputError(f"{folder}: the text reaches none of its matrices")
    if missing:
        cautions.append(f"{folder} lacks weights, which are random: {listed(sorted(missing), 3)}")
    if not whole:
        cautions.append(
            f"only the first {text.max_tokens:,} tokens are used: --max-tokens takes more"
        )
    return observer, {
        "op": "observe",
        "model": folder,
        "text": text.label,
        "device": observer.device.type,
        "tokens": sum(window.numel() for window in windows),
        "windows": len(windows),
        "inputs": len(observer.layers),
        "weights": len(observer.weights),
        "warnings": cautions,
    }


def _write(observer: Observer, target: Output, diagonal: bool, progress: Progress) -> None:
    stderr = sys.stderr

    def step() -> None:
        with redirect_stderr(stderr):  # the session has silenced it
            advance(1)

    with (
        progress(target.target, observer.steps) as advance,
        formats.create_output(target) as writers,
        frameworks.session("observe"),
    ):
        observer.run(writers, diagonal, step)
        for opened in target.inputs:
            opened.finish()
