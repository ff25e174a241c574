"""Seeded weights and importances for ggml's types, and ggml's own bytes for them.

`python tests/ggml_cases.py PREFIX` records the digests of what the llama.cpp in PREFIX writes.
"""

import ctypes
import hashlib
import json
import sys
from functools import cache
from pathlib import Path

import numpy as np

from qtool.types.table import parse

RECORDED = Path(__file__).parent / "data" / "ggml.json"
# ggml's number for each type, and the bytes that 256 values take.
TYPES = {
    "q8_0": (8, 272),
    "q4_0": (2, 144),
    "q4_1": (3, 160),
    "q5_0": (6, 176),
    "q5_1": (7, 192),
    "q2_k": (10, 84),
    "q3_k": (11, 110),
    "q4_k": (12, 144),
    "q5_k": (13, 176),
    "q6_k": (14, 210),
    "iq4_nl": (20, 144),
    "iq4_xs": (23, 136),
    "ggml_mxfp4": (39, 136),
}
# qtool has its own search for these.
GRID_TYPES = {
    "iq2_xxs": (16, 66),
    "iq2_xs": (17, 74),
    "iq2_s": (22, 82),
    "iq3_xxs": (18, 98),
    "iq3_s": (21, 110),
}
WIDTH = 768


def uniform(seed, *shape):
    """Numbers in [0, 1) from a hash, since NumPy may change what its generators give."""
    data = hashlib.shake_128(str(seed).encode()).digest(4 * int(np.prod(shape)))
    return np.frombuffer(data, "<u4").reshape(shape) / 2**32


def weights(rows=3, seed=0):
    """Each kind of block, in so many rows. Only exactly rounded operations make them."""

    def draw(name, *shape):
        return uniform((seed, name), *(shape or (rows, WIDTH)))

    def each(name, size):
        return draw(name, rows, WIDTH // size).repeat(size, axis=1)

    def octaves(name, size, low, high):
        return np.ldexp(1.0, (low + each(name, size) * (high - low)).astype(int))

    bell = draw(1) + draw(2) + draw(3) + draw(4) - 2
    kinds = {
        "ordinary": bell * 0.03,
        "float16": (bell * 0.03).astype(np.float16),
        "outliers": bell * 0.01 / (draw(5) + 1e-4),
        "zeros": np.where(draw(5) < each(6, 256) * 2, -0.0, 0.0),
        "positive": np.abs(bell) + each(5, 32),
        "negative": -np.abs(bell) - each(5, 32),
        "constant": each(5, 32) - 0.5,
        "nearly constant": (each(5, 32) - 0.9) * (1 + bell * octaves(6, 256, -25, -12)),
        "last bits": -each(5, 32) * (1 + np.floor(draw(6) * 3) * 2.0**-23),
        "sparse": bell * (draw(5) < 0.05),
        "empty sub-blocks": bell * (each(5, 32) < 0.5),
        "ties": np.round(bell * 8) / 2 * octaves(5, 32, -3, 3),
        "uneven": bell * octaves(5, 16, -24, 4),
        "subnormal": bell * octaves(5, 256, -149, -120),
        "tiny": bell * octaves(5, 256, -70, -40),
        "subnormal scales": bell * octaves(5, 256, -26, -8),
        "huge": bell * 2e3,
    }
    return {name: values.astype(np.float32) for name, values in kinds.items()}


def importances(seed=4):
    """None, and each kind of importance. With this seed, "lone" reaches each way to spill."""
    u = uniform((seed, "importance"), 3, WIDTH)
    holes = u[0] * (u[1] < 0.3) * (np.arange(WIDTH) % 256 >= 64) * (np.arange(WIDTH) < 512)
    kinds = {
        "usual": u[0] * u[0] / (u[1] + 0.01),
        "zeros": holes,
        # With about one column that counts in a sub-block, rounding errors make scales negative.
        "lone": u[0] * (u[1] < 0.04),
        "wide": np.ldexp(u[0], (u[2] * 60 - 30).astype(int)),
    }
    return {"none": None} | {name: values.astype(np.float32) for name, values in kinds.items()}


def digest(data):
    return hashlib.sha256(np.ascontiguousarray(data)).hexdigest()[:8]


@cache
def library(prefix):
    return ctypes.CDLL(str(Path(prefix) / "lib" / "libggml-base.so"))


def ggml_quantize(prefix, name, values, importance=None):
    number, nbytes = (TYPES | GRID_TYPES)[name]
    rows, width = values.shape
    out = np.empty((rows, width * nbytes // 256), np.uint8)
    sizes = map(ctypes.c_int64, (0, rows, width))
    given = None if importance is None else importance.ctypes
    library(prefix).ggml_quantize_chunk(number, values.ctypes, out.ctypes, *sizes, given)
    return out


def ggml_dequantize(prefix, name, data):
    out = np.empty(parse(name).count(data.size), np.float32)
    theirs = name.replace("_k", "_K").removeprefix("ggml_")
    function = getattr(library(prefix), f"dequantize_row_{theirs}")
    function(data.ctypes, out.ctypes, ctypes.c_int64(out.size))
    return out


def record(prefix):
    """For each type and importance: a digest for each kind of block, then one of all values."""
    kinds, found = weights(), {}
    for name in TYPES:
        for label, importance in importances().items():
            parts = [ggml_quantize(prefix, name, values, importance) for values in kinds.values()]
            parts.append(ggml_dequantize(prefix, name, np.concatenate(parts)))
            found[f"{name} {label}"] = " ".join(map(digest, parts))
    RECORDED.write_text(json.dumps(found, indent=0) + "\n")


if __name__ == "__main__":
    record(sys.argv[1])
