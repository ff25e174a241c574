"""Narrow types against ml_dtypes and gfloat."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from conftest import assert_same
from kernel_inputs import every_numpy_code, probes

import qtool
from qtool.types import table

FLOATS = [
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "bfloat16",
    "float16",
]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", FLOATS)
def test_casts_equal_ml_dtypes(name, device):
    codes = every_numpy_code(name)
    wide = codes.astype(np.float32)
    assert_same(qtool.cast(codes, "float32", device=device), wide)
    x = probes(wide)
    assert qtool.cast(x, name, device=device).data.tobytes() == x.astype(codes.dtype).tobytes()


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2", "float4_e2m1fn"])
def test_packed_casts_equal_ml_dtypes(name, device):
    row = table.parse(name)
    codes = np.arange(1 << row.bits, dtype=np.uint8).view(getattr(ml_dtypes, name))
    x = probes(codes.astype(np.float32))
    assert_same(qtool.cast(codes, "float32", device=device), codes.astype(np.float32))
    got = np.asarray(qtool.cast(x, name, device=device)).astype(np.float32)
    assert_same(got, x.astype(codes.dtype).astype(np.float32))


def test_powers_of_two_equal_ml_dtypes(device):
    codes = every_numpy_code("float8_e8m0fnu")
    wide = codes.astype(np.float32)
    assert_same(qtool.cast(codes, "float32", device=device), wide)
    # Between the two lowest powers, which are subnormal in float32, ml_dtypes always rounds up.
    x = np.append(probes(wide[1:]), np.float32([2.0**-127, 0, -1, np.inf, np.nan, 3e38]))
    got = qtool.cast(x, "e8m0", overflow="wrap", device=device)
    assert got.data.tobytes() == x.astype(codes.dtype).tobytes()


def test_int4_packing(device):
    q = qtool.cast([1, -2, 3], "int4", device=device)
    assert (q.data.tobytes().hex(" "), q.shape) == ("e1 03", (3,))


def test_int2_packing(device):
    q = qtool.cast([1, -2, 0, -1, 1], "int2", device=device)
    assert (q.data.tobytes().hex(" "), q.shape) == ("c9 01", (5,))


@pytest.mark.parametrize(
    "value, dtype, overflow, want",
    [
        (3.4e38, "float16", "saturate", 65504),
        (3.4e38, "float16", "wrap", np.inf),
        (-np.inf, "float16", "saturate", -np.inf),
        (-np.inf, "fp8", "saturate", -448),
        (465, "fp8", "wrap", np.nan),
        (464, "fp8", "wrap", 448),
        (1e300, "float32", "saturate", np.finfo(np.float32).max),
        (1e19, "int64", "wrap", 2**63 - 1),
        (1 + 2**-8 + 2**-40, "bfloat16", "saturate", 1 + 2**-7),  # twice rounded, it would be 1
        (2**60 + 2**36 + 1, "float32", "saturate", 2**60 + 2**37),
        (2**63 - 1, "uint64", "error", 2**63 - 1),
        (-9, "int4", "wrap", 7),
    ],
)
def test_edges_of_cast(value, dtype, overflow, want, device):
    got = np.asarray(qtool.cast([value], dtype, overflow=overflow, device=device))
    assert_same(got, np.array([want], got.dtype))


@pytest.mark.parametrize("name, info", [("mxfp4", "mxfp4_e2m1"), ("mxfp8", "mxfp8_e4m3")])
def test_mx_equals_gfloat(name, info, device, rng):
    info = getattr(gfloat.formats, f"format_info_{info}")
    element = [gfloat.decode_float(info.etype, i).fval for i in range(2**info.element_bits)]
    ties = np.resize(probes(np.float32(element)), (60, 32)).copy()
    ties[:, 0] = info.etype.max
    spread = rng.standard_normal((60, 32)) * 2.0 ** rng.integers(-130, 124, (60, 1))
    x = np.concatenate([ties, spread, np.zeros((1, 32))]).astype(np.float32)
    want = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.astype(float)]
    got = qtool.dequantize(qtool.quantize(x, dtype=name, device=device), device=device)
    np.testing.assert_array_equal(got, np.float32(want))
