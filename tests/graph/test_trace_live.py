"""Every layer against live TFLite Micro, and LiteRT's reference, optimised and XNNPACK kernels."""

import platform
import sys

import numpy as np
import pytest
from conftest import assert_same

import qtool
from qtool.formats.tflite_model import parse
from qtool.graph.tflite import graph_of

if (sys.platform, platform.machine()) != ("linux", "x86_64"):
    pytest.skip("the rules are those of the runtimes' builds for x86-64", allow_module_level=True)

from layer_cases import KINDS, WEIGHTED, case
from tflite_models import LIVE, Builder, Live, schema, small_resnet, with_a_delay_line


def runs(runtime, content):
    """Whether the real runtime takes this model. It may crash on others, or misread them."""
    layer = graph_of(parse(content, "")).layers[-1]
    if layer.operator not in WEIGHTED.split():
        return not (layer.operator == "hard_swish" and layer.output.type_name == "int16")
    bias = layer.inputs.get("bias")
    types = layer.output.type_name, layer.input("weights").type_name, bias and bias.type_name
    if runtime != "tflite":
        return bool(bias) or layer.operator in ("transpose_conv", "fully_connected")
    if layer.operator == "fully_connected":
        return types[1] == "int8" or layer.input("weights").scales.size == 1
    return (layer.operator, *types) != ("transpose_conv", "int16", "int8", "int32")


def check(path, content, inputs, runtime, device):
    path.write_bytes(content)
    traced = qtool.trace(path, *inputs, match=runtime, device=device)
    for (name, got), want in zip(traced.items(), Live(content, runtime)(*inputs), strict=True):
        assert got.data.size == want.size, name
        assert_same(got.data, want.reshape(got.shape))


def check_cases(path, kind, dtype, seeds, device=None):
    cases = [case(kind, dtype, seed) for seed in range(seeds)]
    chosen = [(*found, runtime) for found in cases for runtime in LIVE if runs(runtime, found[0])]
    assert len(chosen) >= seeds
    for content, inputs, runtime in chosen:
        check(path / "model.tflite", content, inputs, runtime, device)


ALL = [(kind, dtype) for kind in KINDS for dtype in ("int8", "int16")]
ON_DEVICE = [pair for pair in ALL if KINDS[pair[0]][1] in WEIGHTED.split()]
ABSENT = [("hard_swish-unary", "int16")]


@pytest.mark.parametrize("kind, dtype", ON_DEVICE)
def test_layers_with_weights(kind, dtype, device, tmp_path):
    check_cases(tmp_path, kind, dtype, 12 if device == "cpu-vectorised" else 4, device)


@pytest.mark.parametrize("kind, dtype", [pair for pair in ALL if pair not in ON_DEVICE + ABSENT])
def test_other_layers(kind, dtype, tmp_path):
    check_cases(tmp_path, kind, dtype, 8 if dtype == "int8" else 3)


@pytest.mark.parametrize("runtime", LIVE)
@pytest.mark.parametrize("make, shape", [(small_resnet, (8, 8, 3)), (with_a_delay_line, (1, 4))])
def test_a_whole_model(make, shape, runtime, device, rng, tmp_path):
    content, images = make(rng), rng.integers(-128, 128, (5, *shape), np.int8)
    (tmp_path / "model.tflite").write_bytes(content)
    traced = qtool.trace(tmp_path / "model.tflite", images, match=runtime, device=device)
    live = Live(content, runtime)
    wanted = zip(*(live(image[None]) for image in images), strict=True)
    for got, want in zip(traced.values(), wanted, strict=True):
        assert_same(got, np.reshape(want, got.shape))


@pytest.mark.parametrize("runtime", LIVE)
@pytest.mark.parametrize("stated", ["INT32", "INT64"])
@pytest.mark.parametrize("operator", ["conv_2d", "transpose_conv", "fully_connected"])
def test_the_accumulator_that_a_16x8_layer_asks_for(operator, stated, runtime, rng, tmp_path):
    b = Builder()
    x, number = b.input((1, 8, 8, 8), "int16", 0.001), getattr(schema.TensorType, stated)
    b.weighted(rng, operator, x, 32, bias=None, quantized_bias_type=number)
    if runs(runtime, content := b.build()):
        codes = rng.integers(-(2**15), 2**15, (1, 8, 8, 8), np.int16)
        check(tmp_path / "model.tflite", content, [codes], runtime, None)


@pytest.mark.parametrize("runtime", ["tflite", "litert-ref"])
def test_the_precision_of_an_int16_softmaxs_beta(runtime, rng, tmp_path):
    for scale, beta in rng.uniform((1e-4, 0.3), (3e-4, 1.7), (12, 2)):
        b, shape = Builder(), (2**15, 2)
        x = b.input(shape, "int16", scale)
        b.layer("softmax", [x], b.tensor(shape, "int16", 2**-15), beta=beta)
        codes = np.int16([np.arange(2**15), np.zeros(2**15)]).T.copy()
        check(tmp_path / "model.tflite", b.build(), [codes], runtime, None)


@pytest.mark.parametrize("runtime", ["tflite", "litert-ref", "litert-opt"])
def test_requantize_gemm_on_int16_is_a_fully_connected_layer(runtime, device):
    checked = 0
    for seed in range(8):
        content, [a] = case("fully_connected-ties", "int16", seed)
        x, b, bias, output = *(layer := parse(content, "").nodes[0]).inputs, *layer.outputs
        if bias.type_name == "int64":
            stage = {"a_scale": x.scale, "b_scale": b.scales, "scale": output.scale}
            stage |= {"bias": bias.constant().values(), "match": runtime, "device": device}
            operands = a, b.constant().values().T
            [want] = Live(content, runtime)(a)
            assert_same(qtool.requantize_gemm(*operands, **stage), want)
            sums = qtool.requantize_gemm(*operands, dtype="int64", device=device)
            assert_same(qtool.requantize_gemm(sums, **stage), want)
            checked += 1
    assert checked
