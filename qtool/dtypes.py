"""The type table. A type is one row: help, support tables, kernels and tests derive from it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np

from qtool.errors import InputError

NDArray = np.ndarray[Any, np.dtype[Any]]
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """How one value is stored. Rows are unique, so they compare by identity."""

    name: str
    kind: Literal["bool", "int", "uint", "float", "exponent"]
    bits: int
    aliases: tuple[str, ...] = ()
    safetensors: str | None = None
    quantized: bool = False  # whether it can hold codes
    exponent_bits: int = 0
    # "ieee": infinities and NaNs; "nan": only the all-ones code is special; "none": all finite.
    specials: Literal["ieee", "nan", "none"] = "none"
    # A block format fixes its block size and the type of its scales.
    block_size: int | None = None
    scale_dtype: DType | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_wide_float(self) -> bool:
        """A float that holds values rather than codes."""
        return self.is_float and not self.quantized

    @cached_property
    def in_numpy(self) -> bool:
        return self.kind == "bool" or hasattr(np, self.name)

    @cached_property
    def storage(self) -> np.dtype[Any]:
        """The NumPy type of the stored data: unsigned bits where NumPy lacks the type."""
        return np.dtype(self.name if self.in_numpy else f"uint{max(self.bits, 8)}")

    @cached_property
    def widened(self) -> np.dtype[Any]:
        """The smallest NumPy type that holds every value."""
        if self.in_numpy:
            return self.storage
        return np.dtype(f"{self.kind}8" if self.is_integer else "float32")

    @cached_property
    def offset_dtype(self) -> DType:
        """The type in which offsets of these integer codes are stored: never packed."""
        return TYPES[self.widened.name]

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal float."""
        return 2 - (1 << (self.exponent_bits - 1))

    @property
    def max_exponent(self) -> int:
        return (1 << (self.exponent_bits - 1)) - (self.specials == "ieee")

    @cached_property
    def highest(self) -> float:
        """The largest finite value; an exact int for the integer types."""
        if not self.is_float:
            return 1 if self.kind == "bool" else (1 << (self.bits - (self.kind == "int"))) - 1
        steps_below_two = 2 if self.specials == "nan" else 1
        return math.ldexp(2 - steps_below_two * 2.0**-self.mantissa_bits, self.max_exponent)

    @cached_property
    def lowest(self) -> float:
        if self.is_float:
            return -self.highest
        return -self.highest - 1 if self.kind == "int" else 0

    def length(self, count: int) -> int:
        """How many items of `storage` hold `count` values."""
        return (count + 1) // 2 if self.bits == 4 else count

    def nbytes(self, count: int) -> int:
        return (count * self.bits + 7) // 8


BOOL = DType("bool", "bool", 8, (), "BOOL")
INT4 = DType("int4", "int", 4, ("i4", "s4"), None, True)
UINT4 = DType("uint4", "uint", 4, ("u4",), None, True)
INT8 = DType("int8", "int", 8, ("i8", "s8"), "I8", True)
UINT8 = DType("uint8", "uint", 8, ("u8",), "U8", True)
INT16 = DType("int16", "int", 16, ("i16", "s16"), "I16", True)
UINT16 = DType("uint16", "uint", 16, ("u16",), "U16", True)
INT32 = DType("int32", "int", 32, ("i32", "s32", "signed32"), "I32", True)
UINT32 = DType("uint32", "uint", 32, ("u32",), "U32")
INT64 = DType("int64", "int", 64, ("i64", "s64", "signed64"), "I64")
UINT64 = DType("uint64", "uint", 64, ("u64",), "U64")
FLOAT16 = DType("float16", "float", 16, ("f16", "fp16", "half"), "F16", False, 5, "ieee")
BFLOAT16 = DType("bfloat16", "float", 16, ("bf16",), "BF16", False, 8, "ieee")
FLOAT32 = DType("float32", "float", 32, ("f32", "fp32"), "F32", False, 8, "ieee")
FLOAT64 = DType("float64", "float", 64, ("f64", "fp64", "double"), "F64", False, 11, "ieee")
E4M3 = DType("float8_e4m3fn", "float", 8, ("fp8", "f8", "e4m3"), "F8_E4M3", True, 4, "nan")
E5M2 = DType("float8_e5m2", "float", 8, ("e5m2",), "F8_E5M2", True, 5, "ieee")
# A power of two, 2^(code - 127). It only ever holds the scales of the MX formats.
E8M0 = DType("float8_e8m0fnu", "exponent", 8, (), "F8_E8M0")
MXFP4 = DType("mxfp4", "float", 4, (), None, True, 2, "none", 32, E8M0)
MXFP8 = DType("mxfp8", "float", 8, (), None, True, 4, "nan", 32, E8M0)
NVFP4 = DType("nvfp4", "float", 4, (), None, True, 2, "none", 16, E4M3)

TYPES = {row.name: row for row in list(globals().values()) if isinstance(row, DType)}
ELEMENT_TYPES = [row for row in TYPES.values() if not row.block_size and row is not E8M0]
QUANTIZED_TYPES = [row for row in TYPES.values() if row.quantized]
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

_BY_NAME = {name: row for row in TYPES.values() for name in (row.name, *row.aliases)}
_BY_NAME |= {name: row for name, (row, _) in ARM_NAMES.items()}


@cache
def numpy_name(dtype: type | np.dtype[Any]) -> str:
    """NumPy spells a name out anew each time, which takes longer than a small job's kernel."""
    return np.dtype(dtype).name


def parse(name: object, allowed: list[DType] | None = None, option: str = "--dtype") -> DType:
    """The row for a name in any letter case, a NumPy type or a row, if it is among `allowed`."""
    if isinstance(name, type | np.dtype):
        name = numpy_name(name)
    row = _BY_NAME.get(str(name).strip().lower())
    if row is None or (allowed is not None and row not in allowed):
        choices = ", ".join(map(str, allowed or [*ELEMENT_TYPES, MXFP4, MXFP8, NVFP4]))
        raise InputError(f"{option} cannot be {str(name)!r} here: choose from {choices}")
    return row


def named_symmetry(name: object) -> bool | None:
    """Whether an Arm type name means symmetric codes; None for any other name."""
    return ARM_NAMES.get(str(name).strip().lower(), (None, None))[1]
