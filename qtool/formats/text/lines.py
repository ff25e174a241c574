"""Reads text in blocks of bounded size, removes its comments, and finds the words in a block."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from qtool.errors import InputError
from qtool.storage.disk import blaming
from qtool.storage.input_file import InputFile
from qtool.types.dtype import NDArray

BLOCK = 1 << 18  # characters
NEWLINE, SPACE = ord("\n"), ord(" ")
SEPARATORS = ' \t\v\f,;|[]{}"'
C_COMMENTS = r"//.*|/\*(?s:.*?)(?:\*/|\Z)"
COMMENTS = re.compile(
    C_COMMENTS
    + r"|\x1b\[[\d;]*m"  # a terminal's colour code
    + r"|(#+)\n(?:#.*\n)+\1$|#+\n#+ .*"  # a banner
    # Values are no comments: a spreadsheet's #N/A, #DIV/0! and ######, and Windows's 1.#INF.
    + r"|#(?<!1\.#)(?<!##)(?!N/[AD]|NV\b|[A-Z/0]+[!?]|#{2,20}[\"\s]*(?:[,;\d]|$)).*",
    re.MULTILINE,
)
_TO_SPACES = bytes.maketrans(SEPARATORS.encode(), b" " * len(SEPARATORS))


class Block:
    """Some lines of a file. A very long line continues in the next block."""

    def __init__(self, label: str, line: int, text: str) -> None:
        self.label, self.line, self.text = label, line, text

    def with_text(self, text: str) -> Block:
        return Block(self.label, self.line, text)

    def part(self, start: int, stop: int | None = None) -> Block:
        return Block(self.label, self.line + self.text.count("\n", 0, start), self.text[start:stop])

    @cached_property
    def spaced(self) -> bytes:
        """The text, with a space for each separator."""
        return self.text.encode().translate(_TO_SPACES)

    @cached_property
    def words(self) -> list[str]:
        return [word.decode() for word in self.spaced.split()]

    @cached_property
    def characters(self) -> NDArray:
        return np.frombuffer(self.spaced, np.uint8)

    @cached_property
    def bounds(self) -> tuple[NDArray, NDArray]:
        """Where each word starts and stops in `characters`."""
        inside = (self.characters != SPACE) & (self.characters != NEWLINE)
        edges = np.flatnonzero(np.diff(inside, prepend=False, append=False))
        return edges[::2], edges[1::2]

    @cached_property
    def widths(self) -> NDArray:
        """The number of words on each line."""
        starts, ends = self.bounds[0], np.flatnonzero(self.characters == NEWLINE)
        if starts.size == ends.size and (starts < ends).all() and (ends[:-1] < starts[1:]).all():
            return np.append(np.ones(ends.size, np.int64), 0)  # a column needs no search
        return np.diff(np.searchsorted(starts, ends), prepend=0, append=starts.size)

    def error(self, word: int, problem: str, kind: type[InputError] = InputError) -> InputError:
        """Make an error that quotes the word with this index."""
        line = self.line + np.searchsorted(np.cumsum(self.widths), word, "right")
        return kind(f"{self.label}, line {line}: {self.words[word]!r:.40} {problem}")

    def error_at(self, position: int, problem: str) -> InputError:
        """Make an error that quotes the rest of the line from this position in the text."""
        rest = self.part(position)
        quoted = rest.text.partition("\n")[0].strip()
        return InputError(f"{self.label}, line {rest.line}: {quoted!r:.40} {problem}")


class Text:
    """A file's text, which can be gone through any number of times."""

    def __init__(self, file: InputFile) -> None:
        self.file, self.label = file, file.label

    def __iter__(self) -> Iterator[Block]:
        """Yield blocks that end with a line if they can, and else between two words."""
        if self.file.peek(0, 2) in (b"\xff\xfe", b"\xfe\xff"):
            raise InputError(f"{self.label} is text in UTF-16: save it as UTF-8")
        self.file.spool()
        with blaming(self.label), open(self.file.stream.fileno(), "rb", closefd=False) as raw:
            raw.seek(0)
            stream, line, rest = io.TextIOWrapper(raw, "utf-8-sig", "replace"), 1, ""
            while text := rest + stream.read(BLOCK):
                end_of_line = stream.readline(BLOCK)
                cut = max(map(end_of_line.rfind, " \t\n,;")) + 1 or BLOCK
                rest = end_of_line[cut:] if len(end_of_line) == BLOCK else ""
                text += end_of_line.removesuffix(rest)
                yield Block(self.label, line, text)
                line += int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == NEWLINE))

    def start(self) -> Block:
        return next(iter(self), Block(self.label, 1, ""))


class Excerpt(Text):
    """A part of a file's text, which is kept in the spool file."""

    def __init__(self, file: InputFile) -> None:
        super().__init__(file)
        self._parts: list[tuple[int, int, int]] = []  # the line, offset and length of each block

    def add(self, block: Block) -> None:
        data = block.text.encode()
        self._spool, offset = self.file.scratch.reserve(len(data))
        self._spool.write(offset, data)
        self._parts.append((block.line, offset, len(data)))

    def __iter__(self) -> Iterator[Block]:
        for line, offset, length in self._parts:
            yield Block(self.label, line, self._spool.read(offset, length).decode())


def uncommented(blocks: Iterable[Block], comments: re.Pattern[str] = COMMENTS) -> Iterator[Block]:
    """Turn comments into spaces, so that every line keeps its number.

    What the pattern matches as the group `kept` stays, and hides any comment within it.
    """
    unclosed = ""  # what opens the comment in which the last block ended

    def blank(found: re.Match[str]) -> str:
        nonlocal unclosed
        comment = found[0]
        if found.lastgroup == "kept":
            return comment
        if found.end() == len(found.string) and not re.fullmatch(r"(?s)/\*.*\*/|\x1b.*", comment):
            unclosed = "/* " if comment.startswith("/*") else "//"
        return " " + "\n" * comment.count("\n")

    for block in blocks:
        text, unclosed = unclosed + block.text, ""
        if any(mark in text for mark in "/#\x1b"):
            text = comments.sub(blank, text)
        if not text.isascii():
            text = text.replace("\N{MINUS SIGN}", "-")
        yield block.with_text(text)
