"""What a checkpoint's config and tensor names say about its model."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter
from functools import cached_property
from typing import Any

from qtool.arrays import Entry, Header
from qtool.formats import limits
from qtool.formats.base import Input
from qtool.layouts import CONFIG
from qtool.types.dtype import DType
from qtool.types.table import FLOAT32, SCALE_TYPES, WIDE_FLOATS

WEIGHT = ".weight"
QUANTIZATION = "quantization_config"
DTYPE_KEYS = ("dtype", "torch_dtype")
FLOAT_NAMES = [row.name for row in WIDE_FLOATS]

# A matrix is known by the last part of its module's name, since a checkpoint names no classes.
_EMBEDDING = re.compile(r".*(embed|_emb$|norm).*|wte|wpe|shared|relative_attention_bias")
_HEAD = re.compile(r"lm_head|embed_out|output|head|classifier|score|decoder|qa_outputs")
_ROUTER = re.compile(r"(.*\.)?(gate|router|shared_expert_gate|router\.\w+|gate\.\w+)")
# vLLM fuses each of these sets into one matrix.
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# These keep their projections as K x N, in a class of their own.
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


class Model:
    def __init__(self, source: Input) -> None:
        self.source = source
        where = os.path.join(source.label, CONFIG)
        self.config: dict[str, Any] = limits.json_object(source.read_file(CONFIG) or b"", where)

    @property
    def compression(self) -> dict[str, Any] | None:
        """The quantization config, if it is one of compressed-tensors that holds codes."""
        found = self.config.get(QUANTIZATION)
        ours = isinstance(found, dict) and found.get("quant_method") == "compressed-tensors"
        return found if ours else None

    @property
    def dtype(self) -> DType:
        """The type in which transformers loads the model: the config's, or else its weights'."""
        for key in DTYPE_KEYS:
            for row in SCALE_TYPES:
                if self.config.get(key) == row.name:
                    return row
        held = Counter(entry.values.dtype for entry in self.source.entries.values())
        return max(SCALE_TYPES, key=held.__getitem__) if held else FLOAT32

    @cached_property
    def common_width(self) -> int:
        """The greatest block size that divides the rows of all linear layers."""
        entries = self.source.entries.values()
        return math.gcd(*(e.values.shape[1] for e in entries if self.role(e) == "linear layer"))

    def role(self, entry: Entry[Header]) -> str:
        """Linear layer, head, router, embedding, or other."""
        if not entry.name.endswith(WEIGHT) or len(entry.values.shape) != 2:
            return "other"
        module = entry.name.removesuffix(WEIGHT)
        last = module.rpartition(".")[2]
        if _HEAD.fullmatch(last) and not re.search(r"\.\d+\.", module):
            return "head"
        if _EMBEDDING.fullmatch(last):
            return "embedding"
        return "router" if _ROUTER.fullmatch(module) else "linear layer"

    def config_file(self, quantization: object, dtype: DType | None = None) -> dict[str, bytes]:
        """config.json with this quantization config, or with none."""
        config = {key: value for key, value in self.config.items() if key != QUANTIZATION}
        if isinstance(text := config.get("text_config"), dict):
            config["text_config"] = {key: text[key] for key in text if key != QUANTIZATION}
        if dtype:
            keys = [key for key in DTYPE_KEYS if key in config] or DTYPE_KEYS
            config = _retyped(config, dtype) if dtype is not self.dtype else config
            config |= dict.fromkeys(keys, dtype.name)
        if quantization:
            config[QUANTIZATION] = quantization
        return {CONFIG: f"{json.dumps(config, indent=2)}\n".encode()}


def _retyped(config: dict[str, Any], dtype: DType) -> dict[str, Any]:
    """The config with this type in each of its parts, such as `text_config`, that states one."""
    retyped = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            retyped[key] = _retyped(value, dtype)
        elif key in DTYPE_KEYS and value in FLOAT_NAMES:
            retyped[key] = dtype.name
    return retyped


def fused_set(name: str) -> list[str]:
    """The weights that are fused with this one, itself included."""
    parent, dot, last = name.removesuffix(WEIGHT).rpartition(".")
    members = next((names for names in FUSED if last in names), (last,))
    return [f"{parent}{dot}{member}{WEIGHT}" for member in members]
