"""The layers that keep a state from one input to the next: LSTM and SVDF.

Options of an LSTM: `time_major` puts the steps before the batch, and `cell_clip` limits the cell.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from qtool.errors import InputError
from qtool.graph.codes import (
    Multiplier,
    Numbers,
    clamped,
    multiplier_of,
    named,
    power_of_two,
    rescaled,
    rescaled_from_48_bits,
)
from qtool.graph.model import Layer, Value
from qtool.graph.operators.activations import by_logistic_table
from qtool.graph.records import (
    MICRO,
    MICRO_2026_09,
    OLDER,
    REFERENCE,
    SIGNED,
    Operator,
    Rule,
    with_older,
)
from qtool.graph.shapes import require_shape, require_type
from qtool.graph.step import HostStep, Step
from qtool.ops import fixed_point as fixed
from qtool.ops.gemm import shift_away
from qtool.types.dtype import NDArray
from qtool.types.table import INT8, INT16

GATES = ("input", "forget", "cell", "output")
GATE_EXPONENT = -12  # the sums of a gate count steps of 2^-12, and its result steps of 2^-15


class Dense(NamedTuple):
    """The weights of all four gates for one operand, with a multiplier for each row."""

    offset: int
    weights: NDArray  # float64, in which all sums are exact
    bias: NDArray
    multiplier: NDArray  # m and n

    def __call__(self, codes: NDArray, rescale: Callable[..., NDArray]) -> NDArray:
        sums = ((codes.astype(np.float64) - self.offset) @ self.weights).astype(np.int64)
        return rescale(sums + self.bias, self.multiplier)


def lstm(layer: Layer, rule: Rule, is_micro: bool, precision: type = np.float64) -> Step:
    """Run an LSTM. Each gate sums the input's part and the last output's, rescaled one by one.

    TFLite Micro clamps each part, and takes its sigmoids from a table. LiteRT has gemmlowp's.
    `precision` is the precision in which two scales are multiplied.
    """
    x, hidden, cell = _lstm_operands(layer)
    is_time_major, exponent = layer.options.get("time_major"), power_of_two(cell.scale)
    if exponent is None or not -15 <= exponent <= -9:
        raise InputError(f"its cell's scale is {cell.scale:g}, and no power of two up to 2^-9")
    rescale = partial(rescaled, rounding=rule.rounding)
    of_sums = rescaled_from_48_bits if x.dtype is INT16 else rescale
    of_input, of_hidden = (
        _dense(layer, x, "input", precision),
        _dense(layer, hidden, "hidden", precision),
    )
    target = hidden if is_micro else layer.node.intermediates[4]
    to_output = multiplier_of(2**-30 / (float(target.scale) if is_micro else target.scale))
    offset = target.offset
    to_cell = multiplier_of(2**-30 / float(cell.scale))
    clip = layer.options.get("cell_clip", 0)
    limit = int(min(precision(clip) / cell.scale, 32767))
    ends = (-limit, limit) if clip > 0 else (-32768, 32767)
    logistic, tanh = (_sigmoid(is_micro, is_tanh, GATE_EXPONENT) for is_tanh in (False, True))
    tanh_of_cell = _sigmoid(is_micro, True, exponent)

    def advance(part: NDArray, h: NDArray, c: NDArray) -> tuple[NDArray, NDArray]:
        other = of_hidden(h, of_sums)
        sums = _short(part + (_short(other) if is_micro else other))
        i, f, g, o = np.split(sums, 4, axis=-1)
        kept, new = logistic[f] * c, logistic[i] * tanh[g]
        if is_micro:
            c = _short(rescale(kept, (2**30, 14))) + _short(rescale(new, to_cell))
        else:
            c = shift_away(kept, 15) + shift_away(new, 30 + exponent)
        c = np.clip(c, *ends)
        return clamped(rescale(logistic[o] * tanh_of_cell[c], to_output) + offset, hidden), c

    def compute(codes: NDArray, h: NDArray, c: NDArray) -> list[NDArray]:
        axis, outputs = 1 if is_time_major else 2, []
        h, c = (state.reshape(len(state), -1, layer.output.shape[-1]) for state in (h, c))
        for part in np.moveaxis(_short(of_input(codes, of_sums)), axis, 0):
            h, c = advance(part, h, c)
            outputs.append(h)
        return [np.stack(outputs, axis), h, c]

    numbers: Numbers = named(to_output) | named(to_cell, "cell_") | {"cell_clamp": list(ends)}
    for name, dense in {"input_": of_input, "hidden_": of_hidden}.items():
        numbers |= named(dense.multiplier.astype(np.int32), name)
    return HostStep(layer, (x, hidden, cell), compute, numbers=numbers)


def _lstm_operands(layer: Layer) -> tuple[Value, Value, Value]:
    x, hidden, cell = layer.x, layer.input("hidden"), layer.input("cell")
    if {name for name in LSTM_OPERANDS if name[0] != "+"} != layer.inputs.keys():
        raise InputError("qtool lacks it with peepholes, a projection, norms or coupled gates")
    if layer.options.get("inner_activation", "tanh") != "tanh" or cell.dtype is not INT16:
        raise InputError("qtool has it with tanh and an int16 cell only")
    require_type(layer, x, hidden)
    first, second, _ = x.shape
    units, batch = (
        layer.input("cell_bias").size,
        second if layer.options.get("time_major") else first,
    )
    require_shape(layer, (first, second, units))
    if not hidden.size == cell.size == batch * units:
        raise InputError(f"its states do not hold {batch} x {units} values")
    return x, hidden, cell


def _dense(layer: Layer, source: Value, name: str, precision: type) -> Dense:
    units, matrices, biases, multipliers = layer.output.shape[-1], [], [], []
    for gate in GATES:
        weights = layer.input(f"{name}_to_{gate}")
        matrices.append(_matrix(weights, (units, source.shape[-1] if name == "input" else units)))
        biases.append(layer.input(f"{gate}_bias").constant().values().reshape(units))
        real = float(precision(source.scale) * weights.scale) * 2**-GATE_EXPONENT
        multipliers += [multiplier_of(real)] * units
    bias = np.concatenate(biases) if name == "input" else np.zeros(1, np.int64)
    return Dense(source.offset, np.concatenate(matrices).T, bias, np.array(multipliers).T)


def _matrix(weights: Value, shape: tuple[int, int]) -> NDArray:
    if weights.dtype not in SIGNED or weights.shape != shape:
        raise InputError(f"{weights.name!r} is {weights.dtype} {list(weights.shape)}, not {shape}")
    return weights.constant().values().astype(np.float64)


@cache
def _sigmoid(is_micro: bool, is_tanh: bool, exponent: int) -> NDArray:
    """Tabulate the function for int16 codes of scale `2^exponent`. A code is its own index."""
    codes, more = np.arange(2**16).astype(np.int16).astype(np.int64), exponent - GATE_EXPONENT
    if not is_micro:
        return (fixed.tanh if is_tanh else fixed.logistic)(codes, 3 + more, 16)
    steps = 3 * codes << more if more >= 0 else (3 * codes + (1 << -more - 1)) >> -more
    return by_logistic_table(steps, is_tanh)


def _short(values: NDArray) -> NDArray:
    return np.asarray(np.clip(values, -32768, 32767))


def svdf(layer: Layer, rule: Rule, precision: type = np.float64) -> Step:
    """Run filters that weigh their own last results over time. `rank` of them make one unit."""
    x, memory, output = layer.x, layer.input("memory"), layer.output
    features, times, bias = layer.input("features"), layer.input("times"), layer.inputs.get("bias")
    (batch, depth), (filters, length), rank = x.shape, times.shape, layer.options["rank"]
    require_type(layer, x)
    require_shape(layer, (batch, filters // rank))
    if memory.size != batch * filters * length or filters % rank:
        raise InputError(f"its memory does not hold {batch} x {filters} x {length} values")

    def ratio(first: Value, second: Value, target: Value) -> Multiplier:
        return multiplier_of(precision(first.scale) * second.scale / target.scale)

    to_memory, to_output = ratio(x, features, memory), ratio(memory, times, output)
    dense = Dense(
        x.offset, _matrix(features, (filters, depth)).T, np.zeros(1, int), np.array(to_memory)
    )
    weights = _matrix(times, (filters, length)).astype(np.int64)
    start = bias.constant().values().reshape(filters // rank) if bias else 0
    rescale, offsets = partial(rescaled, rounding=rule.rounding), (memory.offset, output.offset)

    def compute(codes: NDArray, earlier: NDArray) -> list[NDArray]:
        newest = clamped(dense(codes, rescale), memory) + earlier.dtype.type(offsets[0])
        kept = np.empty((max(len(codes), len(earlier)), batch, filters, length), earlier.dtype)
        kept[..., :-1], kept[..., -1] = earlier.reshape(-1, *kept.shape[1:])[..., 1:], newest
        terms = (kept.astype(np.int64) - offsets[0]) * weights
        sums = (terms.reshape(len(kept), *output.shape, -1).sum(-1) + start).astype(np.int32)
        return [clamped(rescale(sums, to_output) + offsets[1], output), kept]

    numbers = named(to_output) | named(to_memory, "memory_")
    return HostStep(layer, (x, memory), compute, numbers=numbers)


# A plus marks the operands of variants that qtool lacks.
LSTM_OPERANDS = (
    "x",
    *(f"{source}_to_{gate}" for source in ("input", "hidden") for gate in GATES),
    *(f"+peephole_{i}" for i in range(3)),
    *(f"{gate}_bias" for gate in GATES),
    *("+projection", "+projection_bias", "hidden", "cell"),
)

# fmt: off
RECORDS = [
    Operator("unidirectional_sequence_lstm", LSTM_OPERANDS, [
        *with_older(Rule(MICRO, SIGNED, partial(lstm, is_micro=True), "double", name="table"),
                    MICRO_2026_09),
        Rule(REFERENCE, [INT8], partial(lstm, is_micro=False, precision=np.float32), "double",
             name="fixed-point"),
    ], states=("hidden", "cell")),
    Operator("svdf", ("x", "features", "times", "bias", "memory"), [
        *with_older(Rule(REFERENCE, [INT8], svdf, "double"), OLDER),
    ], states=["memory"]),
]
# fmt: on
