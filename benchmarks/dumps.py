"""`trace --expect` on a MobileNetV2 with random weights: finding the form and the cause."""

import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.harness import Goal, Row, Timing
from benchmarks.trace import RELU, strided
from qtool.api.trace import trace_files

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulated_chip import BUGS, Chip, dump
from tflite_models import Builder

# For each stage: the expansion, the filters, how many blocks, and the first one's stride.
STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
STAGES += [(6, 160, 3, 2), (6, 320, 1, 1)]


def mobilenet_v2(rng):
    b = Builder()
    x = b.input((1, 224, 224, 3), "int8", 1e-30, 0)
    x = b.weighted(rng, "conv_2d", x, 32, **strided(2), **RELU)
    for expansion, filters, blocks, stride in STAGES:
        for block in range(blocks):
            wide, y = expansion * b.shape(x)[-1], x
            if expansion > 1:
                y = b.weighted(rng, "conv_2d", x, wide, (1, 1), **RELU)
            y = b.weighted(rng, "depthwise_conv_2d", y, wide, **strided(1 if block else stride))
            y = b.weighted(rng, "conv_2d", y, filters, (1, 1))
            x = b.layer("add", [x, y], b.like(y)) if block else y
    x = b.weighted(rng, "conv_2d", x, 1280, (1, 1), **RELU)
    window = {"filter_height": 7, "filter_width": 7, "padding": "valid", **strided(1)}
    x = b.layer("average_pool_2d", [x], b.like(x, (1, 1, 1, 1280)), **window)
    b.weighted(rng, "fully_connected", x, 1000)
    return b.build()


def rows():
    rng = np.random.default_rng(0)
    content, image = mobilenet_v2(rng), rng.integers(-128, 128, (1, 224, 224, 3), np.int8)
    chip = Chip(content)
    depthwise = [index for index, name in enumerate(chip.names) if "depthwise" in name]
    everywhere = dict.fromkeys(depthwise, BUGS["multiplier", "cut to its top 8"])
    cases = [
        ("a right chip, in bricks", None, "bricks", []),
        ("seams in one layer, in NCHW", {depthwise[2]: BUGS["seam", "column"]}, "nchw", ["seam"]),
        ("a bug in every depthwise layer", everywhere, "raw", ["multiplier"] * len(depthwise)),
        ("the same, from the output alone", everywhere, None, ["multiplier"]),
    ]
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as temporary:
        model, given = Path(temporary, "m.tflite"), Path(temporary, "in.npy")
        model.write_bytes(content)
        np.save(given, image)
        for number, (name, bugs, form, kinds) in enumerate(cases):
            outputs, dumps = chip.run(image, bugs), f"{temporary}/dumps{number}"
            if form:
                dump(chip, outputs, form, dumps)
            else:
                outputs[-1].tofile(dumps := f"{dumps}.bin")
            started = perf_counter()
            causes = trace_files(model, [given], expect=dumps)["expect"]["causes"]
            seconds = perf_counter() - started
            assert [cause["kind"] for cause in causes] == kinds, causes
            goal = Goal("seconds", seconds, 10, at_most=True)
            yield Row(f"MobileNetV2: {name}", {"trace --expect": Timing([seconds])}, [goal])
