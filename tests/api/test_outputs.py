"""What `convert` writes: the outputs' names and sizes, and several of them in one pass."""

import os
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same
from gguf_models import build, digest, model_keys, noise, statistics, write, write_imatrix

import qtool
from qtool.run import jobs
from qtool.storage.folders import files_below

X = noise("x", 4, 32)
MIXES = ["Q4_K_S", "Q4_K_M", "Q8_0"]
LADDER = " ".join(f"--scheme {name}" for name in MIXES)


def write_checkpoint():
    qtool.save("m/", {f"layers.0.{x}_proj.weight": noise(x, 8, 128) for x in "qkv"})
    Path("m/config.json").write_text('{"model_type": "llama"}')


@pytest.mark.parametrize(
    "given, flags, name",
    [
        ("m-bf16.gguf", "", "m-Q8_0.gguf"),
        ("m.F16.gguf", "", "m-Q8_0.gguf"),
        ("f32-m.gguf", "--fake", "f32-m-Q8_0-fake.gguf"),
    ],
)
def test_a_mix_names_its_output(given, flags, name, run):
    build(given, 1, ["attn_v"])
    run("quantize --scheme q8_0", given, flags)
    assert set(os.listdir()) == {given, name}


@pytest.mark.parametrize("suffix", [".csv", ".hex", ".bin"])
def test_a_chosen_scale_is_never_lost(suffix, run):
    qtool.save(f"x{suffix}", X)
    reading, want = "--input-dtype float32 --shape 4,32", qtool.quantize(X)
    assert "warning" not in run(f"quantize x{suffix}", reading).stderr
    assert_same(qtool.dequantize(qtool.load("x.quantized.npy")), qtool.dequantize(want))
    hint = run(f"quantize x{suffix} -q -o q{suffix}", reading).stderr.partition("give ")[2]
    run(f"dequantize q{suffix} -o back.npy --input-dtype uint8 --shape 4,32", hint)
    assert_same(np.load("back.npy"), qtool.dequantize(want))


@pytest.mark.parametrize("name", ["q.npy", "q.bin", "q.safetensors", "q.npz", "q.h5", "q.csv"])
def test_file_bytes(name, report):
    np.save("x.npy", X)
    planned = report("quantize x.npy --dry-run -o", name)["file_bytes"]
    size = report("quantize x.npy -o", name)["file_bytes"]
    assert size == os.path.getsize(name)
    assert planned == (None if name in ("q.npz", "q.h5", "q.csv") else size)


@pytest.mark.parametrize(
    "command", ["in.gguf --scheme Q4_0 -o out.gguf", "m --scheme W4A16 -o out"]
)
def test_file_bytes_of_a_model(command, report):
    build("in.gguf", 1, ["attn_v"])
    write_checkpoint()
    planned, done = report("quantize", command, "--dry-run"), report("quantize", command)
    out = Path(done["output"])
    paths = [out / name for name in files_below(str(out))] if out.is_dir() else [out]
    assert planned["file_bytes"] == done["file_bytes"] == sum(map(os.path.getsize, paths))


def test_convert_takes_every_name_of_a_flag(folder):
    np.save("x.npy", X)
    done = qtool.convert("quantize", "x.npy", scale=1, zero_point=3, no_stats=True, quiet=True)
    assert done["tensors"][0]["offset"] == 3
    assert qtool.quantize(X, dtype="int8", asymmetric=True).offset != 0
    write_imatrix("im.gguf", statistics(build("in.gguf", 1, ["attn_v"])))
    assert qtool.convert("quantize", "in.gguf", scheme="Q4_0", imatrix="im.gguf")["with_importance"]
    with pytest.raises(qtool.InputError, match="zero_point and offset are the same"):
        qtool.convert("quantize", "x.npy", scale=1, zero_point=3, offset=3)


def test_a_ladder_has_the_files_of_single_runs_and_does_shared_work_once(run, report, monkeypatch):
    write_imatrix("im.gguf", statistics(build("in.gguf", 8, ["attn_v", "ffn_down"])))
    ran, run_job = [], jobs.run_job

    def noted(stream, job, *more):
        ran.append((job.source.name, job.result.values.dtype))
        return run_job(stream, job, *more)

    monkeypatch.setattr(jobs, "run_job", noted)
    together = report("quantize in.gguf --imatrix im.gguf", LADDER)["conversions"]
    assert len(ran) == len(set(ran))
    for name, done in zip(MIXES, together, strict=True):
        alone = report("quantize in.gguf --imatrix im.gguf -o alone.gguf --scheme", name)
        assert digest(f"in-{name}.gguf") == digest("alone.gguf")
        assert done["by_module"] == alone["by_module"]
    assert "in-Q4_K_M.gguf" in run("quantize in.gguf", LADDER).stderr


def test_several_schemes_of_a_checkpoint(run):
    write_checkpoint()
    schemes = ["W8A8", "W8A16", "W4A16"]
    command = ["quantize m --axis 0 -o all", *(f"--scheme {name}" for name in schemes)]
    assert "make it first" in run(*command, status=2).stderr
    os.mkdir("all")
    run(*command)
    for name in schemes:
        run("quantize m --axis 0 -o alone --force --scheme", name)
        for file in ("model.safetensors", "config.json"):
            assert digest(f"all/m-{name}/{file}") == digest(f"alone/{file}")


def test_a_rung_that_fails_leaves_the_others_whole(run):
    # Only the scales of four bits are too large for float16.
    tensors = {"blk.0.attn_q.weight": noise("q", 2, 256), "blk.0.attn_k.weight": noise("k", 2, 256)}
    tensors["blk.0.attn_q.weight"][0, 0] = 2e6
    write("in.gguf", tensors, model_keys("llama", 1))
    error = run("quantize in.gguf --scheme Q4_0 --scheme Q8_0", status=2).stderr
    assert "Not written: in-Q4_0.gguf. Written: in-Q8_0.gguf" in error
    run("quantize in.gguf --scheme Q8_0 -o alone.gguf")
    assert digest("alone.gguf") == digest("in-Q8_0.gguf") and len(os.listdir()) == 3

    build("m.gguf", 1, ["attn_v"])
    error = run("quantize m.gguf --scheme Q2_K --scheme Q8_0 --min-sqnr 30", status=1).stderr
    assert "m-Q2_K.gguf: " in error and sorted(Path().glob("m-*")) == [Path("m-Q8_0.gguf")]
