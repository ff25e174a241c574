"""Runs a graph on any number of examples, a few at a time, and writes what each layer gives."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from qtool.arrays import Entry, Header, Memory, Reader, Writer, copy
from qtool.errors import InputError
from qtool.formats.base import listed
from qtool.graph.channels import to_file
from qtool.graph.constants import constants_of
from qtool.graph.inputs import ModelInput
from qtool.graph.model import Graph, Layer, Value
from qtool.graph.operators import prepare
from qtool.graph.step import Known, Step, WeightedStep, array_of
from qtool.ops.runtimes import Runtime
from qtool.run.stream import Stream, cut
from qtool.types.dtype import NDArray, Shape

KEEPS = ("accumulators", "constants", "state")
BATCH_VALUES = 1 << 23  # of the largest layer: with fewer at a time, Python sets the pace


class Prepared(NamedTuple):
    """A graph's steps under one runtime."""

    graph: Graph
    steps: Sequence[Step] = ()
    unreached: Collection[Layer] = ()  # those that qtool lacks, and those that depend on them
    notice: str | None = None

    def leading_to(self, values: Iterable[Value]) -> list[Step]:
        """Return the steps that these values need, in this run or in an earlier one."""
        makers = {value: step for step in self.steps for value in step.layer.results}
        earlier = {state.before: state.after for state in self.graph.states}
        needed, open_values = set(), list(values)
        while open_values:
            value = open_values.pop()
            if value in earlier:
                open_values.append(earlier.pop(value))
            elif value in makers and makers[value] not in needed:
                needed.add(makers[value])
                open_values += makers[value].reads
        return [step for step in self.steps if step in needed]


def prepare_all(graph: Graph, runtime: Runtime, globs: Sequence[str] = ()) -> Prepared:
    """Prepare each layer, or refuse with all that qtool lacks.

    With `globs`, only the layers that they match must run. Without, a trace stops before custom
    operators.
    """
    steps, lacking = [], {}
    made = {*graph.inputs, *(state.before for state in graph.states)}
    for layer in graph.layers:
        try:
            steps.append(_from_known(prepare(layer, runtime), made))
        except InputError as error:
            lacking[layer] = str(error)
        made.update(layer.results)
    if not graph.layers:
        raise InputError("the model has no operators")
    unreached = _depending_on(lacking, graph, steps)
    reached = [layer for layer in graph.layers if layer not in unreached]
    names = [name for layer in unreached for name in layer.named_outputs or [layer.name]]
    if not lacking or (globs and not any(fnmatchcase(n, glob) for n in names for glob in globs)):
        return Prepared(graph, steps, unreached)
    custom = [layer for layer in lacking if layer.node.custom]
    if reached and not globs and _depending_on(custom, graph, steps) == unreached:
        stops = listed((f"{layer.name} ({layer.node.operator})" for layer in custom), show=str)
        return Prepared(graph, steps, unreached, f"the trace stops before the custom {stops}")
    reasons = {text.partition(": ")[2]: text for text in reversed(lacking.values())}
    way_out = "With --expect, such a layer is passed over if its output was dumped"
    if reached:
        way_out = f"Earlier layers can be traced, as with --tensor {reached[-1].name}. {way_out}"
    raise InputError(f"{listed(sorted(reasons.values()), show=str)}. {way_out}")


def _from_known(step: Step, made: Collection[Value]) -> Step:
    for value in step.reads:
        if value.data is None and value not in made:
            raise InputError(f"{step.layer.name}: it reads {value.name!r}, which nothing makes")
    return step


def _depending_on(layers: Iterable[Layer], graph: Graph, steps: Sequence[Step]) -> set[Layer]:
    """Return these layers, and all that read their results, in this run or in a later one."""
    reads = {step.layer: step.reads for step in steps}
    found, count = set(layers), 0
    while len(found) > count:
        count, lost = len(found), {value for layer in found for value in layer.results}
        lost |= {state.before for state in graph.states if state.after in lost}
        for layer in graph.layers:
            if lost.intersection(reads.get(layer, layer.inputs.values())):
                found.add(layer)
                lost.update(layer.results)
    return found


def traced_shape(value: Value, examples: int) -> Shape:
    """Several examples take the place of a first axis of length 1, or else get a new one."""
    if examples == 1:
        return value.shape
    return (examples, *(value.shape[1:] if value.shape[:1] == (1,) else value.shape))


@dataclass(frozen=True, eq=False)
class Trace:
    """A graph's steps, with its inputs."""

    prepared: Prepared
    feeds: Sequence[ModelInput]
    keep: Sequence[str] = ()

    @property
    def steps(self) -> list[Step]:
        """Those that can run."""
        return [step for step in self.prepared.steps if step.layer not in self.prepared.unreached]

    @property
    def examples(self) -> int:
        return max((feed.examples for feed in self.feeds), default=1)

    @cached_property
    def entries(self) -> list[Entry[Header]]:
        """All tensors that it can write, in order. Parameters and constants are Readers."""
        return [entry for step in self.prepared.steps for entry in self._entries_of(step)]

    def needed_for(self, names: Collection[str]) -> list[Step]:
        """Return the steps that must run for these of `entries`."""
        return self.prepared.leading_to(
            value
            for step in self.steps
            if any(name in names for name in (*self._written(step), _accumulators(step)))
            for value in step.layer.results
        )

    def check_support(self, stream: Stream, names: Collection[str]) -> None:
        for step in self.needed_for(names):
            if isinstance(step, WeightedStep):
                stream.kernel(step.op)

    def run(self, stream: Stream, writers: Mapping[str, Entry[Writer]]) -> None:
        """Fill the writers, which may be for any of `entries`."""
        for entry in self.entries:
            if out := writers.get(entry.name):
                for name, parameter in entry.parameters.items():
                    copy(cast(Reader, parameter), out.parameters.get(name))
                if isinstance(entry.values, Reader):
                    copy(entry.values, out.values)
        if any(out.values.sequential for out in writers.values()):
            stream = stream.branch(threads=1)

        def write(name: str, part: range, array: NDArray) -> None:
            if name in writers:
                whole = array if len(array) == len(part) else array.repeat(len(part), 0)
                writers[name].values.write(part.start * array[0].size, whole.ravel())

        def write_all(step: Step, part: range, known: Known) -> None:
            for name, value in self._written(step).items():
                write(name, part, to_file(value, known[value]))
            if isinstance(step, WeightedStep) and _accumulators(step) in writers:
                sums = step.accumulators(stream, known)
                write(_accumulators(step), part, to_file(step.layer.output, sums))

        def room_for(step: Step, part: range) -> NDArray | None:
            value, out = step.layer.outputs[0], writers.get(step.layer.name)
            if out and isinstance(out.values, Memory) and value.in_file is value:
                return out.values.view(part.start * value.size, len(part) * value.size)
            return None

        self.execute(stream, self.needed_for(writers), write_all, room_for)

    def state_history(self, stream: Stream) -> dict[Value, NDArray]:
        """Return what each state holds before each example, for work that goes layer by layer."""
        read = {value for step in self.steps for value in step.reads}
        states = [state for state in self.prepared.graph.states if state.before in read]
        history = {s.before: np.repeat(s.initial[None], self.examples, 0) for s in states}

        def note(step: Step, part: range, known: Known) -> None:
            for value in history.keys() & step.reads:
                history[value][part.start] = known[value][0]

        readers = [step for step in self.steps if history.keys() & step.reads]
        steps = self.prepared.leading_to(value for s in readers for value in s.layer.results)
        self.execute(stream, steps, note)
        return history

    def execute(
        self,
        stream: Stream,
        steps: Sequence[Step],
        visit: Callable[[Step, range, Known], None],
        room_for: Callable[[Step, range], NDArray | None] = lambda step, part: None,
    ) -> None:
        """Run these steps on all examples. `visit` sees each one's inputs and results."""
        if not steps:
            return
        last_reader = {value: step for step in steps for value in step.reads}
        states = [state for state in self.prepared.graph.states if state.before in last_reader]
        feeds = [feed for feed in self.feeds if feed.value in last_reader or states]
        carried = {state.before: state.initial[None] for state in states}
        handed_on = {state.after for state in states}

        def run_part(part: range) -> None:
            known = {f.value: f.read(part if f.examples > 1 else range(1)) for f in feeds} | carried
            for step in steps:
                known |= step.run(stream, known, room_for(step, part))
                visit(step, part, known)
                for value in (*step.reads, *step.layer.results):
                    if last_reader.get(value, step) is step and value not in handed_on:
                        known.pop(value, None)
            for before, after, _ in states:
                carried[before] = array_of(after, known).reshape(1, *before.shape)
            stream.advance(len(part))

        if states:  # each example needs the one before it
            for part in cut(range(self.examples), 1):
                run_part(part)
            return
        largest = max(value.size for step in steps for value in step.layer.results)
        together = max(1, min(32 * stream.chunk_values, BATCH_VALUES) // largest)
        share = -(-self.examples // stream.threads)
        stream.each(cut(range(self.examples), min(together, share)), run_part)

    def _written(self, step: Step) -> dict[str, Value]:
        layer = step.layer
        states = layer.states if "state" in self.keep else {}
        return layer.named_outputs | {f"{layer.name}.{k}": value for k, value in states.items()}

    def _entries_of(self, step: Step) -> Iterator[Entry[Header]]:
        if step.layer not in self.prepared.unreached:
            for name, value in self._written(step).items():
                yield value.in_file.entry(name, traced_shape(value.in_file, self.examples))
            if isinstance(step, WeightedStep) and "accumulators" in self.keep:
                shape = traced_shape(step.layer.output.in_file, self.examples)
                yield Entry(_accumulators(step), Header(step.op.accumulator, shape))
        if "constants" in self.keep:
            yield from constants_of(step)


def _accumulators(step: Step) -> str:
    return f"{step.layer.name}.accumulators"
