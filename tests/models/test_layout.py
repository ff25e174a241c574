"""The compressed-tensors layout, byte by byte. test_consumers.py loads it in transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same
from safetensors.numpy import load_file, save_file

import qtool

LAYOUT = "quantize model -o out --layout compressed-tensors"
LINEAR = [*(f"self_attn.{x}_proj" for x in "qkvo"), "mlp.gate_proj", "mlp.up_proj"]
Q = "model.layers.0.self_attn.q_proj.weight"


def write_model(rng, rows=12, width=96, **config):
    names = [f"model.layers.0.{name}" for name in (*LINEAR, "mlp.gate")] + ["model.embed_tokens"]
    tensors = {f"{name}.weight": rng.standard_normal((rows, width), np.float32) for name in names}
    tensors["model.norm.weight"] = np.ones(width, np.float32)
    Path("model").mkdir(exist_ok=True)
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    Path("model/config.json").write_text(json.dumps({"dtype": "float32", **config}))
    return tensors


def config_of(path):
    return json.loads(Path(path, "config.json").read_text())


def unpack(words, bits, length):
    fields = words.view(np.uint32)[..., None] >> np.arange(0, 32, bits) & (1 << bits) - 1
    return fields.reshape(len(words), -1)[:, :length].astype(int) - (1 << bits - 1)


@pytest.mark.parametrize("chunk", ["", "10"])
@pytest.mark.parametrize(
    "flags, options, width",
    [
        ("", {"dtype": "int8", "axis": 0}, 96),
        ("--asymmetric", {"dtype": "int8", "axis": 0, "symmetric": False}, 35),
        ("--dtype int4", {"dtype": "int4", "block_size": 32}, 96),
        ("--dtype int4", {"dtype": "int4", "axis": 0}, 35),
        (
            "--dtype int4 --asymmetric --block-size 4",
            {"dtype": "int4", "block_size": 4, "symmetric": False},
            20,
        ),
    ],
)
def test_integers_are_packed_and_read_back(flags, options, width, chunk, run, rng, monkeypatch):
    tensors = write_model(rng, width=width)
    want = qtool.quantize(tensors[Q], **options)
    monkeypatch.setenv("QTOOL_CHUNK", chunk)
    run(LAYOUT, flags, "--calibrate minmax")
    stored, bits = load_file("out/model.safetensors"), int(options["dtype"][3:])
    np.testing.assert_array_equal(unpack(stored[Q + "_packed"], bits, width), want)
    assert_same(stored[Q + "_scale"], want.scale.reshape(12, -1))
    assert stored[Q + "_shape"].tolist() == [12, width] and Q not in stored
    if "symmetric" in options:
        offsets = unpack(stored[Q + "_zero_point"].T.copy(), bits, 12).T
        np.testing.assert_array_equal(offsets, want.offset.reshape(12, -1))
    run("dequantize out -o back")
    back = load_file("back/model.safetensors")
    assert back.keys() == tensors.keys() and config_of("back")["dtype"] == "float32"
    assert "quantization_config" not in config_of("back")
    assert_same(back[Q], qtool.dequantize(want))


@pytest.mark.parametrize("dtype", ["fp8", "mxfp4", "mxfp8", "nvfp4", "uint4"])
def test_inspect_and_compare_read_it(dtype, run, report, rng):
    write_model(rng)
    measured = {t["name"]: t["sqnr_db"] for t in report(LAYOUT, "--dtype", dtype)["tensors"]}
    assert len(measured) == len(LINEAR)
    assert config_of("out")["quantization_config"]["ignore"] == [
        "model.layers.0.mlp.gate",
        "lm_head",
        r"re:(.*\.)?gate$",
    ]
    for tensor in report("compare model out --min-sqnr 10")["tensors"][: len(LINEAR)]:
        assert round(tensor["sqnr_db"] - measured[tensor["name"]], 2) == 0
    assert report(f"inspect out:{Q}")["tensors"][0]["shape"] == [12, 96]


def test_fused_layers_share_the_global_scale(run, rng):
    tensors = write_model(rng)
    run(LAYOUT, "--dtype nvfp4")
    loaded = qtool.load_all("out")
    for members in (LINEAR[:3], LINEAR[3:4], LINEAR[4:]):
        names = [f"model.layers.0.{member}.weight" for member in members]
        largest = max(np.abs(tensors[name]).max() for name in names)
        assert {loaded[name].global_scale for name in names} == {np.float32(2688) / largest}
    assert config_of("out")["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    "flags, config, message",
    [
        ("--dtype int4 --block-size 128", {}, "width of 96: use --block-size 32 or 16"),
        ("--skip '*k_proj*'", {}, "vLLM fuses them"),
        ("--tensor '*up_proj*'", {}, "vLLM fuses them"),
        ("--tensor '*embed*'", {}, "not the N x K weight of a linear layer"),
        ("--scale-dtype bf16", {}, "leave out --scale-dtype"),
        ("--axis 1", {}, "a scale per row"),
        ("--dtype int16", {}, "choose from int8"),
        ("--scale 1", {}, "does not go with --layout"),
        ("", {"model_type": "gpt2"}, "K x N"),
        ("", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ],
)
def test_what_would_load_wrongly_is_refused(flags, config, message, run, rng, folder):
    write_model(rng, **config)
    assert message in run(LAYOUT, flags, status=2).stderr
    assert [path.name for path in folder.iterdir()] == ["model"]


def test_the_layout_needs_a_folder(run, rng):
    write_model(rng)
    refused = run("quantize model -o one.safetensors --layout compressed-tensors", status=2)
    assert "writes a folder" in refused.stderr


def test_a_compressed_checkpoint_is_dequantized_whole_or_not_at_all(run, rng):
    write_model(rng)
    assert "use --layout" in run("quantize model -o native --axis 0").stderr
    assert "warning" not in run(LAYOUT).stderr
    assert "dequantize all of it" in run("dequantize out -o part --tensor", Q, status=2).stderr


@pytest.mark.parametrize(
    "suffix, array, message",
    [
        ("_scale", None, "without weight_scale"),
        ("_scale", np.ones((5, 1), np.float32), "in place of float32"),
        ("_shape", np.int64([12, 200]), "packed in 8 bits"),
        ("_g_idx", np.arange(96, dtype=np.int32), "and the strategy channel"),
    ],
)
def test_a_damaged_checkpoint_is_named(suffix, array, message, run, rng):
    write_model(rng)
    run(LAYOUT)
    stored = load_file("out/model.safetensors") | {Q + suffix: array}
    save_file({k: v for k, v in stored.items() if v is not None}, "out/model.safetensors")
    assert message in run("dequantize out -o back", status=2).stderr
