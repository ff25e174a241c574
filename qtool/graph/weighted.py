"""The layers that have weights. Each is a `Convolution`, which the device runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from qtool.arrays import Entry, Memory, Reader
from qtool.errors import InputError
from qtool.formats.tflite_model import Layer, Value
from qtool.graph.step import (
    Step,
    activation_limits,
    image_shape,
    multiplier_of,
    require_shape,
    require_type,
    window,
)
from qtool.ops.base import Chunk
from qtool.ops.convolution import Axis, Convolution
from qtool.ops.gemm import FAMILIES, WIDE_SHIFTS, Stage, Variant, WideStage, real_multiplier
from qtool.run.stream import Stream
from qtool.types import table as dtypes
from qtool.types.dtype import NDArray
from qtool.types.table import INT4, INT8, INT16, INT32, INT64


@dataclass(frozen=True, eq=False)
class WeightedStep(Step):
    """A layer with weights, as the convolution `op` that the device runs."""

    op: Convolution

    @property
    def stage(self) -> Stage:
        assert self.op.stage
        return self.op.stage

    @cached_property
    def without_stage(self) -> Convolution:
        return replace(self.op, stage=None)

    def compute(self, stream: Stream, *arrays: NDArray) -> NDArray:
        return self._convolve(stream, self.op, *arrays)

    def accumulators(self, stream: Stream, known: Mapping[Value, NDArray]) -> NDArray:
        """The sums before the bias is added, in the output's shape."""
        return self.sums(stream, *self.arrays(known))

    def sums(self, stream: Stream, x: NDArray) -> NDArray:
        return self._convolve(stream, self.without_stage, x)

    def constants(self) -> list[Entry[Reader]]:
        """The weights as the model stores them, and the stage, with a value for each filter."""
        name, weights = self.layer.name, self.layer.input(1)
        grain = weights.entry(name).granularity
        entries = [
            Entry[Reader](f"{name}.weights", weights.constant(), grain, weights.parameters())
        ]
        is_float = self.stage.variant in FAMILIES["float"]
        for part in ("bias", "multiplier") if is_float else ("bias", "multiplier", "shift"):
            array = getattr(self.stage, part)
            entries.append(Entry(f"{name}.{part}", Memory.of(array, dtypes.parse(array.dtype))))
        return entries

    def _convolve(self, stream: Stream, op: Convolution, x: NDArray) -> NDArray:
        out = np.empty((len(x), *self.layer.output.shape), op.target.storage)
        stream.call(op, Chunk(0, out.size, np.ascontiguousarray(x).reshape(-1), out.reshape(-1)))
        return out


def conv_2d(layer: Layer, rule: str) -> Step:
    return _windowed(layer, rule, _weights(layer, rank=4, filter_axis=0))


def depthwise_conv_2d(layer: Layer, rule: str) -> Step:
    """Its weights are stored as [1, height, width, filters], and each channel is a group."""
    weights = _weights(layer, rank=4, filter_axis=3)
    if len(weights) != 1:
        raise InputError(f"its weights are {list(weights.shape)}, and must be [1, H, W, filters]")
    return _windowed(layer, rule, weights.transpose(3, 1, 2, 0))


def transpose_conv(layer: Layer, rule: str) -> Step:
    """An ordinary convolution, with the weights turned round, on inputs a stride apart."""
    x, weights = layer.input(2), _weights(layer, rank=4, filter_axis=0)
    images, *inputs, channels = image_shape(x)
    outputs, axes = image_shape(layer.output)[1:3], []
    require_shape(layer, (images, *outputs, len(weights)))
    for letter, given, made, taps in zip("hw", inputs, outputs, weights.shape[1:3], strict=True):
        forward = window(layer, letter, made, taps)
        before = taps - 1 - forward.before
        axes.append(Axis(given, made, taps, before=before, spacing=forward.stride))
    if channels != weights.shape[3]:
        raise InputError(f"its input has {channels} channels, and its weights {weights.shape[3]}")
    return _step(layer, rule, x, weights[:, ::-1, ::-1], layer.optional(3), 1, *axes)


def fully_connected(layer: Layer, rule: str) -> Step:
    """Each row of its input is an image of one pixel."""
    x, weights = layer.input(0), _weights(layer, rank=2, filter_axis=0)
    filters, depth = weights.shape
    if layer.options.get("weights_format"):
        raise InputError("qtool lacks shuffled weights")
    if x.size % depth:
        raise InputError(f"its input is {list(x.shape)}, and its weights take rows of {depth}")
    if layer.output.shape[-1:] != (filters,) or layer.output.size != x.size // depth * filters:
        require_shape(layer, (x.size // depth, filters))
    pixel = Axis(1, 1)
    return _step(layer, rule, x, weights[:, None, None], layer.optional(2), 1, pixel, pixel)


def _windowed(layer: Layer, rule: str, weights: NDArray) -> Step:
    x = layer.input(0)
    images, height, width, channels = image_shape(x)
    filters, rows, columns, depth = weights.shape
    if channels % depth or filters % (channels // depth):
        raise InputError(f"{filters} filters of {depth} channels do not fit {channels} channels")
    down, across = window(layer, "h", height, rows), window(layer, "w", width, columns)
    require_shape(layer, (images, down.outputs, across.outputs, filters))
    return _step(layer, rule, x, weights, layer.optional(2), channels // depth, down, across)


def _weights(layer: Layer, rank: int, filter_axis: int) -> NDArray:
    weights = layer.input(1)
    if weights.dtype not in (INT8, INT4):
        raise InputError(f"qtool lacks it with {weights.dtype} weights")
    if len(weights.shape) != rank or weights.axis not in (None, filter_axis):
        raise InputError(f"its weights are {list(weights.shape)}, with scales on {weights.axis}")
    if weights.offsets.any():
        raise InputError("qtool lacks it with weights whose offset is not 0")
    if not (weights.scales.size and (weights.scales >= 0).all()):
        raise InputError("its weights lack scales, or have one below 0")
    return weights.constant().values().astype(np.int8, copy=False)


def _step(
    layer: Layer,
    rule: str,
    x: Value,
    weights: NDArray,
    bias: Value | None,
    groups: int,
    down: Axis,
    across: Axis,
) -> Step:
    require_type(layer, x)
    stage = _stage(layer, rule, x, bias, len(weights))
    weights = np.ascontiguousarray(weights)
    op = Convolution(
        x.dtype, x.offset, x.offset, weights, groups, down, across, stage.source, stage
    )
    return WeightedStep(layer, (x,), op)


def _stage(layer: Layer, rule: str, x: Value, bias: Value | None, filters: int) -> Stage:
    """int16 activations are summed in int64, unless the bias is int32 or the kernel is ruy's."""
    output, scales = layer.output, np.broadcast_to(layer.input(1).scales, filters)
    is_narrow = x.dtype is INT8 or rule == "double-up" or (bias and bias.dtype is INT32)
    sums = INT32 if is_narrow else INT64
    if bias and (bias.dtype not in (sums, INT16) or bias.size != filters):
        raise InputError(f"its bias is {bias.size} of {bias.dtype}, and not {filters} of {sums}")
    biases = (bias.constant().values().ravel() if bias else np.zeros(filters)).astype(sums.storage)
    real = real_multiplier(
        np.asarray(x.scale), scales, np.asarray(output.scale), rule != "float-even"
    )
    pairs = [multiplier_of(value) for value in real.tolist()]
    multiplier, shift = np.array(pairs, np.int32).T.copy()
    limits = output.offset, *activation_limits(layer, rule)
    if rule in FAMILIES["float"]:
        multiplier, shift = real, np.zeros_like(shift)
    if sums is INT64:
        if shift.min() < WIDE_SHIFTS.start:
            raise InputError(f"its multiplier {real.max():g} is too large for int64 accumulators")
        variant: Variant = "float64" if rule == "float64" else "single"
        return WideStage(sums, x.dtype, variant, biases, multiplier, shift, *limits)
    return Stage(sums, x.dtype, cast(Variant, rule), biases, multiplier, shift, *limits)
