"""Live comparisons with ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import assert_same, many_programs
from kernel_inputs import every_numpy_code, probes
from onnx import helper, numpy_helper

import qtool

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
TYPES = ["uint8", "int8", "uint16", "int16", "int4", "uint4", "int2", "uint2", *FLOAT8]
GRAINS = {
    "tensor": ({}, {}, ()),
    "first-axis": ({"axis": 0}, {"axis": 0}, (12,)),
    "last-axis": ({"axis": -1}, {"axis": -1}, (70,)),
    "blocks": ({"block_size": 16}, {"block_size": 16, "axis": 1}, (12, 5)),
    "blocks-down": ({"block_size": 5, "block_axis": 0}, {"block_size": 5, "axis": 0}, (3, 70)),
}


def evaluate(nodes, outputs, **constants):
    graph = helper.make_graph(
        nodes,
        "test",
        [],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 25)], ir_version=12)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {})


def quantize_and_back(x, scale, offset, **attributes):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes),
        helper.make_node("Cast", ["q"], ["codes"], to=onnx.TensorProto.FLOAT),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["back"], **attributes),
    ]
    return evaluate(nodes, ["codes", "back"], x=x, s=scale, z=offset)


@pytest.mark.parametrize("grain", GRAINS)
@pytest.mark.parametrize("name", TYPES)
@many_programs
def test_quantize_and_dequantize(name, grain, device, rng):
    options, attributes, shape = GRAINS[grain]
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    scale = rng.uniform(0.01, 0.3, shape).astype(np.float32)
    offset = rng.integers(0, 1 if "float" in name else 2 if name.endswith("2") else 8, shape)
    # Dequantized half steps are ties, or as near to them as float32 gets.
    halves = rng.integers(-600, 600, (12, 70)) // (
        1 if dtype.itemsize > 1 else rng.choice([1, 40], (12, 70))
    )
    x = np.asarray(qtool.dequantize(halves.astype(np.int16), scale=scale / 2, **options))
    codes, back = quantize_and_back(x, scale, offset.astype(np.int8).astype(dtype), **attributes)
    q = qtool.quantize(
        x, dtype=name, scale=scale, offset=offset, match="onnx", device=device, **options
    )
    assert_same(np.asarray(q, np.float32), codes)
    assert_same(qtool.dequantize(q, match="onnx", device=device), back)


@pytest.mark.parametrize("name", FLOAT8)
def test_every_float8_code_and_midpoint(name, device):
    dtype = every_numpy_code(name).dtype
    x = np.append(probes(every_numpy_code(name).astype(np.float32)), np.float32([1e9, -1e9]))
    codes, _ = quantize_and_back(x, np.float32(1), np.zeros((), dtype))
    assert_same(qtool.quantize(x, dtype=name, scale=1, device=device), codes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name, overflow",
    [(name, "saturate") for name in (*TYPES, "float16", "bfloat16", "bool")]
    + [(name, "wrap") for name in FLOAT8],
)
def test_cast(name, overflow):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    floats = np.float32([0, 0.49, 0.5, 0.7, 1, 1.3, 1.5, 2.5, 6.5, 470, 7e4, 3.4e38, np.inf])
    floats = np.concatenate([floats, -floats])
    if "int" in name:  # out of range, ONNX leaves the result undefined
        limits = ml_dtypes.iinfo(dtype)
        floats = floats[(floats >= limits.min) & (floats <= limits.max)]
    attributes = {"saturate": 0} if overflow == "wrap" else {}
    nodes = [
        helper.make_node(
            "Cast", ["x"], ["y"], to=helper.np_dtype_to_tensor_dtype(dtype), **attributes
        ),
        helper.make_node("Cast", ["y"], ["wide"], to=onnx.TensorProto.FLOAT),
    ]
    for x in (floats, np.int32([0, 1, -1, 3, 9, 200, -129, 70000])):
        [want] = evaluate(nodes, ["wide"], x=x)
        got = qtool.cast(x, name, overflow=overflow, match="onnxruntime")
        assert_same(np.asarray(got, np.float32), want)


def operands(a_type, b_type, rng):
    """B has seven bits, since ONNX Runtime's sums of pairs saturate on a CPU without VNNI."""
    a = rng.integers(0, 256, (2, 19, 75)).astype(a_type)
    low = -64 if b_type is np.int8 else 0
    b = rng.integers(low, low + 128, (75, 37)).astype(b_type)
    return a, b, a_type(9), rng.integers(0, 9, 37).astype(b_type)


@pytest.mark.parametrize(
    "a_type, b_type", [(np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8)]
)
def test_products(a_type, b_type, device, rng):
    a, b, za, zb = operands(a_type, b_type, rng)
    sa, sb, so, zo = (
        np.float32(0.02),
        rng.uniform(0.001, 0.01, 37).astype(np.float32),
        np.float32(0.11),
        a_type(40),
    )
    nodes = [
        helper.make_node("MatMulInteger", ["a", "b", "za", "zb"], ["acc"]),
        helper.make_node("QLinearMatMul", ["a", "sa", "za", "b", "sb", "zb", "so", "zo"], ["y"]),
    ]
    acc, y = evaluate(nodes, ["acc", "y"], a=a, b=b, za=za, zb=zb, sa=sa, sb=sb, so=so, zo=zo)
    common = {"a_offset": za, "b_offset": zb, "device": device}
    assert_same(qtool.requantize_gemm(a, b, dtype="int32", **common), acc)
    fused = qtool.requantize_gemm(
        a, b, a_scale=sa, b_scale=sb, scale=so, offset=zo, match="onnxruntime", **common
    )
    assert_same(fused, y)
