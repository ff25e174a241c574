"""Quantize and dequantize, at a model's ends or between two scales."""

from __future__ import annotations

import numpy as np

from qtool.errors import InputError
from qtool.formats.tflite_model import Layer
from qtool.graph.step import (
    HostStep,
    Step,
    multiplier_of,
    require_shape,
    rescaled,
    table_step,
)
from qtool.ops.base import Encoding
from qtool.ops.runtimes import AWAY
from qtool.types.grid import Grid
from qtool.types.table import FLOAT32, INT8, INT16, INT32, UINT8

CODES = (INT8, UINT8, INT16)


def quantize(layer: Layer, rule: str) -> Step:
    x, output = layer.input(0), layer.output
    if x.dtype not in (FLOAT32, *CODES) or output.dtype not in (*CODES, INT32):
        raise InputError(f"qtool lacks it from {x.dtype} to {output.dtype}")
    scale, offset = output.scale, output.offset
    if x.dtype is not FLOAT32:
        multiplier = multiplier_of(float(x.scale) / float(scale))
        return table_step(layer, lambda q: rescaled(q - x.offset, multiplier, rule) + offset)
    require_shape(layer, x.shape)
    encoding = Encoding(output.dtype, Grid((1, 1, 1), (1, 1, 1)))
    s, z = np.array([[scale], [offset]], np.float32)
    return HostStep(layer, (x,), lambda values: AWAY.codes(values, s, z, encoding)[0])


def dequantize(layer: Layer, rule: str) -> Step:
    x = layer.input(0)
    if x.dtype not in CODES or layer.output.dtype is not FLOAT32:
        raise InputError(f"qtool lacks it from {x.dtype} to {layer.output.dtype}")
    return table_step(layer, lambda q: (q - x.offset).astype(np.float32) * x.scale)
