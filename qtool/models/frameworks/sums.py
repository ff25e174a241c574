"""Sums the products of a matrix's inputs, over all tokens that it sees."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from qtool.errors import InputError
from qtool.models.frameworks.ranks import Ranks
from qtool.types.dtype import NDArray


class InputSums:
    """The sums behind one matrix's statistics, on the device.

    PyTorch has no symmetric product. Strips of rows that end at the diagonal need little more
    than its work and memory.
    """

    def __init__(self, width: int, diagonal: bool, device: Any) -> None:
        self.squares = torch.zeros(width, dtype=torch.float32, device=device)
        self.tokens = self.squares.new_zeros((), dtype=torch.int64)
        self.total_weight, self.largest = self.squares.new_zeros(()), self.squares.new_zeros(())
        height = min(512, max(128, width // 512 * 64))
        self.strips = [
            self.squares.new_zeros(min(height, width - top), min(top + height, width))
            for top in range(0, 0 if diagonal else width, height)
        ]

    def add(self, inputs: Any, weights: Any | None = None) -> None:
        """Add `inputs` [tokens, K]. Only in the products does a token count by its weight."""
        if not len(inputs):
            return
        rows = inputs.float()
        self.tokens += len(rows)
        self.squares += torch.linalg.vecdot(rows, rows, dim=0)
        low, high = torch.aminmax(rows)
        self.largest = torch.maximum(self.largest, torch.maximum(-low, high))
        self.total_weight += len(rows) if weights is None else weights.sum()
        self.add_products(rows if weights is None else rows * weights.sqrt()[:, None])

    def add_products(self, rows: Any) -> None:
        for strip in self.strips:
            height, stop = strip.shape
            strip.addmm_(rows[:, stop - height : stop].T, rows[:, :stop])

    def gather(self, ranks: Ranks, name: str) -> None:
        """Add the other ranks' sums, and refuse sums that are not finite."""
        ranks.add([self.tokens, self.total_weight, self.squares, *self.strips])
        ranks.keep_largest(self.largest)
        if not (self.squares.isfinite().all() and self.total_weight.isfinite()):
            raise InputError(
                f"the inputs of {name!r} hold NaN or infinity. Check the weights before it with "
                "qtool inspect"
            )

    def mean_squares(self) -> NDArray:
        return on_host(self.squares / self.tokens.clamp(min=1))

    def mean_products(self) -> NDArray:
        """Return the lower triangle, row by row."""
        pieces = []
        for strip in self.strips:
            height, stop = strip.shape
            inside = torch.ones_like(strip, dtype=torch.bool).tril(stop - height)
            pieces.append(strip[inside])
        return on_host(self.weighted_mean(torch.cat(pieces)))

    def mean_matrix(self) -> Any:
        """Return the mean products as a square on the device. Only its lower triangle is whole."""
        square = self.squares.new_zeros(len(self.squares), len(self.squares))
        for strip in self.strips:
            height, stop = strip.shape
            square[stop - height : stop, :stop] = self.weighted_mean(strip)
        return square

    def weighted_mean(self, sums: Any) -> Any:
        return sums / self.total_weight.where(self.total_weight > 0, 1)


def on_host(tensor: Any) -> NDArray:
    return np.asarray(tensor.cpu().numpy())
