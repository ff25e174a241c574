"""Each operation's options, stated once. Flags, recipe keys and API keywords all derive from here.

A field's name is the keyword; with dashes, it is the flag and the recipe's key.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from typing import Any, Literal, NamedTuple, cast, get_args

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.ops import runtimes
from qtool.ops.base import Rounding
from qtool.ops.gemm import FAMILIES
from qtool.ops.methods import METHODS
from qtool.plan.parsing import BlockSize, Numbers, flag_of, integer
from qtool.plan.statistics import Statistics
from qtool.types.dtype import DType
from qtool.types.ggml import GGML_TYPES
from qtool.types.table import ELEMENT_TYPES, INT32, INT64, QUANTIZED_TYPES, SCALE_TYPES

NAN_POLICIES = ("error", "zero")
OVERFLOWS = ("saturate", "wrap", "error")
GEMM_TYPES = [*runtimes.DEFAULT.stage_types, INT32, INT64]

# "numbers" is a number, a list or a tensor file, and "block" is N or RxC.
Kind = Literal["word", "integer", "real", "numbers", "block", "switch"]


class Flag(NamedTuple):
    kind: Kind
    metavar: str
    help: str  # "{}" stands for the choices
    choices: Iterable[object] = ()
    alias: str | None = None
    opposite: str | None = None  # the flag that turns a switch off

    def option(self, default: object = None) -> Any:
        return field(default=default, metadata={"flag": self})


AXIS = Flag("integer", "N", "One scale per index of this axis.")
BLOCK_SIZE = Flag("block", "N|RxC", "One scale per N values, or per tile of a matrix.")
BLOCK_AXIS = Flag("integer", "N", "The axis along which blocks run. Default: the last.")
MATCH = Flag("word", "RUNTIME", "Use that runtime's arithmetic: {}.", runtimes.RUNTIMES)


def _option(kind: Kind, metavar: str, help: str, default: object = None, **more: Any) -> Any:
    return Flag(kind, metavar, help, **more).option(default)


@dataclass(frozen=True, eq=False)
class Options:
    def __post_init__(self) -> None:
        for name, flag in flags_of(cast(Any, type(self))).items():
            value = getattr(self, name)
            if isinstance(value, str) and not value:
                raise InputError(f"{flag_of(name)} is empty: give it a value, or leave it out")
            if flag.kind == "integer" and value is not None:
                vars(self)[name] = integer(value, flag_of(name))


@cache
def flags_of(kind: Any) -> dict[str, Flag]:
    return {item.name: item.metadata["flag"] for item in fields(kind) if item.metadata}


# fmt: off
@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizeOptions(Options):
    """Without `scale`, the scales and offsets are chosen from the data."""

    dtype: object = _option(
        "word", "TYPE", "The codes' type: {}. Default: uint8, or int8 for a checkpoint.",
        choices=[*QUANTIZED_TYPES, *GGML_TYPES])
    scale: Numbers | None = _option(
        "numbers", "VALUES",
        "The step between codes: a number (like 0.5 or 1/255), a list or a tensor file.")
    offset: Numbers | None = _option(
        "numbers", "VALUES", "The code of 0.0. Default: 0.", alias="zero-point")
    axis: int | None = AXIS.option()
    input_scale: Numbers | None = _option(
        "numbers", "NUMBER", "The scale of quantized input. Default: the stored one.")
    input_offset: Numbers | None = _option("numbers", "NUMBER", "The offset of quantized input.")
    block_size: BlockSize | None = BLOCK_SIZE.option()
    block_axis: int | None = BLOCK_AXIS.option()
    symmetric: bool | None = _option(
        "switch", "", "For scales from the data. Default: symmetric for signed types.",
        opposite="asymmetric")
    narrow_range: bool = _option(
        "switch", "", "Leave out the lowest signed code: int8 runs from -127 to 127.", False)
    signed_scales: bool | None = _option(
        "switch", "", "Let symmetric integers' scales be negative, so that the value of largest "
        "size gets the lowest code. Default: for a checkpoint, unless --calibrate is minmax.",
        opposite="no-signed-scales")
    calibrate: str | None = _option(
        "word", "METHOD", "How scales come from the data: {}. Default: minmax, or for a checkpoint "
        "mse; with --activations, gptq if they have products, or else mse. gptq chooses the codes "
        "too, and best does so as it runs the model.", choices=METHODS)
    percentile: float | None = _option("real", "P", "For --calibrate percentile. Default: 99.99.")
    scale_dtype: object = _option(
        "word", "TYPE", "How scales are stored: {}. Default: float32.", choices=SCALE_TYPES)
    rounding: str | None = _option(
        "word", "RULE", "How to round: {}. Default: half-even, or that of --match.",
        choices=get_args(Rounding))
    nan: str = _option(
        "word", "POLICY", "NaN is an error (the default), or with zero gets the code of 0.0.",
        "error", choices=NAN_POLICIES)
    fake: bool = _option("switch", "", "Write the dequantized result, in the input's type.", False)
    stats: bool | None = _option(
        "switch", "", "Measure the error. Default: where qtool chooses the scales.",
        opposite="no-stats")
    min_sqnr: float | None = _option(
        "real", "DB", "Exit 1, and keep no output, if a tensor is below this.")
    match: str | None = MATCH.option()
    # Statistics of the inputs, which have no flags here: the opened file of --activations, or for
    # one tensor the mean squares of its columns' inputs [K], or their mean products [K, K].
    statistics: Statistics | None = None
    importance: Numbers | None = None
    products: Numbers | None = None
    fake_dtype: DType | None = None  # the type that `fake` writes, if it is not the input's


@dataclass(frozen=True, eq=False, kw_only=True)
class DequantizeOptions(Options):
    """Parameters that are given replace the stored ones."""

    dtype: object = _option(
        "word", "TYPE", "The result's type: {}. Default: float32, or a quantized model's own.",
        choices=SCALE_TYPES)
    scale: Numbers | None = _option(
        "numbers", "VALUES", "A number, a list or a tensor file. Default: the stored scale.")
    offset: Numbers | None = _option(
        "numbers", "VALUES", "The code of 0.0. Default: the stored one, or 0.", alias="zero-point")
    axis: int | None = AXIS.option()
    block_size: BlockSize | None = BLOCK_SIZE.option()
    block_axis: int | None = BLOCK_AXIS.option()
    match: str | None = MATCH.option()


@dataclass(frozen=True, eq=False, kw_only=True)
class CastOptions(Options):
    """Only `dtype` is required."""

    dtype: object = _option(
        "word", "TYPE", "The result's type: {}.", MISSING, choices=ELEMENT_TYPES)
    overflow: str = _option(
        "word", "POLICY", "For values out of range: {}. Default: saturate.", "saturate",
        choices=OVERFLOWS)
    rounding: str | None = _option(
        "word", "RULE", "From float to integer: {}. Default: toward-zero.",
        choices=get_args(Rounding))
    match: str | None = _option(
        "word", "RUNTIME", "{}: ONNX's Cast, in which only floats of 8 bits or fewer saturate.",
        choices=[name for name, row in runtimes.RUNTIMES.items() if row.onnx_cast])


@dataclass(frozen=True, eq=False, kw_only=True)
class GemmOptions(Options):
    """With `b`, the input is the matrix A. Without, it holds the accumulators."""

    b: Entry[Reader] | None = None
    dtype: object = _option(
        "word", "TYPE", "The result's type: {} (the last two: the accumulators of A and B). "
        "Default: A's type; for accumulators, uint8 from int32 and int16 from int64.",
        choices=GEMM_TYPES)
    stage: str | None = _option(
        "word", "FAMILY", "Its arithmetic: {}. Default: float, or that of --match or --shift.",
        choices=FAMILIES)
    multiplier: Numbers | None = _option(
        "numbers", "VALUES", "One value or one per column: real, or with --shift an integer.")
    shift: Numbers | None = _option(
        "numbers", "VALUES", "One value or one per column; positive is to the right.")
    a_scale: Numbers | None = _option("numbers", "NUMBER", "A's scale. Default: the stored one.")
    b_scale: Numbers | None = _option(
        "numbers", "VALUES", "B's scale, or one per column. Default: the stored one.")
    scale: Numbers | None = _option(
        "numbers", "NUMBER", "The output's scale: the multiplier is a_scale * b_scale / scale.")
    bias: Numbers | None = _option(
        "numbers", "FILE",
        "One per column: integers, or float, which is quantized with a_scale * b_scale.")
    offset: Numbers | None = _option(
        "numbers", "NUMBER", "The output's offset. Default: 0.", alias="zero-point")
    min: int | None = _option("integer", "CODE", "Clamp from below.")
    max: int | None = _option(
        "integer", "CODE", "Clamp from above; --min 0 --max 0 means no clamp.")
    a_offset: Numbers | None = _option(
        "numbers", "NUMBER", "Subtracted from A. Default: the stored offset, or 0.")
    b_offset: Numbers | None = _option(
        "numbers", "VALUES", "Subtracted from B; one value or one per column.")
    transpose_b: bool = _option("switch", "", "B is [..., N, K].", False)
    output_3d_depth: int = _option("integer", "D", "Reshape [..., M, N] to [..., D, M/D, N].", 1)
    match: str | None = MATCH.option()
# fmt: on


def canonical(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords with each other name of a flag, such as `zero_point`, replaced."""
    values = dict(keywords)
    names = {"imatrix": "activations", "zero_point": "offset"}
    opposites = {
        flag.opposite.replace("-", "_"): name
        for name, flag in flags_of(QuantizeOptions).items()
        if flag.opposite
    }
    for other, name in (names | opposites).items():
        value = values.pop(other, None)
        if value is None or (other in opposites and not value):
            continue
        if values.get(name) is not None:
            raise InputError(f"{other} and {name} are the same option: give one of them")
        values[name] = False if other in opposites else value
    return values
