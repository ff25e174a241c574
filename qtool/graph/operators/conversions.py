"""Quantize and dequantize, at a model's ends or between two scales."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from qtool.errors import InputError
from qtool.graph.codes import (
    Multiplier,
    clamped,
    fits_256ths,
    in_pieces,
    named,
    ratio_in_256ths,
    ratio_of,
    rescaled,
    table_step,
)
from qtool.graph.model import Layer
from qtool.graph.records import (
    BYTES,
    CODES,
    OPTIMISED,
    REFERENCE,
    TOSA,
    XNNPACK,
    Lanes,
    Operator,
    Rule,
)
from qtool.graph.shapes import require_shape, size_of
from qtool.graph.step import HostStep, Step
from qtool.ops import runtimes
from qtool.ops.base import Encoding
from qtool.ops.rule import Rule as Rounder
from qtool.types.dtype import DType, NDArray
from qtool.types.grid import Grid
from qtool.types.table import FLOAT32, INT32


def requantize(layer: Layer, rule: Rule, ratio: Callable[[Layer], Multiplier] = ratio_of) -> Step:
    x, output, multiplier = layer.x, layer.output, ratio(layer)
    _require_output(layer, *CODES, INT32)
    offsets = x.offset, output.offset

    def function(codes: NDArray) -> NDArray:
        steps = rescaled(codes.astype(np.int64) - offsets[0], multiplier, rule.rounding)
        return clamped(steps + offsets[1], output)

    if x.dtype in CODES:
        return table_step(layer, function, **named(multiplier))
    return HostStep(layer, (x,), partial(in_pieces, function, output), numbers=named(multiplier))


def quantize(
    layer: Layer, rule: Rule, rounder: Rounder = runtimes.AWAY, precision: type = np.float32
) -> Step:
    output = layer.output
    _require_output(layer, *CODES, INT32)
    encoding = Encoding(output.dtype, Grid((1, 1, 1), (1, 1, 1)))
    scale, offset = np.array([[output.scale], [output.offset]], precision)

    def function(values: NDArray) -> NDArray:
        return rounder.codes(values, scale, offset, encoding)[0]

    numbers = {"output_step": output.scale}
    return HostStep(layer, (layer.x,), partial(in_pieces, function, output), numbers=numbers)


def dequantize(layer: Layer, rule: Rule) -> Step:
    x = layer.x
    _require_output(layer, FLOAT32)
    return table_step(layer, lambda q: (q - x.offset).astype(np.float32) * x.scale)


def dequantize_distributed(layer: Layer, rule: Rule) -> Step:
    x = layer.x
    _require_output(layer, FLOAT32)
    return table_step(layer, lambda q: q.astype(np.float32) * x.scale + -x.offset * x.scale)


def _require_output(layer: Layer, *types: DType) -> None:
    require_shape(layer, layer.x.shape)
    if layer.output.dtype not in types:
        raise InputError(f"qtool lacks it from {layer.x.dtype} to {layer.output.dtype}")


def _makes_bytes(layer: Layer) -> bool:
    return layer.output.dtype in BYTES


def _keeps_type_in_256ths(layer: Layer) -> bool:
    return layer.x.dtype is layer.output.dtype and fits_256ths(layer)


REQUANTIZE = Rule(REFERENCE | TOSA, (*CODES, INT32), requantize, "double")
DEQUANTIZE = Rule(REFERENCE | TOSA, CODES, dequantize)
IN_FLOAT64 = Rule(OPTIMISED, [FLOAT32], partial(quantize, precision=np.float64))
TO_EVEN = partial(quantize, rounder=runtimes.EVEN_RECIPROCAL)

# fmt: off
RECORDS = [
    Operator("quantize", ["x"], [
        Rule(REFERENCE, [FLOAT32], quantize, name="away"),
        Rule(OPTIMISED, [FLOAT32], TO_EVEN, name="even", lanes=Lanes(8, size_of, IN_FLOAT64)),
        Rule(XNNPACK, [FLOAT32], TO_EVEN, name="even", takes=_makes_bytes),
        REQUANTIZE,
        Rule(OPTIMISED, BYTES, requantize, "double-up", takes=_makes_bytes,
             lanes=Lanes(16, size_of, REQUANTIZE)),
        Rule(XNNPACK, BYTES, partial(requantize, ratio=ratio_in_256ths), "single", name="256ths",
             takes=_keeps_type_in_256ths),
    ]),
    Operator("dequantize", ["x"], [
        DEQUANTIZE,
        Rule(OPTIMISED, CODES, dequantize_distributed, name="distributed",
             lanes=Lanes(8, size_of, DEQUANTIZE)),
        Rule(XNNPACK, BYTES, dequantize),
    ]),
]
# fmt: on
