"""Which of a runtime's kernels gets a layer. Fast kernels pass some on to slower ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from qtool.formats.tflite_model import Layer, Value
from qtool.graph.step import power_of_two
from qtool.ops.runtimes import Runtime
from qtool.types.table import INT4, INT16, INT32


class Lanes(NamedTuple):
    """A vector kernel takes each run of results `count` at a time. Another rule gives the rest."""

    count: int  # type: ignore[assignment]
    run: Callable[[Layer], int]
    rest: str


class Choice(NamedTuple):
    rule: str
    lanes: Lanes | None


def activations_of(layer: Layer) -> Value:
    """The tensor whose type says whether this is an 8-bit or a 16-bit layer."""
    if _kind(layer) == "quantize":
        return layer.output
    return layer.input(2 if layer.operator == "transpose_conv" else 0)


def choose(layer: Layer, runtime: Runtime) -> Choice | None:
    """The runtime's rule for this layer, if qtool knows one."""
    is_wide, kind = activations_of(layer).dtype is INT16, _kind(layer)
    for kernels in runtime.layers:
        rule, key = (kernels.int16 if is_wide else kernels.int8).get(kind), (kernels.name, kind)
        with np.errstate(all="ignore"):
            if rule and (key not in CONDITIONS or CONDITIONS[key](layer)):
                return Choice(rule, LANES.get(key))
    return None


def _kind(layer: Layer) -> str:
    is_on_codes = layer.operator == "quantize" and layer.input(0).dtype.is_integer
    return "requantize" if is_on_codes else layer.operator


def _sums_as_usual(layer: Layer) -> bool:
    """Whether int8 is summed in int32, or int16 in int64."""
    return not (layer.output.dtype is INT16 and _sums_in_int32(layer))


def _sums_in_int32(layer: Layer) -> bool:
    bias = layer.optional(3 if layer.operator == "transpose_conv" else 2)
    return layer.output.dtype is not INT16 or bool(bias and bias.dtype is INT32)


def _is_ungrouped(layer: Layer) -> bool:
    return layer.input(0).shape[-1:] == layer.input(1).shape[-1:]


def _has_whole_bytes(layer: Layer) -> bool:
    return layer.input(1).dtype is not INT4


def _reaches_every_output(layer: Layer) -> bool:
    """Whether a transposed convolution's windows leave no rows or columns over at the end."""
    taps, inputs, outputs = layer.input(1).shape, layer.input(2).shape, layer.output.shape
    strides = layer.options.get("stride_h", 1), layer.options.get("stride_w", 1)
    return all(outputs[i] <= (inputs[i] - 1) * strides[i - 1] + taps[i] for i in (1, 2))


def _ratio(layer: Layer, position: int = 0) -> np.float32:
    return layer.input(position).scale / layer.output.scale


def _in_256ths(ratio: np.float32) -> bool:
    return bool(2**-8 <= abs(ratio) <= 2**7)


def _adds_in_one_shift(layer: Layer) -> bool:
    return all(2**-10 <= _ratio(layer, i) < 2**8 for i in (0, 1))


def _adds_powers_of_two(layer: Layer) -> bool:
    values = layer.input(0), layer.input(1), layer.output
    wanted = layer.options.get("pot_scale_int16", False)
    return wanted and all(power_of_two(value.scale) is not None for value in values)


def _averages_images(layer: Layer) -> bool:
    axes = sorted(layer.input(1).constant().values().ravel().tolist())
    return (
        bool(layer.options.get("keep_dims")) and len(layer.input(0).shape) == 4 and axes == [1, 2]
    )


def _shared_run(layer: Layer) -> int:
    """How many values at the end of both inputs' shapes are not broadcast."""
    pairs = zip(layer.input(0).shape[::-1], layer.input(1).shape[::-1], strict=False)
    return math.prod(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _channels(layer: Layer) -> int:
    return layer.output.shape[-1]


def _everything(layer: Layer) -> int:
    return layer.output.size


# By the name of a set of kernels and the operator: whether it takes a layer.
CONDITIONS: dict[tuple[str, str], Callable[[Layer], bool]] = {
    ("micro", "depthwise_conv_2d"): _sums_as_usual,
    ("micro", "transpose_conv"): _sums_as_usual,
    ("reference", "depthwise_conv_2d"): _sums_as_usual,
    ("powers-of-two", "add"): _adds_powers_of_two,
    ("powers-of-two", "sub"): _adds_powers_of_two,
    ("optimised", "conv_2d"): lambda layer: _sums_in_int32(layer) and _is_ungrouped(layer),
    ("optimised", "transpose_conv"): _sums_in_int32,
    ("optimised", "fully_connected"): lambda layer: _sums_in_int32(layer) or not layer.optional(2),
    ("optimised", "add"): lambda layer: (
        layer.output.dtype is not INT16 or layer.input(0).shape == layer.input(1).shape
    ),
    ("optimised", "mean"): _averages_images,
    ("optimised", "logistic"): lambda layer: power_of_two(layer.input(0).scale) == -12,
    ("optimised", "tanh"): lambda layer: power_of_two(layer.input(0).scale) in (-12, -11),
    ("optimised", "requantize"): lambda layer: (
        layer.input(0).dtype.bits == layer.output.dtype.bits == 8
    ),
    ("xnnpack", "conv_2d"): _has_whole_bytes,
    ("xnnpack", "depthwise_conv_2d"): _has_whole_bytes,
    ("xnnpack", "transpose_conv"): _reaches_every_output,
    ("xnnpack", "fully_connected"): lambda layer: (
        _has_whole_bytes(layer) or layer.input(1).shape[-1] % 2 == 0
    ),
    ("xnnpack", "add"): _adds_in_one_shift,
    ("xnnpack", "sub"): _adds_in_one_shift,
    ("xnnpack", "mul"): lambda layer: bool(
        2**-16 <= layer.input(0).scale * layer.input(1).scale / layer.output.scale < 2**8
    ),
    ("xnnpack", "leaky_relu"): lambda layer: (
        _in_256ths(_ratio(layer)) and _in_256ths(_ratio(layer) * layer.options.get("alpha", 0))
    ),
    ("xnnpack", "requantize"): lambda layer: (
        layer.input(0).dtype is layer.output.dtype and _in_256ths(_ratio(layer))
    ),
}
LANES = {
    ("optimised", "depthwise_conv_2d"): Lanes(8, _channels, "double"),
    ("optimised", "transpose_conv"): Lanes(8, _channels, "double"),
    ("optimised", "add"): Lanes(16, _shared_run, "double"),
    ("optimised", "mean"): Lanes(16, _channels, "biased"),
    ("optimised", "requantize"): Lanes(16, _everything, "double"),
    ("optimised", "quantize"): Lanes(8, _everything, "float64"),
    ("optimised", "dequantize"): Lanes(8, _everything, "exact"),
}
