"""ggml's types: the bytes that llama.cpp writes, and all that works for the other types."""

import json
import pickle
from functools import cache

import numpy as np
import pytest
from conftest import assert_same, require_device
from ggml_cases import (
    RECORDED,
    TYPES,
    WIDTH,
    digest,
    ggml_dequantize,
    ggml_quantize,
    importances,
    weights,
)

import qtool
from qtool.errors import Notice

KINDS, IMPORTANCES = weights(), importances()
ALL = np.concatenate(list(KINDS.values()))
X, USUAL = KINDS["ordinary"], IMPORTANCES["usual"]


@pytest.fixture(params=["cpu-ref", "cpu-vectorised"])
def cpu(request):
    """For what would take further OpenCL programs: the kernel cases try those."""
    require_device(request.param)
    return request.param


@cache
def reference(name, importance="none"):
    options = {"importance": IMPORTANCES[importance], "stats": True, "device": "cpu-ref"}
    return qtool.quantize(ALL, dtype=name, **options)


def sqnr(x, restored):
    x = x.astype(np.float64)
    return 10 * np.log10(np.square(x).sum() / np.square(x - restored).sum())


@pytest.mark.parametrize("name", TYPES)
def test_bytes_and_values_are_those_recorded_from_ggml(name, device):
    recorded = json.loads(RECORDED.read_text())
    for label, importance in IMPORTANCES.items():
        q = qtool.quantize(ALL, dtype=name, importance=importance, stats=True, device=device)
        parts = [*np.split(q.data, len(KINDS)), qtool.dequantize(q, device=device).data]
        names, wanted = [*KINDS, "dequantized"], recorded[f"{name} {label}"].split()
        found = dict(zip(names, map(digest, parts), strict=True))
        assert found == dict(zip(names, wanted, strict=True)), label
        assert q.sqnr_db == pytest.approx(sqnr(ALL, parts[-1]), abs=1e-3)


@pytest.mark.consumers
@pytest.mark.parametrize("name", TYPES)
def test_many_more_blocks_equal_those_of_ggml_itself(name, llama_cpp):
    x = np.concatenate(list(weights(rows=60, seed=1).values()))
    for importance in importances(seed=1).values():
        q = qtool.quantize(x, dtype=name, importance=importance)
        assert_same(q.data, ggml_quantize(llama_cpp, name, x, importance))
        assert_same(qtool.dequantize(q).data.ravel(), ggml_dequantize(llama_cpp, name, q.data))


@pytest.mark.parametrize("feature", ["division,float64", "denormals"])
def test_an_opencl_device_that_cannot_be_exact_refuses(feature, monkeypatch):
    require_device("cl")
    monkeypatch.setenv("QTOOL_CL_DISABLE", feature)
    with pytest.raises(qtool.DeviceError, match="not exact for q4_k"):
        qtool.quantize(X, dtype="q4_k", device="cl")


@pytest.mark.parametrize("name", ["q4_0", "q6_k"])
@pytest.mark.parametrize("chunk", [1, 1000, 5000])
def test_chunks_and_threads_change_nothing(name, chunk, device, monkeypatch):
    wanted = {label: reference(name, label) for label in ("none", "usual")}
    monkeypatch.setenv("QTOOL_CHUNK", str(chunk))
    for label, want in wanted.items():
        options = {"device": device, "threads": 3}
        q = qtool.quantize(
            ALL[:8], dtype=name, importance=IMPORTANCES[label], stats=True, **options
        )
        assert_same(q.data, want.data[:8])
        assert_same(qtool.dequantize(q, **options), np.asarray(want)[:8])


def test_each_expert_has_its_own_importance(device):
    labels = ["usual", "zeros", "wide"]
    importance = np.stack([IMPORTANCES[label] for label in labels])
    options = {"dtype": "q4_0", "stats": True, "device": device}
    q = qtool.quantize(np.stack([X] * 3), importance=importance, **options)
    assert_same(q.data, np.stack([reference("q4_0", label).data[: len(X)] for label in labels]))
    shared = qtool.quantize(np.stack([X] * 3), importance=USUAL.astype("f8"), **options)
    assert_same(shared.data, np.stack([q.data[0]] * 3))


@pytest.mark.parametrize("source", ["float16", "bfloat16", "float64"])
def test_any_float_goes_in_and_comes_back(source, cpu):
    x = qtool.cast(ALL, source, device="cpu-ref")
    want = qtool.quantize(np.asarray(x, np.float32), dtype="q4_1", device="cpu-ref")
    assert_same(qtool.quantize(x, dtype="q4_1", device=cpu).data, want.data)
    fake = qtool.quantize(x, dtype="q4_1", fake=True, device=cpu)
    assert_same(fake.data, qtool.cast(np.asarray(want), source, device="cpu-ref").data)


def test_values_beyond_float16_warn_as_they_come_back(cpu):
    q = qtool.quantize(np.float32([1e5, 9e4, *[0] * 30]), dtype="q4_1", device=cpu)
    with pytest.warns(Notice, match="2 values are too large for float16"):
        back = qtool.dequantize(q, dtype="float16", device=cpu)
    assert back.data[:3].tolist() == [np.inf, np.inf, 0]


def test_nan_is_an_error_or_zero(device):
    x = X.copy()
    x[1, 300] = x[2, 5] = np.nan
    options = {"dtype": "q4_0", "importance": USUAL, "stats": True, "device": device}
    with pytest.raises(qtool.InputError, match=r"2 NaN, the first at \[1, 300\]"):
        qtool.quantize(x, **options)
    zeroed = qtool.quantize(np.nan_to_num(x), **options)
    assert_same(qtool.quantize(x, nan="zero", **options).data, zeroed.data)


@pytest.mark.parametrize("name", TYPES)
def test_a_scale_beyond_float16_is_an_error(name, device):
    for large in (-2e9 if name == "ggml_mxfp4" else -9e8, 1e20, -np.inf):
        x = X.copy()
        x[2, 70] = large
        with pytest.raises(qtool.InputError, match=r"too narrow for 1 of its blocks.* \[2, 70\]"):
            qtool.quantize(x, dtype=name, stats=True, device=device)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X[:, :96], {}, "rows of a multiple of 256 values, not 96: use a type with blocks of 32"),
        (X[:, :40], {"dtype": "q8_0"}, "multiple of 32 values, not 40: use int8"),
        (np.float32(1), {}, "not 1"),
        (X.astype(np.int64), {}, "neither float nor quantized"),
        (X, {"scale": 1}, "--scale does not apply to q4_k"),
        (X, {"axis": 0}, "--axis does not apply"),
        (X, {"symmetric": False}, "--asymmetric does not apply"),
        (X, {"calibrate": "mse"}, "--calibrate mse does not apply"),
        (X, {"match": "tflite"}, "--match does not apply"),
        (X, {"importance": USUAL[:256]}, r"shape \[256\].* needs \[768\]"),
        (np.stack([X] * 2), {"importance": X}, r"or \[2, 768\] with a row for each expert"),
        (X, {"importance": -USUAL}, r"at \[0\], and must be from 0 to 1e.15"),
        (X, {"importance": USUAL * np.nan}, "importance is nan"),
        (
            X,
            {"importance": USUAL, "dtype": "int8", "calibrate": "minmax"},
            "int8 needs --calibrate mse",
        ),
    ],
)
def test_what_does_not_fit_is_refused(x, options, message):
    with pytest.raises(qtool.InputError, match=message):
        qtool.quantize(x, **{"dtype": "q4_k", "device": "cpu-ref"} | options)


def test_blocks_take_no_other_scale_and_no_cast():
    with pytest.raises(qtool.InputError, match="--scale does not apply to q4_0"):
        qtool.dequantize(reference("q4_0"), scale=2)
    with pytest.raises(qtool.InputError, match="--input-scale does not apply to q4_0"):
        qtool.quantize(reference("q4_0"), input_scale=2)
    with pytest.raises(qtool.InputError, match="use dequantize"):
        qtool.cast(reference("q4_0"), "float32")


@pytest.mark.parametrize(("first", "then"), [("q8_0", "q4_k"), ("q6_k", "int8"), ("int4", "q5_0")])
def test_quantizing_again_goes_through_float32_and_warns(first, then, cpu):
    q = qtool.quantize(X, dtype=first, device=cpu)
    with pytest.warns(Notice, match="quantized already"):
        again = qtool.quantize(q, dtype=then, device=cpu)
    assert_same(again.data, qtool.quantize(qtool.dequantize(q), dtype=then).data)


def test_a_tensor_holds_rows_of_bytes():
    q = reference("q6_k")
    assert (q.dtype, q.shape, q.scale) == ("q6_k", ALL.shape, None)
    assert q.data.shape == (len(ALL), WIDTH // 256 * 210)
    assert_same(pickle.loads(pickle.dumps(q)), qtool.dequantize(q.data, input_dtype="Q6_K"))
    with pytest.raises(qtool.InputError, match="rows of a multiple of 144 bytes"):
        qtool.dequantize(q.data, input_dtype="q4_k")
    empty = qtool.quantize(X[:0], dtype="q6_k", importance=USUAL)
    assert qtool.dequantize(empty).shape == (0, WIDTH)


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors", "h5"])
def test_files_hold_them_like_any_type(suffix, run, report, monkeypatch):
    want = reference("q6_k")
    monkeypatch.setenv("QTOOL_CHUNK", "5000")
    np.save("x.npy", ALL)
    [tensor] = report(f"quantize x.npy --dtype Q6_K -o q.{suffix}")["tensors"]
    assert (tensor["bits_per_value"], tensor["sqnr_db"]) == (6.5625, pytest.approx(want.sqnr_db))
    assert_same(qtool.load(f"q.{suffix}").data, want.data)
    [seen] = report(f"inspect q.{suffix}")["tensors"]
    assert (seen["dtype"], seen["max"]) == ("q6_k", np.asarray(want).max())
    [gap] = report(f"compare x.npy q.{suffix} --min-sqnr 20")["tensors"]
    assert gap["sqnr_db"] == pytest.approx(want.sqnr_db)
    assert "q6_k" in run(f"inspect q.{suffix}").stdout
    run(f"dequantize q.{suffix} -o back.npy")
    assert_same(np.load("back.npy"), want)


def test_bare_bytes_are_read_with_their_type(run):
    np.save("x.npy", X)
    for name, shape in (("q.npy", ""), ("q.bin", "--shape 3,768")):
        run(f"quantize x.npy --dtype q4_0 --bare -o {name}")
        run(f"dequantize {name} --input-dtype q4_0 {shape} -o back.npy")
        assert_same(np.load("back.npy"), np.asarray(reference("q4_0"))[:3])
    refusal = run("inspect q.bin --input-dtype q4_0 --shape 144,16", status=2)
    assert "multiple of 32" in refusal.stderr


def test_expect_and_min_sqnr_judge_them(run, report, folder):
    np.save("x.npy", X)
    golden = reference("q4_0").data[:3].copy()
    golden.tofile("golden.bin")
    run("quantize x.npy --dtype q4_0 --expect golden.bin")
    golden[1, 18 + 2 + 5] ^= 1
    golden.tofile("golden.bin")
    found = report("quantize x.npy --dtype q4_0 --expect golden.bin", status=1)["expect"]
    assert (found["differing"], found["first"][0]["index"]) == (1, [1, 37])
    run("quantize x.npy --dtype q4_0 --min-sqnr 40 -o q.npy", status=1)
    assert not (folder / "q.npy").exists()


def test_a_recipe_mixes_them_with_other_types(run, report, folder):
    np.savez("m.npz", a=X, b=X, c=X, bias=X[0])
    rules = '[[rule]]\ntensor = "a"\ndtype = "q6_k"\n[[rule]]\ntensor = "b"\ndtype = "int8"\n'
    (folder / "r.toml").write_text(rules)
    run("quantize m.npz --dtype q4_0 --recipe r.toml -o q.npz")
    types = {name: tensor.dtype for name, tensor in qtool.load_all("q.npz").items()}
    assert types == {"a": "q6_k", "b": "int8", "c": "q4_0", "bias": "float32"}
    run("quantize m.npz --dtype q8_0 -o fine.npz")
    assert all(t["equal"] for t in report("compare fine.npz q.npz --min-sqnr 15")["tensors"])
