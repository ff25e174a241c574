"""The header of one GGUF file, checked against the file's size.

    "GGUF", u32 version, u64 tensor count, u64 key count, keys, tensor records, padding, data

A tensor's record is its name, u32 rank, u64 lengths with the row's first, u32 type, and the u64
offset of its data. The header and each tensor are padded with zeros to `general.alignment`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from qtool.errors import InputError
from qtool.formats import limits
from qtool.formats.gguf.cursor import Cursor
from qtool.formats.gguf.keys import ALIGNMENT, Key, alignment, read_keys
from qtool.formats.gguf.tensor_types import DTYPES
from qtool.storage.input_file import InputFile
from qtool.types.dtype import DType, Shape

MAGIC = b"GGUF"
VERSION = 3  # version 2 differs only in that it could not be big-endian


class Stored(NamedTuple):
    """A tensor in a file."""

    name: str
    shape: Shape  # in NumPy's order, with the row's length last
    dtype: DType
    file: InputFile
    offset: int
    nbytes: int


class FileHeader(NamedTuple):
    file: InputFile
    keys: dict[str, Key]
    tensors: list[Stored]
    extra_bytes: int  # after the last tensor and its padding


def padded(size: int, step: int) -> int:
    return size + -size % step


def read_header(file: InputFile) -> FileHeader:
    cursor = Cursor(file)
    if (magic := cursor.take(4)) != MAGIC:
        raise InputError(f"{file.label} is no GGUF file: it starts with {magic!r}, not {MAGIC!r}")
    _check_version(cursor.number("I"), file.label)
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    limits.at_most(tensor_count, limits.TENSORS, "tensors", file.label)
    limits.at_most(key_count, limits.GGUF_KEYS, "keys", file.label)
    keys = read_keys(cursor, key_count)
    step = alignment(keys, file.label)
    records = [_record(cursor) for _ in range(tensor_count)]

    start = padded(cursor.position, step)
    end, tensors = cursor.position, []
    for record in records:
        expected = padded(end, step) - start
        if record.offset != expected:
            raise InputError(
                f"{file.label} is damaged: {record.name!r:.80} starts at {record.offset:,}, and "
                f"with {ALIGNMENT} {step} it should start at {expected:,}"
            )
        tensors.append(record._replace(offset=start + expected))
        end = start + expected + record.nbytes
    file.require(end)
    return FileHeader(file, keys, tensors, max(0, file.size - padded(end, step)))


def _check_version(version: int, label: str) -> None:
    if version in (2 << 24, 3 << 24):
        raise InputError(
            f"{label} is a big-endian GGUF file: make it little-endian with gguf-convert-endian"
        )
    if version not in (2, VERSION):
        way_out = "upgrade qtool" if version > VERSION else "convert the model again"
        raise InputError(f"{label} has GGUF version {version}, and qtool reads 2 and 3: {way_out}")


def _record(cursor: Cursor) -> Stored:
    """Read one tensor's record. Its offset counts from the start of the data."""
    name, rank = cursor.name(), cursor.number("I")
    where = f"{cursor.file.label}: {name!r:.80}"
    limits.at_most(rank, limits.RANK, "dimensions", where)
    shape = limits.checked_shape([cursor.number("Q") for _ in range(rank)][::-1], where)
    number, offset = cursor.number("I"), cursor.number("Q")
    dtype = DTYPES.get(number)
    if dtype is None:
        raise InputError(
            f"{where} has the unknown ggml type {number}: the file is damaged, or it comes from a "
            "fork or a newer version of llama.cpp"
        )
    if (shape or (1,))[-1] % dtype.group:
        raise InputError(
            f"{where} is damaged: its shape is {list(shape)}, and rows of {dtype} are "
            f"multiples of {dtype.group}"
        )
    return Stored(name, shape, dtype, cursor.file, offset, dtype.nbytes(math.prod(shape)))
