"""The layers that move values and change none. They take any type, since some work on shapes.

Options: `axis` is where tensors are joined or cut, and `index` is a slice as Python has it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from qtool.errors import InputError
from qtool.graph.model import Layer, Value
from qtool.graph.records import Rule, exact
from qtool.graph.shapes import integers, require_shape, require_type
from qtool.graph.step import HostStep, Step
from qtool.types.dtype import NDArray

Move = Callable[..., NDArray | Sequence[NDArray]]


def reshape(layer: Layer, rule: Rule) -> Step:
    """The new shape is the one that the model states."""
    if layer.x.size != layer.output.size:
        require_shape(layer, layer.x.shape)
    return moved(layer, lambda x: x.reshape(len(x), *layer.output.shape))


def transpose(layer: Layer, rule: Rule) -> Step:
    order = [axis_of(layer.x, axis) for axis in integers(layer.input("order"))]
    return moved(layer, lambda x: x.transpose(0, *order))


def pad(layer: Layer, rule: Rule) -> Step:
    """The padding holds the operand `fill` if there is one, and else the code of 0."""
    x, given, output = layer.x, layer.inputs.get("fill"), layer.output
    widths = integers(layer.input("widths")).reshape(len(x.shape), 2)
    require_shape(layer, tuple((x.shape + widths.sum(1)).tolist()))
    zero = output.offset if output.offsets.size else 0
    fill = given.constant().values().item() if given else zero
    inside = [slice(first, first + n) for first, n in zip(widths[:, 0], x.shape, strict=True)]

    def compute(x: NDArray) -> NDArray:
        result = np.full((len(x), *output.shape), fill, x.dtype)
        result[:, *inside] = x
        return result

    return moved(layer, compute)


def join(layer: Layer, rule: Rule, how: Callable[..., NDArray] = np.concatenate) -> Step:
    """Concatenate all operands, or stack them along a new axis."""
    parts, output = list(layer.inputs.values()), layer.output
    axis = axis_of(output, layer.options.get("axis", 0))
    if "activation" in layer.options:
        raise InputError("qtool lacks it with a fused activation")
    if output.scales.size and any(
        (p.scale, p.offset) != (output.scale, output.offset) for p in parts
    ):
        raise InputError("qtool lacks it for inputs whose scale or offset is not the output's")

    def compute(*arrays: NDArray) -> NDArray:
        count = max(map(len, arrays))
        return how([np.broadcast_to(x, (count, *x.shape[1:])) for x in arrays], axis)

    return moved(layer, compute, parts)


def split(layer: Layer, rule: Rule) -> Step:
    """The outputs' shapes say how long each part is."""
    axis = axis_of(layer.x, integers(layer.input("axis")).item())
    stops = np.cumsum([output.shape[axis - 1] for output in layer.outputs])
    return moved(layer, lambda x: np.split(x, stops[:-1], axis))


def unpack(layer: Layer, rule: Rule) -> Step:
    axis = axis_of(layer.x, layer.options.get("axis", 0))
    return moved(layer, lambda x: list(np.moveaxis(x, axis, 0)))


def sliced(layer: Layer, rule: Rule) -> Step:
    return moved(layer, lambda x: x[:, *layer.options["index"]])


def shape(layer: Layer, rule: Rule) -> Step:
    lengths = np.array([layer.x.shape])
    require_shape(layer, lengths.shape[1:])
    return HostStep(layer, (), lambda: lengths)


def axis_of(value: Value, axis: int) -> int:
    """Return where an axis of this tensor lies in its array, whose first axis counts examples."""
    return 1 + normalize_axis_index(axis, len(value.shape))


def moved(layer: Layer, function: Move, reads: Sequence[Value] = ()) -> Step:
    """Make a step that reads `x`, or `reads`. A run on no examples shows whether the shapes fit."""
    reads = reads or [layer.x]
    require_type(layer, *reads)
    trial = function(*(np.empty((0, *value.shape), value.dtype.storage) for value in reads))
    arrays = [trial] if isinstance(trial, np.ndarray) else trial
    for output, array in zip(layer.outputs, arrays, strict=True):
        require_shape(layer, array.shape[1:], output)
    return HostStep(layer, tuple(reads), function)


RECORDS = [
    exact("reshape", ("x", "_"), reshape),
    exact("squeeze", ["x"], reshape),
    exact("expand_dims", ("x", "_"), reshape),
    exact("read_variable", ["x"], reshape),
    exact("pad", ("x", "widths", "fill"), pad, mistakes=["padding"]),
    exact("padv2", ("x", "widths", "fill"), pad),
    exact("transpose", ("x", "order"), transpose),
    exact("concatenation", ["x"], join),
    exact("pack", ["x"], partial(join, how=np.stack)),
    exact("split", ("axis", "x"), split),
    exact("split_v", ("x", "_", "axis"), split),
    exact("unpack", ["x"], unpack),
    exact("slice", ("x", "begin", "size"), sliced),
    exact("strided_slice", ("x", "begin", "end", "strides"), sliced),
    exact("shape", ["x"], shape),
]
