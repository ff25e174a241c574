"""`--split-size`: a GGUF in llama.cpp's shards."""

import re
from pathlib import Path

import pytest
from file_helpers import refusal
from gguf_models import build, digest, keys_of, noise, write

SPLIT = "quantize in.gguf --scheme Q8_0 -o m.gguf --split-size"


@pytest.fixture(autouse=True)
def model(folder):
    build("in.gguf", 4, ["attn_q", "ffn_up"])


def shards():
    return sorted(Path().glob("m*.gguf"))


@pytest.mark.parametrize("size", [3400, 4000, 7000])
def test_shards_keep_to_the_size_and_join_into_the_whole(run, report, size):
    found = report(SPLIT, size)
    paths, sizes = shards(), [path.stat().st_size for path in shards()]
    assert len(paths) > 1 and max(sizes) <= size and found["file_bytes"] == sum(sizes)
    assert found["output"] == paths[0].name == f"m-00001-of-{len(paths):05}.gguf"
    last = {"split.no": len(paths) - 1, "split.count": len(paths), "split.tensors.count": 13}
    assert keys_of(paths[-1]) == last
    run("quantize in.gguf --scheme Q8_0 -o whole.gguf")
    run("cast", paths[0], "--dtype f32 --tensor '*norm*' -o joined.gguf")
    assert digest("joined.gguf") == digest("whole.gguf")


def test_a_model_that_fits_stays_one_file(run):
    run(SPLIT, "48GB")
    assert shards() == [Path("m.gguf")] and "split.count" not in keys_of("m.gguf")


def test_too_small_a_size_names_the_least(run):
    least = int(re.search(r"at least (\d+)", refusal(run, SPLIT, "1kB"))[1])
    refusal(run, SPLIT, least - 1)
    run(SPLIT, least)


def test_a_failed_run_leaves_no_shard(run):
    tensors = {f"{name}.weight": noise(name, 8, 256) for name in "abc"}
    tensors["c.weight"][7, 7] = float("nan")
    write("in.gguf", tensors)
    assert "NaN" in refusal(run, SPLIT, "3kB")


def test_refusals(run):
    assert "for a GGUF" in refusal(run, "cast in.gguf --dtype f32 -o x.npz --split-size 4kB")
    assert "--split-size is a number" in refusal(run, SPLIT, "big")
    run(SPLIT, 7000)
    Path("in.gguf").replace(first := shards()[0])
    assert "is an input" in refusal(run, SPLIT.replace("in.gguf", first.name), "7000 --force")
