"""An ONNX model as a container of its constants."""

import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import assert_same
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator


def model_of(nodes, constants, inputs=()):
    tensors = [numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "test", inputs, [output], tensors)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def save_with_external_data(path, weights):
    model = model_of([helper.make_node("Identity", ["w"], ["y"])], {"w": weights})
    onnx.save(model, path, save_as_external_data=True, location="w.data", size_threshold=0)


CODES = [np.int8, np.uint8, np.int16, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float4_e2m1fn]
CODES += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz]
SCALES = [((), {}), ((129,), {"axis": -2}), ((129, 5), {"axis": 1, "block_size": 16})]


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("shape, along", SCALES)
@pytest.mark.parametrize("external", [False, True])
def test_constants_dequantize_as_onnx_defines(run, rng, dtype, shape, along, external):
    is_float = "float" in dtype.__name__
    constants = {
        "w": rng.integers(-6, 7, (129, 67)).astype(dtype),
        "s": rng.uniform(0.1, 1, shape).astype(np.float32),
        "z": rng.integers(0, 1 if is_float else 7, shape).astype(dtype),
    }
    model = model_of(
        [helper.make_node("DequantizeLinear", [*constants], ["y"], **along)], constants
    )
    (wanted,) = ReferenceEvaluator(model).run(None, {})
    onnx.save(model, "m.onnx", save_as_external_data=external, size_threshold=0)
    run("dequantize m.onnx -o out.npz")
    assert list(np.load("out.npz")) == ["w"]
    assert_same(np.load("out.npz")["w"] + 0, wanted + 0)


@pytest.mark.parametrize("has_offsets", [False, True])
def test_4_bit_matrices_are_those_that_onnx_runtime_multiplies(run, rng, has_offsets):
    constants = {"w": rng.integers(0, 256, (100, 3, 16), np.uint8)}
    constants["s"] = 2 ** rng.integers(-3, 3, 300).astype(np.float32)
    if has_offsets:
        constants["z"] = rng.integers(0, 256, 200, np.uint8)
    sizes = {"K": 96, "N": 100, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    node = helper.make_node("MatMulNBits", ["x", *constants], ["y"], **sizes)
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", 96])
    onnx.save(model_of([node], constants, [x]), "m.onnx")
    (wanted,) = onnxruntime.InferenceSession("m.onnx").run(None, {"x": np.eye(96, dtype="f4")})
    run("dequantize m.onnx:w -o w.npy")
    np.testing.assert_array_equal(np.load("w.npy"), wanted.T)
    assert "MatMulNBits" in run("inspect m.onnx").stdout


def test_constant_nodes_typed_fields_and_text(run, report):
    half = helper.make_tensor("", onnx.TensorProto.BFLOAT16, [3], [1, 2, -0.5])
    model = model_of([helper.make_node("Constant", [], ["y"], value=half)], {"names": ["cat"]})
    onnx.save(model, "download")
    assert report("inspect download")["others"] == {"names": "string data"}
    run("cast download:y --dtype float32 -o y.npy")
    assert np.load("y.npy").tolist() == [1, 2, -0.5]


@pytest.mark.parametrize("external", [False, True])
def test_a_large_model_is_never_in_memory(run, report, external):
    model = model_of([helper.make_node("Relu", ["w"], ["y"])], {"w": np.ones((4096, 1024), "f4")})
    model.graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1024]))
    model.graph.node[0].CopyFrom(helper.make_node("MatMul", ["w", "x"], ["y"]))
    onnx.save(model, "m.onnx", save_as_external_data=external)
    tracemalloc.start()
    run("quantize m.onnx --threads 1 -o q.safetensors")
    (operator,) = report("inspect m.onnx")["model"]["operators"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert operator["outputs"][0]["shape"] == [4096] and peak < 12 << 20  # of 16 MiB


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(run, folder, way):
    os.mkdir("model")
    save_with_external_data("model/m.onnx", np.ones(8, "f4"))
    os.rename("model/w.data", "private")
    os.symlink("../private", "model/w.data")
    model = onnx.load("model/m.onnx", load_external_data=False)
    places = {"relative": "../private", "absolute": str(folder / "private"), "link": "w.data"}
    model.graph.initializer[0].external_data[0].value = places[way]
    Path("model/m.onnx").write_bytes(model.SerializeToString())
    assert "outside its folder" in run("inspect model/m.onnx", status=2).stderr


def test_a_model_in_a_cache_of_links_is_read(run):
    os.mkdir("blobs"), os.mkdir("snapshot")
    save_with_external_data("blobs/m.onnx", np.ones(8, "f4"))
    for digest, name in enumerate(["m.onnx", "w.data"]):
        os.rename(f"blobs/{name}", f"blobs/{digest}")
        os.symlink(f"../blobs/{digest}", f"snapshot/{name}")
    run("cast snapshot/m.onnx:w --dtype int8 -o w.npy")
    assert np.load("w.npy").tolist() == [1] * 8


def test_external_data_is_an_input_and_must_be_whole(run):
    save_with_external_data("m.onnx", np.ones(8, "f4"))
    assert "is the input" in run("quantize m.onnx:w -o w.data", status=2).stderr
    assert "qtool writes only" in run("quantize m.onnx -o q.onnx", status=2).stderr
    os.truncate("w.data", 10)
    assert "w.data is truncated" in run("inspect m.onnx", status=2).stderr
    os.remove("w.data")
    assert "copy it beside the model" in run("inspect m.onnx", status=2).stderr


def test_a_cut_file_gets_one_error(run):
    model = model_of([helper.make_node("Relu", ["w"], ["y"])], {"w": np.ones(2000, "f4")})
    for length in (1, 2, 5, 40, 5000, model.ByteSize() - 1):
        Path("m.onnx").write_bytes(model.SerializeToString()[:length])
        assert "m.onnx is a damaged ONNX model" in run("inspect m.onnx", status=2).stderr


def test_the_package_is_an_extra_that_other_files_do_not_load(run, monkeypatch):
    save_with_external_data("m.onnx", np.ones(8, "f4"))
    loads = "import sys, qtool.api.trace, qtool.api.convert; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", loads], check=True)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "needs qtool's extra 'onnx'" in run("inspect m.onnx", status=2).stderr
