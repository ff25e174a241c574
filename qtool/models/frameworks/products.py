"""Sees each product of a weight with its inputs, and sums the products of the inputs' columns.

It watches PyTorch's functions and not the modules, since stacked experts, routers and GPT-2's
layers are no `Linear`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from qtool.types.dtype import NDArray

# Where each function has its first factor. The second follows.
FACTORS = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "addmm": 1}


class Use(NamedTuple):
    """A matrix of a parameter, with what it is multiplied by."""

    weight: Any
    transposed: bool  # whether the parameter holds it as K x N
    expert: int
    inputs: Any  # [..., K]


class Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, see: Callable[[Use], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        first = FACTORS.get(name := getattr(func, "__name__", ""), len(args))
        if len(factors := args[first : first + 2]) == 2 and min(f.ndim for f in factors) > 1:
            left, right = factors[0], factors[1].mT if name == "linear" else factors[1]
            for use in (*_uses(left, right), *_uses(right.mT, left.mT)):
                self._see(use)
        return func(*args, **(kwargs or {}))


def _uses(inputs: Any, matrix: Any) -> Iterator[Use]:
    """Those in `inputs @ matrix`, if that is a parameter, or one or all of its experts."""
    weight = matrix if matrix._base is None else matrix._base
    if not (isinstance(weight, torch.nn.Parameter) and weight.ndim in (2, 3)):
        return
    transposed = _layout(matrix) == _layout(weight)
    if not transposed and _layout(matrix) != _layout(weight.mT):
        return
    if matrix.ndim == 2:
        offset = matrix.storage_offset() - weight.storage_offset()
        yield Use(weight, transposed, offset // weight.stride(0), inputs)
    elif matrix.shape[:-2] == weight.shape[:-2] == inputs.shape[:-2]:
        # Llama 4 gives every expert every token, as zeros if it is meant for another.
        for expert, rows in enumerate(inputs):
            yield Use(weight, transposed, expert, rows[rows.any(dim=1)])


def _layout(tensor: Any) -> object:
    return tensor.shape[-2:], tensor.stride()[-2:]


class InputSums:
    """Over the tokens that one matrix saw.

    PyTorch has no symmetric product. Bands of rows that end at the diagonal need little more
    than its work and memory.
    """

    def __init__(self, width: int, diagonal: bool, device: Any) -> None:
        self.tokens = 0
        self.squares = torch.zeros(width, dtype=torch.float32, device=device)
        height = min(512, max(128, width // 512 * 64))
        self.bands = [
            self.squares.new_zeros(min(height, width - top), min(top + height, width))
            for top in range(0, 0 if diagonal else width, height)
        ]

    def add(self, inputs: Any) -> None:
        rows = inputs.reshape(-1, len(self.squares)).float()
        self.tokens += len(rows)
        self.squares += rows.square().sum(dim=0)
        for band in self.bands:
            height, stop = band.shape
            band.addmm_(rows[:, stop - height : stop].T, rows[:, :stop])

    def mean_squares(self) -> NDArray:
        return self._mean(self.squares)

    def mean_products(self) -> Iterator[NDArray]:
        """The lower triangle, row by row, in pieces."""
        for band in self.bands:
            height, stop = band.shape
            yield self._mean(band)[np.tri(height, stop, stop - height, dtype=bool)]

    def _mean(self, sums: Any) -> NDArray:
        return np.asarray((sums / max(1, self.tokens)).cpu().numpy())
