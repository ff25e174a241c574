"""Outputs in the programs that load them. The real models come from the Hugging Face hub."""

import os
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same, downloaded

import qtool

pytestmark = pytest.mark.consumers

RECIPE = """
[[rule]]
tensor = "*.layers.0.mlp.down_proj.*"
skip = true
[[rule]]
tensor = "*.self_attn.*"
dtype = "int8"
[[rule]]
tensor = "*.layers.1.mlp.*"
dtype = "nvfp4"
"""
SCHEMES = {
    "int8": "--dtype int8",
    "int8-asymmetric": "--dtype uint8",
    "int4": "--dtype int4 --block-size 32 --calibrate mse",
    "int4-signed": "--dtype int4 --block-size 32 --signed-scales",
    "int8-signed": "--dtype int8 --signed-scales",
    "int4-asymmetric": "--dtype int4 --asymmetric --block-size 32",
    "fp8": "--dtype fp8",
    "fp8-tiles": "--dtype fp8 --block-size 128x128",
    "mxfp4": "--dtype mxfp4",
    "mxfp8": "--dtype mxfp8",
    "nvfp4": "--dtype nvfp4",
    "mixture": "--dtype int4 --recipe recipe.toml",
}


@pytest.fixture(scope="module", params=["bfloat16-tied", "float32-untied"])
def llama(request, tmp_path_factory):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    dtype, tying = request.param.split("-")
    config = LlamaConfig(
        vocab_size=200,
        hidden_size=192,
        intermediate_size=320,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        tie_word_embeddings=tying == "tied",
    )
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("llama")
    LlamaForCausalLM(config).to(getattr(torch, dtype)).save_pretrained(path, max_shard_size="130KB")
    assert len(list(path.glob("*.safetensors"))) > 5
    return path


def loaded(path):
    """The model after it has generated text, by when its weights are decompressed."""
    import torch
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    tokens = model.generate(
        torch.tensor([[5, 6, 7]]), min_new_tokens=8, max_new_tokens=8, do_sample=False
    )
    return model, tokens[0].tolist()


def assert_equal_models(compressed, plain):
    (model, text), (reference, want) = loaded(compressed), loaded(plain)
    weights = model.state_dict()
    for name, weight in reference.state_dict().items():
        assert weights[name].dtype == weight.dtype, name
        assert weights[name].equal(weight), name
    assert len(text) == 11 and text == want
    return model


@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_gets_the_weights_that_qtool_does(scheme, llama, run):
    Path("recipe.toml").write_text(RECIPE)
    run("quantize", llama, "-o out --layout compressed-tensors", SCHEMES[scheme])
    run("dequantize out -o back")
    run("compare", llama, "back --min-sqnr 15")
    run("compare", llama, "back", status=1)
    model = assert_equal_models("out", "back")
    tied = model.lm_head.weight.data_ptr() == model.model.embed_tokens.weight.data_ptr()
    assert tied == model.config.tie_word_embeddings


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK"]
)
def test_reads_what_the_compressed_tensors_library_writes(preset, run):
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)).bfloat16()
    model.config.dtype = torch.bfloat16
    apply_quantization_config(
        model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    )
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data.uniform_(0.005, 0.01)
        elif name.endswith("weight_zero_point") and "ASYM" in preset:
            parameter.data.random_(-3, 4)
        elif name.endswith("weight_zero_point"):
            parameter.data.zero_()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("theirs")
    compressor.update_config("theirs")
    run("dequantize theirs -o back")
    weights = loaded("theirs")[0].state_dict()
    for name, weight in loaded("back")[0].state_dict().items():
        assert weights[name].equal(weight), name


@pytest.mark.parametrize(
    "repository", ["sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"]
)
def test_real_models_convert_and_come_back(repository, run):
    from safetensors.numpy import load_file

    snapshot = downloaded(repository)
    run(
        "quantize",
        snapshot,
        "-o out --dtype int8 --axis 0 --scale-dtype float16 --calibrate minmax",
    )
    run("dequantize out -o back")
    before, codes, after = (
        load_file(Path(p, "model.safetensors")) for p in (snapshot, "out", "back")
    )
    assert {k: (v.dtype, v.shape) for k, v in before.items()} == {
        k: (v.dtype, v.shape) for k, v in after.items()
    }
    converted = [name for name in before if codes[name].dtype == np.int8]
    assert len(converted) > 20
    for name in before.keys() - converted:
        assert_same(after[name], before[name])
    for name, q in qtool.load_all("out").items():
        if name in converted:
            scale = q.scale.astype(np.float32).reshape(-1, *[1] * (len(q.shape) - 1))
            np.testing.assert_array_equal(codes[name], np.rint(before[name] / scale))
            assert_same(after[name], codes[name] * scale)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_keras_loads_its_file_after_fake(dtype, run):
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    def build():
        layers = [keras.layers.Conv2D(4, 3, dtype=dtype), keras.layers.Dense(5, dtype=dtype)]
        return keras.Sequential([keras.Input((8, 8, 3)), *layers])

    def kernels(model):
        return [layer.kernel.value.detach().float().numpy() for layer in model.layers]

    keras.utils.set_random_seed(0)
    model, other = build(), build()
    model.save_weights("m.weights.h5")
    assert "--fake" in run("quantize m.weights.h5 --dtype int8 --axis -1 -o codes.h5").stderr
    run("quantize m.weights.h5 --dtype int8 --axis -1 --fake")
    other.load_weights("m.quantized.weights.h5")
    for before, after in zip(kernels(model), kernels(other), strict=True):
        want = qtool.dequantize(qtool.quantize(before, dtype="int8", axis=-1), dtype=dtype)
        assert_same(after, want)
