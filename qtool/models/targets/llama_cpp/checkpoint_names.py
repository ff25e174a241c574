"""The names that llama.cpp's converter gives to a checkpoint's matrices, in the common families.

A matrix whose columns the converter may reorder has no row here.
"""

from __future__ import annotations

import re

from qtool.models.names import in_tower, place
from qtool.models.targets.llama_cpp.names import EMBEDDINGS, HEAD

_ATTENTION = r"(self_attn|self_attention|attention|attn)\."
_MLP = r"(mlp|feed_forward|block_sparse_moe|ffn)\."
_GATE, _UP = "(gate_proj|w1)", "(up_proj|w3|c_fc|fc1|fc_in|dense_h_to_4h)"
_DOWN = "(down_proj|w2|c_proj|fc2|fc_out|dense_4h_to_h|output_linear)"
_FUSED = "(gate_up_proj|input_linear)"


def _mlp(prefix: str, suffix: str) -> dict[str, str]:
    return {
        prefix + _GATE: f"ffn_gate{suffix} ffn_gate_up{suffix}",
        prefix + _UP: f"ffn_up{suffix}",
        prefix + _DOWN: f"ffn_down{suffix}",
        prefix + _FUSED: f"ffn_gate_up{suffix} ffn_gate{suffix} ffn_up{suffix}",
    }


# A module's name after its layer's number. A fused matrix may stay whole or be split, so its row
# names the whole and then the parts, in order.
IN_LAYER = {
    _ATTENTION + "(q_proj|wq)": "attn_q",
    _ATTENTION + "(k_proj|wk)": "attn_k",
    _ATTENTION + "(v_proj|wv)": "attn_v",
    _ATTENTION + "(qkv_proj|query_key_value|c_attn|W_pack|Wqkv)": "attn_qkv attn_q attn_k attn_v",
    _ATTENTION + "(o_proj|out_proj|c_proj|dense|wo)": "attn_output",
    _ATTENTION + "q_a_proj": "attn_q_a",
    _ATTENTION + "q_b_proj": "attn_q_b",
    _ATTENTION + "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    _ATTENTION + "kv_b_proj": "attn_kv_b",
    r"linear_attn\.in_proj_qkv": "attn_qkv",
    r"linear_attn\.in_proj_z": "attn_gate",
    r"linear_attn\.in_proj_qkvz": "ssm_in attn_qkv attn_gate",
    **_mlp(rf"({_MLP}experts\.(\*\.)?|block_sparse_moe\.)", "_exps"),
    **_mlp(rf"({_MLP})?shared_(experts?|mlp)\.", "_shexp"),
    **_mlp(_MLP, ""),
}
# An embedding has statistics only as a tied head, which some GGUF files hold a second time.
OUTSIDE = {
    "lm_head|embed_out|output": (HEAD,),
    "embed_tokens|embed_in|wte|word_embeddings|tok_embeddings": (EMBEDDINGS[0], HEAD),
}


def gguf_names(name: str) -> tuple[str, ...]:
    """Return the tensors of a GGUF file that this one may be, or hold, or be one expert of."""
    _, layer, part = place(name)
    if in_tower(name):
        return ()
    if layer is None:
        last = part.rpartition(".")[2]
        return next((names for key, names in OUTSIDE.items() if re.fullmatch(key, last)), ())
    words = next((words for key, words in IN_LAYER.items() if re.fullmatch(key, part)), "")
    return tuple(f"blk.{layer}.{word}.weight" for word in words.split())
