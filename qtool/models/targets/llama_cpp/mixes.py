"""llama-quantize's mixes of types, as tables."""

from __future__ import annotations

from enum import Flag, auto
from fnmatch import filter as matching
from typing import NamedTuple

from qtool.models.targets.llama_cpp.names import MixRole
from qtool.types import ggml
from qtool.types.dtype import DType
from qtool.types.table import BFLOAT16, FLOAT16, FLOAT32


class Mix(NamedTuple):
    dtype: DType  # of the tensors that `CHOICES` says nothing about
    file_type: int  # the value of `general.file_type`
    needs_importance: bool = False


MIXES = {
    "Q8_0": Mix(ggml.Q8_0, 7),
    "Q4_0": Mix(ggml.Q4_0, 2),
    "Q4_1": Mix(ggml.Q4_1, 3),
    "Q5_0": Mix(ggml.Q5_0, 8),
    "Q5_1": Mix(ggml.Q5_1, 9),
    "Q2_K": Mix(ggml.Q2_K, 10),
    "Q2_K_S": Mix(ggml.Q2_K, 21, needs_importance=True),
    "Q3_K_S": Mix(ggml.Q3_K, 11),
    "Q3_K_M": Mix(ggml.Q3_K, 12),
    "Q3_K_L": Mix(ggml.Q3_K, 13),
    "Q4_K_S": Mix(ggml.Q4_K, 14),
    "Q4_K_M": Mix(ggml.Q4_K, 15),
    "Q5_K_S": Mix(ggml.Q5_K, 16),
    "Q5_K_M": Mix(ggml.Q5_K, 17),
    "Q6_K": Mix(ggml.Q6_K, 18),
    "IQ2_XXS": Mix(ggml.IQ2_XXS, 19, needs_importance=True),
    "IQ2_XS": Mix(ggml.IQ2_XS, 20, needs_importance=True),
    "IQ2_S": Mix(ggml.IQ2_XS, 28, needs_importance=True),
    "IQ2_M": Mix(ggml.IQ2_S, 29, needs_importance=True),
    "IQ3_XXS": Mix(ggml.IQ3_XXS, 23, needs_importance=True),
    "IQ3_XS": Mix(ggml.IQ3_S, 22, needs_importance=True),
    "IQ3_S": Mix(ggml.IQ3_S, 26),
    "IQ3_M": Mix(ggml.IQ3_S, 27),
    "IQ4_NL": Mix(ggml.IQ4_NL, 25),
    "IQ4_XS": Mix(ggml.IQ4_XS, 30),
    "MXFP4_MOE": Mix(ggml.MXFP4, 38),
}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

# `general.file_type` of a file that is mostly one type: that of the mix which is named for it.
_PLAIN_MIXES = [name for name, mix in MIXES.items() if name == mix.dtype.name.upper()]
_PLAIN_MIXES += [*ALIASES.values(), "IQ2_M", "MXFP4_MOE"]
FILE_TYPES = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 32}
FILE_TYPES |= {MIXES[name].dtype: MIXES[name].file_type for name in _PLAIN_MIXES}


class Fact(Flag):
    """What a mix may ask about a tensor. `LlamaCppModel.facts` says when each one holds."""

    NONE = 0
    FIRST_TWO = auto()
    FIRST_FOUR = auto()
    FIRST_EIGHTH = auto()
    FIRST_EIGHTH_IN_FILE = auto()
    FIRST_SIXTEENTH = auto()
    MIDDLE = auto()
    MORE_BITS = auto()
    STACKED = auto()
    ODD_ROWS = auto()
    GROUPED = auto()
    FOUR_EXPERTS_OR_MORE = auto()
    EIGHT_EXPERTS = auto()
    FALCON = auto()
    LIKE_70B = auto()
    IMPORTANCE = auto()
    NO_IMPORTANCE = auto()


class Choice:
    """In the mixes that match the `globs`, a tensor with all these `facts` gets `dtype`.

    The globs are separated by spaces. The type None stands for the mix's own.
    """

    def __init__(self, globs: str, dtype: DType | None, facts: Fact = Fact.NONE) -> None:
        self.mixes, self.dtype, self.facts = set[str](), dtype, facts
        for glob in globs.split():
            if not matching(MIXES, glob):
                raise ValueError(f"{glob!r} matches no mix")
            self.mixes.update(matching(MIXES, glob))


# The first choice that fits gives a tensor its type: one of these, or else one for its role.
FIRST_CHOICES = [
    Choice("MXFP4_MOE", ggml.MXFP4, Fact.STACKED),
    Choice("MXFP4_MOE", ggml.Q8_0),
]
CHOICES = {
    MixRole.HEAD: [
        Choice("*", ggml.Q8_0, Fact.FALCON),
        Choice("Q8_0", ggml.Q8_0),
        Choice("IQ2_* IQ3_XXS", ggml.Q8_0, Fact.ODD_ROWS),
        Choice("IQ2_* IQ3_XXS", ggml.Q5_K),
        Choice("*", ggml.Q6_K),
    ],
    MixRole.EMBEDDING: [
        Choice("IQ2_XXS IQ2_XS", ggml.Q2_K),
        Choice("IQ2_S IQ2_M IQ3_XXS", ggml.IQ3_S),
    ],
    MixRole.VALUE: [
        Choice("IQ2_*", ggml.Q4_K, Fact.GROUPED),
        Choice("IQ2_*", ggml.Q4_K, Fact.FOUR_EXPERTS_OR_MORE),
        Choice("IQ2_XXS IQ2_XS", ggml.Q2_K),
        Choice("IQ2_S IQ2_M", ggml.IQ3_S),
        Choice("*", ggml.Q8_0, Fact.EIGHT_EXPERTS),
        Choice("Q4_K_M Q5_K_M", ggml.Q6_K, Fact.MORE_BITS),
        Choice("Q2_K Q3_K_* Q4_K_* IQ3_M", ggml.Q5_K, Fact.LIKE_70B),
        Choice("Q2_K_S IQ3_*", ggml.Q5_K, Fact.LIKE_70B | Fact.GROUPED),
        Choice("Q2_K Q2_K_S IQ3_*", ggml.Q4_K, Fact.GROUPED),
        Choice("Q2_K", ggml.Q3_K),
        Choice("Q3_K_M", ggml.Q5_K, Fact.FIRST_TWO),
        Choice("Q3_K_M IQ3_M", ggml.Q4_K),
        Choice("Q3_K_L", ggml.Q5_K),
        Choice("Q4_K_S", ggml.Q5_K, Fact.FIRST_FOUR),
        Choice("IQ4_*", ggml.Q5_K, Fact.GROUPED),
    ],
    MixRole.KEY: [
        Choice("IQ2_*", ggml.Q4_K, Fact.EIGHT_EXPERTS),
        Choice("*", ggml.Q8_0, Fact.EIGHT_EXPERTS),
        Choice("IQ3_XXS", ggml.IQ2_S),
        Choice("IQ3_XS", ggml.IQ3_XXS),
    ],
    MixRole.QUERY: [
        Choice("IQ3_XXS", ggml.IQ2_S),
        Choice("IQ3_XS", ggml.IQ3_XXS),
    ],
    MixRole.ATTENTION_OUTPUT: [
        Choice("IQ2_*", ggml.Q5_K, Fact.EIGHT_EXPERTS),
        Choice("IQ2_S IQ2_M", ggml.IQ3_S),
        Choice("Q3_K_L", ggml.Q4_K, Fact.FALCON),
        Choice("*", None, Fact.FALCON),
        Choice("Q2_K Q3_K_S Q3_K_M Q4_K_* IQ3_* IQ4_*", ggml.Q5_K, Fact.EIGHT_EXPERTS),
        Choice("*", None, Fact.EIGHT_EXPERTS),
        Choice("Q2_K", ggml.Q3_K),
        Choice("IQ3_XXS", ggml.IQ3_S),
        Choice("Q3_K_M IQ3_M", ggml.Q4_K),
        Choice("Q3_K_L", ggml.Q5_K),
    ],
    MixRole.UP: [Choice("IQ3_XS", ggml.IQ3_XXS, Fact.MIDDLE)],
    MixRole.GATE: [Choice("IQ3_XS", ggml.IQ3_XXS, Fact.MIDDLE)],
    MixRole.DOWN: [
        Choice("IQ2_XXS IQ2_XS", ggml.Q2_K, Fact.FIRST_EIGHTH_IN_FILE),
        Choice("IQ2_S IQ2_M", ggml.IQ3_S, Fact.FIRST_EIGHTH_IN_FILE),
        Choice("Q2_K", ggml.Q3_K),
        Choice("Q2_K_S IQ3_M", ggml.Q4_K, Fact.FIRST_EIGHTH),
        Choice("IQ3_M", ggml.Q4_K, Fact.EIGHT_EXPERTS | Fact.MORE_BITS),
        Choice("Q3_K_M", ggml.Q5_K, Fact.FIRST_SIXTEENTH),
        Choice("Q3_K_M", ggml.Q4_K, Fact.MORE_BITS),
        Choice("Q3_K_M", None, Fact.FALCON),
        Choice("Q3_K_M", ggml.Q4_K),
        Choice("Q3_K_L", ggml.Q4_K, Fact.FALCON),
        Choice("Q3_K_L", ggml.Q5_K),
        Choice("Q4_K_S", None, Fact.FALCON),
        Choice("Q4_K_S", ggml.Q5_K, Fact.FIRST_EIGHTH),
        Choice("Q4_K_M", ggml.Q6_K, Fact.FIRST_SIXTEENTH),
        Choice("Q4_K_M", ggml.Q5_K, Fact.FALCON | Fact.MORE_BITS),
        Choice("Q4_K_M Q5_K_M", ggml.Q6_K, Fact.MORE_BITS),
        Choice("IQ4_*", ggml.Q5_K, Fact.FIRST_EIGHTH | Fact.NO_IMPORTANCE),
        Choice("Q4_0", ggml.Q4_1, Fact.FIRST_EIGHTH | Fact.IMPORTANCE),
        Choice("Q5_0", ggml.Q5_1, Fact.FIRST_EIGHTH | Fact.IMPORTANCE),
    ],
    MixRole.SENSITIVE: [Choice("*", ggml.Q8_0)],
}


def type_in_mix(name: str, role: MixRole, facts: Fact) -> DType:
    """Return the type that the mix `name` gives a tensor, before any fallback."""
    for choice in [*FIRST_CHOICES, *CHOICES.get(role, ())]:
        if name in choice.mixes and choice.facts in facts:
            return choice.dtype or MIXES[name].dtype
    return MIXES[name].dtype


def fitting_type(dtype: DType, row_length: int) -> DType:
    """Return `dtype`, or what takes its place in rows that its blocks do not divide."""
    fallback = dtype.fallback if isinstance(dtype, ggml.GgmlType) else None
    choices = (dtype, fallback or dtype, FLOAT16)
    return next(choice for choice in choices if row_length % choice.group == 0)
