"""Why a dump differs: the usual mistakes are tried, and one counts only if it gives the dump."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import Reader
from qtool.checks.difference import unequal
from qtool.checks.mistakes import Change, Mistake, mistakes_for
from qtool.checks.pattern import Pattern
from qtool.checks.spans import gather, read_span
from qtool.checks.subject import (
    Number,
    Subject,
    Trial,
    other_signedness,
    wrapped,
)
from qtool.run.stream import cut
from qtool.types.dtype import NDArray

SAMPLE = 4096  # values around the first difference, on which each mistake is tried first
EVIDENCE = 3  # differing values that a number must explain, if it was fitted to them
# The changes that need only the right result: it was computed well, and stored in another way.
STORING = frozenset(["recode", "swapped", "reversed", "axes"])


class Diagnosis(NamedTuple):
    report: dict[str, Any]  # `causes`, `histogram`, `where` and so on
    only_stored: bool = False  # whether the dump is the right result in another form


def diagnose(subject: Subject, dump: Reader) -> Diagnosis:
    """Say why `dump` differs from the subject's result. Both have equally many values."""
    causes: dict[str, str] = {}
    only_stored = False
    with np.errstate(all="ignore"):
        pattern = Pattern(subject.result, dump, subject.channel_axis)
        if pattern.constant is None:  # many mistakes give a constant, and so does no run at all
            search = _MistakeSearch(subject, dump, pattern.first)
            for mistake in mistakes_for(subject.result):
                if mistake.kind not in causes and (text := search.attempt(mistake)):
                    causes[mistake.kind] = text
                    only_stored |= bool(mistake.change.keys() & STORING)
    if not causes and (text := pattern.channels()):
        causes["channels"] = text
    listed = [{"kind": kind, "text": text} for kind, text in causes.items()]
    return Diagnosis({"causes": listed, **pattern.report()}, only_stored)


class _MistakeSearch:
    def __init__(self, subject: Subject, dump: Reader, first: int) -> None:
        self.subject, self.dump, result = subject, dump, subject.result
        start = first - first % subject.step
        part = range(start, min(start + subject.step, result.size))
        self.sample = part[max(0, min(first - start, len(part) - SAMPLE)) :][:SAMPLE]
        self.trial, self.wanted = subject.trial(part), read_span(dump, self.sample)
        self.numbers, self.changes = dict(subject.numbers), set(subject.changes)
        # Where the plain formula gives the dump too, a change to it would prove nothing.
        if self._fits_sample({}):
            self.numbers, self.changes = {}, set()
        if "output_offset" in subject.numbers:
            self.numbers["added_offset"] = subject.numbers["output_offset"]

    def attempt(self, mistake: Mistake) -> str | None:
        """The mistake's text, if it reproduces the whole dump."""
        if not mistake.change.keys() <= self.changes | STORING:
            return None
        dtype, source = self.subject.result.dtype, self.subject.source
        words: dict[str, object] = {
            "dtype": dtype,
            "other": other_signedness(dtype),
            "half": 1 << dtype.bits - 1,
            "other_input": source and other_signedness(source),
        }
        if mistake.sought is None:
            return mistake.text.format(**words) if self._reproduces(mistake.change) else None
        if number := self.numbers.get(mistake.sought):
            for found in self._candidates(mistake.change, mistake.sought, number):
                if self._reproduces({**mistake.change, mistake.sought: found}):
                    return mistake.text.format(found=found, right=number.right)
        return None

    def _candidates(self, change: Change, name: str, number: Number) -> Iterator[int]:
        """The likely wrong values, and then the only one that could give the sample.

        Each value of the result moves one way as the number grows. So the sum of the errors, each
        taken in that direction, grows too, and bisection finds where it is zero.
        """
        yield from dict.fromkeys(value for value in (0, -number.right) if value != number.right)
        reach = 1 << min(number.dtype.bits, 24)
        choices = range(-reach, reach + 1)

        def errors(value: int) -> NDArray:
            found = self._values(self.trial, {**change, name: value}, self.sample)
            return np.nan_to_num((self.wanted if found is None else found) - 1.0 * self.wanted)

        if np.count_nonzero(errors(number.right)) >= EVIDENCE:
            way = np.sign(errors(choices[-1]) - errors(choices[0]))
            found = choices[0] + bisect_left(choices, 0, key=lambda value: way @ errors(value))
            if errors(found - 1).any() and errors(found + 1).any():
                yield found

    def _fits_sample(self, change: Change) -> bool:
        return _same(self._values(self.trial, change, self.sample), self.wanted)

    def _reproduces(self, change: Change) -> bool:
        return self._fits_sample(change) and all(
            _same(self._values(self.subject.trial(part), change, part), read_span(self.dump, part))
            for part in cut(range(self.dump.size), self.subject.step)
        )

    def _values(self, trial: Trial, change: Change, span: range) -> NDArray | None:
        """What the dump would hold in `span` under this change; None if the change cannot apply."""
        result = self.subject.result
        if "added_offset" in change:  # to codes that were clamped already
            moved = change["added_offset"] - self.numbers["added_offset"].right
            values = read_span(result, span).astype(np.int64) + moved
            return np.asarray(np.clip(values, result.dtype.lowest, result.dtype.highest))
        return _stored(result, change, span) if change.keys() & STORING else trial(change, span)


def _stored(result: Reader, change: Change, span: range) -> NDArray | None:
    dtype, index = result.dtype, np.arange(span.start, span.stop)
    if count := change.get("reversed"):
        return gather(result, index ^ count - 1)
    if order := change.get("axes"):
        places = np.unravel_index(index, [result.shape[axis] for axis in order])
        back = [places[axis] for axis in np.argsort(order)]
        return gather(result, np.asarray(np.ravel_multi_index(back, result.shape)))
    values = read_span(result, span)
    if change.get("swapped"):
        return dtype.decode(dtype.encode(values).byteswap(), len(span)) if dtype.bits > 8 else None
    if not dtype.is_integer or dtype.bits == 64:
        return None
    moved = values.astype(np.int64) + (change["recode"] != "bits") * (1 << dtype.bits - 1)
    return wrapped(moved, dtype if change["recode"] == "top bit" else other_signedness(dtype))


def _same(found: NDArray | None, wanted: NDArray) -> bool:
    return found is not None and not unequal(found, wanted).any()
