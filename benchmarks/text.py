"""Reading text: CSV beside `np.loadtxt`, and hex and logs beside plain decimals."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import qtool
from benchmarks.harness import Goal, Row, race

COUNT = 1 << 20


def rows():
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        for digits in ("%.8g", "%.4f", "%.18e"):
            for width in (1, 128):
                yield floats(Path(name, "x.csv"), digits, width)
        for width in (1, 16):
            yield dumps(Path(name), width)


def floats(path, digits, width):
    np.savetxt(path, np.random.default_rng(0).standard_normal((COUNT // width, width)), digits, ",")
    contenders = {
        "qtool.load": lambda: qtool.load(path, input_dtype="float32").data,
        "np.loadtxt": lambda: np.loadtxt(path, np.float32, delimiter=","),
    }
    np.testing.assert_array_max_ulp(*(read() for read in contenders.values()))
    timings = race(contenders, 3)
    ratio = timings["np.loadtxt"].median / timings["qtool.load"].median
    return Row(f"CSV of {digits}, {width} a line", timings, [Goal("over np.loadtxt", ratio, 0.8)])


def dumps(folder, width):
    codes = np.random.default_rng(0).integers(-128, 128, COUNT, np.int8)
    signed, bits = (part.reshape(-1, width).tolist() for part in (codes, codes.view(np.uint8)))
    forms = {
        "plain.txt": ("", "{}", signed),
        "addresses.hex": ("@{:06x} ", "{:02x}", bits),
        "openocd.log": ("0x2{:07x}: ", "{:02x}", bits),
        "0x.txt": ("", "0x{:02x},", bits),
        "labels.log": ("out[{}] = ", "{}", signed),
    }
    contenders = {}
    for name, (label, word, lines) in forms.items():
        line = label + " ".join([word] * width) + "\n"
        text = (line.format(*([i * width] if label else []), *row) for i, row in enumerate(lines))
        (folder / name).write_text("".join(text))
        contenders[name] = partial(qtool.load, folder / name, input_dtype="int8")
        np.testing.assert_array_equal(contenders[name]().data.ravel(), codes)
    timings = race(contenders, 3)
    goals = [
        Goal(f"{name}, time over plain", timing.median / timings["plain.txt"].median, 4, True)
        for name, timing in list(timings.items())[1:]
    ]
    return Row(f"int8 dumps, {width} a line", timings, goals)
