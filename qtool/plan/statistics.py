"""The statistics of one tensor, as planners take them: from a model's, or from a caller's array."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import numpy as np

from qtool.arrays import Entry, Memory, Reader, position
from qtool.errors import InputError
from qtool.ops.products import MatrixStatistics, find_rows, keys_of, with_gradients
from qtool.plan.parsing import Numbers, as_reader
from qtool.types.dtype import NDArray, Shape
from qtool.types.table import FLOAT32

ASYMMETRY = 1e-4  # of the geometric mean of two inputs' squares: more than rounding explains


class TensorStatistics(NamedTuple):
    """What a weight's inputs were like, in the order of its columns, and its gradients."""

    importance: Reader  # mean squares, [K] or [experts, K]; 1 for an expert that saw no token
    # Mean products: the lower triangles row by row, [experts or 1, K(K+1)/2]; 0 for such an expert.
    # They are too many to check in advance, so they may hold NaN.
    products: Reader | None = None
    tokens: tuple[int, ...] = ()  # for each expert; empty if the file does not say
    # These two are about the rows as they were observed, which may be more, or in another order.
    row_keys: Reader | None = None  # [experts or 1, rows]
    gradients: Reader | None = None  # [experts or 1, bands, a band's triangle]

    @property
    def experts(self) -> int:
        """How many matrices with statistics of their own the tensor consists of."""
        return self.importance.size // max(1, self.importance.shape[-1])

    def matrix(self, expert: int, weights: NDArray) -> MatrixStatistics:
        """Read the statistics of one matrix. Its `weights` tell which rows it has."""

        def part(whole: Reader) -> NDArray:
            size = whole.size // self.experts
            values = whole.dtype.decode(whole.chunk(expert * size, size), size)
            if not np.isfinite(values.sum(dtype=np.float64)):
                raise InputError("its statistics hold NaN or infinity: collect them again")
            return values

        known = MatrixStatistics(
            part(self.importance).astype(np.float32),
            part(self.products) if self.products else None,
            self.tokens[expert] if self.tokens else None,
        )
        if self.gradients and self.row_keys:
            places = find_rows(keys_of(weights), part(self.row_keys))
            if places is not None:
                bands = part(self.gradients).reshape(self.gradients.shape[1:])
                return with_gradients(known, places, bands)
        return known


class Statistics(Protocol):
    """The statistics of all tensors of a model."""

    label: str

    @property
    def has_products(self) -> bool: ...

    def of(self, entry: Entry[Reader]) -> TensorStatistics | None: ...

    def why_missing(self, entry: Entry[Reader]) -> str | None:
        """Return why `of` has nothing for the tensor, or None if that is to be expected."""


def given_statistics(
    importance: Numbers | None, products: Numbers | None, shape: Shape
) -> TensorStatistics:
    """Check the statistics that a Python caller gave as an array."""
    if products is None:
        assert importance is not None
        return TensorStatistics(_fitting(as_reader(importance, "importance"), shape, 1))
    if importance is not None:
        raise InputError("the diagonal of products is the importance: give only one of them")
    width = shape[-1] if shape else 0
    with np.errstate(all="ignore"):
        matrices = _fitting(as_reader(products, "products"), shape, 2).values()
        matrices = matrices.astype(np.float32, copy=False)
        squares = np.einsum("...ii->...i", matrices)
        roots = np.sqrt(squares)
        bounds = ASYMMETRY * roots[..., None] * roots[..., None, :]
        sound = np.abs(matrices - matrices.swapaxes(-1, -2)) <= bounds
    if not sound.all():
        place = position(int(np.argmin(sound)), sound.shape)
        raise InputError(
            f"products must be finite and symmetric, with no negative diagonal, and is not at "
            f"{place}: it is x.T @ x / len(x), for inputs x"
        )
    triangles = matrices[..., np.tri(width, dtype=bool)]
    squares = np.where(squares.any(axis=-1, keepdims=True), squares, 1)
    return TensorStatistics(Memory.of(squares, FLOAT32), Memory.of(triangles, FLOAT32))


def _fitting(given: Reader, shape: Shape, rank: int) -> Reader:
    """Return the statistics if they have `rank` axes for the columns: once, or for each expert."""
    name, part = ("importance", "row") if rank == 1 else ("array of products", "matrix")
    if not shape:
        raise InputError(f"the {name} is for the columns of a tensor, and a scalar has none")
    one, experts = (shape[-1],) * rank, math.prod(shape[:-2])
    if given.shape[-rank:] != one or math.prod(given.shape[:-rank]) not in (1, experts):
        each = f", or {[experts, *one]} with a {part} for each expert" if experts > 1 else ""
        raise InputError(
            f"the {name} has the shape {list(given.shape)}, and a tensor of {list(shape)} needs "
            f"{list(one)}{each}: was it measured on another model?"
        )
    return given
