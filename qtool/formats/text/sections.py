"""Cuts a log that holds many tensors at its headings, and reads each part as a file of its own."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache

from qtool.formats import table as formats
from qtool.formats.base import Input, ReadOptions
from qtool.formats.foreign import suffix_of
from qtool.formats.text import memory, table
from qtool.formats.text.lines import Excerpt, Text
from qtool.storage.input_file import InputFile

# A line with a word in it, unless it starts with a debugger's address.
_WITH_WORDS = re.compile(r"(?m)^(?!0x|[\da-f]{8}[: ])[^g-wyzG-WYZ\n]*+[g-wyzG-WYZ].*")
_VALUES_AT_END = re.compile(r"(?:\[\d+\])* *[:=][-+.,\da-fA-Fx\s\[\]{}]*\d[a-fA-F,\s\]}]*$")
_ROW = re.compile(
    r"(?m)^[ \t\[{]*(?:[-+@]?\d|[\da-fA-F]{2,}\b)[^\n:=]*$"  # values alone
    r"|^(?:0x|[\da-f]{8})|\] *=|[:=].*[\da-fA-F][ ,\t]+-?\d"  # after an address or a label
)


def sections(file: InputFile, name_in: Callable[[str], str | None]) -> list[tuple[str, Excerpt]]:
    """Return each part of a log with its name. `name_in` gives the name in a heading, or None.

    A heading that ends with numbers, such as `layer 3: 1 2 3`, is also a row of its part.
    """
    found: list[tuple[str, Excerpt]] = []
    name_in = lru_cache(64)(name_in)
    for block in Text(file):
        position = 0
        for line in _WITH_WORDS.finditer(block.text):
            values = _VALUES_AT_END.search(line[0])
            name = name_in(line[0][: values.start()] if values else line[0]) or name_in(line[0])
            if name is None or (values and found and found[-1][0] == name):
                continue
            if found:
                found[-1][1].add(block.part(position, line.start()))
            found.append((name, Excerpt(file)))
            is_record = line[0].startswith('// {"qtool"')
            position = line.start() if values or is_record else line.end()
        if found:
            found[-1][1].add(block.part(position))
    return [(name, text) for name, text in found if _has_values(text)]


def read_section(text: Text, options: ReadOptions) -> Input:
    is_hex = suffix_of(text.label) in formats.HEX.suffixes or '// {"qtool"' in text.start().text
    return memory.read_text(text, options) if is_hex else table.read_text(text, options)


def _has_values(text: Text) -> bool:
    """Tell a tensor from a remark such as `layer 3 took 12 ms` or `layer 3: 12`."""
    return any(_ROW.search(block.text) for block in text)
