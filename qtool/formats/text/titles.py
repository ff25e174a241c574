"""Passes over the titles before a file's rows, and the remarks after them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from qtool.errors import InputError
from qtool.formats.text.lines import SEPARATORS, Block
from qtool.formats.text.numbers import NUMBER, not_a_number

# A value that is in hex, unknown to a simulator, mistyped, missing, or too wide for its column.
_DAMAGED = re.compile(
    r"(?i)-?[\da-fxz]+|\W*[oil]*\.?\d.*|[oil]\.?[oil]*|n/?a|null|none|\W\W?|\*{,20}|[#@].*"
)
_BLANK = SEPARATORS + "\n\0\x1a"  # a serial line or DOS may leave control characters
_PROMPTS = (">", "$", "%", ">>")


def rows_of(blocks: Iterable[Block], row: str, passed_over: list[str]) -> Iterator[Block]:
    """Yield the text from the first line that the pattern `row` matches, to the last such line.

    Titles and remarks that hold a number are added to `passed_over`.
    """
    first_row, last_row = re.compile(f"(?m)^(?:{row})"), re.compile(f"(?m)(?s:.*)^(?:{row})")
    title: Block | None = None  # the latest text before the first row
    remark: Block | None = None  # the first text after the latest row
    last_line = ""
    for block in blocks:
        text, stop = block.text, 0
        first, last = first_row.search(text), None
        start = first.start() if first else len(text)
        if not last_line and text[:start].strip(" \n"):
            title = block.part(0, start)
            _note(title, passed_over)
        if first and (last := last_row.match(text)):
            if remark:
                raise _refusal(remark)
            if title and not last_line:
                _check_neighbour(title, text[start:].partition("\n")[0], is_title=True)
            stop = text.find("\n", last.end()) + 1 or len(text)
            yield block.part(0 if last_line else start, stop)
            last_line = text[text.rfind("\n", 0, stop - 1) + 1 : stop]
        if last_line and (rest := text[stop:].lstrip()):
            remark = remark or block.part(len(text) - len(rest))
            _note(block.part(stop), passed_over)
    if remark:
        _check_neighbour(remark, last_line, is_title=False)


def _refusal(remark: Block) -> InputError:
    is_empty = not remark.text.partition("\n")[0].strip(_BLANK)
    problem = "has an empty cell" if is_empty else "is no number"
    return remark.error_at(0, f"{problem}: correct or remove that line")


def _check_neighbour(others: Block, row: str, is_title: bool) -> None:
    """Refuse the line of `others` that lies next to `row`, if it is a damaged row itself."""
    lines = [
        Block(others.label, number, text)
        for number, text in enumerate(others.text.split("\n"), others.line)
        if text.strip(_BLANK) or text.strip() == '""'
    ]
    if not lines:
        return
    line = lines[-1 if is_title else 0]
    words, width = line.words, len(line.with_text(row).words)
    if not words:
        raise _refusal(line)
    labelled = re.search(r"[:=(]([-+.,\de\s\[\]{]*)$", line.text)
    values = line.with_text(labelled[1]).words if labelled else []
    if is_title and len(values) > 1:
        is_open = labelled and labelled[1].count("[") + labelled[1].count("{") > labelled[1].count(
            "]"
        )
        if len(values) == width or is_open:
            raise line.error(0, "stands before values: put it on a line of its own")
    numbers = [bool(NUMBER.fullmatch(word)) for word in words]
    is_header = is_title and len(set(words)) > 1 and not any(numbers)  # such as x,y,z
    if is_header or (labelled and not numbers[0]) or words[0] in _PROMPTS:
        return
    if all(number or _DAMAGED.fullmatch(word) for word, number in zip(words, numbers, strict=True)):
        raise not_a_number(line, int(np.argmin(numbers)))
    cells, row_cells = (re.split("[,;\t]", text.strip(_BLANK)) for text in (line.text, row))
    if len(cells) == len(row_cells) > 1:
        is_row = any(NUMBER.fullmatch(cell.strip(_BLANK)) for cell in cells)
    else:
        is_row = len(words) == width > 2 and all(numbers[1:])
    if is_row:
        raise not_a_number(line, int(np.argmin(numbers)))


def _note(block: Block, passed_over: list[str]) -> None:
    with_numbers = re.finditer(r"(?m)^.*?(?<![\w.])\d+(?!\w).*", block.text)
    for found in islice(with_numbers, 100 - len(passed_over)):
        passed_over.append(f"line {block.part(found.start()).line} ({found[0].strip()!r:.40})")
