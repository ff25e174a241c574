"""`.csv`, `.tsv` and `.txt`: decimal numbers, a row to a line."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats.base import Input, Output, ReadOptions, Writers
from qtool.formats.foreign import suffix_of
from qtool.formats.text import debuggers, memory, numbers, spelling, spooled
from qtool.formats.text.labels import (
    BARE_ROW,
    Labels,
    find_label,
    first_bare_row,
    with_plain_labels,
)
from qtool.formats.text.lines import NEWLINE, Block, Text, uncommented
from qtool.formats.text.titles import rows_of
from qtool.storage.input_file import InputFile
from qtool.types.dtype import DType, NDArray, Shape

SEPARATORS = {".csv": b",", ".tsv": b"\t", ".txt": b" "}
EMPTY = "has an empty cell: fill it in"
DECIMAL_COMMA = "may have a decimal or thousands comma: save the numbers with a point alone"

# A header whose first heading is empty, as pandas and R write it, and the row after it.
_OVER_ROW_NAMES = re.compile(r'\n(?:"")?([,;\t])(?!\1)(.*\S)\n+(?!\1)(?=(.+))')


class _Table:
    """Goes through a file's rows, and keeps what their lengths say of its shape."""

    def __init__(self, text: Text, suffix: str) -> None:
        self.text, self.suffix = text, suffix
        self.label: str | None = None
        self.label = find_label(self._blocks())

    def parsed(self, dtype: DType) -> Iterator[numbers.Parsed]:
        self.passed_over: list[str] = []
        self.first: Block | None = None
        self.lines: dict[int, int] = {}  # lengths of rows before the last, each with its first line
        self.last_line = self.last_width = 0
        labels = Labels(self.label) if self.label else None
        for block in rows_of(self._blocks(), labels.row if labels else BARE_ROW, self.passed_over):
            block = labels.taken_off(block) if labels else block
            self.first = self.first or block
            matrix = self._matrix(block, dtype)
            if matrix is None:
                self._check_cells(block)
                lines = np.flatnonzero(block.widths)
                widths = block.widths[lines]
                rows = [1, 1 + (widths[1:] != widths[1:2]).argmax()] if lines.size > 1 else []
                telling = {int(lines[row]): int(widths[row]) for row in (0, *rows, -1)}
            else:
                last = len(matrix) - 1
                telling = dict.fromkeys([0, min(1, last), last], matrix.shape[1])
            yield block, matrix
            for line, width in telling.items():
                self._count(block.line + line, width)

    def shape(self, count: int) -> Shape:
        """Return the shape as `np.loadtxt` has it: one row or one column is a list."""
        lengths = self.lines | {self.last_width: self.lines.get(self.last_width, self.last_line)}
        (width, first), *others = lengths.items()
        wrapped = len(self.lines) == 1 and self.last_width < width  # a log of so many to a line
        if others and not (wrapped and self.suffix not in (".csv", ".tsv")):
            other, line = others[0]
            raise InputError(
                f"{self.text.label}: line {first} has {width} values, and line {line} has "
                f"{other}. Complete the rows, or give --shape to take the values in order"
            )
        return (count,) if others or width in (1, count) else (count // width, width)

    def refuse_pairs(self, dtype: DType | None) -> None:
        """Lines such as 1,5 are two integers only where integers and commas are to be expected."""
        if (
            self.first
            and "," in self.first.text
            and (found := re.search(r"\S*\d,\d", self.first.text))
        ):
            thousands = {".csv": "", ".tsv": r"|(,\d{3})+(\.\d+)?"}.get(
                self.suffix, r"|(,\d{3})+\.\d+"
            )
            others = rf"(?m)^(?! *(-?\d+(,\d+|\.\d+|{thousands}))?;* *$)"
            expected = self.suffix == ".csv" and not (dtype and dtype.is_float)
            only_such = not re.search(others, self.first.text)
            if only_such and (not expected or re.search(r",0\d", self.first.text)):
                problem = f"{DECIMAL_COMMA}, or give --shape for two columns"
                raise self.first.error_at(found.start(), problem)

    def _blocks(self) -> Iterator[Block]:
        """Yield the text without comments, gdb's symbols, or a column of row names."""
        row_name = None
        for index, block in enumerate(uncommented(self.text)):
            text = with_plain_labels(block.text, self.label)
            if not index and (header := _header_over_row_names(text)):
                delimiter, start = header
                row_name = re.compile(rf'(?m)^(?:"[^"\n]*"|[^\n{delimiter}]*){delimiter}')
                text = "\n" * text.count("\n", 0, start) + text[start:]
            yield block.with_text(row_name.sub("", text) if row_name else text)

    def _matrix(self, block: Block, dtype: DType) -> NDArray | None:
        """Read a block that is a plain table of full rows, which needs no further check."""
        if "x" in block.text:
            return None
        if "," not in block.text and len(block.text[:100].partition("\n")[0].split()) == 1:
            # A column is read more quickly as one line.
            row = numbers.loaded([_as_one_line(block.text)], dtype, ",")
            return None if row is None else row.T
        delimiter = "\t" if self.suffix == ".tsv" else "," if "," in block.text else None
        lines = block.text.removesuffix("\n").split("\n")
        matrix = numbers.loaded(lines, dtype, delimiter)
        return matrix if matrix is not None and len(matrix) == len(lines) else None

    def _check_cells(self, block: Block) -> None:
        """Refuse empty cells and commas within numbers. Rows may end with a delimiter."""
        assert self.first
        text = block.text
        faults = {r'(?m)^ *"" *$': EMPTY} if '"' in text else {}
        marks = [mark for mark in (",;|\t" if self.suffix == ".tsv" else ",;|") if mark in text]
        packed = np.frombuffer(f"\n{text}".encode().translate(None, b' "'), np.uint8)
        for mark in marks:
            gap, before = f'[ "]*+[{mark}]', packed[:-1][packed[1:] == ord(mark)]
            if ord(mark) in before:
                faults[rf'\d{gap}(?:{gap})+[ "]*[-+.\w]'] = EMPTY
            if NEWLINE in before:  # only a margin that all of several rows have is no cell
                start = self.first.text.strip(' "\n')
                depth = len(start) - len(start.lstrip(mark)) if "\n" in start or mark == "|" else 0
                faults[rf'(?m)^(?!{gap * depth}[ "]*+[^{mark}\n]| *$)'] = EMPTY
        if any(mark in text for mark in ' \t;|"') and re.search(r",\d(?<=\d,\d)", text):
            # Commas lie within numbers if something else separates them, or quotes hold them.
            other = re.search(r"[;|] *[-\d]|\d[ \t]+[-+]?\d", text)
            faults[r"-?[\d.]*\d,\d" if other else r'"-?[\d.]+,\d[\d.,]*"'] = DECIMAL_COMMA
        for pattern, problem in faults.items():
            if found := re.search(pattern, block.text):
                raise block.error_at(found.start(), problem)

    def _count(self, line: int, width: int) -> None:
        """Note a row's length. A row that goes on from the block before is added to that one."""
        if line != self.last_line and self.last_width:
            self.lines.setdefault(self.last_width, self.last_line)
            self.last_width = 0
        self.last_line, self.last_width = line, self.last_width + width


def read(file: InputFile, options: ReadOptions) -> Input:
    return read_text(Text(file), options)


def read_text(text: Text, options: ReadOptions) -> Input:
    if debuggers.is_dump(text.start()):
        return memory.read_text(text, options)
    suffix = suffix_of(text.label)
    table = _Table(text, suffix)
    dtype, codes = numbers.read_numbers(text.file, table.parsed, options)
    if not codes.size and 0 not in (options.shape or options.likely_shape or ()):
        start = next((block for block in uncommented(text) if block.words), None)
        if start is None:
            raise InputError(f"{text.label} holds no numbers")
        raise InputError(f"{numbers.not_a_number(start, 0)}. No line holds numbers alone")
    shape = spooled.shape_for(codes.size, options, text.label)
    if shape is None or (options.shape is None and shape != options.likely_shape):
        table.refuse_pairs(options.dtype or next(iter(options.likely_types), None))
    if shape is None:  # a dump of the wrong size is for its reader to report
        shape = table.shape(codes.size) if options.likely_shape is None else (codes.size,)
    values, suffix = spooled.shaped(codes, dtype, shape), suffix if suffix in SEPARATORS else ".txt"
    opened = spooled.TextInput(text.file, suffix, values, table.passed_over)
    opened.untyped = True
    return opened


def _as_one_line(text: str) -> str:
    """Join the lines with commas. Where they are short, `str.replace` takes four times as long."""
    characters = np.frombuffer(text.encode().removesuffix(b"\n"), np.uint8)
    to_comma = (characters == NEWLINE) * np.uint8(ord(",") - NEWLINE)
    return bytes(characters + to_comma).decode()


def _header_over_row_names(text: str) -> tuple[str, int] | None:
    """Return the delimiter of a header whose first heading is empty, and where its rows start.

    pandas's default headings are 0, 1, 2...
    """
    row_end = first_bare_row(text)
    end = len(text) if row_end is None else text.find("\n", row_end + 1) % (len(text) + 1)
    header = _OVER_ROW_NAMES.search(f"\n{text[:end]}")
    if not header:
        return None
    try:
        headings, row = (next(csv.reader([header[n]], delimiter=header[1])) for n in (2, 3))
    except csv.Error:  # a cell is far too long to be a heading
        return None
    numbered = headings == [str(i) for i in range(len(headings))]
    named = all(headings) and not all(map(numbers.NUMBER.fullmatch, headings))
    if (numbered or named) and len(row) == len(headings) + 1:
        return header[1], header.end() - 1  # less the newline that was put before the text
    return None


check = spooled.check_one_tensor


def write(output: Output) -> AbstractContextManager[Writers]:
    def text(entries: list[Entry[Reader]]) -> Iterator[bytes]:
        values, between = entries[0].values, SEPARATORS[suffix_of(output.target)]
        yield from (f"# {line}\n".encode() for line in output.notes_on(entries[0].name))
        row = values.shape[-1] if len(values.shape) > 1 else 1
        for start, chunk in spelling.chunks(values):
            yield spelling.joined(spelling.spelled(chunk), start, row, between, b"\n")

    return spooled.written(output, [Entry(e.name, e.values) for e in output.entries], text)
