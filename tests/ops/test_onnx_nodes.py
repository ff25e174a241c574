"""ONNX's own node tests, from the installed package, bit for bit on every device."""

import importlib
import re
import warnings

import numpy as np
import onnx
import pytest
from conftest import many_programs
from onnx.backend.test.case import node

import qtool

MATCH = {"match": "onnxruntime"}
# These cast floats that are out of range to integers, which ONNX leaves undefined.
UNDEFINED = re.compile(r"test_cast_FLOAT(16)?_to_U?INT[24]")


def granularity(scale, axis=1, block_size=None):
    if block_size:
        return {"block_size": block_size, "block_axis": axis}
    return {"axis": axis} if scale.size > 1 else {}


def quantize_linear(device, dtype, x, scale, offset=None, output_dtype=None, **attributes):
    options = granularity(scale, **attributes) | MATCH
    return [qtool.quantize(x, dtype=dtype, scale=scale, offset=offset, device=device, **options)]


def dequantize_linear(device, dtype, q, scale, offset=None, **attributes):
    options = granularity(scale, **attributes) | MATCH
    return [qtool.dequantize(q, dtype=dtype, scale=scale, offset=offset, device=device, **options)]


def dynamic_quantize_linear(device, dtype, x):
    q = qtool.quantize(x, dtype=dtype, device=device, **MATCH)
    return [q, q.scale, q.offset]


def qlinear_matmul(device, dtype, a, a_scale, a_offset, b, b_scale, b_offset, scale, offset):
    given = {k: v for k, v in locals().items() if k not in ("a", "b")}
    return [qtool.requantize_gemm(a, b, **given, **MATCH)]


def matmul_integer(device, dtype, a, b, a_offset, b_offset):
    given = {"a_offset": a_offset, "b_offset": b_offset}
    return [qtool.requantize_gemm(a, b, dtype=dtype, device=device, **given, **MATCH)]


def cast(device, dtype, x, to, saturate=1, round_mode=b"up"):
    assert round_mode == b"up"
    overflow = "saturate" if saturate else "wrap"
    return [qtool.cast(x, dtype, overflow=overflow, device=device, **MATCH)]


OPERATORS = {
    "QuantizeLinear": quantize_linear,
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": dynamic_quantize_linear,
    "QLinearMatMul": qlinear_matmul,
    "MatMulInteger": matmul_integer,
    "Cast": cast,
}
with warnings.catch_warnings(action="ignore"):
    for operator in OPERATORS:
        importlib.import_module(f"{node.__name__}.{operator.lower()}")
CASES = {
    case.name: case
    for case in node._NodeTestCases
    if "expanded" not in case.name and not UNDEFINED.fullmatch(case.name)
}


def array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES.values()} == set(OPERATORS)
    assert len(CASES) >= 92


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
@many_programs
def test_node(name, device):
    [operator], [(inputs, outputs)] = CASES[name].model.graph.node, CASES[name].data_sets
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in operator.attribute}
    outputs = list(map(array, outputs))
    run = OPERATORS[operator.op_type]
    results = run(device, outputs[0].dtype, *map(array, inputs), **attributes)
    for got, want in zip(results, outputs, strict=True):
        assert (str(got.dtype), got.shape) == (want.dtype.name, want.shape)
        stored = np.asarray(got.data if isinstance(got, qtool.Tensor) else got)
        assert stored.tobytes() == onnx.numpy_helper.from_array(want).raw_data
