"""What llama-quantize reads from a tensor's name. All patterns are searched for in the name."""

from enum import StrEnum, auto

EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
HEAD = "output.weight"


class MixRole(StrEnum):
    """What a tensor is to llama-quantize's mixes."""

    HEAD = auto()
    EMBEDDING = auto()
    VALUE = auto()
    KEY = auto()
    QUERY = auto()
    ATTENTION_OUTPUT = auto()
    UP = auto()
    GATE = auto()
    DOWN = auto()
    SENSITIVE = auto()
    OTHER = auto()


# The first pattern that is found gives the role.
ROLES = {
    MixRole.VALUE: r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    MixRole.KEY: r"attn_k\.weight",
    MixRole.QUERY: r"attn_q\.weight",
    MixRole.ATTENTION_OUTPUT: r"attn_output\.weight",
    MixRole.UP: r"ffn_up",
    MixRole.GATE: r"ffn_gate",
    MixRole.DOWN: r"ffn_down",
}

# Matrices that stay as they are: llama.cpp needs them as floats, or they are small and delicate.
LEFT_ALONE = [
    r"_norm\.weight",
    r"^(position_embd|token_types)\.weight$",
    r"attn_rel_b\.weight",
    # Routers and gates.
    r"(ffn_gate_inp|ffn_gate_tid2eid|engram_gate)\.weight",
    r"indexer\.[kq]_proj\.weight",
    r"altup|laurel|per_layer_model_proj",
    # Convolutions.
    r"ssm_conv1d|conv_dw|(shortconv\.conv|conv2d_spatial)\.weight",
    # RWKV.
    r"time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight",
    # Images and sound.
    r"\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)",
    r"^a\.(conv1d|gen\.wav\.quant)\.|a\.rvq\.codebook|mm\.a\.code_embd",
]

# The same, for one architecture only.
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"
LEFT_ALONE_IN = {
    # A projector's graph transposes, joins or convolves with many of its matrices, and needs those
    # as floats. It only multiplies by the linear layers of its transformer, so all else stays.
    "clip": r"^(?![va]\.blk\.\d+\.(attn_(q|k|v|qkv|out)|ffn_(up|gate|down))\.weight$)",
    "glm5-next": (
        rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)"
        r"|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.weight"
    ),
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^(depth_mem_|cont_)|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": r"hc_",
    "zaya1": r"ffn_router_|cca_conv_grp",
}

# The same, in another program's model, such as one for images or video. Its tensors keep the names
# of their checkpoint. These are tables, norms, and the small layers at the model's two ends.
LEFT_ALONE_ELSEWHERE = [
    r"embed|_emb\b|(^|[._])pos_|relative_attention_bias|norm|scale_shift",
    r"(^|\.)(img_in|txt_in|time_in|vector_in|guidance_in|time_projection|final_layer)\.",
    r"^(head|proj_out)\.",
]
# The values of `general.type` in files that go with a model, and hold no weights to convert.
NO_MODELS = {
    "adapter": "a LoRA adapter: merge it into its model with llama-export-lora, and convert that",
    "imatrix": "an importance matrix: convert the model, and give this file as --imatrix",
}
# llama.cpp is known to crash if one of these has a block type.
NEED_FLOATS = ("mm.input_projection.weight",)

# Matrices of one architecture that have the role SENSITIVE.
SENSITIVE_IN = {
    "glm5-next": r"attn_q_[ab]|nextn\.eh_proj",
    "muse-spark": r"ffn_latent|attn_gate\.weight",
}
