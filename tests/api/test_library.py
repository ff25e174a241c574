"""The library beyond single operations: copies, other processes, `convert`, others' arrays."""

import copy
import inspect
import json
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same

import qtool
from qtool.storage.disk import Region

X = np.linspace(-3, 5, 512, dtype=np.float32).reshape(2, 256)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))]
)
@pytest.mark.parametrize("dtype", ["nvfp4", "mxfp4", "mxfp8", "int4", "uint2", "uint8", "e5m2"])
def test_a_copied_tensor_has_the_same_value(clone, dtype):
    q = qtool.quantize(X, dtype=dtype, stats=True)
    assert_same(qtool.dequantize(clone(q), device="cpu-ref"), qtool.dequantize(q))
    assert (repr(clone(q)), clone(q).sqnr_db) == (repr(q), q.sqnr_db)
    assert_same(clone(qtool.cast(X, "bfloat16")), qtool.cast(X, "bfloat16"))


def test_a_tensor_with_very_many_given_scales_pickles():
    q = qtool.quantize(np.ones((1, 70000), "f4"), scale=np.full(70000, 0.5), axis=1)
    assert_same(qtool.dequantize(pickle.loads(pickle.dumps(q))), np.ones((1, 70000), "f4"))


def test_tensors_and_errors_cross_a_process_boundary(folder):
    np.save("x.npy", X)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        q = pool.submit(qtool.quantize, X, dtype="nvfp4").result()
        assert_same(pool.submit(qtool.dequantize, q).result(), qtool.dequantize(q))
        with pytest.raises(qtool.InputError, match="must be positive"):
            pool.submit(qtool.quantize, X, scale=-1).result()
        with pytest.raises(qtool.CheckError, match="below") as failed:
            pool.submit(qtool.convert, "quantize", "x.npy", min_sqnr=99).result()
    assert failed.value.report["failures"] and os.listdir() == ["x.npy"]


def test_numpy_integers_are_integers(folder):
    two, many = np.int64(2), np.uint8(16)
    for given, plain in [(many, 16), ((two, many), (2, 16)), (np.array([2, 16]), (2, 16))]:
        assert qtool.quantize(X, block_size=given, threads=two).block_size == plain
    X.tofile("x.bin")
    for shape in [(two, np.int32(256)), np.array([2, 256])]:
        assert_same(qtool.load("x.bin", input_dtype="f32", shape=shape), X)
    report = qtool.convert(
        "quantize", "x.bin", "q.npy", input_dtype="f32", shape=[two, 256], axis=two - 1
    )
    assert json.loads(json.dumps(report))["tensors"][0]["axis"] == 1
    with pytest.raises(qtool.InputError, match="--axis takes a whole number"):
        qtool.quantize(X, axis=0.5)


@pytest.mark.parametrize("key", ["calibrate", "dtype", "scale-dtype", "rounding", "match", "scale"])
def test_an_empty_option_is_refused(key, run):
    np.save("x.npy", X)
    Path("r.toml").write_text(f'[[rule]]\ntensor = "*"\n{key} = ""\n')
    assert "rule 1" in run("quantize x.npy --recipe r.toml", status=2).stderr
    assert f"--{key}" in run(f"quantize x.npy --{key} ''", status=2).stderr


def test_convert_is_the_command(run):
    np.savez("m.npz", w=X, v=-X)
    np.save("s.npy", np.float32([0.5, 0.25]))
    printed = run("quantize m.npz -o a.npz --dtype i8 --axis 0 --scale s.npy --tensor w --json")
    for scale in (Path("s.npy"), "0.5, 1/4", [0.5, 0.25]):
        report = qtool.convert(
            "quantize", Path("m.npz"), "b.npz", dtype=np.int8, axis=0, scale=scale, tensor="w"
        )
        assert Path("a.npz").read_bytes() == Path("b.npz").read_bytes()
        assert report.keys() == json.loads(printed.stdout).keys() and report["copied"] == ["v"]
    assert qtool.convert("dequantize", "b.npz")["output"] == "b.dequantized.npz"
    with pytest.warns(RuntimeWarning, match="cast drops the scale"):
        qtool.convert("cast", "b.npz", dtype="int16")
    for arguments, message in [(("cast", "none.npy"), "No such file"), (("fold", "m.npz"), "fold")]:
        with pytest.raises(qtool.InputError, match=message):
            qtool.convert(*arguments, dtype="f16")


def test_the_functions_show_their_keywords():
    assert {"x", "scale", "narrow_range", "device"} < {
        *inspect.signature(qtool.quantize).parameters
    }
    with pytest.raises(TypeError, match="scales"):
        qtool.quantize(X, scales=1)


def test_reports_name_the_runtime(run, report):
    np.save("x.npy", X)
    assert report("quantize x.npy")["match"] is None
    found = report("quantize x.npy --scale 1 --offset 9 --match ONNX")
    assert found["match"] == found["tensors"][0]["match"] == "onnxruntime"
    assert "matching tflite" in run("quantize x.npy --match tflite").stderr


@pytest.mark.parametrize("place", ["/dev/full", "/proc/version", "x" * 300])
def test_a_report_that_cannot_be_written_leaves_no_output(place, run):
    np.save("x.npy", X)
    Path("out.npy").write_text("earlier")
    run(f"quantize x.npy -o out.npy --report {place}", status=2)
    assert sorted(os.listdir()) == ["out.npy", "x.npy"] and Path("out.npy").read_text() == "earlier"


def test_a_failed_run_leaves_no_report(run):
    np.save("x.npy", X * np.nan)
    run("quantize x.npy --report r.json", status=2)
    assert os.listdir() == ["x.npy"]


def test_a_cast_model_states_its_new_type(run):
    def config(folder):
        return json.loads(Path(folder, "config.json").read_text())

    qtool.save(
        "m/", {"a.weight": qtool.cast(X, "bfloat16"), "b.bias": qtool.cast(X[0], "bfloat16")}
    )
    nested = {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16", "name": "bfloat16"}}
    Path("m/config.json").write_text(json.dumps(nested))
    run("cast m -o all/ --dtype f16")
    stated = {"torch_dtype": "float16", "text_config": {"dtype": "float16", "name": "bfloat16"}}
    assert config("all") == stated
    run("cast m -o few/ --dtype f32 --tensor b.bias")
    assert Path("few/config.json").read_bytes() == Path("m/config.json").read_bytes()
    run("quantize m -o codes/ --axis 0")
    run("dequantize codes -o back/")
    assert (config("codes"), config("back")["torch_dtype"]) == (nested, "float32")


def test_a_dry_run_reads_no_values(run, monkeypatch):
    np.save("a.npy", np.ones((3, 4), np.int8))
    monkeypatch.setattr(Region, "read", lambda *_: pytest.fail("values were read"))
    run("requantize-gemm a.npy a.npy --transpose-b --multiplier 1 --dry-run")


@pytest.mark.consumers
@pytest.mark.parametrize(
    "name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2fnuz", "int8"]
)
def test_tensors_of_pytorch(name):
    import torch

    x = torch.from_numpy(X).to(getattr(torch, name)).T
    assert_same(qtool.cast(x, "float32"), x.float().contiguous().numpy())
    out = torch.empty(x.shape, dtype=x.dtype)
    qtool.cast(torch.nn.Parameter(x.float()), x.dtype, out=out)
    assert torch.equal(out.float(), x.float())
    assert qtool.quantize(X, scale=torch.tensor(0.5, dtype=torch.bfloat16)).scale == 0.5
    for bad, message in [(x.to("meta"), "on the CPU"), (torch.ones(2) * 1j, "real numbers")]:
        with pytest.raises(qtool.InputError, match=message):
            qtool.quantize(bad)


def test_the_expected_file_is_not_replaced_by_the_result(run):
    np.save("x.npy", X)
    np.save("golden.npy", np.zeros(X.shape, np.uint8))
    refusal = run("quantize x.npy --expect golden.npy -o golden.npy", status=2).stderr
    assert "is an input of this run" in refusal and not np.load("golden.npy").any()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_report_never_replaces_a_file_of_the_input_folder(name, run):
    qtool.save("m/", {"w": X})
    Path("m/config.json").write_text("{}")
    before = Path("m", name).read_bytes()
    assert "would replace an input" in run(f"quantize m --report m/{name}", status=2).stderr
    assert Path("m", name).read_bytes() == before
