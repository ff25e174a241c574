"""A graph as a right chip runs it: its steps, its inputs, and all tensors of one example."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from qtool.errors import InputError
from qtool.graph.inputs import ModelInput
from qtool.graph.model import Graph, Layer, Value
from qtool.graph.operators import prepare
from qtool.graph.trace import Trace, prepare_all
from qtool.ops.runtimes import Runtime
from qtool.run.stream import Stream
from qtool.types.dtype import NDArray


class Reference:
    """`steps` has the layers that qtool can compute under the runtime."""

    def __init__(self, graph: Graph, feeds: Sequence[ModelInput], runtime: Runtime) -> None:
        self.graph, self.runtime = graph, runtime
        self.feeds = {feed.value: feed for feed in feeds}
        self._trace = Trace(prepare_all(graph, runtime, globs=[""]), feeds)  # no layer must run
        self.steps = {step.layer: step for step in self._trace.prepared.steps}
        self.examples = self._trace.examples
        self.example = lru_cache(2)(self._example)

    def start(self, stream: Stream) -> None:
        """Work out what the model's states hold before each example."""
        self.stream, self.states = stream, self._trace.state_history(stream)

    def given(self, value: Value, part: range) -> NDArray:
        """Return an input or a state of the model, for these examples."""
        if value in self.states:
            return self.states[value][part.start : part.stop]
        feed = self.feeds[value]
        return feed.read(part if feed.examples > 1 else range(1))

    def lacking(self, layer: Layer) -> str:
        """Say why a layer has no step."""
        try:
            prepare(layer, self.runtime)
        except InputError as error:
            return str(error).removeprefix(f"{layer.name}: ")
        return "it reads a tensor that nothing makes"

    def _example(self, index: int) -> dict[Value, NDArray]:
        """Return every tensor of this example that needs no layer that qtool lacks."""
        known = {v: self.given(v, range(index, index + 1)) for v in (*self.feeds, *self.states)}
        for step in self._trace.steps:
            if all(value in known or value.data is not None for value in step.reads):
                known |= step.run(self.stream, known)
        return known
