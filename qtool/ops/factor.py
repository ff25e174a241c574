"""Damps a matrix of mean products H, and factors it as L D L^T, with L unit lower triangular.

Its entries are sorted so that the largest come last. GPTQ rounds those first, while most others
can still make up for them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qtool.errors import InputError
from qtool.ops.products import diagonal, gather
from qtool.ops.sharing import Each, panels, pieces, results_of
from qtool.types.dtype import NDArray

LEAST_DAMPING, MOST_DAMPING = 0.1, 1.0
RETRIES = (1, 3, 10)  # times the damping: the first with which H can be factored is used
SMALLEST_BLOCK = 64  # a triangle of this size is inverted in one piece
ENOUGH_TOKENS = 8  # for each input: with fewer, an error that was fitted to them is too low
PROBES = 512  # vectors with which the damping's part of the pivots is found
OTHER_TEXT = 2  # on other text, an error costs up to so many times what it does on the observed


class Factor(NamedTuple):
    order: NDArray  # the entries, by rising mean square
    lower: list[NDArray]  # L less its diagonal, in that order, as panels of rows that end there
    pivots: NDArray  # D, in the entries' own order: what an error costs once others make up for it
    unit: float  # what the pivots are to be multiplied by
    extra_damping: float | None  # the damping that was used, if the usual one did not suffice
    added: NDArray  # what the damping added to H's diagonal, in the order of `lower`

    def dense(self) -> NDArray:
        """Return `lower` as one square matrix."""
        whole = np.zeros((len(self.order),) * 2, np.float32)
        for panel in self.lower:
            height, stop = panel.shape
            whole[stop - height : stop, :stop] = panel
        return whole

    def costs(self, tokens: int | None, each: Each) -> NDArray:
        """Return what each entry's error is likely to cost on other text.

        That is its pivot, unless one direction holds most of H. The damping grows with that
        direction, though others make up for nearly all of an error in it. So the cost is held to
        a multiple of that under H itself, as far as there are tokens enough to trust that.
        """
        share = np.clip(OTHER_TEXT * (1 - self._damping(each) / self.pivots), 0, 1)
        share += doubt_for(len(self.order), tokens) * (1 - share)
        return np.asarray(self.pivots * (self.unit * share))

    def _damping(self, each: Each) -> NDArray:
        """Return the damping's part of each pivot: the diagonal of L^-1 diag(added) L^-T.

        It is exact while each entry has a probe of its own. More entries share them, with random
        signs, which is accurate to a few percent.
        """
        entries = np.arange(len(self.order))
        signs = np.random.default_rng(0).choice([-1, 1], len(entries))
        probes = np.zeros((len(entries), min(len(entries), PROBES)), np.float32)
        probes[entries, entries % PROBES] = signs * np.sqrt(self.added)
        solved = np.empty_like(probes)

        def invert_corner(panel: NDArray) -> NDArray:
            return _inverse(panel[:, -len(panel) :] + np.eye(len(panel), dtype=np.float32))

        def solve(some: slice) -> None:
            """Solve L solved = probes, for some of the probes."""
            for panel, inverse in zip(self.lower, inverses, strict=True):
                height, stop = panel.shape
                start = stop - height
                rest = probes[start:stop, some] - panel[:, :start] @ solved[:start, some]
                solved[start:stop, some] = inverse @ rest

        inverses = results_of(self.lower, invert_corner, each)
        each(pieces(*probes.T.shape), solve)
        damping = np.empty(len(self.order))
        damping[self.order] = self.added + np.square(solved - probes).sum(axis=1)
        return damping


def doubt_for(width: int, tokens: int | None) -> float:
    """Return how far to distrust an error that was fitted to so many tokens, from 0 to 1."""
    return max(0, 1 - tokens / (ENOUGH_TOKENS * width)) ** 2 if tokens else 0


def damping_for(width: int, tokens: int | None) -> float:
    """Return how much to damp: the fewer tokens there are for each input, the more."""
    return min(MOST_DAMPING, LEAST_DAMPING + 2 * width / tokens) if tokens else LEAST_DAMPING


def damped(squares: NDArray, damping: float = LEAST_DAMPING) -> NDArray:
    """Return H's diagonal, raised so that the codes do not fit the observed text alone.

    Each mean square gains a share of itself and of the median one. The published method adds a
    share of their mean, which a few huge inputs can make so large that it drowns all the others.
    """
    if not squares.any():
        return np.ones(len(squares))
    wide = squares.astype(np.float64)
    return np.asarray(wide + damping * (wide + np.median(wide[wide != 0])))


def factorize(
    products: NDArray, places: NDArray, tokens: int | None, each: Each, together: int = 1
) -> Factor:
    """Factor the part of the triangle `products` at `places`. It is finite, and may be all zero.

    Each `together` neighbours stay side by side, and take none of each other's errors.
    """
    squares = diagonal(products)[places]
    groups = np.argsort(squares.reshape(-1, together).sum(axis=1), kind="stable")
    order = (groups[:, None] * together + np.arange(together)).reshape(-1)
    unit = np.float32(squares.mean(dtype=np.float64)) or np.float32(1)
    longest_first, picked = panels(len(order))[::-1], places[order]

    def load(rows: slice) -> NDArray:
        panel = gather(products, picked[rows], picked[: rows.stop]) / unit
        np.fill_diagonal(panel[:, rows], raised[rows])
        return np.asarray(panel)

    for times in RETRIES:
        damping = times * damping_for(len(order), tokens)
        raised = damped(squares[order] / unit, damping)
        lower = results_of(longest_first, load, each)[::-1]
        try:
            _cholesky(lower, each)
        except np.linalg.LinAlgError:
            continue
        pivots = np.empty(len(order), np.float32)
        pivots[order] = _take_out_pivots(lower, together, each)
        added = raised - squares[order] / unit
        return Factor(order, lower, pivots, float(unit), damping if times > 1 else None, added)
    raise InputError("no inputs can have these mean products: collect the statistics again")


def _take_out_pivots(lower: list[NDArray], together: int, each: Each) -> NDArray:
    """Turn Cholesky's C into L less its diagonal blocks, and return the diagonal of D."""
    corners = [panel[:, -len(panel) :] for panel in lower]
    blocks = np.concatenate([_diagonal_blocks(corner, together) for corner in corners])
    inverses = np.linalg.inv(blocks) if together > 1 else 1 / blocks

    def divide(panel: NDArray) -> None:
        height, stop = panel.shape
        if together == 1:
            panel *= inverses[:stop, 0, 0]
        else:
            grouped = panel.reshape(height, -1, together).swapaxes(0, 1)
            grouped[:] = grouped @ inverses[: stop // together]
        _diagonal_blocks(panel[:, -height:], together)[:] = 0

    each(lower, divide)
    return np.asarray(np.square(blocks).sum(axis=2).reshape(-1))


def _diagonal_blocks(square: NDArray, size: int) -> NDArray:
    """Return a view of the blocks on the diagonal, as [block, row, column]."""
    count = len(square) // size
    return np.asarray(np.einsum("aiaj->aij", square.reshape(count, size, count, size)))


def _cholesky(lower: list[NDArray], each: Each) -> None:
    """Replace H with the C of H = C C^T, one panel's width of columns at a time."""
    for number, own in enumerate(lower):
        left = own[:, : -len(own)]
        corner = np.linalg.cholesky(own[:, -len(own) :].astype(np.float64) - left @ left.T)
        own[:, -len(own) :] = corner
        if below := lower[number + 1 :]:
            each(below, _solver(left, _inverse(corner).T.astype(np.float32)))


def _inverse(lower: NDArray) -> NDArray:
    """Invert a triangular matrix. NumPy's own would treat it as a full one.

    Small blocks on the diagonal are inverted first, and then joined in pairs until one is left.
    """
    size, inverse = len(lower), np.zeros(lower.shape, lower.dtype)
    while size > SMALLEST_BLOCK and size % 2 == 0:
        size //= 2
    _diagonal_blocks(inverse, size)[:] = np.linalg.inv(_diagonal_blocks(lower, size))
    while size < len(lower):
        given, found = _diagonal_blocks(lower, 2 * size), _diagonal_blocks(inverse, 2 * size)
        top, bottom = found[:, :size, :size], found[:, size:, size:]
        np.negative(bottom @ given[:, size:, :size] @ top, out=found[:, size:, :size])
        size *= 2
    return inverse


def _solver(left: NDArray, inverse: NDArray) -> Callable[[NDArray], None]:
    done = left.shape[1]

    def solve(panel: NDArray) -> None:
        here = panel[:, done : done + len(inverse)]
        np.matmul(here - panel[:, :done] @ left.T, inverse, out=here)

    return solve
