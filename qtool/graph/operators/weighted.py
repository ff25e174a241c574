"""The layers that have weights. Each is a `Convolution`, which the device runs.

Options: `weight_axes` is the order that turns the stored weights into [filters, down, across,
depth] or [filters, depth]. `accumulator` is "int32" or "int64", for int16 layers without a bias.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from qtool.errors import InputError
from qtool.graph.codes import Numbers, activation_limits, multiplier_of
from qtool.graph.model import Layer
from qtool.graph.records import (
    BYTES,
    CMSIS_NN,
    CODES,
    MICRO,
    MICRO_2026_09,
    OPTIMISED,
    REFERENCE,
    REFERENCE_2_3,
    SIGNED,
    TOSA,
    XNNPACK,
    Lanes,
    Operator,
    Rule,
    not_copied,
    older,
)
from qtool.graph.shapes import (
    channels_of,
    has_activation,
    image_shape,
    require_shape,
    require_type,
    size_of,
)
from qtool.graph.step import Step, WeightedStep
from qtool.ops.convolution import Axis, Convolution
from qtool.ops.gemm import FAMILIES, WIDE_SHIFTS, Stage, Variant, WideStage, fixed_points
from qtool.types.dtype import DType, NDArray
from qtool.types.table import INT2, INT4, INT8, INT16, INT32, INT64, UINT8


def convolution(layer: Layer, rule: Rule, precision: type = np.float64) -> Step:
    """Convolve. A filter sees as many channels as it is deep, so depthwise ones are groups."""
    return _windowed(layer, rule, precision, _weights(layer, rank=4))


def transposed(layer: Layer, rule: Rule, precision: type = np.float64) -> Step:
    """Run an ordinary convolution, with the weights turned round, on inputs that lie apart."""
    weights, channels = _weights(layer, rank=4), layer.x.shape[-1]
    if channels != weights.shape[3]:
        raise InputError(f"its input has {channels} channels, and its weights {weights.shape[3]}")
    return _windowed(layer, rule, precision, weights[:, ::-1, ::-1])


def summing_in(layer: Layer, rule: Rule, make: Callable[..., Step], accumulator: DType) -> Step:
    """Return a convolution that sums in this type where it has no bias, whatever it asks for."""
    other = replace(layer, options={**layer.options, "accumulator": accumulator.name})
    return replace(make(other, rule), layer=layer)


def fully_connected(layer: Layer, rule: Rule, precision: type = np.float64) -> Step:
    """Run a convolution in which each row of the input is an image of one pixel."""
    x, weights = layer.x, _weights(layer, rank=2)
    filters, depth = weights.shape
    if x.size % depth:
        raise InputError(f"its input is {list(x.shape)}, and its weights take rows of {depth}")
    if layer.output.shape[-1:] != (filters,) or layer.output.size != x.size // depth * filters:
        require_shape(layer, (x.size // depth, filters))
    stage = _stage(layer, rule, precision, filters)
    return _step(layer, stage, weights[:, None, None], 1, Axis(1, 1), Axis(1, 1))


def _windowed(layer: Layer, rule: Rule, precision: type, weights: NDArray) -> Step:
    images, _, _, channels = image_shape(layer.x)
    (filters, _, _, depth), (down, across) = weights.shape, layer.options["window"]
    if channels % depth or filters % (channels // depth):
        raise InputError(f"{filters} filters of {depth} channels do not fit {channels} channels")
    require_shape(layer, (images, down.outputs, across.outputs, filters))
    stage = _stage(layer, rule, precision, filters)
    return _step(layer, stage, weights, channels // depth, down, across)


def _weights(layer: Layer, rank: int) -> NDArray:
    """Return the weights less their offset: int8, or int16 if they may need nine bits."""
    weights, axes = layer.input("weights"), layer.options.get("weight_axes", range(rank))
    if weights.dtype not in (*BYTES, INT4, INT2):
        raise InputError(f"qtool lacks it with {weights.dtype} weights")
    if len(weights.shape) != rank or weights.axis not in (None, axes[0]):
        raise InputError(f"its weights are {list(weights.shape)}, with scales on {weights.axis}")
    if not (weights.scales.size and (weights.scales >= 0).all()):
        raise InputError("its weights lack scales, or have one below 0")
    codes = weights.constant().values().transpose(axes)
    if weights.dtype is UINT8 or weights.offsets.any():
        return np.asarray(codes.T - weights.offsets.astype(np.int16)).T
    return codes.astype(np.int8, copy=False)


def _step(
    layer: Layer, stage: Stage, weights: NDArray, groups: int, down: Axis, across: Axis
) -> Step:
    x, weights = layer.x, np.ascontiguousarray(weights)
    require_type(layer, x)
    is_narrow = weights.dtype == np.int8 and x.dtype is INT8
    source = INT8 if is_narrow else INT16  # its kernels take nine bits, and so uint8 too
    op = Convolution(source, x.offset, x.offset, weights, groups, down, across, stage.source, stage)
    numbers: Numbers = {"bias": stage.bias, "multiplier": stage.multiplier}
    if stage.variant not in FAMILIES["float"]:
        numbers["shift"] = stage.shift
    return WeightedStep(layer, (x,), op, numbers=numbers | {"clamp": [stage.lowest, stage.highest]})


def _stage(layer: Layer, rule: Rule, precision: type, filters: int) -> Stage:
    """Make a layer's output stage. The input's and the weights' scales multiply in `precision`."""
    x, bias, output = layer.x, layer.inputs.get("bias"), layer.output
    sums = INT32 if _sums_in_int32(layer) or rule.libraries is OPTIMISED else INT64
    if bias and (bias.dtype not in (sums, INT16) or bias.size != filters):
        raise InputError(f"its bias is {bias.size} of {bias.dtype}, and not {filters} of {sums}")
    biases = (bias.constant().values().ravel() if bias else np.zeros(filters)).astype(sums.storage)
    variant, scales = cast(Variant, rule.rounding), layer.input("weights").scales
    if variant == "float-even":
        real = x.scale * scales / output.scale
    else:
        real = (precision(x.scale) * scales).astype(np.float64) / output.scale
    real = np.broadcast_to(real, filters).copy()
    multiplier_of(np.abs(real).max())  # it refuses scales that are too far apart
    multiplier, shift = fixed_points(real)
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
    """Return whether an int16 layer has no int32 bias, which some kernels misread."""
    return not (layer.x.dtype is INT16 and "bias" in layer.inputs and _sums_in_int32(layer))


def _has_unstated_bias(layer: Layer) -> bool:
    return not _has_usual_bias(layer) and layer.options.get("accumulator") != INT32.name


def _has_uint8(layer: Layer) -> bool:
    return layer.x.dtype is UINT8


def _has_one_scale(layer: Layer) -> bool:
    return layer.input("weights").scales.size == 1


def _suits_ruy(layer: Layer) -> bool:
    """Return whether LiteRT's matrix library takes it, which sums in int32."""
    return _sums_in_int32(layer) and not _is_asymmetric_int16(layer)


def _is_asymmetric_int16(layer: Layer) -> bool:
    return layer.x.dtype is INT16 and bool(layer.x.offset or layer.output.offset)


def _suits_ruy_ungrouped(layer: Layer) -> bool:
    return _suits_ruy(layer) and not _is_grouped(layer)


def _is_grouped(layer: Layer) -> bool:
    return layer.x.shape[-1:] != layer.input("weights").shape[-1:]


def _is_grouped_and_not_int8(layer: Layer) -> bool:
    return _is_grouped(layer) and not (layer.x.dtype is INT8 and _has_whole_bytes(layer))


def _needs_no_int64(layer: Layer) -> bool:
    asks_for_it = "bias" in layer.inputs or layer.options.get("accumulator") == INT64.name
    return _suits_ruy(layer) or not (asks_for_it or _is_asymmetric_int16(layer))


def _has_whole_bytes(layer: Layer) -> bool:
    return layer.input("weights").dtype.bits == 8


def _has_whole_rows(layer: Layer) -> bool:
    """Return whether each row of weights starts on a byte."""
    weights = layer.input("weights")
    return weights.shape[-1] * weights.dtype.bits % 8 == 0


def _reaches_every_output(layer: Layer) -> bool:
    """Return whether a transposed convolution's windows reach its last rows and columns."""
    return all(a.outputs <= (a.inputs - 1) * a.spacing + a.taps for a in layer.options["window"])


def _has_uneven_overlaps(layer: Layer) -> bool:
    """Return whether int8 windows have unequal strides, gaps, or both strides and padding."""
    down, across = axes = layer.options["window"]
    is_uneven = any(a.spacing > 1 and (a.taps < a.spacing or a.before < a.taps - 1) for a in axes)
    return layer.x.dtype is INT8 and (is_uneven or down.spacing != across.spacing)


def _wrong_in_cmsis_nn(what: str, takes: Callable[[Layer], bool]) -> Rule:
    return not_copied(CMSIS_NN, SIGNED, f"CMSIS-NN gives wrong values with {what}", takes)


OF_SUMS = ("rounding", "clamp", "sum_bits", "bias", "late_bias", "first_scale")
OF_PRODUCTS = (*OF_SUMS, "other_input", "other_weights", "weights")
OF_WINDOWS = (*OF_PRODUCTS, "image", "padding", "padding_stays", "padding_before")
CONVOLUTION = Rule(REFERENCE | TOSA, CODES, convolution, "double")
TRANSPOSED = Rule(REFERENCE | TOSA, CODES, transposed, "double")
DENSE = Rule(MICRO | TOSA, SIGNED, fully_connected, "double")
OLDER_DENSE = older(DENSE, MICRO_2026_09, _has_one_scale)
MISREAD = not_copied(REFERENCE_2_3, [INT16], "it reads an int32 bias as int64", _has_unstated_bias)

# fmt: off
RECORDS = [
    Operator("conv_2d", ("x", "weights", "bias"), [
        _wrong_in_cmsis_nn("groups of int16 or int4", _is_grouped_and_not_int8),
        Rule(CMSIS_NN, [INT16], partial(summing_in, make=convolution, accumulator=INT32), "double"),
        CONVOLUTION,
        older(CONVOLUTION, REFERENCE_2_3, _has_uint8),
        MISREAD,
        Rule(OPTIMISED, CODES, convolution, "double-up", takes=_suits_ruy_ungrouped),
        Rule(XNNPACK, BYTES, convolution, "float-even", takes=_has_whole_bytes),
    ], OF_WINDOWS),
    Operator("depthwise_conv_2d", ("x", "weights", "bias"), [
        _wrong_in_cmsis_nn("int4 weights", lambda layer: not _has_whole_bytes(layer)),
        Rule(REFERENCE | TOSA, CODES, convolution, "double", takes=_has_usual_bias),
        older(CONVOLUTION, REFERENCE_2_3, _has_uint8),
        Rule(OPTIMISED, [INT8], convolution, "double-up", lanes=Lanes(8, channels_of, CONVOLUTION)),
        Rule(XNNPACK, BYTES, convolution, "float-even", takes=_has_whole_bytes),
    ], OF_WINDOWS),
    Operator("transpose_conv", ("_", "weights", "x", "bias"), [
        _wrong_in_cmsis_nn("a fused activation", has_activation),
        _wrong_in_cmsis_nn("such strides and padding", _has_uneven_overlaps),
        Rule(MICRO, SIGNED, partial(summing_in, make=transposed, accumulator=INT64), "double",
             takes=_has_usual_bias),
        TRANSPOSED,
        older(TRANSPOSED, REFERENCE_2_3, _has_uint8),
        MISREAD,
        Rule(OPTIMISED, SIGNED, transposed, "double-up", takes=_suits_ruy,
             lanes=Lanes(8, channels_of, TRANSPOSED)),
        Rule(OPTIMISED, [UINT8], transposed, "double-up", lanes=Lanes(16, size_of, TRANSPOSED)),
        Rule(XNNPACK, BYTES, transposed, "float-even", takes=_reaches_every_output),
    ], OF_WINDOWS),
    Operator("fully_connected", ("x", "weights", "bias"), [
        _wrong_in_cmsis_nn("an int32 bias for int16", lambda layer: not _has_usual_bias(layer)),
        Rule(CMSIS_NN, [INT16], partial(summing_in, make=OLDER_DENSE.make, accumulator=INT64),
             "double", name=OLDER_DENSE.name, takes=_has_one_scale),
        DENSE,
        OLDER_DENSE,
        Rule(REFERENCE, CODES, fully_connected, "float64"),
        Rule(OPTIMISED, CODES, fully_connected, "double-up", takes=_needs_no_int64),
        Rule(XNNPACK, BYTES, fully_connected, "float-even", takes=_has_whole_rows),
    ], OF_PRODUCTS),
]
# fmt: on
