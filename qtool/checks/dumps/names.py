"""Says which tensor of a graph a dump's name, or a heading in a log, stands for."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

import numpy as np

from qtool.errors import InputError
from qtool.formats.base import listed
from qtool.graph.constants import constants_of
from qtool.graph.model import Graph, Layer, Value
from qtool.graph.step import Step, WeightedStep

ACCUMULATORS, INPUT = "accumulators", "input"
# An index comes first, or after a word: 3.hex, 003_add, layer3_out.
_INDEX = re.compile(r"(?:(?:layer|op|node|out|output|dump|l)_?)*(\d+)(?:_|$)(.*)")
_INDEX_IN_HEADING = re.compile(r"(?:^|_)(?:layer|op|operator|node)_?(\d+)(?:_|$)(.*)")
_END_OF_MODEL = re.compile(r"(?:model_)?(input|in|output)(?:_tensor)?_?(\d*)")
# What test benches call a layer's other tensors.
_PARTS = {
    "acc": ACCUMULATORS, "accum": ACCUMULATORS, "accumulator": ACCUMULATORS, "in": INPUT,
    "weight": "weights", "biases": "bias", "mult": "multiplier", "multipliers": "multiplier",
    "shifts": "shift",
}  # fmt: skip
_NO_OUTPUT = {*_PARTS, *_PARTS.values(), "offset", "scale"}


class Target(NamedTuple):
    """What a dump is held against."""

    name: str  # as `trace` writes it
    value: Value  # a tensor of the graph, or one that stands for a part of a layer
    layer: Layer | None = None  # None for an input of the model
    part: str | None = None  # ACCUMULATORS, INPUT or a constant's name; None for a result

    @property
    def is_constant(self) -> bool:
        return self.part not in (None, ACCUMULATORS, INPUT)


class Names:
    """The names of a graph's tensors. Punctuation and letter case do not count."""

    def __init__(self, graph: Graph, steps: Mapping[Layer, Step]) -> None:
        self.graph, self._steps = graph, steps
        self._by_index = {layer.index: layer for layer in graph.layers if layer.outputs}
        self.of: dict[Value, Target] = {}
        for position, value in enumerate(graph.inputs):
            self.of[value] = Target(f"{INPUT}.{position}" if position else INPUT, value)
        for layer in graph.layers:
            states = {f"{layer.name}.{name}": value for name, value in layer.states.items()}
            for name, value in (states | layer.named_outputs).items():
                self.of[value] = Target(name, value, layer)
        self._traced = {plain(t.name): t for t in self.of.values() if t.layer}
        uses = Counter(plain(value.name) for value in self.of)
        self._own = {f"tensor_{value.index}": target for value, target in self.of.items()}
        nodes = [(plain(n), layer) for layer in graph.layers for n in layer.node.other_names]
        counts = Counter(name for name, _ in nodes)
        self._own |= {name: self.of[layer.outputs[0]] for name, layer in nodes if counts[name] == 1}
        self._own |= {plain(v.name): t for v, t in self.of.items() if uses[plain(v.name)] == 1}
        self._own |= {value.name: target for value, target in self.of.items()}
        self.parts_of = cache(self._find_parts)

    def whole(self, name: str) -> Target | None:
        """Return the tensor that has this very name, in the model or in a trace."""
        found = self._traced.get(plain(name)) or self._own.get(name) or self._own.get(plain(name))
        layer, _, part = name.partition(".")
        owner = self._traced.get(plain(layer))
        return found or (owner and owner.layer and self.parts_of(owner.layer).get(part)) or None

    def matching(self, globs: Sequence[str]) -> list[Target]:
        """Return the layers' outputs that these patterns match, or else their other tensors."""
        found = []
        for glob in globs:
            parts = (t for layer in self.graph.layers for t in self.parts_of(layer).values())
            outputs = [t for t in self.of.values() if fnmatchcase(t.name, glob)]
            matched = outputs or [target for target in parts if fnmatchcase(target.name, glob)]
            if not matched:
                names = listed(target.name for target in self.of.values())
                raise InputError(f"--tensor {glob!r} matches none of {names}")
            found += matched
        return list(dict.fromkeys(found))

    def end_of_model(self, name: str) -> tuple[tuple[Value, ...], int] | None:
        """For a name such as `output_0`, return the model's outputs or inputs, and the number."""
        if found := _END_OF_MODEL.fullmatch(plain(name)):
            ends = self.graph.outputs if found[1] == "output" else self.graph.inputs
            return ends, int(found[2] or 0)
        return None

    def has_index(self, name: str) -> bool:
        return bool(_INDEX.match(plain(name)))

    def by_index(self, name: str, first: int) -> Target | None:
        """Return what a name stands for that starts with an index. Layers count from `first`."""
        found = _INDEX.match(plain(name))
        layer = self._by_index.get(int(found[1]) - first) if found else None
        if not (found and layer):
            return None
        words = found[2].split("_")
        if not _NO_OUTPUT.intersection(words) and "clamp" not in words:
            return self.of[layer.outputs[0]]
        parts = self.parts_of(layer)
        tails = ("_".join(words[start:]) for start in range(len(words)))
        named = [_PARTS.get(word, word) for word in (*tails, *words[:1])]
        return next((parts[name] for name in named if name in parts), None)

    def in_heading(self, line: str) -> str | None:
        """Return the name that a line of a log gives to the values after it, if it gives one."""
        text = plain(line)
        if found := re.search(r"(?<![\w.])\d{3,}_[a-z]\w*(\.\w+)?", line):
            return found[0]
        if found := _INDEX_IN_HEADING.search(text):
            words = [word for word in found[2].split("_") if word.isalpha()]
            is_part = words and words[-1] in _NO_OUTPUT and not {"out", "output"} & {*words}
            return f"layer_{found[1]}_{words[-1]}" if is_part else f"layer_{found[1]}"
        own = [name for name in self._own if f"_{name}_" in f"_{text}_" and not name.isdecimal()]
        end = re.search(r"(?i)\b(input|output)(?:[ _]?(\d+)\b)?", line)
        if own and not (end and max(own, key=len) in ("input", "output")):
            return max(own, key=len)
        return end and f"{end[1].lower()}_{end[2] or 0}"

    def _find_parts(self, layer: Layer) -> dict[str, Target]:
        """Return the layer's main input, its accumulators and its constants, by name."""
        if (step := self._steps.get(layer)) is None:
            return {}
        values = {INPUT: layer.x} if layer.x in step.reads and layer.x.data is None else {}
        bare = replace(layer.outputs[0], scales=np.zeros(0, np.float32), offsets=np.zeros(0, int))
        if isinstance(step, WeightedStep):
            values[ACCUMULATORS] = replace(bare, type_name=step.op.accumulator.name)
        for entry in constants_of(step):
            dtype, shape = entry.values.dtype, entry.values.shape
            values[entry.name.partition(".")[2]] = replace(
                bare, type_name=dtype.name, shape=shape, stored=None
            )
        return {
            part: Target(f"{layer.name}.{part}", value, layer, part)
            for part, value in values.items()
        }


def plain(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.lower()))
