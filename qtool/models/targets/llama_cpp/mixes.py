"""llama-quantize's mixes of types, as tables."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import NamedTuple

from qtool.types.dtype import DType
from qtool.types.ggml import (
    IQ4_NL,
    IQ4_XS,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
)
from qtool.types.table import BFLOAT16, FLOAT16, FLOAT32


class Mix(NamedTuple):
    dtype: DType  # of the tensors that no rule is about
    file_type: int  # the value of `general.file_type`
    needs_importance: bool = False


MIXES = {
    "Q8_0": Mix(Q8_0, 7),
    "Q4_0": Mix(Q4_0, 2),
    "Q4_1": Mix(Q4_1, 3),
    "Q5_0": Mix(Q5_0, 8),
    "Q5_1": Mix(Q5_1, 9),
    "Q2_K": Mix(Q2_K, 10),
    "Q2_K_S": Mix(Q2_K, 21, needs_importance=True),
    "Q3_K_S": Mix(Q3_K, 11),
    "Q3_K_M": Mix(Q3_K, 12),
    "Q3_K_L": Mix(Q3_K, 13),
    "Q4_K_S": Mix(Q4_K, 14),
    "Q4_K_M": Mix(Q4_K, 15),
    "Q5_K_S": Mix(Q5_K, 16),
    "Q5_K_M": Mix(Q5_K, 17),
    "Q6_K": Mix(Q6_K, 18),
    "IQ4_NL": Mix(IQ4_NL, 25),
    "IQ4_XS": Mix(IQ4_XS, 30),
}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

# `general.file_type` of a file that is mostly one type: that of the mix which has the type's name.
FILE_TYPES = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 32}
FILE_TYPES |= {
    mix.dtype: mix.file_type
    for name, mix in MIXES.items()
    if name == mix.dtype.name.upper() or name in ALIASES.values()
}

# For rows that blocks of 256 do not divide. Rows that 32 does not divide become float16.
FALLBACKS: dict[DType, DType] = {
    Q2_K: Q4_0,
    Q3_K: Q4_0,
    Q4_K: Q5_0,
    Q5_K: Q5_1,
    Q6_K: Q8_0,
    IQ4_XS: IQ4_NL,
}


class MixRule(NamedTuple):
    mixes: str  # globs, separated by spaces
    facts: str  # all of these must hold for the tensor; `LlamaCppModel.facts` explains them
    dtype: DType | None  # None is the mix's own type


# For each role that a tensor can have, the first rule that fits gives its type.
RULES = {
    "head": [
        MixRule("*", "falcon", Q8_0),
        MixRule("Q8_0", "", Q8_0),
        MixRule("*", "", Q6_K),
    ],
    "value": [
        MixRule("*", "eight-experts", Q8_0),
        MixRule("Q4_K_M Q5_K_M", "more-bits", Q6_K),
        MixRule("Q2_K Q3_K_* Q4_K_*", "70b", Q5_K),
        MixRule("Q2_K_S", "70b grouped", Q5_K),
        MixRule("Q2_K Q2_K_S", "grouped", Q4_K),
        MixRule("Q2_K", "", Q3_K),
        MixRule("Q3_K_M", "first-two", Q5_K),
        MixRule("Q3_K_M", "", Q4_K),
        MixRule("Q3_K_L", "", Q5_K),
        MixRule("Q4_K_S", "first-four", Q5_K),
        MixRule("IQ4_*", "grouped", Q5_K),
    ],
    "key": [
        MixRule("*", "eight-experts", Q8_0),
    ],
    "attention-output": [
        MixRule("Q3_K_L", "falcon", Q4_K),
        MixRule("*", "falcon", None),
        MixRule("Q2_K Q3_K_S Q3_K_M Q4_K_* IQ4_*", "eight-experts", Q5_K),
        MixRule("*", "eight-experts", None),
        MixRule("Q2_K", "", Q3_K),
        MixRule("Q3_K_M", "", Q4_K),
        MixRule("Q3_K_L", "", Q5_K),
    ],
    "down": [
        MixRule("Q2_K", "", Q3_K),
        MixRule("Q2_K_S", "first-eighth", Q4_K),
        MixRule("Q3_K_M", "first-sixteenth", Q5_K),
        MixRule("Q3_K_M", "more-bits", Q4_K),
        MixRule("Q3_K_M", "falcon", None),
        MixRule("Q3_K_M", "", Q4_K),
        MixRule("Q3_K_L", "falcon", Q4_K),
        MixRule("Q3_K_L", "", Q5_K),
        MixRule("Q4_K_S", "falcon", None),
        MixRule("Q4_K_S", "first-eighth", Q5_K),
        MixRule("Q4_K_M", "first-sixteenth", Q6_K),
        MixRule("Q4_K_M", "falcon more-bits", Q5_K),
        MixRule("Q4_K_M Q5_K_M", "more-bits", Q6_K),
        MixRule("IQ4_*", "first-eighth no-importance", Q5_K),
        MixRule("Q4_0", "first-eighth importance", Q4_1),
        MixRule("Q5_0", "first-eighth importance", Q5_1),
    ],
    "sensitive": [
        MixRule("*", "", Q8_0),
    ],
}


def type_in_mix(name: str, role: str, facts: set[str]) -> DType:
    """The type that the mix `name` gives a tensor, before any fallback."""
    for rule in RULES.get(role, ()):
        in_mix = any(fnmatchcase(name, glob) for glob in rule.mixes.split())
        if in_mix and facts.issuperset(rule.facts.split()):
            return rule.dtype or MIXES[name].dtype
    return MIXES[name].dtype


def fitting_type(dtype: DType, row_length: int) -> DType:
    """`dtype`, or what takes its place in rows that its blocks do not divide."""
    choices = (dtype, FALLBACKS.get(dtype, dtype), FLOAT16)
    return next(choice for choice in choices if row_length % choice.group == 0)
