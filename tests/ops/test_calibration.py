"""Scales from the data."""

import numpy as np
import pytest
from conftest import assert_same, many_programs

import qtool

F = np.float32
KINDS = [
    {"dtype": "uint8"},
    {"dtype": "int8", "axis": 0},
    {"dtype": "int16", "axis": 1},
    {"dtype": "int4", "block_size": 32, "scale_dtype": "bfloat16"},
    {"dtype": "uint4", "block_size": 32},
    {"dtype": "fp8", "axis": 0},
    {"dtype": "float8_e5m2", "block_size": (2, 16)},
    {"dtype": "mxfp4"},
    {"dtype": "mxfp8"},
    {"dtype": "nvfp4"},
]
kinds = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(map(str, kind.values())))


def round_trip(x, **options):
    return np.asarray(qtool.dequantize(qtool.quantize(x, **options), device=options.get("device")))


@pytest.mark.parametrize(
    "options, scale, offset",
    [
        ({}, F(4) / F(255), 64),
        ({"dtype": "int8"}, F(3) / F(127), 0),
        ({"dtype": "QAsymmS8"}, F(4) / F(255), -64),
        ({"dtype": "uint8", "symmetric": True}, F(3) / F(127), 128),
        ({"dtype": "int4", "symmetric": False}, F(4) / F(15), -4),
        ({"dtype": "fp8"}, F(3) / F(448), None),
        ({"dtype": "int8", "scale_dtype": "float16"}, np.float16(3 / 127), 0),
    ],
)
def test_min_max(options, scale, offset, device):
    q = qtool.quantize(F([-1, 0.25, 3]), device=device, **options)
    assert (q.scale, q.offset) == (scale, offset)


def test_the_range_includes_zero():
    q = qtool.quantize(F([[2, 5.1], [-5.1, -2]]), axis=0)
    assert q.offset.tolist() == [0, 255]
    assert q.scale.tolist() == [F(5.1) / F(255)] * 2


@kinds
@many_programs
def test_hard_input_comes_back_finite(kind, device, rng):
    x = rng.standard_normal((4, 64)).astype(F)
    x[1] = 0
    assert_same(np.abs(round_trip(x, device=device, **kind)[1]), x[1])
    assert not round_trip(0 * x, device=device, **kind).any()
    for calibrate in ("minmax", "mse"):
        for size in (1e-38, 3e38):
            hard = (np.linspace(-1, 1, 256).reshape(4, 64) * size).astype(F)
            q = qtool.quantize(hard, calibrate=calibrate, stats=True, device=device, **kind)
            assert np.all(q.scale > 0) and np.isfinite(q.scale).all()
            back = np.asarray(qtool.dequantize(q, device=device))
            assert np.abs(back.astype(float) - hard).max() < 0.4 * size
            assert 5 < q.sqnr_db < 200


def test_a_subnormal_scale_is_rounded_up_and_counted(device):
    x = F([[1e-6] * 4, [7e-16] * 4, [1] * 4])
    with pytest.warns(RuntimeWarning, match="2 scales are subnormal as float16"):
        q = qtool.quantize(x, dtype="int8", axis=0, scale_dtype="float16", device=device)
    assert q.scale[:2].tolist() == [2.0**-24] * 2
    assert np.asarray(q)[:, 0].tolist() == [17, 0, 127]


@pytest.mark.parametrize("chunk", ["", "2"])
@pytest.mark.parametrize(
    "value, options, message",
    [
        (np.nan, {}, r"2 NaN, the first at \[1, 20\]"),
        (np.nan, {"scale": 1}, r"2 NaN, the first at \[1, 20\]"),
        (np.nan, {"dtype": "nvfp4"}, r"2 NaN, the first at \[1, 20\]"),
        (np.inf, {"axis": 0}, r"value at \[1, 20\] is infinite"),
        (-np.inf, {"dtype": "mxfp4"}, r"value at \[1, 20\] is infinite"),
        (np.inf, {"calibrate": "percentile"}, r"value at \[1, 20\] is infinite"),
        (1e9, {"axis": 0, "scale_dtype": "f16"}, r"scale at \[1\].* too large for float16"),
    ],
)
def test_errors_name_the_index(value, options, message, chunk, device, monkeypatch):
    monkeypatch.setenv("QTOOL_CHUNK", chunk)
    x = np.ones((3, 32), F)
    x[1, 20] = x[2, 1] = value
    with pytest.raises(qtool.InputError, match=message):
        qtool.quantize(x, device=device, **options)


def test_nan_zero_leaves_nan_out_of_the_range(device):
    q = qtool.quantize(F([np.nan, -1, 3]), nan="zero", device=device)
    assert np.asarray(q).tolist() == [64, 0, 255]


@kinds
@pytest.mark.parametrize("tails", [1.5, 5, 100])
def test_mse_is_never_worse_than_min_max(kind, tails, rng):
    for shape in [(2, 32), (3, 96), (40, 320)]:
        x = rng.standard_t(tails, shape).astype(F)
        minmax, mse = (
            np.square(round_trip(x, calibrate=method, **kind).astype(float) - x).sum()
            for method in ("minmax", "mse")
        )
        assert mse <= minmax


FLOAT_RATIOS = [1 + k / 16 for k in (*range(13), -1, -2, -3)]


@pytest.mark.parametrize(
    "dtype, width, ratios",
    [
        ("int2", 32, [1 - k / 32 for k in range(24)]),
        ("int4", 32, [1 - k / 64 for k in range(24)]),
        ("int4", 512, [(1 - k / 64) ** 2 for k in range(64)]),
        ("int8", 32, [1 - k / 512 for k in range(16)]),
        ("int8", 512, [1 - (k / 32) ** 2 for k in range(32)]),
        ("int16", 100_000, [1 - k / 8192 for k in range(16)]),
        ("fp8", 32, FLOAT_RATIOS),
        ("e5m2", 32, FLOAT_RATIOS),
        ("e2m1", 32, FLOAT_RATIOS),
    ],
)
def test_mse_takes_the_best_of_its_documented_candidates(dtype, width, ratios, rng):
    x = rng.standard_normal((200 if width < 1000 else 6, width), F)
    top = np.abs(np.asarray(qtool.quantize(F([1]), dtype=dtype), F)).max()
    scales = np.abs(x).max(1) * F(ratios)[:, None] / top
    errors = np.array(
        [
            np.square(round_trip(x, dtype=dtype, axis=0, scale=s).astype(float) - x).sum(1)
            for s in scales
        ]
    )
    chosen = qtool.quantize(x, dtype=dtype, axis=0, calibrate="mse").scale
    assert (scales == chosen).any(0).all()
    # Costs are cut to integers, so a near tie can go either way.
    assert (chosen == scales[errors.argmin(0), np.arange(len(x))]).mean() > 0.8
    assert (chosen != scales[0]).any()


@kinds
@many_programs
def test_mse_gains_with_every_kind(kind, device, rng):
    # At 16 bits, only a very long block can make up for clipping its largest value.
    x = rng.standard_normal((100_000, 6) if kind["dtype"] == "int16" else (64, 256), F)
    minmax, mse = (
        np.square(round_trip(x, calibrate=method, device=device, **kind).astype(float) - x).sum()
        for method in ("minmax", "mse")
    )
    assert mse < minmax


@pytest.mark.parametrize("options, gain", [({"block_size": 32}, 0.8), ({}, 3)])
def test_mse_gains_at_four_bits(options, gain, rng):
    x = rng.standard_normal((256, 256), F)
    minmax, mse = (
        qtool.quantize(x, dtype="int4", calibrate=method, stats=True, **options).sqnr_db
        for method in ("minmax", "mse")
    )
    assert mse > minmax + gain


@pytest.mark.parametrize("percentile, rank", [(99.9, 999), (99.95, 1000), (90, 900), (100, 1000)])
def test_percentile_is_the_nearest_rank(percentile, rank, device, rng):
    x = rng.standard_t(2, 1000).astype(F)
    ordered = np.sort(x)
    q = qtool.quantize(x, calibrate="percentile", percentile=percentile, device=device)
    assert q.scale == (ordered[rank - 1] - ordered[-rank]) / F(255)


def test_nvfp4_by_its_formula(device, rng):
    import ml_dtypes

    x = (rng.standard_normal((8, 4, 16)) * 10.0 ** rng.integers(-7, 1, (8, 4, 1))).astype(F)
    q = qtool.quantize(x.reshape(8, 64), dtype="nvfp4", device=device)
    g = F(2688) / np.abs(x).max()
    b = np.minimum(np.abs(x).max(-1) / F(6) * g, 448).astype(ml_dtypes.float8_e4m3fn).astype(F)
    b = np.maximum(b, F(2**-9))
    s = (b / g)[..., None]
    codes = np.clip(x / s, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(F)
    assert q.global_scale == g
    assert_same(q.scale, b)
    assert_same(qtool.dequantize(q, device=device), (codes * s).reshape(8, 64))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("options", [{"scale": 0.1, "offset": 7}, {"dtype": "int4", "axis": 0}])
@many_programs
def test_fake_is_the_round_trip_in_the_type_of_the_input(dtype, options, device, rng):
    x = rng.standard_normal((5, 33)).astype(dtype)
    fake = qtool.quantize(x, fake=True, device=device, **options)
    assert fake.scale is None
    assert_same(fake, round_trip(x, **options).astype(dtype))


def test_sqnr_is_that_of_the_round_trip(device, rng):
    x = rng.standard_normal((50, 64), F)
    q = qtool.quantize(x, dtype="int4", block_size=16, stats=True, device=device)
    noise = np.square(np.asarray(qtool.dequantize(q), float) - x).sum()
    assert round(q.sqnr_db - 10 * np.log10(np.square(x, dtype=float).sum() / noise), 3) == 0
