"""A `.tflite` file as plain records, read through the schema library and checked."""

from __future__ import annotations

import math
import re
import struct
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from qtool.arrays import Entry, Header, Memory, Reader
from qtool.errors import InputError
from qtool.formats import limits
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.grid import PER_TENSOR, Granularity
from qtool.types.table import FLOAT32, TYPES, offset_dtype

# The options that hold a number of an enumeration, which is given by its name.
ENUMERATIONS = {
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "quantized_bias_type": "TensorType",
}


@dataclass(frozen=True, eq=False)
class Value:
    """One of a model's tensors: an input, a constant, or what a layer computes."""

    index: int
    name: str  # the model's own, with `#INDEX` after it if it is empty or not unique
    type_name: str
    shape: Shape
    scales: NDArray  # float32: none, one, or one for each index of `axis`
    offsets: NDArray  # int64, as many
    axis: int | None
    data: NDArray | None  # a constant's bytes
    unreadable: str | None = None  # what it is, if it is no plain array of numbers

    @property
    def dtype(self) -> DType:
        if self.unreadable:
            raise InputError(f"{self.name!r} is {self.unreadable}, which qtool does not read")
        return TYPES[self.type_name]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def scale(self) -> np.float32:
        """Its one scale. Like `offset`, this refuses a tensor that has none, or several."""
        if self.scales.size != 1:
            raise InputError(f"{self.name!r} has {self.scales.size} scales, and needs one")
        if not 0 < self.scales[0] < np.inf:
            raise InputError(f"{self.name!r} has the scale {self.scales[0]}")
        return np.float32(self.scales[0])

    @property
    def offset(self) -> int:
        if self.offsets.size != 1:
            raise InputError(f"{self.name!r} has {self.offsets.size} offsets, and needs one")
        return int(self.offsets[0])

    def constant(self) -> Memory:
        if self.data is None:
            raise InputError(f"{self.name!r} is computed, and must be a constant")
        return Memory(self.dtype, self.shape, self.data.view(self.dtype.storage))

    def entry(self, name: str, shape: Shape | None = None) -> Entry[Header]:
        """Its header under another name or shape. The parameters are Readers."""
        header = Header(self.dtype, self.shape if shape is None else shape)
        if self.axis is None:
            return Entry(name, header, PER_TENSOR, self.parameters())
        axis = self.axis + len(header.shape) - len(self.shape)
        return Entry(name, header, Granularity(axis=axis), self.parameters())

    def parameters(self) -> dict[str, Reader]:
        """Its scale and offset, if qtool takes its type as codes, which int64 is not."""
        if not (self.scales.size and self.dtype.quantized):
            return {}
        shape = () if self.axis is None else (-1,)
        return {
            "scale": Memory.of(self.scales.reshape(shape), FLOAT32),
            "offset": Memory.of(self.offsets.reshape(shape), offset_dtype(self.dtype)),
        }


@dataclass(frozen=True, eq=False)
class Layer:
    """One operator of a model, in its place."""

    index: int
    operator: str  # the schema's name in lower case, or a custom operator's own
    custom: bool
    inputs: tuple[Value | None, ...]  # None where an optional one is left out
    outputs: tuple[Value, ...]
    options: Mapping[str, Any]  # the schema's fields, such as `stride_w`

    @property
    def name(self) -> str:
        return f"{self.index:03}_{'custom' if self.custom else self.operator}"

    @property
    def output(self) -> Value:
        if len(self.outputs) != 1:
            raise InputError(f"it has {len(self.outputs)} outputs, and needs one")
        return self.outputs[0]

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def input(self, position: int) -> Value:
        value = self.optional(position)
        if value is None:
            raise InputError(f"its input {position} is missing")
        return value


@dataclass(frozen=True, eq=False)
class Model:
    """A file's main graph."""

    values: tuple[Value, ...]
    layers: tuple[Layer, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    other_graphs: int


def parse(content: bytes, label: str) -> Model:
    """The schema library checks nothing, so damage shows as any of several exceptions."""
    try:
        if content[4:8] != b"TFL3":
            raise InputError(f"it starts with {content[:8]!r}")
        return _model(content)
    except (struct.error, TypeError, ValueError, LookupError, OverflowError, InputError) as error:
        reason = error if isinstance(error, InputError) else "a part of it lies outside the file"
        raise InputError(
            f"{label} is a damaged TFLite model: {reason}. Copy or convert it again"
        ) from error


def _model(content: bytes) -> Model:
    root = tflite.Model.GetRootAs(content)
    if not root.SubgraphsLength():
        raise InputError("it has no graph")
    graph = root.Subgraphs(0)
    tensors = [graph.Tensors(i) for i in _indices(graph.TensorsLength(), content)]
    names = [_text(tensor.Name()) for tensor in tensors]
    uses = Counter(names)
    names = [name if name and uses[name] == 1 else f"{name}#{i}" for i, name in enumerate(names)]
    values = {i: _value(i, names[i], tensor, root, content) for i, tensor in enumerate(tensors)}
    layers = [
        _layer(i, graph.Operators(i), root, values)
        for i in _indices(graph.OperatorsLength(), content)
    ]
    inputs, outputs = (_named(values, v) for v in (graph.InputsAsNumpy(), graph.OutputsAsNumpy()))
    return Model(tuple(values.values()), tuple(layers), inputs, outputs, root.SubgraphsLength() - 1)


def _value(index: int, name: str, tensor: Any, root: Any, content: bytes) -> Value:
    type_name = _name_in("TensorType", tensor.Type())
    shape = tuple(_vector(tensor.ShapeAsNumpy()).tolist())
    if min(shape, default=0) < 0:
        raise InputError(f"tensor {name!r} has the shape {list(shape)}")
    limits.checked_shape(shape, f"tensor {name!r}")
    unreadable = None if type_name in TYPES else f"{type_name} data"
    if tensor.Sparsity():
        unreadable = "sparse data"
    data = _data(tensor.Buffer(), root, content)
    if data is not None and not unreadable:
        needed = TYPES[type_name].nbytes(math.prod(shape))
        if data.size != needed:
            raise InputError(f"tensor {name!r} has {data.size:,} bytes, and needs {needed:,}")
    scales, offsets, axis = _parameters(name, tensor.Quantization(), shape)
    if tensor.Quantization() and tensor.Quantization().DetailsType():
        unreadable = "data with block or custom scales"
    if not unreadable and TYPES[type_name].is_integer and offsets.size:
        dtype = TYPES[type_name]
        if offsets.min() < dtype.lowest or offsets.max() > dtype.highest:
            raise InputError(f"tensor {name!r} has an offset outside {dtype}")
    return Value(index, name, type_name, shape, scales, offsets, axis, data, unreadable)


def _data(index: int, root: Any, content: bytes) -> NDArray | None:
    """A buffer's bytes. Large models keep them after the schema's part, at an offset."""
    if index == 0:  # always empty
        return None
    if index >= root.BuffersLength():
        raise InputError(f"it has no buffer {index}")
    buffer = root.Buffers(index)
    if buffer.Offset() > 1:
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return buffer.DataAsNumpy() if buffer.DataLength() else None


def _parameters(name: str, stored: Any, shape: Shape) -> tuple[NDArray, NDArray, int | None]:
    scales = _vector(stored and stored.ScaleAsNumpy()).astype(np.float32)
    offsets = _vector(stored and stored.ZeroPointAsNumpy()).astype(np.int64)
    if offsets.size != scales.size:
        if scales.size and offsets.size > 1:
            raise InputError(f"tensor {name!r} has {scales.size} scales and {offsets.size} offsets")
        offsets = np.full(scales.size, offsets[0] if offsets.size else 0, np.int64)
    if scales.size <= 1:
        return scales, offsets, None
    # Some released models give a bias the axis of its weights.
    axis = 0 if len(shape) == 1 else stored.QuantizedDimension()
    if not 0 <= axis < len(shape) or shape[axis] != scales.size:
        raise InputError(f"tensor {name!r} is {list(shape)}, and has {scales.size} scales")
    return scales, offsets, axis


def _layer(index: int, operator: Any, root: Any, values: Mapping[int, Value]) -> Layer:
    if operator.OpcodeIndex() >= root.OperatorCodesLength():
        raise InputError(f"it has no operator code {operator.OpcodeIndex()}")
    code = root.OperatorCodes(operator.OpcodeIndex())
    # The code is the larger of two fields, and `BuiltinCode` gives the older one below 127.
    newer = code._tab.GetSlot(10, 0, Int32Flags)
    kind = _name_in("BuiltinOperator", max(newer, code.DeprecatedBuiltinCode()))
    name = _text(code.CustomCode()) if kind == "custom" else kind
    numbers = _vector(operator.InputsAsNumpy())
    given = iter(_named(values, numbers[numbers != -1]))
    inputs = tuple(None if number == -1 else next(given) for number in numbers)
    outputs = _named(values, operator.OutputsAsNumpy())
    return Layer(index, name, kind == "custom", inputs, outputs, _options(operator))


def _options(operator: Any) -> dict[str, Any]:
    kind = _names_in("BuiltinOptions").get(operator.BuiltinOptionsType(), "")
    table = operator.BuiltinOptions()
    if not (table and hasattr(tflite, kind)):
        return {}
    stored = getattr(tflite, kind)()
    stored.Init(table.Bytes, table.Pos)
    options = {}
    for field, getter in _fields(kind).items():
        value = getattr(stored, getter)()
        if field in ENUMERATIONS:
            value = _name_in(ENUMERATIONS[field], value)
        elif getter.endswith("AsNumpy"):
            value = _vector(value).tolist()
        options[field] = _text(value) if isinstance(value, bytes) else value
    return options


@cache
def _fields(kind: str) -> dict[str, str]:
    """The fields of a table of options, each with the method that reads it."""
    fields = {}
    for name, method in vars(getattr(tflite, kind)).items():
        is_getter = hasattr(method, "__code__") and method.__code__.co_argcount == 1
        if is_getter and not name.endswith(("Length", "IsNone")):
            words = re.sub(r"(?<!^)(?=[A-Z])", "_", name.removesuffix("AsNumpy"))
            fields[words.lower()] = name
    return fields


@cache
def _names_in(enumeration: str) -> dict[int, str]:
    members = vars(getattr(tflite, enumeration)).items()
    return {number: name for name, number in members if isinstance(number, int)}


def _name_in(enumeration: str, number: int) -> str:
    """Newer files have members that the library does not know yet."""
    return _names_in(enumeration).get(number, f"number_{number}").lower()


def _named(values: Mapping[int, Value], numbers: object) -> tuple[Value, ...]:
    for number in _vector(numbers).tolist():
        if number not in values:
            raise InputError(f"it has no tensor {number}")
    return tuple(values[number] for number in _vector(numbers).tolist())


def _indices(length: int, content: bytes) -> range:
    if 4 * length > len(content):
        raise IndexError
    return range(length)


def _vector(found: object) -> NDArray:
    """The library gives 0 for a vector that is absent."""
    return found if isinstance(found, np.ndarray) else np.zeros(0, np.int32)


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")
