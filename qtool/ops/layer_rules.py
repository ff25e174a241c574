"""The rule of each runtime for each operator. docs/reference/trace.md explains their names.

A runtime has sets of kernels, and a layer goes to the first set that takes it. graph/kernels.py
has the conditions under which a set passes a layer on. `requantize` is quantize on codes.
"""

from __future__ import annotations

from typing import NamedTuple


class Kernels(NamedTuple):
    """Rules by operator, for 8-bit and for 16-bit activations."""

    name: str
    int8: dict[str, str]
    int16: dict[str, str]


def _rules(by_rule: dict[str, str]) -> dict[str, str]:
    return {operator: rule for rule, names in by_rule.items() for operator in names.split()}


def _single(rules: dict[str, str]) -> dict[str, str]:
    return {operator: rule.replace("double", "single") for operator, rule in rules.items()}


CONVOLUTIONS = "conv_2d depthwise_conv_2d transpose_conv"
# These change no value, so runtimes cannot differ.
MOVING = (
    "reshape squeeze expand_dims pad padv2 transpose concatenation slice strided_slice shape pack"
)

# fmt: off
_BOTH = _rules({
    "double": f"{CONVOLUTIONS} fully_connected add sub mul mean leaky_relu relu requantize",
    "away": "average_pool_2d quantize",
    "exact": f"{MOVING} max_pool_2d dequantize",
    "clamp": "relu6",
})
_MICRO = Kernels(
    "micro",
    _BOTH | _rules({"fixed-point": "softmax logistic tanh hard_swish"}),
    _BOTH | _rules({"table": "logistic tanh", "table-double": "softmax"}))
_LITERT = _rules({"float64": "fully_connected", "double": "relu6"})
_REFERENCE = Kernels(
    "reference",
    _MICRO.int8 | _LITERT | _rules({"float": "logistic tanh"}),
    _MICRO.int16 | _LITERT | _rules({"table64": "softmax"}))
_POWERS_OF_TWO = Kernels("powers-of-two", {}, _rules({"shift": "add sub"}))
_OPTIMISED = Kernels(
    "optimised",
    _rules({
        "double-up": f"{CONVOLUTIONS} fully_connected requantize",
        "shift-first": "add",
        "biased-up": "mean",
        "float": "softmax",
        "even": "quantize",
        "distributed": "dequantize",
    }),
    _rules({
        "double-up": "conv_2d transpose_conv fully_connected",
        "shift-first": "add",
        "fixed-point": "logistic tanh",
        "even": "quantize",
        "distributed": "dequantize",
    }))
_XNNPACK = Kernels(
    "xnnpack",
    _rules({
        "float-even": f"{CONVOLUTIONS} fully_connected mul",
        "one-shift": "add sub",
        "float": "mean",
        "float-offset": "logistic tanh",
        "256ths": "leaky_relu requantize",
        "even": "quantize",
        "exact": "dequantize",
    }),
    {})
# fmt: on

MICRO = (_MICRO,)
MICRO_SINGLE = (Kernels("micro", _single(_MICRO.int8), _single(_MICRO.int16)),)
LITERT_REF = (_POWERS_OF_TWO, _REFERENCE)
LITERT_OPT = (_POWERS_OF_TWO, _OPTIMISED, _REFERENCE)
XNNPACK = (_XNNPACK, *LITERT_OPT)
