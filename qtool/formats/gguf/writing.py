"""Writes a GGUF model, as one file or as llama.cpp's shards. Keys are copied byte for byte."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from qtool.arrays import Entry, Header
from qtool.errors import InputError
from qtool.formats import limits, record
from qtool.formats.base import Output, Writers
from qtool.formats.foreign import suffix_of
from qtool.formats.gguf.cursor import encoded
from qtool.formats.gguf.header import MAGIC, VERSION, padded
from qtool.formats.gguf.keys import (
    ALIGNMENT,
    SPLIT_KEYS,
    USUAL_ALIGNMENT,
    Key,
    alignment,
    key_from_text,
    new_key,
)
from qtool.formats.gguf.reading import SUFFIX, GgufInput, part_name
from qtool.formats.gguf.tensor_types import NUMBERS
from qtool.storage.disk import File, Region, descriptor_share, identity
from qtool.storage.sink import check_writable, is_stream, status_of

OPENING = struct.Struct("<4sIQQ")  # the magic, the version, and the counts of tensors and keys


class Part(NamedTuple):
    """One file of the output."""

    path: str
    keys: list[Key]
    tensors: list[Entry[Header]]
    records: bytes
    offsets: list[int]  # of each tensor, in the file
    size: int


def check(output: Output) -> list[Part]:
    for entry in output.entries:
        _check_type(entry, output.target)
    keys = _keys(output)
    names = [entry.name for entry in output.entries]
    record.check_names(names, output.target, any_bytes=isinstance(output.source, GgufInput))
    for name in (*names, *keys):
        length = len(encoded(name)) - 8
        limits.at_most(length, limits.GGUF_NAME_BYTES, "bytes in a name", output.target)

    parts = [_part(output.target, keys, output.entries)]
    if output.split_bytes is not None and parts[0].size > output.split_bytes:
        parts = _shards(output, keys, output.split_bytes)
    for part in parts:
        _check_spares_inputs(output, part.path)
    return parts


def size(output: Output) -> int:
    return sum(part.size for part in check(output))


@contextmanager
def write(output: Output) -> Iterator[Writers]:
    """Write the file or its shards, none of which takes its name before all are complete."""
    writers: Writers = {}
    with ExitStack() as files:
        for part in output.placement:
            file = files.enter_context(output._replace(target=part.path).open(part.size))
            _write_header(file, part, output)
            for (name, values, _, _), offset in zip(part.tensors, part.offsets, strict=True):
                writers[name] = Entry(name, Region(values.dtype, values.shape, file, offset))
        yield writers


def _write_header(file: File, part: Part, output: Output) -> None:
    file.write(part.size - 1, b"\0")  # padding is never written, and reads as zeros
    file.write(0, OPENING.pack(MAGIC, VERSION, len(part.tensors), len(part.keys)))
    position = OPENING.size
    for key in part.keys:
        if isinstance(key.stored, bytes):
            file.write(position, key.stored)
        else:
            assert isinstance(output.source, GgufInput)
            file.copy(position, output.source.parts[0].file, key.stored.start, len(key.stored))
        position += len(key.stored)
    file.write(position, part.records)


def _check_type(entry: Entry[Header], target: str) -> None:
    dtype = entry.values.dtype
    if entry.parameters:
        raise InputError(
            f"{target}: GGUF has no place for the scales of {entry.name!r} ({dtype}). Use one of "
            "ggml's types (--dtype q8_0, --dtype ggml_mxfp4, --scheme Q4_K_M) or --fake, or write "
            "a .safetensors file"
        )
    if dtype not in NUMBERS:
        plain = ", ".join(str(row) for row in NUMBERS if not row.packed)
        raise InputError(
            f"{target}: GGUF cannot hold {entry.name!r}, which is {dtype}. Cast it to one of "
            f"{plain}, or write a .safetensors file"
        )


def _check_spares_inputs(output: Output, path: str) -> None:
    """Neither side may replace a part of the other, since a model's files are useless alone."""
    status, source = status_of(path), output.source
    for opened in filter(None, (source, *output.inputs)):
        if status is None or identity(status) not in opened.identities:
            continue
        if isinstance(opened, GgufInput) and len(opened.parts) > 1:
            raise InputError(
                f"{path} is one file of a split input, and the others are useless without it: "
                "choose another output with -o"
            )
        if path != output.target:
            raise InputError(f"the shard {path} is an input: choose another output with -o")


def _keys(output: Output) -> dict[str, Key]:
    """Return the input's keys, and those that are set. These go to the end, as in ggml."""
    keys = dict(output.carried.keys) if isinstance(output.carried, GgufInput) else {}
    for name, text in output.metadata.items():
        keys[name] = key_from_text(name, text, keys.pop(name, None))
    if alignment(keys, output.target) < USUAL_ALIGNMENT:
        if ALIGNMENT in output.metadata:
            raise InputError(f"llama.cpp needs a {ALIGNMENT} of {USUAL_ALIGNMENT} or more")
        keys[ALIGNMENT] = new_key(ALIGNMENT, "uint32", USUAL_ALIGNMENT)
    limits.at_most(len(keys), limits.GGUF_KEYS, "keys", output.target)
    return keys


def _record(entry: Entry[Header], offset: int) -> bytes:
    shape, number = entry.values.shape, NUMBERS[entry.values.dtype]
    fields = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, offset)
    return encoded(entry.name) + fields


def _part(path: str, keys: dict[str, Key], tensors: list[Entry[Header]]) -> Part:
    step, records, offsets, data_bytes = alignment(keys, path), bytearray(), [], 0
    for entry in tensors:
        records += _record(entry, data_bytes)
        offsets.append(data_bytes)
        data_bytes += padded(entry.nbytes, step)
    header_bytes = _opening_bytes(keys) + len(records)
    limits.at_most(header_bytes, limits.GGUF_HEADER_BYTES, "bytes of header", path)
    start = padded(header_bytes, step)
    offsets = [start + offset for offset in offsets]
    return Part(path, list(keys.values()), tensors, bytes(records), offsets, start + data_bytes)


def _opening_bytes(keys: dict[str, Key]) -> int:
    return OPENING.size + sum(len(key.stored) for key in keys.values())


def _shards(output: Output, keys: dict[str, Key], most: int) -> list[Part]:
    """Fill files of at most `most` bytes in turn. Only the first has the model's keys."""
    if is_stream(output.target) or suffix_of(output.target) != SUFFIX:
        raise InputError(f"--split-size writes several files: give -o a name that ends in {SUFFIX}")

    def keys_of(index: int, count: int) -> dict[str, Key]:
        kept = {name: key for name, key in keys.items() if index == 0 or name == ALIGNMENT}
        values = zip(SPLIT_KEYS.items(), (index, count, len(output.entries)), strict=True)
        return kept | {name: new_key(name, kind, value) for (name, kind), value in values}

    headers = _opening_bytes(keys_of(0, 0)), _opening_bytes(keys_of(1, 0))
    groups = _groups(output.entries, headers, alignment(keys, output.target), most)
    if len(groups) > descriptor_share():
        raise InputError(
            f"--split-size would make {len(groups):,} files, and only {descriptor_share():,} can "
            "be open at once: give a larger size"
        )
    parts = []
    for index, group in enumerate(groups):
        path = part_name(output.target, index, len(groups))
        check_writable(path, folder=False)
        parts.append(_part(path, keys_of(index, len(groups)), group))
    if (largest := max(part.size for part in parts)) > most:
        raise InputError(
            f"a shard holds whole tensors, so --split-size must be at least {largest}, not {most}"
        )
    return parts


def _groups(
    entries: Sequence[Entry[Header]], headers: tuple[int, int], step: int, most: int
) -> list[list[Entry[Header]]]:
    """Share the tensors out. `headers` are the bytes before the first and the other files' own."""
    groups: list[list[Entry[Header]]] = [[]]
    header, data = headers[0], 0
    for entry in entries:
        more_header, more_data = len(_record(entry, 0)), padded(entry.nbytes, step)
        if padded(header + more_header, step) + data + more_data > most:
            groups.append([])
            header, data = headers[1], 0
        groups[-1].append(entry)
        header, data = header + more_header, data + more_data
    return groups
