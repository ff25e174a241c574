"""SmolLM2-135M to int4 in blocks of 32: the whole qtool process beside llm-compressor's call."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.harness import Goal, Row, Timing, race
from benchmarks.processes import QTOOL, compile_package, measured, peak_mib, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INT4 = ("--dtype", "int4", "--block-size", "32", "--layout", "compressed-tensors", "-q")
# llm-compressor pins its own dependencies, so it may live in another environment.
PEER_PYTHON = os.environ.get("QTOOL_BENCHMARK_LLMCOMPRESSOR", sys.executable)
PEER = """
import json, resource, shutil, sys, time
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from llmcompressor import model_free_ptq
weights = QuantizationArgs(num_bits=4, type="int", symmetric=True, strategy="group", group_size=32)
seconds, ignore = [], ["model.embed_tokens", "lm_head"]
for _ in range(6):
    shutil.rmtree(sys.argv[2], ignore_errors=True)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    started = time.perf_counter()
    model_free_ptq(sys.argv[1], sys.argv[2], scheme=scheme, ignore=ignore)
    seconds.append(time.perf_counter() - started)
    if len(seconds) == 1:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps([seconds[1:], peak]))
"""


def snapshot():
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def report(*arguments):
    command = [QTOOL, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def median_sqnr(model, converted):
    """Over the 210 projections, each of which must be recognisably the original."""
    tensors = report("compare", model, converted, "--min-sqnr", 10)["tensors"]
    figures = [tensor["sqnr_db"] for tensor in tensors if tensor["sqnr_db"] is not None]
    assert len(figures) == 210
    return statistics.median(figures)


def rows():
    compile_package()
    model = snapshot()
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        folder = Path(name)
        jobs = {
            "qtool": (model, folder / "minmax", ()),
            "qtool, mse": (model, folder / "mse", ("--calibrate", "mse")),
            "qtool, ten times the checkpoint": (
                tenfold(model, folder / "ten"),
                folder / "large",
                (),
            ),
        }
        os.sync()
        contenders, peaks = {}, {}
        for name, (source, output, flags) in jobs.items():
            command = (QTOOL, "quantize", source, "-o", output, *INT4, *flags)
            peaks[name] = peak_mib(measured(*command))
            contenders[name, "clear"] = lambda output=output: shutil.rmtree(output)
            contenders[name] = lambda command=command: run(*command)
        timings = {name: t for name, t in race(contenders, 5).items() if name in jobs}
        done = subprocess.run(
            [PEER_PYTHON, "-c", PEER, model, folder / "peer"], check=True, capture_output=True
        )
        seconds, peer_peak = json.loads(done.stdout.splitlines()[-1])
        peer, (one, mse, ten) = Timing(seconds), timings.values()
        quality = {name: median_sqnr(model, folder / name) for name in ("minmax", "mse", "peer")}
    yield Row(
        "SmolLM2-135M to int4 in blocks of 32",
        {"qtool": one, "qtool, mse": mse, "llm-compressor, its call alone": peer},
        [
            Goal("times llm-compressor", peer.median / one.median, 3),
            Goal("peak memory, MiB", peaks["qtool"], 200, at_most=True),
            Goal("median SQNR with mse, dB", quality["mse"], 20.9),
        ],
        f"llm-compressor: {peer_peak:.0f} MiB, {quality['peer']:.2f} dB; "
        f"qtool's min-max: {quality['minmax']:.2f} dB",
    )
    small, _, large = peaks.values()
    yield Row(
        "ten times that checkpoint",
        {"once": one, "ten times": ten},
        [
            Goal("time / that of one", ten.median / one.median, 11, at_most=True),
            Goal("peak memory / that of one", large / small, 1.25, at_most=True),
        ],
        f"{small:.0f} and {large:.0f} MiB",
    )


def tenfold(model, folder):
    """Ten shards, each with all of the model's tensors under a prefix of its own."""
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    stored = (model / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    tensors = {k: v for k, v in json.loads(stored[8:end]).items() if k != "__metadata__"}
    for copy in range(1, 11):
        header = json.dumps(
            {f"copy{copy}.{name}": place for name, place in tensors.items()}
        ).encode()
        header += b" " * (-len(header) % 8)
        with open(folder / f"model-{copy:05}-of-00010.safetensors", "wb") as file:
            file.writelines([len(header).to_bytes(8, "little"), header, memoryview(stored)[end:]])
    return folder
