import numpy as np
import pytest
from conftest import assert_same, many_programs

import qtool


@pytest.mark.parametrize("a_type", [np.uint8, np.int8])
@pytest.mark.parametrize("b_type", [np.uint8, np.int8])
@pytest.mark.parametrize("m, k, n", [(1, 1, 1), (5, 0, 3), (0, 4, 3), (3, 4, 0), (301, 67, 35)])
def test_accumulators(a_type, b_type, m, k, n, device, rng):
    a, b = (
        rng.integers(0, 256, (2, m, k)).astype(a_type),
        rng.integers(0, 256, (k, n)).astype(b_type),
    )
    offsets = rng.integers(0, 128, n)
    want = ((a.astype(int) - 100) @ (b.astype(int) - offsets)).astype(np.int32)
    options = {"a_offset": 100, "b_offset": offsets, "dtype": "int32", "device": device}
    assert_same(qtool.requantize_gemm(a, b, **options), want)
    assert_same(qtool.requantize_gemm(a, b.T, transpose_b=True, **options), want)


@pytest.mark.parametrize("k, want", [(2, 64770), (70000, 70000 * 255 * 127 - 2**32)])
def test_no_narrow_intermediate_and_wrapping(k, want, device):
    a, b = np.full((1, k), 255, np.uint8), np.full((k, 1), 127, np.int8)
    assert np.asarray(qtool.requantize_gemm(a, b, dtype="int32", device=device)).item() == want


@pytest.mark.parametrize("match", ["", "--match tflite", "--match onnx", "--match litert-ref"])
@many_programs
def test_three_commands_give_a_layer_and_two_steps_equal_one(match, device, run, rng):
    x, w, bias = rng.random((9, 40)), rng.standard_normal((40, 12)), rng.standard_normal(12)
    for name, array in {"x": x, "w": w, "bias": bias}.items():
        np.save(name, array.astype(np.float32))
    run("quantize x.npy -o a.npy")
    run("quantize w.npy -o b.npy --dtype int8 --axis 1")
    stage = f"--bias bias.npy --scale 0.125 --offset 128 {match} -d {device}"
    run("requantize-gemm a.npy b.npy -o fused.npy", stage)
    run("requantize-gemm a.npy b.npy --dtype int32 -o acc.npy -d", device)
    run("requantize-gemm acc.npy -o steps.npy", stage)
    run("compare fused.npy steps.npy")
    result = qtool.load("fused.npy")
    assert (result.scale, result.offset) == (0.125, 128)
    assert np.abs(np.asarray(qtool.dequantize(result)) - (x @ w + bias)).max() < 0.25
    assert np.abs(np.asarray(qtool.dequantize(qtool.load("acc.npy"))) - x @ w).max() < 0.125


def test_five_stages_are_told_apart(device):
    acc = np.int32([-10, -6, -2, 1, 2, 5, 6, 10])
    options = {"multiplier": 0.25, "offset": 10, "device": device}
    results = {
        match: (np.asarray(qtool.requantize_gemm(acc, match=match, **options), int) - 10).tolist()
        for match in ("onnxruntime", "tflite", "tflite-single", "litert-ref", "litert-opt")
    }
    assert results == {
        "onnxruntime": [-2, -2, 0, 0, 0, 1, 2, 2],
        "tflite": [-3, -2, -1, 1, 1, 2, 2, 3],
        "tflite-single": [-2, -1, 0, 0, 1, 1, 2, 3],
        "litert-ref": [-3, -2, -1, 0, 1, 1, 2, 3],
        "litert-opt": [-2, -1, 0, 1, 1, 2, 2, 3],
    }


def test_clamp_and_depth():
    acc = np.arange(24, dtype=np.int32).reshape(6, 4)
    q = qtool.requantize_gemm(acc, multiplier=1, min=3, max=20, output_3d_depth=2)
    assert_same(q, np.clip(acc, 3, 20).astype(np.uint8).reshape(2, 3, 4))
    assert (q.scale, q.saturated) == (None, 6)
    assert_same(qtool.requantize_gemm(acc, multiplier=1, min=0, max=0), acc.astype(np.uint8))


def test_a_float_bias_that_does_not_fit_names_its_column():
    with pytest.raises(qtool.InputError, match=r"column 2 .* does not fit int32"):
        qtool.requantize_gemm(
            np.zeros((1, 3), np.int32), bias=[0, 1.0, 3e3], a_scale=1e-3, b_scale=1e-3, scale=1
        )


@pytest.mark.parametrize(
    "a_options, b_options, message",
    [
        ({"axis": 0}, {}, "A: the scales are per axis 0"),
        ({}, {"axis": 0}, "B: the scales are per axis 0"),
        ({}, {"block_size": 2}, "B: the scales are blocks"),
    ],
)
def test_scales_that_do_not_factor_out_are_refused(a_options, b_options, message):
    a, b = (qtool.quantize(np.ones((4, 4)), **options) for options in (a_options, b_options))
    with pytest.raises(qtool.InputError, match=message):
        qtool.requantize_gemm(a, b, scale=1)


def test_a_negative_shift_under_tflite_is_explained():
    with pytest.warns(RuntimeWarning, match="TFLite's sign is the opposite"):
        q = qtool.requantize_gemm(np.int32([3]), multiplier=2**30, shift=-2, match="tflite")
    assert np.asarray(q).tolist() == [6]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "a_shape, b_batch",
    [
        ((3, 5, 7), (3,)),
        ((5, 7), (2,)),
        ((2, 1, 5, 7), (3,)),
        ((4, 5, 7), (1,)),
        ((7,), (2,)),
        ((0, 5, 7), (0,)),
    ],
)
def test_a_batched_b_broadcasts_as_in_matmul(a_shape, b_batch, transposed, device, rng):
    a, b = (
        rng.integers(0, 256, a_shape, np.uint8),
        rng.integers(-128, 128, (*b_batch, 7, 4), np.int8),
    )
    offsets = {"a_offset": 3, "b_offset": np.arange(4), "transpose_b": transposed}
    stored = b.swapaxes(-1, -2) if transposed else b
    got = qtool.requantize_gemm(a, stored, dtype="int32", device=device, threads=3, **offsets)
    assert_same(got, (a.astype(np.int32) - 3) @ (b - np.arange(4, dtype=np.int32)))


def test_a_batched_b_takes_a_from_a_pipe_and_refuses_other_batches(qtool_command, folder, rng):
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in [(2, 3, 4), (3, 1, 4, 5)])
    np.save("a.npy", a)
    np.save("b.npy", b)
    words = ["requantize-gemm", "-", "b.npy", "--dtype", "int32", "-o", "y.npy"]
    qtool_command(*words, input=(folder / "a.npy").read_bytes())
    assert_same(np.load("y.npy"), a.astype(np.int32) @ b)
    with pytest.raises(qtool.InputError, match="broadcasts"):
        qtool.requantize_gemm(a, b[:, 0], dtype="int32")


def test_int64_accumulators_take_the_64_bit_rule(device):
    stage = {"multiplier": 1811172163, "shift": 11, "dtype": "int16", "match": "tflite"}
    wide, narrow = (
        qtool.requantize_gemm(np.array([68425561], dtype), device=device, **stage).data.item()
        for dtype in (np.int64, np.int32)
    )
    assert (wide, narrow) == (28178, 28179)


def test_int16_a_is_summed_beyond_int32(device):
    a, b = np.full((1, 600), -32768, np.int16), np.full((600, 1), -128, np.int8)
    assert qtool.requantize_gemm(a, b, dtype="int64", device=device).data.item() == 600 << 22
    with pytest.raises(qtool.InputError, match="use --dtype int64"):
        qtool.requantize_gemm(a, b, dtype="int32")
    with pytest.raises(qtool.InputError, match="no stage for int64 accumulators"):
        qtool.requantize_gemm(a, b, multiplier=0.5, match="gemmlowp")


def test_int64_accumulators_for_an_8_bit_output_are_warned_of():
    with pytest.warns(RuntimeWarning, match="64-bit rule"):
        qtool.requantize_gemm(np.int64([8]), multiplier=0.5, dtype="int8")


def test_a_negative_stored_scale_is_not_blamed_on_a_flag():
    a = qtool.quantize(np.float32([[1, 2]]), dtype="int8")
    b = qtool.quantize(np.float32([[1], [2]]), dtype="int8", signed_scales=True)
    with pytest.raises(qtool.InputError, match="B's stored scale must be positive"):
        qtool.requantize_gemm(a, b, scale=1)
