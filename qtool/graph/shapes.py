"""Checks of a layer's shapes and types, which refuse it with the reason."""

from __future__ import annotations

import numpy as np

from qtool.errors import InputError
from qtool.graph.model import Layer, Value
from qtool.types.dtype import NDArray, Shape


def image_shape(value: Value) -> Shape:
    if len(value.shape) != 4:
        raise InputError(f"{value.name!r} is {list(value.shape)}, and needs four dimensions")
    return value.shape


def channels_of(layer: Layer) -> int:
    return layer.output.shape[-1]


def has_activation(layer: Layer) -> bool:
    return "activation" in layer.options


def size_of(layer: Layer) -> int:
    return layer.output.size


def integers(value: Value) -> NDArray:
    """Return the values of a constant that holds axes, lengths or indices."""
    if not value.dtype.is_integer:
        raise InputError(f"{value.name!r} is {value.dtype}, and needs integers")
    return value.constant().values().astype(np.int64)


def require_shape(layer: Layer, shape: Shape, output: Value | None = None) -> None:
    stated = (output or layer.output).shape
    if tuple(shape) != stated:
        raise InputError(
            f"its inputs give the shape {list(shape)}, and the model says {list(stated)}"
        )


def require_type(layer: Layer, *values: Value) -> None:
    """Refuse inputs whose type is not the outputs'."""
    for value in values:
        for output in layer.outputs:
            if value.dtype is not output.dtype:
                raise InputError(f"qtool lacks it from {value.dtype} to {output.dtype}")
