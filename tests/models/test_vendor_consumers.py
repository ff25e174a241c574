"""Other programs' checkpoints, held to the decoders of transformers and of Intel's AutoRound."""

import json
from functools import partial
from pathlib import Path

import pytest
from vendor_checkpoints import awq, compressed, fp8, gptq, mxfp4, write_folder

pytestmark = pytest.mark.consumers

SIZES = {
    "vocab_size": 130,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
tiles = partial(fp8, tile=(64, 64))


def quantized(rng, make, family="Llama", dtype="float16", **settings):
    """Write a tiny model as `theirs`, with its projections, or gpt-oss's experts, from `make`."""
    import torch
    import transformers
    from safetensors.torch import load_file

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.save_pretrained("original")
    tensors = {}
    for name, weight in load_file("original/model.safetensors").items():
        if make is mxfp4 and name.endswith("_proj"):
            experts, width, rows = weight.shape
            stored, quantization, _ = make(rng, name, (rows, width), experts)
            tensors |= {key.replace(".weight_", "_"): part for key, part in stored.items()}
        elif make is not mxfp4 and name.endswith("_proj.weight"):
            stored, quantization, _ = make(rng, name.removesuffix(".weight"), tuple(weight.shape))
            tensors |= stored
        else:
            tensors[name] = weight.float().numpy().astype(dtype)
    config = json.loads(Path("original/config.json").read_text())
    write_folder("theirs", tensors, config | {"quantization_config": quantization})
    return tensors


def weights_of(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert model(torch.tensor([[5, 6, 7]])).logits.shape == (1, 3, SIZES["vocab_size"])
    return model.state_dict()


@pytest.mark.parametrize(
    "make, family, settings",
    [
        (tiles, "Llama", {}),
        (partial(tiles, exponents=True), "Llama", {}),
        (partial(fp8, tile=None, scale_shape=()), "Llama", {}),
        (tiles, "Qwen3Moe", {"num_experts": 3, "num_experts_per_tok": 2}),
        (mxfp4, "GptOss", {"num_local_experts": 3, "num_experts_per_tok": 2}),
    ],
)
def test_transformers_decodes_the_same_weights(make, family, settings, run, rng):
    quantized(rng, make, family, "bfloat16", **settings)
    run("dequantize theirs -o plain")
    theirs, plain = weights_of("theirs"), weights_of("plain")  # on a CPU, it decodes as it loads
    assert theirs.keys() == plain.keys()
    for name, weight in theirs.items():
        assert plain[name].dtype == weight.dtype and plain[name].equal(weight), name


def packed_by_autoround(rng, module, shape, method, bits=4, shuffled=False):
    """AutoRound quantizes and packs a weight. The third result is its own decoding of that."""
    import torch
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    rows, width = shape
    linear = torch.nn.Linear(width, rows, bias=False)
    scales = torch.tensor(rng.uniform(0.2, 0.3, (rows, width // 32)) / 2**bits).half()
    scales[::3] *= -1
    zeros = torch.tensor(rng.integers(1, 2**bits, scales.shape)).float()
    config = {"quant_method": method.removesuffix("_v2"), "bits": bits, "group_size": 32}
    if method == "awq":
        layer = WQLinear_GEMM.from_linear(linear, bits, 32, scales=scales.T, zeros=zeros.T)
        decoded = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, bits, 32)
    else:
        config |= {"checkpoint_format": method, "desc_act": shuffled}
        kind = (qlinear_torch_zp if method == "gptq" else qlinear_torch).QuantLinear
        layer = kind(bits, 32, width, rows, bias=False, g_idx=True)
        layer.device = "cpu"
        layer.pack(linear, scales, zeros)
        layer.g_idx = layer.g_idx[torch.randperm(width)] if shuffled else layer.g_idx
        decoded = layer(torch.eye(width, dtype=torch.float16))
    stored = {f"{module}.{name}": part.numpy() for name, part in layer.state_dict().items()}
    return stored, config, decoded.T


@pytest.mark.parametrize(
    "method, bits, shuffled",
    [
        ("awq", 4, False),
        ("gptq", 4, False),
        ("gptq", 4, True),
        ("gptq", 8, True),
        ("gptq_v2", 4, True),
        ("gptq_v2", 8, False),
    ],
)
def test_autoround_decodes_the_same_weights(method, bits, shuffled, run, rng):
    decoded = {}

    def make(rng, module, shape):
        made = packed_by_autoround(rng, module, shape, method, bits, shuffled)
        decoded[f"{module}.weight"] = made[2]
        return made

    quantized(rng, make, intermediate_size=128)  # with g_idx, its decoder needs N <= K
    run("dequantize theirs -o plain")
    plain = weights_of("plain")
    assert len(decoded) == 7
    for name, weight in decoded.items():
        assert plain[name].equal(weight), name


@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC"])
@pytest.mark.parametrize(
    "make", [tiles, partial(gptq, shuffled=True), awq, compressed], ids=["fp8", "gptq", "awq", "ct"]
)
def test_another_scheme_loads_with_the_weights_that_qtool_reads(make, scheme, run, rng):
    quantized(rng, make)
    run("quantize theirs -o ours --skip down_proj --scheme", scheme)
    run("dequantize theirs -o theirs.plain")
    run("compare ours theirs.plain --min-sqnr 10")
    run("dequantize ours -o plain")
    ours, before = weights_of("ours"), weights_of("theirs.plain")
    for name, weight in weights_of("plain").items():
        assert ours[name].equal(weight), name
        assert weight.equal(before[name]) == ("down_proj" in name or "_proj" not in name), name


@pytest.mark.parametrize(
    "make, family, settings",
    [
        (tiles, "Qwen3Moe", {"num_experts": 3, "num_experts_per_tok": 2}),
        (mxfp4, "GptOss", {"num_local_experts": 3, "num_experts_per_tok": 2}),
    ],
)
def test_a_mixture_of_experts_computes_the_same_in_another_scheme(
    make, family, settings, run, report, rng
):
    quantized(rng, make, family, "bfloat16", **settings)
    run("quantize theirs -o ours --scheme W8A16")
    assert report("verify theirs ours")["sqnr_db"]["logits"] > 20
