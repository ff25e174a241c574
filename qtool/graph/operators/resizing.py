"""Resizing images to the height and width that the model states.

Options: `align_corners` puts the corners' pixels on each other, and `half_pixel_centers` measures
from the middle of a pixel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qtool.graph.codes import PIECE, away
from qtool.graph.model import Layer
from qtool.graph.operators.moving import moved
from qtool.graph.records import (
    BYTES,
    OPTIMISED,
    REFERENCE,
    SIGNED,
    XNNPACK,
    Operator,
    Rule,
    exact,
    not_copied,
)
from qtool.graph.shapes import image_shape, integers, require_shape, require_type
from qtool.graph.step import HostStep, Step
from qtool.ops.gemm import shift_away
from qtool.types.dtype import NDArray
from qtool.types.table import UINT8


class Between(NamedTuple):
    """For each output along an axis: the two inputs around it, and the second one's share."""

    low: NDArray
    high: NDArray
    share: NDArray


def nearest(layer: Layer, rule: Rule) -> Step:
    def sources(inputs: int, outputs: int) -> NDArray:
        scale = np.divide(*_spans(layer, inputs, outputs), dtype=np.float32)
        places = (np.arange(outputs, dtype=np.float32) + _half(layer)) * scale
        whole = away(places) if layer.options.get("align_corners") else np.floor(places)
        return np.asarray(whole.astype(np.intp).clip(0, inputs - 1))

    rows, columns = (sources(*lengths) for lengths in _lengths(layer))
    return moved(layer, lambda x: x.take(rows, 2).take(columns, 3))


def bilinear_in_1024ths(layer: Layer, rule: Rule) -> Step:
    def between(inputs: int, outputs: int) -> Between:
        source, target = _spans(layer, inputs, outputs)
        scale = (1024 * source + target // 2) // target
        places = np.arange(outputs) * scale + (scale // 2 - 512 if _half(layer) else 0)
        low = np.clip(places >> 10, 0, inputs - 1)
        return Between(low, np.clip(places + 1023 >> 10, 0, inputs - 1), places - 1024 * low)

    def blend(corners: list[NDArray], down: NDArray, across: NDArray) -> NDArray:
        total = _blended(corners, down, across, 1024)
        return total + 2**19 >> 20 if rule.rounding == "single" else shift_away(total, 20)

    return _bilinear(layer, between, blend)


def bilinear_in_float(layer: Layer, rule: Rule) -> Step:
    def blend(corners: list[NDArray], down: NDArray, across: NDArray) -> NDArray:
        upper_left, upper_right, lower_left, lower_right = corners
        left = upper_left * (1 - down) * (1 - across) + lower_left * down * (1 - across)
        total = left + upper_right * (1 - down) * across + lower_right * down * across
        return np.asarray(total + 0.5)

    return _bilinear(layer, lambda *lengths: _between(layer, *lengths), blend)


def bilinear_by_products(layer: Layer, rule: Rule) -> Step:
    """Resize as the optimised kernel does, which works out each corner's weight first."""

    def blend(corners: list[NDArray], down: NDArray, across: NDArray) -> NDArray:
        return _blended(corners, down, across, 1) + 0.5

    return _bilinear(layer, lambda *lengths: _between(layer, *lengths), blend)


def bilinear_in_2048ths(layer: Layer, rule: Rule) -> Step:
    def between(inputs: int, outputs: int) -> Between:
        scale = np.divide(*_spans(layer, inputs, outputs), dtype=np.float32)
        start = scale / 2 - 0.5 if _half(layer) else 0
        places = np.clip(np.arange(outputs, dtype=np.float32) * scale + start, 0, inputs - 1)
        low = places.astype(np.intp)
        share = np.rint((places - low) * 2048).astype(np.int64)
        return Between(low, np.minimum(low + 1, inputs - 1), share)

    def blend(corners: list[NDArray], down: NDArray, across: NDArray) -> NDArray:
        return np.asarray(_blended(corners, down, across, 2048) + 2**21 >> 22)

    return _bilinear(layer, between, blend)


def _blended(corners: list[NDArray], down: NDArray, across: NDArray, one: int) -> NDArray:
    weights = [row * column for row in (one - down, down) for column in (one - across, across)]
    return np.asarray(sum(corner * w for corner, w in zip(corners, weights, strict=True)))


def _between(layer: Layer, inputs: int, outputs: int) -> Between:
    scale, half = np.divide(*_spans(layer, inputs, outputs), dtype=np.float32), _half(layer)
    places = (np.arange(outputs, dtype=np.float32) + half) * scale - half
    low, high = (np.clip(f(places), 0, inputs - 1) for f in (np.floor, np.ceil))
    return Between(low.astype(np.intp), high.astype(np.intp), places - low)


def _bilinear(
    layer: Layer, between: Callable[[int, int], Between], blend: Callable[..., NDArray]
) -> Step:
    """Resize with `blend`, which takes the four pixels around each output and both shares."""
    require_type(layer, layer.x)
    down, across = (between(*lengths) for lengths in _lengths(layer))

    def compute(x: NDArray) -> NDArray:
        result = np.empty((len(x), *layer.output.shape), x.dtype)
        step = max(1, PIECE // result[:, :, 0].size)
        for first in range(0, len(down.low), step):
            *rows, share = (part[first : first + step] for part in down)
            corners = [x.take(i, 2).take(j, 3) for i in rows for j in across[:2]]
            blended = blend(corners, share[:, None, None], across.share[:, None])
            result[:, :, first : first + step] = blended
        return result

    return HostStep(layer, (layer.x,), compute)


def _lengths(layer: Layer) -> list[tuple[int, int]]:
    """Return the input's and the output's height, and then their widths."""
    (images, *inputs, channels), size = image_shape(layer.x), layer.inputs.get("size")
    is_given = size is not None and size.data is not None
    outputs = integers(size).ravel().tolist() if size and is_given else layer.output.shape[1:3]
    require_shape(layer, (images, *outputs, channels))
    return list(zip(inputs, outputs, strict=True))


def _spans(layer: Layer, inputs: int, outputs: int) -> tuple[int, int]:
    """Return the two lengths whose ratio is the scale."""
    is_aligned = layer.options.get("align_corners") and outputs > 1
    return (inputs - 1, outputs - 1) if is_aligned else (inputs, outputs)


def _half(layer: Layer) -> float:
    return 0.5 if layer.options.get("half_pixel_centers") else 0


def _grows_eightfold(layer: Layer) -> bool:
    is_eightfold = all(outputs == 8 * inputs for inputs, outputs in _lengths(layer))
    return is_eightfold and bool(_half(layer)) and layer.x.shape[3] % 8 == 0


# fmt: off
RECORDS = [
    exact("resize_nearest_neighbor", ("x", "size"), nearest),
    Operator("resize_bilinear", ("x", "size"), [
        Rule(REFERENCE, SIGNED, bilinear_in_1024ths, "double", name="1024ths"),
        Rule(REFERENCE, [UINT8], bilinear_in_float, name="float"),
        not_copied(OPTIMISED, [UINT8], "it has a kernel for this factor", _grows_eightfold),
        Rule(OPTIMISED, [UINT8], bilinear_by_products, name="float"),
        Rule(XNNPACK, BYTES, bilinear_in_2048ths, name="2048ths"),
    ]),
]
# fmt: on
