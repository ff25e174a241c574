"""The inner loop of GPTQ: rounds a tile of weights, and passes each error on to the next ones.

A weight takes shares of the errors to its right (`across`) and below it (`down`), so the tile is
rounded from its last corner to its first. Each sum grows in that order, by one float32 product and
one addition at a time, so every device gives the same codes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qtool.ops.base import Chunk, Encoding, Op, Parameters, Tally
from qtool.ops.rule import Rule
from qtool.types.dtype import NDArray

# From some places' rows [n], columns [n, together] and targets, to the values that they get.
RoundSome = Callable[[NDArray, NDArray, NDArray], NDArray]


class Given(NamedTuple):
    """What a kernel gets for each weight."""

    weights: NDArray
    across: NDArray  # what it takes from the errors to the right of the tile
    down: NDArray  # what it takes from those below the tile
    scales: NDArray
    shifts: NDArray


class Found(NamedTuple):
    """What a kernel gives for each weight."""

    levels: NDArray
    errors: NDArray
    across: NDArray  # its own error, plus all that it has taken from the right


class Tile(NamedTuple):
    """Its arrays are contiguous float32. A share [a, b] is how much b takes of a's error.

    The rows are the outermost axis, so that some rows of a larger array are a tile as they lie.
    """

    given: NDArray  # [rows, the arrays of Given, columns]
    column_shares: NDArray
    row_shares: NDArray | None  # None if errors stay in their rows
    found: NDArray  # [rows, the arrays of Found, columns]

    @classmethod
    def empty(cls, rows: int, column_shares: NDArray) -> Tile:
        given, found = (
            np.empty((rows, len(kind._fields), len(column_shares)), np.float32)
            for kind in (Given, Found)
        )
        return cls(given, column_shares, None, found)

    def arrays(self) -> tuple[Given, Found]:
        """Return a view of each array, as [rows, columns]."""
        return Given(*self.given.swapaxes(0, 1)), Found(*self.found.swapaxes(0, 1))

    def chunk(self) -> Chunk:
        """Return the tile as RoundTile's kernel takes it."""
        shares = Parameters(self.column_shares, self.row_shares)
        return Chunk(0, self.found[:, 0].size, self.given, self.found.reshape(-1), shares)

    @classmethod
    def of(cls, chunk: Chunk) -> Tile:
        assert chunk.given
        rows, _, columns = chunk.data.shape
        return cls(chunk.data, *chunk.given, chunk.out.reshape(rows, -1, columns))


def sweep(tile: Tile, round_some: RoundSome, together: int = 1) -> None:
    """Fill in the errors of a tile. Each `together` neighbours in a row are rounded as one."""
    given, (_, errors, across) = tile.arrays()
    weights, down = given.weights, given.down.T.copy()
    height, width = weights.shape
    across[:] = given.across
    for rows, groups in _fronts(height, width // together, tile.row_shares is not None):
        columns = groups[:, None] * together + np.arange(together)
        at = rows[:, None], columns
        targets = weights[at] + across[at]
        if tile.row_shares is not None:
            targets += down.T[at]
        error = errors[at] = weights[at] - round_some(rows, columns, targets)
        across[at] += error
        before = columns.max() + 1 - together
        passed = error[:, :, None] * tile.column_shares[columns, :before]
        across[rows[0] : rows[-1] + 1, :before] += passed.sum(axis=1)
        if tile.row_shares is not None:
            down[columns] += across[at][:, :, None] * tile.row_shares[rows][:, None]


def _fronts(height: int, width: int, slanted: bool) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield the sets of places that do not depend on each other: anti-diagonals, or columns."""
    if slanted:
        for total in reversed(range(height + width - 1)):
            rows = np.arange(max(0, total - width + 1), min(height, total + 1))
            yield rows, total - rows
    else:
        for column in reversed(range(width)):
            yield np.arange(height), np.full(height, column)


@dataclass(frozen=True)
class RoundTile(Op):
    """Rounds the `Tile` that made its chunk, in one of two ways.

    With an `encoding` it rounds as quantize does, and the shifts are offsets. Otherwise it takes
    the nearest of ggml's whole `levels`, where a value is `scale * level - shift`.
    """

    encoding: Encoding | None = None
    rule: Rule = Rule()
    levels: tuple[int, ...] = ()

    @cached_property
    def nearest(self) -> NDArray:
        """The level that is nearest to each half step, from the lowest level to the highest."""
        levels = np.array(self.levels, np.float32)
        middles = np.arange(2 * levels.min(), 2 * levels.max() + 1) / 2 + 0.25
        return np.asarray(levels[np.abs(middles[:, None] - levels).argmin(axis=1)])

    def reference(self, chunk: Chunk) -> Tally:
        tile, tally = Tile.of(chunk), Tally()
        given, found = tile.arrays()

        def round_some(rows: NDArray, columns: NDArray, targets: NDArray) -> NDArray:
            at = rows[:, None], columns
            scale, shift = given.scales[at], given.shifts[at]
            if self.encoding:
                found.levels[at], clamped = self.rule.codes(targets, scale, shift, self.encoding)
                tally.saturated += clamped
                return np.asarray((found.levels[at] - shift) * scale)
            low, high = 2 * min(self.levels), 2 * max(self.levels)
            steps = np.where(scale == 0, 0, (targets + shift) / scale)
            halves = np.fmin(np.fmax(np.floor(2 * steps), low), high)
            found.levels[at] = self.nearest[(halves - low).astype(np.intp)]
            return np.asarray(scale * found.levels[at] - shift)

        sweep(tile, round_some)
        return tally
