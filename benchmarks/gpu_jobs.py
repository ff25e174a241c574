"""Whole jobs on a GPU beside all the cores of its host, from memory to memory and file to file."""

import filecmp
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import qtool
from benchmarks import gguf
from benchmarks.harness import Goal, Row, race
from benchmarks.processes import FILE_BYTES, OFFSET, QTOOL, SCALE, fresh_race, sample
from qtool.devices import open_device
from qtool.errors import DeviceError
from qtool.run.workers import usable_cpus

GPU = "cl:gpu"


def rows():
    try:
        open_device(GPU)
    except DeviceError:
        yield Row("Whole jobs on a GPU", note="not measured: there is none")
        return
    row = in_memory("1 GiB of float32 to uint8", quantize_job(1 << 28))
    row.goals.append(Goal("ms on the GPU", 1e3 * row.timings[GPU].median, 45, at_most=True))
    yield row
    row = in_memory("product, 4096 cubed, with the stage", product_job(4096))
    yield _with_goal(row, 3)
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        write_gguf(Path(name), 8 * FILE_BYTES)
        yield _with_goal(whole_process(Path(name)), 1)


def quantize_job(count):
    values = np.tile(sample(count // 64), 64)
    return partial(qtool.quantize, values, scale=SCALE, offset=OFFSET)


def product_job(side):
    a, b = np.random.default_rng(0).integers(-128, 128, (2, side, side), np.int8)
    scales = {"a_scale": 0.02, "b_scale": 0.003, "scale": 0.5}
    return partial(qtool.requantize_gemm, a, b, match="onnxruntime", a_offset=3, **scales)


def in_memory(name, job):
    """The device is open, its programs are built, and the output array is there."""
    outputs = {device: job(device=device).data for device in (GPU, "cpu")}
    timings = race({key: partial(job, device=key, out=out) for key, out in outputs.items()})
    assert np.array_equal(*outputs.values()), f"{name}: the devices differ"
    return Row(f"{name}, host array to host array", timings, note=open_device(GPU)[0].description)


def write_gguf(folder, nbytes):
    tensors, layers = gguf.shapes(nbytes)
    gguf.write_model(folder / "in.gguf", tensors, layers, repeat=True)
    gguf.write_imatrix(folder / "im.gguf", tensors)


def whole_process(folder):
    """The GPU's programs come from the caches, except in the row of a first run."""
    os.sync()
    command = QTOOL, "quantize", folder / "in.gguf", "--imatrix", folder / "im.gguf", "-q"
    outputs = {GPU: folder / "gpu.gguf", "cpu": folder / "cpu.gguf"}
    jobs = {
        device: (out, (*command, "--scheme", "Q4_K_M", "--device", device, "-o", out))
        for device, out in outputs.items()
    }
    out, on_gpu = jobs[GPU]
    no_caches = f"QTOOL_CACHE_DIR={os.devnull}", "CUDA_CACHE_DISABLE=1"
    jobs[f"{GPU}, first run"] = out, ("env", *no_caches, *on_gpu)
    timings = fresh_race(jobs, folder, repeats=3)
    assert filecmp.cmp(*outputs.values(), shallow=False), "the devices' files differ"
    size = (folder / "in.gguf").stat().st_size / 2**30
    return Row(f"{size:.1f} GiB of GGUF to Q4_K_M with importance, whole process", timings)


def _with_goal(row, least):
    times = row.timings["cpu"].median / row.timings[GPU].median
    row.goals.append(Goal(f"times as fast as {usable_cpus()} cores", times, least))
    return row
