"""`.csv`, `.tsv` and `.txt`: decimal numbers, a row to a line."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats.base import Input, Output, ReadOptions, Writers
from qtool.formats.foreign import suffix_of
from qtool.formats.text import lines, numbers, spooled
from qtool.formats.text.lines import Block
from qtool.storage.input_file import InputFile
from qtool.types.dtype import Shape

SEPARATORS = {".csv": b",", ".tsv": b"\t", ".txt": b" "}
EMPTY = "has an empty cell: fill it in"
DECIMAL_COMMA = "may have a decimal or thousands comma: save the numbers with a point alone"

_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\.?\d.*|nan|inf|infinity)", re.IGNORECASE)
# What a value looks like that is missing, unknown to a simulator, or in hex.
_BAD_VALUE = re.compile(r"[\da-fxz]+|@.*|#.*|n/?a|null|none|-|\?", re.IGNORECASE)
_LABEL = re.compile(r"(?m)^(.*[:=])(?=[ \t\[{]*[-+]?\.?\d)")  # as in "out[3] = -12"


class _Rows:
    """The numbers of a file, and what is learnt of its lines while they are read."""

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self.file, self.options, self.suffix = file, options, suffix_of(file.label)

    def blocks(self) -> Iterator[Block]:
        self.passed_over: list[str] = []
        self.first_lines: dict[int, int] = {}  # for each length of row, the first line that has it
        self.last = (0, 0)  # the latest line, and its length so far
        self.pairs = True  # whether each line so far could be one number with a decimal comma
        self.first: Block | None = None
        for block in lines.body(self._unlabelled(), _is_prose, self.passed_over):
            self.first = self.first or block
            self._check_cells(block)
            yield block
            self._count(block)

    def shape(self, count: int) -> Shape:
        """As `np.loadtxt` has it: one row or one column is a list."""
        lengths = self.first_lines | {
            self.last[1]: self.first_lines.get(self.last[1], self.last[0])
        }
        (width, first), *others = lengths.items()
        wrapped = len(self.first_lines) == 1 and self.last[1] < width  # a log of so many a line
        if others and not (wrapped and self.suffix not in (".csv", ".tsv")):
            raise InputError(
                f"{self.file.label}: line {first} has {width} values, and line {others[0][1]} has "
                f"{others[0][0]}. Complete the rows, or give --shape to take the values in order"
            )
        return (count,) if others or width in (1, count) else (count // width, width)

    def refuse_pairs(self) -> None:
        """Lines such as 1,5 are two integers only where integers and commas are to be expected."""
        dtype = self.options.dtype or next(iter(self.options.likely_types), None)
        if self.first and self.pairs and "," in self.first.text:
            padded = re.search(r",0\d", self.first.text)
            if padded or self.suffix != ".csv" or (dtype and dtype.is_float):
                found = re.search(r"\S*,\S*", self.first.text)
                assert found
                raise _error(self.first, found, f"{DECIMAL_COMMA}, or give --shape for two columns")

    def _unlabelled(self) -> Iterator[Block]:
        """If no line starts with a number, the commonest label is taken off the lines."""
        label = None
        for index, block in enumerate(lines.blocks(self.file)):
            if not index and (found := _LABEL.findall(block.text)):
                bare = (line for line in block.text.split("\n") if not re.search("[:=]", line))
                if not any(_words(line) and not _is_prose(line) for line in bare):
                    forms = Counter(re.sub(r"\s*\d+|\s+", "0", text) for text in found)
                    parts = re.split("0+", forms.most_common(1)[0][0])
                    label = re.compile("(?m)^" + r"[ \t\d]+".join(map(re.escape, parts)))
            yield Block(block.label, block.line, label.sub("", block.text)) if label else block

    def _check_cells(self, block: Block) -> None:
        text, tabs = block.text, self.suffix == ".tsv"
        bare = text.replace(" ", "").replace('"', "")
        doubled = [mark for mark in ",;|" + "\t" * tabs if 2 * mark in bare]
        faults = {rf"\d[ \"]*[{mark}]([ \"]*[{mark}])+[ \"]*[-+.\d]+": EMPTY for mark in doubled}
        # Commas within numbers show where something else separates them, or quotes hold them.
        if "," in text and any(mark in text for mark in ' \t;|"'):
            other = tabs or re.search(r"[;|] *[-\d]|\d[ \t]+[-+]?\d", text)
            faults[r"-?[\d.]*\d,\d+" if other else r'"-?[\d.]+,\d[\d.,]*"'] = DECIMAL_COMMA
        for pattern, problem in faults.items():
            if found := re.search(pattern, text):
                raise _error(block, found, problem)
        self.pairs = self.pairs and "," in text
        self.pairs = self.pairs and not re.search(r"(?m)^(?! *(-?\d+(,\d+)?)?;* *$)", text)

    def _count(self, block: Block) -> None:
        found, lengths = np.unique(block.lines, return_counts=True)
        if found[0] == self.last[0]:
            lengths[0] += self.last[1]
        elif self.last[1]:
            self.first_lines.setdefault(self.last[1], self.last[0])
        for first in np.sort(np.unique(lengths[:-1], return_index=True)[1]):
            self.first_lines.setdefault(int(lengths[first]), int(found[first]))
        self.last = int(found[-1]), int(lengths[-1])


def read(file: InputFile, options: ReadOptions) -> Input:
    rows = _Rows(file, options)
    dtype, codes = numbers.read_numbers(file, rows.blocks, options)
    if not codes.size and 0 not in (options.shape or options.likely_shape or ()):
        start = next((block for block in lines.blocks(file) if block.words), None)
        if start is None:
            raise InputError(f"{file.label} holds no numbers")
        raise InputError(f"{numbers.not_a_number(start, 0)}. No line holds numbers alone")
    shape = spooled.shape_for(codes.size, options, file.label)
    if shape is None or (options.shape is None and shape != options.likely_shape):
        rows.refuse_pairs()
    if shape is None:  # a dump of the wrong size is for its reader to report
        shape = rows.shape(codes.size) if options.likely_shape is None else (codes.size,)
    suffix = rows.suffix if rows.suffix in SEPARATORS else ".txt"
    opened = spooled.TextInput(file, suffix, spooled.shaped(codes, dtype, shape), rows.passed_over)
    opened.untyped = True
    return opened


check = spooled.check_one_tensor


def write(output: Output) -> AbstractContextManager[Writers]:
    def text(entries: list[Entry[Reader]]) -> Iterator[bytes]:
        values, between = entries[0].values, SEPARATORS[suffix_of(output.target)]
        yield from (f"# {line}\n".encode() for line in output.notes_on(entries[0].name))
        row = values.shape[-1] if len(values.shape) > 1 else 1
        for start, chunk in numbers.chunks(values):
            yield numbers.joined(numbers.spelled(chunk), start, row, between, b"\n")

    return spooled.written(output, [Entry(e.name, e.values) for e in output.entries], text)


def _words(line: str) -> list[str]:
    return [word.decode() for word in Block("", 0, line).words]


def _is_prose(line: str) -> bool:
    """Whether this is a title or a header. A row with a bad value in it is neither."""
    words = _words(line)
    if _NUMBER.fullmatch(words[0]):
        return False
    if len(words) > 1 and all(map(_NUMBER.fullmatch, words[1:])):
        return not re.search("[,;\t]", line.rstrip(",;\t ")) and not _BAD_VALUE.fullmatch(words[0])
    names = len(set(line.lower().split(",") if "," in line else words)) > 1  # such as x,y,z
    if names and not any(map(_NUMBER.fullmatch, words)):
        return True
    return not all(_BAD_VALUE.fullmatch(word) or _NUMBER.fullmatch(word) for word in words)


def _error(block: Block, found: re.Match[str], problem: str) -> InputError:
    line = block.line_at(found.start())
    return InputError(f"{block.label}, line {line}: {found[0]!r:.40} {problem}")
