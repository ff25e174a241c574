"""A model as llama-quantize sees it, from its keys and its tensors' names and shapes."""

from __future__ import annotations

import re
from collections import Counter

from qtool.formats.base import Input
from qtool.formats.gguf import GgufInput
from qtool.formats.gguf.keys import ARCHITECTURE, whole_number
from qtool.models.targets.llama_cpp import names
from qtool.models.targets.llama_cpp.mixes import type_in_mix
from qtool.types.dtype import DType, Shape

# With this many layers, llama.cpp takes a model of the architecture for one of "70B".
LAYERS_OF_70B = {"llama": 80, "llama-embed": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


def layer_of(name: str) -> int:
    """The N of `blk.N.`, or -1."""
    found = re.match(r"blk\.([0-9]{1,9})", name)
    return int(found[1]) if found else -1


def file_order(name: str) -> tuple[int, bytes]:
    return layer_of(name), name.encode(errors="surrogateescape")


def trimmed(shape: Shape) -> Shape:
    """The shape as ggml counts dimensions: without leading lengths of 1."""
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape


class LlamaCppModel:
    """All tensors of the input, so that a tensor's type never depends on which are selected."""

    def __init__(self, source: Input) -> None:
        self.shapes = {name: entry.values.shape for name, entry in source.entries.items()}
        self._keys = {}
        if isinstance(source, GgufInput):
            self.shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
            self._keys = source.keys
        key = self._keys.get(ARCHITECTURE)
        self.architecture = str(key.value) if key else ""
        self.layers = self._number("block_count", max(map(layer_of, self.shapes), default=-1) + 1)
        # Other programs keep models in GGUF too, such as diffusion models.
        self.is_for_llama_cpp = self.architecture == "clip" or self._number("block_count") > 0
        self.experts = self._number("expert_count")
        self._has_weights = any(name.endswith("weight") for name in self.shapes)
        own = names.LEFT_ALONE_IN.get(self.architecture)
        self._left_alone = re.compile("|".join([*names.LEFT_ALONE, *filter(None, [own])]))

    def converts(self, name: str) -> bool:
        """Whether llama-quantize would convert this tensor. Outside a model, any name will do."""
        named = name.endswith("weight") or not (self.architecture or self._has_weights)
        return named and len(trimmed(self.shapes[name])) > 1 and not self._left_alone.search(name)

    def role(self, name: str) -> str:
        sensitive = names.SENSITIVE_IN.get(self.architecture)
        if sensitive and re.search(sensitive, name):
            return "sensitive"
        if name == names.HEAD or (name in names.EMBEDDINGS and names.HEAD not in self.shapes):
            return "head"
        found = (role for role, pattern in names.ROLES.items() if re.search(pattern, name))
        return next(found, "other")

    def types(self, mix: str, importance: bool) -> dict[str, DType]:
        """The type that the mix gives each tensor that it converts, before any fallback."""
        roles = {name: self.role(name) for name in sorted(self.shapes, key=file_order)}
        totals, seen, types = Counter(roles.values()), Counter[str](), {}
        for name in filter(self.converts, roles):
            role = roles[name]
            index, count = seen[role], totals[role]
            seen[role] += 1
            if role == "down":  # with experts, a layer can have several
                count = self.layers
                index = layer_of(name) if self.experts > 1 else index
            types[name] = type_in_mix(mix, role, self.facts(index, count, importance))
        return types

    def facts(self, index: int, count: int, importance: bool) -> set[str]:
        """What the mixes' rules ask about, for tensor `index` of the `count` that have its role."""
        heads = self._number("attention.head_count")
        shared_heads = self._number("attention.head_count_kv", heads)
        eighth = count // 8
        large = LAYERS_OF_70B.get(self.architecture) == self.layers
        if self.architecture.startswith("llama"):  # with as many of each, it is the 65B model
            large = large and heads != shared_heads
        facts = {
            "first-two": index < 2,
            "first-four": index < 4,
            "first-eighth": index < eighth,
            "first-sixteenth": index < count // 16,
            # The first and the last eighth, and every third tensor between.
            "more-bits": index < eighth or index >= 7 * count // 8 or (index - eighth) % 3 == 2,
            "grouped": 0 < 4 * shared_heads <= heads,
            "eight-experts": self.experts == 8,
            "falcon": self.architecture == "falcon",
            "70b": large,
            "importance": importance,
            "no-importance": not importance,
        }
        return {fact for fact, holds in facts.items() if holds}

    def _number(self, name: str, default: int = 0) -> int:
        return whole_number(self._keys, f"{self.architecture}.{name}", default)
