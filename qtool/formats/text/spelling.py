"""Writes numbers as decimal text, for tables and C arrays."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np

from qtool.arrays import Reader
from qtool.types.dtype import NDArray


def spelled(values: NDArray) -> NDArray:
    """Return each value as bytes. A float has the fewest digits that read back exactly."""
    if values.dtype.kind == "f" or values.itemsize > 2:
        return values.astype("S")
    return _all_spelled(values.dtype).take(values.view(f"u{values.itemsize}"))


@cache
def _all_spelled(dtype: np.dtype[np.generic]) -> NDArray:
    every = np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}")
    return (every if dtype.kind == "b" else every.view(dtype)).astype("S")


def joined(cells: NDArray, start: int, row: int, between: bytes, after: bytes) -> bytes:
    """Join the cells from the flat index `start` on, `row` to a line that ends with `after`."""
    ends = np.full(cells.size, between, f"S{max(len(between), len(after))}")
    ends[(-1 - start) % row :: row] = after
    parts = [part.view(np.uint8).reshape(cells.size, -1) for part in (cells, ends)]
    characters = np.hstack(parts)
    return bytes(characters[characters != 0].data)


def chunks(values: Reader, step: int = 1 << 16) -> Iterator[tuple[int, NDArray]]:
    """Yield each chunk's start, and its values."""
    for start in range(0, values.size, step):
        count = min(step, values.size - start)
        yield start, values.dtype.decode(values.chunk(start, count), count)
