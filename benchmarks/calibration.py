"""Each way to calibrate, beside llm-compressor and llama-quantize, by KL divergence.

    python -m benchmarks.calibration                       every table
    python -m benchmarks.calibration int4 135m [ROW...]    a checkpoint; ROW is a key of INT4_ROWS
    python -m benchmarks.calibration gguf gpt2 [MIX...]    a GGUF file
    python -m benchmarks.calibration time 135m             wall and CPU seconds, measured afresh
    python -m benchmarks.calibration layer                 time and memory for an 8B model's layers

See divergence.py for the text and the variables. Delete a file of the cache to measure it again.
"""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.checkpoint import INT4, PEER_PYTHON
from benchmarks.divergence import (
    LLAMA_CPP,
    THREADS,
    cached,
    calibration_text,
    checkpoint,
    divergences,
    gguf,
    gguf_divergence,
    llama,
    mean_and_error,
    output_of,
)
from benchmarks.processes import QTOOL, compile_package, measured, peak_mib

SEEN = "seen.safetensors"
OURS = {
    "minmax": "",
    "mse": "--calibrate mse",
    "signed": "--calibrate mse --signed-scales",
    "weighted": f"--calibrate mse --activations {SEEN}",
    "gptq": f"--calibrate gptq --activations {SEEN}",
}
# llm-compressor's observer, its order of columns, of which it has only these two, and its damping.
THEIRS = {
    "peer-mse": ("mse", "weight", 0.01),
    "peer-imatrix": ("imatrix_mse", "weight", 0.01),
    "peer-imatrix-less-damped": ("imatrix_mse", "weight", 0.002),
    "peer-imatrix-more-damped": ("imatrix_mse", "weight", 0.05),
    "peer-imatrix-unordered": ("imatrix_mse", "none", 0.01),
}
INT4_ROWS = [*OURS, *THEIRS]
# After a slash comes the type of the embedding. It is the head too, and llama-imatrix skips it.
MIXES = {
    "135m": ["Q4_0"],
    "gpt2": ["Q4_0", "Q4_K_M"]
    + [f"{mix}/f16" for mix in ("Q2_K", "Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_M", "Q6_K", "Q8_0")],
}
RECIPE = """
rule = [{{tensor = "token_embd.weight", dtype = "{}"}}, {{tensor = "*", calibrate = "gptq"}}]
"""


def timed(*command):
    """Wall seconds and CPU seconds of a whole process."""

    def clocks():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), usage.ru_utime + usage.ru_stime])

    started = clocks()
    output_of(*command)
    return clocks() - started


def observe(model, output):
    return timed(QTOOL, "observe", checkpoint(model), "--text", calibration_text(), "-o", output)


def seen(model):
    return cached(f"seen-{model}.safetensors", lambda path: observe(model, path))


def to_int4(model, row, output, statistics=None):
    if row in THEIRS:
        script = Path(__file__).with_name("llm_compressor_gptq.py")
        # -P keeps this folder's modules from hiding the peer's.
        command = (PEER_PYTHON, "-P", script, checkpoint(model), calibration_text())
        return timed(*command, output, *THEIRS[row])
    flags = [(statistics or seen(model)) if word == SEEN else word for word in OURS[row].split()]
    return timed(QTOOL, "quantize", checkpoint(model), "-o", output, *INT4, *flags)


def int4_divergences(model, row):
    def convert(path):
        wall, cpu = to_int4(model, row, path)
        print(f"{model}, {row}: {wall:.1f} s, {cpu:.1f} s of CPU", file=sys.stderr, flush=True)

    def measure(path):
        np.save(path, divergences(model, cached(f"{model}-{row}", convert)))

    return np.load(cached(f"{model}-{row}.npy", measure))


def int4_table(model, *rows):
    """The last column pairs the rows window by window, since a window's tokens are related."""
    found = {row: int4_divergences(model, row) for row in rows or INT4_ROWS}
    best = min(found.values(), key=np.mean)
    print(f"\n| {model}, int4 | KL | above the best row |\n|---|---|---|")
    for row, values in found.items():
        figures = mean_and_error(values), mean_and_error((values - best).mean(axis=1))
        print(f"| {row} |", *(f"{mean:.4f} ± {error:.4f} |" for mean, error in figures))


def imatrix(model):
    arguments = ("-m", gguf(model), "-f", calibration_text(), "--no-ppl")
    return cached(
        f"{model}-imatrix.gguf", lambda out: llama("llama-imatrix", *arguments, "-o", out)
    )


def gguf_figures(model, row, tool):
    """The KL divergence, its standard error and the file's size."""
    mix, _, embedding = row.partition("/")
    name = f"{model}-{row.replace('/', '-')}-{tool}"

    def convert(path):
        if tool == "peer":
            program = LLAMA_CPP / "bin/llama-quantize"
            flags = ("--imatrix", imatrix(model))
            flags += ("--token-embedding-type", embedding) if embedding else ()
            output_of(program, *flags, gguf(model), path, mix, THREADS)
        else:
            flags = ("--scheme", mix, "--activations", seen(model), "--calibrate", tool)
            if embedding:
                path.with_suffix(".toml").write_text(RECIPE.format(embedding))
                flags += ("--recipe", path.with_suffix(".toml"))
            output_of(QTOOL, "quantize", gguf(model), "-o", path, *flags)

    def measure(path):
        file = cached(f"{name}.gguf", convert)
        path.write_text(json.dumps([*gguf_divergence(model, file), os.path.getsize(file)]))

    return json.loads(cached(f"{name}.json", measure).read_text())


def gguf_table(model, *mixes):
    print(f"\n| {model} | MB | llama-quantize | MB | qtool, gptq | ratio |\n{'|---' * 6}|")
    for mix in mixes or MIXES[model]:
        both = [gguf_figures(model, mix, tool) for tool in ("peer", "gptq")]
        cells = (f"{size / 1e6:.2f} | {mean:.5f} ± {error:.5f} |" for mean, error, size in both)
        print(f"| {mix} |", *cells, f"{both[1][0] / both[0][0]:.2f} |", flush=True)


def time_table(model, *peers):
    """Whole processes, once each."""
    compile_package()
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        folder = Path(name)
        seconds = {"observe": observe(model, folder / SEEN)}
        seconds["gptq"] = to_int4(model, "gptq", folder / "gptq", folder / SEEN)
        seconds["observe and gptq"] = seconds["observe"] + seconds["gptq"]
        seconds |= {row: to_int4(model, row, folder / row) for row in peers or ["peer-imatrix"]}
    print(f"\n| {model} | wall, s | CPU, s |\n|---|---|---|")
    for row, (wall, cpu) in seconds.items():
        print(f"| {row} | {wall:.1f} | {cpu:.1f} |")


def write_layer(folder, outputs, inputs):
    """Random weights, and the statistics of inputs that have 256 causes in common."""
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((outputs, inputs), np.float32).astype(np.float16)
    save_file({"layer.weight": weights}, folder / "layer.safetensors")
    causes = rng.standard_normal((256, inputs), np.float32)
    products = causes.T @ causes / 256 + np.eye(inputs, dtype=np.float32)
    statistics = {
        "x.tokens": np.int64([1 << 18]),
        "x.squares": products.diagonal()[None].copy(),
        "x.products": products[np.tri(inputs, dtype=bool)][None],
    }
    described = {"version": 1, "weights": {"layer.weight": {"input": "x"}}}
    save_file(statistics, folder / SEEN, {"qtool.activations": json.dumps(described)})


def layer_table():
    """Whole processes, once each."""
    compile_package()
    print("\n| outputs x inputs | s | with --no-stats | peak MiB |\n|---|---|---|---|")
    for shape in (4096, 14336), (14336, 4096), (4096, 4096), (1024, 4096):
        with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
            folder = Path(name)
            write_layer(folder, *shape)
            command = (QTOOL, "quantize", folder / "layer.safetensors", "-q", "--dtype", "int4")
            command += ("--block-size", 32, "--calibrate", "gptq", "--activations", folder / SEEN)
            started = time.perf_counter()
            peak = peak_mib(measured(*command, "--stats", "-o", folder / "a.safetensors"))
            seconds = time.perf_counter() - started
            bare = timed(*command, "--no-stats", "-o", folder / "b.safetensors")[0]
        print("| {} x {} |".format(*shape), f"{seconds:.1f} | {bare:.1f} | {peak:.0f} |")


def main():
    tables = {"int4": int4_table, "gguf": gguf_table, "time": time_table, "layer": layer_table}
    every = "int4 135m", "int4 360m", "gguf 135m", "gguf gpt2", "time 135m", "layer"
    for table, *arguments in [sys.argv[1:]] if sys.argv[1:] else map(str.split, every):
        tables[table](*arguments)


if __name__ == "__main__":
    main()
