"""A float16 GGUF model to llama-quantize's mixes: whole processes, on the same threads.

QTOOL_BENCHMARK_MIB is the model's size, QTOOL_BENCHMARK_MIXES picks mixes (Q4_K_M,Q6_K), and
LLAMA_CPP is the prefix of llama.cpp. llama-quantize takes long, so it runs once for each row.
"""

import hashlib
import os
import subprocess
import tempfile
import time
from functools import lru_cache
from pathlib import Path

import gguf
import numpy as np

from benchmarks.harness import Goal, Row, Timing
from benchmarks.processes import FILE_BYTES, MIB, QTOOL, compile_package, measured, peak_mib
from qtool.devices import open_device
from qtool.run.workers import usable_cpus

MAIN = ["Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS"]
OTHERS = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "IQ4_NL"]
PREFIX = Path(os.environ.get("LLAMA_CPP") or Path(__file__).parents[1] / ".llama-cpp").resolve()
REPEATS = 3


def shapes(nbytes=FILE_BYTES):
    """Proportioned as TinyLlama is, with as many layers as make up the size."""
    width = 2048 if nbytes >= 512 * MIB else 512
    inner, shared, vocabulary = width * 11 // 4 // 256 * 256, width // 8, width * 16
    layer = {"attn_q": (width, width), "attn_k": (shared, width), "attn_v": (shared, width)}
    layer |= {"attn_output": (width, width), "ffn_down": (width, inner)}
    layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width)}
    layer |= {"attn_norm": (width,), "ffn_norm": (width,)}
    found = {"token_embd": (vocabulary, width), "output": (vocabulary, width)}
    layers = 0
    while not layers or 2 * sum(map(np.prod, found.values())) < nbytes:
        found |= {f"blk.{layers}.{name}": shape for name, shape in layer.items()}
        layers += 1
    return {f"{name}.weight": shape for name, shape in found.items()}, layers


def write_model(path, tensors, layers, repeat=False):
    """Normal values, with a spread that differs from column to column.

    With `repeat`, tensors of one shape are the same, which makes a large model quick to write.
    """
    rng, (vocabulary, width) = np.random.default_rng(0), tensors["output.weight"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(tensors["blk.0.ffn_up.weight"][0])
    writer.add_head_count(32)
    writer.add_head_count_kv(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list([f"token{number}" for number in range(vocabulary)])
    types = {name: np.dtype("f2" if len(shape) > 1 else "f4") for name, shape in tensors.items()}
    for name, shape in tensors.items():
        writer.add_tensor_info(name, shape, types[name], int(np.prod(shape)) * types[name].itemsize)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    @lru_cache(None if repeat else 0)
    def draw(shape, dtype):
        values = rng.standard_normal(shape, np.float32)
        values *= rng.lognormal(-4, 0.3, shape[-1]).astype(np.float32)
        return values.astype(dtype)

    for name, shape in tensors.items():
        writer.write_tensor_data(draw(shape, types[name]))
    writer.close()


def write_imatrix(path, tensors):
    rng, writer = np.random.default_rng(1), gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["text.txt"])
    writer.add_uint32("imatrix.chunk_count", 4)
    writer.add_uint32("imatrix.chunk_size", 512)
    for name, shape in tensors.items():
        if name.startswith("blk.") and len(shape) > 1:
            writer.add_tensor(f"{name}.in_sum2", rng.lognormal(5, 1.5, shape[-1]).astype("f4"))
            writer.add_tensor(f"{name}.counts", np.float32([2048]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def timed(command, folder, repeats, **variables):
    """The times, the peak memory and the SHA-256 of a command that writes out.gguf."""
    seconds, peaks, output = [], [], folder / "out.gguf"
    for _ in range(repeats):
        output.unlink(missing_ok=True)
        started = time.perf_counter()
        process = measured(
            *command, cwd=folder, env=os.environ | variables, stdout=subprocess.DEVNULL
        )
        peaks.append(peak_mib(process))
        seconds.append(time.perf_counter() - started)
    with output.open("rb") as file:
        return Timing(seconds), max(peaks), hashlib.file_digest(file, "sha256").digest()


def row(mix, importance, folder, best):
    """`best` is the widest instruction set that this CPU has."""
    flags, threads = ("--imatrix", "im.gguf") if importance else (), usable_cpus()
    theirs = (PREFIX / "bin/llama-quantize", *flags, "in.gguf", "out.gguf", mix, threads)
    ours = (QTOOL, "quantize", "in.gguf", "-o", "out.gguf", "--scheme", mix, *flags, "-q")
    ours += ("--threads", threads, "--device", "cpu-vectorised")
    peer, peer_peak, wanted = timed(theirs, folder, 1)
    result = Row(f"{mix}{' with importance' * importance}", {"llama-quantize": peer})
    peaks = []
    for isa in [best, "avx2"] if mix in MAIN and best.startswith("avx512") else [best]:
        timing, peak, found = timed(ours, folder, REPEATS, QTOOL_ISA=isa)
        if found != wanted:
            raise AssertionError(f"{result.name}: the file of {isa} is not llama-quantize's")
        least = 1 if mix not in MAIN else 6 if isa.startswith("avx512") else 3.5
        result.timings[f"qtool, {isa}"] = timing
        result.goals.append(Goal(f"times as fast, {isa}", peer.median / timing.median, least))
        peaks.append(peak)
    result.goals.append(Goal("peak memory, MiB", max(peaks), 96, at_most=True))
    size = (folder / "in.gguf").stat().st_size / MIB
    result.note = (
        f"{size:.0f} MiB, {threads} threads, same file; llama-quantize: {peer_peak:.0f} MiB"
    )
    return result


def rows():
    compile_package()
    mixes = os.environ.get("QTOOL_BENCHMARK_MIXES", ",".join(MAIN + OTHERS)).upper().split(",")
    best = open_device("cpu-vectorised")[0].description
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        folder, (tensors, layers) = Path(name), shapes()
        write_model(folder / "in.gguf", tensors, layers)
        write_imatrix(folder / "im.gguf", tensors)
        os.sync()
        for mix in mixes:
            for importance in (False,) if mix == "Q8_0" else (False, True):  # Q8_0 ignores it
                yield row(mix, importance, folder, best)
