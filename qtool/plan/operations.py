"""The table of operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from qtool.plan.cast import CastPlanner
from qtool.plan.dequantize import DequantizePlanner
from qtool.plan.gemm import GemmPlanner
from qtool.plan.ggml import quantize_planner
from qtool.plan.job import Planner
from qtool.plan.options import CastOptions, DequantizeOptions, GemmOptions, QuantizeOptions


class Operation(NamedTuple):
    options: type[Any]
    planner: Callable[[Any], Planner]
    word: str  # goes into the name of the default output


OPERATIONS = {
    "quantize": Operation(QuantizeOptions, quantize_planner, "quantized"),
    "dequantize": Operation(DequantizeOptions, DequantizePlanner, "dequantized"),
    "cast": Operation(CastOptions, CastPlanner, "cast"),
    "requantize-gemm": Operation(GemmOptions, GemmPlanner, "requantized"),
}


def planner_for(op: str, **options: Any) -> Planner:
    return OPERATIONS[op].planner(OPERATIONS[op].options(**options))
