"""Faults whose numbers are read off the dump: a clamp at a wrong code, and a stuck bit."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qtool.checks.mistakes import Mistake
from qtool.checks.pattern import Pattern
from qtool.types.dtype import DType

LANES = (1, 2, 4, 8, 16, 32, 64)  # how many values a bus may carry at once
LEAST_IN_LANE = 8  # values


def tight_clamp(pattern: Pattern) -> Iterator[Mistake]:
    """Yield a clamp to the dump's own range, since a clamp leaves no value beyond it."""
    low, high = (int(end) for end in pattern.dump_range)
    found = pattern.examples[2]
    if ((found == low) | (found == high)).all():
        ends = " and ".join(str(end) for end in (low, high) if end in found)
        yield Mistake("clamp", f"the result is clamped at {ends}", {"limits": (low, high)})


def any_clamp(pattern: Pattern) -> Iterator[Mistake]:
    """Yield a clamp that may be too wide, and so needs the values before the right one."""
    low, high = (int(end) for end in pattern.dump_range)
    text = f"the result is clamped to the codes from {low} to {high}, or to a wider range"
    yield Mistake("clamp", text, {"clamp": (low, high)})


def stuck_bits(pattern: Pattern, dtype: DType) -> Iterator[Mistake]:
    """Yield the one bit that holds all differences: of every value, a lane, or a channel."""
    indices, right, found = pattern.examples
    flipped = int(np.bitwise_or.reduce(right.astype(np.int64) ^ found.astype(np.int64)))
    flipped &= (1 << dtype.bits) - 1
    if flipped.bit_count() != 1:
        return
    bit, level = flipped.bit_length() - 1, int(int(found[0]) & flipped > 0)
    text = f"bit {bit} of the result is stuck at {level}"
    for period in (*LANES, pattern.shape[-1]):
        lane = int(indices[0] % period)
        if (indices % period == lane).all() and pattern.size // period >= LEAST_IN_LANE:
            where = f", in value {lane} of every {period}" if period > 1 else ""
            yield Mistake("stuck-bit", text + where, {"stuck": (bit, level, period, lane)})
