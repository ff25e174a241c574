"""`qtool.verify`: runs a model beside its conversions, and says how near each one comes."""

from __future__ import annotations

import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext, redirect_stderr
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from qtool import formats
from qtool.api.outputs import Progress
from qtool.arrays import copy
from qtool.errors import CheckError, InputError, Notice, file_errors
from qtool.formats.base import Output
from qtool.formats.gguf import GgufInput
from qtool.formats.graph_file import GraphInput
from qtool.models import frameworks
from qtool.models.calibration.text import Text, read_text
from qtool.plan.parsing import refuse_unused
from qtool.report.plot import check_plot
from qtool.report.verify_card import card_table, plot_divergence
from qtool.run.files import FilePath, Files, read_options
from qtool.storage.side_file import check_side_file, write_side_file

if TYPE_CHECKING:
    from qtool.api.trace import Given

WEIGHT_SUFFIXES = (".safetensors", ".bin")


class _Stored(NamedTuple):
    """A model as the user named it: a checkpoint folder, or a GGUF."""

    path: str
    gguf: GgufInput | None

    def sizes(self, values: int) -> dict[str, Any]:
        """Return the size of its weights' files. A folder's bits count the model's `values`."""
        if self.gguf:
            tensors = [entry.values for entry in self.gguf.entries.values()]
            nbytes = sum(part.file.size for part in self.gguf.parts)
            bits = 8 * sum(t.nbytes for t in tensors) / max(1, sum(t.size for t in tensors))
        else:
            weights = [file for file in Path(self.path).iterdir() if file.suffix in WEIGHT_SUFFIXES]
            nbytes = sum(file.stat().st_size for file in weights)
            bits = 8 * nbytes / values
        return {"path": self.path, "bytes": nbytes, "bits_per_value": bits}

    def loadable(self, cleanup: ExitStack) -> str:
        """Return a path that transformers can load. It knows no shards, so those are joined."""
        if not self.gguf or len(self.gguf.parts) == 1:
            return self.path
        beside = os.path.dirname(self.path) or "."
        folder = tempfile.TemporaryDirectory(dir=beside if os.access(beside, os.W_OK) else None)
        joined = os.path.join(cleanup.enter_context(folder), os.path.basename(self.path))
        entries = self.gguf.entries
        with formats.create_output(Output(joined, list(entries.values()), self.gguf)) as writers:
            for name, entry in entries.items():
                copy(entry.values, writers[name].values)
        return joined


def verify(
    original: FilePath,
    converted: FilePath | Iterable[FilePath],
    *,
    text: FilePath | Iterable[FilePath] | None = None,
    field: str | Iterable[str] = (),
    context: int | None = None,
    max_tokens: int | None = None,
    max_kl: float | None = None,
    input: Given | Sequence[Given] = (),
    table: FilePath | None = None,
    plot: FilePath | None = None,
    progress: Progress = lambda target, total: nullcontext(lambda done: None),
) -> dict[str, Any]:
    """Do what `qtool verify` does, and return its report. A CheckError has the report too."""
    paths = [converted] if isinstance(converted, str | os.PathLike) else list(converted)
    table, plot = (None if path is None else os.fspath(path) for path in (table, plot))
    if not paths:
        raise InputError("verify needs a conversion to compare with the original")
    samples: list[Any] = list(input) if isinstance(input, list | tuple) else [input]
    if samples:
        unused = {"text": text or None, "field": field or None, "context": context, "table": table}
        refuse_unused("is for language models", **unused, max_tokens=max_tokens, max_kl=max_kl)
        if len(paths) > 1:
            raise InputError("with --input, verify takes one float model and one quantized model")
        from qtool.api.verify_graphs import verify_graphs

        return verify_graphs(original, paths[0], samples, plot, progress)
    if max_kl is not None and not max_kl >= 0:
        raise InputError(f"--max-kl must be 0 or more, not {max_kl:g}")
    with file_errors(), closing(Files(read_options())) as files:
        models = [_stored(os.fspath(path), files) for path in (original, *paths)]
        words = read_text(files, text, field, context, max_tokens)
        if table is not None:
            if not table.endswith(".md"):
                raise InputError("--table writes Markdown: give a name that ends in .md")
            check_side_file(table, "--table", files.paths())
        if plot is not None:
            check_plot(plot)
            check_side_file(plot, "--plot", files.paths())
        report = _compare_models(models, words, max_kl, progress)
        if table:
            write_side_file(table, card_table(report).encode(errors="replace"))
        if plot:
            write_side_file(plot, plot_divergence(report, plot))

    for warning in report["warnings"]:
        warnings.warn(warning, Notice, stacklevel=2)
    if report["failures"]:
        error = CheckError(report["failures"][0])
        error.report = report
        raise error
    return report


def _stored(path: str, files: Files) -> _Stored:
    if os.path.isdir(path):
        return _Stored(path, None)
    opened = files.open(path) if os.path.isfile(path) else None
    if isinstance(opened, GraphInput):
        raise InputError(f"{path} runs on samples of its input: give --input, such as a .npy file")
    if not isinstance(opened, GgufInput):
        raise InputError(f"{path} is no folder or GGUF file: verify runs whole models")
    return _Stored(path, opened)


def _compare_models(
    models: list[_Stored], text: Text, max_kl: float | None, progress: Progress
) -> dict[str, Any]:
    """Run each conversion beside the first model, with one of them in memory at a time."""
    first, *others = models
    conversions, stderr = [], sys.stderr
    with (
        progress("verify", len(others)) as advance,
        frameworks.session("verify", *(["gguf"] if any(m.gguf for m in models) else [])),
        ExitStack() as cleanup,
    ):
        from qtool.models.frameworks.verify import Original, compare

        as_llama_cpp = any(model.gguf for model in models)
        folders = [model.path for model in others if not model.gguf]
        original = Original(first.loadable(cleanup), folders, text, as_llama_cpp, len(others) > 1)
        for model in others:
            with ExitStack() as own_cleanup:
                found = compare(original, model.loadable(own_cleanup), max_kl)
            conversions.append(model.sizes(original.values) | found)
            with redirect_stderr(stderr):  # the session has silenced it
                advance(1)

    report = {"op": "verify", **original.described(), "max_kl": max_kl}
    if len(conversions) == 1:
        report |= conversions[0]
    for key, shared in (("warnings", original.warnings), ("failures", [])):
        own = [(each["path"], message) for each in conversions for message in each[key]]
        report[key] = shared + [f"{path}: {said}" if others[1:] else said for path, said in own]
    return report | {
        "passed": not report["failures"],
        "original": first.sizes(original.values),
        "conversions": conversions,
    }
