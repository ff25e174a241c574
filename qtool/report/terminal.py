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
    """Escape whatever in the text would move the cursor or change the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(kind: str, message: str) -> None:
    show([f"{kind}: {message}"], sys.stderr)
    sys.stderr.flush()


def show(blocks: Sequence[Block], file: TextIO) -> None:
    """Write the blocks: whole to a log, and fitted to its width to a terminal."""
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
        if width:
            from qtool.report.fitted_table import show_table

            show_table(columns, block.spare, file)
        else:
            print(*_plain_rows(columns), sep="\n", file=file)


def as_json(report: object) -> str:
    """Return strict JSON, in which a number that is not finite is "inf", "-inf" or "nan"."""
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
    """Give a function that any thread calls with the number of values that it has finished."""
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


def _plain_rows(columns: list[list[str]]) -> list[str]:
    padded = []
    for column in columns:
        width = max(len(cell.strip()) for cell in column)
        right = column[0].endswith(" ")
        padded.append(
            [cell.strip().rjust(width) if right else cell.ljust(width) for cell in column]
        )
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
