"""`qtool.trace` on arrays, and `trace_files`, which is the command's own entry point."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from contextlib import closing, nullcontext
from fnmatch import fnmatchcase
from time import perf_counter
from typing import Any, cast

from numpy.typing import ArrayLike

from qtool import formats
from qtool.api.convert import Progress
from qtool.api.tensor import Tensor, as_entry
from qtool.arrays import Entry, Header, Memory, Reader, Writer, in_memory
from qtool.checks.dumps.check import LayerCheck
from qtool.devices import open_device
from qtool.errors import InputError, Notice, about, file_errors
from qtool.formats.base import Output, listed
from qtool.formats.graph_file import GraphInput
from qtool.graph import tflite
from qtool.graph.inputs import ModelInput, feeds_of, needed_inputs, way_to_codes
from qtool.graph.model import Graph, Value
from qtool.graph.operators import runtime_for
from qtool.graph.trace import KEEPS, Prepared, Trace, prepare_all
from qtool.plan.parsing import as_list, choice, refuse_unused
from qtool.report.trace import SHIFTS, trace_report
from qtool.run.files import FilePath, Files, read_options
from qtool.run.stream import Stream
from qtool.types.dtype import DType
from qtool.types.table import FLOAT32

Given = FilePath | Tensor | ArrayLike


def trace(
    model: FilePath,
    *inputs: Given,
    match: str | None = None,
    keep: str | Iterable[str] = (),
    tensor: str | Iterable[str] = (),
    device: str | None = None,
    threads: int | None = None,
    input_dtype: object = None,
) -> dict[str, Tensor]:
    """Run a model's file on an array or a file for each input, and return each layer by name."""
    kept = _kept(keep)
    with file_errors(), closing(Files(read_options())) as files:
        graph = open_model(files, model)
        runtime = runtime_for(match or graph.runtime)
        with about(os.fspath(model)):
            prepared = prepare_all(graph, runtime, as_list(tensor))
        traced = Trace(prepared, open_feeds(files, graph, inputs, input_dtype), kept)
        opened, notice = open_device(device)
        stream = Stream(opened, threads)
        entries = _selected(traced, tensor)
        values = {entry.name: Memory(entry.values.dtype, entry.values.shape) for entry in entries}
        traced.check_support(stream, values)
        traced.run(stream, {name: Entry[Writer](name, array) for name, array in values.items()})
        for source in files.inputs:
            source.finish()
    for warning in filter(None, (notice, prepared.notice, *graph.notices)):
        warnings.warn(warning, Notice, stacklevel=2)
    return {entry.name: _tensor(entry, values[entry.name]) for entry in entries}


def trace_files(
    model: FilePath,
    inputs: Sequence[FilePath],
    output: str | None = None,
    *,
    match: str | None = None,
    keep: str | Iterable[str] = (),
    tensor: str | Iterable[str] = (),
    force: bool = False,
    bare: bool = False,
    device: str | None = None,
    threads: int | None = None,
    input_dtype: object = None,
    follow_external: bool = False,
    word_bits: int | None = None,
    expect: str | None = None,
    dumps: str | Iterable[str] = (),
    dry_run: bool = False,
    progress: Progress = lambda target, total: nullcontext(lambda done: None),
) -> dict[str, Any]:
    """Write each layer's output to a container, or the model's to a lone file. Gives the report."""
    started, kept = perf_counter(), _kept(keep)
    reading = read_options(output, follow_external=follow_external, word_bits=word_bits)
    writes = expect is None or output is not None
    if not writes:
        refuse_unused("says what to write: give -o", keep=kept or None)
    if expect is None:
        refuse_unused("says how the dumps are stored: give --expect", dumps=dumps or None)
    with file_errors(), closing(Files(reading)) as files:
        graph = open_model(files, model)
        runtime = runtime_for(match or graph.runtime)
        with about(os.fspath(model)):
            prepared = prepare_all(graph, runtime, as_list(tensor)) if writes else Prepared(graph)
        traced = Trace(prepared, open_feeds(files, graph, inputs, input_dtype), kept)
        check = None
        if expect is not None:  # with an output, --tensor says what to write
            chosen = [] if writes else as_list(tensor)
            check = LayerCheck(files, expect, graph, traced.feeds, runtime, as_list(dumps), chosen)
        output = output or (_default_output(files) if writes else "")
        formats.check_word_bits(word_bits, files.inputs, output)
        entries = _selected(traced, tensor) if writes else []
        if writes and not formats.is_container(output, None):
            entries = [_lone_entry(traced, entries, output, is_chosen=bool(tensor or kept))]
        target = Output(output, entries, None, tuple(files.inputs), force, bare)
        notes = {entry.name: SHIFTS for entry in entries if entry.name.endswith("shift")}
        target = target._replace(word_bits=word_bits, notes=notes)
        if writes:
            formats.check_output(target)
        opened, notice = open_device(device)
        stream = Stream(opened, threads, reading.spool_folder)
        traced.check_support(stream, {entry.name for entry in entries})
        found: dict[str, Any] = {"expect": check.run(stream)} if check and not dry_run else {}
        if writes and not dry_run:
            with (
                progress(output, traced.examples) as stream.advance,
                formats.create_output(target) as writers,
            ):
                traced.run(stream, writers)
                for source in files.inputs:
                    source.finish()
        for source in files.inputs if not writes else ():
            source.finish()
    report = trace_report(traced, runtime, stream, target, notice) | found
    if check:
        report["warnings"] += check.warnings
    return report | {
        "model": os.fspath(model),
        "dry_run": dry_run,
        "seconds": perf_counter() - started,
    }


def open_model(files: Files, path: FilePath) -> Graph:
    source = files.open(os.fspath(path))
    if not isinstance(source, GraphInput):
        raise InputError(
            f"{source.label} is no TFLite or ONNX model: name the model first, then its inputs"
        )
    with about(source.label):
        if source.suffix == ".tflite":
            return tflite.graph_of(source.model)
        from qtool.graph import onnx

        return onnx.graph_of(source.model)


def open_feeds(
    files: Files, graph: Graph, inputs: Sequence[Given], input_dtype: object = None
) -> list[ModelInput]:
    values, stated = needed_inputs(graph, len(inputs)), read_options(input_dtype=input_dtype).dtype
    entries = [
        _read_input(files, os.fspath(given), value, stated)
        if isinstance(given, str | os.PathLike)
        else as_entry(given, f"input {position}")
        for position, (value, given) in enumerate(zip(values, inputs, strict=True))
    ]
    return feeds_of(values, entries)


def _read_input(files: Files, spec: str, value: Value, stated: DType | None) -> Entry[Reader]:
    """Read an input. One that has no type, such as raw values, takes the stated or the model's."""
    typed = Files(files.options._replace(dtype=stated), files.inputs)
    source = typed.open_like(spec, Header(stated or value.dtype, value.shape), stacked=True)
    source.spool()
    if len(source.entries) != 1:
        raise InputError(f"{spec} holds {listed(source.entries)}: pick one with FILE:NAME")
    [entry] = source.entries.values()
    is_untyped = source.suffix == ".bin" and not stated and value.dtype.bits < 32
    nbytes, as_floats = entry.values.nbytes, FLOAT32.nbytes(value.size)
    if is_untyped and nbytes and as_floats and nbytes % as_floats == 0:
        raise InputError(
            f"{source.label} has the size of {entry.values.size // value.size} inputs of "
            f"{value.dtype}, and of {nbytes // as_floats} of float32. If it holds codes, give "
            f"--input-dtype {value.dtype}. If not: {way_to_codes(value)} --input-dtype float32"
        )
    return Entry(source.label, entry.values, entry.granularity, entry.parameters)


def _lone_entry(
    traced: Trace, entries: Sequence[Entry[Header]], output: str, is_chosen: bool
) -> Entry[Header]:
    """Return what a file for one tensor gets: the chosen one, or else the model's output."""
    graph = traced.prepared.graph
    named = (pair for layer in graph.layers for pair in layer.named_outputs.items())
    last = {name for name, value in named if value in graph.outputs}
    found = [entry for entry in entries if is_chosen or entry.name in last]
    if len(found) == 1:
        return found[0]
    names = [entry.name for entry in found or entries]
    raise InputError(
        f"{output} can hold one tensor, and there are {len(names)}: {listed(names)}. Pick one, as "
        f"with --tensor {names[-1]}, or write a .npz file, or a file for each with "
        f"-o FOLDER/{{name}}{os.path.splitext(output)[1] or '.npy'}"
    )


def _default_output(files: Files) -> str:
    """Beside the first input."""
    path = next((source.path for source in files.inputs[1:] if source.path), None)
    if path is None or not path.is_file():
        raise InputError("the input is no file, so the output needs a name: give -o")
    return str(path.with_suffix(".trace.npz"))


def _kept(keep: str | Iterable[str]) -> list[str]:
    words = (word.strip() for text in as_list(keep) for word in text.split(","))
    return [choice(word, KEEPS, "--keep") for word in words]


def _selected(traced: Trace, tensor: str | Iterable[str]) -> list[Entry[Header]]:
    entries, globs = traced.entries, as_list(tensor)
    for glob in globs:
        if not any(fnmatchcase(entry.name, glob) for entry in entries):
            names = listed(entry.name for entry in entries)
            raise InputError(f"--tensor {glob!r} matches none of {names}")
    return [e for e in entries if not globs or any(fnmatchcase(e.name, glob) for glob in globs)]


def _tensor(entry: Entry[Header], values: Memory) -> Tensor:
    parameters = {name: in_memory(cast(Reader, part)) for name, part in entry.parameters.items()}
    return Tensor(Entry(entry.name, values, entry.granularity, parameters))
