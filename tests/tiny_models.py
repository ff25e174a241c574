"""Any model class of transformers, shrunk to a few layers and given random weights."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

WIDTH, VOCABULARY, LAYERS, EXPERTS = 128, 320, 2, 4
MOST_PARAMETERS = 40e6

# What a config's integers become, by their keys. The first pattern that matches wins.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(.*_)?(experts_per_tok(en)?|moe_topk|moe_k|top_k(_experts)?|num_selected_experts)": 2,
    r"(.*_)?(n|num)_shared_experts?|n_group|num_groups?|topk_group|"
    r"n_groups|mamba_n_groups|o_groups": 1,
    r"(.*_)?(n|num)_(local_|routed_)?experts|zero_expert_num": EXPERTS,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index|(.*_)?sparse_step": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(mamba_)?(d_state|state_size)|ssm_state_size|(mamba_)?chunk_size": 16,
    r"mamba_(n|num)_heads": 4,
    r"num_feat_extract_layers": 7,
    r"(.*_)?(head_dim|head_size|d_head|d_kv|kv_channels|dim_head)": 64,
    r"(.*_)?(heads|n_head)(_.*)?": 2,
    r"(.*_)?(layers|n_layer|depth|num_blocks)": LAYERS,
    r"(.*_)?(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|dff|n_inner|d_inner|dim_ff|mlp_dim"
    r"|d_ssm)(_.*)?": 2 * WIDTH,
    r"(.*_)?(hidden_size|hidden_dim|d_model|n_embd|embed_dim|embedding_size|embedding_dim|emb_dim"
    r"|dim|width|lora_rank|d_embed)(_.*)?": WIDTH,
    r"max_(position_embeddings|seq_len)|n_positions|n_ctx": 512,
}
# What the patterns get wrong, by model type.
MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 8, 8]}
}
EXPERT_SIZES = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "n_shared_experts": 1}
SPECIAL = {
    "chameleon": {"vocabulary_map": {"<image>": 300}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERT_SIZES,
    # As in the real model, which vLLM insists on.
    "deepseek_v3": {"qk_nope_head_dim": 128, "v_head_dim": 128, "topk_method": "noaux_tc"},
    "dots1": EXPERT_SIZES,
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "falcon_h1": {"mamba_d_head": 64},
    "glm4v_moe_text": {"head_dim": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 64},
    "hunyuan_v1_moe": {"head_dim": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "ministral": {"head_dim": 64},
    "mobilebert": {"embedding_size": 64},
    "nemotron": {"num_key_value_heads": 2},
    "paddleocr_vl_text": MROPE,
    "qwen2_5_omni_text": MROPE,
    "qwen2_5_vl_text": MROPE,
    "qwen2_vl_text": MROPE,
    "siglip_text_model": {"projection_size": WIDTH},
    "xmod": {"default_language": "en_XX"},
}
DERIVED = ("per_layer_config", "out_features", "out_indices", "stage_names", "qk_head_dim")

MAPPINGS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image-text-to-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "sequence-to-sequence": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
OTHERS = [
    "WhisperForConditionalGeneration",
    "MoonshineForConditionalGeneration",
    "Wav2Vec2ForCTC",
    "ViTForImageClassification",
    "DeiTForImageClassification",
    "BeitForImageClassification",
    "Dinov2ForImageClassification",
    "BertModel",
    "BertForSequenceClassification",
    "RobertaForSequenceClassification",
    "DistilBertForSequenceClassification",
    "CLIPModel",
    "SiglipModel",
]
CLASSES = sorted({name for names in MAPPINGS.values() for name in names.values()} | {*OTHERS})


def shrunk(settings):
    """A config's settings with small sizes, in its nested configs too."""
    depth = next((v for k, v in settings.items() if re.fullmatch("num_(hidden_)?layers", k)), None)
    small = {}
    for key, value in settings.items():
        if key in DERIVED:
            continue
        size = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and all(isinstance(inner, str) for inner in value):
            value = shrunk(value)
        elif type(value) is int and re.search("token(_id|_index)?$", key) and size is None:
            value = value if value < VOCABULARY else VOCABULARY - 1 - value % 97
        elif type(value) is int and size is not None:
            value = min(value, size)
        elif isinstance(value, list) and key.endswith("token_id"):
            value = [min(token, VOCABULARY - 1) for token in value]
        elif isinstance(value, list) and key == "mrope_section":
            value = [32 - 8 * (len(value) - 1), *[8] * (len(value) - 1)]
        elif isinstance(value, list) and len(value) == depth:  # keep two kinds of layer
            value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
            value = [min(n, size) for n in value] if size and type(value[0]) is int else value
        small[key] = value
    return small | SPECIAL.get(settings.get("model_type"), {})


def build(name):
    kind = getattr(transformers, name)
    config = kind.config_class.from_dict(shrunk(kind.config_class().to_dict()))
    with torch.device("meta"):
        count = kind(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"{name} still has {count:,} parameters")
    torch.manual_seed(0)
    model = kind(config)
    for parameter in model.parameters():  # a matrix of zeros would hide its own faults
        if parameter.ndim > 1 and not parameter.any():
            parameter.data.normal_(0, 0.02)
    return model.bfloat16().eval()


def save(name, folder):
    """Shrink and save a class. It raises unless transformers can load and run the result."""
    build(name).save_pretrained(folder)
    assert outputs(getattr(transformers, name).from_pretrained(folder)).isfinite().all()
    return folder


@torch.no_grad()
def outputs(model, tokens=range(5, 13)):
    """The model's first output, usually its logits, for a fixed input."""
    config, random = model.config, torch.Generator().manual_seed(0)
    tokens = torch.tensor([list(tokens)])

    def noise(*shape):
        return torch.randn(shape, generator=random).to(model.dtype)

    def image(config):
        return noise(1, 3, config.image_size, config.image_size)

    if hasattr(model, "logit_scale") and hasattr(config, "vision_config"):
        inputs = {"input_ids": tokens, "pixel_values": image(config.vision_config)}
    elif model.main_input_name == "pixel_values" and hasattr(config, "image_size"):
        inputs = {"pixel_values": image(config)}
    elif model.main_input_name == "pixel_values":
        inputs = {"input_ids": tokens, "pixel_values": image(config.vision_config)}
    elif model.main_input_name == "input_features":
        inputs = {"input_features": noise(1, config.num_mel_bins, 2 * config.max_source_positions)}
    elif model.main_input_name == "input_values":
        inputs = {"input_values": noise(1, 4000)}
    else:
        inputs = {"input_ids": tokens}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    torch.manual_seed(0)
    return model(**inputs)[0].float()
