"""`.safetensors` files and folders of them."""

import json
import os
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from file_helpers import (
    SCALE,
    checkpoint,
    codes,
    floats,
    refused,
    safetensors_bytes,
    same,
    snapshot,
)
from safetensors import deserialize, safe_open
from safetensors.numpy import load_file, save_file

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def test_metadata_and_unconverted_tensors_are_kept(qtool_command):
    x = floats(3, 5)
    kept = {"ids": np.arange(3), "mask": np.array([True]), "z": np.complex64([1j])}
    save_file({"w": x, **kept}, "in.safetensors", {"format": "pt", "note": "größe"})
    qtool_command("quantize", "in.safetensors", *SCALE)
    with safe_open("in.quantized.safetensors", "numpy") as file:
        for name, expected in {"w": codes(x), "w.scale": np.array(0.5, "f4"), **kept}.items():
            same(file.get_tensor(name), expected)
        assert json.loads(file.metadata()["w.qtool"])["qtool"] == 1
    qtool_command("dequantize", "in.quantized.safetensors", "-o", "back.safetensors")
    with safe_open("back.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt", "note": "größe"}
        assert set(file.keys()) == {"w", *kept}


@pytest.mark.parametrize(
    ("name", "code"),
    [("bfloat16", "BF16"), ("float8_e4m3fn", "F8_E4M3"), ("float8_e5m2", "F8_E5M2")],
)
def test_small_floats_are_native(qtool_command, name, code):
    x = np.float32([1, -2.5, 0.125])
    np.save("in.npy", x)
    qtool_command("cast", "in.npy", "--dtype", name, "-o", "out.safetensors")
    data = Path("out.safetensors").read_bytes()
    ((_, stored),) = deserialize(data)
    assert (stored["dtype"], stored["data"]) == (code, x.astype(getattr(ml_dtypes, name)).tobytes())
    assert b"qtool" not in data
    qtool_command("cast", "out.safetensors", "--dtype", "float32", "-o", "back.npy")
    same(np.load("back.npy"), x)


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_a_clash_with_the_users_names(qtool_command, suffix):
    save_file({"w": floats(4), "w.scale": np.arange(2)}, "in.safetensors")
    assert "'w.scale'" in refused(
        qtool_command, "quantize", "in.safetensors", "-o", f"out.{suffix}"
    )


@pytest.mark.parametrize("output", ["out.safetensors", "out.npz", "out.h5", "out/"])
def test_tensor_names_are_text(qtool_command, folder, output):
    names = ["[bold]a[/bold]", "100%s {0}", "\x1b[2Jwipe", "../../up", "/abs/olute", "重み"]
    save_file(dict.fromkeys(names, floats(4)), "in.safetensors")
    os.makedirs("a/b")
    done = qtool_command("quantize", "in.safetensors", *SCALE, "-o", f"a/b/{output}")
    assert b"\x1b[2J" not in done.stderr and b"[bold]a[/bold]" in done.stderr
    assert sorted(os.listdir()) == ["a", "in.safetensors"] and os.listdir("a") == ["b"]
    assert os.listdir("a/b") == [output.rstrip("/")]
    written = Path("a/b", output, "model.safetensors" if output == "out/" else "")
    out = {".npz": np.load, ".h5": h5py.File, ".safetensors": load_file}[written.suffix](written)
    for name in names:
        same(out[name][...], codes(floats(4)))


def test_a_sharded_folder(qtool_command):
    tensors = checkpoint("model")
    carried = ["tokenizer.model", "README.md", "1_Pooling/config.json", "2_Dense/model.safetensors"]
    dropped = [
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "tf_model.h5",
        "onnx/config.json",
    ]
    for name in [*carried, *dropped, "consolidated.safetensors", ".git/HEAD"]:
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text(name)
    qtool_command("quantize", "model/", *SCALE)
    out = Path("model.quantized")
    files = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert files == {FIRST, SECOND, INDEX, "config.json", ".qtool", *carried}
    assert all((out / name).read_text() == name for name in carried)
    shards = {shard: load_file(out / shard) for shard in (FIRST, SECOND)}
    same(shards[FIRST]["steps"], tensors["steps"])
    same(shards[SECOND]["b.weight"], codes(tensors["b.weight"]))
    index = json.loads((out / INDEX).read_text())
    assert index["weight_map"] == {name: shard for shard in shards for name in shards[shard]}
    total = sum(array.nbytes for arrays in shards.values() for array in arrays.values())
    assert index["metadata"] == {"total_size": total, "total_parameters": 83}


def test_a_cache_snapshot_with_symbolic_links(qtool_command):
    tensors = checkpoint("blobs")
    os.makedirs("snapshots/abc")
    for number, name in enumerate(os.listdir("blobs")):
        os.rename(f"blobs/{name}", f"blobs/{number}")
        os.symlink(f"../../blobs/{number}", f"snapshots/abc/{name}")
    before = snapshot("blobs")
    qtool_command("quantize", "snapshots/abc", *SCALE, "-o", "out")
    assert snapshot("blobs") == before
    assert not any(path.is_symlink() for path in Path("out").iterdir())
    same(load_file(f"out/{FIRST}")["a.weight"], codes(tensors["a.weight"]))


def test_a_folder_to_a_file_and_back(qtool_command):
    tensors = checkpoint("model")
    qtool_command("quantize", "model", *SCALE, "-o", "one.safetensors")
    qtool_command("dequantize", "one.safetensors", "-o", "back/")
    back = load_file("back/model.safetensors")
    assert back.keys() == tensors.keys()
    same(back["b.weight"], (codes(tensors["b.weight"]).astype("f4") - 100) / 2)
    qtool_command("quantize", "model:b.weight", *SCALE, "-o", "b.npy")
    same(np.load("b.npy"), codes(tensors["b.weight"]))


def test_only_a_folder_that_qtool_wrote_is_replaced(qtool_command):
    tensors = checkpoint("model")
    os.mkdir("out")
    qtool_command("quantize", "model", "-o", "out")
    assert "--force" in refused(qtool_command, "quantize", "model", "-o", "out")
    qtool_command("quantize", "model", *SCALE, "-o", "out", "--force")
    same(load_file(f"out/{FIRST}")["a.weight"], codes(tensors["a.weight"]))
    assert sorted(os.listdir()) == ["model", "out"]
    Path("out/notes.txt").write_text("mine")
    assert "notes.txt" in refused(qtool_command, "quantize", "model", "-o", "out", "--force")
    assert "did not write" in refused(qtool_command, "quantize", "model", "-o", "model", "--force")
    assert "--force" in refused(qtool_command, "quantize", "model", "-o", f"model/{FIRST}")


@pytest.mark.parametrize("index", [True, False])
def test_a_missing_shard(qtool_command, index):
    checkpoint("model")
    os.remove(f"model/{SECOND}")
    if not index:
        os.remove(f"model/{INDEX}")
    assert f"'{SECOND}' is missing" in refused(qtool_command, "quantize", "model")


@pytest.mark.parametrize(
    "shard", ["../x.safetensors", "{}/x.safetensors", "\x1b[2J.safetensors", 7]
)
def test_shard_names_stay_inside_the_folder(qtool_command, folder, shard):
    checkpoint("model")
    save_file({"w": floats(4)}, "x.safetensors")
    shard = shard.format(folder) if isinstance(shard, str) else shard
    Path("model", INDEX).write_text(json.dumps({"weight_map": {"w": shard}}))
    message = refused(qtool_command, "quantize", "model")
    assert "plain name" in message and "\x1b" not in message


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (safetensors_bytes({}), "lacks 'b.weight'"),
    ],
)
def test_a_bad_shard(qtool_command, contents, words):
    checkpoint("model")
    Path("model", SECOND).write_bytes(contents)
    message = refused(qtool_command, "quantize", "model")
    assert words in message and SECOND in message


def test_a_folder_with_only_pickles(qtool_command):
    os.mkdir("model")
    Path("model/pytorch_model.bin").write_bytes(b"\x80\x02")
    assert "save_file" in refused(qtool_command, "quantize", "model")


def test_every_array_is_aligned_for_readers_that_map_the_file(run):
    np.savez("in.npz", a=np.int8([1, 2, 3]), bb=floats(3), c=np.int64([1]))
    run("cast in.npz --dtype f16 -o out.safetensors")
    data = Path("out.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    for name, array in load_file("out.safetensors").items():
        assert (start + header[name]["data_offsets"][0]) % array.itemsize == 0


def test_a_tensor_in_two_shards(run):
    checkpoint("model")
    save_file({"a.weight": floats(4), "b.weight": floats(4)}, f"model/{SECOND}")
    assert "'a.weight' is in both" in run("quantize model", status=2).stderr


def test_a_name_that_a_zip_archive_would_cut_short(run):
    save_file({"a\0b": floats(4)}, "in.safetensors")
    assert "cannot hold the name" in run("quantize in.safetensors -o out.npz", status=2).stderr
