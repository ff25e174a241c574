"""`verify` on a float graph and its quantized form, in which one layer is harmed on purpose."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx_models
import pytest
from harmed_models import HARMS, harmed_onnx, tflite_pair
from onnx_models import live, quantize

import qtool

COMMAND = "verify float.onnx int8.onnx --input x.npy"


def save_pair(network, **options):
    network.save("float.onnx")
    np.save("x.npy", samples := network.samples(8))
    quantize("float.onnx", "int8.onnx", samples, **options)
    return samples


@pytest.mark.parametrize(
    "network, form, node, harm",
    [
        ("resnet", "QDQ", "conv3", "outlier"),
        ("resnet", "QOperator", "add6", "clipping"),
        ("mobilenet", "QDQ", "conv8", "unused-range"),
        ("mobilenet", "QOperator", "conv11", "outlier"),
        ("inception", "QDQ", "conv2", "changed"),
        ("audio", "QOperator", "conv2", "clipping"),
        ("attention", "QDQ", "matmul2", "changed"),
    ],
)
def test_the_harmed_onnx_layer_ranks_first(report, rng, network, form, node, harm):
    built = getattr(onnx_models, network)(rng)
    built.save("float.onnx")
    np.save("x.npy", samples := built.samples(8))
    harmed_onnx("float.onnx", "int8.onnx", samples, node, harm, form=form)
    layers = report(COMMAND)["layers"]
    worst, shares = layers[0], [layer["share"] for layer in layers]
    assert (worst["node"].removesuffix("_quant"), worst["cause"]["kind"]) == (node, harm)
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)
    assert worst["remedies"][0]["sqnr_db"] > worst["sqnr_db"] + 10


@pytest.mark.parametrize("layer, harm", list(enumerate(HARMS)))
def test_the_harmed_tflite_layer_ranks_first(report, rng, layer, harm):
    np.save("x.npy", tflite_pair(rng, "float.tflite", "int8.tflite", layer, harm))
    found = report("verify float.tflite int8.tflite --input x.npy")
    worst = found["layers"][0]
    assert (int(worst["name"][:3]), worst["cause"]["kind"]) == (layer, harm)
    assert worst["share"] > 0.9 and not found["warnings"]


def test_the_figures_are_those_of_the_two_models_outputs(report, rng):
    network = onnx_models.resnet(rng)
    samples, name = save_pair(network), network.nodes[-1].name
    a, b = (live(path, [name], samples)[name] for path in ("float.onnx", "int8.onnx"))
    found = report(COMMAND)
    assert found["sqnr_db"] == pytest.approx(10 * np.log10(np.sum(a**2) / np.sum((a - b) ** 2)))
    assert found["top1_agreement"] == np.mean(a.argmax(1) == b.argmax(1))
    (pool,) = (layer for layer in found["layers"] if "maxpool" in layer["name"])
    assert (pool["share"], pool["sqnr_db"]) == (0, None)


def test_batches_of_samples_change_nothing(report, rng, monkeypatch):
    save_pair(onnx_models.resnet(rng))
    whole = report(COMMAND)["layers"]
    monkeypatch.setattr("qtool.graph.verify.trials.BATCH_VALUES", 2500)
    for layer, batched in zip(whole, report(COMMAND)["layers"], strict=True):
        assert batched["share"] == pytest.approx(layer["share"])
        assert batched["cause"] == layer["cause"]


def test_a_remedy_gives_what_it_promises(run, report, rng):
    network = onnx_models.resnet(rng)
    network.save("float.onnx")
    np.save("x.npy", samples := network.samples(8))
    harmed_onnx("float.onnx", "int8.onnx", samples, "conv3", "outlier")
    text = run(COMMAND, "--plot ranking.svg").stdout
    assert "filter 0 reaches" in text and "a scale per channel would take it from" in text
    assert "_conv" in Path("ranking.svg").read_text()
    (remedy,) = report(COMMAND)["layers"][0]["remedies"]
    quantize("float.onnx", "int8.onnx", samples, per_channel=True)
    (layer,) = (layer for layer in report(COMMAND)["layers"] if layer["node"] == "conv3")
    assert layer["sqnr_db"] == pytest.approx(remedy["sqnr_db"], abs=0.5)


def test_the_float_model_may_still_have_its_batch_normalisation(report, rng):
    from onnxruntime.quantization.shape_inference import quant_pre_process

    n = onnx_models.Network(rng, 3, 8, 8)
    numbers = [n.constant(rng.uniform(0.5, 2, 4)) for _ in range(4)]
    n.classifier(n.node("Relu", n.node("BatchNormalization", n.conv("x", 4, 3, 3, 3), *numbers)), 4)
    n.save("float.onnx")
    np.save("x.npy", samples := n.samples(4))
    quant_pre_process("float.onnx", "folded.onnx", skip_symbolic_shape=True)
    quantize("folded.onnx", "int8.onnx", samples)
    assert min(layer["sqnr_db"] or 99 for layer in report(COMMAND)["layers"]) > 30


def test_each_mistake_gets_one_error(run, rng):
    samples = save_pair(onnx_models.resnet(rng))
    onnx_models.resnet(rng).save("retrained.onnx")
    onnx_models.mobilenet(rng).save("other.onnx")
    deeper = onnx_models.resnet(np.random.default_rng(2026))
    deeper.node("Softmax", deeper.nodes[-1].name)
    deeper.save("deeper.onnx")
    tflite_pair(rng, "float.tflite", "int8.tflite")
    Path("cut.onnx").write_bytes(Path("int8.onnx").read_bytes()[:900])
    Path("cut.tflite").write_bytes(Path("int8.tflite").read_bytes()[:900])
    wrong = onnx.load("int8.onnx")
    wrong.opset_import[0].version = 99
    onnx.save(wrong, "future.onnx")
    np.save("last.npy", samples.transpose(0, 2, 3, 1))
    np.save("nan.npy", np.where(samples > 2, np.nan, samples))
    for arguments, words in {
        "retrained.onnx int8.onnx --input x.npy": "their weights are unrelated",
        "other.onnx int8.onnx --input x.npy": "not the same network: their inputs are",
        "deeper.onnx int8.onnx --input x.npy": "not the same network",
        "int8.onnx float.onnx --input x.npy": "name the float model first",
        "float.onnx float.onnx --input x.npy": "a float model too",
        "float.tflite int8.onnx --input x.npy": "two .tflite or two .onnx",
        "float.onnx cut.onnx --input x.npy": "damaged ONNX model",
        "float.tflite cut.tflite --input x.npy": "damaged TFLite model",
        "float.onnx future.onnx --input x.npy": "cannot run future.onnx",
        "float.onnx int8.onnx": "give --input",
        "float.onnx int8.onnx --input last.npy": "the model takes [1, 3, 18, 15]",
        "float.onnx int8.onnx --input nan.npy": "NaN or infinity in sample 0",
        "float.onnx int8.onnx --input x.npy --input x.npy": "has 1 input, and got 2",
        "float.onnx int8.onnx --input x.npy --max-kl 1": "--max-kl",
        "float.onnx int8.onnx --input x.npy --plot x.npy": "--plot writes",
    }.items():
        (message,) = run("verify", arguments, status=2).stderr.splitlines()
        assert words in message


def test_python_takes_arrays_and_tells_of_its_progress(folder, rng):
    samples, done = save_pair(onnx_models.attention(rng)), []

    @contextmanager
    def progress(label, total):
        yield done.append
        assert total / 2 < sum(done) <= total

    assert qtool.verify("float.onnx", "int8.onnx", input=samples, progress=progress)["samples"] == 8
