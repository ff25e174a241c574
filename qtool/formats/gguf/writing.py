"""Writes one GGUF file. Keys and undecoded tensors go from file to file, byte for byte."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from qtool.arrays import Entry, Header
from qtool.errors import InputError
from qtool.formats import limits, record
from qtool.formats.base import Output, Writers
from qtool.formats.gguf.cursor import encoded
from qtool.formats.gguf.header import MAGIC, VERSION, Stored, padded
from qtool.formats.gguf.keys import Key, alignment, key_from_text
from qtool.formats.gguf.reading import GgufInput
from qtool.formats.gguf.tensor_types import NUMBERS
from qtool.storage.disk import Region, identity
from qtool.storage.sink import status_of


class GgufPlacement(NamedTuple):
    keys: list[Key]
    tensors: list[Entry[Header] | Stored]
    records: bytes
    offsets: list[int]  # of each tensor, in the file
    size: int


def check(output: Output) -> None:
    for entry in output.entries:
        _check_type(entry, output.target)
    _placement(output)
    source, status = output.source, status_of(output.target)
    split = isinstance(source, GgufInput) and len(source.parts) > 1
    if source and split and status and identity(status) in source.identities:
        raise InputError(
            f"{output.target} is one file of a split input, and the others are useless without "
            "it: choose another output with -o"
        )


def size(output: Output) -> int:
    return _placement(output).size


@contextmanager
def write(output: Output) -> Iterator[Writers]:
    keys, tensors, records, offsets, size = _placement(output)
    with output.open(size) as file:
        file.write(size - 1, b"\0")  # padding is never written, and reads as zeros
        start = MAGIC + struct.pack("<IQQ", VERSION, len(tensors), len(keys))
        file.write(0, start)
        position = len(start)
        for key in keys:
            if isinstance(key.stored, bytes):
                file.write(position, key.stored)
            else:
                assert isinstance(output.source, GgufInput)
                origin = output.source.parts[0].file
                file.copy(position, origin, key.stored.start, len(key.stored))
            position += len(key.stored)
        file.write(position, records)
        writers: Writers = {}
        for tensor, offset in zip(tensors, offsets, strict=True):
            if isinstance(tensor, Stored):
                file.copy(offset, tensor.file, tensor.offset, tensor.nbytes)
            else:
                values = Region(tensor.values.dtype, tensor.values.shape, file, offset)
                writers[tensor.name] = Entry(tensor.name, values)
        yield writers


def _check_type(entry: Entry[Header], target: str) -> None:
    dtype = entry.values.dtype
    if entry.parameters:
        raise InputError(
            f"{target}: GGUF has no place for the scales of {entry.name!r} ({dtype}). Use one of "
            "ggml's types (--dtype q8_0, --scheme Q4_K_M) or --fake, or write a .safetensors file"
        )
    if dtype not in NUMBERS:
        plain = ", ".join(str(row) for row in NUMBERS if not row.packed)
        raise InputError(
            f"{target}: GGUF cannot hold {entry.name!r}, which is {dtype}. Cast it to one of "
            f"{plain}, or write a .safetensors file"
        )


def _placement(output: Output) -> GgufPlacement:
    source, label = output.carried, output.target
    keys: dict[str, Key] = {}
    tensors: list[Entry[Header] | Stored] = list(output.entries)
    if isinstance(source, GgufInput):
        keys = dict(source.keys)
        for place, tensor in enumerate(source.tensors.values()):
            if tensor.name in source.others:
                tensors.insert(place, tensor)
    for name, text in output.metadata.items():  # a key that is set goes to the end, as in ggml
        keys[name] = key_from_text(name, text, keys.pop(name, None))
    names = [tensor.name for tensor in tensors]
    record.check_names(names, label, any_bytes=isinstance(output.source, GgufInput))
    for name in (*names, *keys):
        limits.at_most(len(encoded(name)) - 8, limits.GGUF_NAME_BYTES, "bytes in a name", label)

    step, records, offsets, data_bytes = alignment(keys, label), bytearray(), [], 0
    for item in tensors:
        if isinstance(item, Stored):
            shape, number = item.shape, item.type_number
        else:
            shape, number = item.values.shape, NUMBERS[item.values.dtype]
        records += encoded(item.name)
        records += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, data_bytes)
        offsets.append(data_bytes)
        data_bytes += padded(item.nbytes, step)
    header_bytes = 24 + sum(len(key.stored) for key in keys.values()) + len(records)
    limits.at_most(header_bytes, limits.GGUF_HEADER_BYTES, "bytes of header", label)
    limits.at_most(len(keys), limits.GGUF_KEYS, "keys", label)
    start = padded(header_bytes, step)
    offsets = [start + offset for offset in offsets]
    return GgufPlacement(list(keys.values()), tensors, bytes(records), offsets, start + data_bytes)
