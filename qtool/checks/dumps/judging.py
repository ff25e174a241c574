"""Judges one dump: whether it is its tensor, under which runtimes, and if not, why."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import Memory, Reader, position
from qtool.checks.causes import diagnose
from qtool.checks.difference import Difference
from qtool.checks.dumps import upstream
from qtool.checks.dumps.arena import pictures
from qtool.checks.dumps.matching import Choice
from qtool.checks.dumps.names import ACCUMULATORS, Target
from qtool.checks.dumps.readings import Reading
from qtool.checks.dumps.reference import Reference
from qtool.checks.dumps.subjects import Kernel, multiplier_subject
from qtool.checks.dumps.tensors import Completed, Result, computed, examples_of, gathered
from qtool.checks.mistakes import Change, Mistake
from qtool.checks.spans import read_span, within
from qtool.checks.subject import STEP, Subject, Trial
from qtool.graph.channels import index_in_file
from qtool.graph.constants import constants_of
from qtool.graph.model import Value
from qtool.graph.operators import rule_of
from qtool.graph.step import Known, Step, WeightedStep
from qtool.graph.trace import traced_shape
from qtool.run.stream import cut

Report = dict[str, Any]
Results = Mapping[str, Result]  # a layer under each runtime
MOST_SEARCHES = 12  # after so many, later layers are tried only for the causes found so far
MOST_UPSTREAM = 2  # searches through layers that were not dumped


class Verdict(NamedTuple):
    row: Report
    right: Reader | None = None  # the tensor's right values, if no runtime gives its dump
    is_only_stored: bool = False  # whether the chip had those, and only the dump has not
    is_own_fault: bool = False  # whether a cause in this very layer gives the dump


class Judge:
    def __init__(self, reference: Reference, choice: Choice, runtimes: Sequence[str]) -> None:
        self.reference, self.choice, self.runtimes = reference, choice, runtimes
        self.own, self.stream = reference.runtime.name, reference.stream
        self._readings = {t.value: found for t, found in choice.readings.items() if not t.part}
        self._likely: list[Mistake] = []  # a kernel's bug is in all of its layers
        self._searches = self._upstream_searches = 0

    def whole_dump(self, value: Value) -> Reading | None:
        """Return the dump of a tensor, if it has all of its codes."""
        found = self._readings.get(value)
        return found if found and found.known is None and not found.is_off_grid else None

    def passed_over(self, target: Target, reason: str) -> Report:
        return self._row(target) | {"passed_over": reason}

    def model_input(self, target: Target) -> Verdict:
        value, examples = target.value, self.reference.examples
        read = partial(self.reference.given, value)
        right = gathered(self.stream, (value,), lambda p: {value: read(p)}, examples, value.size)

        def trial(part: range) -> Trial:
            x = examples_of(value, right[value])(
                range(part.start // value.size, part.stop // value.size)
            )

            def run(change: Change, span: range) -> Any:
                return change.get("pixels", np.asarray)(x).reshape(-1)[within(span, part)]

            return run

        subject = Subject(right[value], trial, ["pixels"], step=value.size)
        return self._judged(target, dict.fromkeys(self.runtimes, right[value]), subject)

    def verdict(self, target: Target, variants: Sequence[Results]) -> Verdict:
        """Judge a dump of a layer. The variants differ in the inputs that the layer had."""
        dump, own = self.choice.readings[target], variants[0][self.own]
        if target.is_constant:
            return self._constant(target, variants[0])
        if dump is None:
            return self._wrong_size(target)
        if target.part:
            variants = [self._part(target, results) for results in variants]
        less = self._bias_in(target, dump, variants[0][self.own])
        compared = []
        for results in variants:
            values = {name: result.values[target.value] for name, result in results.items()}
            row = self._compared(target, dump, values, less)
            row["undumped"] = [
                layer.name for layer in sorted(own.undumped, key=attrgetter("index"))
            ]
            if row["reproduced_by"]:
                return Verdict(row)
            compared.append((row, results[self.own]))
        if own.step.layer.options.get("inexact") and (
            target.value.dtype.is_float or compared[0][0]["max_difference"] <= 1
        ):
            return Verdict(
                self.passed_over(target, "it runs in floats, whose last bits may differ")
            )
        if own.doubt:
            return Verdict(self.passed_over(target, own.doubt))
        if any(held.is_only_stored for held in own.inputs.values()):
            compared.reverse()
        elif dump.is_off_grid:
            return Verdict(compared[0][0] | {"problem": _off_grid(target.value)})
        verdicts = []
        for row, result in compared:
            verdicts.append(self._diagnosed(target, row, self._subject(target, result), less))
            if verdicts[-1].is_own_fault:
                return verdicts[-1]
        verdict = min(verdicts, key=lambda found: found.row["differing"])
        return self._with_upstream(target, verdict, own) if own.undumped else verdict

    def _judged(self, target: Target, values: Mapping[str, Reader], subject: Subject) -> Verdict:
        if (dump := self.choice.readings[target]) is None:
            return self._wrong_size(target)
        row = self._compared(target, dump, values, None)
        return Verdict(row) if row["reproduced_by"] else self._diagnosed(target, row, subject, None)

    def _constant(self, target: Target, results: Results) -> Verdict:
        """TFLite and CMSIS-NN count a shift to the left, so a dump may have either sign."""
        values: dict[str, Reader] = {}
        dump = self.choice.readings[target]
        for name, result in results.items():
            entries = {entry.name: entry.values for entry in constants_of(result.step)}
            if (found := entries.get(target.name)) and found.size == target.value.size:
                is_shift = dump and target.name.endswith("shift")
                negated = Memory.of(-found.values(), found.dtype) if is_shift else found
                fits = dump and not _difference(negated, Completed(dump, negated)).differing
                values[name] = negated if fits else found
        step = results[self.own].step
        return self._judged(target, values, multiplier_subject(step, target.part, values[self.own]))

    def _part(self, target: Target, results: Results) -> Results:
        """Return a layer's accumulators or its input as if they were its result."""
        value, examples, made = target.value, self.reference.examples, {}
        for result in {id(result): result for result in results.values()}.values():
            step, key = result.step, tuple(result.inputs.values())
            if key in made:
                continue
            if isinstance(step, WeightedStep) and target.part == ACCUMULATORS:
                layer = replace(step.layer, outputs=(value,))
                bare = replace(step, layer=layer, op=step.without_stage, tail=None)
                made[key] = computed(self.stream, bare, result.inputs, examples)
            else:
                read = result.inputs[value].read
                run = partial(lambda read, part: {value: read(part)}, read)
                made[key] = result._replace(
                    values=gathered(self.stream, (value,), run, examples, value.size)
                )
        return {name: made[tuple(result.inputs.values())] for name, result in results.items()}

    def _bias_in(self, target: Target, dump: Reading, result: Result) -> Any:
        """Return the bias if dumped accumulators include it, as they do in many chips."""
        step = self.reference.steps[target.layer] if target.layer else None
        if target.part != ACCUMULATORS or not isinstance(step, WeightedStep):
            return None
        right, first = result.values[target.value], range(target.value.size)
        gaps = read_span(Completed(dump, right), first) - read_span(right, first).astype(np.int64)
        gaps, bias = gaps.reshape(-1, step.op.filters), step.stage.bias
        return bias if (gaps == bias).sum() > (gaps == 0).sum() * (dump.known is None) else None

    def _compared(
        self, target: Target, dump: Reading, values: Mapping[str, Reader], less: Any
    ) -> Report:
        distinct = {
            found: _difference(found, Completed(dump, found, less)) for found in {*values.values()}
        }
        own, difference = values[self.own], distinct[values[self.own]]
        dump.release()
        return self._row(target) | {
            "values": dump.count,
            "equal": not difference.differing,
            "differing": difference.differing,
            "max_difference": difference.largest,
            "first": [
                {"index": self._place(target, index, own), "result": result, "expected": found}
                for index, result, found in difference.first
            ],
            "reproduced_by": [name for name in values if not distinct[values[name]].differing],
            "undumped": [],
        }

    def _place(self, target: Target, index: int, values: Reader) -> list[int]:
        """Return the coordinates of a value as the model's file and a trace have them."""
        value = target.value
        if not value.stored:
            return position(index, values.shape)
        shape = traced_shape(value.stored, self.reference.examples)
        return position(index_in_file(value, index), shape)

    def _subject(self, target: Target, result: Result) -> Subject:
        values, size = result.values[target.value], target.value.size
        if target.part not in (None, ACCUMULATORS):
            return Subject(values, step=size)
        return self._kernel(result.step).subject(result.example, values, size)

    def _kernel(self, step: Step) -> Kernel:
        x = step.reads[0] if step.reads else None
        reads_pixels = x in self.reference.feeds and not self.whole_dump(x)
        layer = next(own for own in self.reference.steps if own.node is step.layer.node)
        return Kernel(self.stream, step, rule_of(layer, self.reference.runtime), reads_pixels)

    def _diagnosed(self, target: Target, row: Report, subject: Subject, less: Any) -> Verdict:
        dump, right = self.choice.readings[target], subject.result
        assert dump
        subject = subject._replace(known=dump.known)
        if not target.part:
            subject = subject._replace(
                pictures=partial(pictures, self.reference, self.choice, target, right)
            )
        is_thorough = self._searches < MOST_SEARCHES
        found = diagnose(subject, Completed(dump, right, less), self._likely, is_thorough)
        new = [mistake for mistake in found.mistakes if not any(mistake is m for m in self._likely)]
        self._likely += new
        self._searches += bool(new) or not found.report["causes"]
        if target.value.stored and "where" in found.report:
            found.report["where"] = _in_file_order(found.report["where"], target.value.stored)
        return Verdict(row | found.report, right, found.only_stored, _is_explained(found.report))

    def _with_upstream(self, target: Target, verdict: Verdict, own: Result) -> Verdict:
        """Try the usual mistakes in the layers before this one that were not dumped."""
        dump = self.choice.readings[target]
        if target.part or dump is None or self._upstream_searches >= MOST_UPSTREAM:
            return verdict
        self._upstream_searches += 1
        steps = [s for layer, s in self.reference.steps.items() if layer in own.undumped] + [
            own.step
        ]
        made = {value for step in steps for value in step.layer.results}
        starts = {v for step in steps for v in step.reads if v.data is None and v not in made}

        def given(index: int) -> Known:
            return {value: self._start(value, range(index, index + 1)) for value in starts}

        causes, is_sure = upstream.search(list(map(self._kernel, steps)), given, target.value, dump)
        if not causes:
            return verdict
        return verdict._replace(row=verdict.row | {"causes" if is_sure else "possible": causes})

    def _start(self, value: Value, part: range) -> Any:
        dump = self.whole_dump(value)
        return examples_of(value, dump)(part) if dump else self.reference.given(value, part)

    def _wrong_size(self, target: Target) -> Verdict:
        stored, value = self.choice.matches.dumps[target], target.value
        examples = 1 if target.is_constant else self.reference.examples
        count, size = sum(part.size for part in stored.parts), value.size * examples
        problem = f"it has {count:,} values, and the layer {size:,}"
        if len(stored.parts) not in (1, examples):
            problem = f"the log has it {len(stored.parts)} times, and there are {examples:,} inputs"
        elif stored.is_bytes:
            nbytes, needed = sum(part.nbytes for part in stored.parts), value.dtype.nbytes(size)
            problem = f"it has {nbytes:,} bytes, and the layer {needed:,}"
        return Verdict(self._row(target) | {"equal": False, "problem": problem})

    def _row(self, target: Target) -> Report:
        stored = self.choice.matches.dumps[target]
        return {
            "name": target.name,
            "dump": stored.label,
            "values": sum(part.size for part in stored.parts),
            "equal": None,
            "differing": None,
            "problem": None,
            "passed_over": None,
            "reproduced_by": [],
            "causes": [],
        }


def _difference(result: Reader, dump: Reader) -> Difference:
    difference = Difference()
    for part in cut(range(result.size), 4 * STEP):
        difference.add(part.start, read_span(result, part), read_span(dump, part))
    return difference


def _in_file_order(where: Sequence[Report], stored: Value) -> list[Report]:
    """Number an image's axes as a file has them, whose channels come first."""
    *leading, height, width, channels = where
    sides = [height, width][-len(stored.shape[2:]) :]
    return [each | {"axis": axis} for axis, each in enumerate([*leading, channels, *sides])]


def _is_explained(row: Report) -> bool:
    return any(cause["kind"] != "channels" for cause in row["causes"])


def _off_grid(value: Value) -> str:
    return (
        f"its real values are no multiples of the scale {value.scale!s}: they have too few digits, "
        "or the chip has another scale"
    )
