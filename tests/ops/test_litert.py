"""Live comparisons with LiteRT's reference, optimised and XNNPACK kernels, on one-op models."""

import sys
from typing import NamedTuple

import numpy as np
import pytest
from conftest import assert_same

import qtool

if sys.platform != "linux":
    pytest.skip("the test extra has LiteRT on Linux only", allow_module_level=True)

import flatbuffers
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

RESOLVERS = {
    "litert-ref": OpResolverType.BUILTIN_REF,
    "litert-opt": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.BUILTIN,
}
runtimes = pytest.mark.parametrize("runtime", RESOLVERS)


class Operand(NamedTuple):
    array: np.ndarray
    scale: object = None
    offset: int = 0


def evaluate(runtime, op, *operands):
    """The first operand is the input, the last the output's form, and the rest are constant."""
    graph, buffers = schema.SubGraphT(), [schema.BufferT()]
    graph.tensors, last = [], len(operands) - 1
    for index, (array, scale, offset) in enumerate(operands):
        tensor = schema.TensorT()
        tensor.shape, tensor.name = list(array.shape), f"t{index}"
        tensor.type = getattr(schema.TensorType, array.dtype.name.upper())
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.ravel(scale).tolist()
            tensor.quantization.zeroPoint = [offset] * np.size(scale)
        if 0 < index < last:
            tensor.buffer = len(buffers)
            buffers.append(schema.BufferT())
            buffers[-1].data = np.frombuffer(array.tobytes(), np.uint8)
        graph.tensors.append(tensor)
    operator, code, model = schema.OperatorT(), schema.OperatorCodeT(), schema.ModelT()
    operator.inputs, operator.outputs = list(range(last)), [last]
    if op == "FULLY_CONNECTED":
        operator.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
        operator.builtinOptions = schema.FullyConnectedOptionsT()
    code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, op)
    graph.inputs, graph.outputs, graph.operators = [0], [last], [operator]
    model.version, model.operatorCodes, model.subgraphs, model.buffers = 3, [code], [graph], buffers
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    interpreter = Interpreter(
        model_content=bytes(builder.Output()), experimental_op_resolver_type=RESOLVERS[runtime]
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, operands[0].array)
    interpreter.invoke()
    return interpreter.get_tensor(last)


@runtimes
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantize_and_dequantize(runtime, dtype, device, rng):
    scale = np.float32(0.0371)
    x = (rng.integers(-300, 300, 4096) / 2 * scale).astype(np.float32)
    want = evaluate(runtime, "QUANTIZE", Operand(x), Operand(x.astype(dtype), scale, 11))
    q = qtool.quantize(x, dtype=dtype, scale=scale, offset=11, match=runtime, device=device)
    assert_same(q, want)
    back = evaluate(runtime, "DEQUANTIZE", Operand(want, scale, 11), Operand(x))
    assert_same(qtool.dequantize(q, match=runtime, device=device), back)


@runtimes
@pytest.mark.parametrize("scale", [0.1, 0.2, 0.0777])
def test_requantize(runtime, scale, device):
    codes = np.arange(-128, 128, dtype=np.int8)
    want = evaluate(runtime, "QUANTIZE", Operand(codes, 0.05, -3), Operand(codes, scale, 7))
    options = {"input_scale": 0.05, "input_offset": -3, "scale": scale, "offset": 7}
    assert_same(qtool.quantize(codes, dtype="int8", match=runtime, device=device, **options), want)


@runtimes
@pytest.mark.parametrize("per_column", [False, True])
def test_fully_connected(runtime, per_column, device, rng):
    a, b = rng.integers(-8, 8, (64, 32), np.int8), rng.integers(-7, 8, (16, 32), np.int8)
    bias = rng.integers(-99, 99, 16, np.int32)
    b_scale = np.float32(rng.choice([0.25, 0.125, 0.3], 16) if per_column else 0.25)
    want = evaluate(
        runtime,
        "FULLY_CONNECTED",
        Operand(a, 0.5, 2),
        Operand(b, b_scale),
        Operand(bias, 0.5 * b_scale),
        Operand(np.zeros((64, 16), np.int8), 0.5, -5),
    )
    options = {"a_scale": 0.5, "a_offset": 2, "b_scale": b_scale, "scale": 0.5, "offset": -5}
    got = qtool.requantize_gemm(
        a, b, transpose_b=True, bias=bias, match=runtime, device=device, **options
    )
    assert_same(got, want)
