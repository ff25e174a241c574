"""A model's tensors: summed up in reports, drawn by layer, and chosen by their modules' names."""

import statistics
from pathlib import Path

import numpy as np
import pytest

import qtool
from qtool.report import plot

PARTS = ("self_attn.q_proj", "mlp.experts.0.up_proj", "mlp.experts.1.up_proj")
NAMES = [f"model.layers.{layer}.{part}.weight" for layer in range(11) for part in PARTS]
WORST = "model.layers.10.mlp.experts.1.up_proj.weight"
INT4 = "quantize m.safetensors -o q.safetensors --dtype int4 --block-size 32"


def write(rng, names=(*NAMES, "lm_head.weight")):
    tensors = {name: rng.standard_normal((8, 64), np.float32) for name in names}
    if WORST in tensors:
        tensors[WORST][:, ::32] = 12
    qtool.save("m.safetensors", tensors)


def test_sums_by_module_and_by_scheme(report, rng):
    write(rng)
    Path("r.toml").write_text('[[rule]]\ntensor = ["*q_proj*", "lm_head"]\naxis = 0\ndtype="uint8"')
    found = report(INT4, "--recipe r.toml")
    modules = {group.pop("module"): group for group in found["by_module"]}
    assert list(modules) == ["mlp.experts.*.up_proj", "self_attn.q_proj", "lm_head"]
    sqnrs = [tensor["sqnr_db"] for tensor in found["tensors"] if "experts" in tensor["name"]]
    experts = {
        "tensors": 22,
        "bytes_before": 22 * 2048,
        "bytes_after": 22 * (256 + 64 + 1),
        "bits_per_value": 321 / 64,
        "median_sqnr_db": statistics.median(sqnrs),
        "worst_sqnr_db": min(sqnrs),
        "worst": WORST,
    }
    assert modules["mlp.experts.*.up_proj"] == experts
    schemes = {group.pop("scheme"): group for group in found["by_scheme"]}
    assert schemes["int4, blocks of 32"] == experts
    assert schemes["uint8, per axis 0, offsets"]["tensors"] == 12 and len(schemes) == 2
    compared = report("compare m.safetensors q.safetensors", status=1)["by_module"]
    assert (compared[0]["tensors"], compared[0]["worst"]) == (22, WORST)


def test_stacks_are_told_apart_and_gguf_names_work(report, rng):
    write(rng, [f"{stack}.blk.{i}.attn_q.weight" for stack in ("enc", "dec") for i in range(2)])
    assert [g["module"] for g in report(INT4)["by_module"]] == ["dec.blk.attn_q", "enc.blk.attn_q"]
    write(rng, ["blk.0.attn_q.weight", "blk.1.attn_q.weight", "token_embd.weight"])
    assert [g["module"] for g in report(INT4)["by_module"]] == ["attn_q", "token_embd"]
    write(rng, ["a", "b"])
    assert "by_module" not in report(INT4)


def test_the_text_fits_80_columns(run, rng):
    write(rng, [*NAMES, *(f"model.layers.0.{'long_' * 20}{i}x.weight" for i in range(30))])
    lines = run(INT4).stderr.splitlines()
    assert max(map(len, lines[1:])) <= 80
    assert next(line for line in lines if line.startswith("mlp.experts.*")).endswith(" 10")
    assert {f"the worst: {WORST}", "and 8 more kinds, which --json lists"} <= set(lines)
    assert "int4, blocks of 32" in run("dequantize q.safetensors").stderr
    assert NAMES[0] in run(INT4, "--dry-run").stderr


def test_the_plot_has_layers_against_projections(run, report, rng):
    write(rng)
    run(INT4, "--skip model.layers.3")
    found = report("compare m.safetensors q.safetensors --plot p.png", status=1)
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    worst = found["tensors"][0]["sqnr_db"]
    figure = plot._map(plot._stacks(found["tensors"]), found, worst + 0.01)
    panel, rows = figure.axes[0], ["mlp.experts.*.up_proj", "self_attn.q_proj"]
    assert [label.get_text() for label in panel.get_yticklabels()] == rows
    grid = panel.images[0].get_array()
    assert grid.shape == (2, 11) and grid[0, 10] == worst and grid.mask[:, 3].all()
    assert panel.lines[0].get_xydata().tolist() == [[10, 0]]
    assert "lm_head.weight" in figure.get_suptitle()


@pytest.mark.parametrize(
    "skip, skipped",
    [
        ("lm_head", ["lm_head.weight"]),
        ("model.layers.1", NAMES[3:6]),
        ("q_proj", NAMES[::3]),
        ("'*.10.*.q_proj'", NAMES[30:31]),
        ("proj", []),
    ],
)
def test_a_skip_that_names_a_module(skip, skipped, report, rng):
    write(rng)
    found = report(INT4, "--skip", skip)
    assert found["copied"] == skipped and bool(found["warnings"]) == (not skipped)


@pytest.mark.parametrize(
    "value, message",
    [
        ("[]", "text or a list of texts"),
        ('["lm_head", 3]', "text or a list of texts"),
        ('["lm_head", "typo"]', "'typo' matches none"),
    ],
)
def test_a_bad_list_in_a_recipe(value, message, run, rng):
    write(rng)
    Path("r.toml").write_text(f"[[rule]]\ntensor = {value}\nskip = true")
    assert message in run(INT4, "--recipe r.toml", status=2).stderr
