"""A step is a layer that is ready to run, and these are the helpers from which steps are made.

Every array here has one axis more than its tensor: the first counts the model's inputs that run
together. A constant's has length 1, and broadcasts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from qtool.errors import InputError
from qtool.formats.tflite_model import Layer, Value
from qtool.ops.base import round_to_integer
from qtool.ops.convolution import Axis
from qtool.ops.gemm import Variant, fixed_point, scaled_by
from qtool.ops.truncation import TRUNCATIONS
from qtool.run.stream import Stream
from qtool.types.dtype import NDArray, Shape

MOST_PADDING = 1 << 14  # padding takes memory, and a damaged dilation can ask for any amount
ACTIVATIONS = {
    "none": (-math.inf, math.inf),
    "relu": (0, math.inf),
    "relu6": (0, 6),
    "relu_n1_to_1": (-1, 1),
}


class Tail(NamedTuple):
    """In each run of `run` results, those from `first` on come from another step."""

    step: Step
    run: int
    first: int


@dataclass(frozen=True, eq=False)
class Step:
    layer: Layer
    reads: tuple[Value, ...]  # the inputs whose arrays it takes when it runs
    tail: Tail | None = field(default=None, kw_only=True)

    def run(self, stream: Stream, known: Mapping[Value, NDArray]) -> NDArray:
        """The layer's output, from the arrays of those `reads` that are not constants."""
        result, output = self.compute(stream, *self.arrays(known)), self.layer.output
        result = np.ascontiguousarray(result, output.dtype.storage)
        if self.tail:
            other, run, first = self.tail
            result.reshape(-1, run)[:, first:] = other.run(stream, known).reshape(-1, run)[
                :, first:
            ]
        return result.reshape(len(result), *output.shape)

    def arrays(self, known: Mapping[Value, NDArray]) -> list[NDArray]:
        return [known[v] if v.data is None else v.constant().values()[None] for v in self.reads]

    def compute(self, stream: Stream, *arrays: NDArray) -> NDArray:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class HostStep(Step):
    """A step that NumPy computes, whatever the device."""

    function: Callable[..., NDArray]

    def compute(self, stream: Stream, *arrays: NDArray) -> NDArray:
        with np.errstate(all="ignore"):
            return self.function(*arrays)


def table_step(layer: Layer, function: Callable[[NDArray], NDArray]) -> Step:
    """A function of one code, worked out once for all codes. It takes them as int64."""
    x = layer.input(0)
    require_shape(layer, x.shape)
    table = clamped(function(all_codes(x)), layer.output)
    return HostStep(layer, (x,), lambda codes: looked_up(table, codes))


def looked_up(table: NDArray, *codes: NDArray) -> NDArray:
    """A table's entries by the bits of one code, or of two int8 codes, whose arrays broadcast.

    NumPy widens indices to 64 bits, so it gets pieces that stay in cache.
    """
    arrays = np.broadcast_arrays(*codes)
    high, *low = (array.reshape(-1).view(f"u{array.itemsize}") for array in arrays)
    result = np.empty(high.size, table.dtype)
    for first in range(0, result.size, 1 << 15):
        part = slice(first, first + (1 << 15))
        index = high[part] * np.uint16(256) + low[0][part] if low else high[part]
        table.take(index, out=result[part], mode="wrap")  # the default mode copies `out`
    return result.reshape(arrays[0].shape)


def all_codes(value: Value) -> NDArray:
    """Every code of its type as int64, in the order of their bits."""
    return np.arange(2**value.dtype.bits).astype(value.dtype.storage).astype(np.int64)


def clamped(codes: NDArray, output: Value, limits: tuple[int, int] | None = None) -> NDArray:
    lowest, highest = limits or (output.dtype.lowest, output.dtype.highest)
    return np.asarray(np.clip(codes, lowest, highest)).astype(output.dtype.storage)


def activation_limits(layer: Layer, rule: str = "", name: str | None = None) -> tuple[int, int]:
    """The lowest and highest code that the layer's fused activation, or the named one, leaves."""
    name, output = name or layer.options.get("fused_activation_function", "none"), layer.output
    if name not in ACTIVATIONS:
        raise InputError(f"qtool lacks the fused activation {name}")
    steps = np.array(ACTIVATIONS[name], np.float32) / output.scale
    is_xnnpack = rule in ("float-even", "one-shift")
    codes = np.rint(steps + output.offset) if is_xnnpack else away(steps) + output.offset
    lowest, highest = clamped(codes, output).tolist()
    return lowest, highest


def away(values: NDArray) -> NDArray:
    return round_to_integer(values, "half-away")


def multiplier_of(real: float | np.floating[Any]) -> tuple[int, int]:
    """`fixed_point`, for a ratio of a model's scales."""
    if not abs(float(real)) < 2**30 - 1:
        raise InputError(f"its scales are too far apart: they give the multiplier {real:g}")
    return fixed_point(float(real))


def rescaled(values: NDArray, multiplier: tuple[int, int], rule: str) -> NDArray:
    """Integers times a fixed-point multiplier, rounded as the output stage `rule` rounds."""
    m, n = np.array(multiplier, np.int64)
    if rule in TRUNCATIONS:  # a mistake that --expect tries
        return TRUNCATIONS[rule](values.astype(np.int64), m, n)
    return scaled_by(cast(Variant, rule), values, m, n, 0)


def by_ratio(layer: Layer, values: NDArray, rule: str, slope: float = 1.0) -> NDArray:
    """Rescale integers from the input's scale to the output's, and multiply them by `slope`."""
    scales = layer.input(0).scale, layer.output.scale
    if rule == "256ths":
        multiplier = round(float(scales[0] / scales[1] * np.float32(slope)) * 256)
        return np.asarray((values * multiplier + 128) >> 8)
    return rescaled(values, multiplier_of(float(scales[0]) * slope / float(scales[1])), rule)


def power_of_two(scale: np.float32) -> int | None:
    """The exponent, if the scale is as near to a power of two as TFLite asks."""
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def window(layer: Layer, letter: str, inputs: int, taps: int) -> Axis:
    """The layer's window along `h` or `w`. Of an odd padding, the larger half comes after."""
    stride = layer.options.get(f"stride_{letter}", 0)
    dilation = layer.options.get(f"dilation_{letter}_factor", 1)
    padding, span = layer.options.get("padding"), (taps - 1) * dilation + 1
    if min(stride, dilation, taps) < 1 or padding not in ("same", "valid"):
        raise InputError(
            f"it has stride {stride}, dilation {dilation}, {taps} taps and {padding} padding"
        )
    outputs = (inputs - (1 if padding == "same" else span)) // stride + 1
    before = max(0, (outputs - 1) * stride + span - inputs) // 2
    if before > MOST_PADDING:
        raise InputError(f"it pads by {before:,}, and qtool takes up to {MOST_PADDING:,}")
    return Axis(inputs, outputs, taps, stride, dilation, before)


def image_shape(value: Value) -> Shape:
    if len(value.shape) != 4:
        raise InputError(f"{value.name!r} is {list(value.shape)}, and needs four dimensions")
    return value.shape


def integers(value: Value) -> NDArray:
    """The values of a constant that holds axes, lengths or indices."""
    if not value.dtype.is_integer:
        raise InputError(f"{value.name!r} is {value.dtype}, and needs integers")
    return value.constant().values().astype(np.int64)


def require_shape(layer: Layer, shape: Shape) -> None:
    if tuple(shape) != layer.output.shape:
        stated = list(layer.output.shape)
        raise InputError(f"its inputs give the shape {list(shape)}, and the model says {stated}")


def require_type(layer: Layer, *values: Value) -> None:
    """Refuse inputs whose type is not the output's."""
    for value in values:
        if value.dtype is not layer.output.dtype:
            raise InputError(f"qtool lacks it from {value.dtype} to {layer.output.dtype}")
