"""What `trace` does around an ONNX model's layers: dumps, kept tensors, floats and refusals."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_models
import onnxruntime
import pytest
from conftest import ROOT, assert_same
from harmed_models import dump_with_one_scale, harmed_onnx
from onnx_models import Network, live, quantize
from onnxruntime import quantization

import qtool
from qtool.errors import Notice


@pytest.fixture
def layers(folder, rng):
    """ONNX Runtime's layers of a small ResNet, by their names in a trace."""
    network = onnx_models.resnet(rng)
    network.save("float.onnx")
    np.save("x.npy", samples := network.samples(2))
    quantize("float.onnx", "m.onnx", samples, "QOperator", per_channel=True)
    nodes = onnx.load("m.onnx").graph.node
    tensors = live("m.onnx", [node.output[0] for node in nodes], samples)
    return dict(zip(qtool.trace("m.onnx", samples), tensors.values(), strict=True))


def expect(report, dumps, *flags, status):
    np.savez("dumps.npz", **dumps)
    return report("trace m.onnx x.npy --expect dumps.npz", *flags, status=status)["expect"]


def test_dumps_are_channels_first_unless_the_flag_says_otherwise(report, layers):
    assert "onnxruntime" in expect(report, layers, status=0)["reproduced_by"]
    expect(report, layers, "--dumps nchw", status=0)
    last = {name: np.moveaxis(array, 1, -1) for name, array in layers.items()}
    assert expect(report, last, status=1)["form"] == "nhwc"
    expect(report, last, "--dumps nhwc", status=0)


def test_a_fault_is_found_at_its_place_in_the_models_order(report, layers):
    layers["003_conv"][1, 6, 2, 3] ^= 4
    (layer,) = expect(report, {n: layers[n] for n in ("002_maxpool", "003_conv")}, status=1)[
        "layers"
    ][1:]
    assert [first["index"] for first in layer["first"]] == [[1, 6, 2, 3]]
    assert [axis["indices"] for axis in layer["where"]] == [[1], [6], [2], [3]]


def test_the_cause_of_a_fault_is_named(report, layers):
    kept = qtool.trace("m.onnx", "x.npy", keep="accumulators,constants")
    sums, bias, multiplier = (
        np.asarray(kept[f"003_conv.{part}"]) for part in ("accumulators", "bias", "multiplier")
    )
    steps = np.float32(sums + bias[:, None, None]) * multiplier[:, None, None]
    assert_same(np.uint8(np.rint(steps).clip(0, 255)), layers["003_conv"])
    dumps = {"002_maxpool": layers["002_maxpool"], "003_conv": np.uint8(steps.clip(0, 255))}
    found = expect(report, dumps, status=1)
    assert (found["first_differing"], found["causes"][0]["kind"]) == ("003_conv", "truncation")


@pytest.mark.parametrize("name", ["conv3_quant", "conv3_quantized", "3"])
def test_a_dump_may_have_the_name_of_its_node_or_its_tensor(report, layers, name):
    (layer,) = expect(report, {name: layers["003_conv"]}, status=0)["layers"]
    assert layer["name"] == "003_conv"


def test_another_runtimes_rules_apply_too(report, layers):
    fixed_point = qtool.trace("m.onnx", "x.npy", match="tflite", tensor="00[1-5]*")
    found = expect(
        report, {name: np.asarray(t) for name, t in fixed_point.items()}, "--match tflite", status=0
    )
    assert "tflite" in found["reproduced_by"]


class Exported(Network):
    """A QDQ model as training frameworks export it: weights and biases are still floats."""

    def rounded(self, x, scale, offset=0, dtype=np.uint8):
        parameters = self.constant(scale), self.constant(offset, dtype)
        return self.node(
            "DequantizeLinear", self.node("QuantizeLinear", x, *parameters), *parameters
        )

    def layer(self, x):
        weights = self.rounded(self.random(4, 4, 3, 3, terms=36), 0.006, dtype=np.int8)
        return self.node("Conv", x, weights, self.random(4), pads=[1] * 4)

    def traced(self):
        """Return the output of a trace, and that of ONNX Runtime with no option set."""
        self.save("m.onnx")
        x = self.samples(1)
        (wanted,) = onnxruntime.InferenceSession("m.onnx").run(None, {"x": x})
        *_, found = qtool.trace("m.onnx", x).values()
        return np.asarray(found), wanted


@pytest.mark.filterwarnings("error::qtool.errors.Notice")
def test_float_weights_a_float_bias_and_a_relu_are_fused(folder, rng):
    n = Exported(rng, 4, 30, 30)
    n.rounded(n.node("Relu", n.layer(n.rounded("x", 0.1, 60))), 0.02)
    assert_same(*n.traced())


def test_a_relu_that_clamps_keeps_a_layer_in_floats(folder, rng):
    n = Exported(rng, 4, 30, 30)
    n.rounded(n.node("Relu", n.layer(n.rounded("x", 0.1, 60))), 0.05, 128)
    with pytest.warns(Notice, match="runs 001_conv in floats"):
        found, wanted = n.traced()
    assert np.mean(found != wanted) < 0.01 and found.min() == 0


def test_two_roundings_in_a_row_are_named(folder, rng):
    n = Exported(rng, 4, 30, 30)
    n.rounded(n.layer(n.rounded(n.rounded("x", 0.1, 60), 0.07, 50)), 0.05, 128)
    with pytest.warns(Notice, match="session.disable_double_qdq_remover=1"):
        found, by_default = n.traced()
    assert (found != by_default).any()


def test_a_layer_in_floats_is_passed_over_by_expect(report, rng):
    n = Exported(rng, 4, 6, 6)
    n.node("ReduceMean", n.rounded(n.layer(n.rounded("x", 0.1, 60)), 0.05, 128), axes=[2, 3])
    n.save("m.onnx")
    np.save("x.npy", n.samples(1))
    with pytest.warns(Notice):
        dumps = {name: np.asarray(t) for name, t in qtool.trace("m.onnx", "x.npy").items()}
    dumps["002_reducemean"] = np.nextafter(dumps["002_reducemean"], 9)
    assert "floats" in expect(report, dumps, status=0)["layers"][-1]["passed_over"]


def test_what_cannot_be_traced_is_named(run, layers):
    assert "this is a float model" in run("trace float.onnx x.npy", status=2).stderr
    quantization.quantize_dynamic("float.onnx", "dynamic.onnx")
    assert "quantized dynamically" in run("trace dynamic.onnx x.npy", status=2).stderr
    np.save("last.npy", np.load("x.npy").transpose(0, 2, 3, 1))
    assert "takes [1, 3, 18, 15]" in run("trace m.onnx last.npy", status=2).stderr
    model = onnx.load("m.onnx")
    model.graph.node[3].input[1] = model.graph.node[0].input[1]
    onnx.save(model, "rescaled.onnx")
    assert "written with another scale" in run("trace rescaled.onnx x.npy", status=2).stderr


def test_the_hint_for_open_lengths_works(run, layers):
    model = onnx.load("m.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    onnx.save(model, "open.onnx")
    hint = run("trace open.onnx x.npy", status=2).stderr.partition("with python ")[2]
    hint = hint.replace("3,N", "3,18").replace("MODEL", "open.onnx")
    subprocess.run([sys.executable, *shlex.split(hint)], check=True)
    assert_same(qtool.trace("FIXED.onnx", "x.npy")["003_conv"], layers["003_conv"])


def test_damage_never_shows_as_a_fault_in_qtool(layers, rng):
    content, refused = Path("m.onnx").read_bytes(), 0
    for _ in range(40):
        damaged = bytearray(content)
        damaged[rng.integers(len(content))] = rng.integers(256)
        Path("bad.onnx").write_bytes(damaged)
        try:
            qtool.trace("bad.onnx", "x.npy")
        except qtool.Error:
            refused += 1
    assert 0 < refused < 40


def test_the_chips_guide_leads_from_the_accuracy_to_the_layer(run, rng):
    guide = (ROOT / "docs/chips.md").read_text().split("\n## ")[1]
    first, second = re.findall(r"(?m)^\$ qtool (.*)", guide)
    network = onnx_models.mobilenet(rng)
    network.save("float.onnx")
    np.save("samples.npy", samples := network.samples(4))
    np.save("in.npy", samples[:1])
    harmed_onnx("float.onnx", "int8.onnx", samples, "conv0", "outlier")
    text = run(first).stdout
    assert "001_conv: an outlier filter sets the one scale of its weights" in text
    quantize("float.onnx", "better.onnx", samples, "QOperator", per_channel=True)
    dump_with_one_scale("better.onnx", "005_conv", samples[:1], "dumps")
    text = run(second, status=1).stderr
    assert re.search(r"cause .*", guide)[0] in text and "the first is 005_conv" in text
