"""Finds faults of memory, in which a dump holds right bytes in a wrong place.

Its bytes may be displaced, left over from earlier work, or overwritten by a later layer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qtool.formats.base import listed
from qtool.types.dtype import NDArray

DISPLACED, STALE, OVERWRITTEN = "displaced", "stale", "overwritten"
FURTHEST = 1 << 13  # bytes by which values are looked for
MOST_PIECES = {STALE: 8, OVERWRITTEN: 200}
LEAST_DISPLACED = 6  # differing bytes


class Source(NamedTuple):
    """Bytes that may have lain in the same memory."""

    kind: str  # STALE or OVERWRITTEN
    name: str
    data: NDArray


class Picture(NamedTuple):
    """The memory of one result. The dump may have only the first of its bytes."""

    right: NDArray
    found: NDArray
    sources: Callable[[], Sequence[Source]] = tuple


class _Piece(NamedTuple):
    source: Source
    start: int
    stop: int
    evidence: float  # how many bits of luck it would take


def memory_fault(picture: Picture) -> tuple[str, str] | None:
    """Return the kind and the text of a fault that accounts for every differing byte."""
    right, found = (np.ascontiguousarray(a).reshape(-1).view(np.uint8) for a in picture[:2])
    differs = right[: found.size] != found
    if not differs.any():
        return None
    if text := _displaced(right, found, np.flatnonzero(differs)):
        return DISPLACED, text
    last, sources = int(np.flatnonzero(differs)[-1]), list(picture.sources())
    if 2 * (last - differs.argmax()) < right.size:  # a tile's buffer may hold the tile before it
        sources.insert(0, Source(STALE, "another part of this result", right))
    pieces = _pieces(right, found, differs, sources)
    weights: Counter[str] = Counter()
    for piece in pieces:
        weights[piece.source.kind] += round(piece.evidence)
    kind = weights.most_common(1)[0][0] if pieces else None
    if kind is None or len(pieces) > MOST_PIECES[kind]:
        return None
    best_first = sorted(pieces, key=lambda piece: -piece.evidence)
    names = dict.fromkeys(piece.source.name for piece in best_first if piece.source.kind == kind)
    place, what = f"bytes {pieces[0].start:,} to {last:,}", listed(names, 3, str)
    if kind == STALE:
        return kind, f"{place} were not written, and hold what was left from {what}"
    return kind, f"{place} were overwritten by {what}: dump each layer before the next one runs"


def _displaced(right: NDArray, found: NDArray, where: NDArray) -> str | None:
    """Describe the differing stretch if it is the result, moved. Its edge may hold anything."""
    first, last = int(where[0]), int(where[-1])
    distances = np.arange(1, min(FURTHEST, last - first) + 1)
    distances = np.stack([distances, -distances], axis=1).reshape(-1)
    voters = where[:: max(1, where.size // 48), None]
    votes = (right.take(voters - distances, mode="clip") == found[voters]).sum(axis=0)
    for distance in distances[np.argsort(-votes, kind="stable")[:4]].tolist():
        start, stop = first + max(distance, 0), last + 1 + min(distance, 0)
        explained = np.count_nonzero((where >= start) & (where < stop))
        is_moved = np.array_equal(found[start:stop], right[start - distance : stop - distance])
        if is_moved and explained >= max(LEAST_DISPLACED, where.size / 2):
            count = "1 byte" if abs(distance) == 1 else f"{abs(distance):,} bytes"
            way = "late" if distance > 0 else "early"
            return f"from byte {first:,} to {last:,}, the values lie {count} too {way}"
    return None


def _pieces(
    right: NDArray, found: NDArray, differs: NDArray, sources: list[Source]
) -> list[_Piece]:
    """Cover the differing bytes with the longest copies from the sources, or with one constant.

    Any short stretch occurs somewhere. So the bytes that the pieces explain must be more surprising
    than the choice of those pieces, or none are returned.
    """
    parts = [source.data.tobytes() for source in sources]
    memory, ends = b"".join(parts), np.cumsum([len(part) for part in parts])
    counts = np.bincount(right, minlength=256) + 1
    surprise = np.log2(counts.sum() / counts).clip(max=10)[found] * differs
    cost, pieces, start, credit = np.log2(max(len(memory), 256)) + 4, [], 0, 0.0
    while differs[start:].any():
        start += int(differs[start:].argmax())
        place, length = _longest_copy(memory, found[start:])
        run = _common_length(found[start:], np.full(found.size - start, found[start]))
        if differs[start + run : start + length].any():
            source = sources[int(np.searchsorted(ends, place + length // 2, "right"))]
        else:
            source = Source(STALE, f"a fill with 0x{found[start]:02x}", found[:0])
            length = max(run, length)
        pieces.append(_Piece(source, start, start + length, surprise[start : start + length].sum()))
        start, credit = start + length, credit + pieces[-1].evidence - cost
        if credit < -3 * cost or len(pieces) > max(MOST_PIECES.values()):
            return []
    return pieces if credit > 0 else []


def _longest_copy(memory: bytes, wanted: NDArray) -> tuple[int, int]:
    """Return where the longest start of `wanted` first lies in `memory`, and its length."""
    best, length, array = 0, 0, np.frombuffer(memory, np.uint8)
    while length < wanted.size and (place := memory.find(wanted[: length + 1].data, best)) >= 0:
        best, length = place, _common_length(array[place:], wanted)
    return best, length


def _common_length(a: NDArray, b: NDArray) -> int:
    size = min(a.size, b.size)
    for reach in (min(size, 256), size):
        if (differs := a[:reach] != b[:reach]).any():
            return int(differs.argmax())
    return size
