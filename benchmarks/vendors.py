"""Other programs' checkpoints to W4A16: the memory that one pass takes.

It needs about 9 GiB of disk: the float8 input and its output.
"""

import json
import os
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import qtool
from benchmarks.harness import Goal, Row, Timing
from benchmarks.processes import FILE_BYTES, MIB, QTOOL, agree, compile_package, measured, peak_mib

# The feed-forward matrices of a model with 70 billion weights. Each has 235 million.
WIDTH, INNER, BLOCK = 8192, 28672 * FILE_BYTES // (1024 * MIB), 128
SHAPES = {"gate_proj": (INNER, WIDTH), "up_proj": (INNER, WIDTH), "down_proj": (WIDTH, INNER)}
RNG = np.random.default_rng(0)


def filled(pattern, shape):
    """The length of a pattern is prime, so that a value out of place shows."""
    return np.resize(pattern[:1_000_003], shape)


def scales(shape, dtype):
    return RNG.uniform(1e-4, 2e-4, shape).astype(dtype)


def words(shape):
    return filled(RNG.integers(-(2**31), 2**31, 1 << 20, np.int32), shape)


def fp8(rows, width):
    codes = (RNG.standard_normal(1 << 20) * 50).astype(ml_dtypes.float8_e4m3fn)
    tiles = scales((rows // BLOCK, width // BLOCK), np.float32)
    return {"weight": filled(codes, (rows, width)), "weight_scale_inv": tiles}


def groups(rows, width):
    count = width // BLOCK
    return {"qzeros": words((count, rows // 8)), "scales": scales((count, rows), np.float16)}


def gptq(rows, width):
    g_idx = RNG.permutation(np.arange(width, dtype=np.int32) // BLOCK)
    return {"qweight": words((width // 8, rows)), "g_idx": g_idx, **groups(rows, width)}


def awq(rows, width):
    return {"qweight": words((width, rows // 8)), **groups(rows, width)}


# Each maker of one weight's tensors, with the number of layers and the settings.
CASES = {
    fp8: (8, {"weight_block_size": [BLOCK, BLOCK]}),
    gptq: (1, {"bits": 4, "group_size": BLOCK, "desc_act": True}),
    awq: (1, {"bits": 4, "group_size": BLOCK}),
}


def rows():
    compile_package()
    for make, (layers, settings) in CASES.items():
        with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
            source, target = Path(name, "theirs"), Path(name, "ours")
            nbytes = write(source, make, layers, settings)
            started = time.perf_counter()
            command = (QTOOL, "quantize", source, "--scheme", "W4A16", "-q", "-o", target)
            command += ("--calibrate", "minmax")
            peak = peak_mib(measured(*command))
            timings = {"one run": Timing([time.perf_counter() - started])}
            check(source, target, f"model.layers.{layers - 1}.mlp.down_proj.weight")
        goal = Goal("peak memory, MiB", peak, 128, at_most=True)
        yield Row(f"{make.__name__} to W4A16", timings, [goal], f"{nbytes / MIB:,.0f} MiB")


def write(folder, make, layers, settings):
    """One shard for each weight. Gives their size."""
    folder.mkdir()
    for layer in range(layers):
        for part, shape in SHAPES.items():
            module = f"model.layers.{layer}.mlp.{part}"
            tensors = {f"{module}.{name}": array for name, array in make(*shape).items()}
            qtool.save(folder / f"{module}.safetensors", tensors)
    nbytes = sum(map(os.path.getsize, folder.iterdir()))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    config["quantization_config"] = {"quant_method": make.__name__, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return nbytes


def check(source, target, name):
    """One weight against two steps in memory."""
    exact = qtool.dequantize(qtool.load(f"{source}:{name}"))
    wanted = qtool.quantize(exact, dtype="int4", block_size=BLOCK, scale_dtype="bfloat16")
    found = qtool.load(f"{target}:{name}")
    agree(found.data, wanted.data, "qtool")
    agree(found.scale, wanted.scale, "qtool")
