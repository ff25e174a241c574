"""The types that a run expects of its files, for text that does not state one."""

from __future__ import annotations

from collections.abc import Mapping

from qtool.types.dtype import DType
from qtool.types.table import FLOAT32, FLOAT64, INT8, INT16, INT32, UINT8, UINT16

CODES = (INT8, UINT8, INT16, UINT16)


def input_types(op: str, options: Mapping[str, object]) -> tuple[DType, ...]:
    if op == "quantize":
        return (FLOAT32,) if options.get("input_scale") is None else CODES
    if op == "requantize-gemm":
        return (INT32,) if options.get("b") is None else CODES
    return CODES if op == "dequantize" else ()


def option_types(option: str) -> tuple[DType, ...]:
    """Return the types that the file of an option is likely to hold.

    A float bias means something else than an integer one.
    """
    if option.endswith("scale"):
        return (FLOAT32,)
    return (INT8, UINT8) if option == "B" else (INT32, FLOAT64)
