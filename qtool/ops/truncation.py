"""Fixed-point products that drop their low bits: no runtime's rule, but a common mistake.

Each gives `a * m * 2^(-31 - n)` for int64 arrays. `--expect` tries them on a dump that differs.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qtool.ops.gemm import shift_away
from qtool.types.dtype import NDArray


def _toward_zero(values: NDArray, shift: NDArray) -> NDArray:
    return np.asarray(np.sign(values) * (np.abs(values) >> shift))


def _high(a: NDArray, m: NDArray, n: NDArray, nudge: int) -> NDArray:
    """The first step of the double stage, which rounds with a nudge of 2^30."""
    return np.asarray(((a << np.maximum(-n, 0)) * m + nudge) >> 31)


TRUNCATIONS: dict[str, Callable[[NDArray, NDArray, NDArray], NDArray]] = {
    "floor": lambda a, m, n: a * m >> 31 + n,
    "toward-zero": lambda a, m, n: _toward_zero(a * m, 31 + n),
    "last-floor": lambda a, m, n: _high(a, m, n, 1 << 30) >> np.maximum(n, 0),
    "last-toward-zero": lambda a, m, n: _toward_zero(_high(a, m, n, 1 << 30), np.maximum(n, 0)),
    "first-floor": lambda a, m, n: shift_away(_high(a, m, n, 0), np.maximum(n, 0)),
}
