"""GPTQ: codes that make up for each other's errors in a layer's output. The scales stay fixed.

With E = W - Q, the output's error is trace(E H E^T). Factor H = L D L^T, with L unit lower
triangular. The error is then the sum over the columns i of

    D[i] * |e[i] + sum(e[j] * L[j, i] for j > i)|^2

so the columns are rounded from the last to the first, each to make its own term least:

    q[i] = round(w[i] + sum(e[j] * L[j, i] for j > i))

This is QuIP's LDLQ, which gives GPTQ's codes with one factorisation and no inverse. The columns are
sorted so that those with the largest inputs come first, while most others can still make up for
them. The sums are matrix products in NumPy's BLAS, so their last bits depend on the machine.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qtool.errors import InputError
from qtool.ops.products import Each, diagonal, gather, panels
from qtool.types.dtype import NDArray

DAMPINGS = (0.1, 0.3, 1.0)  # the first with which H can be factored is used
STRIP = 32  # columns that are rounded between two matrix products
TILE = 1024  # columns that one thread updates at a time
DEPENDENT = 1e-6  # an input with less of its own variance than this follows from others

# From a column's index and the values that it should have, to their codes and what those stand for.
Rounder = Callable[[int, NDArray], tuple[NDArray, NDArray]]


class Factor(NamedTuple):
    order: NDArray  # the columns, by rising mean square
    lower: list[NDArray]  # L in that order, as panels of rows that end at the diagonal
    damping: float


def damped(squares: NDArray, damping: float = DAMPINGS[0]) -> NDArray:
    """H's diagonal, raised so that the codes do not fit the observed text alone.

    Each mean square gains a share of itself and of the median one. The published method adds a
    share of their mean, which a few huge inputs can make so large that it drowns all the others.
    """
    if not squares.any():
        return np.ones(len(squares))
    wide = squares.astype(np.float64)
    return np.asarray(wide + damping * (wide + np.median(wide[wide != 0])))


def factorize(products: NDArray, width: int, each: Each) -> Factor:
    """`products` is H's lower triangle, which is finite and not all zero."""
    squares = diagonal(products, width)
    order = np.argsort(squares, kind="stable")
    mean = np.float32(squares.mean(dtype=np.float64))
    parts = panels(width)
    lower: list[NDArray] = [np.empty(0)] * len(parts)

    def load(number: int) -> None:
        rows = parts[number]
        lower[number] = gather(products, order[rows], order[: rows.stop]) / mean
        np.fill_diagonal(lower[number][:, rows], raised[rows])

    for damping in DAMPINGS:
        raised = damped(squares[order] / mean, damping)
        each(reversed(range(len(parts))), load)
        try:
            _cholesky(lower, each)
        except np.linalg.LinAlgError:
            continue
        roots = np.concatenate([panel[:, -len(panel) :].diagonal() for panel in lower])
        for panel in lower:
            panel /= roots[: panel.shape[1]]
        return Factor(order, lower, damping)
    raise InputError("no inputs can have these mean products: collect the statistics again")


def _cholesky(lower: list[NDArray], each: Each) -> None:
    """Replace H with the C of H = C C^T, one panel's width of columns at a time."""
    for number, own in enumerate(lower):
        left = own[:, : -len(own)]
        corner = np.linalg.cholesky(own[:, -len(own) :].astype(np.float64) - left @ left.T)
        own[:, -len(own) :] = corner
        if below := lower[number + 1 :]:
            each(below, _solver(left, _inverse(corner).T.astype(np.float32)))


def _inverse(lower: NDArray) -> NDArray:
    """Of a triangular matrix, by halves. NumPy's own would treat it as a full one."""
    if len(lower) <= STRIP:
        return np.linalg.inv(lower)
    half, inverse = len(lower) // 2, np.zeros_like(lower)
    top = inverse[:half, :half] = _inverse(lower[:half, :half])
    bottom = inverse[half:, half:] = _inverse(lower[half:, half:])
    inverse[half:, :half] = -bottom @ lower[half:, :half] @ top
    return inverse


def _solver(left: NDArray, inverse: NDArray) -> Callable[[NDArray], None]:
    done = left.shape[1]

    def solve(panel: NDArray) -> None:
        here = panel[:, done : done + len(inverse)]
        here[:] = (here - panel[:, :done] @ left.T) @ inverse

    return solve


def has_dependent_inputs(products: NDArray, width: int) -> bool:
    """Whether some live input follows from its neighbours, so that H is singular.

    Only the panels on the diagonal are tested, as all of H would take a second factorisation.
    """
    squares = diagonal(products, width)
    live = np.flatnonzero(squares)
    for part in panels(len(live)):
        roots = np.sqrt(squares[live[part]], dtype=np.float64)
        correlation = gather(products, live[part], live[part]) / np.outer(roots, roots)
        try:
            np.linalg.cholesky(correlation - DEPENDENT * np.eye(len(roots)))
        except np.linalg.LinAlgError:
            return True
    return False


def codes_of(weights: NDArray, factor: Factor, rounder: Rounder, each: Each) -> NDArray:
    """The codes, as float32, for some rows of a layer."""
    # A row here is a column there. Once it is rounded, these hold its error and its codes.
    errors = weights.T[factor.order]
    targets = errors.copy()
    order = factor.order.tolist()

    for panel in reversed(factor.lower):
        first, stop = panel.shape[1] - len(panel), panel.shape[1]
        shares = panel[:, first:].T.copy()  # [i, j] is how much column i takes of j's error
        error, target = errors[first:stop], targets[first:stop]
        for strip in reversed(panels(len(panel), STRIP)):
            target[strip] += shares[strip, strip.stop :] @ error[strip.stop :]
            for i in reversed(range(strip.start, strip.stop)):
                later = slice(i + 1, strip.stop)
                target[i], values = rounder(
                    order[first + i], target[i] + shares[i, later] @ error[later]
                )
                error[i] -= values
        each(panels(first, TILE), _spreader(targets, panel, error))
    errors[factor.order] = targets
    return errors.T


def _spreader(targets: NDArray, panel: NDArray, error: NDArray) -> Callable[[slice], None]:
    def spread(tile: slice) -> None:
        targets[tile] += panel[:, tile].T @ error

    return spread
