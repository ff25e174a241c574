"""The obvious command gives the best result: defaults, what rules inherit, and what is refused."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same
from gguf_models import build, digest, noise, types_of
from test_scheme_bytes import write_model as write_family
from test_schemes import (
    DENSE,
    SPARSE,
    W4A16,
    Q,
    format_of,
    layers,
    write_model,
    write_recipe,
    written,
)

import qtool
from qtool.models.model import Model
from qtool.models.names import Role
from qtool.run.files import Files, read_options

OUTSIDE = {"model.embed_tokens.weight": (64, 128), "model.norm.weight": (128,)}


def values_of(folder):
    return {
        name: np.asarray(qtool.dequantize(t) if t.scale is not None else t)
        for name, t in qtool.load_all(folder).items()
    }


def by_name(report, key):
    return {tensor["name"]: tensor[key] for tensor in report["tensors"]}


@pytest.mark.parametrize(
    "flags",
    [
        "--scheme W4A16",
        "--dtype int4 --layout compressed-tensors",
        "--dtype int4",
        "--dtype int4 --fake",
    ],
)
def test_a_checkpoint_gets_the_same_defaults_in_every_way(flags, run):
    tensors = write_model(layers(DENSE), shapes=OUTSIDE)
    run("quantize model -o out", flags)
    found = values_of("out")
    for name, weight in tensors.items():
        want = (
            weight
            if name in OUTSIDE
            else qtool.dequantize(qtool.quantize(weight, block_size=128, **W4A16))
        )
        assert_same(found[name], want)


def test_the_report_says_what_chose_each_option(report):
    write_model(layers(DENSE))
    write_recipe(("o_proj", "block-size = 32"))
    done = report("quantize model -o out --scheme W4A16 --recipe recipe.toml --no-signed-scales")
    reasons = {"scheme": "flag", "dtype": "scheme", "block_size": "scheme", "signed_scales": "flag"}
    reasons |= {"calibrate": "default", "scale_dtype": "default"}
    assert by_name(done, "chosen_by")[Q] == reasons
    own = by_name(done, "chosen_by")[Q.replace("q_proj", "o_proj")]
    assert own == reasons | {"block_size": "recipe.toml, rule 1"}


@pytest.mark.parametrize("family", ["llama", "llama4_text"])
@pytest.mark.parametrize("scheme", ["W4A16", "FP8_BLOCK", "W8A8", "NVFP4A16"])
def test_fake_gives_the_folder_of_dequantize(family, scheme, run):
    write_family(family)
    run("quantize", family, "-o codes --scheme", scheme)
    run("dequantize codes -o back")
    assert "warning" not in run("quantize", family, "-o fake --fake --scheme", scheme).stderr
    run("compare back fake")
    assert Path("fake/config.json").read_text().count("quantization") == 0


def test_fake_has_the_type_that_block_formats_load_in(run):
    write_model(layers(DENSE))
    run("quantize model -o fake --scheme MXFP4A16 --fake")
    assert qtool.load(f"fake:{Q}").dtype == "bfloat16"
    assert json.loads(Path("fake/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    "flags, grain",
    [("--scheme W4A16", {"block_size": 128, "block_axis": 0}), ("", {"axis": 1, "dtype": "int8"})],
)
def test_weights_that_lie_transposed_are_grouped_by_their_inputs(flags, grain, run):
    [weight] = write_model(["h.0.attn.c_attn"], "gpt2", (128, 40)).values()
    assert "add --fake" in run("quantize model -o refused --scheme W4A16", status=2).stderr
    run("quantize model -o out --fake", flags)
    assert_same(qtool.load("out"), qtool.dequantize(qtool.quantize(weight, **W4A16 | grain)))


@pytest.mark.parametrize(
    "line, options",
    [
        ("block-size = 16", {"block_size": 16}),
        ("axis = 0", {"block_size": None, "axis": 0}),
        ('dtype = "int8"', {"dtype": "int8"}),
        ('dtype = "fp8"', {"dtype": "fp8", "signed_scales": None}),
        ('dtype = "nvfp4"', {"dtype": "nvfp4", "signed_scales": None, "block_size": None}),
        ("asymmetric = true", {"symmetric": False, "signed_scales": None}),
    ],
)
def test_a_rule_inherits_the_flags_that_go_with_it(line, options, run):
    weight = noise("w", 8, 64)
    qtool.save("w.npz", {"w": weight})
    write_recipe(("w", line))
    run(
        "quantize w.npz -o q.npz --dtype int4 --block-size 32 --calibrate mse --signed-scales",
        "--recipe recipe.toml",
    )
    want = qtool.quantize(weight, **W4A16 | {"block_size": 32} | options)
    assert_same(qtool.dequantize(qtool.load("q.npz")), qtool.dequantize(want))


def test_a_rule_may_name_a_scheme(run):
    write_model(layers(DENSE))
    write_recipe(("o_proj", 'scheme = "w8a8"'), ("mlp", 'scheme = "W8A16"'))
    run("quantize model -o out --dtype int4 --recipe recipe.toml")
    assert list(map(format_of, layers(DENSE)[:7])) == ["int4"] * 3 + ["int8"] * 4
    groups = written()["config_groups"].values()
    assert ["input_activations" in group for group in groups] == [True, False, False]
    write_recipe(("o_proj", 'scheme = "Q4_K_M"'))
    refused = run("quantize model --scheme W4A16 --recipe recipe.toml", status=2)
    assert "Q4_K_M is a mix for GGUF" in refused.stderr


def test_a_rule_may_name_a_mix(run):
    build("in.gguf", 8, ["attn_v", "ffn_down"])
    write_recipe(("ffn_down", 'scheme = "Q5_K_M"'))
    run("quantize in.gguf --scheme Q4_0 --recipe recipe.toml")
    run("quantize in.gguf --scheme Q4_0 --scheme Q5_K_M -o .")
    low, high = types_of("in-Q4_0.gguf"), types_of("in-Q5_K_M.gguf")
    run("quantize in.gguf --scheme Q4_0 --recipe recipe.toml -o mixed.gguf")
    assert types_of("mixed.gguf") == low | {name: high[name] for name in high if "down" in name}


def test_a_recipe_is_an_input(run):
    qtool.save("w.npz", {"w": noise("w", 8)})
    write_recipe(("w", 'dtype = "int8"'))
    refused = run("quantize w.npz --recipe recipe.toml -o recipe.toml", status=2)
    assert "is an input of this run" in refused.stderr and "int8" in Path("recipe.toml").read_text()


def test_quantizing_again_is_warned_of_and_the_same_form_is_copied(run, report):
    write_model(layers(DENSE))
    run("quantize model -o first --scheme W4A16 --calibrate minmax")
    [warning] = report("quantize first -o again --scheme W4A16 --block-size 32")["warnings"]
    assert "quantized already" in warning and "SQNR counts only the new one" in warning
    [warning] = report("quantize first -o same --scheme W4A16")["warnings"]
    assert "so copied" in warning
    assert digest("same/model.safetensors") == digest("first/model.safetensors")


@pytest.mark.parametrize("dtype", ["int4", "fp4", "int8", "e8m0"])
def test_a_model_is_not_cast_to_a_type_that_needs_scales(dtype, run):
    write_model(layers(DENSE))
    assert "use qtool quantize" in run("cast model --dtype", dtype, status=2).stderr


def test_cast_of_a_quantized_gguf_gives_its_values(run):
    build("in.gguf", 1, ["attn_v"])
    run("quantize in.gguf --scheme Q4_0")
    run("cast in-Q4_0.gguf --dtype f16 -o cast.gguf")
    run("dequantize in-Q4_0.gguf --dtype f16 -o back.gguf")
    assert digest("cast.gguf") == digest("back.gguf")


@pytest.mark.parametrize("has_config", [False, True])
def test_a_lora_adapter_is_refused(has_config, run):
    modules = layers(DENSE, "base_model.model.model.layers")
    write_model([f"{module}.lora_{factor}" for module in modules for factor in "AB"])
    if not has_config:
        Path("model/config.json").rename("model/adapter_config.json")
    for flags in ("--scheme W4A16", "--dtype int4 --fake"):
        assert "is a LoRA adapter" in run("quantize model", flags, status=2).stderr
    run("cast model --dtype bf16")


TABLES = ["cond_type_embedding", "iou_token", "embeddings.1", "blocks.0.mask_tokens"]


def test_another_kind_of_model_keeps_its_tables(report):
    write_model([*TABLES, "frame_slots", "blocks.0.attn.to_q"], None, _class_name="VideoModel")
    assert list(by_name(report("quantize model --scheme W4A16"), "to")) == [
        "blocks.0.attn.to_q.weight"
    ]


def test_a_convolutional_network_gets_a_scale_for_each_filter(report, rng):
    shapes = {"conv.weight": (32, 32, 3, 3), "bn.weight": (32,), "fc.weight": (8, 32)}
    qtool.save("model/", {name: rng.standard_normal(s, np.float32) for name, s in shapes.items()})
    Path("model/config.json").write_text('{"architecture": "resnet"}')
    found = by_name(report("quantize model --dtype int4 --fake"), "axis")
    assert found == {"conv.weight": 0, "fc.weight": None}
    assert list(by_name(report("quantize model -o out --scheme W8A16"), "to")) == ["fc.weight"]


def test_the_hints_for_a_checkpoint_lead_somewhere(run):
    write_model(layers(DENSE), shape=(128, 96))
    hint = run("quantize model --scheme Q4_K_M", status=2).stderr
    assert "convert_hf_to_gguf.py" in hint and "--scheme W4A16" in hint and "--dtype" not in hint
    assert "warning" not in run("quantize model -o a --scheme W4A16").stderr
    for dtype, has_layout in (("int4", True), ("int16", False), ("q8_0", False)):
        hint = run("quantize model -o b --force --dtype", dtype).stderr
        assert "--fake" in hint and ("--layout" in hint) == has_layout
        assert "warning" not in run("quantize model -o c --force --fake --dtype", dtype).stderr
    assert (
        "warning" not in run("quantize model -o d --dtype int4 --layout compressed-tensors").stderr
    )


def test_what_no_consumer_loads_is_refused(run):
    write_family("mixtral")
    flags = "--layout compressed-tensors --dtype fp8 --block-size 32"
    hint = run("quantize mixtral", flags, status=2).stderr
    assert "would load nowhere" in hint and "--scheme FP8_DYNAMIC" in hint
    assert "warning" not in run("quantize mixtral --scheme FP8_DYNAMIC").stderr


def test_a_rule_converts_a_matrix_that_might_have_been_a_table(run):
    write_model(["proj_out", "blocks.0.attn.to_q"], "novel")
    write_recipe(("proj_out", 'dtype = "int8"'))
    run("quantize model -o out --scheme W4A16 --recipe recipe.toml")
    assert format_of("proj_out") == "int8"


def test_a_model_describes_its_tensors_in_either_container(folder):
    write_model([*layers(SPARSE, "encoder.layer"), "lm_head"], "mixtral")
    build("in.gguf", 3, ["attn_v", "ffn_gate_inp", "ffn_up_exps"], experts=2)
    with closing(Files(read_options())) as files:
        checkpoint, gguf = (Model(files.open(path)).tensors for path in ("model", "in.gguf"))
    up = checkpoint["encoder.layer.2.mlp.experts.1.w3.weight"]
    assert (up.role, up.layer, up.expert, up.transposed) == (Role.LINEAR, 2, 1, False)
    assert up.fused == (up.name.replace("w3", "w1"), up.name)
    for name, role in (("self_attn.v_proj", Role.LINEAR), ("mlp.experts.0.w3", Role.EXPERTS)):
        [other] = checkpoint[f"encoder.layer.2.{name}.weight"].gguf_names
        assert (gguf[other].role, gguf[other].layer) == (role, 2)
    assert gguf["output.weight"].role is checkpoint["lm_head.weight"].role is Role.HEAD
    assert gguf["blk.0.ffn_gate_inp.weight"].role is Role.ROUTER
