"""A `.tflite` file as plain records, read through the schema library and checked."""

from __future__ import annotations

import math
import re
import struct
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags, Uint16Flags

from qtool.errors import InputError
from qtool.formats import limits
from qtool.formats.graph_file import Node, StoredGraph, Value
from qtool.types.dtype import NDArray, Shape
from qtool.types.table import E4M3, E5M2, INT2, TYPES, UINT4

# The options that hold a number of an enumeration, which is given by its name.
ENUMERATIONS = {
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "quantized_bias_type": "TensorType",
}
# The schema has grown since the library's last release: these are its newer types, and the names of
# its newer fields, by the table and the field's number.
NEWER_TYPES = {19: INT2, 20: UINT4, 21: E4M3, 22: E5M2}
NEWER_FIELDS = {("Tensor", 10): "external_buffer", ("FullyConnectedOptions", 5): "quant_spec"}


def parse(content: bytes, label: str) -> StoredGraph:
    """Read a model. The schema library checks nothing, so damage raises any of several errors."""
    try:
        if content[4:8] != b"TFL3":
            raise InputError(f"it starts with {content[:8]!r}")
        return _model(content)
    except (struct.error, TypeError, ValueError, LookupError, OverflowError, InputError) as error:
        reason = error if isinstance(error, InputError) else "a part of it lies outside the file"
        raise InputError(
            f"{label} is a damaged TFLite model: {reason}. Copy or convert it again"
        ) from error


def _model(content: bytes) -> StoredGraph:
    root = tflite.Model.GetRootAs(content)
    if not root.SubgraphsLength():
        raise InputError("it has no graph")
    numbers = _indices(root.SubgraphsLength(), content)
    main, *others = (_graph(root.Subgraphs(i), root, content) for i in numbers)
    return replace(main, others=tuple(others))


def _graph(graph: Any, root: Any, content: bytes) -> StoredGraph:
    tensors = [graph.Tensors(i) for i in _indices(graph.TensorsLength(), content)]
    names = [_text(tensor.Name()) for tensor in tensors]
    uses = Counter(names)
    names = [name if name and uses[name] == 1 else f"{name}#{i}" for i, name in enumerate(names)]
    values = {i: _value(i, names[i], tensor, root, content) for i, tensor in enumerate(tensors)}
    nodes = [
        _node(i, graph.Operators(i), root, values)
        for i in _indices(graph.OperatorsLength(), content)
    ]
    inputs, outputs = (_named(values, v) for v in (graph.InputsAsNumpy(), graph.OutputsAsNumpy()))
    return StoredGraph(tuple(values.values()), tuple(nodes), inputs, outputs)


def _value(index: int, name: str, tensor: Any, root: Any, content: bytes) -> Value:
    type_name = str(NEWER_TYPES.get(tensor.Type()) or _name_in("TensorType", tensor.Type()))
    quantization, is_variable = tensor.Quantization(), bool(tensor.IsVariable())
    shape = tuple(_vector(tensor.ShapeAsNumpy()).tolist())
    if min(shape, default=0) < 0:
        raise InputError(f"tensor {name!r} has the shape {list(shape)}")
    limits.checked_shape(shape, f"tensor {name!r}")
    unreadable = None if type_name in TYPES else f"{type_name} data"
    if tensor.Sparsity():
        unreadable = "sparse data"
    if quantization and quantization.DetailsType():
        unreadable = "data with block or custom scales"
    data = None if is_variable else _data(tensor.Buffer(), root, content)
    if field := _unknown_field(tensor) or _unknown_field(quantization):
        unreadable, data = f"data with {field}", np.zeros(0, np.uint8) if data is None else data
    if data is not None and not unreadable:
        needed = TYPES[type_name].nbytes(math.prod(shape))
        if data.size != needed:
            raise InputError(f"tensor {name!r} has {data.size:,} bytes, and needs {needed:,}")
    scales, offsets, axis = _parameters(name, quantization, shape)
    if not unreadable and TYPES[type_name].is_integer and offsets.size:
        dtype = TYPES[type_name]
        if offsets.min() < dtype.lowest or offsets.max() > dtype.highest:
            raise InputError(f"tensor {name!r} has an offset outside {dtype}")
    return Value(
        index, name, type_name, shape, scales, offsets, axis, data, unreadable, is_variable
    )


def _data(index: int, root: Any, content: bytes) -> NDArray | None:
    """Return a buffer's bytes. Large models keep them after the schema's part, at an offset."""
    if index == 0:  # always empty
        return None
    if index >= root.BuffersLength():
        raise InputError(f"it has no buffer {index}")
    buffer = root.Buffers(index)
    if field := _unknown_field(buffer):
        raise InputError(f"its buffer {index} has {field}, which qtool does not know")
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


def _node(index: int, operator: Any, root: Any, values: Mapping[int, Value]) -> Node:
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
    table = _table_of_options(operator)
    return Node(
        index,
        outputs[0].name if outputs else "",
        name,
        inputs,
        outputs,
        _options(table) if table else {},
        custom=kind == "custom",
        intermediates=_named(values, operator.IntermediatesAsNumpy()),
        unreadable=_unknown_field(operator) or _unknown_field(table),
    )


def _unknown_field(table: Any) -> str | None:
    """Name the first field that a table has beyond those that the library knows."""
    if table is None:
        return None
    kind, raw = type(table).__name__, table._tab
    fields = raw.Pos - raw.Get(Int32Flags, raw.Pos)  # where the list of its fields starts
    for number in range(_field_count(kind), raw.Get(Uint16Flags, fields) // 2 - 2):
        if raw.Offset(4 + 2 * number):
            return f"the field {NEWER_FIELDS.get((kind, number), f'{number} of {kind}')}"
    return None


@cache
def _field_count(kind: str) -> int:
    """Return how many fields the library knows of a table. It tells only as it builds one."""
    counts: list[int] = []
    getattr(tflite, f"{kind}Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]


def _table_of_options(operator: Any) -> Any:
    kind = _names_in("BuiltinOptions").get(operator.BuiltinOptionsType(), "")
    raw = operator.BuiltinOptions()
    if not (raw and hasattr(tflite, kind)):
        return None
    table = getattr(tflite, kind)()
    table.Init(raw.Bytes, raw.Pos)
    return table


def _options(stored: Any) -> dict[str, Any]:
    options = {}
    for field, getter in _fields(type(stored).__name__).items():
        value = getattr(stored, getter)()
        if field in ENUMERATIONS:
            value = _name_in(ENUMERATIONS[field], value)
        elif getter.endswith("AsNumpy"):
            value = _vector(value).tolist()
        options[field] = _text(value) if isinstance(value, bytes) else value
    return options


@cache
def _fields(kind: str) -> dict[str, str]:
    """Return the fields of a table of options, each with the method that reads it."""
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
    """Read a vector of a table. The library gives 0 for one that is absent."""
    return found if isinstance(found, np.ndarray) else np.zeros(0, np.int32)


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")
