"""Puts a TFLite model into the terms of the neutral graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from qtool.errors import InputError
from qtool.formats.graph_file import StoredGraph
from qtool.graph.model import Graph, Layer, Node, State, Value
from qtool.graph.operators import OPERATORS, explained
from qtool.graph.shapes import image_shape, integers
from qtool.ops.convolution import Axis
from qtool.types.dtype import NDArray, Shape
from qtool.types.table import INT8, UINT8

Options = dict[str, Any]
MOST_PADDING = 1 << 14  # padding takes memory, and a damaged dilation can ask for any amount
ACTIVATIONS = {
    "none": (-math.inf, math.inf),
    "relu": (0, math.inf),
    "relu6": (0, 6),
    "relu_n1_to_1": (-1, 1),
}


def graph_of(stored: StoredGraph) -> Graph:
    """Return the main graph. A layer that qtool lacks says so, and is refused only if needed."""
    if any(node.custom and node.operator == "ethos-u" for node in stored.nodes):
        raise InputError(
            "Vela compiled this model, so its layers are hidden in the custom operator ethos-u: "
            "give the .tflite file from which it was compiled"
        )
    computed = [value for value in stored.values if value.data is None]
    has_floats = any("float" in value.type_name for value in computed)
    if has_floats and not any("int" in v.type_name and v.scales.size for v in computed):
        raise InputError(
            "this is a float model (at most its weights are quantized), and trace runs integer "
            "ones: convert it with a representative data set, to TFLITE_BUILTINS_INT8"
        )
    variables = _Variables(stored)
    layers = [variables.bound(_layer(node)) for node in stored.nodes if not variables.follows(node)]
    return Graph(tuple(layers), stored.inputs, stored.outputs, variables.states())


def _layer(node: Node) -> Layer:
    record = None if node.custom else OPERATORS.get(node.operator)
    names = dict(enumerate(record.operands if record else ()))
    inputs = {names.get(i, f"x{i}"): value for i, value in enumerate(node.inputs) if value}
    inputs.pop("_", None)
    layer = Layer(node, node.operator, inputs, node.outputs, node.options)
    try:
        if node.unreadable:
            raise InputError(f"it has {node.unreadable}, which qtool does not know")
        if not record:
            kind = "custom operator" if node.custom else "operator"
            raise InputError(f"qtool lacks the {kind} {node.operator}")
        with explained():
            translated = TRANSLATIONS.get(record, lambda layer: {})(layer)
            layer = replace(layer, options={**node.options, **translated})
            return replace(layer, options={**layer.options, **_activation(layer)})
    except InputError as error:
        return replace(layer, lacking=str(error))


class _Variables:
    """Turns what a model changes in place into states: resource variables and variable tensors."""

    def __init__(self, stored: StoredGraph) -> None:
        self._stored = stored
        self._names: dict[Value | None, object] = {}  # of the variable behind each handle
        self._initial: dict[object, Value] = {}
        self._first: dict[object, tuple[Value, NDArray]] = {}  # as a run finds each variable
        self._current: dict[object, Value] = {}

    def follows(self, node: Node) -> bool:
        """Take note of a node that only manages variables, and say whether it is one."""
        if node.operator == "call_once":
            return self._initialise(node.options.get("init_subgraph_index", 0))
        return self._manages(node, self._current)

    def bound(self, layer: Layer) -> Layer:
        """Return the layer with the current values of the variables that it reads."""
        if layer.lacking:
            return layer
        try:
            with explained():
                if layer.operator == "read_variable":
                    return replace(layer, inputs={"x": self._read(layer)})
                return self._with_states(layer)
        except InputError as error:
            return replace(layer, lacking=str(error))

    def states(self) -> tuple[State, ...]:
        return tuple(
            State(before, self._current[name], initial)
            for name, (before, initial) in self._first.items()
        )

    def _manages(self, node: Node, assigned: dict[object, Value]) -> bool:
        if node.operator == "var_handle" and node.outputs:
            name = node.options.get("container"), node.options.get("shared_name")
            self._names[node.outputs[0]] = name
            return True
        if node.operator == "assign_variable" and len(node.inputs) == 2:
            handle, value = node.inputs
            if handle in self._names and value:
                assigned[self._names[handle]] = value
                return True
        return False

    def _initialise(self, number: int) -> bool:
        """Note what another graph assigns. A graph that does more is no use here."""
        if not 0 < number <= len(self._stored.others):
            return False
        nodes = self._stored.others[number - 1].nodes
        return all(self._manages(node, self._initial) for node in nodes)

    def _read(self, layer: Layer) -> Value:
        name, output = self._names[layer.x], layer.output
        if name not in self._current:
            initial = np.zeros(output.shape, output.dtype.storage)
            if name in self._initial:
                initial[...] = self._initial[name].constant().values()
            self._start(name, replace(output, name=layer.x.name), initial)
        return self._current[name]

    def _with_states(self, layer: Layer) -> Layer:
        inputs, states = dict(layer.inputs), {}
        for operand, value in layer.inputs.items():
            is_updated = operand in OPERATORS[layer.operator].states
            if (value.is_variable or is_updated) and value not in self._current:
                zero = value.offset if value.dtype is INT8 and value.offsets.size else 0
                initial = np.full(value.shape, zero, value.dtype.storage)
                self._start(value, replace(value, data=None), initial)
            inputs[operand] = self._current.get(value, value)
            if is_updated:
                states[operand] = self._current[value] = replace(value, data=None)
        return replace(layer, inputs=inputs, states=states)

    def _start(self, name: object, before: Value, initial: NDArray) -> None:
        self._first[name], self._current[name] = (before, initial), before


def _activation(layer: Layer) -> Options:
    name = layer.options.get("fused_activation_function", "none")
    if name not in ACTIVATIONS:
        raise InputError(f"qtool lacks the fused activation {name}")
    return {} if name == "none" else {"activation": ACTIVATIONS[name]}


def _axis(layer: Layer, letter: str, inputs: int, taps: int) -> Axis:
    """Return the window along `h` or `w`. Of an odd padding, the larger half comes after."""
    stride = layer.options.get(f"stride_{letter}", 0)
    dilation = layer.options.get(f"dilation_{letter}_factor", 1)
    padding, span = layer.options.get("padding"), (taps - 1) * dilation + 1
    if min(stride, dilation, taps) < 1 or padding not in ("same", "valid"):
        raise InputError(
            f"it has stride {stride}, dilation {dilation}, {taps} taps and {padding} padding"
        )
    outputs = (inputs - (1 if padding == "same" else span)) // stride + 1
    before = max(0, (outputs - 1) * stride + span - inputs) // 2
    if before > MOST_PADDING:
        raise InputError(f"it pads by {before:,}, and qtool takes up to {MOST_PADDING:,}")
    return Axis(inputs, outputs, taps, stride, dilation, before)


def _window(layer: Layer, image: Value, rows: int, columns: int) -> tuple[Axis, Axis]:
    _, height, width, _ = image_shape(image)
    return _axis(layer, "h", height, rows), _axis(layer, "w", width, columns)


def _accumulator(layer: Layer) -> Options:
    if (layer.x.dtype is UINT8) != (layer.input("weights").dtype is UINT8):
        raise InputError(f"no kernel takes {layer.x.dtype} with {layer.input('weights').dtype}")
    return {"accumulator": layer.options.get("quantized_bias_type")}


def _taps(layer: Layer) -> Shape:
    weights = layer.input("weights")
    if weights.dtype is not UINT8 and weights.offsets.any():
        raise InputError("its signed weights have an offset, which some kernels pass over")
    return image_shape(weights)[1:3]


def _convolution(layer: Layer) -> Options:
    taps = _taps(layer)
    return {"window": _window(layer, layer.x, *taps), **_accumulator(layer)}


def _depthwise(layer: Layer) -> Options:
    """Read a depthwise layer, whose weights are stored as [1, height, width, filters]."""
    return _convolution(layer) | {"weight_axes": (3, 1, 2, 0)}


def _transposed(layer: Layer) -> Options:
    """Read a transposed layer, whose padding is that of the convolution in the other direction."""
    forward = _window(layer, layer.output, *_taps(layer))
    window = tuple(
        Axis(given, axis.inputs, axis.taps, before=axis.taps - 1 - axis.before, spacing=axis.stride)
        for given, axis in zip(image_shape(layer.x)[1:3], forward, strict=True)
    )
    return {"window": window, **_accumulator(layer)}


def _fully_connected(layer: Layer) -> Options:
    if layer.options.get("weights_format"):
        raise InputError("qtool lacks shuffled weights")
    return _accumulator(layer)


def _recurrent(layer: Layer) -> Options:
    """Read an LSTM, whose activation lies inside it, or an SVDF, whose kernels apply none."""
    name = layer.options.get("fused_activation_function")
    return {"inner_activation": name, "fused_activation_function": "none"}


def _pool(layer: Layer) -> Options:
    taps = layer.options.get("filter_height", 0), layer.options.get("filter_width", 0)
    return {"window": _window(layer, layer.x, *taps)}


def _slice(layer: Layer) -> Options:
    firsts, lengths = (integers(layer.input(name)).tolist() for name in ("begin", "size"))
    pairs = zip(firsts, lengths, strict=True)
    return {"index": [slice(i, None if n == -1 else i + n) for i, n in pairs]}


def _strided_slice(layer: Layer) -> Options:
    """Read a strided slice, each of whose masks has one bit for each index."""
    index: list[object] = []
    bounds = (integers(layer.input(name)).tolist() for name in ("begin", "end", "strides"))
    for bit, (first, stop, stride) in enumerate(zip(*bounds, strict=True)):
        masks = {name for name, mask in layer.options.items() if "mask" in name and mask >> bit & 1}
        stop += first if layer.options.get("offset") else 0
        if "ellipsis_mask" in masks:
            index.append(...)
        elif "new_axis_mask" in masks:
            index.append(None)
        elif "shrink_axis_mask" in masks:
            index.append(0 if "begin_mask" in masks else first)
        else:
            ends = None if "begin_mask" in masks else first, None if "end_mask" in masks else stop
            index.append(slice(*ends, stride))
    return {"index": index}


# The options that an operator's record reads, where the schema has them in another form.
_BY_NAME: dict[str, Callable[[Layer], Options]] = {
    "conv_2d": _convolution,
    "depthwise_conv_2d": _depthwise,
    "transpose_conv": _transposed,
    "fully_connected": _fully_connected,
    "average_pool_2d": _pool,
    "max_pool_2d": _pool,
    "unidirectional_sequence_lstm": _recurrent,
    "svdf": _recurrent,
    "slice": _slice,
    "strided_slice": _strided_slice,
}
TRANSLATIONS = {OPERATORS[name]: function for name, function in _BY_NAME.items()}
