"""HDF5 chunks of awkward shapes, read and written: whole processes, beside plain h5py."""

import sys
import tempfile
from pathlib import Path

import h5py

from benchmarks.harness import Goal, Row
from benchmarks.processes import (
    FILE_BYTES,
    GIVEN,
    MIB,
    OFFSET,
    QTOOL,
    SCALE,
    agree,
    compile_package,
    expected,
    fresh_race,
    measured,
    peak_mib,
    sample,
)

H5PY = f"""
import sys
import h5py
import numpy as np
with h5py.File(sys.argv[1]) as source, h5py.File(sys.argv[2], "w") as target:
    old = source["data"]
    x = np.rint(old[...] / np.float32({SCALE})) + {OFFSET}
    storage = dict(chunks=old.chunks, maxshape=old.maxshape, compression=old.compression)
    target.create_dataset("data", data=np.clip(x, 0, 255).astype(np.uint8), **storage)
"""
TALL = min(1 << 20, FILE_BYTES // 256)
# A title, the shape of float32 data, and how it is stored.
CASES = [
    ("a chunk to a row", (1 << 17, 16), {"chunks": (1, 16), "maxshape": (None, 16)}),
    ("a chunk to a row, gzip", (1 << 17, 16), {"chunks": (1, 16), "compression": "gzip"}),
    ("a chunk to a column", (TALL, 4), {"chunks": (TALL, 1)}),
    ("a chunk to a column, gzip", (TALL, 4), {"chunks": (TALL, 1), "compression": "gzip"}),
    ("a chunk to a column", (TALL, 64), {"chunks": (TALL, 1)}),
    ("a chunk to a column", (256, TALL // 16), {"chunks": (256, 1)}),
]


def rows():
    compile_package()
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        for case in CASES:
            yield row(Path(name), *case)


def row(folder, title, shape, storage):
    x, source = sample(shape), folder / "in.h5"
    with h5py.File(source, "w") as file:
        file.create_dataset("data", data=x, **storage)
    jobs = {
        "qtool": ("out.h5", (QTOOL, "quantize", source, *GIVEN, "-o", folder / "out.h5")),
        "h5py script": ("h5py.h5", (sys.executable, "-c", H5PY, source, folder / "h5py.h5")),
    }
    peaks = {}
    for name, (output, command) in jobs.items():
        peaks[name] = peak_mib(measured(*command))
        with h5py.File(folder / output) as file:
            agree(file["data"][...], expected(x), name)
            agree(file["data"].chunks, storage["chunks"], name)
    many = peak_mib(measured(*jobs["qtool"][1], "--threads", 8))
    timings = fresh_race(jobs, folder, repeats=3)
    ratio = timings["qtool"].median / timings["h5py script"].median
    return Row(
        f"{title}: {list(shape)}, {x.nbytes // MIB} MiB to uint8",
        timings,
        [
            Goal("qtool / h5py script", ratio, 3, at_most=True),
            Goal("peak memory, MiB", peaks["qtool"], 128, at_most=True),
            Goal("peak memory on 8 threads, MiB", many, 128, at_most=True),
        ],
        f"h5py script: {peaks['h5py script']:,.0f} MiB",
    )
