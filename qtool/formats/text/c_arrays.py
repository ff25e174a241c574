"""Reads each `TYPE NAME[...] = {NUMBERS};` of a C file, and passes over all other code."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qtool.arrays import Header, Memory, Reader
from qtool.errors import InputError
from qtool.formats import limits, record
from qtool.formats.base import FileInput, Input, ReadOptions
from qtool.formats.foreign import suffix_of
from qtool.formats.text import numbers, spooled
from qtool.formats.text.lines import C_COMMENTS, Block, Excerpt, Text, uncommented
from qtool.storage.disk import Region
from qtool.storage.input_file import InputFile
from qtool.types.dtype import DType, Shape
from qtool.types.table import FLOAT32, FLOAT64, INT64, TYPES, UINT8

C_TYPES = {row: f"{row}_t" for row in TYPES.values() if row.is_integer and row.in_numpy}
C_TYPES |= {FLOAT32: "float", FLOAT64: "double"}
# The first word here that a declaration has gives its type, and `unsigned` changes that. CMSIS
# names fixed-point types by their fraction bits.
SPELLINGS = {name: row.name for row, name in C_TYPES.items()} | {
    "char": "int8", "short": "int16", "long": "int64", "int": "int32", "unsigned": "int32",
    "u8": "uint8", "u16": "uint16", "u32": "uint32", "uint32": "uint32", "uint": "uint32",
    "q7_t": "int8", "q15_t": "int16", "q31_t": "int32", "float32_t": "float32",
}  # fmt: skip
MOST_ZEROS = 1 << 24  # values; a larger `= {0}` is working memory, and is passed over

_QUOTED = r"""\"(?:\\.|[^\"\\\n])*\"|'(?:\\.|[^'\\\n])'"""
_COMMENTS = re.compile(rf'(?P<kept>// \{{"qtool".*|{_QUOTED})|{C_COMMENTS}')
_MARKS = re.compile(rf"[=;]|#(?:\\\n|.)*|//.*|{_QUOTED}")
_DECLARED = re.compile(r"([^{}]*?)(\w+)\s*((?:\[[^\]]*\]\s*)+)[^{}\[]*$")
# What a compiler would read in another way than as a list of numbers.
_FAULTS = {
    "#": (r"#", "needs the preprocessor: run the file through cc -E -P first"),
    "=": (
        r"[\[.\w\]]+\s*=",
        "is a designator, or a second array: list one array's values in order",
    ),
    "|": (r"\|", "is part of an expression: write its value"),
    "0": (r"0(?<![\w.]0)(?<!e[-+]0)\d+(?![\w.])", "is octal in C: leave out the first 0"),
}


class _Definition(NamedTuple):
    declaration: str
    record: str | None  # the JSON of qtool's comment before it
    values: Excerpt  # the text between `=` and `;`


class _HeaderInput(FileInput):
    def missing_from(self, suffix: str) -> list[str]:
        return ["the C code around its arrays"] if self.untyped and suffix == ".h" else []


def read(file: InputFile, options: ReadOptions) -> Input:
    opened = _HeaderInput(file, ".c" if suffix_of(file.label) == ".c" else ".h", container=True)
    arrays: dict[str, Reader] = {}
    records: dict[str, str] = {}
    refusals: dict[str, str] = {}
    macros: dict[str, set[str]] = defaultdict(set)
    for declaration, text, values in _definitions(file, macros):
        array, name = None, ""
        if text:
            dtype, shape, fields = spooled.described(text, file.label)
            name = str(fields.get("name"))
            array = _recorded(values, Header(dtype, shape), name)
            if dtype.packed or "parameters" in fields:
                records[name] = text
        elif (found := _DECLARED.search(declaration)) and _holds_numbers(found[1], values):
            name, opened.untyped = found[2], True
            try:
                array = _foreign(values, found, macros, options)
            except InputError as error:
                refusals[name] = str(error)
        if array is not None and arrays.setdefault(name, array) is not array:
            raise InputError(f"{file.label} defines {name!r} twice: keep one")
        limits.at_most(len(arrays), limits.TENSORS, "arrays", file.label)
    if not arrays and not refusals:
        raise InputError(f"{file.label} defines no array of the form TYPE NAME[] = {{...}};")
    opened.entries, opened.refusals = record.assemble(arrays, records, file.label), refusals
    return opened


def stored_as(values: Header) -> Header:
    """Return the array that C holds for these values: a type that C lacks is unsigned bits."""
    bits = TYPES[f"uint{8 * values.dtype.storage.itemsize}"]
    return Header(values.dtype if values.dtype in C_TYPES else bits, values.stored_shape)


def _definitions(file: InputFile, macros: dict[str, set[str]]) -> Iterator[_Definition]:
    """Yield each `DECLARATION = VALUES;`, and add what each `#define` says to `macros`."""
    declaration, text, values = "", None, None
    for block in uncommented(Text(file), _COMMENTS):
        position, line = 0, block.line
        for mark in [*_MARKS.finditer(block.text), None]:
            if values is not None and mark and mark[0] != ";":
                continue
            part = Block(block.label, line, block.text[position : mark.start() if mark else None])
            if values is not None:
                values.add(part)
            else:
                declaration = (declaration + part.text)[-1000:]
            if mark is None:
                break
            position, line = mark.end(), line + (part.text + mark[0]).count("\n")
            if mark[0] == "=":
                values = Excerpt(file)
            elif mark[0] == ";":
                if values is not None:
                    yield _Definition(declaration, text, values)
                declaration, text, values = "", None, None
            elif mark[0].startswith("//"):
                text = mark[0].removeprefix("// ")
            elif macro := re.fullmatch(r"#\s*define\s+(\w+)\s+\(?(.*?)[uU]?\)?\s*", mark[0]):
                macros[macro[1]].add(macro[2])
    if values is not None:
        raise InputError(f"{file.label} is truncated: its last array has no end")


def _holds_numbers(type_words: str, values: Excerpt) -> bool:
    """Tell an array of numbers from one of pointers, structures or strings, and from other code."""
    start = values.start().text
    is_list = re.match(r'\s*(#.*\s*)*\{(?![\s{]*")', start)
    return bool(is_list) and not re.search(r"\*|\bstruct\b", type_words)


def _parsed(values: Excerpt, declared: DType | None) -> Iterator[numbers.Parsed]:
    """Yield the text with C's ways of writing a number turned into Python's."""
    for block in values:
        text = block.text.replace("INT64_MIN", str(INT64.lowest)).lower()
        for sign, (pattern, problem) in _FAULTS.items():
            if sign in text and (found := re.search(pattern, text)):
                raise block.error_at(found.start(), problem)
        misleading = r"0x|[\d.]+f" if declared is FLOAT64 else "0x"
        if declared and declared.is_float and (found := re.search(misleading, text)):
            raise block.error_at(found.start(), f"is no {C_TYPES[declared]}: write it as one")
        text = re.sub(r"f\b(?<=[\d.]f)", "", text) if "0x" not in text else text
        text = re.sub(r"(?<=[\da-f])[ul]+\b", "", text) if "u" in text or "l" in text else text
        block, packed = block.with_text(text), block.with_text("".join(text.split()))
        if block.bounds[0].size != packed.bounds[0].size:
            found = re.search(r"[^\s,{}]+\s+[^\s,{}]", text)
            raise block.error_at(found.start() if found else 0, "is no number: write its value")
        yield block, None


def _recorded(values: Excerpt, header: Header, name: str) -> Reader:
    stored = stored_as(header)
    options = ReadOptions(stored.dtype)
    _, codes = numbers.read_numbers(values.file, lambda _: _parsed(values, None), options)
    if codes.size != max(stored.size, 1):
        raise InputError(
            f"{values.label} is damaged: {name!r} has {codes.size:,} values, not {stored.size:,}"
        )
    typed = stored if header.dtype.packed else header  # its record unpacks it
    return Region(typed.dtype, typed.shape, codes.file, codes.offset)


def _foreign(
    values: Excerpt, found: re.Match[str], macros: dict[str, set[str]], options: ReadOptions
) -> Reader | None:
    """Read another program's array. Those of `unsigned char` may be any type's bytes."""
    words, label = found[1].lower().split(), f"{values.label}: {found[2]!r}"
    declared = _declared_type(words)
    told = options._replace(dtype=declared) if declared else options
    dtype, codes = numbers.read_numbers(values.file, lambda _: _parsed(values, declared), told)
    texts = [text.strip() for text in re.findall(r"\[([^\]]*)\]", found[3])]
    texts = [" ".join(macros.get(text, [text])) for text in texts]
    lengths = [int(text) if text.isdecimal() else 0 for text in texts]  # 0 where it is unknown
    if codes.size <= 1 and texts[0] and not codes.values().any():
        size = math.prod(lengths)
        zeros = np.zeros(dtype.length(size if size <= MOST_ZEROS else 0), dtype.storage)
        return Memory(dtype, tuple(lengths), zeros) if zeros.size else None
    shape = _shape(values, lengths, codes.size)
    if shape is None:
        raise InputError(
            f"{label} is declared as {found[3].strip()}, and has {codes.size:,} values that do "
            "not fill each row: write out the zeros too"
        )
    wanted = options.dtype or (options.likely_types[0] if options.likely_shape else None)
    if declared is UINT8 and "char" in words and wanted and not wanted.packed:
        flat = (wanted.count(codes.size),)
        shape = spooled.shape_for(flat[0], options, label) or flat
        return Region(wanted, shape, codes.file, codes.offset)
    if options.dtype not in (None, dtype):
        raise InputError(f"{label} is declared as {dtype}, which --input-dtype contradicts")
    return spooled.shaped(codes, dtype, spooled.shape_for(codes.size, options, label) or shape)


def _declared_type(words: list[str]) -> DType | None:
    """Return None for a typedef, and where the compiler decides: for plain `char` and `long`."""
    word = next((word for word in SPELLINGS if word in words), None)
    if word is None or (
        word in ("char", "long")
        and words.count("long") < 2
        and not {"signed", "unsigned"} & {*words}
    ):
        return None
    return TYPES[f"u{SPELLINGS[word]}" if "unsigned" in words else SPELLINGS[word]]


def _shape(values: Excerpt, lengths: list[int], size: int) -> Shape | None:
    """Return the shape that the lengths and the braces agree on; None if a row is short."""
    sizes: dict[int, set[int]] = defaultdict(set)  # the values within braces, at each depth
    opened, done = [], 0
    for block in values:
        characters = np.frombuffer(block.text.encode(), np.uint8)
        braces = np.flatnonzero((characters == ord("{")) | (characters == ord("}")))
        before = done + np.searchsorted(block.bounds[0], braces)
        for brace, count in zip(characters[braces].tolist(), before.tolist(), strict=True):
            if brace == ord("{"):
                opened.append(count)
            elif opened:
                sizes[len(opened) - 1].add(count - opened.pop())
        done += block.bounds[0].size
    if lengths.count(0) > 1 and len(sizes) < len(lengths):
        return (size,)
    for axis in reversed(range(len(lengths))):
        others = math.prod(filter(None, lengths[axis + 1 :] if sizes[axis] else lengths))
        lengths[axis] = lengths[axis] or max(sizes[axis], default=size) // others
    full = all(found <= {math.prod(lengths[depth:])} for depth, found in sizes.items())
    return tuple(lengths) if full and size else None
