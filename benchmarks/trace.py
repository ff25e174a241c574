"""`qtool.trace` with every layer kept, on one thread, beside TFLite Micro and LiteRT.

It builds MLPerf Tiny's ResNet and MobileNetV1 with random weights. $QTOOL_BENCHMARK_MODELS adds
`.tflite` files of one input each, separated as in $PATH.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import qtool
from benchmarks.harness import Goal, Row, Timing, race
from benchmarks.processes import QTOOL, agree, measured, peak_mib
from qtool.formats.tflite_model import parse

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from tflite_models import LIVE, Builder, Live

EXAMPLES = 1024
# The peers run one input at a time, so their time is scaled up from this many.
PEER_EXAMPLES = {"tflite": 16, "litert-ref": 16, "litert-opt": 128, "xnnpack": 512}
KEPT_BYTES = 1 << 29  # a larger model runs in several calls, to keep no more than this
NAMES = {
    "tflite": "TFLite Micro",
    "litert-ref": "LiteRT, reference",
    "litert-opt": "LiteRT, optimised",
    "xnnpack": "LiteRT, XNNPACK",
}
RELU = {"fused_activation_function": "relu"}


def strided(stride):
    return {"stride_h": stride, "stride_w": stride}


def classifier(b, rng, x, classes):
    _, height, width, channels = b.shape(x)
    window = {"filter_height": height, "filter_width": width, "padding": "valid", **strided(1)}
    x = b.layer("average_pool_2d", [x], b.like(x, (1, 1, 1, channels)), **window)
    x = b.layer("reshape", [x, b.constant([1, channels])], b.like(x, (1, channels)))
    x = b.weighted(rng, "fully_connected", x, classes, per_channel=False)
    b.layer("softmax", [x], b.tensor((1, classes), "int8", 1 / 256, -128), beta=1.0)
    return b.build()


def resnet(rng):
    b = Builder()
    x = b.weighted(rng, "conv_2d", b.input((1, 32, 32, 3), "int8", 1e-9, -128), 16, **RELU)
    for filters, stride in [(16, 1), (32, 2), (64, 2)]:
        y = b.weighted(rng, "conv_2d", x, filters, **strided(stride), **RELU)
        y = b.weighted(rng, "conv_2d", y, filters)
        if stride > 1:
            x = b.weighted(rng, "conv_2d", x, filters, (1, 1), **strided(stride))
        x = b.layer("add", [x, y], b.like(y), **RELU)
    return classifier(b, rng, x, 10)


def mobilenet(rng):
    b = Builder()
    x = b.input((1, 96, 96, 3), "int8", 1e-15, -128)
    x = b.weighted(rng, "conv_2d", x, 8, **strided(2), **RELU)
    blocks = [(16, 1), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2), *[(128, 1)] * 5]
    for filters, stride in [*blocks, (256, 2), (256, 1)]:
        x = b.weighted(rng, "depthwise_conv_2d", x, b.shape(x)[-1], **strided(stride), **RELU)
        x = b.weighted(rng, "conv_2d", x, filters, (1, 1), **RELU)
    return classifier(b, rng, x, 2)


def each(live, inputs):
    for x in inputs:
        live(x)


def speed(name, path, model, inputs):
    content = path.read_bytes()
    together = max(1, KEPT_BYTES // sum(node.outputs[0].size for node in model.nodes))

    def ours():
        for first in range(0, EXAMPLES, together):
            qtool.trace(path, inputs[first : first + together], threads=1)

    contenders = {"qtool": ours}
    for runtime in LIVE:
        live = Live(content, runtime)
        traced = qtool.trace(path, inputs[0], match=runtime)
        for (layer, got), want in zip(traced.items(), live(inputs[0]), strict=True):
            agree(got.data.ravel(), want.ravel(), f"{runtime} in {layer}")
        contenders[NAMES[runtime]] = partial(each, live, inputs[: PEER_EXAMPLES[runtime]])
    timings = race(contenders, repeats=3)
    for runtime, peer in NAMES.items():
        factor = EXAMPLES / PEER_EXAMPLES[runtime]
        timings[peer] = Timing([seconds * factor for seconds in timings[peer].seconds])
    goals = [
        Goal(f"times {peer}", timings[peer].median / timings["qtool"].median, least)
        for peer, least in [(NAMES["tflite"], 8), (NAMES["xnnpack"], 1)]
    ]
    note = "the peers' times are scaled from fewer inputs; only qtool's includes reading the model"
    return Row(f"{name}: {EXAMPLES:,} inputs, {len(model.nodes)} layers", timings, goals, note)


def memory(name, path, inputs, folder):
    peaks = {}
    for count in (EXAMPLES, 2 * EXAMPLES):
        np.save(folder / "in.npy", np.resize(inputs, (count, *inputs.shape[1:])))
        options = "-o", folder / "layers.npz", "--threads", 1, "-q"
        peaks[count] = peak_mib(measured(QTOOL, "trace", path, folder / "in.npy", *options))
        (folder / "layers.npz").unlink()
    few, many = peaks.values()
    note = ", ".join(f"{peak:.0f} MiB for {count:,}" for count, peak in peaks.items())
    goal = Goal("growth of the peak", many / few, 1.1, at_most=True)
    return Row(f"{name}: the command's memory", goals=[goal], note=note)


def rows():
    rng = np.random.default_rng(0)
    given = filter(None, os.environ.get("QTOOL_BENCHMARK_MODELS", "").split(os.pathsep))
    models = {"ResNet, 32x32": resnet(rng), "MobileNetV1, 96x96": mobilenet(rng)}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, content in (models | {Path(p).stem: Path(p).read_bytes() for p in given}).items():
            path, model = folder / "model.tflite", parse(content, name)
            path.write_bytes(content)
            [x] = model.inputs
            inputs = rng.integers(-128, 128, (EXAMPLES, *x.shape), np.int8).astype(x.dtype.storage)
            yield speed(name, path, model, inputs)
            if name in models:
                yield memory(name, path, inputs, folder)
