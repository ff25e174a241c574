"""What would give a GGUF that is wrong, does not load, or tells where its maker keeps files."""

from pathlib import Path

import numpy as np
import pytest
from file_helpers import refusal
from gguf_models import (
    TYPE,
    build,
    keys_of,
    model_keys,
    noise,
    statistics,
    tensors_of,
    types_of,
    write,
    write_imatrix,
)

import qtool
from qtool.models.targets.llama_cpp.mixes import Choice

MIX = "quantize in.gguf --scheme Q8_0 -o out.gguf"


def converted(run, names, architecture, keys=None):
    write("in.gguf", {name: noise(name, 2, 32) for name in names}, keys, architecture)
    run(MIX)
    return [name for name, kind in types_of("out.gguf").items() if kind != "F32"]


def test_a_projector_keeps_all_but_its_transformers_linear_layers(run):
    linear = ["a.blk.0.ffn_up.weight", "v.blk.0.attn_q.weight", "v.blk.1.attn_out.weight"]
    others = ["mm.input_projection.weight", "v.patch_embd.weight", "a.blk.0.conv_pw1.weight"]
    assert converted(run, [*linear, *others, "mm.0.weight"], "clip") == linear
    assert "only as floats" in refusal(run, MIX, "--tensor mm.input_projection.weight")


def test_another_programs_model_keeps_its_tables_and_its_ends(run):
    linear = ["blocks.0.ffn.0.weight", "double_blocks.1.img_mod.lin.weight"]
    others = ["cond_type_embedding.weight", "img_in.weight", "head.head.weight", "pos_embed.weight"]
    assert converted(run, [*linear, *others], "wan") == linear


@pytest.mark.parametrize(
    "kind, name",
    [("adapter", "blk.0.attn_q.weight.lora_a"), ("imatrix", "blk.0.attn_q.weight.in_sum2")],
)
def test_a_file_that_only_goes_with_a_model_is_refused(run, kind, name):
    write("in.gguf", {name: noise(name, 2, 32)}, {"general.type": kind}, "")
    assert ("llama-export-lora" if kind == "adapter" else "as --imatrix") in refusal(run, MIX)
    run("cast in.gguf --dtype f32 -o tensors.npz")


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q6_k", "iq4_xs", "iq3_s"])
@pytest.mark.parametrize("level", [0, 2.0**-140])
def test_an_expert_whose_inputs_were_all_zero_counts_its_columns_alike(name, level):
    x, importance = noise("x", 2, 3, 256), np.float32([[level] * 256, [1] * 256])
    found = qtool.quantize(x, dtype=name, importance=importance)
    assert (found.data == qtool.quantize(x, dtype=name, importance=importance[1]).data).all()


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "name, stored, width",
    [("output_norm", "f4", 32), ("blk.0.ffn_gate_inp", "f2", 32), ("blk.0.attn_q", "f2", 40)],
)
def test_nan_or_infinity_in_a_tensor_that_stays_float(run, value, name, stored, width):
    spoilt = noise(name, 2, width).astype(stored)
    spoilt[0, :2], spoilt[1, 7] = (np.finfo(stored).min, np.finfo(stored).max), value
    write("in.gguf", {f"{name}.weight": spoilt, "a.weight": noise("a", 2, 32)})
    message = refusal(run, MIX)
    assert f"'{name}.weight'" in message and f"{value} at [1, 7]" in message


def test_an_infinite_scale_in_blocks_that_are_copied(run):
    blocks = qtool.quantize(noise("q", 2, 32), dtype="q8_0").data
    blocks[1, :2] = np.float16([np.inf]).view(np.uint8)
    write("in.gguf", {"q.weight": (blocks, TYPE.Q8_0), "a.weight": noise("a", 2, 32)})
    assert "inf at [1, 0]" in refusal(run, MIX)


def test_an_alignment_that_llama_cpp_cannot_map(run):
    write("in.gguf", {"n": noise("n", 3), "a.weight": noise("a", 2, 32)}, {"general.alignment": 4})
    run(MIX)
    assert keys_of("out.gguf")["general.alignment"] == 32
    assert [tensor.data_offset % 32 for tensor in tensors_of("out.gguf").values()] == [0, 0]
    assert "32 or more" in refusal(run, MIX, "--metadata general.alignment=16")


@pytest.mark.parametrize("command", [MIX, "cast in.gguf --dtype f32 -o out.gguf"])
def test_the_inputs_paths_lose_their_folders(run, command):
    paths = {"file": "/home/me/im.gguf", "dataset": r"C:\Users\me\text.txt"}
    keys = {f"quantize.imatrix.{name}": path for name, path in paths.items()}
    write("in.gguf", {"a.weight": noise("a", 2, 32)}, keys)
    run(command)
    assert [keys_of("out.gguf")[name] for name in keys] == ["im.gguf", "text.txt"]
    assert b"/me" not in Path("out.gguf").read_bytes().replace(b"\\", b"/")


def test_a_matrix_made_on_windows_leaves_no_path(run):
    write_imatrix("im.gguf", statistics(build("in.gguf", 1, ["attn_q"])))
    Path("im.gguf").write_bytes(Path("im.gguf").read_bytes().replace(b"text.txt", rb"C:\me\ab"))
    run("quantize in.gguf --scheme Q4_0 --imatrix im.gguf -o out.gguf")
    assert keys_of("out.gguf")["quantize.imatrix.dataset"] == "ab"


def test_what_llama_cpp_cannot_run_is_refused_and_the_hints_work(run):
    tensors = {"output_norm.weight": noise("n", 32), "output.weight": noise("a", 2, 32)}
    write("in.gguf", tensors, model_keys("llama", 1))
    assert "--dtype f16" in refusal(run, "cast in.gguf --dtype f64")
    both = "cast in.gguf --dtype f16 --tensor output.weight --tensor output_norm.weight"
    assert "only as float32" in refusal(run, both)
    run(both, "--skip output_norm.weight")


def test_the_size_in_the_report_counts_experts_that_are_copied(run, report):
    build("f16.gguf", 1, ["attn_q", "ffn_up_exps"], experts=64)
    run("quantize f16.gguf --scheme MXFP4_MOE -o in.gguf")
    found = report("quantize in.gguf --scheme Q4_0 --skip '*exps*' -o out.gguf")
    assert found["file_bytes"] == Path("out.gguf").stat().st_size
    assert found["bytes_after"] == sum(t.n_bytes for t in tensors_of("out.gguf").values())


def test_a_misspelt_mix_fails_where_its_table_is_built():
    with pytest.raises(ValueError, match="'Q4_KM' matches no mix"):
        Choice("Q5_K_M Q4_KM", None)
