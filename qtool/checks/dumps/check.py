"""Goes through a graph's layers, and holds each against a chip's dump of it.

A layer runs on the chip's own dumped inputs, so a fault shows in one layer and not in all that
follow. It runs under every runtime, so that the report can name those that the chip follows.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from qtool.checks.dumps.finding import Finder
from qtool.checks.dumps.forms import parse_form
from qtool.checks.dumps.judging import Judge, Report, Verdict
from qtool.checks.dumps.matching import Choice, Matcher
from qtool.checks.dumps.names import Names, Target
from qtool.checks.dumps.reference import Reference
from qtool.checks.dumps.sources import Sources
from qtool.checks.dumps.tensors import Held, Result, computed, examples_of
from qtool.errors import InputError
from qtool.formats.base import listed
from qtool.graph.inputs import ModelInput
from qtool.graph.model import Graph, Layer, Value
from qtool.graph.operators import choose, prepare
from qtool.graph.step import Step
from qtool.ops.runtimes import RUNTIMES, Runtime
from qtool.run.files import Files
from qtool.run.stream import Stream


class LayerCheck:
    """`--expect` for a graph. `globs` choose the tensors to check, and name a lone dump."""

    def __init__(
        self,
        files: Files,
        spec: str,
        graph: Graph,
        feeds: Sequence[ModelInput],
        runtime: Runtime,
        form: Iterable[str] = (),
        globs: Sequence[str] = (),
    ) -> None:
        self.spec, self.form, self.globs = spec, parse_form(form), globs
        self.reference = Reference(graph, feeds, runtime)
        names = Names(graph, self.reference.steps)
        self.sources = Sources(files, spec, names, names.matching(globs))
        self.finder = Finder(self.sources, self.reference.examples)
        self.warnings: list[str] = []

    def run(self, stream: Stream) -> Report:
        reference = self.reference
        reference.start(stream)
        choice = Matcher(reference).choose(self.finder, self.form)
        walk = _Walk(reference, choice, self.spec)
        rows = [row for row in walk.rows() if self._is_chosen(row["name"])]
        if not rows:
            raise InputError(f"{self.spec} has no dump of what --tensor names: leave that out")
        unmatched = [] if self.globs else choice.matches.unmatched
        self._warn("these are no tensor of the model, and were not checked", unmatched)
        self._warn("these are no dumps, and were passed over", self.sources.ignored)
        if choice.first:
            self.warnings.append("the dumps number the layers from 1: dump 1 is layer 000")
        checked = [row for row in rows if not row["passed_over"]]
        differing = [row for row in checked if not row["equal"]]
        form = str(choice.form) or None
        is_found = form is not None and self.form is None
        return {
            "file": self.spec,
            "equal": not (differing or unmatched or is_found) and bool(checked),
            "form": form,
            "form_is_found": is_found,
            "values": sum(row["values"] for row in checked),
            "differing": sum(row["differing"] or 0 for row in checked),
            "first_differing": differing[0]["name"] if differing else None,
            "reproduced_by": [
                name for name in walk.held if all(name in row["reproduced_by"] for row in checked)
            ],
            "causes": [
                cause | {"text": f"{row['name']}: {cause['text']}"}
                for row in differing
                for cause in row["causes"]
            ],
            "layers": rows,
            "unmatched": unmatched,
        }

    def _is_chosen(self, name: str) -> bool:
        return not self.globs or any(fnmatchcase(name, glob) for glob in self.globs)

    def _warn(self, text: str, labels: Sequence[str]) -> None:
        if labels:
            self.warnings.append(f"{text}: {listed(labels, show=str)}")


class _Walk:
    """One pass through the layers that are dumped, or lead to a dump."""

    def __init__(self, reference: Reference, choice: Choice, spec: str) -> None:
        self.reference, self.choice, self.own = reference, choice, reference.runtime.name
        self.runtimes = [row for row in RUNTIMES.values() if row.layers]
        self.judge = Judge(reference, choice, [row.name for row in self.runtimes])
        self.layers: list[Layer] = []
        self._last_reader: dict[Value, Layer] = {}
        dumped = {target.layer for target in choice.readings}
        for layer in reversed(reference.graph.layers):
            if layer in dumped or any(value in self._last_reader for value in layer.results):
                self.layers.insert(0, layer)
                self._plan(layer)
        if None not in dumped and not any(layer in reference.steps for layer in self.layers):
            reasons = "; ".join(map(reference.lacking, self.layers))
            raise InputError(f"no dump of {spec} can be checked: {reasons}")
        given = {
            v: Held(partial(reference.given, v)) for v in (*reference.feeds, *reference.states)
        }
        # What each tensor holds under each runtime. They differ only where nothing was dumped.
        self.held = {runtime.name: dict(given) for runtime in self.runtimes}

    def rows(self) -> list[Report]:
        rows = []
        for target in self._targets(None):
            verdict = self.judge.model_input(target)
            rows.append(verdict.row)
            for held in self.held.values():
                held[target.value] = self._after(target.value, verdict, held[target.value])
        for layer in self.layers:
            rows += self._layer_rows(layer)
            if self.reference.examples > 1 and any(row["equal"] is False for row in rows):
                for value in self.reference.states:
                    self._mark(value, "its state follows from a layer that differs")
        return rows

    def _layer_rows(self, layer: Layer) -> list[Report]:
        targets = self._targets(layer)
        if layer not in self.reference.steps:
            for value in filter(self.judge.whole_dump, layer.results):
                self._hold(value, dict.fromkeys(self.held, self._after(value, None, None)))
            return [self.judge.passed_over(t, self.reference.lacking(layer)) for t in targets]
        # The layer runs on the dumps, and also as if a dump that differs were all that is wrong.
        results = self._under_each(layer)
        variants = [results]
        if inputs := results[self.own].restored_inputs:
            steps = {id(result.step): result.step for result in results.values()}
            again = {key: self._computed(step, inputs) for key, step in steps.items()}
            variants.append({name: again[id(result.step)] for name, result in results.items()})
        verdicts = {target: self.judge.verdict(target, variants) for target in targets}
        for value in layer.results:
            verdict = next(
                (v for t, v in verdicts.items() if t.value is value and not t.part), None
            )
            restored = None
            if inputs:
                restored = Held(examples_of(value, variants[1][self.own].values[value]))
            shared = {
                id(result): self._after(value, verdict, _made(value, result, restored))
                for result in results.values()
            }
            if self.judge.whole_dump(value):
                self._hold(value, dict.fromkeys(self.held, shared[id(results[self.own])]))
            else:
                self._hold(value, {name: shared[id(result)] for name, result in results.items()})
        if any(v.right and not v.is_own_fault for v in verdicts.values()):
            self._doubt(
                results[self.own].undumped,
                f"{layer.name} differs, and their common input was not dumped whole",
            )
        for held in self.held.values():
            for value in [v for v in held if self._last_reader.get(v, layer) is layer]:
                del held[value]
        return [verdict.row for verdict in verdicts.values()]

    def _after(self, value: Value, verdict: Verdict | None, made: Held | None) -> Held:
        """Return what later layers read: a whole dump, and else what was computed."""
        right = Held(examples_of(value, verdict.right)) if verdict and verdict.right else None
        is_only_stored = bool(verdict and verdict.is_only_stored)
        if dump := self.judge.whole_dump(value):
            restored = right or (made if dump.is_printed else made and made.restored)
            return Held(examples_of(value, dump), restored=restored, is_only_stored=is_only_stored)
        assert made
        if verdict and right and not is_only_stored:
            return replace(made, doubt=f"{verdict.row['name']} differs, and was not dumped whole")
        return made

    def _doubt(self, suspects: frozenset[Layer], reason: str) -> None:
        """Mark the tensors that follow from layers which may be at fault, and were not dumped."""
        for value in [v for v, held in self.held[self.own].items() if held.undumped & suspects]:
            self._mark(value, reason)

    def _mark(self, value: Value, reason: str) -> None:
        if value in self.held[self.own]:
            held = self.held[self.own][value]
            self.held[self.own][value] = replace(held, doubt=held.doubt or reason)

    def _hold(self, value: Value, by_runtime: Mapping[str, Held]) -> None:
        for name, held in by_runtime.items():
            self.held[name][value] = held

    def _targets(self, layer: Layer | None) -> list[Target]:
        """Return the layer's dumps in the order of its work: its output comes last."""
        found = [target for target in self.choice.readings if target.layer is layer]
        return sorted(found, key=lambda target: (not target.is_constant, not target.part))

    def _plan(self, layer: Layer) -> None:
        if step := self.reference.steps.get(layer):
            for value in step.reads:
                self._last_reader.setdefault(value, layer)
        elif any(v in self._last_reader and not self.judge.whole_dump(v) for v in layer.results):
            reason = self.reference.lacking(layer)
            raise InputError(
                f"{layer.name}: {reason}. Dump its whole output, and it is passed over"
            )

    def _under_each(self, layer: Layer) -> dict[str, Result]:
        """Run the layer under each runtime that has it. Equal rules on equal inputs run once."""
        results: dict[str, Result] = {}
        done: dict[object, Result] = {}
        steps = {choose(layer, self.reference.runtime): self.reference.steps[layer]}
        for runtime in self.runtimes:
            held = self.held[runtime.name]
            try:
                rule = choose(layer, runtime)
                step = steps[rule] = steps.get(rule) or prepare(layer, runtime)
            except InputError:
                continue
            missing = [value for value in step.reads if value.data is None and value not in held]
            if missing and runtime.name == self.own:
                raise InputError(f"{layer.name} reads {missing[0].name!r}, which qtool cannot make")
            if not missing:
                inputs = {value: held[value] for value in step.reads if value.data is None}
                key = rule, *inputs.values()
                results[runtime.name] = done[key] = done.get(key) or self._computed(step, inputs)
        return results

    def _computed(self, step: Step, inputs: Mapping[Value, Held]) -> Result:
        stream = self.reference.stream
        if step is not self.reference.steps[step.layer]:  # its kernel goes when the stream does
            stream = Stream(stream.device, stream.threads, stream.spool_folder)
        return computed(stream, step, inputs, self.reference.examples)


def _made(value: Value, result: Result, restored: Held | None) -> Held:
    undumped = result.undumped | {result.step.layer}
    is_only_stored = any(held.is_only_stored for held in result.inputs.values())
    read = examples_of(value, result.values[value])
    return Held(read, undumped, restored, is_only_stored, result.doubt)
