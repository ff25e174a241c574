"""Functions of one code as the runtimes tabulate them from a real function."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qtool.graph.codes import away, table_step
from qtool.graph.model import Layer
from qtool.graph.records import Rule
from qtool.graph.shapes import require_type
from qtool.graph.step import Step
from qtool.types.dtype import NDArray
from qtool.types.table import INT16

Function = Callable[[NDArray], NDArray]
Parameters = tuple[np.float32, int]  # a scale and an offset


def tabulated(
    layer: Layer, rule: Rule, function: Function, precision: type = np.float32, early: bool = False
) -> Step:
    """Dequantize, apply the function and quantize. If `early`, the offset goes in before rounding.

    int16 has straight lines between samples, which are made in `precision`.
    """
    x, output = layer.x, layer.output
    require_type(layer, x)
    if x.dtype is INT16:
        table = sampled(function, (x.scale, x.offset), (output.scale, output.offset), precision)
        return table_step(layer, lambda codes: interpolated(table, codes))

    def codes_of(codes: NDArray) -> NDArray:
        steps = function((codes - x.offset).astype(np.float32) * x.scale) * (1 / output.scale)
        steps = np.nan_to_num(steps)
        return away(steps + output.offset) if early else away(steps) + output.offset

    return table_step(layer, codes_of)


def rounded_from_float64(function: Function) -> Function:
    """Return the function as one whose float32 results are the same on every CPU."""
    return lambda x: np.asarray(function(x.astype(np.float64)), x.dtype)


def sampled(function: Function, source: Parameters, target: Parameters, precision: type) -> NDArray:
    """Return 513 samples over int16, each moved by half of the error midway to the next."""
    (first, last), (lowest, highest) = (
        np.array([-32768 - offset, 32767 - offset], precision) * scale
        for scale, offset in (source, target)
    )
    step, gain = (last - first) / 512, 65536 / (highest - lowest)
    x = first + np.arange(513, dtype=precision) * step
    y, midway = function(x) * gain, away(function(x[:-1] + step / 2) * gain)
    errors = away((y[1:] + away(y[:-1])) / 2) - midway
    samples = np.append(away(y[:-1]) - away(errors / 2), away(function(np.array([last])) * gain))
    return np.asarray(np.clip(np.nan_to_num(samples), -32768, 32767), np.int64)


def interpolated(table: NDArray, x: NDArray) -> NDArray:
    entry, between = np.divmod(np.clip(x, -32768, 32767) + 32768, 128)
    return np.asarray(table[entry] + (((table[entry + 1] - table[entry]) * between + 64) >> 7))
