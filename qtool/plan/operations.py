"""The table of operations."""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple

from qtool.plan.job import Planner
from qtool.plan.options import (
    CastOptions,
    DequantizeOptions,
    GemmOptions,
    QuantizeOptions,
    canonical,
)


class Operation(NamedTuple):
    options: type[Any]
    planner: str  # MODULE:NAME in this package, which is imported when it is used
    word: str  # goes into the name of the default output
    way_out: str  # what to do with a container in which it can convert nothing

    def make_planner(self, options: Any) -> Planner:
        module, name = self.planner.split(":")
        planner: Planner = getattr(import_module(f"qtool.plan.{module}"), name)(options)
        return planner


OPERATIONS = {
    "quantize": Operation(
        QuantizeOptions,
        "quantize:quantize_planner",
        "quantized",
        "qtool cast makes floats of other numbers",
    ),
    "dequantize": Operation(
        DequantizeOptions,
        "dequantize:DequantizePlanner",
        "dequantized",
        "none has a stored scale: for codes, give --scale",
    ),
    "cast": Operation(
        CastOptions,
        "cast:CastPlanner",
        "cast",
        "qtool dequantize turns codes into floats",
    ),
    "requantize-gemm": Operation(
        GemmOptions,
        "gemm:GemmPlanner",
        "requantized",
        "it takes 8-bit or 16-bit codes, or accumulators",
    ),
}


def planner_for(op: str, **options: Any) -> Planner:
    return OPERATIONS[op].make_planner(OPERATIONS[op].options(**canonical(options)))
