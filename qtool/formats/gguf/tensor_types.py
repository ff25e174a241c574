"""ggml's tensor types, by the numbers that a GGUF file gives them."""

from __future__ import annotations

from typing import NamedTuple

from qtool.types.table import TYPES

# fmt: off
_NAMES = {
    0: "float32", 1: "float16", 28: "float64", 30: "bfloat16",
    24: "int8", 25: "int16", 26: "int32", 27: "int64",
    2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 20: "iq4_nl",
    10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k", 23: "iq4_xs",
}
# fmt: on
DTYPES = {number: TYPES[name] for number, name in _NAMES.items()}
NUMBERS = {dtype: number for number, dtype in DTYPES.items()}


class OtherType(NamedTuple):
    """A type that qtool lists, compares and copies, but does not decode."""

    name: str
    block_values: int
    block_bytes: int


OTHER_TYPES = {
    9: OtherType("Q8_1", 32, 36),
    15: OtherType("Q8_K", 256, 292),
    16: OtherType("IQ2_XXS", 256, 66),
    17: OtherType("IQ2_XS", 256, 74),
    18: OtherType("IQ3_XXS", 256, 98),
    19: OtherType("IQ1_S", 256, 50),
    21: OtherType("IQ3_S", 256, 110),
    22: OtherType("IQ2_S", 256, 82),
    29: OtherType("IQ1_M", 256, 56),
    34: OtherType("TQ1_0", 256, 54),
    35: OtherType("TQ2_0", 256, 66),
    39: OtherType("MXFP4", 32, 17),
    40: OtherType("NVFP4", 64, 36),
    41: OtherType("Q1_0", 128, 18),
    42: OtherType("Q2_0", 64, 18),
    43: OtherType("F8_E4M3", 1, 1),
}
