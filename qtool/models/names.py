"""Reads a tensor's name: its layer, its expert, its role, and the weights that it is fused with.

A checkpoint names no classes, so the words of a module's name are all that there is to go by.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Container
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

WEIGHT = ".weight"


class Role(StrEnum):
    LINEAR = "linear layer"
    TOWER = "tower"  # a linear layer of a vision or audio encoder, or of its adapter
    HEAD = "head"
    ROUTER = "router"
    EMBEDDING = "embedding"
    EXPERTS = "experts"  # all of a layer's experts in one tensor
    CONVOLUTION = "convolution"  # only in a network that consists mostly of them
    UNKNOWN = "unknown"  # a matrix that may be a linear layer or a table
    OTHER = "other"


class Place(NamedTuple):
    """`model.layers.3.mlp.up_proj.weight` is the part `mlp.up_proj` of layer 3 of a stack."""

    stack: str  # "" outside the layers
    layer: int | None
    part: str  # further numbers, such as an expert's, are replaced by *


class Expert(NamedTuple):
    """`mlp.experts.5.up_proj.weight` is the projection `up_proj` of expert 5 of `mlp.experts`."""

    parent: str
    number: int
    projection: str


_IN_A_LAYER = re.compile(r"(.+?)\.([0-9]{1,9})\.(.+)")
_EXPERT = re.compile(r"((?:.*\.)?experts)\.([0-9]{1,9})\.(\w+)\.weight")
_EXPERT_NUMBER = re.compile(r"\bexperts\.\d+\.")
_STACKED = re.compile(r".*(experts\..*|(input|output)_linear\.weight)(?<!bias)")
_EMBEDDING = re.compile(
    r".*(embed|_emb$|norm).*|w|[vw]te|wpe|shared|relative_attention_bias|bias_values|.*_eos_token"
)
_TABLE = re.compile(r"(\w*_)?(emb|embeds?|embeddings?|tokens?|table)|embed_\w+")
_LORA = re.compile(r"\blora[_.](embedding_)?(A|B|a|b|up|down)\b")
_HEAD = re.compile(r"lm_head|embed_out|output|head|classifier|score|decoder|qa_outputs")
_ROUTER = re.compile(r"(.*\.)?(gate|router|shared_expert_gate|router\.\w+|gate\.\w+)")
TOWER = re.compile(
    r"(\w*_)?(vision|visual|image|video|audio|speech|patch|protein|projector|merger|resampler)(_\w*)?"
    r"|aligner|connector|mlp1|mlp_AR|perception|qformer|sam_model|vqmodel"
)
# The first of these that is found in the name of a GGUF's matrix gives its role.
_IN_GGUF = {
    r"^output\.weight$": Role.HEAD,
    r"embd|^token_types\.": Role.EMBEDDING,
    r"ffn_gate_inp": Role.ROUTER,
    r"_exps\.weight$": Role.EXPERTS,
    r"^(v|a|mm)\..*\.weight$": Role.TOWER,
    r"\.weight$": Role.LINEAR,
}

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


def place(name: str) -> Place:
    """Split a checkpoint's or a GGUF's name at its first number, which is that of its layer."""
    if found := _IN_A_LAYER.fullmatch(name):
        return Place(found[1], int(found[2]), _part(found[3]))
    return Place("", None, name.removesuffix(WEIGHT))


@lru_cache(maxsize=4096)  # every layer has the same experts
def _part(name: str) -> str:
    return re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", name.removesuffix(WEIGHT))


def expert_of(name: str) -> Expert | None:
    """Return the parts of the name if it is that of a single expert's weight."""
    found = _EXPERT.fullmatch(name)
    return Expert(found[1], int(found[2]), found[3]) if found else None


def first_expert(name: str) -> str:
    """Return the same name in expert 0, which stands for all the experts of its layer."""
    return _EXPERT_NUMBER.sub("experts.0.", name)


def in_tower(name: str) -> bool:
    """Tell whether a name lies in a vision or audio encoder, or in its adapter."""
    stack, _, part = place(name)
    return any(map(TOWER.fullmatch, (stack or part).split(".")))


def is_table(name: str) -> bool:
    """Tell whether a name, in a model of any kind, says that rows are looked up in its matrix."""
    words = [word for word in name.removesuffix(WEIGHT).split(".") if not word.isdecimal()]
    return bool(words and _TABLE.fullmatch(words[-1]))


def is_adapter(names: Collection[str]) -> bool:
    """Tell whether these are the tensors of a LoRA adapter, without those of its model."""
    factors = [name for name in names if _LORA.search(name)]
    from_peft = all(name.startswith("base_model.") for name in names)
    has_model = any(".base_layer." in name for name in names) and not from_peft
    return bool(factors) and not has_model and (from_peft or 2 * len(factors) > len(names))


def checkpoint_role(name: str, rank: int) -> Role:
    """Return the role of a checkpoint's tensor, as far as its name and its rank tell."""
    if not name.endswith(WEIGHT) or rank != 2:
        return Role.EXPERTS if rank > 1 and _STACKED.fullmatch(name) else Role.OTHER
    module = name.removesuffix(WEIGHT)
    last = module.rpartition(".")[2]
    if _HEAD.fullmatch(last) and place(module).layer is None:
        return Role.HEAD
    if _EMBEDDING.fullmatch(last):
        return Role.EMBEDDING
    return Role.ROUTER if _ROUTER.fullmatch(module) else Role.LINEAR


def gguf_role(name: str, rank: int) -> Role:
    """Return the role of a tensor that has llama.cpp's name."""
    found = (role for pattern, role in _IN_GGUF.items() if rank > 1 and re.search(pattern, name))
    return next(found, Role.OTHER)


def fused_set(name: str, names: Container[str]) -> tuple[str, ...]:
    """Return the weights among `names` that vLLM fuses with this one, in order, itself included."""
    parent, dot, last = name.removesuffix(WEIGHT).rpartition(".")
    largest: tuple[str, ...] = (name,)
    for members in _SETS_OF.get(last, ()):
        wanted = (f"{parent}{dot}{member}{WEIGHT}" for member in members)
        found = tuple(member for member in wanted if member in names)
        if len(found) > len(largest):
            largest = found
    return largest
