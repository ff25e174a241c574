"""No part of an input vanishes without a word, and none comes from two versions of a file."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from file_helpers import SCALE, checkpoint, floats, npy_bytes, refusal, same, snapshot
from safetensors.numpy import load_file, save_file

import qtool
from qtool.formats import folder as folders
from qtool.formats import npz
from qtool.storage.disk import File, Region

SHARD = "m/model-00002-of-00002.safetensors"


@pytest.fixture
def meanwhile(folder, monkeypatch):
    """Have an action happen once, just after the first values have been read."""

    def arrange(action):
        pending, read = [action], Region.read

        def read_and_act(self, *arguments):
            data = read(self, *arguments)
            while pending:
                pending.pop()()
            return data

        monkeypatch.setattr(Region, "read", read_and_act)

    np.save("x.npy", floats(4, 8))
    np.save("s.npy", np.ones(4, np.float32))
    floats(4).tofile("x.bin")
    for name in ("x.safetensors", "x.h5"):
        qtool.save(name, {"a": floats(4), "b": floats(4)})
    np.savez("x.npz", a=floats(300, 300), z=np.array([1j]))
    checkpoint("m")
    for path in Path().rglob("*"):
        os.utime(path, (0, 0))  # as the clock may not tick before they are saved again
    return arrange


def save_again(path):
    with open(path, "r+b") as file:
        file.write(Path(path).read_bytes())


def replace(path):
    Path("new").write_bytes(Path(path).read_bytes()[:-4] + bytes(4))
    os.utime("new", (0, 0))
    os.replace("new", path)


@pytest.mark.parametrize(
    ("command", "path"),
    [
        *((f"quantize x.{s} -o out.{s}", f"x.{s}") for s in ("npy", "npz", "h5", "safetensors")),
        ("cast x.bin --input-dtype f32 --dtype f16 -o out.bin", "x.bin"),
        ("quantize m -o out/", SHARD),
        ("quantize x.npy --axis 0 --scale s.npy -o out.npy", "s.npy"),
        ("cast x.npy --dtype f32 --expect s.npy -o out.npy", "s.npy"),
        ("inspect x.npy", "x.npy"),
        ("compare m m", SHARD),
    ],
)
def test_an_input_that_is_saved_again(run, meanwhile, command, path):
    before = snapshot(".")
    meanwhile(lambda: save_again(path))
    assert f"{path} changed while" in run(command, "--threads 1", status=2).stderr
    assert snapshot(".") == before


def test_an_input_that_is_cut_short_meanwhile(run, meanwhile):
    meanwhile(lambda: os.truncate(SHARD, 0))
    assert "changed while" in run("quantize m --threads 1", status=2).stderr


def test_a_file_that_changes_while_it_is_copied(run, meanwhile, monkeypatch):
    copy = File.copy
    Path("m/vocab.txt").write_text("a")
    os.utime("m/vocab.txt", (0, 0))
    monkeypatch.setattr(File, "copy", lambda *args: (copy(*args), save_again("m/vocab.txt")))
    assert "vocab.txt changed while" in run("cast m --dtype f16", status=2).stderr


def test_members_that_are_copied_last_count_too(run, meanwhile, monkeypatch):
    pack = npz._pack
    monkeypatch.setattr(npz, "_pack", lambda *args: (save_again("x.npz"), pack(*args)))
    assert "changed while" in run("quantize x.npz", status=2).stderr


@pytest.mark.parametrize("held_open", [True, False])
def test_a_shard_that_is_replaced_by_renaming(run, meanwhile, monkeypatch, held_open):
    original = load_file(SHARD)["b.weight"]
    monkeypatch.setattr(folders, "descriptor_share", lambda: 2 * held_open)
    meanwhile(lambda: replace(SHARD))
    run("cast m --dtype f64 -o out.npz --threads 1", status=0 if held_open else 2)
    if held_open:
        same(np.load("out.npz")["b.weight"], original.astype("f8"))


@pytest.mark.parametrize("tail", [npy_bytes(floats(3)), npy_bytes(b"note"), b"\0\0\0"])
@pytest.mark.parametrize("quantized", [False, True])
def test_what_follows_the_array_of_a_npy(run, report, tail, quantized):
    qtool.save("in.npy", qtool.quantize(floats(4)) if quantized else floats(4))
    clean = report("quantize in.npy")["warnings"]
    with open("in.npy", "ab") as file:
        file.write(tail)
    (warning,) = set(report("quantize in.npy")["warnings"]) - set(clean)
    assert f"{len(tail)} bytes after the first array" in warning
    assert f"{len(tail)} bytes" in run("inspect in.npy").stdout
    before = snapshot(".")
    assert "would destroy" in run("quantize in.npy -o in.npy --force", status=2).stderr
    assert snapshot(".") == before


def test_a_second_array_in_a_pipe(qtool_command):
    done = qtool_command("quantize", "-", *SCALE, input=npy_bytes(floats(4), floats(4)))
    assert b"144 bytes after the first array" in done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "in.npz:a -o in.npz",
        f"m:b.weight -o {SHARD}",
        "q:b.weight -o q/",
        "a.npy --tensor a -o a.npy",
    ],
)
def test_one_tensor_never_replaces_its_container(run, arguments):
    np.savez("in.npz", a=floats(4), b=floats(4))
    Path("a.npy").write_bytes(Path("in.npz").read_bytes())
    checkpoint("m")
    run("cast m --dtype f32 -o q")
    before = snapshot(".")
    assert "would destroy" in run("quantize --force", arguments, status=2).stderr
    assert snapshot(".") == before
    run("quantize in.npz -o in.npz --force")


@pytest.mark.parametrize(
    ("arguments", "missing"),
    [
        ("in.safetensors -o out.npz", "'z', the metadata 'note'"),
        ("in.safetensors -o out.npy", "'z', the metadata 'note'"),
        ("in.safetensors -o out/", None),
        ("in.safetensors:w -o out.npz", None),
        ("in.npz -o out.npz", "the archive's comment, 144 bytes after the array 'w'"),
        ("m -o out.safetensors", "'config.json'"),
        ("m -o /dev/null", None),
    ],
)
def test_what_an_output_cannot_hold_is_named(report, arguments, missing):
    save_file({"w": floats(4), "z": np.complex64([1j])}, "in.safetensors", {"note": "mine"})
    with zipfile.ZipFile("in.npz", "w") as archive:
        archive.comment = b"mine"
        archive.writestr("w.npy", npy_bytes(floats(4), floats(4)))
    checkpoint("m")
    warnings = report("cast --dtype f16", arguments)["warnings"]
    assert [warning.split(": ")[-1] for warning in warnings] == [missing] * bool(missing)


@pytest.mark.parametrize("indexed", [["model", "mtp"], ["mtp"], ["model"]], ids=str)
def test_a_shard_beside_model_safetensors(report, indexed):
    os.mkdir("m")
    for name in ("model", "mtp"):
        save_file({name: floats(4)}, f"m/{name}.safetensors")
    places = {name: f"{name}.safetensors" for name in indexed}
    Path("m/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    warnings = report("cast m --dtype f16 -o out")["warnings"]
    if len(indexed) == 2:
        same(load_file("out/mtp.safetensors")["mtp"], floats(4).astype("f2"))
    assert ["'mtp.safetensors'" in warning for warning in warnings] == [True] * (len(indexed) < 2)


def test_a_folders_files_are_carried_named_or_copies(report):
    checkpoint("m")
    carried = ["2_Dense/pytorch_model.bin", "3_Dense/model.safetensors"]
    copies = ["3_Dense/pytorch_model.bin", "pytorch_model-1-of-2.bin", "model.onnx", "onnx/a.json"]
    named = ["checkpoint-5/model.safetensors", "sparse_linear.pt", "voices/a.pt"]
    for name in carried + copies + named:
        Path("m", name).parent.mkdir(exist_ok=True)
        Path("m", name).write_text(name)
    os.symlink("2_Dense", "m/linked")
    (warning,) = report("cast m --dtype f16 -o out")["warnings"]
    assert warning.endswith(": 'checkpoint-5/', 'linked/', 'sparse_linear.pt', 'voices/'")
    assert [name for name in carried + copies + named if Path("out", name).exists()] == carried


def test_an_output_folder_gets_what_the_model_needs_and_names_the_rest(report):
    checkpoint("m")
    Path("m/config.json").write_text('{"auto_map": {"AutoModel": "modeling_toy.Toy"}}')
    texts = {"modeling_toy.py": "from .layers import Block", "layers.py": "from . import rope"}
    needed = [*texts, "rope.py", "tokenizer.json", "LICENSE", "README.md", "1_Pooling/config.json"]
    private = ["calibration.jsonl", "key.pem", "secrets.env", "train.py", "training_config.json"]
    for name in [*needed, *private, "wandb/config.json", "1_Pooling/notes.txt"]:
        Path("m", name).parent.mkdir(exist_ok=True)
        Path("m", name).write_text(texts.get(name, name))
    (warning,) = report("cast m --dtype f16 -o out")["warnings"]
    left = ["1_Pooling/notes.txt", *private, "wandb/"]
    assert warning.endswith(": " + ", ".join(map(repr, left)))
    written = {str(path.relative_to("out")) for path in Path("out").rglob("*") if path.is_file()}
    written = {name for name in written if "safetensors" not in name}
    assert written == {*needed, "config.json", ".qtool"}


def test_a_link_is_followed_only_to_the_same_file_of_a_model(report):
    checkpoint("m")
    checkpoint("base")
    links = {
        "tokenizer.json": "base/tokenizer.json",
        "vocab.txt": "hub/blobs/0a/0a1b",
        "README.md": "home/id_rsa",
        "generation_config.json": "home/generation_config.json",
        "merges.txt": "base/secrets.env",
    }
    for name, target in links.items():
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        Path(target).write_text(target)
        Path("m", name).symlink_to(f"../{target}")
    (warning,) = report("cast m --dtype f16 -o out")["warnings"]
    assert warning.endswith(": 'README.md', 'generation_config.json', 'merges.txt'")
    copied = {name: Path("out", name).read_text() for name in links if Path("out", name).exists()}
    assert copied == {name: links[name] for name in ("tokenizer.json", "vocab.txt")}


def test_a_folder_is_not_converted_in_place_if_a_file_would_be_left_out(run):
    """An earlier release copied every file, and listed it as its own."""
    checkpoint("m")
    run("cast m --dtype f16 -o out")
    Path("out/notes.txt").write_text("the only copy")
    marker = json.loads(Path("out/.qtool").read_text())
    Path("out/.qtool").write_text(json.dumps(marker | {"files": [*marker["files"], "notes.txt"]}))
    assert "would destroy" in refusal(run, "cast out --dtype f32 -o out --force")
