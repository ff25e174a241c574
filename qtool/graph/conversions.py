"""Quantize and dequantize, at a model's ends or between two scales."""

from __future__ import annotations

import numpy as np

from qtool.errors import InputError
from qtool.formats.tflite_model import Layer
from qtool.graph.step import HostStep, Step, by_ratio, clamped, require_shape, table_step
from qtool.ops.base import Encoding
from qtool.ops.runtimes import AWAY, EVEN_RECIPROCAL
from qtool.types.dtype import NDArray
from qtool.types.grid import Grid
from qtool.types.table import FLOAT32, INT8, INT16, INT32, UINT8

CODES = (INT8, UINT8, INT16)
FROM_FLOAT = {"away": AWAY, "float64": AWAY, "even": EVEN_RECIPROCAL}


def quantize(layer: Layer, rule: str) -> Step:
    x, output = layer.input(0), layer.output
    if x.dtype not in (FLOAT32, INT32, *CODES) or output.dtype not in (*CODES, INT32):
        raise InputError(f"qtool lacks it from {x.dtype} to {output.dtype}")

    def requantized(codes: NDArray) -> NDArray:
        steps = by_ratio(layer, codes.astype(np.int64) - x.offset, rule)
        return clamped(steps + output.offset, output)

    if x.dtype in CODES:
        return table_step(layer, requantized)
    require_shape(layer, x.shape)
    if x.dtype is INT32:
        requantized(np.zeros(1))  # it refuses scales that are too far apart
        return HostStep(layer, (x,), requantized)
    encoding = Encoding(output.dtype, Grid((1, 1, 1), (1, 1, 1)))
    precision = np.float64 if rule == "float64" else np.float32
    s, z = np.array([[output.scale], [output.offset]], precision)
    return HostStep(layer, (x,), lambda values: FROM_FLOAT[rule].codes(values, s, z, encoding)[0])


def dequantize(layer: Layer, rule: str) -> Step:
    x = layer.input(0)
    if x.dtype not in CODES or layer.output.dtype is not FLOAT32:
        raise InputError(f"qtool lacks it from {x.dtype} to {layer.output.dtype}")
    if rule == "distributed":
        return table_step(layer, lambda q: q.astype(np.float32) * x.scale + -x.offset * x.scale)
    return table_step(layer, lambda q: (q - x.offset).astype(np.float32) * x.scale)
