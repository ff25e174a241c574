"""The mean products of a layer's inputs, H = mean(x x^T), and the error of the layer's output.

H is symmetric, so it is held as its lower triangle, row after row. The work is cut into panels of
a fixed size, so that a result does not depend on how many threads share them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from qtool.types.dtype import NDArray

PANEL = 256  # rows of H that are worked on at once

# Calls a function on each item, perhaps on several threads, and returns when all are done.
Each = Callable[[Iterable[Any], Callable[[Any], None]], None]


def triangle(rows: Any) -> Any:
    """How many values the first `rows` rows of a lower triangle have."""
    return rows * (rows + 1) // 2


def panels(count: int, size: int = PANEL) -> list[slice]:
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def diagonal(products: NDArray, width: int) -> NDArray:
    return np.asarray(products[triangle(np.arange(1, width + 1)) - 1])


def gather(products: NDArray, rows: NDArray, columns: NDArray) -> NDArray:
    """H[rows][:, columns]."""
    # Of the two places that a pair could have, the one in the triangle is the later.
    places = triangle(rows)[:, None] + columns
    np.maximum(places, triangle(columns) + rows[:, None], out=places)
    return np.asarray(products.take(places))


def output_power(matrix: NDArray, products: NDArray, each: Each) -> float:
    """The mean square of each row's product with an input, summed: trace(M H M^T)."""
    sums: dict[int, float] = {}

    def add(rows: slice) -> None:
        shape = rows.stop - rows.start, rows.stop
        half = np.zeros(shape, np.float32)
        stored = products[triangle(rows.start) : triangle(rows.stop)]
        half[np.tri(*shape, rows.start, dtype=bool)] = stored
        np.einsum("ii->i", half[:, rows])[:] /= 2  # the rest stands for its mirror image too
        mixed = matrix[:, : rows.stop] @ half.T
        sums[rows.start] = 2 * float((mixed * matrix[:, rows]).sum(dtype=np.float64))

    each(reversed(panels(matrix.shape[1])), add)  # the longest first
    return max(0.0, sum(sums[first] for first in sorted(sums)))
