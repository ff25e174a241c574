"""The type table. A type is one row: help, support tables, kernels and tests derive from it."""

from __future__ import annotations

import copyreg
from functools import cache
from typing import Any

import numpy as np

from qtool.errors import InputError
from qtool.types.dtype import DType, Scaling
from qtool.types.element import Bool, Float, Integer, PowerOfTwo
from qtool.types.ggml import EVERY_GGML_TYPE
from qtool.types.packing import LOW_FIRST

RANGE = Scaling("range")
_E2M1 = Float(exponent_bits=2, mantissa_bits=1, bias=1, specials="none")
_E4M3 = Float(exponent_bits=4, mantissa_bits=3, bias=7, specials="nan")

# fmt: off
BOOL = DType("bool", element=Bool(), safetensors="BOOL")
INT2 = DType("int2", element=Integer(bits=2, signed=True), packing=LOW_FIRST, scaling=RANGE,
             aliases=("i2", "s2"))
UINT2 = DType("uint2", element=Integer(bits=2, signed=False), packing=LOW_FIRST, scaling=RANGE,
              aliases=("u2",))
INT4 = DType("int4", element=Integer(bits=4, signed=True), packing=LOW_FIRST, scaling=RANGE,
             aliases=("i4", "s4"))
UINT4 = DType("uint4", element=Integer(bits=4, signed=False), packing=LOW_FIRST, scaling=RANGE,
              aliases=("u4",))
INT8 = DType("int8", element=Integer(bits=8, signed=True), scaling=RANGE,
             aliases=("i8", "s8"), safetensors="I8")
UINT8 = DType("uint8", element=Integer(bits=8, signed=False), scaling=RANGE,
              aliases=("u8",), safetensors="U8")
INT16 = DType("int16", element=Integer(bits=16, signed=True), scaling=RANGE,
              aliases=("i16", "s16"), safetensors="I16")
UINT16 = DType("uint16", element=Integer(bits=16, signed=False), scaling=RANGE,
               aliases=("u16",), safetensors="U16")
INT32 = DType("int32", element=Integer(bits=32, signed=True), scaling=RANGE,
              aliases=("i32", "s32", "signed32"), safetensors="I32")
UINT32 = DType("uint32", element=Integer(bits=32, signed=False),
               aliases=("u32",), safetensors="U32")
INT64 = DType("int64", element=Integer(bits=64, signed=True),
              aliases=("i64", "s64", "signed64"), safetensors="I64")
UINT64 = DType("uint64", element=Integer(bits=64, signed=False),
               aliases=("u64",), safetensors="U64")
FLOAT16 = DType("float16", aliases=("f16", "fp16", "half"), safetensors="F16",
                element=Float(exponent_bits=5, mantissa_bits=10, bias=15, specials="ieee"))
BFLOAT16 = DType("bfloat16", aliases=("bf16",), safetensors="BF16",
                 element=Float(exponent_bits=8, mantissa_bits=7, bias=127, specials="ieee"))
FLOAT32 = DType("float32", aliases=("f32", "fp32"), safetensors="F32",
                element=Float(exponent_bits=8, mantissa_bits=23, bias=127, specials="ieee"))
FLOAT64 = DType("float64", aliases=("f64", "fp64", "double"), safetensors="F64",
                element=Float(exponent_bits=11, mantissa_bits=52, bias=1023, specials="ieee"))
E4M3 = DType("float8_e4m3fn", element=_E4M3, scaling=RANGE, aliases=("fp8", "f8", "e4m3"),
             safetensors="F8_E4M3")
E5M2 = DType("float8_e5m2", scaling=RANGE, aliases=("e5m2",), safetensors="F8_E5M2",
             element=Float(exponent_bits=5, mantissa_bits=2, bias=15, specials="ieee"))
E4M3FNUZ = DType("float8_e4m3fnuz", scaling=RANGE, aliases=("e4m3fnuz",), safetensors="F8_E4M3FNUZ",
                 element=Float(exponent_bits=4, mantissa_bits=3, bias=8, specials="fnuz"))
E5M2FNUZ = DType("float8_e5m2fnuz", scaling=RANGE, aliases=("e5m2fnuz",), safetensors="F8_E5M2FNUZ",
                 element=Float(exponent_bits=5, mantissa_bits=2, bias=16, specials="fnuz"))
E2M1 = DType("float4_e2m1fn", element=_E2M1, packing=LOW_FIRST, aliases=("e2m1", "fp4"),
             scaling=Scaling("range", adds_zero=True))
E8M0 = DType("float8_e8m0fnu", element=PowerOfTwo(), aliases=("e8m0",), safetensors="F8_E8M0")
MICROSCALING = Scaling("power-of-two", block_size=32, scale_dtype=E8M0)
MXFP4 = DType("mxfp4", element=_E2M1, packing=LOW_FIRST, scaling=MICROSCALING)
MXFP8 = DType("mxfp8", element=_E4M3, scaling=MICROSCALING)
NVFP4 = DType("nvfp4", element=_E2M1, packing=LOW_FIRST,
              scaling=Scaling("two-level", block_size=16, scale_dtype=E4M3))
# fmt: on

TYPES = {row.name: row for row in list(globals().values()) if isinstance(row, DType)}
TYPES |= {row.name: row for row in EVERY_GGML_TYPE}
ELEMENT_TYPES = [row for row in TYPES.values() if not row.block_size]  # these need no scale
# These have their scales in arrays beside the codes, as ggml's types do not.
QUANTIZED_TYPES = [row for row in TYPES.values() if row.quantized and not row.self_scaled]
WIDE_FLOATS = [row for row in TYPES.values() if row.is_wide_float]
SCALE_TYPES = [FLOAT32, FLOAT16, BFLOAT16]

# Arm's names also say whether the type is symmetric, which means an offset of 0.
ARM_NAMES: dict[str, tuple[DType, bool]] = {
    "qasymm8": (UINT8, False),
    "qasymmu8": (UINT8, False),
    "qasymm8_signed": (INT8, False),
    "qasymms8": (INT8, False),
    "qsymm8": (INT8, True),
    "qsymms8": (INT8, True),
    "qsymm8_per_channel": (INT8, True),
    "qasymm16": (UINT16, False),
    "qsymm16": (INT16, True),
    "qsymms16": (INT16, True),
}

_ALIASES = {name: row for row in TYPES.values() for name in row.aliases}
_ALIASES |= {name: row for name, (row, _) in ARM_NAMES.items()}


@cache
def numpy_name(dtype: type | np.dtype[Any]) -> str:
    """Return a type's name from a cache, since NumPy is slow to spell it out."""
    return np.dtype(dtype).name


def parse(name: object, allowed: list[DType] | None = None, option: str = "--dtype") -> DType:
    """Return the row for a name in any letter case, or for a NumPy type, if `allowed` has it."""
    if isinstance(name, type | np.dtype):
        name = numpy_name(name)
    key = str(name).strip().lower().removeprefix("torch.")
    row = TYPES.get(key) or _ALIASES.get(key)
    if row is None or (allowed is not None and row not in allowed):
        choices = ", ".join(map(str, allowed or TYPES))
        raise InputError(f"{option} cannot be {str(name)!r} here: choose from {choices}")
    return row


# A copy of a row, in this process or another, is the table's own row.
for _kind in set(map(type, TYPES.values())):
    copyreg.pickle(_kind, lambda row: (parse, (row.name,)))


def named_symmetry(name: object) -> bool | None:
    """Say whether an Arm type name means symmetric codes; None for any other name."""
    return ARM_NAMES.get(str(name).strip().lower(), (None, None))[1]


def offset_dtype(codes: DType) -> DType:
    """Return the type in which offsets of these codes are stored: never packed."""
    return TYPES[numpy_name(codes.widened)] if codes.is_integer else INT32
