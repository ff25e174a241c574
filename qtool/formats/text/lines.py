"""Text in blocks of bounded size, without its comments, and the words in such a block."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np

from qtool.errors import InputError
from qtool.storage.disk import blaming
from qtool.storage.input_file import InputFile
from qtool.types.dtype import NDArray

BLOCK = 1 << 17  # characters
RECORD = '// {"qtool"'  # how a comment starts in which qtool describes the values that follow

# A spreadsheet's errors, such as #N/A and #DIV/0!, are no comments. The last case is a colour code.
_COMMENT = re.compile(
    r"//[^\n]*|#(?!N/A|[A-Z/0]+[!?])[^\n]*|/\*.*?(?:\*/|\Z)|\x1b\[[\d;]*m", re.DOTALL
)
_CLOSED = re.compile(r"/\*.*\*/|\x1b.*", re.DOTALL)
_LAST_WORD = re.compile(r"[^\s,;]*")
_SEPARATORS = b'\t\v\f,;|[]{}"'
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))


class Block:
    """Some lines of a file. A very long line continues in the next block."""

    def __init__(self, label: str, line: int, text: str) -> None:
        self.label, self.line, self.text = label, line, text
        self.records: dict[int, str] = {}  # the JSON of qtool's own comments, by line

    def part(self, start: int, stop: int | None = None) -> Block:
        return Block(self.label, self.line_at(start), self.text[start:stop])

    def line_at(self, position: int) -> int:
        return self.line + self.text.count("\n", 0, position)

    @cached_property
    def spaced(self) -> bytes:
        """The text, with a space for each separator."""
        return self.text.encode().translate(_TO_SPACES)

    @cached_property
    def words(self) -> list[bytes]:
        return self.spaced.split()

    @cached_property
    def characters(self) -> NDArray:
        return np.frombuffer(self.spaced, np.uint8)

    @cached_property
    def bounds(self) -> tuple[NDArray, NDArray]:
        """Where each word starts and stops in `characters`."""
        inside = (self.characters != ord(" ")) & (self.characters != ord("\n"))
        edges = np.flatnonzero(np.diff(inside, prepend=False, append=False))
        return edges[::2], edges[1::2]

    @cached_property
    def lines(self) -> NDArray:
        """The line of each word."""
        ends = np.flatnonzero(self.characters == ord("\n"))
        return np.asarray(self.line + np.searchsorted(ends, self.bounds[0]))

    def error(self, word: int, problem: str, kind: type[InputError] = InputError) -> InputError:
        shown = self.words[word].decode()
        return kind(f"{self.label}, line {self.lines[word]}: {shown!r:.40} {problem}")


def blocks(file: InputFile) -> Iterator[Block]:
    """The file from its start. Comments become spaces, and every line keeps its number."""
    if file.peek(0, 2) in (b"\xff\xfe", b"\xfe\xff"):
        raise InputError(f"{file.label} is text in UTF-16: save it as UTF-8")
    file.spool()
    line, opener = 1, ""
    for text in _pieces(file):
        block, opener = _uncommented(Block(file.label, line, opener + text))
        line += text.count("\n")
        yield block


def _pieces(file: InputFile) -> Iterator[str]:
    """Each ends with a line if it can, and else between two words."""
    with blaming(file.label), open(file.stream.fileno(), "rb", closefd=False) as raw:
        raw.seek(0)
        stream, rest = io.TextIOWrapper(raw, "utf-8-sig", "replace"), ""
        while text := stream.read(BLOCK):
            text, rest = rest + text + (more := stream.readline(BLOCK)), ""
            if len(more) == BLOCK and (word := _LAST_WORD.match(more[::-1])):
                text, rest = text[: len(text) - word.end()], text[len(text) - word.end() :]
            yield text
        yield rest


def _uncommented(block: Block) -> tuple[Block, str]:
    """The block without comments, and the opener of a comment that it ends in."""
    opener = ""

    def blank(found: re.Match[str]) -> str:
        nonlocal opener
        comment = found[0]
        if comment.startswith(RECORD):
            block.records[block.line_at(found.start())] = comment.removeprefix("// ")
        if found.end() == len(found.string) and not _CLOSED.fullmatch(comment):
            opener = "/* " if comment.startswith("/*") else "//"
        return " " + "\n" * comment.count("\n")

    if any(mark in block.text for mark in "/#\x1b"):
        block.text = _COMMENT.sub(blank, block.text)
    return block, opener


def body(
    source: Iterable[Block], is_prose: Callable[[str], bool], passed_over: list[str]
) -> Iterator[Block]:
    """The blocks without the titles before their values, and without the words after them.

    Prose that holds a number is added to `passed_over`. Prose between values is an error.
    """
    begun, ended = False, None
    for block in source:
        text, start, stop = block.text, 0, len(block.text)
        before: list[Block] = []
        after: list[Block] = []
        while start < stop:
            first = text.rfind("\n", 0, stop) + 1
            if _has_words(text[first:stop]):
                if not is_prose(text[first:stop]):
                    break
                after.append(block.part(first, stop))
            stop = first - 1
        while start < stop and not begun:
            end = text.find("\n", start, stop) % (stop + 1)  # `stop` if there is none
            if _has_words(text[start:end]):
                if not is_prose(text[start:end]):
                    break
                before.append(block.part(start, end))
            start = end + 1
        for line in (*before, *reversed(after)):
            if len(passed_over) < 100 and re.search(r"(?<![\w.])\d+(?!\w)", line.text):
                passed_over.append(f"line {line.line} ({line.text.strip()!r:.40})")
        if start < stop:
            if ended:
                raise ended
            begun = True
            yield block.part(start, stop)
        if begun and after and not ended:
            ended = after[-1].error(0, "is no number: remove that line, or put # before it")


def _has_words(line: str) -> bool:
    """A serial line or DOS may leave control characters at either end of a file."""
    return bool(line.strip(_SEPARATORS.decode() + " \0\x1a"))
