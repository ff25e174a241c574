"""Text on a terminal or in a log: messages, tables and the progress bar."""

from __future__ import annotations

import math
import os
import sys
import textwrap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import Any, NamedTuple, TextIO

PROGRESS_DELAY = 0.5  # seconds; shorter work shows no bar, and never loads rich for one


class Table(NamedTuple):
    """A column whose title ends in a space is aligned to the right."""

    titles: Sequence[str]
    rows: Sequence[Sequence[str]]
    spare: Sequence[str] = ()  # columns that a narrow terminal goes without, first to last


Block = str | Table


def printable(text: str) -> str:
    """The text with escapes in place of whatever would move the cursor or change the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(kind: str, message: str) -> None:
    show([f"{kind}: {message}"], sys.stderr)


def show(blocks: Sequence[Block], file: TextIO) -> None:
    """A log gets every line and column whole. A terminal gets them fitted to its width."""
    width = _terminal_width(file) if _is_terminal(file) else None
    for block in blocks:
        if isinstance(block, str):
            print(_wrapped(printable(block), width), file=file)
            continue
        columns = [
            list(map(printable, column))
            for column in zip(block.titles, *block.rows, strict=True)
            if any(column[1:])
        ]
        for title in block.spare:
            if width and sum(max(map(len, column)) + 2 for column in columns) > width + 2:
                columns = [column for column in columns if column[0] != title]
        if not width:
            print(*_plain_rows(columns), sep="\n", file=file)
        elif widths := _fitted(columns, width):
            _rich_table(columns, widths, file)
        else:  # each name gets a line of its own
            for name, rest in zip(columns[0], _plain_rows(columns[1:]), strict=True):
                print(name, _wrapped(f"  {rest}", width), sep="\n", file=file)


def as_json(report: object) -> str:
    """Strict JSON, in which a number that is not finite is the text "inf", "-inf" or "nan"."""
    import json

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(report), indent=2)


@contextmanager
def progress(total: int, label: str, quiet: bool) -> Iterator[Callable[[int], None]]:
    """A function that any thread calls with the number of values that it has finished."""
    if quiet or not _is_terminal(sys.stderr):
        yield lambda values: None
        return
    lock, due, done = threading.Lock(), monotonic() + PROGRESS_DELAY, 0
    bar: Any = None

    def advance(values: int) -> None:
        nonlocal bar, done
        with lock:
            done += values
            if bar is None and monotonic() > due:
                from rich.console import Console
                from rich.progress import Progress

                console = Console(file=sys.stderr)
                bar = Progress(console=console, transient=True, redirect_stdout=False)
                bar.add_task(label, total=total)
                stack.enter_context(bar)
            if bar is not None:
                bar.update(0, completed=done)

    with ExitStack() as stack:
        yield advance


def _is_terminal(file: TextIO) -> bool:
    return file.isatty() and os.environ.get("TERM") != "dumb"


def _terminal_width(file: TextIO) -> int:
    from rich.console import Console

    return Console(file=file).width


def _wrapped(text: str, width: int | None) -> str:
    if not width:
        return text
    return textwrap.fill(
        text, width, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )


def _fitted(columns: list[list[str]], width: int) -> list[int] | None:
    """Widths that fit the terminal, if wrapping text between its words can make them fit."""
    from rich.cells import cell_len

    widths = [max(cell_len(cell.strip()) for cell in column) for column in columns]
    slack = [0] * len(columns)
    for i, column in enumerate(columns):
        if i and not column[0].endswith(" "):  # names and figures stay whole
            longest_word = max(map(cell_len, " ".join(column).split()))
            slack[i] = widths[i] - max(longest_word, widths[i] // 3)  # about three lines at most
    for _ in range(sum(widths) + 2 * (len(widths) - 1) - width):
        if not any(slack):
            return None
        loosest = slack.index(max(slack))
        widths[loosest] -= 1
        slack[loosest] -= 1
    return widths


def _plain_rows(columns: list[list[str]]) -> list[str]:
    padded = []
    for column in columns:
        width = max(len(cell.strip()) for cell in column)
        right = column[0].endswith(" ")
        padded.append(
            [cell.strip().rjust(width) if right else cell.ljust(width) for cell in column]
        )
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _rich_table(columns: list[list[str]], widths: list[int], file: TextIO) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for (title, *_), width in zip(columns, widths, strict=True):
        number = title.endswith(" ")
        table.add_column(
            title.strip(), justify="right" if number else "left", overflow="fold", width=width
        )
    for row in zip(*(column[1:] for column in columns), strict=True):
        table.add_row(*map(Text, row))  # Text, since rich reads brackets in a str as markup
    Console(file=file).print(table)
