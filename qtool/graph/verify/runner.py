"""What `verify` needs of the runtime that runs a format's models."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from qtool.errors import InputError
from qtool.formats.graph_file import GraphInput
from qtool.graph.model import Node, Value
from qtool.types.dtype import NDArray

# It takes one example's inputs and gives its outputs. Any thread may call it.
Program = Callable[[Sequence[NDArray]], Sequence[NDArray]]


class Part(NamedTuple):
    """Some nodes of a model, as a model of their own."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    constants: Mapping[Value, NDArray]  # these take the place of the model's own

    @property
    def values(self) -> list[Value]:
        used = (value for node in self.nodes for value in (*node.inputs, *node.outputs))
        return list(dict.fromkeys(filter(None, used)))

    def array_of(self, constant: Value) -> NDArray:
        if constant in self.constants:
            return self.constants[constant]
        return constant.constant().values()


class Runner:
    name: str  # of the runtime, with its version
    channels_first = False  # whether its format's images are [N, C, H, W]

    def __init__(self, source: GraphInput) -> None:
        self.source = source

    def whole(self) -> Program:
        """Load the file as it is."""
        raise NotImplementedError

    def part(self, part: Part) -> Program:
        raise NotImplementedError

    def save_simplified(self, path: str) -> bool:
        """Write the model as the runtime's quantizer prepares it, if that can differ. Say if so."""
        return False

    @contextmanager
    def refusals(self) -> Iterator[None]:
        """Turn the runtime's exceptions, which have no common class, into one error."""
        try:
            yield
        except Exception as error:
            reason = " ".join(str(error).split())
            raise InputError(f"{self.name} cannot run {self.source.label}: {reason}") from error
