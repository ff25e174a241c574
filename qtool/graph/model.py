"""The neutral graph, which every reader makes and which knows no file format.

Images are [N, height, width, channels], also where the file has another order (`channels.py`). A
graph changes nothing in place: what a model remembers is a `State`, which one run reads and hands
on to the next.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qtool.errors import InputError
from qtool.formats.graph_file import Node as Node
from qtool.formats.graph_file import Value as Value
from qtool.types.dtype import NDArray


@dataclass(frozen=True, eq=False)
class Layer:
    """One operator in its place, with its operands by name.

    These options mean the same for every operator: `activation` is the lowest and highest real
    result, and `window` has an `Axis` down and one across, with the padding worked out. Each module
    of `operators/` states the others that it reads.
    """

    node: Node  # as the file has it
    operator: str  # the name of its record
    inputs: Mapping[str, Value]  # an optional operand may be absent
    outputs: tuple[Value, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    states: Mapping[str, Value] = field(default_factory=dict)  # the next values of these operands
    lacking: str | None = None  # why the reader could not put it into these terms

    @property
    def index(self) -> int:
        return self.node.index

    @property
    def name(self) -> str:
        return self.node.label

    @property
    def x(self) -> Value:
        """Its main operand, whose type says which rules apply."""
        return self.input("x")

    @property
    def output(self) -> Value:
        if len(self.outputs) != 1:
            raise InputError(f"it has {len(self.outputs)} outputs, and needs one")
        return self.outputs[0]

    @property
    def results(self) -> tuple[Value, ...]:
        """All that it computes: its outputs, and then its states."""
        return (*self.outputs, *self.states.values())

    @property
    def named_outputs(self) -> dict[str, Value]:
        """Its outputs by their names in a trace: `003_split`, `003_split.1`, and so on."""
        return {f"{self.name}.{i}" if i else self.name: v for i, v in enumerate(self.outputs)}

    def input(self, name: str) -> Value:
        if name not in self.inputs:
            raise InputError(f"its input {name!r} is missing")
        return self.inputs[name]


class State(NamedTuple):
    """`before` holds `initial` in the first run, and then what `after` held in the last one."""

    before: Value
    after: Value
    initial: NDArray


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's layers, in the order in which they run."""

    layers: tuple[Layer, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    states: tuple[State, ...] = ()
    runtime: str = "tflite"  # the one that counts unless the user names another
    notices: tuple[str, ...] = ()  # where that runtime may give other results
