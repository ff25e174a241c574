"""Scales of unusual sign and number, and the narrow range."""

import numpy as np
import pytest
from conftest import assert_same, many_programs

import qtool
from qtool.run import dequantize, fitting
from qtool.run.stream import Stream

F = np.float32


def test_decoding_takes_any_finite_scale(device, run, report):
    codes, scale = np.int8([[1, -2], [3, 4], [5, -6]]), F([-0.5, 0, 2])
    values = codes * scale[:, None]
    assert_same(qtool.dequantize(codes, scale=scale, axis=0, device=device), values)
    qtool.save("q.npz", qtool.quantize(codes.astype(F), dtype="int8", scale=[1, 1, 1], axis=0))
    np.savez("q.npz", **dict(np.load("q.npz")) | {"data.scale": scale})
    found = report(f"dequantize q.npz -o x.npy -d {device}")["tensors"][0]["scale"]
    assert (found["min"], found["max"]) == (-0.5, 2)
    assert_same(np.load("x.npy"), values)
    again = qtool.quantize(qtool.load("q.npz"), dtype="int8", scale=0.5, device=device)
    assert_same(again, (2 * values).astype(np.int8))
    for bad in (np.nan, np.inf):
        with pytest.raises(qtool.InputError, match="must be finite"):
            qtool.dequantize(codes, scale=bad)
    for bad in ({"scale": -1}, {"scale": 0}, {"scale": 1, "input_scale": -1}):
        with pytest.raises(qtool.InputError, match="must be positive"):
            qtool.quantize(qtool.load("q.npz"), **bad)


@pytest.mark.parametrize("dtype, top", [("int2", 1), ("int4", 7), ("int8", 127), ("int16", 32767)])
@many_programs
def test_the_narrow_range_leaves_out_the_lowest_code(dtype, top, device):
    options = {"dtype": dtype, "narrow_range": True, "device": device}
    q = qtool.quantize(F([-1e9, -top - 1, -top, 1e9]), scale=1, **options)
    assert (np.asarray(q).tolist(), q.saturated) == ([-top, -top, -top, top], 3)
    q = qtool.quantize(F([0, 3]), symmetric=False, **options)
    assert (q.scale, q.offset, np.asarray(q).tolist()) == (F(3) / F(2 * top), -top, [-top, top])


def test_the_narrow_range_holds_under_every_rule_and_is_for_signed_codes():
    codes = np.int8([-128, 127])
    for match in ("tflite", "acl-neon", "xnnpack", None):
        q = qtool.quantize(
            codes, input_scale=1, scale=1, dtype="i8", narrow_range=True, match=match
        )
        assert np.asarray(q).tolist() == [-127, 127]
    for bad in ({"dtype": "uint8"}, {"dtype": "fp8"}, {"dtype": "i8", "scale": 1, "offset": -128}):
        with pytest.raises(qtool.InputError, match=r"signed integers|from -127"):
            qtool.quantize(F([1]), narrow_range=True, **bad)


ACROSS_ROWS = [
    {"dtype": "int8", "axis": 2, "calibrate": "mse"},
    {"dtype": "uint4", "axis": 1},
    {"dtype": "uint2", "axis": 2, "fake": True},
    {"dtype": "int4", "block_size": 2, "block_axis": 1, "calibrate": "mse"},
    {"dtype": "fp8", "block_size": (2, 3)},
    {"dtype": "nvfp4", "block_axis": 0},
]


@pytest.fixture
def tight(monkeypatch):
    """A function after which a few dozen scales count as too many to hold."""

    def tighten(chunk):
        monkeypatch.setenv("QTOOL_CHUNK", chunk)
        monkeypatch.setattr(fitting, "MOST_CANDIDATES", 32)
        monkeypatch.setattr(fitting, "MOST_HELD", 40)
        monkeypatch.setattr(dequantize, "WIDE_WINDOW", 4)

    return tighten


@pytest.mark.parametrize("chunk", ["4", "400"])
@pytest.mark.parametrize("packed_input", [False, True])
@pytest.mark.parametrize("options", ACROSS_ROWS, ids=str)
def test_scales_across_long_rows_are_the_same_in_slabs(options, packed_input, chunk, tight, rng):
    x = rng.standard_normal((3, 35, 99) if options.get("axis") == 1 else (3, 5, 101), F)
    x = qtool.quantize(x, dtype="int4", axis=2) if packed_input else x
    want = qtool.quantize(x, **options)
    back = None if options.get("fake") else qtool.dequantize(want)
    tight(chunk)
    got = qtool.quantize(x, threads=2, **options)
    assert_same(got.data, want.data)
    assert np.array_equal(got.scale, want.scale) and np.array_equal(got.offset, want.offset)
    assert got.saturated == want.saturated
    if back is not None:
        assert_same(qtool.dequantize(got), back)


def test_no_kernel_sees_all_scales_of_a_long_row(device, tight, rng, monkeypatch):
    x, windows, call = rng.standard_normal((3, 401), F), [], Stream.call

    def watching(stream, op, chunk):
        windows.append(len(op.encoding.grid.window(chunk.start, chunk.count)))
        return call(stream, op, chunk)

    want = qtool.dequantize(qtool.quantize(x, dtype="int4", axis=1))
    tight("64")
    monkeypatch.setattr(Stream, "call", watching)
    q = qtool.quantize(x, dtype="int4", axis=1, device=device)
    assert_same(qtool.dequantize(q, device=device), want)
    assert max(windows) <= 64


@pytest.mark.parametrize("chunk", ["4", "400"])
@pytest.mark.parametrize("value, message", [(np.inf, r"value at \[1, 70\]"), (1e9, r"at \[70\]")])
def test_errors_in_a_slab_name_the_index_in_the_tensor(value, message, chunk, tight):
    x = np.ones((3, 99), F)
    x[1, 70] = value
    tight(chunk)
    with pytest.raises(qtool.InputError, match=message):
        qtool.quantize(x, axis=1, scale_dtype="float16")
