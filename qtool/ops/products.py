"""The mean products of a layer's inputs, H = mean(x x^T), and the error of the layer's output.

H, the Hessian, is symmetric, so it is held as its lower triangle, row after row. So are the bands
of G = mean(g g^T), where g is the gradient of the model's loss at the layer's output.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qtool.ops.sharing import PANEL, Each, panels, pieces, results_of
from qtool.types.dtype import NDArray

KEY_BITS = 64
GATHERED_ROWS = 512  # of G, which a thread multiplies at a time
TRACED_ROWS = 4096  # of a matrix, which a thread multiplies by a panel of H at a time


class Band(NamedTuple):
    """Some rows of a matrix, with the part of G that says how their errors act together."""

    rows: NDArray
    products: NDArray  # G's triangle for the whole band, of which the matrix may hold only a part
    places: NDArray  # where each of the rows lies in that triangle


class MatrixStatistics(NamedTuple):
    """What is known of one matrix: a layer's, or one expert's."""

    squares: NDArray  # the mean square of each column's input
    products: NDArray | None = None  # H's triangle
    tokens: int | None = None  # how many they rest on, if that is known
    row_squares: NDArray | None = None  # G's diagonal
    bands: Sequence[Band] = ()  # they cover all rows, unless only G's diagonal is known
    target: NDArray | None = None  # the weights to aim at, if not the matrix's own


def triangle(rows: Any) -> Any:
    """Return how many values the first `rows` rows of a lower triangle have."""
    return rows * (rows + 1) // 2


def side(size: int) -> int:
    """Return how many rows a triangle of `size` values has."""
    return math.isqrt(2 * size)


@lru_cache
def _row_starts(size: int) -> NDArray:
    """Return where each row begins in a triangle of `size` values, and then where the last ends."""
    return np.asarray(triangle(np.arange(side(size) + 1)))


def diagonal(products: NDArray) -> NDArray:
    """Return the diagonal of each triangle along the last axis."""
    return np.asarray(products[..., _row_starts(products.shape[-1])[1:] - 1])


def gather(products: NDArray, rows: NDArray, columns: NDArray) -> NDArray:
    """Return H[rows][:, columns]."""
    # Of the two places that a pair could have, the one in the triangle is the later.
    starts = _row_starts(products.size)
    places = starts[rows][:, None] + columns
    np.maximum(places, starts[columns] + rows[:, None], out=places)
    return np.asarray(products.take(places))


def key_columns(width: int) -> NDArray:
    return np.arange(KEY_BITS) * width // KEY_BITS


def row_keys(signs: NDArray) -> NDArray:
    """Return an int64 for each row, from the sign bits of its weights at the `key_columns`.

    A row is recognised by it after a converter has moved, rounded or scaled it.
    """
    return np.packbits(np.ascontiguousarray(signs), -1, "little").view("<i8")[..., 0]


def keys_of(matrix: NDArray) -> NDArray:
    return row_keys(np.signbit(matrix[..., key_columns(matrix.shape[-1])]))


def find_rows(keys: NDArray, among: NDArray) -> NDArray | None:
    """Return where each key lies `among` the others, or None if one of them is missing.

    Rows that share a key are paired in the order in which they stand.
    """
    ours, theirs = np.argsort(keys, kind="stable"), np.argsort(among, kind="stable")
    ordered = keys[ours]
    repeats = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    places = np.searchsorted(among[theirs], ordered) + repeats
    if places.max() >= len(among) or (among[theirs[places]] != ordered).any():
        return None
    found = np.empty(len(keys), np.intp)
    found[ours] = theirs[places]
    return found


def with_gradients(known: MatrixStatistics, places: NDArray, bands: NDArray) -> MatrixStatistics:
    """Add G, from its stored `bands` and the place that each row of the matrix has in them."""
    height = side(bands.shape[-1])
    known = known._replace(row_squares=diagonal(bands).reshape(-1)[places])
    if height == 1:
        return known
    numbers, within = np.divmod(places, height)
    members = {number: np.flatnonzero(numbers == number) for number in np.unique(numbers)}
    return known._replace(bands=[Band(rows, bands[n], within[rows]) for n, rows in members.items()])


def through_gradients(errors: NDArray, known: MatrixStatistics, each: Each) -> NDArray | None:
    """Return G E, if G is known."""
    if known.row_squares is None:
        return None
    row_squares, result = known.row_squares, np.empty_like(errors)

    def scale(rows: slice) -> None:
        np.multiply(row_squares[rows, None], errors[rows], out=result[rows])

    def multiply(part: tuple[Band, slice]) -> None:
        band, some = part
        gradients = gather(band.products, band.places[some], band.places)
        result[band.rows[some]] = gradients @ errors[band.rows]

    if known.bands:
        parts = [(b, some) for b in known.bands for some in panels(len(b.rows), GATHERED_ROWS)]
        each(parts, multiply)
    else:
        each(pieces(*errors.shape), scale)
    return result


def traces(
    partners_of: Sequence[tuple[NDArray, Sequence[NDArray]]], products: NDArray, each: Each
) -> list[float]:
    """Return trace(P H M^T) for each matrix M and each of its partners P. M^T P is symmetric.

    With M as its own partner, this is the mean square of M's product with an input.
    """

    def add(part: tuple[slice, slice]) -> list[float]:
        (columns, rows), sums = part, []
        half = _half(products, columns)
        for matrix, partners in partners_of:
            mixed = matrix[rows, : columns.stop] @ half.T
            by_row = (np.vecdot(mixed, partner[rows, columns]) for partner in partners)
            sums += [2 * float(values.sum(dtype=np.float64)) for values in by_row]
        return sums

    height, width = partners_of[0][0].shape
    longest_first = reversed(panels(width))
    parts = [(columns, rows) for columns in longest_first for rows in panels(height, TRACED_ROWS)]
    return [max(0.0, float(total)) for total in np.sum(results_of(parts, add, each), axis=0)]


def _half(products: NDArray, rows: slice) -> NDArray:
    """Return a panel of the lower triangular matrix that gives H when its mirror image is added."""
    height = rows.stop - rows.start
    half = sliding_window_view(products, rows.stop)[_row_starts(products.size)[rows]]
    half[:, rows] *= _half_mask()[:height, :height]  # short rows had run on into the next ones
    return np.asarray(half, np.float32)


@cache
def _half_mask() -> NDArray:
    return np.tri(PANEL, dtype=np.float32) - np.eye(PANEL, dtype=np.float32) / 2
