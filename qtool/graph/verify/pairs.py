"""Finds each layer of a quantized model in the float model that it was made from.

Names and positions differ between the two, so the search follows the data: a layer is the float
node of the same operator that reads the same tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from qtool.errors import InputError
from qtool.formats.graph_file import StoredGraph
from qtool.graph.model import Node, Value
from qtool.types.dtype import NDArray

# These keep all values in their order, so either model may have one where the other has none.
TRANSPARENT = {"quantize", "dequantize", "identity", "dropout", "reshape", "flatten", "squeeze"}
TRANSPARENT |= {"unsqueeze", "expand_dims"}
CLAMPS = {"relu", "relu6", "clip"}  # a quantizer leaves their work to the range of the codes
LEAST_LIKENESS = 0.5  # of the weights of a model's typical layer


class OtherNetwork(InputError):
    """The two models do not compute the same."""


@dataclass(frozen=True, eq=False)
class Pair:
    """A quantized layer and its part of the float model. The keys are the float model's tensors."""

    name: str
    node: Node | None  # of the quantized model; None for an input that is given as codes
    nodes: Sequence[Node]  # of the float model; none for a mere conversion
    outputs: Mapping[Value, Value]  # those that the quantized model holds as codes
    constants: Mapping[Value, Value] = field(default_factory=dict)
    keeps_scale: bool = False  # whether its inputs are codes of the same scale as its output

    @property
    def inputs(self) -> list[Value]:
        return list(dict.fromkeys(_operands(self.nodes[0]))) if self.nodes else []

    @property
    def results(self) -> Sequence[Value]:
        return self.nodes[-1].outputs if self.nodes else list(self.outputs)


def real_values(constant: Value) -> NDArray:
    stored = constant.constant().values()
    return constant.real(stored) if constant.scales.size else stored


class Pairing:
    """`pairs` has the layers that round anything, and `twins` each tensor's float original."""

    def __init__(self, original: StoredGraph, quantized: StoredGraph) -> None:
        self.pairs: list[Pair] = []
        self.twins: dict[Value, Value] = {}
        self._original, self._quantized = original, quantized
        self._roots: dict[Value, Value] = {}  # what a float tensor is a new shape of
        self._readers: dict[Value, list[Node]] = defaultdict(list)  # by the root of what they read
        self._rounded_as: dict[Value, Value] = {}  # the codes that a quantized model's tensor holds
        self._likeness: list[float] = []
        self._taken: set[Node] = set()
        for node in original.nodes:
            if node.operator in TRANSPARENT and _operands(node):
                self._roots[node.outputs[0]] = self._root(_operands(node)[0])
            else:
                for root in {self._root(value) for value in _operands(node)}:
                    self._readers[root].append(node)
        self._pair_inputs()
        for node in quantized.nodes:
            if _operands(node) and node.operator != "shape":
                (self._follow if node.operator in TRANSPARENT else self._pair)(node)
        self.outputs = {self._output_for(value): value for value in quantized.outputs}
        if len(self.outputs) != len(original.outputs):
            raise OtherNetwork(f"they have {len(original.outputs)} and {len(self.outputs)} outputs")
        if self._likeness and np.median(self._likeness) < LEAST_LIKENESS:
            raise OtherNetwork("their layers agree, but their weights are unrelated")

    def _root(self, value: Value) -> Value:
        return self._roots.get(value, value)

    def _pair_inputs(self) -> None:
        """Inputs go by their names if those agree, and else by their order."""
        originals, inputs = self._original.inputs, self._quantized.inputs
        by_name = {value.name: value for value in originals}
        if by_name.keys() == {value.name for value in inputs}:
            originals = tuple(by_name[value.name] for value in inputs)
        shapes = [[list(value.shape) for value in values] for values in (originals, inputs)]
        if shapes[0] != shapes[1]:
            raise OtherNetwork(
                f"their inputs are {str(shapes[0])[1:-1]} and {str(shapes[1])[1:-1]}"
            )
        for original, value in zip(originals, inputs, strict=True):
            self.twins[value] = original
            if value.scales.size:
                self._rounded_as[value] = value
                self.pairs.append(Pair("input", None, (), {original: value}))

    def _follow(self, node: Node) -> None:
        """Pass a conversion or a new shape. It is a layer if it rounds to another scale."""
        x, y = _operands(node)[0], node.outputs[0]
        self.twins[y], earlier = self._twin(x, node), self._rounded_as.get(x)
        if y.scales.size and not (earlier and earlier.has_parameters_of(y)):
            self._rounded_as[y] = y
            self.pairs.append(Pair(node.label, node, (), {self.twins[y]: y}))
        elif earlier:
            self._rounded_as[y] = earlier

    def _pair(self, node: Node) -> None:
        roots = [self._root(self._twin(value, node)) for value in _operands(node)]
        fitting = [
            other
            for other in self._readers[roots[0]]
            if other not in self._taken and self._fits(node, other, roots)
        ]
        if not fitting:
            shape = list(node.outputs[0].shape)
            raise OtherNetwork(f"the float one has nothing like {node.label}, which gives {shape}")
        likeness, found = max(((_likeness(node, f), f) for f in fitting), key=lambda p: p[0] or 0)
        self._likeness += [] if likeness is None else [likeness]
        nodes = [found, *self._dropped_clamp(node, found)]
        self._taken.update(nodes)
        twins = dict(zip(node.outputs, nodes[-1].outputs, strict=True))
        self.twins |= twins
        outputs = {twin: value for value, twin in twins.items() if value.scales.size}
        self._rounded_as |= {value: value for value in outputs.values()}
        constants = {
            twin: value
            for twin, value in _constants(node, found).items()
            if value.scales.size or not np.array_equal(real_values(value), real_values(twin))
        }
        given = (self._rounded_as.get(value) for value in _operands(node))
        keeps_scale = not constants and all(
            codes and codes.has_parameters_of(node.outputs[0]) for codes in given
        )
        if outputs or constants:
            self.pairs.append(Pair(node.label, node, nodes, outputs, constants, keeps_scale))

    def _twin(self, value: Value, reader: Node) -> Value:
        if value not in self.twins:
            raise OtherNetwork(f"the float one has nothing like the input of {reader.label}")
        return self.twins[value]

    def _fits(self, node: Node, other: Node, roots: Sequence[Value]) -> bool:
        return (
            other.operator == node.operator
            and [self._root(value) for value in _operands(other)] in (roots, roots[::-1])
            and [value.size for value in other.outputs] == [value.size for value in node.outputs]
            and all(_sides(a) == _sides(b) for a, b in _constants(node, other).items())
        )

    def _dropped_clamp(self, node: Node, found: Node) -> list[Node]:
        """Return the clamp that follows in the float model, if the quantized one has none there."""
        readers = self._readers[found.outputs[0]]
        if len(readers) != 1 or readers[0].operator not in CLAMPS:
            return []
        if found.outputs[0] not in readers[0].inputs or found.outputs[0] in self._original.outputs:
            return []
        reached = set(node.outputs)
        for later in self._quantized.nodes:
            if reached.intersection(later.inputs[:1]):
                if later.operator == readers[0].operator:
                    return []
                reached.update(later.outputs if later.operator in TRANSPARENT else ())
        return readers

    def _output_for(self, value: Value) -> Value:
        for output in self._original.outputs:
            if value in self.twins and self._root(output) is self._root(self.twins[value]):
                return output
        raise OtherNetwork(f"the float one does not end with {value.name!r}")


def _operands(node: Node) -> list[Value]:
    """Return the inputs that depend on the data: no constants, and no shapes."""
    first_only = node.operator in TRANSPARENT
    return [
        value
        for value in node.inputs[: 1 if first_only else None]
        if value and value.data is None and not _may_be_shape(value)
    ]


def _may_be_shape(value: Value) -> bool:
    return value.type_name == "int32" and len(value.shape) <= 1 and not value.scales.size


def _constants(node: Node, original: Node) -> dict[Value, Value]:
    """Return the float node's float constants, each with what the quantized node has there."""
    return {
        twin: value
        for twin, value in zip(original.inputs, node.inputs, strict=False)
        if twin and value and twin.data is not None and value.data is not None
        if twin.type_name == "float32" and (value.scales.size or value.dtype.is_float)
    }


def _sides(value: Value) -> list[int]:
    return [length for length in value.shape if length != 1]


def _likeness(node: Node, original: Node) -> float | None:
    """Return the cosine between the two nodes' weights, if they have any."""
    for twin, value in _constants(node, original).items():
        if len(_sides(twin)) > 1:
            a, b = real_values(twin).ravel(), real_values(value).ravel()
            lengths = float(np.linalg.norm(a) * np.linalg.norm(b))
            return float(a @ b) / lengths if lengths else None
    return None
