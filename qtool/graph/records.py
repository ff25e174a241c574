"""An operator is one record: its operands, each runtime's rule for it, and its usual mistakes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import NamedTuple, get_args

import numpy as np

from qtool.errors import InputError
from qtool.graph.model import Layer
from qtool.graph.step import Step
from qtool.ops.gemm import Variant
from qtool.ops.runtimes import Library
from qtool.ops.truncation import TRUNCATIONS
from qtool.types.dtype import DType
from qtool.types.table import ELEMENT_TYPES, FLOAT32, INT8, INT16, INT32, INT64, UINT8

MICRO, REFERENCE = Library.MICRO, Library.REFERENCE
OPTIMISED, XNNPACK = Library.OPTIMISED, Library.XNNPACK
MICRO_2026_09, REFERENCE_2_3 = Library.MICRO_2026_09, Library.REFERENCE_2_3
CMSIS_NN, TOSA = Library.CMSIS_NN, Library.TOSA
OLDER = MICRO_2026_09 | REFERENCE_2_3

BYTES, SIGNED, CODES, ANY_TYPE = (INT8, UINT8), (INT8, INT16), (INT8, UINT8, INT16), ELEMENT_TYPES
NUMBERS = (FLOAT32, INT32, INT64)  # these stand for themselves

# What a chip may get wrong in a layer, beside its offsets. `checks/mistakes.py` has their forms.
MISTAKES = {
    "rounding": "how a result is rounded",
    "clamp": "the limits of a result",
    "padding": "the code that padding holds",
    "padding_before": "how much of the padding comes before the image",
    "padding_stays": "the input's offset, but not the padding",
    "pool_padding": "whether an average counts the padding",
    "image": "the order of the input's axes",
    "weights": "the order of the weights",
    "other_input": "the input's signedness",
    "other_weights": "the weights' signedness",
    "sum_bits": "the accumulator's width",
    "bias": "the bias",
    "late_bias": "when the bias is added",
    "first_scale": "which channel's scale is taken",
}


class Lanes(NamedTuple):
    """A vector kernel takes each run of results `width` at a time. Another rule gives the rest."""

    width: int
    run: Callable[[Layer], int]
    rest: Rule


@dataclass(frozen=True, eq=False)
class Rule:
    """How the kernels of some libraries compute an operator, where `x` has one of these types."""

    libraries: Library
    types: Collection[DType]
    make: Callable[..., Step]  # it takes a layer and this rule, and may raise InputError
    rounding: str | None = None  # the output stage with which `make` rescales, if it has a choice
    _: KW_ONLY
    name: str | None = None  # for reports, where the rounding does not say enough
    takes: Callable[[Layer], bool] | None = None  # other layers go on to the next rule
    lanes: Lanes | None = None
    is_copied: bool = True

    def __post_init__(self) -> None:
        if self.rounding not in (None, *get_args(Variant), *TRUNCATIONS):
            raise ValueError(f"there is no rounding {self.rounding!r}")

    def __str__(self) -> str:
        return self.name or self.rounding or "exact"


@dataclass(frozen=True, eq=False)
class Operator:
    """All that qtool knows of one operator.

    A layer gets the first of `rules` that takes it, in the first of the runtime's libraries that
    has one. Operands beyond `operands` are named by their position, and one named `_` is left out.
    """

    name: str
    operands: Sequence[str]
    rules: Sequence[Rule]
    mistakes: Collection[str] = ()
    states: Sequence[str] = ()  # the operands that it updates

    def __post_init__(self) -> None:
        if unknown := {*self.mistakes} - {*MISTAKES} | {*self.states} - {*self.operands}:
            raise ValueError(f"{self.name} names {sorted(unknown)}, which do not exist")


def older(rule: Rule, libraries: Library, takes: Callable[[Layer], bool] | None = None) -> Rule:
    """Return the rule as earlier versions have it, which work out its multiplier in float32."""
    in_float32 = partial(rule.make, precision=np.float32)
    return replace(rule, libraries=libraries, make=in_float32, name=f"{rule}-32", takes=takes)


def with_older(rule: Rule, libraries: Library) -> list[Rule]:
    return [rule, older(rule, libraries)]


def not_copied(
    libraries: Library,
    types: Collection[DType],
    reason: str,
    takes: Callable[[Layer], bool] | None = None,
) -> Rule:
    """Mark the layers for which these kernels give values that qtool does not copy."""

    def refuse(layer: Layer, rule: Rule) -> Step:
        raise InputError(f"qtool does not copy this runtime here: {reason}")

    return Rule(libraries, types, refuse, name="-", takes=takes, is_copied=False)


def exact(
    name: str,
    operands: Sequence[str],
    make: Callable[[Layer, Rule], Step],
    types: Collection[DType] = ANY_TYPE,
    mistakes: Collection[str] = (),
) -> Operator:
    """Make an operator that rounds nothing, so that runtimes cannot differ."""
    return Operator(name, operands, [Rule(~Library(0), types, make)], mistakes)
