"""`.coe` and `.mif`: the hex words with which AMD's and Altera's tools fill a memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats.base import Input, Output, ReadOptions, Writers
from qtool.formats.foreign import suffix_of
from qtool.formats.text import memory, spooled
from qtool.formats.text.lines import Block, Text
from qtool.storage.input_file import InputFile
from qtool.types.grid import ceil_div

# The group is a comment, which stays.
_KEYWORDS = re.compile(
    r"(?i)(//.*)|\b(?:(?:\w+_radix|depth|width) *= *\w+|\w+_vector *=|content|begin|end) *;?"
)


class _Words(Text):
    """The file without its keywords, and with comments as a `.hex` file has them."""

    def __iter__(self) -> Iterator[Block]:
        for block in super().__iter__():
            if other := re.search(r"(?i)\w+_radix *= *+(?!16\b|hex\b)", block.text):
                raise block.error_at(other.start(), "is not read: save the file in hex")
            text = re.sub(r"(?m)(?:^;|--)(.*)", r"//\1", block.text)
            yield block.with_text(_KEYWORDS.sub(r"\1", text))


def read(file: InputFile, options: ReadOptions) -> Input:
    opened = memory.read_text(_Words(file), options)
    opened.suffix = suffix_of(file.label)
    return opened


def check(output: Output) -> None:
    memory.check(output)
    if not output.entries[0].values.size:
        raise InputError(f"{output.target} needs at least one value: write a .hex file")


def write(output: Output) -> AbstractContextManager[Writers]:
    def text(entries: list[Entry[Reader]]) -> Iterator[bytes]:
        (entry,) = entries
        bits = output.word_bits or entry.values.dtype.bits
        is_coe = suffix_of(output.target) == ".coe"
        for line in memory.comments(output, entry):
            yield (b";" if is_coe else b"--") + line.removeprefix(b"//")
        words = memory.word_lines(entry.values, bits)
        depth = ceil_div(entry.values.size * entry.values.dtype.bits, bits)
        yield from _coe(words) if is_coe else _mif(words, depth, bits)

    return spooled.written(output, [Entry(e.name, e.values) for e in output.entries], text)


def _coe(words: Iterator[bytes]) -> Iterator[bytes]:
    yield b"memory_initialization_radix=16;\nmemory_initialization_vector="
    for index, lines in enumerate(words):
        yield (b",\n" if index else b"\n") + b",\n".join(lines.split())
    yield b";\n"


def _mif(words: Iterator[bytes], depth: int, bits: int) -> Iterator[bytes]:
    yield b"DEPTH = %d;\nWIDTH = %d;\n" % (depth, bits)
    yield b"ADDRESS_RADIX = HEX;\nDATA_RADIX = HEX;\nCONTENT\nBEGIN\n"
    each_word = (word for lines in words for word in lines.split())
    yield from (b"%x : %s;\n" % line for line in enumerate(each_word))
    yield b"END;\n"
