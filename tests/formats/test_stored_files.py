"""Files that release 0.2.0 wrote keep opening. Those in data/stored-0.2.0/ are never rewritten."""

import shutil

import gguf
import gguf_models
import numpy as np
import pytest
from conftest import DATA, assert_same

import qtool

STORED = DATA / "stored-0.2.0"
SCHEMES = ["FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "NVFP4A16", "MXFP4A16"]


def values(tensor):
    return np.asarray(qtool.dequantize(tensor))


@pytest.mark.parametrize("suffix", ["npy", "npz", "h5", "safetensors", "h"])
def test_a_type_of_ggml_outside_gguf(suffix):
    blocks = np.load(STORED / "q4_k.npy")
    want = gguf.quants.dequantize(blocks, gguf_models.TYPE.Q4_K).reshape(2, 256)
    assert_same(values(qtool.load(STORED / f"q4_k.{suffix}")), want)


def test_a_mix_with_the_keys_that_qtool_sets(report, run):
    keys = report("inspect", STORED / "mix.gguf")["keys"]
    names = ["general.file_type", "general.name", "tiny.count", "quantize.imatrix.file"]
    assert [keys[name]["value"] for name in names] == [15, "Tiny", 3, "im.gguf"]
    run("dequantize", STORED / "mix.gguf", "-o plain.gguf")
    plain = qtool.load_all("plain.gguf")
    for name, stored in gguf_models.tensors_of(STORED / "mix.gguf").items():
        want = gguf.quants.dequantize(stored.data, stored.tensor_type)
        assert_same(np.float32(plain[name]), want)


def test_the_small_types():
    tensors = qtool.load_all(STORED / "types.safetensors")
    assert np.asarray(tensors.pop("float8_e8m0fnu")).tolist() == [0.25, 1, 1024]
    assert len(tensors) == 5
    for name, tensor in tensors.items():
        assert tensor.dtype == name
        assert values(tensor).tolist() == [[-1, -0.5, 0, 0.5], [-8, -4, 0, 4]]


def test_negative_scales():
    tensor = qtool.load(STORED / "signed-scales.npz")
    assert tensor.scale.tolist() == [0.5, -2]
    assert values(tensor).tolist() == [[-4, -0.5, 0, 3.5], [16, 2, 0, -14]]


@pytest.mark.parametrize("suffix", ["tsv", "txt", "mem"])
def test_text(suffix):
    assert qtool.load(STORED / f"codes.{suffix}").data.tolist() == [[-128, -1, 0], [1, 2, 127]]


@pytest.mark.parametrize("suffix", ["npz", "h", "hex", "csv"])
def test_a_saved_stage(suffix):
    tensors = qtool.load_all(STORED / f"stage.{suffix}")
    rows = tensors.get("data") or [tensors[name].data for name in ("multiplier", "shift", "bias")]
    assert np.asarray(rows).tolist() == [
        [1610612736, 1099511628, 1610612736],
        [0, 9, -2],
        [1, -2, 3],
    ]


@pytest.mark.parametrize(("name", "count"), [("layers.npz", 8), ("layer.h", 6)])
def test_a_trace(name, count):
    image = np.arange(192).astype(np.int8)
    traced = qtool.trace(STORED.parent / "small.tflite", image, keep="accumulators,constants")
    stored = qtool.load_all(STORED / name)
    assert len(stored) == count
    for layer, tensor in stored.items():
        assert_same(tensor, traced[layer])
        assert np.array_equal(tensor.scale, traced[layer].scale)
        assert np.array_equal(tensor.offset, traced[layer].offset)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_checkpoint_in_a_named_scheme(scheme, run):
    shutil.copytree(STORED / scheme, "model")
    run("dequantize model/ --dtype float32 -o plain.npz")
    weight = np.load("plain.npz")["model.layers.0.mlp.down_proj.weight"]
    assert_same(weight, np.load(STORED / "scheme-weights.npz")[scheme])
    run("dequantize", STORED / scheme, "-o model/ --force")  # qtool still knows it as its own
