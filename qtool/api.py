"""The Python API: the commands' plans and kernels, on arrays. Keywords are the options' names."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from numpy.typing import ArrayLike

from qtool import formats, layouts
from qtool.arrays import Entry, Memory, Reader, Writer
from qtool.devices import open_device
from qtool.errors import CheckError, InputError, describe
from qtool.formats.base import Input, Output, ReadOptions, listed
from qtool.plan.cast import CastOptions, CastPlanner
from qtool.plan.dequantize import DequantizeOptions, DequantizePlanner
from qtool.plan.gemm import GemmPlanner
from qtool.plan.job import Job, Planner, copy
from qtool.plan.options import BlockSize, Numbers
from qtool.plan.quantize import QuantizeOptions, QuantizePlanner
from qtool.plan.stage import GemmOptions
from qtool.run.stream import Stream
from qtool.tensor import Tensor, as_entry, destination
from qtool.types import table as dtypes
from qtool.types.dtype import NDArray, Shape

__all__ = [
    "Tensor",
    "cast",
    "dequantize",
    "load",
    "load_all",
    "quantize",
    "requantize_gemm",
    "save",
]

Values = Tensor | ArrayLike
FilePath = str | os.PathLike[str]


def quantize(
    x: Values,
    *,
    scale: Numbers | None = None,
    offset: Numbers | None = None,
    dtype: object = "uint8",
    axis: int | None = None,
    block_size: BlockSize | None = None,
    block_axis: int | None = None,
    symmetric: bool | None = None,
    calibrate: str | None = None,
    percentile: float | None = None,
    scale_dtype: object = None,
    rounding: str | None = None,
    nan: str = "error",
    fake: bool = False,
    stats: bool = False,
    min_sqnr: float | None = None,
    input_scale: Numbers | None = None,
    input_offset: Numbers | None = None,
    input_dtype: object = None,
    match: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    out: NDArray | None = None,
) -> Tensor:
    """Floats, or codes, to codes. Without `scale`, scale and offset come from the data."""
    stats = stats or min_sqnr is not None
    given = locals()
    planner = QuantizePlanner(QuantizeOptions(*(given[name] for name in QuantizeOptions._fields)))
    return _run(planner, as_entry(x, input_dtype=input_dtype), device, threads, out)


def dequantize(
    q: Values,
    *,
    dtype: object = "float32",
    scale: Numbers | None = None,
    offset: Numbers | None = None,
    axis: int | None = None,
    block_size: BlockSize | None = None,
    block_axis: int | None = None,
    input_dtype: object = None,
    match: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    out: NDArray | None = None,
) -> Tensor:
    """Codes to floats, with a Tensor's own parameters unless others are given."""
    options = DequantizeOptions(dtype, scale, offset, axis, block_size, block_axis, match)
    return _run(
        DequantizePlanner(options), as_entry(q, input_dtype=input_dtype), device, threads, out
    )


def cast(
    x: Values,
    dtype: object,
    *,
    overflow: str = "saturate",
    rounding: str | None = None,
    input_dtype: object = None,
    device: str | None = None,
    threads: int | None = None,
    out: NDArray | None = None,
) -> Tensor:
    """Stored values to another element type, with no regard to scale and offset."""
    planner = CastPlanner(CastOptions(dtype, overflow, rounding))
    return _run(planner, as_entry(x, input_dtype=input_dtype), device, threads, out)


def requantize_gemm(
    a: Values,
    b: Values | None = None,
    *,
    dtype: object = None,
    stage: str | None = None,
    multiplier: Numbers | None = None,
    shift: Numbers | None = None,
    a_scale: Numbers | None = None,
    b_scale: Numbers | None = None,
    scale: Numbers | None = None,
    a_offset: Numbers | None = None,
    b_offset: Numbers | None = None,
    bias: Numbers | None = None,
    offset: Numbers | None = None,
    min: int | None = None,
    max: int | None = None,
    transpose_b: bool = False,
    output_3d_depth: int = 1,
    match: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    out: NDArray | None = None,
) -> Tensor:
    """Int32 accumulators, or the product of two 8-bit matrices, through an output stage."""
    given: dict[str, Any] = locals() | {"b": None if b is None else as_entry(b)}
    planner = GemmPlanner(GemmOptions(*(given[name] for name in GemmOptions._fields)))
    return _run(planner, as_entry(a), device, threads, out)


def load(
    path: FilePath,
    *,
    input_dtype: object = None,
    shape: Shape | None = None,
    follow_external: bool = False,
) -> Tensor:
    """The one tensor of a file, or `FILE:NAME`, with its parameters."""
    with _opened(path, input_dtype, shape, follow_external) as source:
        if len(source.entries) != 1:
            raise InputError(f"{path} holds {listed(source.entries)}: use FILE:NAME, or load_all")
        return _held(next(iter(source.entries.values())))


def load_all(
    path: FilePath,
    *,
    input_dtype: object = None,
    shape: Shape | None = None,
    follow_external: bool = False,
) -> dict[str, Tensor]:
    """Every tensor of a file or a checkpoint folder, by name."""
    with _opened(path, input_dtype, shape, follow_external) as source:
        tensors = {name: _held(entry) for name, entry in source.entries.items()}
        return tensors | {alias: tensors[name] for alias, name in source.aliases.items()}


def save(path: FilePath, tensors: Values | Mapping[str, Values], *, bare: bool = False) -> None:
    """Write a tensor, or several by name, in the format of the path's suffix."""
    named = tensors if isinstance(tensors, Mapping) else {"data": tensors}
    entries = [as_entry(tensor, name) for name, tensor in named.items()]
    stream = Stream(open_device("cpu-ref")[0])
    output = Output(os.fspath(path), list(entries), bare=bare)
    with _file_errors(), formats.create_output(output) as writers:
        for entry in entries:
            Job(entry).run(stream, writers[entry.name])


def _run(
    planner: Planner,
    entry: Entry[Reader],
    name: str | None,
    threads: int | None,
    out: NDArray | None,
) -> Tensor:
    job = planner.plan(entry)
    device, notice = open_device(name)
    stream, result = Stream(device, threads), job.result
    for op in job.ops:
        stream.kernel(op)
    values = destination(result.values, out, entry.values)
    # Given parameters are passed on as they are; only chosen ones need memory.
    given = {k: v for k, v in result.parameters.items() if isinstance(v, Reader)}
    chosen = {k: Memory(v.dtype, v.shape) for k, v in result.parameters.items() if k not in given}
    tally = job.run(stream, Entry[Writer](result.name, values, result.granularity, chosen))
    if shortfall := job.shortfall(tally):
        raise CheckError(shortfall)
    for warning in filter(None, (notice, *job.warnings)):
        warnings.warn(warning, RuntimeWarning, stacklevel=3)
    tensor = Tensor(Entry(result.name, values, result.granularity, given | chosen))
    tensor.saturated, tensor.sqnr_db = tally.saturated, tally.sqnr_db
    return tensor


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(describe(error)) from error


@contextmanager
def _opened(path: FilePath, dtype: object, shape: Shape | None, follow: bool) -> Iterator[Input]:
    row = None if dtype is None else dtypes.parse(dtype, option="input_dtype")
    options = ReadOptions(row, None if shape is None else tuple(shape), follow)
    with _file_errors(), closing(layouts.open_input(os.fspath(path), options)) as source:
        yield source
        source.finish()


def _held(entry: Entry[Reader]) -> Tensor:
    def hold(reader: Reader) -> Memory:
        memory = Memory(reader.dtype, reader.shape)
        copy(reader, memory)
        return memory

    parameters = {name: hold(reader) for name, reader in entry.parameters.items()}
    return Tensor(Entry(entry.name, hold(entry.values), entry.granularity, parameters))
