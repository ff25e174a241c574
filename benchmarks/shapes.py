"""Awkward shapes, whole process: memory stays small, and time near that of a plain NumPy script."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Goal, Row
from benchmarks.processes import (
    MIB,
    QTOOL,
    agree,
    compile_package,
    fresh_race,
    measured,
    peak_mib,
    sample,
)

LOAD = "import sys, numpy as np; x = np.load(sys.argv[1]); "
SAVE = "\nnp.save(sys.argv[-1], y)"
BLOCKS_DOWN = "y = np.rint(x / (np.abs(x).max(0) / 127)).astype('i1')"
LEAST_SQUARES = """
top, least = np.abs(x).max(0), np.inf
best = top
for k in range(16):
    s = top * np.float32(1 - k / 512) / 127
    error = np.square(np.clip(np.rint(x / s), -128, 127) * s - x).sum(0)
    best, least = np.where(error < least, s, best), np.minimum(error, least)
y = np.clip(np.rint(x / best), -128, 127).astype('i1')"""
PRODUCT = "y = (x.astype('f4') @ np.load(sys.argv[2]).astype('f4')).astype('i4')"
SCALES = [
    ((4, 1 << 20), "--axis 1 --calibrate mse", LEAST_SQUARES),
    ((32, 786432), "--block-size 32 --block-axis 0", BLOCKS_DOWN),
    ((32, 786432), "--block-size 32 --block-axis 0 --calibrate mse", LEAST_SQUARES),
    ((3, 1 << 25), "--axis 1", BLOCKS_DOWN),
]


def rows():
    compile_package()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        folder = Path(name)
        a, b = folder / "a.npy", folder / "b.npy"
        for shape, options, script in SCALES:
            np.save(a, sample(np.prod(shape)).reshape(shape))
            words = ["quantize", a, "--dtype", "int8", *options.split()]
            yield row(f"{list(shape)}, {options}", folder, words, [a], script, "mse" not in options)
        for rows, depth, columns in [(1 << 22, 4, 4), (16, 512, 1 << 18)]:
            np.save(a, rng.integers(-128, 128, (rows, depth), np.int8))
            np.save(b, rng.integers(-128, 128, (depth, columns), np.int8))
            words, name = ["requantize-gemm", a, b, "--dtype", "int32"], [rows, depth]
            yield row(f"{name} x {[depth, columns]}", folder, words, [a, b], PRODUCT, True)


def row(name, folder, words, inputs, script, exact):
    """The script sums its errors in float32, so with `mse` its choice can differ in a near tie."""
    ours, theirs = folder / "ours.npy", folder / "theirs.npy"
    command = [QTOOL, *words, "-q", "-o", ours]
    peer = [sys.executable, "-c", LOAD + script + SAVE, *inputs, theirs]
    timings = fresh_race({"qtool": (ours, command), "NumPy": (theirs, peer)}, folder, 3)
    if exact:
        agree(np.load(ours), np.load(theirs), name)
    peak = peak_mib(measured(*command)) - sum(b.stat().st_size for b in inputs[1:]) / MIB
    ratio = timings["qtool"].median / timings["NumPy"].median
    goals = [
        Goal("peak memory beside B, MiB", peak, 128, True),
        Goal("time over NumPy's", ratio, 3, True),
    ]
    return Row(name, timings, goals)
