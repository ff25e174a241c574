"""A table fitted to a terminal's width. It loads rich, so a run that writes a log never imports it.

What is too wide gives way in this order: spare columns go, text wraps between its words, and long
names get a line of their own above the rest of their row. Names and figures always stay whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

Column = list[str]  # its title, then its cells; a title that ends in a space marks figures
GAP = "  "
NARROWEST = 18  # text does not wrap into a thinner column; this holds "scale 0.00390625,"
JUDGED = 100  # rows, by which the way to fit with the fewest lines is chosen


def show_table(columns: list[Column], spare: Sequence[str], file: TextIO) -> None:
    console = Console(file=file)
    for title in spare:
        if _total(list(map(_widest, columns))) > console.width:
            columns = [column for column in columns if column[0] != title]
    titles, *rows = zip(*columns, strict=True)

    def height(widths: list[int]) -> int:
        return sum(1 for row in rows[:JUDGED] for _ in _lines(console, row, titles, widths))

    widths = min(_fitting_widths(columns, console.width), key=height)
    for line in _lines(console, titles, titles, widths):
        console.print(Text(line, "bold"), soft_wrap=True)
    rule = "-" if console.options.ascii_only else "\N{BOX DRAWINGS LIGHT HORIZONTAL}"
    print(rule * min(_total(widths), console.width), file=file)
    for row in rows:
        print(*_lines(console, row, titles, widths), sep="\n", file=file)


def _fitting_widths(columns: list[Column], room: int) -> Iterator[list[int]]:
    """Choose the columns' widths.

    Names that do not all fit get the room that the text leaves, whole or wrapped.
    """
    widths = list(map(_widest, columns))
    wrapped = _narrowed(columns, widths, room, most_lines=3)
    if _total(wrapped) <= room:
        yield wrapped
        return
    for others in (widths[1:], wrapped[1:]):
        left = max(room - _total([0, *others]), cell_len(columns[0][0]))
        names = _widest([name for name in columns[0] if cell_len(name) <= left])
        yield _narrowed(columns, [names, *widths[1:]], room, most_lines=room)


def _narrowed(columns: list[Column], widths: list[int], room: int, most_lines: int) -> list[int]:
    """Return the widths, with the columns of text cut until they fit or can give up no more."""
    widths, slack = list(widths), [0] * len(columns)
    for i, column in enumerate(columns):
        if i and not column[0].endswith(" "):
            longest_word = _widest(" ".join(column).split())
            slack[i] = max(widths[i] - max(longest_word, widths[i] // most_lines, NARROWEST), 0)
    while _total(widths) > room and any(slack):
        loosest = slack.index(max(slack))
        widths[loosest] -= 1
        slack[loosest] -= 1
    return widths


def _lines(
    console: Console, row: Sequence[str], titles: Sequence[str], widths: list[int]
) -> Iterator[str]:
    cells = [cell.strip() for cell in row]
    if cell_len(cells[0]) > widths[0]:
        yield cells[0]
        cells[0] = ""
    wrapped = [
        [cell] if cell_len(cell) <= width else map(str, Text(cell).wrap(console, width))
        for cell, width in zip(cells, widths, strict=True)
    ]
    for parts in zip_longest(*wrapped, fillvalue=""):
        yield GAP.join(map(_padded, parts, titles, widths)).rstrip()


def _padded(text: str, title: str, width: int) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if title.endswith(" ") else text + padding


def _widest(cells: Sequence[str]) -> int:
    return max(cell_len(cell.strip()) for cell in cells)


def _total(widths: list[int]) -> int:
    return sum(widths) + len(GAP) * (len(widths) - 1)
