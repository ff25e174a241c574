"""The signed differences between a result and a dump: how large they are, and where they lie."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qtool.arrays import Reader
from qtool.checks.difference import unequal
from qtool.checks.spans import read_span
from qtool.checks.subject import STEP
from qtool.formats.base import listed
from qtool.run.stream import cut
from qtool.types.dtype import NDArray

LONGEST = 1 << 16  # indices of an axis that are told apart
LISTED = 8  # indices in a report
BINS = 12
EXAMPLES = 1 << 16  # differences that are kept, for faults to be fitted to
# Differences share channels only if luck would do that less often than this: where they are a
# quarter of those channels' values, and where they are few, and may stem from a few inputs.
CHANCE, SPARSE_CHANCE = 1e-2, 1e-9


class Pattern:
    """Gathers the differences, each the dump less the result, in one pass over both."""

    def __init__(
        self, result: Reader, dump: Reader, channel_axis: int, known: NDArray | None = None
    ) -> None:
        """`known` says which values of each example were dumped. The others equal the result."""
        self.size, self.last, self.dump_range = result.size, -1, (math.inf, -math.inf)
        self._examples: list[tuple[NDArray, NDArray, NDArray]] = []
        self.shape, self.first, self.differing = result.shape or (1,), -1, 0
        self.axis = channel_axis % len(self.shape)
        self._bins: dict[tuple[int, int], tuple[float, float, int]] = {}
        self._hit = [np.zeros(min(length, LONGEST), bool) for length in self.shape]
        self._ends = [(length, -1) for length in self.shape]
        # A channel that holds one value throughout, as a dead one does, shows few faults.
        self._lowest = np.full(len(self._hit[self.axis]), np.inf)
        self._highest = -self._lowest
        self._on_border, same, start = len(self.shape) == 4, True, read_span(dump, range(1))
        for part in cut(range(result.size), STEP):
            right, found = read_span(result, part), read_span(dump, part)
            same = same and not unequal(found, start.repeat(len(part))).any()
            self._add(part, right, found)
            if known is not None:
                found = found[known[np.arange(part.start, part.stop) % known.size]]
            if found.size:
                low, high = self.dump_range
                self.dump_range = min(low, found.min().item()), max(high, found.max().item())
        self.constant = start.item() if same and result.size >= 4 else None

    @property
    def examples(self) -> list[NDArray]:
        """The first differences: their flat indices, the result's values, and the dump's."""
        return [np.concatenate(arrays) for arrays in zip(*self._examples, strict=True)]

    def report(self) -> dict[str, Any]:
        where = [
            {
                "axis": axis,
                "length": length,
                "first": first,
                "last": last,
                "count": int(hit.sum()) if length <= LONGEST else None,
                "indices": np.flatnonzero(hit)[:LISTED].tolist() if length <= LONGEST else [],
            }
            for axis, (length, hit, (first, last)) in enumerate(
                zip(self.shape, self._hit, self._ends, strict=True)
            )
        ]
        on_border = self._on_border and min(self.shape[1:3]) > 2 and self.differing > LISTED
        found = {"histogram": self._histogram(), "where": where, "stretch": [self.first, self.last]}
        return found | {"on_border": on_border, "constant": self.constant}

    def channels(self) -> str | None:
        """Name the few channels that hold every difference, unless that could be chance."""
        hit = self._hit[self.axis]
        count, live = int(hit.sum()), int((hit | (self._lowest < self._highest)).sum())
        if self.shape[self.axis] > LONGEST or 2 * count > live or self.differing < 3:
            return None
        # The chance that so many differences all fall into some `count` of the live channels.
        ways = math.lgamma(live + 1) - math.lgamma(count + 1) - math.lgamma(live - count + 1)
        dense = 4 * self.differing >= math.prod(self.shape) // len(hit) * count
        if ways + self.differing * math.log(count / live) > math.log(
            CHANCE if dense else SPARSE_CHANCE
        ):
            return None
        found = np.flatnonzero(hit).tolist()
        if count > 2 and found[-1] - found[0] == count - 1:
            names = f"{found[0]} to {found[-1]}"
        else:
            names = listed(map(str, found), LISTED, str)
        noun = "channels" if count > 1 else "channel"
        return f"every difference lies in {noun} {names} (of {len(hit)})"

    def _add(self, part: range, right: NDArray, found: NDArray) -> None:
        inner = math.prod(self.shape[self.axis + 1 :])
        channel = np.arange(part.start, part.stop) // inner % self.shape[self.axis] % LONGEST
        real = right.astype(np.float64)
        np.minimum.at(self._lowest, channel, real)
        np.maximum.at(self._highest, channel, real)
        where = np.flatnonzero(unequal(right, found))
        if not where.size:
            return
        self.first = self.first if self.differing else part.start + int(where[0])
        self.last = part.start + int(where[-1])
        if self.differing < EXAMPLES:
            self._examples.append((part.start + where, right[where], found[where]))
        self.differing += where.size
        places = np.unravel_index(part.start + where, self.shape)
        for axis, place in enumerate(places):
            self._hit[axis][place % LONGEST] = True
            first, last = self._ends[axis]
            self._ends[axis] = min(first, int(place.min())), max(last, int(place.max()))
        if self._on_border:
            edges = [np.isin(places[axis], (0, self.shape[axis] - 1)) for axis in (1, 2)]
            self._on_border = bool((edges[0] | edges[1]).all())
        gaps = found[where] - real[where]
        gaps[np.isnan(gaps)] = np.inf
        # A bin holds the gaps of one sign up to a power of two: 1, 2, 3 to 4, 5 to 8...
        powers = np.clip(np.ceil(np.log2(np.abs(gaps))), -2000, 2000).astype(np.int64)
        keys = 2 * powers + (gaps > 0)
        for key in np.unique(keys).tolist():
            chosen = gaps[keys == key]
            _merge(self._bins, (key % 2, key // 2), (chosen.min(), chosen.max(), chosen.size))

    def _histogram(self) -> list[dict[str, float]]:
        bins = self._bins
        while len(bins) > BINS:
            bins, narrow = {}, bins
            for (sign, power), found in narrow.items():
                _merge(bins, (sign, -(-power // 2)), found)
        return [
            {"from": float(low), "to": float(high), "count": count}
            for low, high, count in sorted(bins.values())
        ]


def _merge(
    bins: dict[tuple[int, int], tuple[float, float, int]],
    key: tuple[int, int],
    more: tuple[float, float, int],
) -> None:
    low, high, count = bins.get(key, (math.inf, -math.inf, 0))
    bins[key] = min(low, more[0]), max(high, more[1]), count + more[2]
