"""A model as llama-quantize sees it, from its keys and its tensors' names and shapes."""

from __future__ import annotations

import re
from collections import Counter

from qtool.errors import InputError
from qtool.formats.base import Input
from qtool.formats.gguf import GgufInput
from qtool.formats.gguf.keys import ARCHITECTURE, whole_number
from qtool.models.targets.llama_cpp import names
from qtool.models.targets.llama_cpp.mixes import Fact, type_in_mix
from qtool.models.targets.llama_cpp.names import MixRole
from qtool.types.dtype import DType, Shape

# With this many layers, llama.cpp takes a model of the architecture for one of "70B".
LAYERS_OF_70B = {"llama": 80, "llama-embed": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


def layer_of(name: str) -> int:
    """Return the N of `blk.N.`, or -1."""
    found = re.match(r"blk\.([0-9]{1,9})", name)
    return int(found[1]) if found else -1


def file_order(name: str) -> tuple[int, bytes]:
    return layer_of(name), name.encode(errors="surrogateescape")


def trimmed(shape: Shape) -> Shape:
    """Return the shape as ggml counts dimensions: without leading lengths of 1."""
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape


class LlamaCppModel:
    """All tensors of the input, so that a tensor's type never depends on which are selected."""

    def __init__(self, source: Input) -> None:
        self.shapes = {name: entry.values.shape for name, entry in source.entries.items()}
        self.source, self._keys = source, {}
        if isinstance(source, GgufInput):
            self.shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
            self._keys = source.keys
        self.architecture, self.kind = self.text(ARCHITECTURE), self.text("general.type")
        self.layers = self._number("block_count", max(map(layer_of, self.shapes), default=-1) + 1)
        # Other programs keep models in GGUF too, such as diffusion models.
        self.is_for_llama_cpp = self.architecture == "clip" or self._number("block_count") > 0
        self.experts = self._number("expert_count")
        self._has_weights = any(name.endswith("weight") for name in self.shapes)
        left_alone = list(names.LEFT_ALONE)
        if self.architecture in names.LEFT_ALONE_IN:
            left_alone.append(names.LEFT_ALONE_IN[self.architecture])
        if self.architecture and not self.is_for_llama_cpp:
            left_alone += names.LEFT_ALONE_ELSEWHERE
        self._left_alone = re.compile("|".join(left_alone))

    def converts(self, name: str) -> bool:
        """Say whether llama-quantize converts this tensor. Outside a model, any name will do."""
        if self.kind in names.NO_MODELS:
            raise InputError(f"{self.source.label} is {names.NO_MODELS[self.kind]}")
        named = name.endswith("weight") or not (self.architecture or self._has_weights)
        return named and len(trimmed(self.shapes[name])) > 1 and not self._left_alone.search(name)

    def role(self, name: str) -> MixRole:
        sensitive = names.SENSITIVE_IN.get(self.architecture)
        if sensitive and re.search(sensitive, name):
            return MixRole.SENSITIVE
        if name == names.HEAD:
            return MixRole.HEAD
        if name in names.EMBEDDINGS:
            return MixRole.EMBEDDING if names.HEAD in self.shapes else MixRole.HEAD
        found = (role for role, pattern in names.ROLES.items() if re.search(pattern, name))
        return next(found, MixRole.OTHER)

    def types(self, mix: str, importance: bool) -> dict[str, DType]:
        """Return the type that the mix gives each tensor that it converts, before any fallback."""
        roles = {name: self.role(name) for name in sorted(self.shapes, key=file_order)}
        totals, earlier, types = Counter(roles.values()), Counter[MixRole](), {}
        for name in filter(self.converts, roles):
            role = roles[name]
            index, count = earlier[role], totals[role]
            if role in (MixRole.UP, MixRole.GATE, MixRole.DOWN):
                count = self.layers
                if self.experts > 1:  # a layer can then have several
                    index = layer_of(name)
            facts = self.facts(self.shapes[name], index, count, earlier[role])
            facts |= Fact.IMPORTANCE if importance else Fact.NO_IMPORTANCE
            types[name] = type_in_mix(mix, role, facts)
            earlier[role] += 1
        return types

    def facts(self, shape: Shape, index: int, count: int, earlier: int) -> Fact:
        """Return what holds for number `index` of `count`, with `earlier` of its role before it."""
        heads = self._number("attention.head_count")
        shared_heads = self._number("attention.head_count_kv", heads)
        eighth = count // 8
        in_middle = eighth <= index < 7 * count // 8
        large = LAYERS_OF_70B.get(self.architecture) == self.layers
        if self.architecture.startswith("llama"):  # with as many of each, it is the 65B model
            large = large and heads != shared_heads
        facts = {
            Fact.FIRST_TWO: index < 2,
            Fact.FIRST_FOUR: index < 4,
            Fact.FIRST_EIGHTH: index < eighth,
            Fact.FIRST_EIGHTH_IN_FILE: earlier < eighth,
            Fact.FIRST_SIXTEENTH: index < count // 16,
            Fact.MIDDLE: in_middle,
            Fact.MORE_BITS: not in_middle or (index - eighth) % 3 == 2,
            Fact.STACKED: len(shape) > 2 and shape[-3] > 1,
            Fact.ODD_ROWS: shape[-1] % 256 != 0,
            Fact.GROUPED: 0 < 4 * shared_heads <= heads,
            Fact.FOUR_EXPERTS_OR_MORE: self.experts >= 4,
            Fact.EIGHT_EXPERTS: self.experts == 8,
            Fact.FALCON: self.architecture == "falcon",
            Fact.LIKE_70B: large,
        }
        return Fact(sum(fact.value for fact, holds in facts.items() if holds))

    def text(self, name: str) -> str:
        """Return the value of a key as text, which is empty if the model lacks the key."""
        return str(self._keys[name].value) if name in self._keys else ""

    def _number(self, name: str, default: int = 0) -> int:
        return whole_number(self._keys, f"{self.architecture}.{name}", default)
