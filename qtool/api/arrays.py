"""The Python API: the commands' plans and kernels, on arrays. Keywords are the options' names."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from inspect import Parameter
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from qtool import formats
from qtool.api.tensor import Tensor, as_entry, destination, held_entry
from qtool.arrays import Entry, Memory, Writer
from qtool.devices import open_device
from qtool.errors import CheckError, InputError, Notice, file_errors
from qtool.formats.base import Input, Output, ReadOptions, listed
from qtool.models.inputs import open_input
from qtool.plan.job import Plan, copy_job
from qtool.plan.operations import planner_for
from qtool.plan.options import (
    CastOptions,
    DequantizeOptions,
    GemmOptions,
    QuantizeOptions,
    flags_of,
)
from qtool.run.files import READING, FilePath, read_options
from qtool.run.jobs import check_support, run_plan
from qtool.run.stream import Stream

Values = Tensor | ArrayLike
Function = TypeVar("Function", bound=Callable[..., object])


def _run(
    op: str,
    x: Values,
    *,
    input_dtype: object = None,
    device: str | None = None,
    threads: int | None = None,
    out: Any = None,
    **options: Any,
) -> Tensor:
    planner, entry = planner_for(op, **options), as_entry(x, input_dtype=input_dtype)
    job, (opened, notice) = planner.plan(entry), open_device(device)
    stream, plan, result = Stream(opened, threads), Plan((job,)), job.result
    check_support(stream, plan)
    values = destination(result.values, out, entry.values)
    # Given parameters are passed on as they are, so only chosen ones need memory.
    chosen = {k: Memory(v.dtype, v.shape) for k, v in job.chosen.items() if k in result.parameters}
    writers = Entry[Writer](entry.name, values, parameters=chosen)
    [outcome] = run_plan(stream, plan, lambda _: writers)
    if outcome.failure:
        raise CheckError(outcome.failure)
    for warning in filter(None, (notice, *job.warnings, *outcome.warnings)):
        warnings.warn(warning, Notice, stacklevel=3)
    parameters = {k: chosen.get(k) or job.given[k] for k in result.parameters}
    tensor = Tensor(Entry(entry.name, values, result.granularity, parameters))
    tensor.saturated, tensor.sqnr_db = outcome.tally.saturated, outcome.tally.sqnr_db
    tensor.output_sqnr_db = outcome.tally.output_sqnr_db
    return tensor


def _takes(keywords: Mapping[str, object]) -> Callable[[Function], Function]:
    """Have `help` and `inspect` list the keywords that `**options` stands for."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        for name in [name for name in keywords if name not in signature.parameters]:
            own.append(Parameter(name, Parameter.KEYWORD_ONLY, default=keywords[name]))
        vars(function)["__signature__"] = signature.replace(parameters=own)
        return function

    return decorate


def _keywords(kind: Any) -> dict[str, object]:
    return {key: getattr(kind, key, None) for key in flags_of(kind)} | (_run.__kwdefaults__ or {})


@_takes(_keywords(QuantizeOptions))
def quantize(x: Values, *, stats: bool = False, **options: Any) -> Tensor:
    """Turn floats, or codes, into codes. Without `scale`, the parameters come from the data."""
    return _run("quantize", x, stats=stats or options.get("min_sqnr") is not None, **options)


@_takes(_keywords(DequantizeOptions))
def dequantize(q: Values, **options: Any) -> Tensor:
    """Turn codes into floats, with a Tensor's own parameters unless others are given."""
    return _run("dequantize", q, **options)


@_takes(_keywords(CastOptions))
def cast(x: Values, dtype: object, **options: Any) -> Tensor:
    """Convert stored values to another element type, with no regard to scale and offset."""
    return _run("cast", x, dtype=dtype, **options)


@_takes(_keywords(GemmOptions))
def requantize_gemm(a: Values, b: Values | None = None, **options: Any) -> Tensor:
    """Pass accumulators, or the product of two matrices of codes, through an output stage."""
    return _run("requantize-gemm", a, b=None if b is None else as_entry(b), **options)


@_takes(READING)
def load(path: FilePath, **options: Any) -> Tensor:
    """Read the one tensor of a file, or `FILE:NAME`, with its parameters."""
    with _opened(path, read_options(**options)) as source:
        if len(source.entries) != 1:
            raise InputError(f"{path} holds {listed(source.entries)}: use FILE:NAME, or load_all")
        return Tensor(held_entry(next(iter(source.entries.values()))))


@_takes(READING)
def load_all(path: FilePath, **options: Any) -> dict[str, Tensor]:
    """Read every tensor of a file or a checkpoint folder, by name."""
    with _opened(path, read_options(**options)) as source:
        tensors = {name: Tensor(held_entry(entry)) for name, entry in source.entries.items()}
        return tensors | {alias: tensors[name] for alias, name in source.aliases.items()}


def save(path: FilePath, tensors: Values | Mapping[str, Values], *, bare: bool = False) -> None:
    """Write a tensor, or several by name, in the format of the path's suffix."""
    named = tensors if isinstance(tensors, Mapping) else {"data": tensors}
    entries = [as_entry(tensor, name) for name, tensor in named.items()]
    output = Output(os.fspath(path), list(entries), bare=bare)
    with file_errors(), formats.create_output(output) as writers:
        plan = Plan(tuple(map(copy_job, entries)))
        run_plan(Stream(open_device("cpu-ref")[0]), plan, lambda job: writers[job.result.name])
    if formats.is_gguf(output.target, None):
        from qtool.models.targets.llama_cpp.writing import bare_cautions

        for warning in bare_cautions(output):
            warnings.warn(warning, Notice, stacklevel=2)


@contextmanager
def _opened(path: FilePath, options: ReadOptions) -> Iterator[Input]:
    with file_errors(), closing(open_input(os.fspath(path), options)) as source:
        formats.check_word_bits(options.word_bits, [source])
        yield source
        source.finish()
