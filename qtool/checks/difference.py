"""How two tensors differ, gathered from chunks that come in any order."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from qtool.ops.base import decibels
from qtool.types.dtype import NDArray

EXAMPLES = 5


class Difference:
    """NaN equals NaN, and values within `tolerance` count as equal."""

    def __init__(self, row_length: int = 1, tolerance: float = 0.0, measure: bool = False) -> None:
        self.row_length, self.tolerance, self.measure = max(row_length, 1), tolerance, measure
        self.differing = 0
        self.largest = 0.0
        self.first: list[tuple[int, Any, Any]] = []  # flat index, and the two values
        self.first_column = self.row_length  # the lowest column in which any row differs
        self._signal = self._noise = 0.0
        self._lock = threading.Lock()

    @property
    def sqnr_db(self) -> float | None:
        return decibels(self._signal, self._noise)

    def add(self, start: int, a: NDArray, b: NDArray) -> None:
        """Add two chunks that begin at the flat index `start`. For the SQNR, `a` is the signal."""
        with np.errstate(all="ignore"):
            where = np.flatnonzero(unequal(a, b))
            gaps = _gaps(a[where], b[where])
            signal = noise = 0.0
            if self.measure:
                signal = float(np.square(a[np.isfinite(a)], dtype=np.float64).sum())
                noise = float(np.square(gaps).sum())
        if self.tolerance:
            where = where[gaps > self.tolerance]
        examples = [(start + int(i), a[i].item(), b[i].item()) for i in where[:EXAMPLES]]
        column = ((where + start) % self.row_length).min(initial=self.row_length)
        with self._lock:
            self.differing += where.size
            self.largest = max(self.largest, float(gaps.max(initial=0)))
            self.first = sorted(self.first + examples)[:EXAMPLES]
            self.first_column = min(self.first_column, int(column))
            self._signal += signal
            self._noise += noise


def unequal(a: NDArray, b: NDArray) -> NDArray:
    if a.dtype.kind == "f" and b.dtype.kind == "f":
        return np.asarray((a != b) & ~(np.isnan(a) & np.isnan(b)))
    differs = np.asarray(a != b)
    for whole, real in ((a, b), (b, a)):
        # NumPy compares a 64-bit integer with a float after rounding it.
        if whole.dtype.kind in "iu" and whole.itemsize == 8 and real.dtype.kind == "f":
            large = np.flatnonzero(np.abs(real) >= 2**53)
            differs[large] = whole[large].astype(object) != real[large].astype(object)
    return differs


def _gaps(a: NDArray, b: NDArray) -> NDArray:
    """Return the distances between unequal values. That of a NaN from a number is infinite."""
    gaps = np.abs(a.astype(np.float64) - b.astype(np.float64))
    if any(array.dtype.kind in "iu" and array.itemsize == 8 for array in (a, b)):
        large = np.flatnonzero((np.abs(a.astype(np.float64)) >= 2**53) & np.isfinite(gaps))
        gaps[large] = [abs(int(x) - int(y)) for x, y in zip(a[large], b[large], strict=True)]
    return np.where(np.isnan(gaps), np.inf, gaps)
