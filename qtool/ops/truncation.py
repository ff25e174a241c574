"""Fixed-point products that drop their low bits: no runtime's rule, but a common mistake.

Each gives `a * m * 2^(-31 - n)` for int64 arrays. `--expect` tries them on a dump that differs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from qtool.ops.gemm import Variant, scaled_by, shift_away
from qtool.types.dtype import NDArray


def _toward_zero(values: NDArray, shift: NDArray) -> NDArray:
    return np.asarray(np.sign(values) * (np.abs(values) >> shift))


def _high(a: NDArray, m: NDArray, n: NDArray, nudge: int) -> NDArray:
    """Take the first step of the double stage, which rounds with a nudge of 2^30."""
    return np.asarray(((a << np.maximum(-n, 0)) * m + nudge) >> 31)


TRUNCATIONS: dict[str, Callable[[NDArray, NDArray, NDArray], NDArray]] = {
    "floor": lambda a, m, n: a * m >> 31 + n,
    "toward-zero": lambda a, m, n: _toward_zero(a * m, 31 + n),
    "last-floor": lambda a, m, n: _high(a, m, n, 1 << 30) >> np.maximum(n, 0),
    "last-toward-zero": lambda a, m, n: _toward_zero(_high(a, m, n, 1 << 30), np.maximum(n, 0)),
    "first-floor": lambda a, m, n: shift_away(_high(a, m, n, 0), np.maximum(n, 0)),
}


class WrongMultiplier(NamedTuple):
    """A multiplier `m * 2^(-31 - n)` that a chip holds with fewer bits, or shifts wrongly."""

    kept: int = 32  # the top bits of `m` that it keeps
    rounds: bool = False  # whether it rounds the others away
    variant: Variant | None = None  # the stage that it has in place of the runtime's
    more_shift: int = 0
    negated_shift: bool = False
    dropped: int = 0  # bits by which `m` itself is shifted to the right

    def __str__(self) -> str:
        if self.negated_shift:
            return "the multiplier's shift has the wrong sign"
        if self.more_shift:
            size = "large" if self.more_shift > 0 else "small"
            return f"the multiplier's right shift is too {size} by {abs(self.more_shift)}"
        if self.dropped:
            return f"the multiplier is shifted to the right by {self.dropped}"
        text = (
            f"the multiplier is {'rounded' if self.rounds else 'cut'} to its top {self.kept} bits"
        )
        return f"{text}, and the product is rounded once" if self.variant else text

    def of(self, m: NDArray, n: NDArray) -> tuple[NDArray, NDArray]:
        """Return the wrong `m` and `n`, from the right ones as int64."""
        step = 1 << 32 - self.kept
        m = np.minimum(m + (step // 2 if self.rounds else 0), 2**31 - 1) // step * step
        return m >> self.dropped, (-n if self.negated_shift else n) + self.more_shift


def _with_wrong(wrong: WrongMultiplier, a: NDArray, m: NDArray, n: NDArray) -> NDArray:
    return scaled_by(wrong.variant or "double", a, *wrong.of(m, n), 0)


# By their descriptions. Where several give the same codes, the first is the likeliest.
WRONG_MULTIPLIERS = {
    str(wrong): wrong
    for wrong in (
        *(WrongMultiplier(more_shift=way * size) for size in range(1, 9) for way in (1, -1)),
        *(WrongMultiplier(dropped=count) for count in (1, 2)),
        WrongMultiplier(negated_shift=True),
        *(
            WrongMultiplier(kept, rounds, variant)
            for kept in dict.fromkeys([16, 8, *range(3, 25)])
            for variant in ((None, "single") if kept in (8, 9, 16, 17) else (None,))
            for rounds in (False, True)
        ),
    )
}
TRUNCATIONS |= {name: partial(_with_wrong, wrong) for name, wrong in WRONG_MULTIPLIERS.items()}
