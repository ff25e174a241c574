"""A new small float is one row of the type table, and a row that has no kernel is refused."""

import gfloat
import gfloat.formats
import numpy as np
import pytest
from conftest import assert_same, many_programs, require_device
from gfloat.types import Domain
from kernel_inputs import probes

import qtool
from qtool.arrays import Entry, Memory
from qtool.errors import DeviceError
from qtool.types import table
from qtool.types.dtype import DType, Scaling
from qtool.types.element import Float, Integer
from qtool.types.packing import LOW_FIRST, WHOLE, LowFirst
from qtool.types.table import E8M0, FLOAT16, MICROSCALING, RANGE


def small_float(exponent_bits, mantissa_bits, bias, specials, scaling=RANGE):
    element = Float(
        exponent_bits=exponent_bits, mantissa_bits=mantissa_bits, bias=bias, specials=specials
    )
    return {
        "element": element,
        "packing": LOW_FIRST if element.bits < 8 else WHOLE,
        "scaling": scaling,
    }


def gfloat_format(element):
    """gfloat's description of it, from the row's four fields alone."""
    high_nans = {"ieee": 2**element.mantissa_bits - 1, "nan": 1}.get(element.specials, 0)
    return gfloat.FormatInfo(
        name="new",
        k=1 + element.exponent_bits + element.mantissa_bits,
        precision=element.mantissa_bits + 1,
        bias=element.bias,
        has_nz=element.specials != "fnuz",
        domain=Domain.Extended if element.specials == "ieee" else Domain.Finite,
        num_high_nans=high_nans,
        has_subnormals=True,
        is_signed=True,
        is_twos_complement=False,
    )


@pytest.fixture
def add_row():
    """Adds a row to the table, and to the lists that derive from it, for one test."""
    added = []

    def add(**fields):
        row = table.TYPES["new"] = DType("new", **fields)
        added.extend([table.QUANTIZED_TYPES] + [table.ELEMENT_TYPES] * (not row.block_size))
        for rows in added:
            rows.append(row)
        return row

    yield add
    table.TYPES.pop("new", None)
    for rows in added:
        rows.pop()


NEW_FLOATS = {
    "e3m4": small_float(3, 4, 3, "ieee"),
    "e4m3 with bias 11": small_float(4, 3, 11, "fnuz"),
    "e4m3fn but for its bias": small_float(4, 3, -2, "nan"),
    "e3m0": small_float(3, 0, 4, "nan"),
    "e1m0": small_float(1, 0, 1, "none"),
}


def assert_equals_gfloat(row, device):
    info, codes = gfloat_format(row.element), np.arange(1 << row.bits, dtype=np.uint8)
    values = gfloat.decode_ndarray(info, codes).astype(np.float32)
    x = np.append(probes(values), np.float32([1.01, -1.01, 1.6, 5, -1000]) * np.float32(info.max))
    want = gfloat.round_ndarray(info, x.astype(float), gfloat.RoundMode.TiesToEven, sat=True)
    stored = row.repack(gfloat.encode_ndarray(info, want).astype(np.uint8))

    quantized = qtool.quantize(x * 4, dtype=row, scale=4, device=device)
    assert_same(quantized.data.view(np.uint8), stored)
    assert_same(qtool.dequantize(quantized, device=device), np.float32(want * 4))
    if not row.block_size:
        assert_same(qtool.cast(x, row, device=device).data.view(np.uint8), stored)
        every_code = qtool.Tensor(Entry("", Memory(row, codes.shape, row.repack(codes))))
        assert_same(qtool.cast(every_code, "float32", device=device), values)


@pytest.mark.parametrize("name", NEW_FLOATS)
@many_programs
def test_a_new_small_float_equals_gfloat(name, device, add_row):
    assert_equals_gfloat(add_row(**NEW_FLOATS[name]), device)


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"])
@many_programs
def test_the_tables_own_floats_equal_gfloat(name, device):
    assert_equals_gfloat(table.parse(name), device)


@pytest.mark.parametrize("scaling", [RANGE, MICROSCALING], ids=["range", "power of two"])
@pytest.mark.parametrize("fast", ["cpu-vectorised", "cl"])
def test_a_new_small_float_gets_the_same_scales_everywhere(fast, scaling, add_row, rng):
    require_device(fast)
    row, x = add_row(**small_float(3, 4, 5, "fnuz", scaling)), rng.standard_normal((9, 64), "f4")
    got, want = (
        qtool.quantize(x, dtype=row, block_size=32, calibrate="mse", device=device)
        for device in (fast, "cpu-ref")
    )
    assert_same(got.scale, want.scale)
    assert_same(got.data, want.data)


class Reversed(Integer):
    """It has the bits of an integer, and gives them another meaning."""

    def decode(self, codes):
        return super().decode(~codes)


class HighFirst(LowFirst):
    pass


INT4 = {"element": Integer(bits=4, signed=True), "packing": LOW_FIRST, "scaling": RANGE}
MXFP6 = small_float(3, 2, 3, "none", MICROSCALING)
UNKNOWN = {
    "6 bits": MXFP6,
    "3 bits": INT4 | {"element": Integer(bits=3, signed=True)},
    "the element Reversed": INT4 | {"element": Reversed(bits=4, signed=True)},
    "the packing HighFirst": INT4 | {"packing": HighFirst()},
    "the packing Packing": INT4 | {"packing": WHOLE},
    "median scaling": INT4 | {"scaling": Scaling("median")},
    "range scaling with float8_e8m0fnu": INT4 | {"scaling": Scaling("range", 32, E8M0)},
    "an unusual float of 16 bits": small_float(6, 9, 31, "ieee"),
    "range scaling of such codes": {"element": FLOAT16.element, "scaling": RANGE},
    "values outside": small_float(4, 3, 120, "nan"),
}


@pytest.mark.parametrize("reason", UNKNOWN)
@pytest.mark.parametrize("fast", ["cpu-vectorised", "cl"])
def test_a_row_without_a_kernel_is_refused(fast, reason, add_row):
    require_device(fast)
    row, x = add_row(**UNKNOWN[reason]), np.ones((2, 32), np.float32)
    codes = qtool.Tensor(Entry("", Memory(row, x.shape)))
    calls = [
        lambda: qtool.quantize(x, dtype=row, device=fast),
        lambda: qtool.dequantize(codes, scale=1.0, device=fast),
    ]
    if not row.block_size:
        calls.append(lambda: qtool.cast(x, row, device=fast))
        calls.append(lambda: qtool.cast(codes, "float32", device=fast))
    for call in calls:
        with pytest.raises(DeviceError, match=f"new has {reason}.*cpu-ref"):
            call()


def test_mxfp6_works_on_the_reference(add_row, rng):
    x, info = rng.standard_normal((5, 32), np.float32), gfloat.formats.format_info_mxfp6_e3m2
    want = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.astype(float)]
    codes = qtool.quantize(x, dtype=add_row(**MXFP6), device="cpu-ref")
    assert codes.data.nbytes == 5 * 24
    assert_same(qtool.dequantize(codes, device="cpu-ref"), np.float32(want))
