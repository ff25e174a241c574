"""`qtool verify` on a MobileNetV2 of 224x224 with 32 samples, as a whole process.

The network has random weights, and ONNX Runtime's tool quantizes it.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Goal, Row, Timing
from benchmarks.processes import QTOOL, measured, peak_mib

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from onnx_models import mobilenet, quantize

SAMPLES, MOST_SECONDS = 32, 30
BLOCKS = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
BLOCKS += [(6, 160, 3, 2), (6, 320, 1, 1)]


def rows():
    network = mobilenet(np.random.default_rng(0), 224, 32, BLOCKS, 1280, 1000)
    with tempfile.TemporaryDirectory() as folder:
        original, quantized, samples = (f"{folder}/{n}" for n in ("f.onnx", "q.onnx", "x.npy"))
        network.save(original)
        np.save(samples, network.samples(SAMPLES))
        quantize(original, quantized, np.load(samples)[:4], per_channel=True)
        started = time.perf_counter()
        peak = peak_mib(measured(QTOOL, "verify", original, quantized, "--input", samples, "-q"))
        seconds = time.perf_counter() - started
    yield Row(
        f"MobileNetV2, {SAMPLES} samples",
        {"qtool verify": Timing([seconds])},
        [Goal("seconds", seconds, MOST_SECONDS, at_most=True)],
        f"{peak:.0f} MiB at the peak",
    )
