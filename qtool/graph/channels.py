"""Turns images between the graph's order, channels last, and a file's, channels first.

Such an image's `Value` has the file's own as `stored`. Each array has a first axis for examples.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qtool.graph.model import Value
from qtool.types.dtype import NDArray, Shape


def channels_last(stored: Value) -> Value:
    """Return the graph's form of [N, C, H, W], or of [N, C, W], which is an image of one row."""
    images, channels, *sides = stored.shape
    shape: Shape = (images, *[1, *sides][-2:], channels)
    axis = None if stored.axis is None else [0, 3, *[1, 2][-len(sides) :]][stored.axis]
    return replace(stored, shape=shape, axis=axis, stored=stored)


def to_file(value: Value, array: NDArray) -> NDArray:
    if value.stored is None:
        return array
    return np.moveaxis(array, -1, 2).reshape(len(array), *value.stored.shape)


def from_file(value: Value, array: NDArray) -> NDArray:
    if value.stored is None:
        return array
    return np.moveaxis(array, 2, -1).reshape(len(array), *value.shape)


def index_in_file(value: Value, index: int) -> int:
    """Return where a value lies in the file's order, given its flat index in the graph's."""
    _, height, width, channels = value.shape
    image, rest = divmod(index, height * width * channels)
    pixel, channel = divmod(rest, channels)
    return (image * channels + channel) * height * width + pixel
