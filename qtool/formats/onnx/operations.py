"""Says which tensors are codes, in the same terms for both forms of a quantized ONNX model.

The QOperator form has nodes such as QLinearConv, whose inputs include scales and zero points. The
QDQ form has a float Conv between DequantizeLinear and QuantizeLinear nodes. Both become one
`Operation`: a Conv whose operands are codes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx import GraphProto, NodeProto, helper

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


class Operand(NamedTuple):
    """A tensor by its name. With `scale`, it holds codes, and the operator sees real values."""

    name: str
    scale: str = ""  # like `offset`, the name of another tensor
    offset: str = ""
    axis: int = 1
    block_size: int = 0
    data_type: int = 0  # of an output that has no offset to take its type from


class Operation(NamedTuple):
    stated: NodeProto  # as the file has it
    proto: NodeProto  # what it does to real values. A lone conversion is an Identity
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    clamp: NodeProto | None = None  # a Relu or a Clip between it and its QuantizeLinear


class Signature(NamedTuple):
    """Where a QOperator has its operands, each of which a scale and a zero point follow."""

    operator: str
    codes: slice
    output_scale: int
    bias: int | None = None


ONE, TWO = slice(0, 1), slice(0, 4, 3)
QOPERATORS = {
    "QLinearConv": Signature("Conv", TWO, 6, bias=8),
    "QLinearMatMul": Signature("MatMul", TWO, 6),
    "QGemm": Signature("Gemm", TWO, 7, bias=6),
    "QLinearAdd": Signature("Add", TWO, 6),
    "QLinearMul": Signature("Mul", TWO, 6),
    "QLinearAveragePool": Signature("AveragePool", ONE, 3),
    "QLinearGlobalAveragePool": Signature("GlobalAveragePool", ONE, 3),
    "QLinearSigmoid": Signature("Sigmoid", ONE, 3),
    "QLinearLeakyRelu": Signature("LeakyRelu", ONE, 3),
    "QLinearSoftmax": Signature("Softmax", ONE, 3),
    "QLinearConcat": Signature("Concat", slice(2, None, 3), 0),
}


def attributes(node: NodeProto) -> dict[str, Any]:
    found = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    return {k: v.decode(errors="replace") if isinstance(v, bytes) else v for k, v in found.items()}


def operations(graph: GraphProto) -> list[Operation]:
    """Return the graph's nodes, without the conversions that became a part of another."""
    results = {output.name for output in graph.output}
    readers: dict[str, list[NodeProto]] = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    decoded = {n.output[0]: _codes(n.input[0], n) for n in graph.node if n.op_type == DEQUANTIZE}

    def only_reader(name: str, *operators: str) -> NodeProto | None:
        is_alone = len(readers[name]) == 1 and name not in results
        return readers[name][0] if is_alone and readers[name][0].op_type in operators else None

    found, absorbed = [], set[str]()
    for node in graph.node:
        inputs = [decoded.get(name, Operand(name)) for name in node.input]
        outputs, proto, clamp = [Operand(name) for name in node.output], node, None
        if absorbed.intersection(node.output):
            continue
        if node.op_type in QOPERATORS and not attributes(node).get("channels_last"):
            proto, inputs, outputs = _of_qoperator(node)
        elif node.op_type == DEQUANTIZE:
            if readers[node.output[0]] and node.output[0] not in results:
                continue
            proto, inputs = _identity(node), [decoded[node.output[0]]]
        elif node.op_type == QUANTIZE:
            proto, inputs, outputs = _identity(node), inputs[:1], [_codes(node.output[0], node)]
        elif any(operand.scale for operand in inputs):
            for i, name in enumerate(node.output):
                between = only_reader(name, "Relu", "Clip") if len(outputs) == 1 else None
                if last := only_reader(between.output[0] if between else name, QUANTIZE):
                    outputs[i], clamp = _codes(last.output[0], last), between
                    absorbed.update([last.input[0], last.output[0]])
        found.append(Operation(node, proto, inputs, outputs, clamp))
    return found


def _codes(name: str, conversion: NodeProto) -> Operand:
    stated, (_, scale, offset) = attributes(conversion), [*conversion.input, ""][:3]
    along = stated.get("axis", 1), stated.get("block_size", 0)
    return Operand(name, scale, offset, *along, stated.get("output_dtype", 0))


def _identity(conversion: NodeProto) -> NodeProto:
    return helper.make_node("Identity", conversion.input[:1], conversion.output)


def _of_qoperator(node: NodeProto) -> tuple[NodeProto, list[Operand], list[Operand]]:
    row, stated = QOPERATORS[node.op_type], attributes(node)
    names = [*node.input, *[""] * 9]  # the last ones are optional
    has_filters_first = row.operator == "Conv" or stated.get("transB")
    inputs = [
        Operand(names[i], names[i + 1], names[i + 2], 0 if has_filters_first else -1)
        for i in range(len(node.input))[row.codes]
    ]
    if row.bias and names[row.bias]:
        inputs.append(Operand(names[row.bias]))
    proto = helper.make_node(row.operator, [operand.name for operand in inputs], node.output)
    proto.attribute.extend(a for a in node.attribute if a.name not in ("channels_last", "opset"))
    scale, offset = names[row.output_scale : row.output_scale + 2]
    return proto, inputs, [Operand(node.output[0], scale, offset)]
