"""Named schemes, families and experts, with no framework. test_families.py loads them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import qtool
from qtool.models import experts, views

DENSE = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
SPARSE = [*DENSE[:4], "mlp.gate", *(f"mlp.experts.{e}.w{n}" for e in "01" for n in "123")]
Q = "model.layers.0.self_attn.q_proj.weight"
W4A16 = {"dtype": "int4", "calibrate": "mse", "signed_scales": True}


def layers(modules, prefix="model.layers"):
    return [f"{prefix}.{layer}.{module}" for layer in range(3) for module in modules]


def write_model(modules, model_type="llama", shape=(128, 128), shapes=(), **config):
    rng = np.random.default_rng(0)
    shapes = {f"{module}.weight": shape for module in modules} | dict(shapes)
    tensors = {name: rng.standard_normal(size, np.float32) for name, size in shapes.items()}
    Path("model").mkdir()
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    config = {"model_type": model_type, "dtype": "float32", **config}
    Path("model/config.json").write_text(json.dumps(config))
    return tensors


def written(path="out"):
    return json.loads(Path(path, "config.json").read_text())["quantization_config"]


def format_of(module, path="out"):
    """How a consumer takes a linear layer of this name: its type and bits, or None."""

    def matches(entries):
        return any(e == module or (e[:3] == "re:" and re.match(e[3:], module)) for e in entries)

    config = written(path)
    if matches(config["ignore"]):
        return None
    groups = config["config_groups"].values()
    found = [group for group in groups if matches(group["targets"])]
    (group,) = found or [group for group in groups if "Linear" in group["targets"]]
    return "{type}{num_bits}".format(**group["weights"])


def write_recipe(*rules):
    text = "".join(f'[[rule]]\ntensor = "{glob}"\n{line}\n' for glob, line in rules)
    Path("recipe.toml").write_text(text)


@pytest.mark.parametrize(
    "flags, width, stored, strategy, inputs",
    [
        ("FP8_DYNAMIC", 128, "F8_E4M3", "channel", "token"),
        ("fp8_block", 128, "F8_E4M3", "block", "group"),
        ("fp8_block", 96, "F8_E4M3", "channel", "token"),
        ("fp8_block --axis 0", 128, "F8_E4M3", "channel", "token"),
        ("W8A8", 128, "I8", "channel", "token"),
        ("W8A16", 128, "I32", 128, None),
        ("W8A16", 96, "I32", "channel", None),
        ("w4a16", 256, "I32", 128, None),
        ("w4a16", 192, "I32", 64, None),
        ("W4A16 --block-size 32 --calibrate mse", 128, "I32", 32, None),
        ("W8A8 --dtype int4", 128, "I32", 128, None),
        ("NVFP4A16", 128, "U8", 16, None),
        ("MXFP4A16", 128, "U8", 32, None),
    ],
)
def test_schemes_and_what_refines_them(flags, width, stored, strategy, inputs, run, report):
    write_model(layers(DENSE), shape=(128, width))
    assert not report("quantize model -o out --scheme", flags)["warnings"]
    (group,) = written()["config_groups"].values()
    assert group["weights"].get("group_size", group["weights"]["strategy"]) == strategy
    assert group.get("input_activations", {}).get("strategy") == inputs
    assert (group["targets"], written()["ignore"]) == (["Linear"], ["lm_head"])
    with safe_open("out/model.safetensors", "numpy") as file:
        assert file.get_slice(Q if inputs else Q + "_packed").get_dtype() == stored
    run("compare model out --min-sqnr 15")


def test_w8a8_stores_plain_codes(run):
    tensors = write_model(layers(DENSE))
    run("quantize model -o out --scheme W8A8 --calibrate minmax")
    want = qtool.quantize(tensors[Q], dtype="int8", axis=0)
    assert_same(load_file("out/model.safetensors")[Q], np.asarray(want))


def test_a_rule_inherits_the_scheme_unless_it_names_another_type(run):
    write_model(layers(DENSE))
    write_recipe(("*o_proj*", 'calibrate = "mse"'), ("*mlp*", 'dtype = "int4"'))
    run("quantize model -o out --scheme FP8_DYNAMIC --recipe recipe.toml")
    groups = written()["config_groups"].values()
    assert ["input_activations" in group for group in groups] == [False, True]
    assert list(map(format_of, layers(DENSE))) == (["float8"] * 4 + ["int4"] * 3) * 3


def test_tiles_do_not_span_fused_weights(report):
    write_model(layers(DENSE), shapes={Q: (192, 128)})
    tensors = report("quantize model -o out --scheme FP8_BLOCK")["tensors"]
    assert {t["name"] for t in tensors if t["axis"] == 0} == {
        f"{module}.weight" for module in layers(DENSE)[:3]
    }


def test_targets_survive_renaming_and_tell_a_tower_from_the_language_model(run):
    text, tower = layers(DENSE, "language_model.model.layers"), "vision_tower.model.layers"
    write_model(text + layers(DENSE, tower), "llava", text_config={"model_type": "llama"})
    write_recipe(("lang*.1.self_attn.*", 'dtype = "int8"'), ("vis*.2.mlp.*", 'dtype = "fp8"'))
    run("quantize model -o out --scheme W4A16 --recipe recipe.toml --skip 'lang*[02].mlp.down*'")
    stored = qtool.load_all("out")
    names = {"int4": "int4", "int8": "int8", "float8_e4m3fn": "float8", "float32": None}
    seen = set()
    for module in text + layers(DENSE, tower):
        loaded = "model." + module.replace("language_model.model", "language_model")
        want = names[str(stored[f"{module}.weight"].dtype)]
        assert format_of(module) == format_of(loaded) == want, module
        seen.add(want)
    assert seen == {*names.values()} and format_of("language_model.lm_head") is None


def test_a_family_s_own_renames_and_tied_head(run):
    write_model(layers(["output.dense", "attention.output.dense"], "vit.encoder.layer"), "vit")
    run("quantize model -o out --scheme W8A16 --skip vit.encoder.layer.1.output.dense.weight")
    assert format_of("vit.layers.1.mlp.fc2") is format_of("layers.1.mlp.fc2") is None
    assert format_of("vit.layers.1.attention.o_proj") == format_of("vit.layers.0.mlp.fc2") == "int8"
    config = Path("model/config.json")
    config.write_text(config.read_text().replace("vit", "whisper"))
    run("quantize model -o tied --scheme W8A16")
    assert format_of("proj_out", "tied") is None and format_of("proj_out") == "int8"


@pytest.mark.parametrize(
    "flags, tower, converted",
    [
        ("--scheme FP8_DYNAMIC", "clip_vision_model", False),
        ("--layout compressed-tensors", "clip_vision_model", True),
        ("--layout compressed-tensors", "siglip_vision_model", False),
        ("--layout compressed-tensors --dtype fp8", "siglip_vision_model", True),
    ],
)
def test_towers(flags, tower, converted, report):
    modules = layers(DENSE) + layers(["fc1"], "vision_tower.layers")
    write_model(modules, "llava", vision_config={"model_type": tower})
    done = report("quantize model -o out", flags)
    assert bool(done["warnings"]) == bool(format_of("model.vision_tower.layers.0.fc1")) == converted
    assert done["unconverted_share"] == (0 if converted else 3 / 24)


def test_a_converted_head_is_named_for_vllm(run):
    write_model([*layers(DENSE), "lm_head"], tie_word_embeddings=False)
    run("quantize model -o out --scheme W4A16 --tensor '*proj*' --tensor lm_head.weight")
    assert written()["config_groups"]["group_0"]["targets"] == [r"re:(.*\.)?lm_head$", "Linear"]
    assert not written()["ignore"]


@pytest.mark.parametrize(
    "family, modules, flags, message",
    [
        ("novel", DENSE, "--scheme W4A16", "'novel'.*qtool verify"),
        ("t5", DENSE, "--scheme W4A16", "transformers cannot.*FP8_DYNAMIC loads"),
        ("t5", DENSE, "--scheme FP8_DYNAMIC", None),
        ("mixtral", SPARSE, "--scheme W4A16", None),
        ("mixtral", SPARSE, "--scheme FP8_DYNAMIC", None),
        ("mixtral", SPARSE, "--scheme NVFP4A16", "transformers cannot.*global scales"),
        ("mixtral", SPARSE, "--scheme W4A16 --asymmetric", "transformers cannot.*zero points"),
        ("mixtral", SPARSE, "--scheme W4A16 --skip '*.0.mlp.*'", "unconverted experts"),
        ("mixtral", SPARSE, "--dtype fp8", "vLLM.*--scheme FP8_DYNAMIC"),
        ("llama", DENSE, "--dtype fp8 --block-size 128x128", "vLLM.*--scheme FP8_BLOCK"),
        ("llama", DENSE, "--dtype fp8 --block-size 32", "vLLM cannot load float8 in blocks"),
        ("llama", DENSE, "--dtype int4 --block-size 16", "blocks of 16"),
        ("bert", ["query", "key", "value"], "--skip '*key*'", "vLLM fuses them"),
    ],
)
def test_what_a_consumer_cannot_load_is_warned_of(family, modules, flags, message, report):
    write_model(layers(modules), family)
    warnings = report("quantize model -o out --layout compressed-tensors", flags)["warnings"]
    assert len(warnings) == bool(message)
    assert all(re.search(message, warning) for warning in warnings)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("W3A16", "FP8_DYNAMIC, FP8_BLOCK, W8A8"),
        ("W8A8 --asymmetric", "W8A16 takes both"),
        ("FP8_BLOCK --block-size 128x96", "use --axis 0"),
        ("W4A16 --skip '*experts.1.*'", "a layer's experts as one"),
        ("W4A16 --skip '*.w2.*'", "a layer's experts as one"),
    ],
)
def test_refusals(flags, message, run):
    write_model(layers(SPARSE), "mixtral")
    assert message in run("quantize model -o out --scheme", flags, status=2).stderr


def test_the_experts_group_comes_first_and_covers_vllm_s_names(run):
    write_model(layers([*SPARSE, "mlp.shared_experts.w2"]), "mixtral")
    write_recipe(("*shared*", 'dtype = "int8"'), ("*attn*", 'dtype = "int8"'))
    run("quantize model -o out --scheme W4A16 --recipe recipe.toml")
    assert written()["config_groups"]["group_0"]["targets"] == [r"re:(.*\.)?experts\..*$"]
    assert format_of("model.layers.2.mlp.experts.0.gate_proj") == "int4"
    assert format_of("model.layers.2.mlp.shared_experts.w2") == "int8"


@pytest.mark.parametrize("pair", ["w1 w3", "q_a_proj kv_a_proj_with_mqa", "in_proj_b in_proj_a"])
def test_each_fused_set_shares_a_global_scale(pair, run):
    write_model([*pair.split(), "other"])
    run("quantize model -o out --scheme NVFP4A16")
    first, second, other = (
        qtool.load(f"out:{name}.weight").global_scale for name in (*pair.split(), "other")
    )
    assert first == second != other


STACKS = {"mlp.experts.gate_up_proj": (3, 64, 64), "mlp.experts.down_proj": (3, 32, 64)}


def test_stacked_experts_that_stay_are_reported_and_ignored(run, report):
    write_model(["self_attn.o_proj"], "gpt_oss", (96, 64), STACKS)
    done = report("quantize model -o out --scheme W4A16")
    assert "75% of the bytes" in done["warnings"][0] and done["unconverted_share"] == 0.75
    assert "75.0% of the bytes" in run("quantize model -o again --scheme W4A16").stderr
    assert format_of("model.mlp.experts.0.w1") is None


@pytest.mark.parametrize("chunk", ["", "200"])
@pytest.mark.parametrize("family", ["llama4_text", "qwen3_5_moe_text"])
def test_stacked_experts_are_split(family, chunk, run, monkeypatch):
    monkeypatch.setattr(views, "BAND_BYTES", 2000)
    monkeypatch.setenv("QTOOL_CHUNK", chunk)
    tensors, turned = write_model([], family, shapes=STACKS), family == "llama4_text"
    assert "warning" not in run("quantize model -o out --scheme W4A16 --block-size 32").stderr
    run("dequantize out -o back")
    back = load_file("back/model.safetensors")
    for name, stack in tensors.items():
        weights = stack.transpose(0, 2, 1) if turned else stack
        want = np.asarray(qtool.dequantize(qtool.quantize(weights, block_size=32, **W4A16)))
        for index, projection in enumerate(kinds := experts.PROJECTIONS[name.split(".")[-1]]):
            got = qtool.dequantize(qtool.load(f"out:mlp.experts.2.{projection}.weight"))
            assert_same(got, np.split(want[2], len(kinds))[index])
        if turned:
            assert_same(back[name], want.transpose(0, 2, 1))
    assert len(back) == (2 if turned else 9)


def test_a_quantized_model_is_converted_in_one_pass(run):
    write_model(layers(DENSE))
    run("quantize model -o first --scheme FP8_BLOCK")
    run("dequantize first -o plain")
    for source, target in (("first", "direct"), ("plain", "out")):
        run("quantize", source, "-o", target, "--scheme W4A16 --skip '*.1.mlp.down_proj.weight'")
    direct, stepwise = (load_file(f"{path}/model.safetensors") for path in ("direct", "out"))
    assert direct.keys() == stepwise.keys() and written("direct") == written()
    for name in direct:
        assert_same(direct[name], stepwise[name])
