"""Cuts the host's work on a matrix into parts for threads to share.

The parts have fixed sizes, so a result does not depend on how many threads there are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

PANEL = 256  # rows of a square matrix that are worked on at once
PIECE_VALUES = 1 << 20  # about how many weights a thread takes for a simple pass over a matrix

# Calls a function on each item, perhaps on several threads, and returns when all are done.
Each = Callable[[Iterable[Any], Callable[[Any], None]], None]
Result = TypeVar("Result")


def in_turn(items: Iterable[Any], work: Callable[[Any], None]) -> None:
    """Do the work of an `Each` on this thread."""
    for item in items:
        work(item)


def results_of(items: Sequence[Any], work: Callable[[Any], Result], each: Each) -> list[Result]:
    """Return what `work` gives for each item, in the order of the items."""
    results: dict[int, Result] = {}

    def keep(number: int) -> None:
        results[number] = work(items[number])

    each(range(len(items)), keep)
    return [results[number] for number in range(len(items))]


def each_or_within(
    items: Sequence[Any], work: Callable[[Any, Each], Result], each: Each
) -> list[Result]:
    """Give each item a thread, or a lone item all of them. `work` is told which by its `Each`."""
    if len(items) == 1:
        return [work(items[0], each)]
    return results_of(items, lambda item: work(item, in_turn), each)


def panels(count: int, size: int = PANEL) -> list[slice]:
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def pieces(height: int, width: int = 1) -> list[slice]:
    """Cut a matrix into runs of rows, or a flat array into runs of values."""
    return panels(height, max(1, PIECE_VALUES // width))
