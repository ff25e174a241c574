"""Each runtime's rule for each operator of a model. docs/trace.md explains the rules' names.

A runtime has one table for int8 activations and one for int16. What is not in it is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class LayerRules(NamedTuple):
    int8: dict[str, str]
    int16: dict[str, str]


def _rules(by_rule: Mapping[str, str]) -> dict[str, str]:
    return {operator: rule for rule, names in by_rule.items() for operator in names.split()}


CONVOLUTIONS = "conv_2d depthwise_conv_2d transpose_conv"
RESCALING = "add sub mul mean leaky_relu relu quantize"
# These move or compare codes, so runtimes cannot differ.
EXACT = (
    "max_pool_2d reshape squeeze expand_dims pad padv2 transpose concatenation slice strided_slice "
    "shape pack"
)

_SHARED = _rules({
    "double": f"{CONVOLUTIONS} fully_connected {RESCALING}",
    "away": "average_pool_2d",
    "fixed-point": "softmax logistic tanh",
    "exact": f"{EXACT} dequantize",
})  # fmt: skip
MICRO = LayerRules(
    _SHARED | {"relu6": "clamp", "hard_swish": "fixed-point"}, _SHARED | {"relu6": "clamp"}
)
MICRO_SINGLE = LayerRules(
    *({k: "single" if rule == "double" else rule for k, rule in table.items()} for table in MICRO)
)
LITERT_REF = LayerRules(
    MICRO.int8
    | _rules({"float64": "fully_connected", "float": "logistic tanh", "double": "relu6"}),
    MICRO.int16 | {"relu6": "double"},
)
LITERT_OPT = LayerRules(
    LITERT_REF.int8
    | _rules({"double-up": f"{CONVOLUTIONS} fully_connected quantize", "float": "softmax"}),
    LITERT_REF.int16,
)
XNNPACK = LayerRules(
    LITERT_OPT.int8
    | _rules({"float-even": f"{CONVOLUTIONS} fully_connected mul", "one-shift": "add sub"}),
    LITERT_OPT.int16,
)
