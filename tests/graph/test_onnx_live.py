"""Every layer of an ONNX trace equals ONNX Runtime's, on models that its own tool quantized."""

import numpy as np
import onnx
import onnx_models
import onnxruntime
import pytest
from conftest import assert_same
from onnx import helper, numpy_helper
from onnx_models import NETWORKS, live, quantize

import qtool

SETTINGS = [
    {"form": "QDQ", "codes": "uint8", "per_channel": True},
    {"form": "QDQ", "codes": "int8"},
    {"form": "QOperator", "codes": "int8", "per_channel": True},
    {"form": "QOperator", "codes": "uint8", "weights": "uint8"},
]


def save(network, count=3, **options):
    network.save("float.onnx")
    np.save("x.npy", samples := network.samples(count))
    quantize("float.onnx", "m.onnx", samples[:2], **options)
    return samples


def assert_layers_equal(report, samples, *flags):
    found = report("trace m.onnx x.npy -o layers.npz", *flags)
    wanted = live("m.onnx", [layer["tensor"] for layer in found["layers"]], samples)
    with np.load("layers.npz") as layers:
        for layer in found["layers"]:
            assert_same(layers[layer["name"]], wanted[layer["tensor"]])
        last = found["layers"][-1]  # asking for all tensors must not have changed what is fused
        assert_same(layers[last["name"]], live("m.onnx", [last["tensor"]], samples)[last["tensor"]])
    return found


@pytest.mark.parametrize(
    "options", SETTINGS, ids=lambda options: "-".join(map(str, options.values()))
)
@pytest.mark.parametrize("network", NETWORKS)
def test_every_layer_equals_onnx_runtime(report, rng, network, options):
    found = assert_layers_equal(report, save(network(rng), **options))
    assert found["match"] == "onnxruntime"
    assert not [layer for layer in found["layers"] if layer["rule"] == "inexact"]
    is_int8_qdq = (options["form"], options["codes"]) == ("QDQ", "int8")
    assert ["qdqisint8allowed" in text for text in found["warnings"]] == [True] * is_int8_qdq


def test_layers_with_weights_run_on_each_device(report, rng, device):
    found = assert_layers_equal(report, save(onnx_models.mobilenet(rng)), "-d", device)
    assert {layer["runs_on"] for layer in found["layers"] if "conv" in layer["name"]} == {device}


def qlinear(operator, shapes, parameters, dtype, **attributes):
    """Save one QOperator node. Each input and the output have a scale and an offset."""
    number, names, constants = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [], {}
    for name, (scale, offset) in zip([*"ab"[: len(shapes)], "y"], parameters, strict=True):
        constants |= {f"{name}s": np.float32(scale), f"{name}z": np.array(offset, dtype)}
        names += [name, f"{name}s", f"{name}z"]
    names.remove("y")
    node = helper.make_node(operator, names, ["y"], domain="com.microsoft", **attributes)
    inputs = [
        helper.make_tensor_value_info(n, number, s) for n, s in zip("ab", shapes, strict=False)
    ]
    tensors = [numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()]
    graph = helper.make_graph([node], "test", inputs, [onnx.ValueInfoProto(name="y")], tensors)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), "m.onnx")


WINDOW = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 2], "ceil_mode": 1}


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    "operator, shapes, attributes",
    [
        ("QLinearAdd", [(256, 256), (256, 256)], {}),
        ("QLinearAdd", [(256, 1), (1, 256)], {}),
        ("QLinearAdd", [(1, 256), (256, 1)], {}),
        ("QLinearMul", [(256, 1), (1, 256)], {}),
        ("QLinearSigmoid", [(1, 256)], {}),
        ("QLinearLeakyRelu", [(1, 256)], {"alpha": 0.25}),
        ("QLinearSoftmax", [(500, 10)], {"axis": -1, "opset": 17}),
        ("QLinearSoftmax", [(1, 40, 3, 4)], {"axis": 2, "opset": 12}),
        ("QLinearGlobalAveragePool", [(1, 500, 2, 3)], {"channels_last": 0}),
        ("QLinearAveragePool", [(1, 50, 8, 8)], WINDOW),
        ("QLinearAveragePool", [(1, 50, 8, 8)], WINDOW | {"count_include_pad": 1}),
    ],
)
def test_each_kernel_on_all_codes(folder, rng, dtype, operator, shapes, attributes):
    lowest = np.iinfo(dtype).min
    for ties in [False, True] * 2:
        scales = rng.integers(1, 9, 3) / 100 if ties else rng.uniform(0.01, 0.1, 3)
        parameters = list(zip(scales, lowest + rng.integers(0, 256, 3), strict=True))
        if operator in ("QLinearSoftmax", "QLinearSigmoid"):
            parameters[-1] = 1 / (255 + ties), lowest
        qlinear(operator, shapes, parameters[-len(shapes) - 1 :], dtype, **attributes)
        codes = [rng.permutation(np.prod(s)).astype(dtype).reshape(s) for s in shapes]
        session = onnxruntime.InferenceSession("m.onnx")
        (wanted,) = session.run(None, dict(zip("ab", codes, strict=False)))
        (found,) = qtool.trace("m.onnx", *codes).values()
        assert_same(found, wanted)
