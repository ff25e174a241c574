"""Where Python's work sets the pace: a tiny file, and each of many small tensors.

A tensor's cost is the slope between two counts, in whole processes, so start-up is no part of it.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from safetensors.numpy import load_file, save_file

import qtool
from benchmarks.harness import Goal, Row
from benchmarks.processes import (
    FILE_BYTES,
    GIVEN,
    MIB,
    QTOOL,
    agree,
    compile_package,
    expected,
    fresh_race,
    measured,
    peak_mib,
    run,
    sample,
)

MOST = 100_000 * FILE_BYTES // (1024 * MIB)
VALUES = sample(MOST + 4096)
EXPERTS, PROJECTIONS = 128, ("gate_proj", "up_proj", "down_proj")


def rows():
    compile_package()
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        folder = Path(name)
        yield tiny(folder)
        given = partial(per_tensor, folder, container, GIVEN, check_given)
        yield given("tensors of 64 values, .safetensors", ".safetensors", 0.15)
        yield per_tensor(
            folder,
            experts,
            ("--scheme", "W4A16", "--calibrate", "minmax", "-q"),
            check_experts,
            "experts of 32 x 128 to W4A16",
            "",
            0.15,
        )
        # Their libraries set the pace of these, so fewer tensors show it.
        for suffix in (".npz", ".h5"):
            yield given(f"tensors of 64 values, {suffix}", suffix, most=MOST // 5)


def tiny(folder):
    x = sample(1000)
    np.save(folder / "tiny.npy", x)
    command = (QTOOL, "quantize", folder / "tiny.npy", *GIVEN)
    run(*command)
    agree(np.load(folder / "tiny.quantized.npy"), expected(x), "qtool")
    jobs = {
        "qtool": ("tiny.quantized.npy", command),
        "import numpy": ("nothing", (sys.executable, "-c", "import numpy")),
    }
    timings = fresh_race(jobs, folder, repeats=31)
    ratio = timings["qtool"].median / timings["import numpy"].median
    goal = Goal("qtool / import numpy", ratio, 1.35, at_most=True)
    return Row("whole process, a tiny file", timings, [goal])


def per_tensor(folder, make, options, check, title, suffix, limit=None, most=MOST):
    jobs, peaks, more = {}, [], most - most // 10
    for count in (most // 10, most):
        source, target = folder / f"in{count}{suffix}", folder / f"out{count}{suffix}"
        make(source, count)
        command = (QTOOL, "quantize", source, *options, "-o", target)
        peaks.append(peak_mib(measured(*command)))
        jobs[f"{count:,} tensors"] = (target, command)
    check(folder / f"out{most // 10}{suffix}", most // 10)
    timings = fresh_race(jobs, folder, repeats=3)
    few, many = (timing.median for timing in timings.values())
    milliseconds, kib = 1e3 * (many - few) / more, 1024 * (peaks[1] - peaks[0]) / more
    goals = [Goal("time for ten times the tensors", many / few, 12, at_most=True)]
    if limit:
        goals.append(Goal("ms a tensor", milliseconds, limit, at_most=True))
    return Row(title, timings, goals, f"{milliseconds:.3f} ms and {kib:.1f} KiB a tensor")


def container(path, count):
    tensors = {f"layer{i}/w": VALUES[i : i + 64] for i in range(count)}
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(tensors)
    elif path.suffix == ".npz":
        np.savez(path, **tensors)
    else:
        save_file(tensors, path)


def check_given(path, count):
    found = {".npz": np.load, ".h5": h5py.File, ".safetensors": load_file}[path.suffix](path)
    for i in range(0, count, 97):
        agree(found[f"layer{i}/w"][...], expected(VALUES[i : i + 64]), "qtool")


def expert(index):
    """The name and the values of one weight."""
    rest, projection = divmod(index, len(PROJECTIONS))
    layer, number = divmod(rest, EXPERTS)
    name = f"model.layers.{layer}.mlp.experts.{number}.{PROJECTIONS[projection]}.weight"
    return name, VALUES[index : index + 4096].astype(np.float16).reshape(32, 128)


def experts(path, count):
    path.mkdir()
    (path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "dtype": "float16"}))
    save_file(dict(map(expert, range(count))), path / "model.safetensors")


def check_experts(path, count):
    """Each scale is that of the same weight in memory."""
    found = load_file(path / "model.safetensors")
    for name, values in map(expert, range(0, count, 97)):
        alone = qtool.quantize(values, dtype="int4", block_size=128, scale_dtype="float16")
        agree(found[f"{name}_scale"], alone.scale, "qtool")
