"""SmolLM2-135M to int4 and to the named schemes, beside llm-compressor's `model_free_ptq`."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.divergence import checkpoint
from benchmarks.harness import Goal, Row, Timing
from benchmarks.processes import QTOOL, compile_package, fresh_race, measured, peak_mib

MINMAX = ("--calibrate", "minmax")  # as llm-compressor does without data
INT4 = ("--dtype", "int4", "--block-size", "32", "--layout", "compressed-tensors", "-q")
# llm-compressor pins its own dependencies, so it may live in another environment.
PEER_PYTHON = os.environ.get("QTOOL_BENCHMARK_LLMCOMPRESSOR", sys.executable)
PEER = """
import json, shutil, sys, time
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
with open(sys.argv[3], "w") as file:
    json.dump(seconds[1:], file)
"""
# 128 does not divide SmolLM2's width, so W4A16 has blocks of 64 on both sides.
SCHEME_PEER = """
import sys, time
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq
model, output, name, log = sys.argv[1:]
scheme = preset_name_to_scheme(name, ["Linear"])
if scheme.weights.group_size:
    scheme.weights.group_size = 64
started = time.perf_counter()
model_free_ptq(model, output, scheme=scheme, ignore=["model.embed_tokens", "lm_head"])
with open(log, "a") as file:
    print(time.perf_counter() - started, file=file)
"""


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
    model = checkpoint("135m")
    yield from int4_rows(model)
    for name in ("FP8_DYNAMIC", "W4A16"):
        yield scheme_row(model, name)


def scheme_row(model, scheme, repeats=5):
    """Whole processes. Most of the peer's time goes to imports, so its call is shown too."""
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        folder = Path(name)
        ours, theirs, log = folder / "ours", folder / "theirs", folder / "seconds"
        jobs = {
            "qtool": (
                ours,
                (QTOOL, "quantize", model, "-o", ours, "--scheme", scheme, *MINMAX, "-q"),
            ),
            "llm-compressor": (
                theirs,
                (PEER_PYTHON, "-c", SCHEME_PEER, model, theirs, scheme, log),
            ),
        }
        timings = fresh_race(jobs, folder, repeats)
        call = Timing([float(line) for line in log.read_text().split()[1:]])
        quality = [median_sqnr(model, path) for path in (ours, theirs)]
    one = timings["qtool"].median
    return Row(
        f"SmolLM2-135M to {scheme}",
        timings | {"llm-compressor, its call alone": call},
        [Goal("times llm-compressor", timings["llm-compressor"].median / one, 5)],
        f"{call.median / one:.1f} times its call alone; "
        f"median SQNR {quality[0]:.2f} dB, llm-compressor's {quality[1]:.2f} dB",
    )


def int4_rows(model):
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        folder = Path(name)
        inputs = {
            "minmax": (model, *MINMAX),
            "mse": (model, "--calibrate", "mse"),
            "larger": (larger_tensors(model, folder / "larger-input"), *MINMAX),
            "more": (more_tensors(model, folder / "more-input"), *MINMAX),
        }
        os.sync()
        jobs = {
            name: (name, (QTOOL, "quantize", *arguments, "-o", folder / name, *INT4))
            for name, arguments in inputs.items()
        }
        peaks = {name: peak_mib(measured(*command)) for name, command in jobs.values()}
        timings = fresh_race(jobs, folder, repeats=5)
        command = (PEER_PYTHON, "-c", PEER, model, folder / "peer", folder / "seconds.json")
        peer_peak = peak_mib(measured(*command, stdout=subprocess.DEVNULL))
        peer, one = Timing(json.loads((folder / "seconds.json").read_text())), timings["minmax"]
        quality = {name: median_sqnr(model, folder / name) for name in ("minmax", "mse", "peer")}
    yield Row(
        "SmolLM2-135M to int4 in blocks of 32",
        {"qtool": one, "qtool, mse": timings["mse"], "llm-compressor, its call alone": peer},
        [
            Goal("times llm-compressor", peer.median / one.median, 3),
            Goal("peak memory, MiB", peaks["minmax"], 200, at_most=True),
            Goal("median SQNR with mse, dB", quality["mse"], 20.9),
        ],
        f"llm-compressor: {peer_peak:.0f} MiB, {quality['peer']:.2f} dB; "
        f"qtool's min-max: {quality['minmax']:.2f} dB",
    )
    for name in ("larger", "more"):
        ten = timings[name]
        yield Row(
            f"ten times that checkpoint, in {name} tensors",
            {"once": one, "ten times": ten},
            [
                Goal("time / that of one", ten.median / one.median, 11, at_most=True),
                Goal("peak memory / that of one", peaks[name] / peaks["minmax"], 1.25, True),
            ],
            f"{peaks['minmax']:.0f} and {peaks[name]:.0f} MiB",
        )


def larger_tensors(model, folder):
    """The same tensors, each with its rows ten times over."""
    tensors, data = _start(model, folder)
    pieces, header = [], {}
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1]["data_offsets"]):
        (rows, *rest), (begin, end) = tensor["shape"], tensor["data_offsets"]
        header[name] = tensor | {
            "shape": [10 * rows, *rest],
            "data_offsets": [10 * begin, 10 * end],
        }
        pieces += [data[begin:end]] * 10
    _save(folder / "model.safetensors", header, pieces)
    return folder


def more_tensors(model, folder):
    """Ten shards, each with all of the model's tensors under a prefix of its own."""
    tensors, data = _start(model, folder)
    for copy in range(1, 11):
        header = {f"copy{copy}.{name}": tensor for name, tensor in tensors.items()}
        _save(folder / f"model-{copy:05}-of-00010.safetensors", header, [data])
    return folder


def _start(model, folder):
    """Make a folder with the model's config, and give the model's header and data."""
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    stored = (model / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    tensors = {k: v for k, v in json.loads(stored[8:end]).items() if k != "__metadata__"}
    return tensors, memoryview(stored)[end:]


def _save(path, tensors, pieces):
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header, *pieces])
