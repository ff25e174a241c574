"""The layers that move values and change none. They take any type, since some work on shapes.

Options: `axis` is where tensors are joined or cut, and `index` is a slice as Python has it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from qtool.errors import InputError
from qtool.graph.codes import away, clamped, looked_up
from qtool.graph.model import Layer, Value
from qtool.graph.operators.pairs import aligned
from qtool.graph.records import Rule, exact
from qtool.graph.shapes import image_shape, integers, require_shape, require_type
from qtool.graph.step import HostStep, Step
from qtool.types.dtype import NDArray, Shape
from qtool.types.table import UINT8

Move = Callable[..., NDArray | Sequence[NDArray]]


def reshape(layer: Layer, rule: Rule) -> Step:
    """Give the values the shape that the model states for the output."""
    if layer.x.size != layer.output.size:
        require_shape(layer, layer.x.shape)
    return moved(layer, lambda x: x.reshape(len(x), *layer.output.shape))


def transpose(layer: Layer, rule: Rule) -> Step:
    order = [axis_of(layer.x, axis) for axis in integers(layer.input("order"))]
    return moved(layer, lambda x: x.transpose(0, *order))


def pad(layer: Layer, rule: Rule) -> Step:
    """Pad with the operand `fill` if there is one, and else with the code of 0."""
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
    tables = [_rescaling(part, output) if how is np.concatenate else None for part in parts]

    def compute(*arrays: NDArray) -> NDArray:
        count, pairs = max(map(len, arrays)), zip(arrays, tables, strict=True)
        scaled = (x if table is None else looked_up(table, x) for x, table in pairs)
        return how([np.broadcast_to(x, (count, *x.shape[1:])) for x in scaled], axis)

    return moved(layer, compute, parts)


def _rescaling(part: Value, output: Value) -> NDArray | None:
    """Return the table that brings uint8 codes to the output's scale. Other types are copied."""
    if not (part.dtype is UINT8 and part.scales.size and output.scales.size):
        return None
    if (part.scale, part.offset) == (output.scale, output.offset):
        return None
    ratio = part.scale * (1 / output.scale)
    steps = away(np.arange(256, dtype=np.float32) * ratio + -part.offset * ratio)
    return clamped(steps + output.offset, output)


def split(layer: Layer, rule: Rule) -> Step:
    """Cut the input into parts as long as the outputs' shapes say."""
    axis = axis_of(layer.x, integers(layer.input("axis")).item())
    stops = np.cumsum([output.shape[axis - 1] for output in layer.outputs])
    return moved(layer, lambda x: np.split(x, stops[:-1], axis))


def unpack(layer: Layer, rule: Rule) -> Step:
    axis = axis_of(layer.x, layer.options.get("axis", 0))
    return moved(layer, lambda x: list(np.moveaxis(x, axis, 0)))


def sliced(layer: Layer, rule: Rule) -> Step:
    return moved(layer, lambda x: x[:, *layer.options["index"]])


def mirror_pad(layer: Layer, rule: Rule) -> Step:
    """Option: `mode` is 1 if the values at the edge are repeated."""
    widths = integers(layer.input("widths")).reshape(len(layer.x.shape), 2)
    require_shape(layer, tuple((layer.x.shape + widths.sum(1)).tolist()))
    mode: Literal["symmetric", "reflect"] = "symmetric" if layer.options.get("mode") else "reflect"
    return moved(layer, lambda x: np.pad(x, [(0, 0), *widths], mode))


def tile(layer: Layer, rule: Rule) -> Step:
    """Repeat the input as often as the output's shape says."""
    counts = np.floor_divide(layer.output.shape, layer.x.shape).tolist()
    return moved(layer, lambda x: np.tile(x, (1, *counts)))


def broadcast(layer: Layer, rule: Rule) -> Step:
    shape = layer.output.shape
    return moved(layer, lambda x: np.broadcast_to(aligned(shape, (x,))[0], (len(x), *shape)))


def reverse(layer: Layer, rule: Rule) -> Step:
    axes = tuple(axis_of(layer.x, axis) for axis in integers(layer.input("axes")).ravel())
    return moved(layer, lambda x: np.flip(x, axes))


def space_to_depth(layer: Layer, rule: Rule) -> Step:
    """Option: squares of `block_size` pixels each way become one pixel."""
    (images, height, width, channels), n = image_shape(layer.x), layer.options["block_size"]
    blocks = images, height // n, n, width // n, n, channels
    return _regrouped(layer, blocks, (images, height // n, width // n, n * n * channels))


def depth_to_space(layer: Layer, rule: Rule) -> Step:
    (images, height, width, channels), n = image_shape(layer.x), layer.options["block_size"]
    blocks = images, height, width, n, n, channels // n**2
    return _regrouped(layer, blocks, (images, height * n, width * n, channels // n**2))


def _regrouped(layer: Layer, blocks: Shape, shape: Shape) -> Step:
    if math.prod(blocks) != layer.x.size:
        raise InputError(f"its blocks do not fit {list(layer.x.shape)}")
    return moved(layer, lambda x: x.reshape(-1, *blocks).swapaxes(3, 4).reshape(-1, *shape))


def space_to_batch(layer: Layer, rule: Rule) -> Step:
    """Pad the images, and make a new one of the pixels at each place within a block."""
    widths, places = _blocks(layer)
    zero = layer.output.offset if layer.output.offsets.size else 0

    def compute(x: NDArray) -> NDArray:
        whole = np.pad(x, [(0, 0), (0, 0), *widths, (0, 0)], constant_values=zero)
        return np.concatenate([whole[:, :, *place] for place in places], 1)

    return moved(layer, compute)


def batch_to_space(layer: Layer, rule: Rule) -> Step:
    """Interleave the images' pixels, and crop the result."""
    (widths, places), (images, *lengths, channels) = _blocks(layer), layer.x.shape
    lengths = [n * part.step for n, part in zip(lengths, places[0], strict=True)]
    kept = [slice(first, n - last) for n, (first, last) in zip(lengths, widths, strict=True)]

    def compute(x: NDArray) -> NDArray:
        whole = np.empty((len(x), images // len(places), *lengths, channels), x.dtype)
        for place, part in zip(places, np.split(x, len(places), 1), strict=True):
            whole[:, :, *place] = part
        return whole[:, :, *kept]

    return moved(layer, compute)


def _blocks(layer: Layer) -> tuple[NDArray, list[list[slice]]]:
    """Return the padding or cropping, and the pixels that lie at each place within a block."""
    block = integers(layer.input("block")).tolist()
    if math.prod(block) > max(layer.x.shape[0], layer.output.shape[0]):
        raise InputError(f"its blocks of {block} do not fit its batch")
    places = [list(map(slice, place, [None] * len(block), block)) for place in np.ndindex(*block)]
    return integers(layer.input("widths")).reshape(len(block), 2), places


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
    exact("mirror_pad", ("x", "widths"), mirror_pad),
    exact("tile", ("x", "_"), tile),
    exact("broadcast_to", ("x", "_"), broadcast),
    exact("fill", ("_", "x"), broadcast),
    exact("reverse_v2", ("x", "axes"), reverse),
    exact("space_to_depth", ["x"], space_to_depth),
    exact("depth_to_space", ["x"], depth_to_space),
    exact("space_to_batch_nd", ("x", "block", "widths"), space_to_batch),
    exact("batch_to_space_nd", ("x", "block", "widths"), batch_to_space),
]
