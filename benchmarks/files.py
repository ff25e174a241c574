"""Whole processes on files in the page cache: qtool beside scripts, and formats beside .npy."""

import os
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from onnx import TensorProto, helper, save
from safetensors.numpy import load_file, save_file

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

NUMPY = f"""
import sys
import numpy as np
x = np.load(sys.argv[1])
x /= np.float32({SCALE})
np.rint(x, out=x)
x += {OFFSET}
np.save(sys.argv[2], np.clip(x, 0, 255, out=x).astype(np.uint8))
"""
ONNX_RUNTIME = """
import os, sys
import numpy as np
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[3])
session = onnxruntime.InferenceSession(sys.argv[4], options)
np.save(sys.argv[2], session.run(None, {"x": np.load(sys.argv[1], mmap_mode="r")})[0])
"""


def rows():
    compile_package()
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        yield from large(Path(name))


def large(folder):
    x = sample(FILE_BYTES // 4).reshape(-1, 4096)
    np.save(folder / "in.npy", x)
    save_file({"data": x}, folder / "in.safetensors")
    with h5py.File(folder / "in.h5", "w") as file:
        file["data"] = x
    save(quantize_model(), folder / "model.onnx")
    os.sync()  # so that writing the inputs back does not run beside the timings

    def qtool(suffix):
        return QTOOL, "quantize", folder / f"in.{suffix}", *GIVEN, "-o", folder / f"out.{suffix}"

    def script(text, output):
        return sys.executable, "-c", text, folder / "in.npy", folder / output

    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    jobs = {
        "qtool": ("out.npy", qtool("npy")),
        "NumPy script": ("numpy.npy", script(NUMPY, "numpy.npy")),
        "ONNX Runtime script": (
            "onnx.npy",
            (*script(ONNX_RUNTIME, "onnx.npy"), threads, folder / "model.onnx"),
        ),
        "qtool, HDF5": ("out.h5", qtool("h5")),
        "qtool, safetensors": ("out.safetensors", qtool("safetensors")),
    }
    wanted, peaks = expected(x), {}
    for name, (output, command) in jobs.items():
        peaks[name] = peak_mib(measured(*command))
        agree(loaded(folder / output), wanted, name)
    del x, wanted
    timings = fresh_race(jobs, folder)
    ratio = {name: timing.median / timings["qtool"].median for name, timing in timings.items()}
    title = f"whole process, {FILE_BYTES // MIB} MiB"
    peers, formats = list(jobs)[1:3], list(jobs)[3:]
    yield Row(
        f"{title} .npy to uint8",
        {name: timings[name] for name in ["qtool", *peers]},
        [
            Goal("times the NumPy script", ratio["NumPy script"], 4),
            Goal("times the ONNX Runtime script", ratio["ONNX Runtime script"], 1.3),
            Goal("peak memory, MiB", peaks["qtool"], 128, at_most=True),
        ],
        ", ".join(f"{name}: {peaks[name]:,.0f} MiB" for name in peers),
    )
    yield Row(
        f"{title} contiguous HDF5 and safetensors",
        {name: timings[name] for name in ["qtool", *formats]},
        [Goal(f"{name} / .npy", ratio[name], 1.3, at_most=True) for name in formats],
        ", ".join(f"{name}: {peaks[name]:,.0f} MiB" for name in formats),
    )


def loaded(path):
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file["data"][...]
    return np.load(path) if path.suffix == ".npy" else load_file(path)["data"]


def quantize_model():
    constants = [
        helper.make_tensor("scale", TensorProto.FLOAT, [], [SCALE]),
        helper.make_tensor("offset", TensorProto.UINT8, [], [OFFSET]),
    ]
    graph = helper.make_graph(
        [helper.make_node("QuantizeLinear", ["x", "scale", "offset"], ["y"])],
        "quantize",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, None])],
        [helper.make_tensor_value_info("y", TensorProto.UINT8, [None, None])],
        constants,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
