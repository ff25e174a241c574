"""The grid types, which qtool searches in its own way, and the types that it only reads."""

import json

import gguf
import numpy as np
import pytest
from conftest import DATA, assert_same, require_device
from ggml_cases import GRID_TYPES, digest, ggml_dequantize, ggml_quantize, importances, weights

import qtool
from qtool.ops.ggml.grids import nearest_vectors
from qtool.types import ggml, table
from qtool.types.ggml import EVERY_GGML_TYPE, GGML_TYPES, GgmlType

KINDS, USUAL = weights(), importances()["usual"]
X = KINDS["ordinary"]
RECORDED = json.loads((DATA / "ggml-grids.json").read_text())


def error(x, restored, importance=USUAL):
    return float((importance * np.square(x.astype(np.float64) - restored)).sum())


def any_bytes(dtype, rng, blocks=40):
    return rng.integers(256, size=(blocks, dtype.packing.length), dtype=np.uint8)


def decoded(dtype, data, device):
    return qtool.dequantize(data, input_dtype=dtype, device=device).data


@pytest.mark.parametrize("dtype", EVERY_GGML_TYPE, ids=str)
def test_any_bytes_are_read_as_the_gguf_package_reads_them(dtype, rng, device):
    data = any_bytes(dtype, rng)
    by_hand = {  # the package lacks these
        "q1_0": lambda: np.unpackbits(data[:, 2:], axis=1, bitorder="little") * 2.0 - 1,
        "q2_0": lambda: np.stack([data[:, 2:] >> k & 3 for k in (0, 2, 4, 6)], -1) - 1.0,
        "q8_1": lambda: data[:, 4:].view(np.int8),
        "q8_k": lambda: data[:, 4:260].view(np.int8),
    }
    with np.errstate(all="ignore"):
        if dtype.name in by_hand:
            scale = data[:, :4].copy().view("f4" if dtype is ggml.Q8_K else "f2")[:, :1]
            wanted = by_hand[dtype.name]().reshape(len(data), -1).astype("f4") * scale
        else:
            wanted = gguf.quants.dequantize(data, gguf.GGMLQuantizationType(dtype.number))
    assert_same(decoded(dtype, data, device), wanted)


@pytest.mark.consumers
@pytest.mark.parametrize(
    "dtype", [t for t in EVERY_GGML_TYPE if t not in (ggml.Q8_1, ggml.Q2_0)], ids=str
)
def test_any_bytes_are_read_as_ggml_reads_them(dtype, rng, llama_cpp):
    data = any_bytes(dtype, rng, 2000)
    assert_same(decoded(dtype, data, "cpu").ravel(), ggml_dequantize(llama_cpp, dtype.name, data))


@pytest.mark.parametrize("name", GRID_TYPES)
def test_the_same_bytes_everywhere_and_less_error_than_ggmls(name, device):
    x = np.concatenate([X, KINDS["outliers"]])
    q = qtool.quantize(x, dtype=name, importance=USUAL, device=device)
    assert digest(q.data) == RECORDED[name]["digest"]
    restored = np.asarray(q)
    assert error(X, restored[:3]) < RECORDED[name]["ggml's error"]


@pytest.mark.consumers
@pytest.mark.parametrize("name", GRID_TYPES)
def test_the_recorded_errors_are_ggmls(name, llama_cpp):
    theirs = ggml_dequantize(llama_cpp, name, ggml_quantize(llama_cpp, name, X, USUAL))
    assert error(X, theirs.reshape(X.shape)) == pytest.approx(RECORDED[name]["ggml's error"])


@pytest.mark.parametrize("name", GRID_TYPES)
def test_no_vector_of_the_grid_is_nearer(name, rng):
    grid = table.parse(name).element
    x = np.abs(rng.standard_normal((grid.table.shape[1], 50), np.float32))
    w, step = rng.random(x.shape, np.float32), np.float32(2 / grid.highest)
    errors = (w * np.square(x - step * grid.table[..., None].astype(float))).sum(axis=1)
    found = errors[nearest_vectors(grid, x, w, step), range(50)]
    assert (found <= errors.min(axis=0) * (1 + 2**-12)).all()  # a code displaces ten bits


@pytest.mark.parametrize("name", GRID_TYPES)
def test_columns_of_no_importance_are_kept_too(name):
    importance = importances()["zeros"]
    restored = np.asarray(qtool.quantize(X, dtype=name, importance=importance))
    assert error(X, restored, importance == 0) < 0.3 * error(X, 0, importance == 0)


@pytest.mark.parametrize("name", GRID_TYPES)
def test_gptq_gains_in_the_layers_output(name, rng):
    inputs = rng.normal(size=(1024, 32)) @ rng.normal(size=(32, 256)) + rng.normal(size=(1024, 256))
    options = {"dtype": name, "products": np.float32(inputs.T @ inputs / 1024), "stats": True}
    nearest = qtool.quantize(X[:, :256], calibrate="mse", **options)
    better = qtool.quantize(X[:, :256], calibrate="gptq", **options)
    assert better.output_sqnr_db > nearest.output_sqnr_db + 3


def test_a_type_that_is_only_read_cannot_be_asked_for():
    with pytest.raises(qtool.InputError, match=r"cannot be 'tq2_0' here.*iq2_xxs"):
        qtool.quantize(X, dtype="tq2_0")


@pytest.mark.parametrize("fast", ["cpu-vectorised", "cl"])
def test_a_new_row_works_on_the_reference_and_the_others_refuse_it(fast, monkeypatch, request):
    require_device(fast)
    levels = [-120, -90, -70, -50, -35, -22, -10, 0, 10, 22, 35, 50, 70, 90, 105, 120]
    row = GgmlType("new", 99, levels=levels, packing=ggml.Q4_0.packing, search=ggml.IQ4_NL.search)
    monkeypatch.setitem(table.TYPES, "new", row)
    GGML_TYPES.append(row)
    request.addfinalizer(GGML_TYPES.pop)

    x = np.float32([levels * 2]) / 4
    q = qtool.quantize(x, dtype="new", device="cpu-ref")
    assert_same(np.abs(qtool.dequantize(q, device="cpu-ref").data), np.abs(x))
    for call in (qtool.dequantize, lambda _, device: qtool.quantize(x, dtype=row, device=device)):
        with pytest.raises(qtool.DeviceError, match=r"no kernel for ggml's new.*cpu-ref"):
            call(q, device=fast)
