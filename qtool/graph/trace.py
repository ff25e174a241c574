"""Runs a model on any number of examples, a few at a time, and writes what each layer gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from qtool.arrays import Entry, Header, Reader, Writer, copy
from qtool.errors import InputError
from qtool.formats.base import listed
from qtool.formats.tflite_model import Model, Value
from qtool.graph.inputs import ModelInput
from qtool.graph.operators import check_model, prepare
from qtool.graph.step import Step
from qtool.graph.weighted import WeightedStep
from qtool.ops.runtimes import Runtime
from qtool.run.stream import Stream, cut
from qtool.types.dtype import NDArray, Shape

KEEPS = ("accumulators", "constants")


def prepare_all(model: Model, runtime: Runtime) -> list[Step]:
    """A step for each layer, or one refusal that names all that qtool lacks."""
    check_model(model)
    steps = []
    reasons: dict[str, str] = {}  # each with the first layer that has it
    for layer in model.layers:
        try:
            steps.append(prepare(layer, runtime))
        except InputError as error:
            reasons.setdefault(str(error).partition(": ")[2], str(error))
    if reasons:
        raise InputError(
            f"{listed(reasons.values(), show=str)}. With --expect, such a layer is passed over "
            "if its output was dumped"
        )
    if not steps:
        raise InputError("the model has no operators")
    return steps


def traced_shape(value: Value, examples: int) -> Shape:
    """Several examples take the place of a first axis of length 1, or else get a new one."""
    if examples == 1:
        return value.shape
    return (examples, *(value.shape[1:] if value.shape[:1] == (1,) else value.shape))


@dataclass(frozen=True, eq=False)
class Trace:
    """A model's steps, with its inputs."""

    steps: Sequence[Step]
    feeds: Sequence[ModelInput]
    keep: Sequence[str] = ()

    def __post_init__(self) -> None:
        known = {feed.value for feed in self.feeds}
        for step in self.steps:
            for value in step.reads:
                if value.data is None and value not in known:
                    raise InputError(f"{step.layer.name} reads {value.name!r}, which nothing makes")
            known.add(step.layer.output)

    @property
    def examples(self) -> int:
        return max((feed.examples for feed in self.feeds), default=1)

    def entries(self) -> Iterator[Entry[Header]]:
        """All tensors that it can write, in order. Parameters and constants are Readers."""
        for step in self.steps:
            name, output = step.layer.name, step.layer.output
            shape = traced_shape(output, self.examples)
            yield output.entry(name, shape)
            if isinstance(step, WeightedStep) and "accumulators" in self.keep:
                yield Entry(f"{name}.accumulators", Header(step.op.accumulator, shape))
            if isinstance(step, WeightedStep) and "constants" in self.keep:
                yield from step.constants()

    def check_support(self, stream: Stream) -> None:
        for step in self.steps:
            if isinstance(step, WeightedStep):
                stream.kernel(step.op)

    def run(self, stream: Stream, writers: Mapping[str, Entry[Writer]]) -> None:
        """Fill the writers, which may be for any of `entries`."""
        for entry in self.entries():
            if out := writers.get(entry.name):
                for name, parameter in entry.parameters.items():
                    copy(cast(Reader, parameter), out.parameters.get(name))
                if isinstance(entry.values, Reader):
                    copy(entry.values, out.values)
        if any(out.values.sequential for out in writers.values()):
            stream = stream.branch(threads=1)
        largest = max(step.layer.output.size for step in self.steps)
        together = max(1, 4 * stream.chunk_values // largest)
        parts = cut(range(self.examples), min(together, -(-self.examples // stream.threads)))
        stream.each(parts, lambda part: self._run_part(stream, part, writers))

    def _run_part(self, stream: Stream, part: range, writers: Mapping[str, Entry[Writer]]) -> None:
        def write(name: str, array: NDArray) -> None:
            if name in writers:
                whole = np.broadcast_to(array, (len(part), *array.shape[1:]))
                writers[name].values.write(part.start * array[0].size, whole.ravel())

        known = {f.value: f.read(part if f.examples > 1 else range(1)) for f in self.feeds}
        last_reader = {value: step for step in self.steps for value in step.reads}
        for step in self.steps:
            name, output = step.layer.name, step.layer.output
            known[output] = step.run(stream, known)
            write(name, known[output])
            if isinstance(step, WeightedStep) and f"{name}.accumulators" in writers:
                write(f"{name}.accumulators", step.accumulators(stream, known))
            for value in step.reads:
                if last_reader[value] is step:
                    known.pop(value, None)
        stream.advance(len(part))
