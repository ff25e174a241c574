"""ggml's types in memory: one thread beside ggml's own code, and a GPU beside all the cores.

LLAMA_CPP names the folder in which llama.cpp is installed.
"""

import os
from functools import partial

import numpy as np

import qtool
from benchmarks.harness import Goal, Row, race
from qtool.devices import open_device
from qtool.errors import DeviceError
from qtool.run.workers import usable_cpus
from tests.ggml_cases import TYPES, ggml_quantize

WIDTH = 4096
GPU_ROWS = 1 << 16


def rows():
    rng = np.random.default_rng(0)
    weights = (0.02 * rng.standard_normal((256, WIDTH), np.float32)).astype(np.float16)
    importance = rng.lognormal(size=WIDTH).astype(np.float32)
    yield from beside_ggml(weights, importance)
    yield from on_a_gpu(np.tile(weights, (GPU_ROWS // len(weights), 1)), importance)


def beside_ggml(weights, importance):
    """qtool also widens the float16 values and measures its error. ggml is given float32."""
    if not (prefix := os.environ.get("LLAMA_CPP")):
        yield Row("ggml's types on one thread", note="not measured: set LLAMA_CPP")
        return
    wide = weights.astype(np.float32)
    for name in TYPES:
        for given in (None, importance):
            options = {"dtype": name, "importance": given, "stats": True}
            ours = partial(qtool.quantize, weights, device="cpu", threads=1, **options)
            theirs = partial(ggml_quantize, prefix, name, wide, given)
            assert np.array_equal(ours().data, theirs())
            timings = race({"qtool": ours, "ggml": theirs}, repeats=3)
            times = timings["ggml"].median / timings["qtool"].median
            yield Row(
                name + " with importance" * (given is not None),
                timings,
                [Goal("times as fast as ggml", times, 1)],
                f"{timings['qtool'].median / weights.size * 1e9:.2f} ns a weight",
            )


def on_a_gpu(weights, importance, names=("q4_k", "q6_k", "iq4_xs"), repeats=9):
    """From an array on the host to another, with the error measured."""
    try:
        device = open_device("cl:gpu")[0]
    except DeviceError:
        yield Row("ggml's types on a GPU", note="not measured: there is none")
        return
    for name in names:
        quantize = partial(qtool.quantize, weights, dtype=name, importance=importance, stats=True)
        outputs = {side: quantize(device=side).data for side in ("cl:gpu", "cpu")}
        assert np.array_equal(*outputs.values())
        timings = race(
            {side: partial(quantize, device=side, out=out) for side, out in outputs.items()},
            repeats,
        )
        times = timings["cpu"].median / timings["cl:gpu"].median
        yield Row(
            f"{name} with importance, {weights.size >> 20} Mi float16 values",
            timings,
            [Goal(f"times as fast as {usable_cpus()} cores", times, 2)] * (name == "q4_k"),
            device.description,
        )
