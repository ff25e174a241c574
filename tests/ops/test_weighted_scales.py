"""Signed scales, and `mse` weighed by each column's importance."""

import numpy as np
import pytest
from conftest import assert_same

import qtool
from qtool.run import fitting

F = np.float32
SIGNED = {"dtype": "int4", "block_size": 32, "signed_scales": True}
KINDS = [
    SIGNED,
    {"dtype": "int4", "block_size": 20, "scale_dtype": "bfloat16"},
    {"dtype": "uint4", "block_size": 32},
    {"dtype": "int2", "signed_scales": True},
    {"dtype": "int4", "axis": 0},
    {"dtype": "int8", "axis": 1, "signed_scales": True, "scale_dtype": "float16"},
    {"dtype": "int4", "axis": 2},
    {"dtype": "int4", "block_size": 2, "block_axis": 0},
    {"dtype": "fp8", "block_size": (4, 16)},
    {"dtype": "mxfp4"},
    {"dtype": "nvfp4"},
]
kinds = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(map(str, kind.values())))


@pytest.fixture
def experts(rng):
    """A stack of three matrices, and an importance that differs widely by column and expert."""
    return rng.standard_normal((3, 10, 96), F), (10 ** rng.normal(size=(3, 96))).astype(F)


def search(x, importance, **options):
    return qtool.quantize(x, calibrate="mse", importance=importance, **options)


def output_error(x, importance, q):
    return (np.square(np.asarray(qtool.dequantize(q), float) - x) * importance[..., None, :]).sum()


@pytest.mark.parametrize("dtype, offset", [("int4", 0), ("uint4", 8)])
def test_the_value_of_largest_size_gets_the_lowest_code(dtype, offset, device):
    x = F([[4, -1, 0.5, 0], [-4, 1, 3.9, 0], [4, -4, 1, 0], [0, 0, 0, 0]])
    q = qtool.quantize(x, dtype=dtype, axis=0, symmetric=True, signed_scales=True, device=device)
    assert q.scale.tolist() == [-0.5, 0.5, 0.5, 1]
    codes = np.asarray(q).astype(int) - offset
    assert codes.tolist() == [[-8, 2, -1, 0], [-8, 2, 7, 0], [7, -8, 2, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("calibrate, gain", [("minmax", 0.9), ("mse", 0.4)])
def test_signed_scales_gain_at_four_bits(calibrate, gain, rng):
    x = rng.standard_normal((64, 256), F)
    plain, signed = (
        qtool.quantize(x, calibrate=calibrate, stats=True, **SIGNED | {"signed_scales": on}).sqnr_db
        for on in (False, True)
    )
    assert signed > plain + gain


def test_the_search_takes_the_best_of_its_documented_candidates(rng):
    x, importance = rng.standard_normal((300, 32), F), 10 ** rng.normal(size=32)
    peaks = x[np.arange(len(x)), np.abs(x).argmax(1)]
    scales = (peaks * F(1 + np.arange(-10, 6) / 48)[:, None] / F(-8))[..., None]
    errors = np.square(np.clip(np.rint(x / scales), -8, 7) * scales - x) @ importance
    chosen = search(x, importance, **SIGNED).scale == scales.transpose(1, 0, 2)[..., 0]
    assert (chosen.sum(1) == 1).all()
    # Costs are cut to integers, so a near tie can go either way.
    assert (errors.T[chosen] < 1.02 * errors.min(0)).all()


@kinds
def test_weights_lower_the_error_of_the_output(kind, experts):
    x, importance = experts
    plain, weighted = (
        output_error(x, importance, search(x, i, **kind)) for i in (None, importance)
    )
    assert weighted < plain


@kinds
def test_only_the_proportions_within_a_block_count(kind, experts):
    x, importance = experts
    plain, weighted = search(x, None, **kind), search(x, importance, **kind)
    for size in (0, 1e-44, 1, 3e38):
        assert_same(search(x, np.full(96, size), **kind).scale, plain.scale)
    for factor in (2.0**-100, 2.0**100):
        assert_same(search(x, importance * F(factor), **kind).scale, weighted.scale)


def test_a_block_is_weighed_however_little_it_matters_beside_others(experts):
    x, importance = experts
    uneven = importance * np.repeat(F([2.0**-90, 1, 2.0**90]), 32)
    assert_same(search(x, uneven, **SIGNED).scale, search(x, importance, **SIGNED).scale)


def test_each_expert_has_its_own_importance(experts):
    x, importance = experts
    each = [search(*pair, **SIGNED).scale for pair in zip(x, importance, strict=True)]
    assert_same(search(x, importance, **SIGNED).scale, np.stack(each))
    assert_same(search(x, importance[2], **SIGNED).scale[2], each[2])


@kinds
def test_chunks_slabs_and_threads_change_nothing(kind, experts, monkeypatch):
    expected = search(*experts, device="cpu-ref", **kind)
    for chunk, most in [("44", 1 << 18), ("1000", 1 << 18), ("44", 256), ("1000", 256)]:
        monkeypatch.setenv("QTOOL_CHUNK", chunk)
        monkeypatch.setattr(fitting, "MOST_CANDIDATES", most)
        q = search(*experts, threads=2, **kind)
        assert_same(q.scale, expected.scale)
        assert_same(q.data, expected.data)


@pytest.mark.parametrize("kind", [SIGNED, KINDS[3]])
def test_every_device_agrees(kind, experts, device, monkeypatch):
    expected = search(*experts, device="cpu-ref", **kind)
    monkeypatch.setenv("QTOOL_CHUNK", "640")
    q = search(*experts, device=device, **kind)
    assert_same(q.scale, expected.scale)
    assert_same(q.data, expected.data)


def test_an_empty_tensor_needs_no_weights():
    assert search(np.zeros((0, 64), F), np.ones(64), **SIGNED).scale.shape == (0, 2)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"symmetric": False}, "is for symmetric scales.*leave out --asymmetric"),
        ({"dtype": "uint4"}, "is for symmetric scales.*add --symmetric"),
        ({"dtype": "nvfp4", "block_size": None}, "is for integers: nvfp4"),
        ({"dtype": "q4_0", "block_size": None}, "--signed-scales does not apply to q4_0"),
        ({"narrow_range": True}, "which --narrow-range leaves out"),
        ({"scale": 1}, "excludes --scale"),
        ({"dtype": "int8", "block_size": None, "match": "tflite"}, "these do: onnxruntime"),
        ({"importance": np.ones(64), "calibrate": "minmax"}, "int4 needs --calibrate mse"),
        ({"calibrate": "mse", "importance": np.ones(32)}, r"shape \[32\].* needs \[64\]"),
        ({"calibrate": "mse", "importance": np.arange(64) - 1}, r"importance is -1 at \[0\]"),
        ({"calibrate": "mse", "importance": np.full(64, 1e39)}, "importance is inf"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises(qtool.InputError, match=message):
        qtool.quantize(np.ones((2, 64), F), **SIGNED | options)
