"""What the files of graphs share: tensors and nodes as a file states them, in its own terms.

`qtool/graph` turns these records into the neutral graph that `trace` runs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qtool.arrays import Entry, Header, Memory, Reader
from qtool.errors import InputError
from qtool.formats.base import FileInput, Opaque
from qtool.storage.input_file import InputFile
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.grid import PER_TENSOR, Granularity
from qtool.types.table import FLOAT32, TYPES, offset_dtype


@dataclass(frozen=True, eq=False)
class Value:
    """One of a model's tensors: an input, a constant, or what a layer computes."""

    index: int
    name: str  # the model's own, with `#INDEX` after it if it is empty or not unique
    type_name: str
    shape: Shape
    scales: NDArray  # float32: none, one, or one for each index of `axis`
    offsets: NDArray  # int64, as many
    axis: int | None
    data: NDArray | None  # a constant's bytes
    unreadable: str | None = None  # what it is, if it is no plain array of numbers
    is_variable: bool = False  # whether it keeps its values from one input to the next
    stored: Value | None = None  # of an image that the file has channels first: as it is there

    @property
    def in_file(self) -> Value:
        return self.stored or self

    @property
    def dtype(self) -> DType:
        if self.unreadable:
            raise InputError(f"{self.name!r} is {self.unreadable}, which qtool does not read")
        return TYPES[self.type_name]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def scale(self) -> np.float32:
        """Its one scale. Like `offset`, this refuses a tensor that has none, or several."""
        if self.scales.size != 1:
            raise InputError(f"{self.name!r} has {self.scales.size} scales, and needs one")
        if not 0 < self.scales[0] < np.inf:
            raise InputError(f"{self.name!r} has the scale {self.scales[0]}")
        return np.float32(self.scales[0])

    @property
    def offset(self) -> int:
        if self.offsets.size != 1:
            raise InputError(f"{self.name!r} has {self.offsets.size} offsets, and needs one")
        return int(self.offsets[0])

    def has_parameters_of(self, other: Value) -> bool:
        pairs = (self.scales, other.scales), (self.offsets, other.offsets)
        return all(np.array_equal(own, others) for own, others in pairs)

    def spread(self, parameter: NDArray) -> NDArray:
        """Return its scales or offsets in a shape that broadcasts against its values."""
        after = 0 if self.axis is None else len(self.shape) - 1 - self.axis
        return parameter.reshape(() if self.axis is None else (-1, *[1] * after))

    def real(self, codes: NDArray) -> NDArray:
        """Return the float32 numbers that these codes of it stand for."""
        steps = (codes - self.spread(self.offsets)).astype(np.float32)
        return np.asarray(steps * self.spread(self.scales))

    def constant(self) -> Memory:
        if self.data is None:
            raise InputError(f"{self.name!r} is computed, and must be a constant")
        return Memory(self.dtype, self.shape, self.data.view(self.dtype.storage))

    def entry(self, name: str, shape: Shape | None = None) -> Entry[Header]:
        """Return this tensor's header under another name or shape. Its parameters are Readers."""
        header = Header(self.dtype, self.shape if shape is None else shape)
        if self.axis is None:
            return Entry(name, header, PER_TENSOR, self.parameters())
        axis = self.axis + len(header.shape) - len(self.shape)
        return Entry(name, header, Granularity(axis=axis), self.parameters())

    def parameters(self) -> dict[str, Reader]:
        """Return the scale and offset, if qtool takes this type as codes, which int64 is not."""
        if not (self.scales.size and self.dtype.quantized):
            return {}
        shape = () if self.axis is None else (-1,)
        return {
            "scale": Memory.of(self.scales.reshape(shape), FLOAT32),
            "offset": Memory.of(self.offsets.reshape(shape), offset_dtype(self.dtype)),
        }


@dataclass(frozen=True, eq=False)
class Node:
    """One operator of a file, with the file's own names for it and for its options."""

    index: int
    name: str  # the model's own
    operator: str  # in lower case, or a custom operator's own name
    inputs: tuple[Value | None, ...]  # None where an optional one is left out
    outputs: tuple[Value, ...]
    options: Mapping[str, Any]
    custom: bool = False
    intermediates: tuple[Value, ...] = ()  # they give the scales of results inside it
    unreadable: str | None = None  # a part of it that qtool does not know
    other_names: tuple[str, ...] = ()  # what else tools call its first output

    @property
    def label(self) -> str:
        """Its name in a trace, such as `003_add`."""
        return f"{self.index:03}_{'custom' if self.custom else self.operator}"


@dataclass(frozen=True, eq=False)
class StoredGraph:
    """A graph of a file. The main one lists the others, which its nodes may call."""

    values: tuple[Value, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    others: tuple[StoredGraph, ...] = ()


class GraphInput(FileInput):
    """A model's file as a container of its constants."""

    def __init__(self, file: InputFile, suffix: str, model: StoredGraph) -> None:
        super().__init__(file, suffix, container=True)
        self.model = model
        constants = [value for value in self.model.values if value.data is not None]
        self.others = {value.name: value.unreadable for value in constants if value.unreadable}
        self.entries = {
            v.name: Entry(v.name, v.constant(), v.entry(v.name).granularity, v.parameters())
            for v in constants
            if not v.unreadable
        }

    @cached_property
    def _by_name(self) -> dict[str, Value]:
        return {value.name: value for value in self.model.values}

    def pick(self, name: str) -> None:
        is_stored = name in self.entries or name in self.others
        if not is_stored and name in self._by_name and self._by_name[name].data is None:
            raise InputError(
                f"{self.label} stores no values for {name!r}, which depends on the model's input: "
                "qtool trace computes every layer"
            )
        super().pick(name)

    def opaque(self, name: str) -> Opaque:
        value = self._by_name[name]
        pieces = [] if value.data is None else [value.data.tobytes()]
        return Opaque(f"{value.unreadable} {list(value.shape)}", pieces)

    def described_model(self) -> dict[str, Any]:
        return {
            "inputs": list(map(_described_value, self.model.inputs)),
            "outputs": [value.name for value in self.model.outputs],
            "operators": list(map(_described_node, self.model.nodes)),
            "other_graphs": len(self.model.others),
        }

    def missing_from(self, suffix: str) -> list[str]:
        graphs = ["the tensors of its other graphs"] if self.model.others else []
        return ["its operators", *graphs, *super().missing_from(suffix)]


def _described_node(node: Node) -> dict[str, Any]:
    return {
        "name": node.label,
        "operator": node.operator,
        "inputs": [value and value.name for value in node.inputs],
        "outputs": list(map(_described_value, node.outputs)),
        "options": dict(node.options),
    }


def _described_value(value: Value) -> dict[str, Any]:
    scale, offset = value.scales.tolist(), value.offsets.tolist()
    return {
        "name": value.name,
        "shape": list(value.shape),
        "dtype": value.type_name,
        "scale": scale[0] if len(scale) == 1 else scale or None,
        "offset": offset[0] if len(offset) == 1 else offset or None,
    }
