"""The layers that have weights. Each is a `Convolution`, which the device runs.

Options: `weight_axes` is the order that turns the stored weights into [filters, down, across,
depth] or [filters, depth]. `accumulator` is "int32" or "int64", for int16 layers without a bias.
"""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np

from qtool.errors import InputError
from qtool.graph.codes import Numbers, activation_limits, multiplier_of
from qtool.graph.model import Layer
from qtool.graph.records import (
    MICRO,
    OPTIMISED,
    REFERENCE,
    SIGNED,
    XNNPACK,
    Lanes,
    Operator,
    Rule,
)
from qtool.graph.shapes import image_shape, require_shape, require_type
from qtool.graph.step import Step, WeightedStep
from qtool.ops.convolution import Axis, Convolution
from qtool.ops.gemm import FAMILIES, WIDE_SHIFTS, Stage, Variant, WideStage, real_multiplier
from qtool.types.dtype import NDArray
from qtool.types.table import INT4, INT8, INT16, INT32, INT64


def convolution(layer: Layer, rule: Rule) -> Step:
    """A filter sees as many channels as it is deep, so a depthwise one is a group of its own."""
    return _windowed(layer, rule, _weights(layer, rank=4))


def transposed(layer: Layer, rule: Rule) -> Step:
    """This is an ordinary convolution, with the weights turned round, on inputs that lie apart."""
    weights, channels = _weights(layer, rank=4), layer.x.shape[-1]
    if channels != weights.shape[3]:
        raise InputError(f"its input has {channels} channels, and its weights {weights.shape[3]}")
    return _windowed(layer, rule, weights[:, ::-1, ::-1])


def transposed_in_int64(layer: Layer, rule: Rule) -> Step:
    """TFLite Micro does not read which accumulator the model asks for."""
    other = replace(layer, options={**layer.options, "accumulator": None})
    return replace(transposed(other, rule), layer=layer)


def fully_connected(layer: Layer, rule: Rule) -> Step:
    """Each row of its input is an image of one pixel."""
    x, weights = layer.x, _weights(layer, rank=2)
    filters, depth = weights.shape
    if x.size % depth:
        raise InputError(f"its input is {list(x.shape)}, and its weights take rows of {depth}")
    if layer.output.shape[-1:] != (filters,) or layer.output.size != x.size // depth * filters:
        require_shape(layer, (x.size // depth, filters))
    return _step(layer, rule, weights[:, None, None], 1, Axis(1, 1), Axis(1, 1))


def _windowed(layer: Layer, rule: Rule, weights: NDArray) -> Step:
    images, _, _, channels = image_shape(layer.x)
    (filters, _, _, depth), (down, across) = weights.shape, layer.options["window"]
    if channels % depth or filters % (channels // depth):
        raise InputError(f"{filters} filters of {depth} channels do not fit {channels} channels")
    require_shape(layer, (images, down.outputs, across.outputs, filters))
    return _step(layer, rule, weights, channels // depth, down, across)


def _weights(layer: Layer, rank: int) -> NDArray:
    weights, axes = layer.input("weights"), layer.options.get("weight_axes", range(rank))
    if weights.dtype not in (INT8, INT4):
        raise InputError(f"qtool lacks it with {weights.dtype} weights")
    if len(weights.shape) != rank or weights.axis not in (None, axes[0]):
        raise InputError(f"its weights are {list(weights.shape)}, with scales on {weights.axis}")
    if weights.offsets.any():
        raise InputError("qtool lacks it with weights whose offset is not 0")
    if not (weights.scales.size and (weights.scales >= 0).all()):
        raise InputError("its weights lack scales, or have one below 0")
    return weights.constant().values().astype(np.int8, copy=False).transpose(axes)


def _step(
    layer: Layer, rule: Rule, weights: NDArray, groups: int, down: Axis, across: Axis
) -> Step:
    x, weights = layer.x, np.ascontiguousarray(weights)
    require_type(layer, x)
    stage = _stage(layer, rule, len(weights))
    op = Convolution(
        x.dtype, x.offset, x.offset, weights, groups, down, across, stage.source, stage
    )
    numbers: Numbers = {"bias": stage.bias, "multiplier": stage.multiplier}
    if stage.variant not in FAMILIES["float"]:
        numbers["shift"] = stage.shift
    return WeightedStep(layer, (x,), op, numbers=numbers | {"clamp": [stage.lowest, stage.highest]})


def _stage(layer: Layer, rule: Rule, filters: int) -> Stage:
    x, bias, output = layer.x, layer.inputs.get("bias"), layer.output
    sums = INT32 if _sums_in_int32(layer) or rule.libraries is OPTIMISED else INT64
    if bias and (bias.dtype not in (sums, INT16) or bias.size != filters):
        raise InputError(f"its bias is {bias.size} of {bias.dtype}, and not {filters} of {sums}")
    biases = (bias.constant().values().ravel() if bias else np.zeros(filters)).astype(sums.storage)
    variant, scales = cast(Variant, rule.rounding), layer.input("weights").scales
    real = real_multiplier(
        np.asarray(x.scale), scales, np.asarray(output.scale), variant != "float-even"
    )
    real = np.broadcast_to(real, filters).copy()
    multiplier, shift = np.array([multiplier_of(m) for m in real.tolist()], np.int32).T.copy()
    limits = output.offset, *activation_limits(layer, rule)
    if variant in FAMILIES["float"]:
        multiplier, shift = real, np.zeros_like(shift)
    if sums is INT32:
        return Stage(sums, output.dtype, variant, biases, multiplier, shift, *limits)
    if shift.min() < WIDE_SHIFTS.start:
        raise InputError(f"its multiplier {real.max():g} is too large for int64 accumulators")
    variant = "float64" if variant == "float64" else "single"
    return WideStage(sums, output.dtype, variant, biases, multiplier, shift, *limits)


def _sums_in_int32(layer: Layer) -> bool:
    """int16 is summed in the type of the bias, or else in the one that the layer asks for."""
    bias = layer.inputs.get("bias")
    stated = bias.type_name if bias else layer.options.get("accumulator")
    return layer.x.dtype is not INT16 or stated == INT32.name


def _has_usual_bias(layer: Layer) -> bool:
    """Whether an int16 layer has no int32 bias, which some kernels misread."""
    return not (layer.x.dtype is INT16 and "bias" in layer.inputs and _sums_in_int32(layer))


def _suits_ruy(layer: Layer) -> bool:
    """Whether LiteRT's matrix library takes it, which sums in int32."""
    return _sums_in_int32(layer) and not _is_asymmetric_int16(layer)


def _is_asymmetric_int16(layer: Layer) -> bool:
    return layer.x.dtype is INT16 and bool(layer.x.offset or layer.output.offset)


def _suits_ruy_ungrouped(layer: Layer) -> bool:
    return _suits_ruy(layer) and layer.x.shape[-1:] == layer.input("weights").shape[-1:]


def _needs_no_int64(layer: Layer) -> bool:
    asks_for_it = "bias" in layer.inputs or layer.options.get("accumulator") == INT64.name
    return _suits_ruy(layer) or not (asks_for_it or _is_asymmetric_int16(layer))


def _has_whole_bytes(layer: Layer) -> bool:
    return layer.input("weights").dtype.bits == 8


def _has_whole_rows(layer: Layer) -> bool:
    """Whether each row of weights starts on a byte."""
    weights = layer.input("weights")
    return weights.shape[-1] * weights.dtype.bits % 8 == 0


def _reaches_every_output(layer: Layer) -> bool:
    """Whether a transposed convolution's windows leave no rows or columns over at the end."""
    return all(a.outputs <= (a.inputs - 1) * a.spacing + a.taps for a in layer.options["window"])


def _channels(layer: Layer) -> int:
    return layer.output.shape[-1]


OF_SUMS = ("rounding", "clamp", "sum_bits", "bias", "late_bias", "first_scale")
OF_PRODUCTS = (*OF_SUMS, "other_input", "other_weights", "weights")
OF_WINDOWS = (*OF_PRODUCTS, "image", "padding", "padding_stays", "padding_before")
CONVOLUTION = Rule(REFERENCE, SIGNED, convolution, "double")
TRANSPOSED = Rule(REFERENCE, SIGNED, transposed, "double")

# fmt: off
RECORDS = [
    Operator("conv_2d", ("x", "weights", "bias"), [
        CONVOLUTION,
        Rule(OPTIMISED, SIGNED, convolution, "double-up", takes=_suits_ruy_ungrouped),
        Rule(XNNPACK, [INT8], convolution, "float-even", takes=_has_whole_bytes),
    ], OF_WINDOWS),
    Operator("depthwise_conv_2d", ("x", "weights", "bias"), [
        Rule(REFERENCE, SIGNED, convolution, "double", takes=_has_usual_bias),
        Rule(OPTIMISED, [INT8], convolution, "double-up", lanes=Lanes(8, _channels, CONVOLUTION)),
        Rule(XNNPACK, [INT8], convolution, "float-even", takes=_has_whole_bytes),
    ], OF_WINDOWS),
    Operator("transpose_conv", ("_", "weights", "x", "bias"), [
        Rule(MICRO, SIGNED, transposed_in_int64, "double", takes=_has_usual_bias),
        TRANSPOSED,
        Rule(OPTIMISED, SIGNED, transposed, "double-up", takes=_suits_ruy,
             lanes=Lanes(8, _channels, TRANSPOSED)),
        Rule(XNNPACK, [INT8], transposed, "float-even", takes=_reaches_every_output),
    ], OF_WINDOWS),
    Operator("fully_connected", ("x", "weights", "bias"), [
        Rule(MICRO, SIGNED, fully_connected, "double"),
        Rule(REFERENCE, SIGNED, fully_connected, "float64"),
        Rule(OPTIMISED, SIGNED, fully_connected, "double-up", takes=_needs_no_int64),
        Rule(XNNPACK, [INT8], fully_connected, "float-even", takes=_has_whole_rows),
    ], OF_PRODUCTS),
]
# fmt: on
