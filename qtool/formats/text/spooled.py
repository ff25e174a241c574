"""What the text formats share: values pass through a spool file, on their way in and out."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats import limits, record
from qtool.formats.base import LONE_NAME, FileInput, Output, ReadOptions, Writers
from qtool.storage.disk import Region, Spool, blaming
from qtool.storage.input_file import InputFile
from qtool.storage.sink import spool_folder, whole_file
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.table import TYPES, UINT8


class TextInput(FileInput):
    """A file of one tensor."""

    def __init__(
        self, file: InputFile, suffix: str, values: Reader, passed_over: list[str]
    ) -> None:
        super().__init__(file, suffix, container=False)
        self.entries, self._passed_over = {LONE_NAME: Entry(LONE_NAME, values)}, passed_over

    def missing_from(self, suffix: str) -> list[str]:
        return self._passed_over


class _Unpacked(Reader):
    """Codes of a packed type that lie one to a byte."""

    def __init__(self, dtype: DType, shape: Shape, codes: Reader) -> None:
        super().__init__(dtype, shape)
        self._codes = codes

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        return self.dtype.repack(self._codes.chunk(start, count))


def collected(file: InputFile, dtype: DType, pieces: Iterable[NDArray]) -> Region:
    """Collect the codes of `pieces` in a flat array. Those of a packed type take a byte each."""
    if dtype.self_scaled:
        raise InputError(f"{file.label}: text cannot hold the blocks of {dtype}")
    spool, start = file.scratch.reserve(0)
    size = 0
    for piece in pieces:
        spool.write(start + size, piece.tobytes())
        size += piece.nbytes
    file.scratch.reserve(size)
    return Region(UINT8 if dtype.packed else dtype, (size // dtype.storage.itemsize,), spool, start)


def shaped(codes: Region, dtype: DType, shape: Shape) -> Reader:
    if dtype.packed:
        return _Unpacked(dtype, shape, codes)
    return Region(dtype, shape, codes.file, codes.offset)


def shape_for(count: int, options: ReadOptions, label: str) -> Shape | None:
    """Return the shape that the user gave, or else the one that the run expects, if it fits."""
    if options.shape is not None:
        if (needed := math.prod(options.shape)) != count:
            raise InputError(
                f"{label} has {count:,} values, and {list(options.shape)} takes {needed:,}"
            )
        return options.shape
    if (likely := options.likely_shape) is None:
        return None
    size = math.prod(likely)
    if count == size:
        return likely
    stacked = likely[:1] == (1,) and size and count % size == 0  # several inputs of a model
    return (count // size, *likely[1:]) if stacked else None


def comment(entry: Entry[Any], **more: object) -> bytes:
    """Return the entry's record and name as a comment. JSON keeps the name to that one line."""
    fields = json.loads(record.describe(entry, native=False) or "")
    return f"// {json.dumps(fields | {'name': entry.name} | more)}\n".encode()


def described(text: str, label: str) -> tuple[DType, Shape, dict[str, Any]]:
    """Return the type, the shape and all the fields of such a comment."""
    where = f"{label}: the record in its comment"
    fields = limits.json_object(text, where)
    if fields.get(record.KEY) != record.VERSION:
        raise InputError(f"{where} is not of format version {record.VERSION}: upgrade qtool")
    if (dtype := TYPES.get(str(fields.get("dtype")))) is None:
        raise InputError(f"{where} is damaged: {fields.get('dtype')!r:.40} is no type")
    return dtype, limits.checked_shape(fields.get("shape"), where), fields


def check_one_tensor(output: Output) -> None:
    if (dtype := output.entries[0].values.dtype).self_scaled:
        raise InputError(
            f"{output.target} cannot hold the blocks of {dtype}: write a .bin or .h file, or "
            "dequantize them"
        )


@contextmanager
def written(
    output: Output,
    entries: list[Entry[Any]],
    text: Callable[[list[Entry[Reader]]], Iterable[bytes]],
) -> Iterator[Writers]:
    """Give writers for `entries`. Once they are full, `text` makes the file from them."""
    with (
        whole_file(output.target) as path,
        closing(Spool(spool_folder(output.target), output.target)) as spool,
    ):
        stored = [
            record.rebuilt(
                entry, lambda _, part: Region(part.dtype, part.shape, *spool.reserve(part.nbytes))
            )
            for entry in entries
        ]
        yield {entry.name: entry for entry in stored}
        with blaming(output.target), open(path, "xb") as file:
            file.writelines(text(list(stored)))
