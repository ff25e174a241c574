"""`.h` and `.c`: C arrays. A comment before each holds its record, and macros give its shape."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import count
from typing import NamedTuple

import numpy as np

from qtool.arrays import Entry, Reader
from qtool.formats import record
from qtool.formats.base import Output, Writers
from qtool.formats.text import c_arrays, spelling, spooled
from qtool.formats.text.c_arrays import C_TYPES, stored_as
from qtool.storage.disk import Region
from qtool.types.dtype import NDArray
from qtool.types.table import INT64, UINT64

# Names of two words that C, C++ or the two included headers have taken.
_TAKEN = re.compile(r".*_(t|cast|assert|local|eq|await|return|yield|r)|math_err.*|[A-Z\d_]+")

read = c_arrays.read


class Scope(NamedTuple):
    """What the files of one folder share, so that they can be compiled together."""

    folder: str  # with which their identifiers start
    taken: set[str]


def check(output: Output) -> None:
    names = (name for entry in output.entries for name in record.parts(entry))
    record.check_names(names, output.target, any_bytes=True)


def write(output: Output) -> AbstractContextManager[Writers]:
    def text(entries: list[Entry[Reader]]) -> Iterator[bytes]:
        stem, suffix = os.path.splitext(os.path.basename(output.target))
        is_header = suffix.lower() != ".c"
        folder, taken = output.placement or Scope("", set())
        if is_header:
            guard = f"QTOOL_{_identifier(f'{folder}_{stem}_h').upper()}"
            yield f"#ifndef {guard}\n#define {guard}\n\n".encode()
        yield b"#include <math.h>\n#include <stdint.h>\n"
        for entry in entries:
            parameters = list(record.parts(entry).items())[1:]
            for part in (entry, *(Entry(name, values) for name, values in parameters)):
                yield b"\n"
                yield from (f"// {line}\n".encode() for line in output.notes_on(part.name))
                name = f"{folder or stem}_{part.name}"
                yield from _definition(part, name, taken, "static const" if is_header else "const")
        if is_header:
            yield b"\n#endif\n"

    return spooled.written(output, output.entries, text)


def _definition(
    entry: Entry[Reader], wanted: str, taken: set[str], storage: str
) -> Iterator[bytes]:
    """Yield macros for the shape and the granularity, and a flat array; or one constant."""
    values, stored = entry.values, stored_as(entry.values)
    macros = {"SIZE": values.size, "RANK": len(values.shape)} if values.shape else {}
    macros |= {f"DIM{axis}": length for axis, length in enumerate(values.shape)}
    for key, value in entry.granularity._asdict().items():
        if isinstance(value, tuple):
            macros |= {"BLOCK_ROWS": value[0], "BLOCK_COLUMNS": value[1]}
        elif value is not None:
            macros[key.upper()] = value
    for number in count(1):
        name = _identifier(wanted) if number == 1 else f"{_identifier(wanted)}_{number}"
        names = {name, *(f"{name.upper()}_{key}" for key in macros)}
        if not names & taken:
            break
    taken |= names
    yield "".join(f"#define {name.upper()}_{key} {n}\n" for key, n in macros.items()).encode()
    yield spooled.comment(entry)
    assert isinstance(values, Region)
    bits = Region(stored.dtype, stored.shape, values.file, values.offset)
    head = f"{storage} {C_TYPES[stored.dtype]} {name}"
    if not stored.shape:
        yield f"{head} = ".encode() + _literals(bits.values().reshape(1))[0] + b";\n"
        return
    yield f"{head}[{max(stored.size, 1)}] = {{{'' if stored.size else '0'}\n".encode()
    row = {1: 16, 2: 12}.get(stored.dtype.storage.itemsize, 6)
    for start, chunk in spelling.chunks(bits):
        yield spelling.joined(np.char.add(b" ", _literals(chunk)), start, row, b",", b",\n")
    yield b"\n};\n" if stored.size % row else b"};\n"


def _literals(values: NDArray) -> NDArray:
    cells = spelling.spelled(values)
    if values.dtype.kind == "f":
        cells = np.char.add(cells, b"f" if values.itemsize == 4 else b"")
        cells = np.where(np.isinf(values), np.where(values < 0, b"-INFINITY", b"INFINITY"), cells)
        return np.where(np.isnan(values), b"NAN", cells)
    if values.dtype == UINT64.storage:
        return np.char.add(cells, b"u")
    # C has no negative literals, and the magnitude of this one fits no signed type.
    return np.where(values == INT64.lowest, b"INT64_MIN", cells) if values.itemsize == 8 else cells


def _identifier(text: str) -> str:
    """Join the runs of ASCII letters and digits by underscores. No keyword can result."""
    name = "_".join(re.findall(r"[A-Za-z0-9]+", text))
    name = name if name[:1].isalpha() and "_" in name else f"t_{name}"
    return f"{name}_" if _TAKEN.fullmatch(name) else name
