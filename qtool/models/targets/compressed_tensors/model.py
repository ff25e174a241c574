"""What a checkpoint's config and tensor names say about its model."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from functools import cache, cached_property
from typing import Any

from qtool.formats import limits
from qtool.formats.base import Input
from qtool.models.families import Family, family_of, renamed
from qtool.models.layouts import CONFIG
from qtool.types.dtype import DType
from qtool.types.table import FLOAT32, SCALE_TYPES, WIDE_FLOATS

WEIGHT = ".weight"
QUANTIZATION = "quantization_config"
DTYPE_KEYS = ("dtype", "torch_dtype")
FLOAT_NAMES = [row.name for row in WIDE_FLOATS]

# A matrix is known by the words of its module's name, since a checkpoint names no classes.
_EMBEDDING = re.compile(
    r".*(embed|_emb$|norm).*|w|[vw]te|wpe|shared|relative_attention_bias|bias_values|.*_eos_token"
)
_HEAD = re.compile(r"lm_head|embed_out|output|head|classifier|score|decoder|qa_outputs")
_ROUTER = re.compile(r"(.*\.)?(gate|router|shared_expert_gate|router\.\w+|gate\.\w+)")
# A vision or audio encoder, or the adapter between it and the language model.
TOWER = re.compile(
    r"(\w*_)?(vision|visual|image|video|audio|speech|patch|protein|projector|merger|resampler)(_\w*)?"
    r"|aligner|connector|mlp1|mlp_AR|perception|qformer|sam_model|vqmodel"
)
# One expert's projection, and all of a layer's experts in one tensor.
EXPERT = re.compile(r"(?P<experts>(.*\.)?experts)\.\d+\.\w+\.weight")
_EXPERT_NUMBER = re.compile(r"\bexperts\.\d+\.")
_STACKED = re.compile(r".*(experts\..*|(input|output)_linear\.weight)(?<!bias)")

# vLLM fuses each of these sets into one matrix. Some families lack some of the members.
FUSED = [
    tuple(members.split())
    for members in (
        "q_proj k_proj v_proj b_proj f_a_proj g_a_proj g_proj o_gate_proj output_gate_proj "
        "index_q_proj index_k_proj",
        "gate_proj up_proj",
        "gate_proj dense_h_to_4h",
        "w1 w3",
        "fc1 fc3",
        "q_a_proj kv_a_proj_with_mqa g_proj",
        "wq_a wkv",
        "wkv wgate",
        "wk weights_proj",
        "in_proj_qkv in_proj_z",
        "in_proj_b in_proj_a",
        "query key value",
        "q k v",
        "wq wk wv",
        "to_q to_k to_v",
        "wq_du wk_dv wv_dv wr_du",
        "query_net key_net value_net",
        "key_proj value_proj",
        "input_mix_weight_down block_inject_weight",
    )
]
_SETS_OF = {name: [each for each in FUSED if name in each] for members in FUSED for name in members}


def first_expert(name: str) -> str:
    """The same name in expert 0, which stands for all the experts of its layer."""
    return _EXPERT_NUMBER.sub("experts.0.", name)


class Checkpoint:
    def __init__(self, source: Input) -> None:
        self.source = source
        where = os.path.join(source.label, CONFIG)
        self.config: dict[str, Any] = limits.json_object(source.read_file(CONFIG) or b"", where)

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
    def family(self) -> Family:
        return family_of(self.config)

    @cached_property
    def roles(self) -> dict[str, str]:
        """For each tensor: linear layer, tower, head, router, embedding, experts, or other."""
        role_of = cache(self._role)
        roles = {
            name: role_of(first_expert(name), len(entry.values.shape))
            for name, entry in self.source.entries.items()
        }
        if "linear layer" in roles.values():
            return roles
        # A tower without a language model is the model.
        return {name: "linear layer" if role == "tower" else role for name, role in roles.items()}

    def _role(self, name: str, rank: int) -> str:
        if not name.endswith(WEIGHT) or rank != 2:
            return "experts" if rank > 1 and _STACKED.fullmatch(name) else "other"
        module = name.removesuffix(WEIGHT)
        last = module.rpartition(".")[2]
        if _HEAD.fullmatch(last) and not re.search(r"\.\d+\.", module):
            return "head"
        if self.ties_head and f".{module}".endswith(tuple(f".{h}" for h in self.family.tied_heads)):
            return "head"
        if _EMBEDDING.fullmatch(last):
            return "embedding"
        if _ROUTER.fullmatch(module):
            return "router"
        outer = re.split(r"\.\d+\.", renamed(module, self.family))[0]
        return "tower" if any(map(TOWER.fullmatch, outer.split("."))) else "linear layer"

    @property
    def ties_head(self) -> bool:
        return bool(self.config.get("tie_word_embeddings", True))

    def fused_set(self, name: str) -> list[str]:
        """The weights that vLLM fuses with this one, in order, itself included."""
        parent, dot, last = name.removesuffix(WEIGHT).rpartition(".")
        largest = [name]
        for members in _SETS_OF.get(last, ()):
            names = [f"{parent}{dot}{member}{WEIGHT}" for member in members]
            found = [name for name in names if name in self.source.entries]
            if len(found) > len(largest):
                largest = found
        return largest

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
