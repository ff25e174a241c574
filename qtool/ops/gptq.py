"""GPTQ: codes that make up for each other's errors in a layer's output. The scales stay fixed.

With E = W - Q, the output's error is trace(E H E^T). Factor H = L D L^T, with L unit lower
triangular. The error is then the sum over the columns j of D[j] * |(E L)[:, j]|^2, and column j of
E L depends only on j and later columns. So the columns are rounded from the last to the first,
each to make its own term least. This is QuIP's LDLQ, which gives GPTQ's codes with no inverse.

Where the gradients' products G are known, the model's KL divergence is about
trace(G E H E^T) / 2. With G = M C M^T, the rows are then treated as the columns are (YAQA):

    Q = round(W + M^T E L - E)

The sums between tiles are matrix products in BLAS, so their last bits depend on the machine.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from qtool.ops.factor import Factor, factorize
from qtool.ops.products import Band, MatrixStatistics
from qtool.ops.round_tile import Tile
from qtool.ops.rounders import Rounder
from qtool.ops.sharing import Each, each_or_within, panels, results_of
from qtool.types.dtype import NDArray

TILE_ROWS = 128
FREE_ROWS = 512  # rows that a thread takes at a time where no errors move between rows
SPREAD = 1024  # columns of a band that one thread updates at a time
HELD = 1 << 26  # about how many weights are worked on at once


class _Rows(NamedTuple):
    """Rows that are rounded together, from the last to the first."""

    rows: NDArray
    shares: NDArray | None = None  # M less its diagonal
    corners: Sequence[NDArray] = ()  # each tile's own part of that


def row_factor(band: Band, tokens: int | None, each: Each) -> Factor:
    """Factor a band of G."""
    return factorize(band.products, band.places, tokens, each)


def round_with_feedback(
    weights: NDArray, known: MatrixStatistics, factor: Factor, rounder: Rounder, each: Each
) -> None:
    """Give the matrix GPTQ's codes. `factor` is that of H."""
    height, width = weights.shape
    if known.bands:
        bands = each_or_within(known.bands, partial(_coupled, known.tokens), each)
    else:
        bands = [_Rows(np.arange(part.start, part.stop)) for part in panels(height, FREE_ROWS)]
    levels = np.empty(weights.shape, np.float32)
    for part in panels(len(bands), max(1, HELD // (width * len(bands[0].rows)))):
        _round_bands(weights, bands[part], factor, rounder, levels, each)
    rounder.store(levels)


def _coupled(tokens: int | None, band: Band, each: Each) -> _Rows:
    """Return a band's rows in their order of rounding, with the shares that they pass on."""
    factor = row_factor(band, tokens, each)
    shares = factor.dense()
    corners = [shares[rows, rows].copy() for rows in panels(len(shares), TILE_ROWS)]
    return _Rows(band.rows[factor.order], shares, corners)


def _round_bands(
    weights: NDArray, bands: list[_Rows], factor: Factor, rounder: Rounder, out: NDArray, each: Each
) -> None:
    """Go through the panels of columns. The threads share the bands, and then the products."""
    # For each band, in the order of rounding: what each weight takes from the errors to its right.
    # Once a panel is done, its levels are kept there.
    across = [np.zeros((len(band.rows), weights.shape[1]), np.float32) for band in bands]
    ordered = results_of(bands, lambda band: weights[band.rows].take(factor.order, axis=1), each)
    errors: list[NDArray] = [np.empty(0)] * len(bands)  # those of the latest panel

    def round_band(here: slice, shares: NDArray, number: int) -> None:
        band, columns = bands[number], factor.order[here]
        panel = Tile.empty(len(band.rows), shares)
        given, found = panel.arrays()
        given.weights[:], given.across[:] = ordered[number][:, here], across[number][:, here]
        rounder.fill(given, band.rows, columns, factor.pivots[columns])
        _round_tiles(panel, band, rounder)
        across[number][:, here], errors[number] = found.levels, found.errors

    def spread(panel: NDArray, place: tuple[int, slice]) -> None:
        number, columns = place
        across[number][:, columns] += errors[number] @ panel[:, columns]

    def put_back(number: int) -> None:
        out[bands[number].rows] = across[number].take(np.argsort(factor.order), axis=1)

    for panel in reversed(factor.lower):
        here = slice(panel.shape[1] - len(panel), panel.shape[1])
        each(range(len(bands)), partial(round_band, here, np.ascontiguousarray(panel[:, here])))
        places = [(n, part) for n in range(len(bands)) for part in panels(here.start, SPREAD)]
        each(places, partial(spread, panel))
    each(range(len(bands)), put_back)


def _round_tiles(panel: Tile, band: _Rows, rounder: Rounder) -> None:
    """Round a band's part of a panel, a tile at a time, from its last rows to its first."""
    given, found = panel.arrays()
    for number, rows in reversed(list(enumerate(panels(len(band.rows), TILE_ROWS)))):
        row_shares = None
        if band.shares is not None:
            below, row_shares = slice(rows.stop, None), band.corners[number]
            np.matmul(band.shares[below, rows].T, found.across[below], out=given.down[rows])
        rounder.round(Tile(panel.given[rows], panel.column_shares, row_shares, panel.found[rows]))
