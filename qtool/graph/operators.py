"""The operator table, and how a layer and a runtime make a step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qtool.errors import InputError
from qtool.formats.tflite_model import Layer, Model
from qtool.graph import activations, arithmetic, conversions, moving, pooling, softmax, weighted
from qtool.graph.kernels import Choice, activations_of, choose
from qtool.graph.step import Step, Tail
from qtool.ops import runtimes
from qtool.ops.layer_rules import MOVING
from qtool.ops.runtimes import Runtime
from qtool.types.table import INT8, INT16

# Each makes a step from a layer and the name of a rule, or refuses with the reason.
OPERATORS: dict[str, Callable[[Layer, str], Step]] = {
    "conv_2d": weighted.conv_2d,
    "depthwise_conv_2d": weighted.depthwise_conv_2d,
    "transpose_conv": weighted.transpose_conv,
    "fully_connected": weighted.fully_connected,
    "add": arithmetic.add,
    "sub": arithmetic.add,
    "mul": arithmetic.mul,
    "average_pool_2d": pooling.average_pool_2d,
    "max_pool_2d": pooling.max_pool_2d,
    "mean": pooling.mean,
    "softmax": softmax.softmax,
    "logistic": activations.sigmoid,
    "tanh": activations.sigmoid,
    "hard_swish": activations.hard_swish,
    "leaky_relu": activations.leaky_relu,
    "relu": activations.relu,
    "relu6": activations.relu,
    "quantize": conversions.quantize,
    "dequantize": conversions.dequantize,
    "reshape": moving.reshape,
    "squeeze": moving.reshape,
    "expand_dims": moving.reshape,
    "pad": moving.pad,
    "padv2": moving.pad,
    "transpose": moving.transpose,
    "concatenation": moving.concatenation,
    "pack": moving.concatenation,
    "slice": moving.plain_slice,
    "strided_slice": moving.strided_slice,
    "shape": moving.shape,
}
ANY_TYPE = {*MOVING.split(), "quantize", "dequantize"}


def runtime_for(name: str | None) -> Runtime:
    runtime = runtimes.lookup(name or "tflite")
    runtimes.require(runtime, "rules for a model's operators", lambda row: row.layers)
    return runtime


def check_model(model: Model) -> None:
    """Refuse the kinds of model of which qtool can trace nothing."""
    if any(layer.custom and layer.operator == "ethos-u" for layer in model.layers):
        raise InputError(
            "Vela compiled this model, so its layers are hidden in the custom operator ethos-u: "
            "give the .tflite file from which it was compiled"
        )
    computed = [value for value in model.values if value.data is None]
    has_floats = any("float" in value.type_name for value in computed)
    if has_floats and not any("int" in v.type_name and v.scales.size for v in computed):
        raise InputError(
            "this is a float model (at most its weights are quantized), and trace runs integer "
            "ones: convert it with a representative data set, to TFLITE_BUILTINS_INT8"
        )


def rule_of(layer: Layer, runtime: Runtime) -> str:
    """The name of the runtime's rule for this layer, or InputError if qtool knows none."""
    return _choice(layer, runtime).rule


def prepare(layer: Layer, runtime: Runtime) -> Step:
    """The layer under this runtime's rule. InputError names the layer, and what qtool lacks."""
    try:
        with np.errstate(all="ignore"):
            return _step(layer, _choice(layer, runtime))
    except InputError as error:
        raise InputError(f"{layer.name}: {error}") from None
    except (ValueError, IndexError, TypeError, ArithmeticError) as error:  # on axes and shapes
        raise InputError(f"{layer.name}: its inputs and options do not fit: {error}") from error


def _choice(layer: Layer, runtime: Runtime) -> Choice:
    if layer.custom or layer.operator not in OPERATORS:
        raise InputError(f"qtool lacks the {'custom ' * layer.custom}operator {layer.operator}")
    dtype = activations_of(layer).dtype
    if dtype not in (INT8, INT16) and layer.operator not in ANY_TYPE:
        raise InputError(f"qtool has {layer.operator} for int8 and int16, and not for {dtype}")
    if not all(value.size for value in (layer.output, layer.input(0))):
        raise InputError("qtool lacks it for tensors that hold no values")
    if choice := choose(layer, runtime):
        return choice
    others = ", ".join(row.name for row in runtimes.RUNTIMES.values() if choose(layer, row))
    types = ", ".join(value.type_name for value in layer.inputs if value)
    raise InputError(
        f"qtool has no rule of {runtime.name} for {layer.operator} on {types}"
        + f"; it has one of {others}" * bool(others)
    )


def _step(layer: Layer, choice: Choice) -> Step:
    make, lanes = OPERATORS[layer.operator], choice.lanes
    step = make(layer, choice.rule)
    if lanes and (run := lanes.run(layer)) % lanes.count:
        return replace(step, tail=Tail(make(layer, lanes.rest), run, run - run % lanes.count))
    return step
