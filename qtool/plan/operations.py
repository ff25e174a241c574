"""The table of operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from qtool.plan.cast import CastPlanner
from qtool.plan.dequantize import DequantizePlanner
from qtool.plan.gemm import GemmPlanner
from qtool.plan.job import Planner
from qtool.plan.options import (
    CastOptions,
    DequantizeOptions,
    GemmOptions,
    QuantizeOptions,
    canonical,
)
from qtool.plan.quantize import quantize_planner


class Operation(NamedTuple):
    options: type[Any]
    make_planner: Callable[[Any], Planner]  # from the options
    word: str  # goes into the name of the default output
    way_out: str  # what to do with a container in which it can convert nothing


OPERATIONS = {
    "quantize": Operation(
        QuantizeOptions,
        quantize_planner,
        "quantized",
        "qtool cast makes floats of other numbers",
    ),
    "dequantize": Operation(
        DequantizeOptions,
        DequantizePlanner,
        "dequantized",
        "none has a stored scale: for codes, give --scale",
    ),
    "cast": Operation(
        CastOptions,
        CastPlanner,
        "cast",
        "qtool dequantize turns codes into floats",
    ),
    "requantize-gemm": Operation(
        GemmOptions,
        GemmPlanner,
        "requantized",
        "it takes 8-bit or 16-bit codes, or accumulators",
    ),
}


def planner_for(op: str, **options: Any) -> Planner:
    return OPERATIONS[op].make_planner(OPERATIONS[op].options(**canonical(options)))
