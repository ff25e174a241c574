"""What a checkpoint does not say about its model, by the `model_type` in its config.

These are facts about transformers 5.27. test_families.py loads every family and checks them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple


class Family(NamedTuple):
    # Linear layers, besides `lm_head`, that share an embedding's weight and so are in no file.
    tied_heads: tuple[str, ...] = ()
    # How transformers renames linear layers as it loads them: patterns of whole words, in order.
    # A change to the first words of a name needs no entry, since `targets` match a name's end.
    renames: tuple[tuple[str, str], ...] = ()
    # Whether it keeps its projections as K x N, in a class of its own.
    transposed: bool = False
    # Why the layout cannot hold the family at all.
    refusal: str = ""
    # Two reasons why transformers cannot load its layers packed into `weight_packed`: the model's
    # initialiser reads their `weight`, or weights are split or joined as they are loaded.
    reads_weights: bool = False
    rearranged: bool = False
    # Why transformers cannot load it in the usual schemes.
    fault: str = ""
    # Whether transformers cannot load its vision or audio tower packed.
    fragile_tower: bool = False
    # Whether its heads differ in size by layer, on which transformers fails with a quantized cache.
    uneven_heads: bool = False
    # Whether a layer's experts stay modules of their own. Most are merged as they are loaded.
    separate_experts: bool = False
    # Consumers take this family's experts one by one, if they come as one tensor of E matrices
    # that are each "N x K" or "K x N".
    stacked_experts: str = ""


def _renames(**pairs: str) -> tuple[tuple[str, str], ...]:
    return tuple(pairs.items())


_VIT = (
    *_renames(query="q_proj", key="k_proj", value="v_proj"),
    ("attention.attention", "attention"),
    ("attention.output.dense", "attention.o_proj"),
    ("encoder.layer", "layers"),
    ("intermediate.dense", "mlp.fc1"),
    ("output.dense", "mlp.fc2"),
)
_TOWERS = (
    ("(mlp1|patch_merger|vision_language_adapter)", "multi_modal_projector"),
    ("projector.layers", "multi_modal_projector"),
    ("(vte|visual_tokenizer.head)", "multi_modal_projector.table"),
    ("(sam_model|vision_encoder|vision_model|visual_tokenizer.vit)", "vision_tower"),
)
_NUMBERED = _renames(w1="gate_proj", w2="down_proj", w3="up_proj")
_DIFFUSERS = _renames(to_q="q_proj", to_k="k_proj", to_v="v_proj", to_out="o_proj")

# Each key lists model types. One that is in several keys has all that their rows say.
ROWS = {
    "gpt2 openai-gpt imagegpt decision_transformer clvp": Family(
        transposed=True, refusal="keeps its weights as K x N, not in N x K linear layers"
    ),
    "ibert": Family(refusal="keeps its weights in quantizing layers of its own"),
    # Heads
    "albert bert big_bird deberta deberta-v2 ernie layoutlm megatron-bert mobilebert nomic_bert "
    "nystromformer roc_bert roformer squeezebert tapas yoso blip_text_model": Family(
        tied_heads=("cls.predictions.decoder",)
    ),
    "bert-generation camembert data2vec-text esm gte jina_embeddings_v3 longformer luke mpnet "
    "modernbert modernbert-decoder roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl "
    "xmod": Family(tied_heads=("lm_head.decoder",)),
    "convbert electra": Family(tied_heads=("generator_lm_head",)),
    "biogpt trocr": Family(tied_heads=("output_projection",)),
    "distilbert": Family(tied_heads=("vocab_projector",)),
    "flaubert xlm": Family(tied_heads=("pred_layer.proj",)),
    "gpt_neox_japanese": Family(tied_heads=("embed_out",)),
    "moonshine whisper": Family(tied_heads=("proj_out",)),
    "neomme": Family(tied_heads=("unembedding_projection",)),
    "t5gemma t5gemma2": Family(tied_heads=("lm_head.out_proj",)),
    # Names
    "axk2": Family(renames=_renames(W_down="mlp.fc1", W_up="mlp.fc2", q_b_proj="q_gate_proj")),
    "beit deit vit": Family(renames=_VIT),
    "cosmos3_edge": Family(renames=(*_DIFFUSERS, *_renames(up_proj="fc1", down_proj="fc2"))),
    "cosmos3_omni": Family(renames=(*_DIFFUSERS, ("^(blocks|merger|deepstack_.*)", r"visual.\1"))),
    "deepseek_v4": Family(
        renames=(
            *_NUMBERED,
            *_renames(attn="self_attn", ffn="mlp", wgate="gate_proj", wkv="kv_proj"),
            ("w([qo]_[ab])", r"\1_proj"),
            ("indexer(.compressor)?", "compressor.indexer"),
            ("weights_proj", "scorer.weights_proj"),
        )
    ),
    "gpt_neox": Family(renames=_renames(embed_out="lm_head")),
    "hy_v3": Family(renames=_renames(shared_mlp="shared_experts")),
    "hyperclovax_vision_v2": Family(renames=_renames(vision_projector="projector")),
    "laguna": Family(renames=_renames(shared_expert="shared_experts")),
    "lfm3": Family(renames=(("self_attn.gate_proj", "self_attn.g_proj"),)),
    "lfm3_vl": Family(renames=_renames(patchifier="patch_embed")),
    "llava_onevision1_5": Family(renames=(("mlp.0", "linear_fc1"), ("mlp.2", "linear_fc2"))),
    "minicpm5_moe": Family(renames=_renames(q_proj="q_gate_proj")),
    "paddleocr_vl": Family(renames=_renames(mlp_AR="projector")),
    "phimoe": Family(renames=(("block_sparse_moe.gate", "mlp.router"),)),
    "t5gemma2": Family(renames=(("encoder.layers", "encoder.text_model.layers"),)),
    "ultrabert": Family(renames=_renames(cls="head.decoder")),
    # Experts
    "llama4_text": Family(separate_experts=True, stacked_experts="K x N"),
    "qwen3_5_moe_text": Family(stacked_experts="N x K"),
    # Faults
    "falcon falcon_mamba gpt_bigcode longt5 mamba mamba2 modernbert modernbert-decoder mt5 "
    "nanochat neomme recurrent_gemma rwkv siglip_text_model switch_transformers t5 umt5 wav2vec2 "
    "xlstm": Family(reads_weights=True),
    "gte hrm_text jina_embeddings_v3 kimi_k25 kimi_linear lara_mini minimax_m3_vl "
    "mistral_large4 nemotron_h_omni nomic_bert olmo_hybrid "
    "ovis2_5 unlimited_ocr": Family(rearranged=True, renames=_TOWERS),
    "dinov2 nemo_speechlm qianfan_ocr": Family(fault="it fails on its rule for splitting weights"),
    "glm5_next": Family(fault="it rounds the convolutions that it should keep in float32"),
    "ergo": Family(fault="it makes linear layers out of the stacked experts"),
    "hy_v4": Family(fault="it runs the indexer's `weights_proj` in float32"),
    "gemma4_text": Family(uneven_heads=True),
    "phi4_multimodal siglip_vision_model siglip2_vision_model": Family(fragile_tower=True),
}

# The families that were tried, and need no row.
PLAIN = """
afmoe apertus apertus1p5_text arcee aria aria_text audioflamingo3 axk1 aya_vision bamba bart beam
bigbird_pegasus bitnet blenderbot blenderbot-small blip bloom chameleon clip clip_text_model codegen
cohere cohere2 cohere2_moe cohere2_vision cosmos3_edge_text cpmant cwm dbrx deepseek_v2 deepseek_v3
deepseek_v32 deepseek_vl deepseek_vl_hybrid diffllama doge dots1 dots3_note_text emu3_text_model
encoder-decoder ernie4_5 ernie4_5_moe esmc eurobert evolla exaone4 exaone4_5 exaone_moe falcon_h1
flex_olmo flint fsmt funnel fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4
gemma4_unified gemma4_unified_text git glm glm4 glm46v glm4_moe glm4_moe_lite glm4v glm4v_moe
glm4v_moe_text glm4v_text glm5_next_text glm_moe_dsa glm_ocr glm_ocr_text glmasr got_ocr2 gpt_neo
gpt_oss gptj granite granite_docling granite_docling_text granite_speech granite_speech_plus
granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hunyuan_v1_dense
hunyuan_v1_moe hyperclovax idefics2 idefics3 inkling_text internvl jais2 jamba jetmoe kolibri1
kosmos-2.5 kosmos_2_5_text_model led lfm2 lfm2_moe lfm2_vl lighton_ocr llama llama4 llava llava_next
llava_next_video llava_onevision longcat_flash m2m_100 marian mbart mellum minicpm3 minicpm_ocr
minicpmv4_6 minicpmv4_7 minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mistral3
mistral4 mistral_large4_text mixtral mllama mllama_text_model modernvbert moshi
moss_transcribe_diarize mpt muse_glimmer muse_glimmer_text muse_spark muse_spark_text musicflamingo
mvp nemotron nemotron_h nllb-moe olmo olmo2 olmo3 olmoe omniasr opt ovis2 paddleocr_vl_text
paligemma pegasus pegasus_x persimmon phi phi3 plbart pp_formulanet pp_formulanet_text prophetnet
qwen2 qwen2_5_omni_text qwen2_5_omni_thinker qwen2_5_vl qwen2_5_vl_text qwen2_audio qwen2_moe
qwen2_vl qwen2_vl_text qwen3 qwen3_5 qwen3_5_moe qwen3_5_text qwen3_asr qwen3_moe qwen3_next
qwen3_omni_moe_text qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text
qwen4 qwen4_moe qwen4_moe_text qwen4_text rembert seamless_m4t seamless_m4t_v2 seed_oss siglip
smollm3 smolvlm solar_open stablelm starcoder2 ultravbert unlimited_ocr_text vaultgemma
video_llama_3 video_llava vipllava voxtral xglm youtu zaya
"""


def _by_type() -> dict[str, list[Family]]:
    rows: dict[str, list[Family]] = {name: [] for name in PLAIN.split()}
    for names, row in ROWS.items():
        for name in names.split():
            rows.setdefault(name, []).append(row)
    return rows


KNOWN = _by_type()


def model_types(config: dict[str, Any]) -> Iterator[str]:
    """Return the model's type, and those of its parts, such as its `text_config`."""
    for key, value in config.items():
        if key == "model_type" and isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            yield from model_types(value)


def family_of(config: dict[str, Any]) -> Family:
    """Return all that the table says of a model and of its parts."""
    merged = Family()._asdict()
    for name in dict.fromkeys(model_types(config)):
        for row in KNOWN.get(name, ()):
            for field, value in row._asdict().items():
                known = merged[field]
                merged[field] = known + value if isinstance(value, tuple) else known or value
    return Family(**merged)


def unknown_type(config: dict[str, Any]) -> str | None:
    """Return the type of the model, or of its language model, if the table lacks it."""
    parts = [config, config.get("text_config")]
    names = [part.get("model_type") for part in parts if isinstance(part, dict)]
    names[0] = names[0] or config.get("_class_name") or config.get("architectures")
    return next((str(name) for name in names if name and str(name) not in KNOWN), None)


def renamed(module: str, family: Family) -> str:
    """Return the name that transformers gives a checkpoint's module, less its first words."""
    for pattern, replacement in family.renames:
        module = re.sub(rf"\b{pattern}\b", replacement, module)
    return module
