"""What statistics decide beyond the codes: the types for a size, and scales for activations."""

import json
import os
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same
from gguf_models import digest, model_keys, noise, types_of, write
from safetensors.numpy import load_file, save_file
from test_schemes import DENSE, SPARSE, Q, format_of, layers, write_model, write_recipe, written

import qtool
from qtool.models.size import Step, spend
from qtool.ops.products import keys_of

GGUF = "quantize m-f32.gguf --activations seen.safetensors"
CHECKPOINT = "quantize model --activations seen.safetensors --calibrate mse"
DELICATE, ROBUST = "blk.1.attn_v.weight", "blk.2.ffn_up.weight"


def write_statistics(tensors, gains=(), gradients=True):
    """Inputs are uncorrelated and reach 7. `gains` says how much some weights' errors count."""
    arrays, weights = {}, {}
    for name, weight in tensors.items():
        rows, width = weight.shape
        own = {"tokens": np.int64([10**4]), "squares": np.ones((1, width), np.float32)}
        own |= {"products": np.eye(width, dtype=np.float32)[np.tri(width, dtype=bool)][None]}
        own |= {"rows": keys_of(weight)[None], "largest": np.float32([7])}
        if gradients:
            own["gradients"] = np.full((1, rows, 1), dict(gains).get(name, 1), np.float32)
        if "v_proj" in name:
            own["cache"] = np.float32([14, 3.5])
        arrays |= {f"{name}.{suffix}": array for suffix, array in own.items()}
        weights[name] = {"input": name}
    described = json.dumps({"version": 2, "weights": weights})
    save_file(arrays, "seen.safetensors", {"qtool.activations": described})


@pytest.fixture
def gguf(folder):
    parts = {"attn_v": 256, "ffn_up": 256, "ffn_down": 96}
    shapes = {f"blk.{n}.{part}.weight": (16, parts[part]) for n in range(3) for part in parts}
    tensors = {name: noise(name, *shape) for name, shape in shapes.items()}
    write("m-f32.gguf", tensors | {"output_norm.weight": noise("n", 256)}, model_keys("llama", 3))
    write_statistics(tensors, {DELICATE: 300, ROBUST: 0.003})
    return tensors


def bits_of(report):
    return {tensor["name"]: tensor["bits_per_value"] for tensor in report["tensors"]}


def test_bytes_go_where_they_save_most():
    ladders = [
        [Step(size, gain * 4.0**-size, None) for size in (2, 3, 4, 8)] for gain in (1, 5, 40, 900)
    ]
    for spare in (0, 1, 2, 3, 24):
        fitting = [s for s in product(*ladders) if sum(step.nbytes for step in s) <= 8 + spare]
        best = min(fitting, key=lambda steps: sum(step.kl for step in steps))
        assert spend(ladders, spare) == list(best)


def test_a_gguf_fills_its_size_and_beats_a_mix(gguf, report):
    named = report(GGUF, "--scheme Q4_K_S")
    done = report(GGUF, "--size", named["file_bytes"], "-o sized.gguf")
    assert 0.99 * named["file_bytes"] <= os.path.getsize("sized.gguf") <= named["file_bytes"]
    assert done["predicted_kl"] < named["predicted_kl"] / 2 and not done["warnings"]
    bits = bits_of(done)
    assert bits[DELICATE] == max(bits.values()) > 6 and bits[ROBUST] == min(bits.values()) < 3


def test_attention_gets_more_bits_than_an_mlp_with_the_same_statistics(folder, report):
    parts = "attn_v", "attn_q", "ffn_up"
    tensors = {f"blk.0.{part}.weight": noise("same", 16, 256) for part in parts}
    write("m-f32.gguf", tensors, model_keys("llama", 1))
    write_statistics(tensors)
    size = report(GGUF, "--scheme Q4_0 --dry-run")["file_bytes"]
    bits = bits_of(report(GGUF, "--size", size))
    values, queries, mlp = (bits[name] for name in tensors)
    assert values > queries > mlp


def test_the_choice_is_shown_kept_and_made_again(gguf, run, report):
    write_recipe(("blk.0.ffn_up", 'dtype = "q8_0"'))
    flags = "--bits 9 --recipe recipe.toml --skip blk.0.attn_v"
    planned = report(GGUF, flags, "--dry-run --save-recipe saved.toml")
    assert not Path(planned["output"]).exists() and planned["output"] == "m-9bpw.gguf"
    run(GGUF, flags)
    values = 256 + sum(weight.size for weight in gguf.values())
    assert planned["file_bytes"] == os.path.getsize("m-9bpw.gguf") <= 9 * values / 8
    types = types_of("m-9bpw.gguf")
    assert (types["blk.0.ffn_up.weight"], types["blk.0.attn_v.weight"]) == ("Q8_0", "F32")
    run(GGUF, "--recipe saved.toml --skip blk.0.attn_v -o again.gguf")
    assert digest("again.gguf") == digest("m-9bpw.gguf")


def test_a_size_that_cannot_be_met_names_the_smallest(gguf, run):
    hint = run(GGUF, "--size 1KB", status=2).stderr
    size, bits = re.search(r"smallest is (--size \S+), or (--bits \S+)", hint).groups()
    run(GGUF, size, "--dry-run")
    run(GGUF, bits, "--dry-run")
    run(GGUF, "--bits", float(bits.split()[1]) - 0.011, status=2)


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--size big", "like 8GB"),
        ("--size 1GB --bits 4", "give one of them"),
        ("--size 1GiB", "fits that size as it is"),
        ("--bits nan", "above 0"),
        ("--size 1GB --scheme Q4_0", "which choose the types"),
        ("--size 1GB -o out.npz", "a folder or a GGUF"),
        ("--scheme Q4_0 --save-recipe r.toml", "keeps the choice of --size"),
        ("--size 1GB --save-recipe m-f32.gguf", "would replace an input"),
        ("--scheme Q4_0 --kv-cache fp8", "give a checkpoint"),
    ],
)
def test_refusals(flags, words, gguf, run):
    assert words in run(GGUF, flags, status=2).stderr


def test_a_size_needs_floats_and_gradients(gguf, run):
    run(GGUF, "--scheme Q8_0")
    assert "is quantized" in run("quantize m-Q8_0.gguf --bits 5", status=2).stderr
    write_statistics(gguf, gradients=False)
    assert "has no gradients" in run(GGUF, "--size 1GB", status=2).stderr


def test_a_checkpoint_keeps_to_what_its_consumers_load(run, report):
    tensors = write_model([*layers(SPARSE), "lm_head"], "mixtral", tie_word_embeddings=False)
    write_statistics(tensors, {Q: 1e3, "lm_head.weight": 0.01})
    done = report(CHECKPOINT, "--size 530KB -o out --save-recipe saved.toml")
    assert done["file_bytes"] <= 530_000 and not done["warnings"]
    assert [format_of(module) for module in layers(DENSE)[:3]] == ["int8"] * 3
    assert format_of("lm_head") == "int4"
    assert len({bits for name, bits in bits_of(done).items() if "experts" in name}) == 1
    run(CHECKPOINT, "--recipe saved.toml -o again")
    assert digest("again/model.safetensors") == digest("out/model.safetensors")


def test_gptq_is_the_default_with_products_and_a_rule_keeps_it(report):
    write_statistics(write_model(DENSE))
    write_recipe(("o_proj", "block-size = 32"))
    command = "quantize model --scheme W4A16 --activations seen.safetensors --recipe recipe.toml"
    for flags in ("", "--calibrate gptq"):
        assert all("gptq" in t["on_host"] for t in report(command, flags, "--dry-run")["tensors"])


def test_a_size_is_checked_before_the_model_is_run(gguf, run):
    assert "the smallest is" in run("quantize m-f32.gguf --size 1KB", status=2).stderr


@pytest.mark.parametrize("method", ["mse", "gptq"])
def test_fixed_scales_give_the_largest_code_to_the_largest_value(method, run):
    tensors = write_model(layers(DENSE))
    write_statistics(tensors)
    run(CHECKPOINT.replace("mse", method), "--scheme FP8 --scheme NVFP4 --kv-cache fp8")
    attention = "model.layers.1.self_attn"

    def stored(scheme, name):
        return qtool.load(f"model-{scheme}/model.safetensors:{attention}.{name}")

    assert_same(stored("FP8", "q_proj.input_scale"), np.float32([7 / 448]))
    assert_same(stored("NVFP4", "q_proj.input_global_scale"), np.float32([448 * 6 / 7]))
    assert_same(stored("FP8", "k_scale"), np.float32([14 / 448]))
    assert_same(stored("NVFP4", "v_scale"), np.float32([3.5 / 448]))
    assert written("model-FP8")["kv_cache_scheme"]["strategy"] == "tensor"
    # vLLM would round the fused weights again if their scales differed.
    names = [f"{attention}.{x}_proj.weight" for x in "qkv"]
    scale = max(np.abs(tensors[name]).max() for name in names) / np.float32(448)
    for name in names:
        found = qtool.load(f"model-FP8:{name}")
        assert found.scale == scale
        assert_same(found.data, qtool.quantize(tensors[name], dtype="fp8", scale=scale).data)
    run("dequantize model-FP8 -o plain")
    assert load_file("plain/model.safetensors").keys() == tensors.keys()


@pytest.mark.consumers
def test_without_statistics_the_model_is_run(run, report):
    from test_observe import save

    save("LlamaForCausalLM")
    text = "--text text.txt --context 64"
    planned = report("quantize model --scheme FP8 --kv-cache fp8 --dry-run")
    run("observe model -o seen.safetensors --diagonal", text)
    run("quantize model --scheme FP8 --kv-cache fp8 -o given --activations seen.safetensors")
    done = report("quantize model --scheme FP8 --kv-cache fp8 -o observed", text)
    assert digest("observed/model.safetensors") == digest("given/model.safetensors")
    assert planned["file_bytes"] == done["file_bytes"]
    assert "predicted_kl" in report("quantize model --scheme NVFP4 -o four", text)
    assert report("quantize model --bits 12 -o sized", text)["predicted_kl"] > 0
    run("verify model sized", text)
