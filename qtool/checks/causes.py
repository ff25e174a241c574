"""Why a dump differs: the usual mistakes are tried, and one counts only if it gives the dump."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import Reader
from qtool.checks import fitted
from qtool.checks.difference import unequal
from qtool.checks.mistakes import (
    SWEPT,
    Change,
    Mistake,
    mistake_words,
    mistakes_for,
    other_signedness,
    with_stuck_bit,
)
from qtool.checks.pattern import Pattern
from qtool.checks.spans import gather, read_span
from qtool.checks.stretches import OVERWRITTEN, Picture, memory_fault
from qtool.checks.subject import STEP, Number, Subject, Trial, wrapped
from qtool.run.stream import cut
from qtool.types.dtype import NDArray

SAMPLE = 4096  # values around the first difference, on which each mistake is tried first
EVIDENCE = 3  # differing values that a number must explain, if it was fitted to them
SCANT = 8  # below so many differing values, several mistakes may give them by luck
LARGEST_PICTURE = 1 << 24  # values
# The changes that need only the right result: it was computed well, and stored in another way.
STORING = frozenset(["recode", "swapped", "reversed", "axes"])
AFTERWARDS = STORING | {"limits", "stuck"}

Found = dict[str, tuple[Mistake, str]]  # for each kind, a mistake that gives a dump, and its text


class Diagnosis(NamedTuple):
    report: dict[str, Any]  # `causes`, `histogram`, `where` and so on
    only_stored: bool = False  # whether the result was right, and only its dump is not
    mistakes: Sequence[Mistake] = ()  # those that give the dump


def diagnose(
    subject: Subject, dump: Reader, likely: Sequence[Mistake] = (), thorough: bool = True
) -> Diagnosis:
    """Say why `dump` differs from the subject's result. Both have equally many values.

    The `likely` mistakes are tried first. Unless the search is `thorough`, no others are.
    """
    with np.errstate(all="ignore"):
        pattern = Pattern(subject.result, dump, subject.channel_axis, subject.known)
        found, is_sure = _mistakes(subject, dump, pattern, likely, thorough)
        causes = {kind: text for kind, (_, text) in found.items()}
        causes = causes or _memory_fault(subject, dump, pattern)
    if not causes and (text := pattern.channels()):
        causes["channels"] = text
    listed = [{"kind": kind, "text": text} for kind, text in causes.items()]
    report = {"causes": listed if is_sure else [], "possible": [] if is_sure else listed}
    mistakes = [mistake for mistake, _ in found.values()]
    only_stored = OVERWRITTEN in causes or any(m.change.keys() & STORING for m in mistakes)
    return Diagnosis(report | pattern.report(), only_stored, mistakes if is_sure else [])


def _mistakes(
    subject: Subject, dump: Reader, pattern: Pattern, likely: Sequence[Mistake], thorough: bool
) -> tuple[Found, bool]:
    """Return the mistakes that give the dump, and whether the dump leaves no doubt of them."""
    if pattern.constant is not None:  # many mistakes give a constant, and so does no run at all
        return {}, True
    search = _MistakeSearch(subject, dump, pattern.first)
    found = search.all_of(likely)
    if found or not thorough:
        return found, True
    usual = search.all_of(mistakes_for(subject.result))
    if not subject.result.dtype.is_integer or not np.isfinite(pattern.dump_range).all():
        return usual, True
    of_codes = chain(fitted.tight_clamp(pattern), fitted.stuck_bits(pattern, subject.result.dtype))
    fits = search.all_of(of_codes)
    if "clamp" in fits:  # where no code is too large for them, wrong limits are only this clamp
        usual = {kind: own for kind, own in usual.items() if "clamp" not in own[0].change}
    is_scant = pattern.differing < SCANT
    if is_scant or not (usual or fits):
        right, dumped = read_span(subject.result, search.part), read_span(dump, search.part)
        of_layer = subject.fitted(search.part, dumped, right != dumped)
        fits = search.all_of(chain(fitted.any_clamp(pattern), of_layer, SWEPT)) | fits
    found = usual | {kind: own for kind, own in fits.items() if kind not in usual}
    if len(found) > 1 and (is_scant or fits):
        return found, False
    has_free_numbers = bool(fits.keys() - {"multiplier"})
    return found, pattern.differing >= EVIDENCE or not has_free_numbers


def _memory_fault(subject: Subject, dump: Reader, pattern: Pattern) -> dict[str, str]:
    """Return the one kind of fault that accounts for every part that differs, with its text."""
    result, dtype = subject.result, subject.result.dtype
    if subject.pictures is None:
        if result.size > LARGEST_PICTURE or not dtype.in_numpy or pattern.constant is not None:
            return {}
        right, found = (read_span(side, range(result.size)) for side in (result, dump))
        if unequal(found.astype(right.dtype), found).any():
            return {}
        fault = memory_fault(Picture(right, found.astype(right.dtype)))
        return dict([fault]) if fault else {}
    faults: dict[str, str] = {}
    for part in cut(range(result.size), subject.step):
        if unequal(read_span(result, part), read_span(dump, part)).any():
            fault = next(filter(None, map(memory_fault, subject.pictures(part))), None)
            if fault is None or (faults and fault[0] not in faults):
                return {}
            faults.setdefault(*fault)
    return faults if pattern.constant is None or OVERWRITTEN in faults else {}


class _MistakeSearch:
    def __init__(self, subject: Subject, dump: Reader, first: int) -> None:
        self.subject, self.dump, result = subject, dump, subject.result
        start = first - first % subject.step
        part = self.part = range(start, min(start + subject.step, result.size))
        self.sample = part[max(0, min(first - start, len(part) - SAMPLE)) :][:SAMPLE]
        self.trial, self.wanted = subject.trial(part), read_span(dump, self.sample)
        self.numbers, self.changes = dict(subject.numbers), set(subject.changes)
        # Where the plain formula gives the dump too, a change to it would prove nothing.
        if self._fits_sample({}):
            self.numbers, self.changes = {}, set()
        if "output_offset" in subject.numbers:
            self.numbers["added_offset"] = subject.numbers["output_offset"]

    def all_of(self, mistakes: Iterable[Mistake]) -> Found:
        """Return the first mistake of each kind that reproduces the dump, with its text."""
        found: Found = {}
        for mistake in mistakes:
            if mistake.kind not in found and (text := self._attempt(mistake)):
                found[mistake.kind] = mistake, text
        return found

    def _attempt(self, mistake: Mistake) -> str | None:
        if not mistake.change.keys() <= self.changes | AFTERWARDS:
            return None
        if mistake.sought is None:
            words = mistake_words(self.subject.result.dtype, self.subject.source)
            return mistake.text.format(**words) if self._reproduces(mistake.change) else None
        if number := self.numbers.get(mistake.sought):
            for found in self._candidates(mistake.change, mistake.sought, number):
                if self._reproduces({**mistake.change, mistake.sought: found}):
                    return mistake.text.format(found=found, right=number.right)
        return None

    def _candidates(self, change: Change, name: str, number: Number) -> Iterator[int]:
        """Yield the likely wrong values, and then the only one that could give the sample.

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
        if not self._fits_sample(change):
            return False
        for part in cut(range(self.dump.size), self.subject.step):
            trial = self.trial if part == self.part else self.subject.trial(part)
            for span in cut(part, max(STEP, len(part) // 8)):
                if not _same(self._values(trial, change, span), read_span(self.dump, span)):
                    return False
        return True

    def _values(self, trial: Trial, change: Change, span: range) -> NDArray | None:
        """Return what the dump would hold in `span` under a change; None if that cannot apply."""
        result, known = self.subject.result, self.subject.known
        values: NDArray | None
        if "added_offset" in change:  # to codes that were clamped already
            moved = change["added_offset"] - self.numbers["added_offset"].right
            values = read_span(result, span).astype(np.int64) + moved
            values = np.clip(values, result.dtype.lowest, result.dtype.highest)
        else:
            values = (
                _stored(result, change, span) if change.keys() & AFTERWARDS else trial(change, span)
            )
        if values is None or known is None:
            return values
        dumped = known[np.arange(span.start, span.stop) % known.size]
        return np.where(dumped, values, read_span(result, span))


def _stored(result: Reader, change: Change, span: range) -> NDArray | None:
    dtype, index = result.dtype, np.arange(span.start, span.stop)
    if count := change.get("reversed"):
        if result.size % count:
            return None
        return gather(result, index ^ count - 1)
    if order := change.get("axes"):
        if len(order) != len(result.shape):
            return None
        places = np.unravel_index(index, [result.shape[axis] for axis in order])
        back = [places[axis] for axis in np.argsort(order)]
        return gather(result, np.asarray(np.ravel_multi_index(back, result.shape)))
    values = read_span(result, span)
    if "limits" in change:
        return np.asarray(np.clip(values.astype(np.int64), *change["limits"]))
    if "stuck" in change:
        bit, level, period, lane = change["stuck"]
        stuck = wrapped(with_stuck_bit(values.astype(np.int64), bit, level), dtype)
        return np.where(index % period == lane, stuck, values)
    if change.get("swapped"):
        return dtype.decode(dtype.encode(values).byteswap(), len(span)) if dtype.bits > 8 else None
    if not dtype.is_integer or dtype.bits == 64:
        return None
    moved = values.astype(np.int64) + (change["recode"] != "bits") * (1 << dtype.bits - 1)
    return wrapped(moved, dtype if change["recode"] == "top bit" else other_signedness(dtype))


def _same(found: NDArray | None, wanted: NDArray) -> bool:
    return found is not None and not unequal(found, wanted).any()
