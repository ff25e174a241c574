"""The arithmetic on codes that many operators share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from qtool.errors import InputError
from qtool.graph.model import Layer, Value
from qtool.graph.records import XNNPACK, Rule
from qtool.graph.shapes import require_shape
from qtool.graph.step import HostStep, Step
from qtool.ops.base import round_to_integer
from qtool.ops.gemm import Variant, fixed_point, scaled_by, scaled_from_48_bits
from qtool.ops.libm import expf
from qtool.ops.truncation import TRUNCATIONS
from qtool.types.dtype import NDArray

Multiplier = tuple[int, int]  # m and n, for m * 2^(-31 - n)
Multipliers = Multiplier | tuple[NDArray, NDArray] | NDArray  # or one for each value
Numbers = dict[str, ArrayLike]
PIECE = 1 << 15  # so many values stay in cache when they are widened to 64 bits


def in_pieces(
    function: Callable[..., NDArray], output: Value, *arrays: NDArray, row: int = 1
) -> NDArray:
    """Apply a function of arrays [rows, row] to a few rows at a time. The arrays broadcast.

    Formulas work in 64 bits and make many copies, which must not grow with the layer.
    """
    whole = np.broadcast_arrays(*arrays)
    flat = [array.reshape(-1, row) for array in whole]
    result, step = np.empty(flat[0].shape, output.dtype.storage), max(1, PIECE // row)
    for first in range(0, len(result), step):
        result[first : first + step] = function(*(rows[first : first + step] for rows in flat))
    return result.reshape(whole[0].shape)


def table_step(layer: Layer, function: Callable[[NDArray], NDArray], **numbers: ArrayLike) -> Step:
    """Work out a function of one code once for all codes, which it takes as int64."""
    require_shape(layer, layer.x.shape)
    table = clamped(function(all_codes(layer.x)), layer.output)
    in_order = np.roll(table, -int(layer.x.dtype.lowest))
    return HostStep(
        layer, (layer.x,), lambda x: looked_up(table, x), numbers=numbers | {"table": in_order}
    )


def looked_up(table: NDArray, codes: NDArray) -> NDArray:
    """Return a table's entries by the bits of the codes."""
    bits, result = codes.reshape(-1).view(f"u{codes.itemsize}"), np.empty(codes.size, table.dtype)
    for first in range(0, result.size, PIECE):
        part = slice(first, first + PIECE)
        table.take(bits[part], out=result[part], mode="wrap")  # the default mode copies `out`
    return result.reshape(codes.shape)


def all_codes(value: Value) -> NDArray:
    """Return every code of its type as int64, in the order of their bits."""
    return np.arange(2**value.dtype.bits).astype(value.dtype.storage).astype(np.int64)


def clamped(codes: NDArray, output: Value, limits: tuple[int, int] | None = None) -> NDArray:
    lowest, highest = limits or (output.dtype.lowest, output.dtype.highest)
    return np.asarray(np.clip(codes, lowest, highest)).astype(output.dtype.storage)


def activation_limits(layer: Layer, rule: Rule | None = None) -> tuple[int, int]:
    """Return the lowest and highest code that the layer's activation leaves."""
    output = layer.output
    steps = np.float32(layer.options.get("activation", (-math.inf, math.inf))) / output.scale
    if rule and rule.libraries is XNNPACK:
        codes = np.rint(steps + output.offset)
    else:
        codes = away(np.asarray(steps)) + output.offset
    lowest, highest = clamped(codes, output).tolist()
    return lowest, highest


def away(values: NDArray) -> NDArray:
    return round_to_integer(values, "half-away")


def exp(x: NDArray) -> NDArray:
    """Return the exponential as the C library gives it in the array's type."""
    return expf(x) if x.dtype == np.float32 else np.asarray(np.exp(x))


def multiplier_of(real: float | np.floating[Any]) -> Multiplier:
    """Return `fixed_point` of a ratio of a model's scales."""
    if not abs(float(real)) < 2**30 - 1:
        raise InputError(f"its scales are too far apart: they give the multiplier {real:g}")
    return fixed_point(float(real))


def named(multiplier: Multipliers, prefix: str = "") -> Numbers:
    """Return a multiplier as two of a step's `numbers`."""
    return {f"{prefix}multiplier": multiplier[0], f"{prefix}shift": multiplier[1]}


def rescaled(values: NDArray, multiplier: Multipliers, rounding: str | None) -> NDArray:
    """Return integers times a multiplier, rounded as that output stage rounds."""
    m, n = np.array(multiplier, np.int64)
    if rounding in TRUNCATIONS:  # a mistake that --expect tries
        return TRUNCATIONS[rounding](values.astype(np.int64), m, n)
    return scaled_by(cast(Variant, rounding), values, m, n, 0)


def rescaled_from_48_bits(sums: NDArray, multiplier: Multipliers) -> NDArray:
    m, n = np.array(multiplier, np.int64)
    return scaled_from_48_bits(sums, m, n)


def ratio_of(layer: Layer, slope: float = 1.0, precision: type = np.float64) -> Multiplier:
    """Return the multiplier from the input's scale to the output's, times `slope`."""
    return multiplier_of(precision(layer.x.scale) * precision(slope) / layer.output.scale)


def ratio_in_256ths(layer: Layer, slope: float = 1.0) -> Multiplier:
    """Return XNNPACK's `ratio_of`, with which the single stage is `(a * m + 128) >> 8`."""
    return round(float(layer.x.scale / layer.output.scale * np.float32(slope)) * 256), -23


def fits_256ths(layer: Layer, slope: float = 1.0) -> bool:
    return bool(2**-8 <= abs(layer.x.scale / layer.output.scale * slope) <= 2**7)


def power_of_two(scale: np.float32) -> int | None:
    """Return the exponent, if the scale is as near to a power of two as TFLite asks."""
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None
