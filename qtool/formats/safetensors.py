"""`.safetensors`: the length of a JSON header, that header, and the arrays with no gap between."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from qtool.arrays import Entry, Header, Reader
from qtool.errors import InputError
from qtool.formats import limits, record
from qtool.formats.base import FileInput, Input, Opaque, Output, ReadOptions, Writers
from qtool.storage.disk import File, Region
from qtool.storage.input_file import InputFile
from qtool.types.dtype import DType, Shape
from qtool.types.table import TYPES

_METADATA = "__metadata__"
_BY_CODE = {row.safetensors: row for row in TYPES.values() if row.safetensors}
_json = json.JSONEncoder(separators=(",", ":")).encode


class Foreign(NamedTuple):
    """An array of a type that is not in the table. Its bytes are carried over."""

    code: str
    shape: Shape
    file: File
    offset: int
    nbytes: int


class Contents(Input):
    """What one safetensors file and a folder of them have in common."""

    metadata: dict[str, str]  # without the records
    foreign: dict[str, Foreign]

    def opaque(self, name: str) -> Opaque:
        code, shape, file, offset, nbytes = self.foreign[name]
        return Opaque(f"{code:.20} {list(shape)}", file.pieces(offset, offset + nbytes))

    def described_keys(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"type": "string", "length": None, "value": text}
            for name, text in self.metadata.items()
        }

    def missing_from(self, suffix: str) -> list[str]:
        if suffix in (".safetensors", ""):
            return []
        keys = [key for key in self.metadata if key != "format"]  # that only names a framework
        return super().missing_from(suffix) + [f"the metadata {key!r}" for key in keys]


class SafetensorsInput(FileInput, Contents):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file, ".safetensors", container=True)
        file.require(8)
        length = int.from_bytes(file.read(0, 8), "little")
        limits.at_most(length, limits.JSON_BYTES, "bytes of safetensors header", self.label)
        file.require(8 + length)
        header = limits.json_object(file.read(8, length), f"{self.label}: the header")
        records = self._split_metadata(header.pop(_METADATA, None))
        limits.at_most(len(header), limits.TENSORS, "tensors", self.label)
        self.names = list(header)
        self.foreign = {}
        arrays: dict[str, Reader] = {}
        spans = []
        for name in self.names:
            code, shape, begin, end = self._described(name, header.pop(name))
            spans.append((begin, end, name))
            if code in _BY_CODE:
                arrays[name] = Region(_BY_CODE[code], shape, file, 8 + length + begin)
            else:
                self.foreign[name] = Foreign(code, shape, file, 8 + length + begin, end - begin)
        self._check_spans(spans, 8 + length)
        self.entries = record.assemble(arrays, records, self.label)
        self.others = {name: f"{array.code!r:.20} data" for name, array in self.foreign.items()}

    def _split_metadata(self, metadata: object) -> dict[str, str]:
        metadata = {} if metadata is None else metadata
        if not isinstance(metadata, dict) or not all(type(v) is str for v in metadata.values()):
            raise InputError(f"{self.label} is damaged: its metadata is not a map of strings")
        self.metadata, records = {}, {}
        for key, text in metadata.items():
            if key.endswith(record.SUFFIX) and record.is_record(text):
                records[key.removesuffix(record.SUFFIX)] = text
            else:
                self.metadata[key] = text
        return records

    def _described(self, name: str, fields: object) -> tuple[str, Shape, int, int]:
        where = f"{self.label}: {name!r}"
        match fields:
            case {"dtype": str(code), "shape": sizes, "data_offsets": [int(begin), int(end)]} if (
                0 <= begin <= end
            ):
                shape = limits.checked_shape(sizes, where)
            case _:
                raise InputError(f"{where} is damaged: the header describes it as {fields!r:.120}")
        if code in _BY_CODE and end - begin != (needed := _BY_CODE[code].nbytes(math.prod(shape))):
            raise InputError(
                f"{where} is damaged: {code} {shape} takes {needed:,} bytes, and the header gives "
                f"it {end - begin:,}"
            )
        return code, shape, begin, end

    def _check_spans(self, spans: list[tuple[int, int, str]], start: int) -> None:
        position, previous = 0, ""
        for begin, end, name in sorted(spans):
            if begin < position:
                raise InputError(
                    f"{self.label} is damaged: the data of {previous!r} and {name!r} overlap"
                )
            if begin > position:
                raise InputError(
                    f"{self.label} is damaged: {begin - position:,} bytes before {name!r} belong "
                    "to no tensor"
                )
            position, previous = end, name
        self.input_file.require(start + position)
        if extra := self.input_file.size - start - position:
            raise InputError(f"{self.label} is damaged: {extra:,} bytes follow its last tensor")


class Placement:
    """The header of one output file, and the offset of each of its arrays."""

    def __init__(
        self,
        entries: Iterable[Entry[Header]],
        foreign: Mapping[str, Foreign],
        metadata: Mapping[str, str],
        label: str,
    ) -> None:
        self._entries = list(entries)
        self._foreign = foreign
        # A model has many tensors and few shapes, so they share their descriptions.
        stored = cache(_stored)
        self.names: list[str] = []
        arrays: list[_Array] = []
        records = []
        for entry in self._entries:
            for name, part in record.parts(entry).items():
                self.names.append(name)
                arrays.append(stored(part.dtype, part.shape))
            if text := record.describe(entry, native=entry.values.dtype.safetensors is not None):
                records.append((entry.name + record.SUFFIX, text))
        self.names += foreign
        arrays += [_array(array.code, array.shape, array.nbytes) for array in foreign.values()]
        record.check_names(self.names, label)
        record.check_names([*metadata, *(key for key, _ in records)], label)
        if _METADATA in self.names:
            raise InputError(f"{label} cannot hold a tensor named {_METADATA!r}: rename it")
        # Wide types go first, so that every array is aligned for readers that map the file.
        self._offsets, self.data_bytes = [0] * len(arrays), 0
        for index in sorted(range(len(arrays)), key=lambda index: -arrays[index].alignment):
            self._offsets[index] = self.data_bytes
            self.data_bytes += arrays[index].nbytes
        members = [
            f'{_json(name)}:{{{array.fields},"data_offsets":[{at},{at + array.nbytes}]}}'
            for name, array, at in zip(self.names, arrays, self._offsets, strict=True)
        ]
        if metadata or records:
            members.insert(0, f'"{_METADATA}":{_json({**metadata, **dict(records)})}')
        encoded = f"{{{','.join(members)}}}".encode()
        encoded += b" " * (-len(encoded) % 8)
        limits.at_most(len(encoded), limits.JSON_BYTES, "bytes of safetensors header", label)
        self._header = len(encoded).to_bytes(8, "little") + encoded
        self.size = len(self._header) + self.data_bytes

    def begin(self, file: File) -> Writers:
        """Write the header and the foreign arrays, and give Writers for the entries."""
        file.write(0, self._header)
        offsets = (len(self._header) + offset for offset in self._offsets)

        def region(name: str, part: Header) -> Region:
            return Region(part.dtype, part.shape, file, next(offsets))

        writers: Writers = {entry.name: record.rebuilt(entry, region) for entry in self._entries}
        for array, offset in zip(self._foreign.values(), offsets, strict=True):
            file.copy(offset, array.file, array.offset, array.nbytes)
        return writers


class _Array(NamedTuple):
    fields: str  # its type and shape, as the header has them
    nbytes: int
    alignment: int


def _array(code: str, shape: Shape, nbytes: int) -> _Array:
    alignment = _BY_CODE[code].storage.itemsize if code in _BY_CODE else math.gcd(nbytes, 8)
    return _Array(f'"dtype":{_json(code)},"shape":{_json(shape)}', nbytes, alignment)


def _stored(dtype: DType, shape: Shape) -> _Array:
    header = Header(dtype, shape)
    return _array(dtype.safetensors or "U8", header.stored_shape, header.nbytes)


def read(file: InputFile, options: ReadOptions) -> Input:
    return SafetensorsInput(file)


def check(output: Output) -> Placement:
    return single_placement(output)


def size(output: Output) -> int:
    placement: Placement = output.placement
    return placement.size


@contextmanager
def write(output: Output) -> Iterator[Writers]:
    with output.open(output.placement.size) as file:
        yield output.placement.begin(file)


def single_placement(output: Output) -> Placement:
    """Return the whole output as one file."""
    source = output.carried
    foreign, kept = (source.foreign, source.metadata) if isinstance(source, Contents) else ({}, {})
    return Placement(output.entries, foreign, {**kept, **output.metadata}, output.target)
