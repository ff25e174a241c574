"""Finds the form of a chip's dumps, and how it numbers its layers, by trying each on one input."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from qtool.checks.dumps.finding import Finder, Matches
from qtool.checks.dumps.forms import MOVED_UP, Form, usual_forms
from qtool.checks.dumps.names import ACCUMULATORS, Target
from qtool.checks.dumps.readings import Reading, Way, ways_for
from qtool.checks.dumps.reference import Reference
from qtool.graph.model import Value
from qtool.graph.step import Known, Step, WeightedStep
from qtool.types.dtype import NDArray

MARGIN = 0.3  # by so much a less simple choice must make the dumps more like their layers
SAMPLE = 1 << 13  # values of a layer whose likeness is measured


class Choice(NamedTuple):
    """How all dumps are read. A dump of a wrong size has no reading."""

    form: Form
    first: int  # the index of the first layer
    matches: Matches
    readings: Mapping[Target, Reading | None]
    equal: int = 0  # dumps that are their layer's result
    likeness: float = 0.0  # the sum over all dumps

    def beats(self, simpler: Choice) -> bool:
        if self.first != simpler.first and self.equal < 2 and all(simpler.readings.values()):
            # One dump that equals the layer before its own may be a layer that did nothing.
            return bool(simpler.matches.unmatched) and not self.matches.unmatched
        if self.equal != simpler.equal:
            return self.equal > simpler.equal
        if abs(self.likeness - simpler.likeness) > MARGIN:
            return self.likeness > simpler.likeness
        # A fault in the first layer may leave no dump like its layer, but their sizes still tell.
        more, fewer = (sum(map(bool, choice.readings.values())) for choice in (self, simpler))
        return more > fewer + 1


class Matcher:
    """Tries forms on the first example."""

    def __init__(self, reference: Reference) -> None:
        self.stream, self.steps, self.examples = (
            reference.stream,
            reference.steps,
            reference.examples,
        )
        self.layers, self.reference = reference.graph.layers, reference.example(0)

    def choose(self, finder: Finder, given: Form | None) -> Choice:
        is_channels_first = any(value.stored for layer in self.layers for value in layer.outputs)
        forms: Iterable[Form] = usual_forms(is_channels_first) if given is None else [given]
        if given and given.unsigned:
            forms = [given, given._replace(unsigned=MOVED_UP)]
        best = None
        for first, matches in finder.numberings():
            found = self._best_form(matches, first, forms, is_given=given is not None)
            best = found if best is None or found.beats(best) else best
            if _is_perfect(best) and not matches.unmatched:
                break
        assert best
        return best

    def _best_form(
        self, matches: Matches, first: int, forms: Iterable[Form], is_given: bool
    ) -> Choice:
        @cache
        def reading(target: Target, way: Way) -> Reading | None:
            examples = 1 if target.is_constant else self.examples
            found = Reading(matches.dumps[target], target.value, examples, way)
            return found if found.is_plausible() else None

        best: Choice | None = None
        best_key: object = None
        tried = set()
        for form in forms:
            options = {
                target: [
                    r for way in self._ways(matches, target, form) if (r := reading(target, way))
                ]
                for target in matches.dumps
            }
            key = tuple(map(tuple, options.values()))
            if best and key == best_key and _exceptions(best, form) < _exceptions(best, best.form):
                best = best._replace(form=form)  # it reads all dumps alike, and says it better
            if key in tried or (best and _is_perfect(best)):
                continue
            if best and form.first and not is_given and not _stop_alike(options):
                continue
            tried.add(key)
            if best and sum(map(bool, options.values())) < best.equal:
                continue
            found = self._tried(
                Choice(form, first, matches, {}), options, best.equal if best else 0
            )
            if best is None or found.beats(best):
                best, best_key = found, key
            if _is_perfect(best) and not _exceptions(best, best.form):
                break
        assert best
        return best

    def _ways(self, matches: Matches, target: Target, form: Form) -> Iterable[Way]:
        stored, value = matches.dumps[target], target.value
        if not target.is_constant:
            return ways_for(stored, value, self.examples, form, target.layer is None)
        # Constants have the model's own order, and one value may stand for all channels.
        may_stop = form.first or stored.parts[0].size == 1
        return ways_for(stored, value, 1, Form(bytes=form.bytes, first=may_stop), False)

    def _tried(
        self, choice: Choice, options: Mapping[Target, list[Reading]], to_beat: int
    ) -> Choice:
        """Run each layer on the dumps before it, and give each dump its best reading."""
        readings = {target: next(iter(found), None) for target, found in options.items()}
        waiting = [target for target, found in options.items() if found and not target.is_constant]
        known, equal, likeness = dict(self.reference), 0, 0.0
        has_reals = any(all(r.way.is_real for r in found) for found in options.values() if found)
        for layer in (None, *self.layers):
            step = self.steps.get(layer) if layer else None
            if step and all(value in known or value.data is not None for value in step.reads):
                if any(known.get(value) is not self.reference.get(value) for value in step.reads):
                    known |= step.run(self.stream, known)
            else:
                step = None
            for target in [target for target in waiting if target.layer is layer]:
                results = self._results(target, step, known)
                scores = {r: max(_score(r, x) for x in results) for r in options[target] if results}
                best = readings[target] = _best(options[target], scores, has_reals)
                is_equal, like = scores.get(best, (False, 0.0))
                equal, likeness = equal + is_equal, likeness + like
                if not target.part and best.known is None:
                    self._take_dump(best, known)
                waiting.remove(target)
            if not waiting or equal + len(waiting) < to_beat:
                break
        return choice._replace(readings=readings, equal=equal, likeness=likeness)

    def _results(self, target: Target, step: Step | None, known: Known) -> list[NDArray]:
        """Return what a dump should be: after the dumps before it, and as if those were right."""
        if target.part == ACCUMULATORS:
            if not isinstance(step, WeightedStep):
                return []
            sums = step.accumulators(self.stream, known)
            return [sums, sums + step.stage.bias]
        found = (arrays.get(target.value) for arrays in (known, self.reference))
        return list({id(array): array for array in found if array is not None}.values())

    def _take_dump(self, reading: Reading, known: dict[Value, NDArray]) -> None:
        value, right = reading.value, self.reference.get(reading.value)
        with np.errstate(all="ignore"):
            dumped = reading.example(0).astype(value.dtype.storage).reshape(1, *value.shape)
        known[value] = right if right is not None and np.array_equal(right, dumped) else dumped


def _best(
    readings: Sequence[Reading], scores: Mapping[Reading, tuple[bool, float]], has_reals: bool
) -> Reading:
    """Choose a dump's reading. Whole numbers are real values only where other dumps are."""

    def rank(reading: Reading) -> tuple[bool, bool, float]:
        is_equal, likeness = scores.get(reading, (False, 0.0))
        return is_equal, not reading.stored.is_decimal or reading.way.is_real == has_reals, likeness

    return max(readings, key=rank)


def _is_perfect(choice: Choice) -> bool:
    return choice.equal == sum(not target.is_constant for target in choice.readings)


def _exceptions(choice: Choice, form: Form) -> int:
    """Count the dumps that do not have the layout that this form gives them."""
    readings = [found for t, found in choice.readings.items() if found and not t.is_constant]
    return sum(r.way.layout != form.layouts(r.value)[0] for r in readings)


def _stop_alike(options: Mapping[Target, list[Reading]]) -> bool:
    """Tell whether all dumps stop after equally many values, unless their layer is shorter."""
    readings = [found for target, found in options.items() if not target.is_constant]
    lengths = {r.length for found in readings for r in found if r.known is not None}
    return any(
        all(any(r.length == min(length, r.way.layout.size) for r in found) for found in readings)
        for length in lengths
    )


def _score(reading: Reading, result: NDArray) -> tuple[bool, float]:
    """Return whether the dump's first example is the result, and how like it, from 0 to 1.

    Most faults leave a layer well correlated with its result, and a wrong order does not.
    """
    right = reading.way.layout.arranged(result.reshape(-1))[: reading.length]
    found = reading.codes(0)
    if reading.way.layout.channels:
        inside = reading.way.layout.arranged(np.ones(result.size, bool))[: reading.length]
        right, found = right[inside], found[inside]
    if np.array_equal(right, found):
        return True, 1.0
    some = slice(None, None, right.size // SAMPLE * 2 + 1)
    x, y = right[some].astype(np.float64), found[some].astype(np.float64)
    with np.errstate(all="ignore"):
        dx, dy = x - x.mean(), y - y.mean()
        correlation = dx @ dy / np.sqrt((dx @ dx) * (dy @ dy))
        distance = np.abs(x - y).mean() / 2.0**reading.value.dtype.bits
    return False, float(correlation - distance) if correlation - distance > 0.4 else 0.0
