"""The layers that pick values by other values, or that give indices.

Options of gather: `axis` is the one that is indexed, and `batch_dims` counts those before it that
the indices share.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from qtool.errors import InputError
from qtool.graph.model import Layer
from qtool.graph.operators.moving import axis_of
from qtool.graph.operators.pairs import aligned
from qtool.graph.records import Rule, exact
from qtool.graph.shapes import integers, require_shape, require_type
from qtool.graph.step import HostStep, Step
from qtool.types.dtype import NDArray


def gather(layer: Layer, rule: Rule) -> Step:
    x, indices = layer.x, layer.input("indices")
    axis, shared = axis_of(x, layer.options.get("axis", 0)) - 1, layer.options.get("batch_dims", 0)
    shared += len(indices.shape) if shared < 0 else 0
    require_shape(layer, (*x.shape[:axis], *indices.shape[shared:], *x.shape[axis + 1 :]))

    def pick(x: NDArray, indices: NDArray) -> NDArray:
        _require_within(layer, indices, x.shape[axis])
        batches = np.ndindex(x.shape[:shared])
        return np.array([np.take(x[batch], indices[batch], axis - shared) for batch in batches])

    return _for_each_example(layer, pick, "x", "indices")


def gather_nd(layer: Layer, rule: Rule) -> Step:
    """Pick slices. The indices' last axis holds coordinates along the input's first axes."""
    *outer, depth = layer.input("indices").shape
    require_shape(layer, (*outer, *layer.x.shape[depth:]))

    def pick(x: NDArray, indices: NDArray) -> NDArray:
        _require_within(layer, indices, x.shape[:depth])
        return np.asarray(x[*np.moveaxis(indices, -1, 0)])

    return _for_each_example(layer, pick, "x", "indices")


def update_slice(layer: Layer, rule: Rule) -> Step:
    """Overwrite a part of the input, whose corner is moved so far that the update fits."""
    require_shape(layer, layer.x.shape)
    room = np.subtract(layer.x.shape, layer.input("update").shape)
    if room.min(initial=0) < 0 or layer.input("indices").size != room.size:
        raise InputError("its update does not fit its input")

    def updated(x: NDArray, update: NDArray, corner: NDArray) -> NDArray:
        result, first = x.copy(), np.clip(corner.ravel(), 0, room)
        result[*map(slice, first, first + update.shape)] = update
        return result

    return _for_each_example(layer, updated, "x", "update", "indices")


def select(layer: Layer, rule: Rule) -> Step:
    reads = layer.input("condition"), layer.x, layer.input("y")
    require_type(layer, *reads[1:])
    require_shape(layer, np.broadcast_shapes(*(value.shape for value in reads)))

    def compute(*arrays: NDArray) -> NDArray:
        condition, x, y = aligned(layer.output.shape, arrays)
        return np.where(condition, x, y)

    return HostStep(layer, reads, compute)


def position(layer: Layer, rule: Rule, find: Callable[..., NDArray]) -> Step:
    """Give the first index of the largest or the smallest value along an axis."""
    axis, shape = axis_of(layer.x, integers(layer.input("axis")).item()), layer.x.shape
    require_shape(layer, shape[: axis - 1] + shape[axis:])
    return HostStep(layer, (layer.x,), lambda x: find(x, axis))


def _for_each_example(layer: Layer, function: Callable[..., NDArray], *operands: str) -> Step:
    require_type(layer, layer.x)
    if not layer.input("indices").dtype.is_integer:
        raise InputError(f"its indices are {layer.input('indices').dtype}")

    def compute(*arrays: NDArray) -> NDArray:
        examples = range(max(map(len, arrays)))
        return np.stack([function(*(x[min(i, len(x) - 1)] for x in arrays)) for i in examples])

    return HostStep(layer, tuple(map(layer.input, operands)), compute)


def _require_within(layer: Layer, indices: NDArray, lengths: int | tuple[int, ...]) -> None:
    if (outside := indices[(indices < 0) | (indices >= lengths)]).size:
        raise InputError(f"{layer.name} gets the index {outside[0]}, which is out of range")


RECORDS = [
    exact("gather", ("x", "indices"), gather),
    exact("embedding_lookup", ("indices", "x"), gather),
    exact("gather_nd", ("x", "indices"), gather_nd),
    exact("dynamic_update_slice", ("x", "update", "indices"), update_slice),
    exact("select_v2", ("condition", "x", "y"), select),
    exact("arg_max", ("x", "axis"), partial(position, find=np.argmax)),
    exact("arg_min", ("x", "axis"), partial(position, find=np.argmin)),
]
