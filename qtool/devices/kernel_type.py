"""A row of the type table as both fast devices take it, or the reason that they cannot."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from qtool.errors import DeviceError
from qtool.types.dtype import DType, Scaling
from qtool.types.element import Bool, Float, Integer, PowerOfTwo
from qtool.types.packing import LowFirst, Packing
from qtool.types.table import BFLOAT16, E4M3, E8M0, FLOAT16, FLOAT32, FLOAT64, SCALE_TYPES

# These three are in the order of the enums in native/arithmetic.h.
KINDS = [(Bool, False), (Integer, False), (Integer, True), (Float, False), (PowerOfTwo, False)]
SPECIALS = ["ieee", "nan", "none", "fnuz"]
SCALES_BY_METHOD: dict[str, list[DType | None]] = {
    "range": [None, *SCALE_TYPES],
    "power-of-two": [E8M0],
    "two-level": [E4M3],
}


class KernelType(NamedTuple):
    """`qt_type` of native/arithmetic.h, which explains the fields."""

    kind: int
    bits: int
    exponent_bits: int
    specials: int
    bias: int
    method: int
    adds_zero: int
    narrow: int


@cache
def kernel_type(dtype: DType, narrow: bool = False) -> KernelType:
    """Return a type's fields, or raise `DeviceError`. `narrow` is that of an `Encoding`."""
    if feature := _unknown_storage(dtype) or _unknown_scaling(dtype):
        raise DeviceError(f"{dtype} has {feature}, for which there is no kernel: use -d cpu-ref")
    element, scaling = dtype.element, dtype.scaling or Scaling("range")
    exponent_bits, specials, bias = 0, "none", 0
    if isinstance(element, Float):
        exponent_bits, specials, bias = element.exponent_bits, element.specials, element.bias
    kind = KINDS.index((type(element), dtype.is_unsigned))
    method = list(SCALES_BY_METHOD).index(scaling.method)
    stored = kind, dtype.bits, exponent_bits, SPECIALS.index(specials), bias
    return KernelType(*stored, method, int(scaling.adds_zero), int(narrow))


def _unknown_storage(dtype: DType) -> str | None:
    """Name what the kernels do not know about how this type is stored, if anything.

    Classes are compared exactly, since a subclass may give the same bits another meaning.
    """
    element = dtype.element
    if (type(element), dtype.is_unsigned) not in KINDS:
        return f"the element {type(element).__name__}"
    if dtype.bits not in (2, 4, 8, 16, 32, 64):
        return f"{dtype.bits} bits"
    if type(dtype.packing) is not (LowFirst if dtype.bits < 8 else Packing):
        return f"the packing {type(dtype.packing).__name__} at {dtype.bits} bits"
    if not isinstance(element, Float):
        return None
    if dtype.bits > 8:
        is_usual = any(element == row.element for row in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64))
        return None if is_usual else f"an unusual float of {dtype.bits} bits"
    if element.specials not in SPECIALS:
        return f"the specials {element.specials!r}"
    if element.smallest < 2.0**-100 or element.highest > 2.0**100:  # kernels work in float32
        return "values outside 2^-100 to 2^100"
    return None


def _unknown_scaling(dtype: DType) -> str | None:
    if not dtype.scaling:
        return None
    method = dtype.scaling.method
    if dtype.scale_dtype not in SCALES_BY_METHOD.get(method, []):
        return f"{method} scaling with {dtype.scale_dtype or 'float'} scales"
    if dtype.is_integer:
        is_known = method == "range" and dtype.highest < 2**31
    else:
        is_small = isinstance(dtype.element, Float) and dtype.bits <= 8
        is_known = is_small and (method == "range" or dtype.highest >= 1)
    return None if is_known else f"{method} scaling of such codes"
