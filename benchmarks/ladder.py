"""Ten mixes of one GGUF model: one command of qtool, against ten runs of llama-quantize.

Both have an importance matrix and the same threads. QTOOL_BENCHMARK_LADDER_MIB is the model's size,
and LLAMA_CPP the prefix of llama.cpp.
"""

import filecmp
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.gguf import PREFIX, shapes, write_imatrix, write_model
from benchmarks.harness import Goal, Row, Timing
from benchmarks.processes import MIB, QTOOL, compile_package, measured, peak_mib
from qtool.run.workers import usable_cpus

MIXES = "Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K Q8_0"
MODEL_BYTES = int(os.environ.get("QTOOL_BENCHMARK_LADDER_MIB", 128)) * MIB


def timed(commands, folder):
    """Return the time of all the commands, and the most memory that one of them took."""
    started = time.perf_counter()
    peaks = [peak_mib(measured(*each, cwd=folder, stdout=subprocess.DEVNULL)) for each in commands]
    return time.perf_counter() - started, max(peaks)


def rows():
    compile_package()
    mixes, threads = MIXES.split(), usable_cpus()
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        folder, (tensors, layers) = Path(name), shapes(MODEL_BYTES)
        write_model(folder / "m.gguf", tensors, layers)
        write_imatrix(folder / "im.gguf", tensors)
        os.sync()
        theirs = (PREFIX / "bin/llama-quantize", "--imatrix", "im.gguf", "m.gguf")
        peer, peer_peak = timed([(*theirs, f"{mix}.gguf", mix, threads) for mix in mixes], folder)
        ours = (QTOOL, "quantize", "m.gguf", "--imatrix", "im.gguf", "-q", "--threads", threads)
        apart, _ = timed([(*ours, "--scheme", mix) for mix in mixes], folder)
        ladder = (*ours, *(f"--scheme={mix}" for mix in mixes))
        seconds, peaks = zip(*(timed([ladder], folder) for _ in range(3)), strict=True)
        for mix in mixes:
            if not filecmp.cmp(folder / f"{mix}.gguf", folder / f"m-{mix}.gguf", shallow=False):
                raise AssertionError(f"the file of {mix} is not llama-quantize's")
        size = (folder / "m.gguf").stat().st_size / MIB
    together = Timing(list(seconds))
    yield Row(
        "ten rungs, from Q2_K to Q8_0",
        {
            "llama-quantize, ten runs": Timing([peer]),
            "qtool, ten runs": Timing([apart]),
            "qtool, one command": together,
        },
        [
            Goal("times as fast", peer / together.median, 5),
            Goal("peak memory, MiB", max(peaks), 96, at_most=True),
        ],
        f"{size:.0f} MiB, {threads} threads, same files; llama-quantize: {peer_peak:.0f} MiB",
    )
