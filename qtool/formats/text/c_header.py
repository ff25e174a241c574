"""`.h`: C arrays. A comment before each holds its record, and macros give its shape."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import count

import numpy as np

from qtool.arrays import Entry, Header, Reader
from qtool.errors import InputError
from qtool.formats import limits, record
from qtool.formats.base import FileInput, Input, Output, ReadOptions, Writers
from qtool.formats.text import lines, numbers, spooled
from qtool.formats.text.lines import Block
from qtool.storage.disk import Region
from qtool.storage.input_file import InputFile
from qtool.types.dtype import NDArray, Shape
from qtool.types.table import FLOAT32, FLOAT64, INT64, TYPES, UINT64

C_TYPES = {row: f"{row}_t" for row in TYPES.values() if row.is_integer and row.in_numpy}
C_TYPES |= {FLOAT32: "float", FLOAT64: "double"}
# How others spell them, `int` last. CMSIS names fixed-point types by their fraction bits.
SPELLINGS = {name: row.name for row, name in C_TYPES.items()} | {
    "unsigned char": "uint8", "unsigned short": "uint16", "unsigned long long": "uint64",
    "unsigned int": "uint32", "signed char": "int8", "short": "int16", "long long": "int64",
    "int": "int32", "q7_t": "int8", "q15_t": "int16", "q31_t": "int32", "float32_t": "float32",
}  # fmt: skip

_DECLARED = re.compile(r"(\w+)\s*((?:\[[^\]]*\]\s*)+)")
# Names of two words that C, C++ or the two included headers have taken.
_TAKEN = re.compile(r".*_(t|cast|assert|local|eq|await|return|yield|r)|math_err.*|[A-Z\d_]+")


class _HeaderInput(FileInput):
    def missing_from(self, suffix: str) -> list[str]:
        return ["the C code around its arrays"] if self.untyped and suffix == ".h" else []


def read(file: InputFile, options: ReadOptions) -> Input:
    arrays: dict[str, Reader] = {}
    records: dict[str, str] = {}
    untyped = False
    for declaration, text, parts in _definitions(file):
        if text:
            dtype, shape, fields = spooled.described(text, file.label)
            name = str(fields.get("name"))
            array = _recorded(file, parts, Header(dtype, shape), name)
            records |= {name: text} if dtype.packed or "parameters" in fields else {}
        elif parts.is_list and (found := _DECLARED.search(declaration)):
            name, untyped = found[1], True
            array = _foreign(file, parts, declaration, found, options)
        else:
            continue  # code, or a single number such as the length that xxd -i adds
        if arrays.setdefault(name, array) is not array:
            raise InputError(f"{file.label} defines {name!r} twice: keep one")
        limits.at_most(len(arrays), limits.TENSORS, "arrays", file.label)
    if not arrays:
        raise InputError(f"{file.label} defines no array of the form TYPE NAME[] = {{...}};")
    opened = _HeaderInput(file, ".h", container=True)
    opened.entries, opened.untyped = record.assemble(arrays, records, file.label), untyped
    return opened


def _definitions(file: InputFile) -> Iterator[tuple[str, str | None, _Kept]]:
    """For each `DECLARATION = VALUES;`: the declaration, its record if any, and the values."""
    declaration, text, kept = "", None, None
    for block in lines.blocks(file):
        position, line, pending = 0, block.line, list(block.records.items())[::-1]
        for mark in re.finditer(r"[=;\0]", block.text + "\0"):
            part = Block(block.label, line, block.text[position : mark.start()])
            position, line = mark.end(), line + part.text.count("\n")
            while pending and pending[-1][0] <= line:
                text = pending.pop()[1]
            if kept is not None:
                kept.add(part)
            else:
                declaration = (declaration + part.text)[-1000:]
            if mark[0] == "=" and kept is None:
                kept = _Kept(file)
            elif mark[0] == ";":
                if kept is not None:
                    yield declaration, text, kept
                declaration, text, kept = "", None, None
    if kept is not None:
        raise InputError(f"{file.label} is truncated: its last array has no end")


class _Kept:
    """The text of an array's values, in the spool file until the array's end is found."""

    def __init__(self, file: InputFile) -> None:
        self._file, self.is_list = file, False
        self._parts: list[tuple[int, int, int]] = []  # line, offset and length

    def add(self, block: Block) -> None:
        data, self.is_list = block.text.encode(), self.is_list or "{" in block.text
        self._spool, offset = self._file.scratch.reserve(len(data))
        self._spool.write(offset, data)
        self._parts.append((block.line, offset, len(data)))

    def blocks(self) -> Iterator[Block]:
        """With C's ways of writing a number turned into Python's."""
        for line, offset, length in self._parts:
            text = self._spool.read(offset, length).decode()
            text = text.replace("INT64_MIN", str(INT64.lowest)).lower()
            text = re.sub(r"f\b(?<=[\d.]f)", "", text) if "0x" not in text else text
            text = re.sub(r"(?<=[\da-f])[ul]+\b", "", text) if "u" in text or "l" in text else text
            block = Block(self._file.label, line, text)
            if octal := re.search(r"0(?<![\w.]0)(?<!e[-+]0)\d+(?![\w.])", text):
                raise block.part(octal.start()).error(0, "is octal in C: leave out the first 0")
            yield block


def _recorded(file: InputFile, values: _Kept, header: Header, name: str) -> Reader:
    stored = _stored(header)
    _, codes = numbers.read_numbers(file, values.blocks, ReadOptions(stored.dtype))
    if codes.size != max(stored.size, 1):
        raise InputError(
            f"{file.label} is damaged: {name!r} has {codes.size:,} values, not {stored.size:,}"
        )
    typed = stored if header.dtype.packed else header  # its record unpacks it
    return Region(typed.dtype, typed.shape, codes.file, codes.offset)


def _foreign(
    file: InputFile, values: _Kept, declaration: str, found: re.Match[str], options: ReadOptions
) -> Reader:
    """An array that another program wrote. Those of `unsigned char` may be any type's bytes."""
    words = f" {' '.join(declaration[: found.start()].split())} "
    spelling = next((name for name in SPELLINGS if f" {name} " in words), None)
    told = options._replace(dtype=TYPES[SPELLINGS[spelling]]) if spelling else options
    dtype, codes = numbers.read_numbers(file, values.blocks, told)
    label, size = f"{file.label}: {found[1]!r}", codes.size
    lengths = [length.strip() for length in re.findall(r"\[([^\]]*)\]", found[2])]
    known = [int(length) if length.isdecimal() else None for length in lengths]
    shape: Shape = tuple(n or size // math.prod(filter(None, known)) for n in known)
    if known.count(None) > 1:
        shape = (size,)
    if math.prod(shape) != size:
        raise InputError(f"{label} is declared as {found[2].strip()}, and has {size:,} values")
    wanted = options.dtype or (options.likely_types[0] if options.likely_shape else None)
    if spelling == "unsigned char" and wanted and not wanted.packed:
        flat = (wanted.count(size),)
        shape = spooled.shape_for(flat[0], options, label) or flat
        return Region(wanted, shape, codes.file, codes.offset)
    if options.dtype not in (None, dtype):
        raise InputError(f"{label} is declared as {dtype}, which --input-dtype contradicts")
    return spooled.shaped(codes, dtype, spooled.shape_for(size, options, label) or shape)


def check(output: Output) -> None:
    names = (name for entry in output.entries for name in record.parts(entry))
    record.check_names(names, output.target, any_bytes=True)


def write(output: Output) -> AbstractContextManager[Writers]:
    def text(entries: list[Entry[Reader]]) -> Iterator[bytes]:
        stem = os.path.splitext(os.path.basename(output.target))[0]
        guard, taken = f"QTOOL_{_identifier(f'{stem}_h').upper()}", set[str]()
        yield f"#ifndef {guard}\n#define {guard}\n\n".encode()
        yield b"#include <math.h>\n#include <stdint.h>\n"
        for entry in entries:
            parameters = list(record.parts(entry).items())[1:]
            for part in (entry, *(Entry(name, values) for name, values in parameters)):
                yield b"\n"
                yield from (f"// {line}\n".encode() for line in output.notes_on(part.name))
                yield from _definition(part, f"{stem}_{part.name}", taken)
        yield b"\n#endif\n"

    return spooled.written(output, output.entries, text)


def _definition(entry: Entry[Reader], wanted: str, taken: set[str]) -> Iterator[bytes]:
    """Macros for the shape and the granularity, and a flat array; or one constant."""
    values, stored = entry.values, _stored(entry.values)
    macros = {"SIZE": values.size, "RANK": len(values.shape)} if values.shape else {}
    macros |= {f"DIM{axis}": length for axis, length in enumerate(values.shape)}
    for key, value in entry.granularity._asdict().items():
        if isinstance(value, tuple):
            macros |= {"BLOCK_ROWS": value[0], "BLOCK_COLUMNS": value[1]}
        elif value is not None:
            macros[key.upper()] = value
    for number in count(1):
        name = _identifier(wanted) + f"_{number}" * (number > 1)
        names = {name, *(f"{name.upper()}_{key}" for key in macros)}
        if not names & taken:
            break
    taken |= names
    yield "".join(f"#define {name.upper()}_{key} {n}\n" for key, n in macros.items()).encode()
    yield spooled.comment(entry)
    assert isinstance(values, Region)
    bits = Region(stored.dtype, stored.shape, values.file, values.offset)
    head = f"static const {C_TYPES[stored.dtype]} {name}"
    if not stored.shape:
        yield f"{head} = ".encode() + _literals(bits.values().reshape(1))[0] + b";\n"
        return
    yield f"{head}[{max(stored.size, 1)}] = {{{'' if stored.size else '0'}\n".encode()
    row = {1: 16, 2: 12}.get(stored.dtype.storage.itemsize, 6)
    for start, chunk in numbers.chunks(bits):
        yield numbers.joined(np.char.add(b" ", _literals(chunk)), start, row, b",", b",\n")
    yield b"\n" * bool(stored.size % row) + b"};\n"


def _literals(values: NDArray) -> NDArray:
    cells = numbers.spelled(values)
    if values.dtype.kind == "f":
        cells = np.char.add(cells, b"f" * (values.itemsize == 4))
        cells = np.where(np.isinf(values), np.where(values < 0, b"-INFINITY", b"INFINITY"), cells)
        return np.where(np.isnan(values), b"NAN", cells)
    if values.dtype == UINT64.storage:
        return np.char.add(cells, b"u")
    # C has no negative literals, and the magnitude of this one fits no signed type.
    return np.where(values == INT64.lowest, b"INT64_MIN", cells) if values.itemsize == 8 else cells


def _stored(values: Header) -> Header:
    """A type that C lacks is stored as unsigned bits."""
    dtype = (
        values.dtype
        if values.dtype in C_TYPES
        else TYPES[f"uint{8 * values.dtype.storage.itemsize}"]
    )
    return Header(dtype, values.stored_shape)


def _identifier(text: str) -> str:
    """Runs of ASCII letters and digits, joined by underscores. No keyword can result."""
    name = "_".join(re.findall(r"[A-Za-z0-9]+", text))
    name = name if name[:1].isalpha() and "_" in name else f"t_{name}"
    return name + "_" * bool(_TAKEN.fullmatch(name))
