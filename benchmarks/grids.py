"""The grid types: one thread beside ggml's own search, and a GPU beside all the cores.

The weights are heavy-tailed, like a model's. LLAMA_CPP names the folder that llama.cpp is in.
"""

import os
from functools import partial

import numpy as np

import qtool
from benchmarks.ggml import WIDTH, on_a_gpu
from benchmarks.harness import Goal, Row, race
from tests.ggml_cases import GRID_TYPES, ggml_dequantize, ggml_quantize

ROWS, GPU_ROWS = 64, 1 << 15


def rows():
    rng = np.random.default_rng(0)
    weights = (0.02 * rng.standard_t(8, (ROWS, WIDTH))).astype(np.float16)
    importance = rng.lognormal(size=WIDTH).astype(np.float32)
    yield from beside_ggml(weights.astype(np.float32), importance)
    yield from on_a_gpu(np.tile(weights, (GPU_ROWS // ROWS, 1)), importance, GRID_TYPES, repeats=2)


def beside_ggml(weights, importance):
    if not (prefix := os.environ.get("LLAMA_CPP")):
        yield Row("the grid types on one thread", note="not measured: set LLAMA_CPP")
        return

    def error(restored):
        return (importance * np.square(weights - restored.reshape(weights.shape))).sum(dtype=float)

    for name in GRID_TYPES:
        options = {"dtype": name, "importance": importance, "device": "cpu", "threads": 1}
        ours = partial(qtool.quantize, weights, **options)
        theirs = partial(ggml_quantize, prefix, name, weights, importance)
        timings = race({"qtool": ours, "ggml": theirs}, repeats=3)
        share = error(np.asarray(ours())) / error(ggml_dequantize(prefix, name, theirs()))
        goals = [
            Goal("times as fast as ggml", timings["ggml"].median / timings["qtool"].median, 5),
            Goal("weighted error, of ggml's", share, 1, at_most=True),
        ]
        pace = timings["qtool"].median / weights.size * 1e9
        yield Row(name, timings, goals, f"{pace:.0f} ns a weight")
