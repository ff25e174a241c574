"""Which matrices of A and of B meet in a batched product. They broadcast as in numpy.matmul."""

from __future__ import annotations

import math

import numpy as np

from qtool.arrays import Reader, Shifted
from qtool.errors import InputError
from qtool.types.dtype import Shape


class Batches:
    """A plain B meets all rows of A alike, which makes one batch."""

    def __init__(self, a_shape: Shape, b: Reader) -> None:
        shapes = a_shape[:-2] if b.shape[:-2] else (), b.shape[:-2]
        try:
            numbered = np.broadcast_arrays(*(np.arange(math.prod(s)).reshape(s) for s in shapes))
        except ValueError:
            raise InputError(
                f"A is {list(a_shape)} and B is {list(b.shape)}: B must be one matrix, or a batch "
                "that broadcasts with A's"
            ) from None
        rows = a_shape[len(shapes[0]) : -1]
        self.shape = (*numbered[0].shape, *rows)  # of the result, without its columns
        self.rows = math.prod(rows)  # in each batch
        self._b, (self._of_a, self._of_b) = b, (numbers.ravel() for numbers in numbered)
        self.repeats_a = bool((np.diff(self._of_a) < 1).any())

    def operands_of(self, row: int) -> tuple[int, int]:
        """Return the row of A, and the matrix of B, that make this row of the result."""
        batch, within = divmod(row, self.rows)
        return int(self._of_a[batch]) * self.rows + within, int(self._of_b[batch])

    def b_matrix(self, index: int) -> Reader:
        shape = self._b.shape[-2:]
        return Shifted(self._b, shape, index * math.prod(shape))
