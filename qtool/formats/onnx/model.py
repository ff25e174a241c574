"""An ONNX model as plain records, with the shape and the scale of every tensor.

A first dimension that the model leaves open is 1. Any other unknown length is -1. Nodes that depend
only on constants and shapes are worked out here, and become constants.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from qtool.arrays import Memory, Reader, in_memory
from qtool.errors import InputError
from qtool.formats.graph_file import Node, StoredGraph, Value
from qtool.formats.onnx.file import DTYPES, LARGE, ModelFile, type_name
from qtool.formats.onnx.operations import DEQUANTIZE, QUANTIZE, Operand, Operation, attributes
from qtool.ops.base import Encoding
from qtool.ops.runtimes import EVEN
from qtool.types import table as dtypes
from qtool.types.dtype import NDArray
from qtool.types.grid import Grid

NUMBERS = {dtype.name: number for number, dtype in DTYPES.items()}
CONVERSIONS = {QUANTIZE: "quantize", DEQUANTIZE: "dequantize"}
NO_SCALES, NO_OFFSETS = np.zeros(0, np.float32), np.zeros(0, np.int64)
# Before this opset, the standard counted a last window that lies wholly in the padding.
LATER_SHAPES = {"MaxPool": 22, "AveragePool": 22}
GRAPHS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)


@dataclass(frozen=True, eq=False)
class Constant(Value):
    """A constant that is read when it is needed. Its `data` is empty."""

    reader: Reader = field(kw_only=True)

    @classmethod
    def of(cls, name: str, reader: Reader) -> Constant:
        described = name, reader.dtype.name, reader.shape, NO_SCALES, NO_OFFSETS, None
        return cls(-1, *described, np.zeros(0, np.uint8), reader=reader)

    def constant(self) -> Memory:
        return Memory(self.dtype, self.shape, in_memory(self.reader).data)


@dataclass(frozen=True, eq=False, kw_only=True)
class OnnxNode(Node):
    """A node together with the conversions around it. Its operator is the one for real values."""

    operation: Operation
    opsets: Mapping[str, int]

    @property
    def proto(self) -> NodeProto:
        return self.operation.proto

    @cached_property
    def _evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator

        proto = NodeProto()
        proto.CopyFrom(self.proto)
        proto.input[:] = [name and f"input {i}" for i, name in enumerate(proto.input)]
        return ReferenceEvaluator(proto, opsets=dict(self.opsets))

    def evaluate(self, arrays: Sequence[NDArray | None]) -> list[NDArray]:
        """Compute it as the standard defines it: dequantize, work in floats, and quantize."""
        given = [
            value.real(array) if value and operand.scale and array is not None else array
            for operand, value, array in zip(
                self.operation.inputs, self.inputs, arrays, strict=True
            )
        ]
        feeds = {f"input {i}": array for i, array in enumerate(given) if array is not None}
        try:
            is_identity = self.proto.op_type == "Identity"
            results = given if is_identity else self._evaluator.run(None, feeds)
        except Exception as error:  # the library raises every kind
            reason = str(error).partition("\n")[0]
            raise InputError(f"the onnx package cannot compute {self.label}: {reason}") from error
        if "activation" in self.options:
            results = [np.clip(np.asarray(results[0]), *self.options["activation"])]
        wanted = zip(self.operation.outputs, self.outputs, results, strict=False)
        return [quantized(v, np.asarray(x)) if o.scale else np.asarray(x) for o, v, x in wanted]


def quantized(value: Value, real: NDArray) -> NDArray:
    """Return the codes that QuantizeLinear gives for this tensor's real values."""
    encoding = Encoding(value.dtype, Grid((1, 1, 1), (1, 1, 1)))
    scale, offset = (value.spread(p).astype(np.float32) for p in (value.scales, value.offsets))
    codes = EVEN.codes(np.atleast_1d(real), scale, offset, encoding)[0]
    return np.asarray(codes).astype(value.dtype.widened).reshape(real.shape)


def stored_graph(
    file: ModelFile, operations: Sequence[Operation], readers: Mapping[str, Reader]
) -> StoredGraph:
    graph, builder = file.proto.graph, _Builder(file, operations, readers)
    # Constants come first, since a Clip's limits may stand after the node that it clamps.
    rest = [each for each in operations if not builder.folds(each)]
    inputs = [builder.input(info) for info in graph.input if info.name not in file.tensors]
    computed = (each for each in rest if not builder.folds(each))
    nodes = [builder.node(each, index) for index, each in enumerate(computed)]
    outputs = [builder.value(info.name) for info in graph.output]
    return StoredGraph(tuple(builder.values.values()), tuple(nodes), tuple(inputs), tuple(outputs))


class _Builder:
    def __init__(
        self, file: ModelFile, operations: Sequence[Operation], readers: Mapping[str, Reader]
    ) -> None:
        self._model, graph = file.proto, file.proto.graph
        self._opsets = {each.domain: each.version for each in self._model.opset_import}
        self._stated_types = {info.name: info.type for info in (*graph.value_info, *graph.output)}
        self._read_as = {o.name: o for each in operations for o in each.inputs if o.scale}
        self.values: dict[str, Value] = {name: Constant.of(name, r) for name, r in readers.items()}
        for name in file.tensors.keys() - readers.keys() | {
            tensor.values.name for tensor in graph.sparse_initializer
        }:
            self.values[name] = self._computed(name, TypeProto())

    def value(self, name: str) -> Value:
        if name not in self.values:
            raise ValueError(f"it reads {name!r} before any node makes it")
        return self.values[name]

    def input(self, info: onnx.ValueInfoProto) -> Value:
        value = self._computed(info.name, info.type)
        if value.shape[:1] == (-1,):
            value = replace(value, shape=(1, *value.shape[1:]))
        self.values[info.name] = self._scaled(value, self._read_as.get(info.name))
        return self.values[info.name]

    def folds(self, operation: Operation) -> bool:
        """Turn the operation's results into constants if it depends on no input, and say so."""
        if all(operand.name in self.values for operand in operation.outputs):
            return True  # a Constant node
        inputs = [self.values.get(operand.name) for operand in operation.inputs if operand.name]
        reads_shape = operation.proto.op_type in ("Shape", "Size")
        for value in inputs:
            if not value or value.unreadable or -1 in value.shape:
                return False
            if value.data is None and not reads_shape:
                return False
        node = self.node(operation)
        if node.custom or node.unreadable or any(value.unreadable for value in node.outputs):
            for value in node.outputs:
                del self.values[value.name]
            return False
        if operation.proto.op_type == "Identity" and operation.stated is operation.proto:
            readers = [value.reader for value in inputs if isinstance(value, Constant)]
        else:
            arrays = [_array(value) if value else None for value in node.inputs]
            pairs = zip(node.outputs, node.evaluate(arrays), strict=True)
            readers = [Memory.of(array, value.dtype) for value, array in pairs]
        for value, reader in zip(node.outputs, readers, strict=True):
            self.values[value.name] = Constant.of(value.name, reader)
        return True

    def node(self, operation: Operation, index: int = 0) -> OnnxNode:
        stated, proto = operation.stated, operation.proto
        inputs = [self._scaled(self.value(o.name), o) if o.name else None for o in operation.inputs]
        problem = None
        for i, value in enumerate(inputs):
            if value and value.data is None:  # a layer finds its inputs by their identity
                inputs[i] = made = self.values[value.name]
                if not value.has_parameters_of(made):
                    problem = f"an input, {value.name!r}, that was written with another scale"
        if stated is not proto and proto.op_type in ("Conv", "Gemm") and len(inputs) == 3:
            operation = self._with_scaled_bias(operation, inputs)
        if any(attribute.type in GRAPHS for attribute in proto.attribute):
            problem = "control flow"
        if any(attribute.t.external_data for attribute in proto.attribute):
            problem = "an attribute in external data"
        types = self._inferred(operation, inputs)
        outputs = [self._output(o, types.get(n), inputs) for o, n in self._results(operation)]
        self.values |= {value.name: value for value in outputs}
        is_custom = proto.domain not in ("", "ai.onnx")
        operator = CONVERSIONS.get(stated.op_type, proto.op_type.lower())
        last = operation.clamp or stated
        names = stated.name, last.name, *last.output[:1]
        return OnnxNode(
            index,
            stated.name or outputs[0].name,
            proto.op_type if is_custom else operator,
            tuple(inputs),
            tuple(outputs),
            _plain(attributes(stated)) | self._activation(operation.clamp),
            custom=is_custom,
            unreadable=problem,
            other_names=tuple(dict.fromkeys(filter(None, names))),
            operation=operation,
            opsets=self._opsets,
        )

    @staticmethod
    def _results(operation: Operation) -> list[tuple[Operand, str]]:
        """Pair each output with the name that it has before it is quantized."""
        pairs = zip(operation.outputs, operation.proto.output, strict=True)
        return [(operand, name) for operand, name in pairs if name]

    @staticmethod
    def _with_scaled_bias(operation: Operation, inputs: list[Value | None]) -> Operation:
        """Give a QOperator's bias its scale, which is the product of the two other operands'."""
        x, weights, bias = inputs
        assert x and weights and bias
        alpha = np.float32(attributes(operation.stated).get("alpha", 1))
        scales = alpha * x.scales[:1] * weights.scales
        axis = len(bias.shape) - 1 if scales.size > 1 else None
        inputs[2] = replace(bias, scales=scales, offsets=np.zeros(scales.size, np.int64), axis=axis)
        first, second, third = operation.inputs
        return operation._replace(inputs=[first, second, third._replace(scale=second.scale)])

    def _inferred(self, operation: Operation, inputs: Sequence[Value | None]) -> dict[str, Any]:
        """Return the types of the real results, from ONNX's rules or else as the file has them."""
        proto, types, known = operation.proto, {}, {}
        for name, operand, value in zip(proto.input, operation.inputs, inputs, strict=True):
            if not value:
                continue
            if value.type_name not in NUMBERS:
                return self._stated_types
            number = TensorProto.FLOAT if operand.scale else NUMBERS[value.type_name]
            types[name] = helper.make_tensor_type_proto(
                number, [None if length < 0 else length for length in value.shape]
            )
            if value.data is not None and not value.scales.size and value.size <= LARGE:
                known[name] = numpy_helper.from_array(_array(value))
        try:
            opset = max(self._opsets[proto.domain], LATER_SHAPES.get(proto.op_type, 0))
            schema = onnx.defs.get_schema(proto.op_type, opset, proto.domain)
            found = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, known, None, [*self._model.opset_import]
            )
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, KeyError):
            return self._stated_types
        except onnx.checker.ValidationError:  # such as float16 beside the float32 of codes
            return self._stated_types
        return found or self._stated_types

    def _output(
        self, operand: Operand, stated: TypeProto | None, inputs: Sequence[Value | None]
    ) -> Value:
        value, x = self._computed(operand.name, stated or TypeProto()), next(iter(inputs), None)
        if operand.scale and not value.unreadable:
            offset = self.values.get(operand.offset)
            usual = x.type_name if x and x.scales.size else dtypes.UINT8.name
            name = type_name(operand.data_type) if operand.data_type else usual
            return self._scaled(
                replace(value, type_name=offset.type_name if offset else name), operand
            )
        is_unnamed = operand.name not in self._read_as
        if is_unnamed and x and x.scales.size == 1 and x.type_name == value.type_name:
            return replace(value, scales=x.scales, offsets=x.offsets)  # as MaxPool hands codes on
        return self._scaled(value, self._read_as.get(operand.name))

    def _computed(self, name: str, stated: TypeProto) -> Value:
        tensor = stated.tensor_type
        shape = tuple(d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim)
        shape = tuple(max(length, -1) for length in shape)
        is_known = tensor.elem_type in DTYPES and tensor.HasField("shape")
        return Value(
            len(self.values),
            name,
            type_name(tensor.elem_type) if is_known else "unknown",
            shape,
            NO_SCALES,
            NO_OFFSETS,
            None,
            None,
            None if is_known else "data of an unknown type or shape",
        )

    def _scaled(self, value: Value, operand: Operand | None) -> Value:
        """Return the tensor with the parameters that the operand names."""
        if not (operand and operand.scale) or value.unreadable:
            return value
        names = filter(None, (operand.scale, operand.offset))
        scale, *offset = parameters = [self.values.get(name) for name in names]
        if not all(isinstance(parameter, Constant) for parameter in parameters):
            return replace(value, unreadable="data whose scale is computed")
        assert scale
        if operand.block_size or scale.dtype is not dtypes.FLOAT32:
            kind = "block" if operand.block_size else scale.type_name
            return replace(value, unreadable=f"data with {kind} scales")
        scales = _array(scale).ravel()
        offsets = _array(offset[0]).ravel() if offset and offset[0] else 0
        axis = range(len(value.shape))[operand.axis] if scales.size > 1 else None
        if axis is not None and value.shape[axis] != scales.size:
            raise ValueError(f"{value.name!r} is {list(value.shape)}, with {scales.size} scales")
        offsets = np.broadcast_to(offsets, scales.shape).astype(np.int64)
        return replace(value, scales=scales, offsets=offsets, axis=axis)

    def _activation(self, clamp: NodeProto | None) -> dict[str, tuple[float, float]]:
        if clamp is None:
            return {}
        if clamp.op_type == "Relu":
            return {"activation": (0, math.inf)}
        stated = attributes(clamp)
        for key, name in zip(("min", "max"), clamp.input[1:], strict=False):
            if name:
                stated[key] = _array(self.value(name)).item()
        return {"activation": (stated.get("min", -math.inf), stated.get("max", math.inf))}


def _array(value: Value) -> NDArray:
    """Return a constant's values. Of another tensor, return zeros that take no memory."""
    if value.data is None:
        return np.broadcast_to(np.zeros((), value.dtype.widened), value.shape)
    return value.constant().values()


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the attributes that are numbers or text, or lists of numbers."""

    def is_plain(option: object) -> bool:
        if isinstance(option, list):
            return all(map(is_plain, option))
        return isinstance(option, int | float | str)

    return {name: option for name, option in options.items() if is_plain(option)}


def require_static(graph: StoredGraph) -> None:
    """Refuse a model whose scales or shapes are only found as it runs."""
    if any(node.operator.lower().startswith("dynamicquantize") for node in graph.nodes):
        raise InputError(
            "this model is quantized dynamically: it finds its scales as it runs, and works mostly "
            "in floats, whose last bits nobody promises. Convert the float model with "
            "onnxruntime.quantization.quantize_static"
        )
    for value in graph.inputs:
        if -1 in value.shape:
            example = ",".join(str(n) if n > 0 else "N" for n in value.shape)
            raise InputError(
                f"its input {value.name!r} has lengths that are left open. Fix them with python -m "
                f"onnxruntime.tools.make_dynamic_shape_fixed --input_name {value.name!r} "
                f"--input_shape {example} MODEL FIXED.onnx"
            )
