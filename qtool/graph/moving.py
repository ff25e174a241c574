"""The layers that move values and change none. They take any type, since some work on shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from qtool.errors import InputError
from qtool.formats.tflite_model import Layer, Value
from qtool.graph.step import HostStep, Step, integers, require_shape, require_type
from qtool.types.dtype import NDArray


def reshape(layer: Layer, rule: str) -> Step:
    """Reshape, squeeze and expand_dims. The new shape is the one that the model states."""
    if layer.input(0).size != layer.output.size:
        require_shape(layer, layer.input(0).shape)
    return _moved(layer, [layer.input(0)], lambda x: x.reshape(len(x), *layer.output.shape))


def transpose(layer: Layer, rule: str) -> Step:
    x = layer.input(0)
    order = [1 + normalize_axis_index(axis, len(x.shape)) for axis in integers(layer.input(1))]
    return _moved(layer, [x], lambda x: x.transpose(0, *order))


def pad(layer: Layer, rule: str) -> Step:
    """Pad and padv2. The padding holds the third input if there is one, and else the code of 0."""
    x, given, output = layer.input(0), layer.optional(2), layer.output
    widths = integers(layer.input(1)).reshape(len(x.shape), 2)
    require_shape(layer, tuple((x.shape + widths.sum(1)).tolist()))
    zero = output.offset if output.offsets.size else 0
    fill = given.constant().values().item() if given else zero
    inside = [slice(first, first + n) for first, n in zip(widths[:, 0], x.shape, strict=True)]

    def compute(x: NDArray) -> NDArray:
        result = np.full((len(x), *output.shape), fill, x.dtype)
        result[:, *inside] = x
        return result

    return _moved(layer, [x], compute)


def concatenation(layer: Layer, rule: str) -> Step:
    """Concatenation, and pack, which joins its inputs along a new axis."""
    parts, output = [layer.input(i) for i in range(len(layer.inputs))], layer.output
    axis = 1 + normalize_axis_index(layer.options.get("axis", 0), len(output.shape))
    if layer.options.get("fused_activation_function", "none") != "none":
        raise InputError("qtool lacks it with a fused activation")
    if output.scales.size and any(
        (p.scale, p.offset) != (output.scale, output.offset) for p in parts
    ):
        raise InputError("qtool lacks it for inputs whose scale or offset is not the output's")

    def compute(*arrays: NDArray) -> NDArray:
        count = max(map(len, arrays))
        whole = [np.broadcast_to(x, (count, *x.shape[1:])) for x in arrays]
        return np.stack(whole, axis) if layer.operator == "pack" else np.concatenate(whole, axis)

    return _moved(layer, parts, compute)


def plain_slice(layer: Layer, rule: str) -> Step:
    firsts, lengths = (integers(layer.input(i)).tolist() for i in (1, 2))
    index = [slice(i, None if n == -1 else i + n) for i, n in zip(firsts, lengths, strict=True)]
    return _moved(layer, [layer.input(0)], lambda x: x[:, *index])


def strided_slice(layer: Layer, rule: str) -> Step:
    """A slice as Python has it. Each mask has one bit for each index."""
    index: list[object] = []
    bounds = zip(*(integers(layer.input(i)).tolist() for i in (1, 2, 3)), strict=True)
    for bit, (first, stop, stride) in enumerate(bounds):
        masks = {name for name, mask in layer.options.items() if "mask" in name and mask >> bit & 1}
        stop += first if layer.options.get("offset") else 0
        if "ellipsis_mask" in masks:
            index.append(...)
        elif "new_axis_mask" in masks:
            index.append(None)
        elif "shrink_axis_mask" in masks:
            index.append(0 if "begin_mask" in masks else first)
        else:
            ends = None if "begin_mask" in masks else first, None if "end_mask" in masks else stop
            index.append(slice(*ends, stride))
    return _moved(layer, [layer.input(0)], lambda x: x[:, *index])


def shape(layer: Layer, rule: str) -> Step:
    lengths = np.array([layer.input(0).shape])
    require_shape(layer, lengths.shape[1:])
    return HostStep(layer, (), lambda: lengths)


def _moved(layer: Layer, reads: Sequence[Value], function: Callable[..., NDArray]) -> Step:
    """A run on no inputs at all shows whether the shapes fit."""
    require_type(layer, *reads)
    trial = function(*(np.empty((0, *value.shape), value.dtype.storage) for value in reads))
    require_shape(layer, trial.shape[1:])
    return HostStep(layer, tuple(reads), function)
