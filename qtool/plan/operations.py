"""The table of operations."""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple

from qtool.plan.job import Planner
from qtool.plan.options import CastOptions, DequantizeOptions, GemmOptions, QuantizeOptions


class Operation(NamedTuple):
    options: type[Any]
    planner: str  # MODULE:NAME in this package, which is imported when it is used
    word: str  # goes into the name of the default output

    def make_planner(self, options: Any) -> Planner:
        module, name = self.planner.split(":")
        planner: Planner = getattr(import_module(f"qtool.plan.{module}"), name)(options)
        return planner


OPERATIONS = {
    "quantize": Operation(QuantizeOptions, "quantize:quantize_planner", "quantized"),
    "dequantize": Operation(DequantizeOptions, "dequantize:DequantizePlanner", "dequantized"),
    "cast": Operation(CastOptions, "cast:CastPlanner", "cast"),
    "requantize-gemm": Operation(GemmOptions, "gemm:GemmPlanner", "requantized"),
}


def planner_for(op: str, **options: Any) -> Planner:
    return OPERATIONS[op].make_planner(OPERATIONS[op].options(**options))
