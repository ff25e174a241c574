"""The table of operators, and how a layer and a runtime make a step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np

from qtool.errors import InputError
from qtool.graph.model import Layer
from qtool.graph.operators import (
    activations,
    arithmetic,
    conversions,
    functions,
    indexing,
    moving,
    onnxruntime,
    pairs,
    pooling,
    recurrent,
    reductions,
    resizing,
    softmax,
    weighted,
)
from qtool.graph.records import Operator, Rule
from qtool.graph.step import Step, Tail
from qtool.ops import runtimes
from qtool.ops.runtimes import Runtime

_MODULES = (
    *(weighted, recurrent, arithmetic, pairs, pooling, reductions, resizing, softmax),
    *(activations, functions, conversions, moving, indexing),
)
OPERATORS: dict[str, Operator] = {row.name: row for module in _MODULES for row in module.RECORDS}
OPERATORS |= {row.name: row for row in onnxruntime.RECORDS}
for _name, _rules in onnxruntime.RULES.items():
    OPERATORS[_name] = replace(OPERATORS[_name], rules=[*_rules, *OPERATORS[_name].rules])


def runtime_for(name: str | None) -> Runtime:
    runtime = runtimes.lookup(name or "tflite")
    runtimes.require(runtime, "rules for a model's operators", lambda row: row.layers)
    return runtime


def rules_of(operator: Operator, runtime: Runtime) -> Iterator[Rule]:
    """Yield the rules that a runtime has for an operator, in the order in which it tries them."""
    for library in runtime.layers:
        for rule in operator.rules:
            if library in rule.libraries:
                yield _rounding_once(rule) if "single" in runtime.stages else rule


def choose(layer: Layer, runtime: Runtime) -> Rule | None:
    """Return the runtime's rule for this layer, if qtool knows one."""
    if layer.lacking:
        return None
    with explained():
        if layer.x.dtype in runtime.untraced:
            return None
        for rule in rules_of(OPERATORS[layer.operator], runtime):
            if layer.x.dtype in rule.types and (rule.takes is None or rule.takes(layer)):
                return rule
    return None


def rule_of(layer: Layer, runtime: Runtime) -> Rule:
    """Return the runtime's rule for this layer, or refuse it with the reason."""
    if layer.lacking:
        raise InputError(layer.lacking)
    if not (layer.outputs and all(value.size for value in (*layer.outputs, layer.x))):
        raise InputError("qtool lacks it for tensors that hold no values")
    if rule := choose(layer, runtime):
        return rule
    rules = {row.name: choose(layer, row) for row in runtimes.RUNTIMES.values()}
    others = ", ".join(name for name, rule in rules.items() if rule and rule.is_copied)
    types = ", ".join(value.type_name for value in layer.inputs.values())
    lacking = f"qtool has no rule of {runtime.name} for {layer.operator} on {types}"
    raise InputError(f"{lacking}; it has one of {others}" if others else lacking)


def prepare(layer: Layer, runtime: Runtime) -> Step:
    """Return the layer under this runtime's rule. InputError names the layer, and what it lacks."""
    try:
        return step_of(layer, rule_of(layer, runtime))
    except InputError as error:
        raise InputError(f"{layer.name}: {error}") from None


def step_of(layer: Layer, rule: Rule) -> Step:
    with explained():
        step, lanes = rule.make(layer, rule), rule.lanes
        if lanes and (run := lanes.run(layer)) % lanes.width:
            tail = Tail(step_of(layer, lanes.rest), run, run - run % lanes.width)
            return replace(step, tail=tail)
        return step


@contextmanager
def explained() -> Iterator[None]:
    """Turn NumPy's complaints about a layer's axes and shapes into a refusal."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise InputError(f"its inputs and options do not fit: {error}") from error


@cache
def _rounding_once(rule: Rule) -> Rule:
    """Return the rule as a build with single rounding has it."""
    if rule.rounding != "double":
        return rule
    return replace(rule, rounding="single", name=str(rule).replace("double", "single"))
