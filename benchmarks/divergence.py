"""The KL divergence of converted models from their original, on text that every machine has.

    python -m benchmarks.divergence MODEL PATH...

MODEL is a key of MODELS, and each PATH a checkpoint folder or a GGUF file. What is slow to make
is kept in the folder QTOOL_BENCHMARK_CACHE. LLAMA_CPP is the prefix of llama.cpp's programs, and
LLAMA_CPP_SOURCE the folder of its convert_hf_to_gguf.py.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
}
CACHE = Path(os.environ.get("QTOOL_BENCHMARK_CACHE") or Path(tempfile.gettempdir(), "qtool-kl"))
LLAMA_CPP = Path(os.environ.get("LLAMA_CPP") or Path(__file__).parents[1] / ".llama-cpp").resolve()
THREADS = os.environ.get("OMP_NUM_THREADS") or os.cpu_count()
WINDOW, HELD_OUT_WINDOWS = 512, 16
CALIBRATION_CHARACTERS, MANUAL_CHARACTERS = 46_000, 28_000


def cached(name, make):
    """The path of a file or folder, which `make(path)` writes the first time."""
    path = CACHE / name
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(Path(folder, name))
            Path(folder, name).rename(path)
    return path


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-3000:]}")
    return done.stdout


def _manual(half, characters):
    """The openings of every other topic of Python's manual. No paragraph is in both halves."""
    known, chosen = set(), []
    for number, name in enumerate(sorted(topics, key=lambda name: (len(topics[name]), name))):
        paragraphs = dict.fromkeys(" ".join(p.split()) for p in topics[name].split("\n\n"))
        new = [p for p in paragraphs if p not in known and not re.search(r"[-=*]{4}", p)]
        known.update(new)
        if number % 2 == half:
            chosen.append("\n".join(new))
    limit = next(n for n in range(9999) if sum(len(t[:n]) for t in chosen) >= characters)
    return "\n\n".join(topic[:limit] for topic in chosen if topic)


def calibration_text():
    text = _manual(0, CALIBRATION_CHARACTERS)
    return cached("calibration.txt", lambda path: path.write_text(text, "utf-8"))


def held_out_text():
    licence = Path(os.__file__).with_name("LICENSE.txt").read_text("utf-8")
    text = _manual(1, MANUAL_CHARACTERS) + "\n\n" + " ".join(licence.split())
    return cached("held-out.txt", lambda path: path.write_text(text, "utf-8"))


def checkpoint(model):
    from huggingface_hub import snapshot_download

    files = ["*config.json", "tokenizer.json", "vocab.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download(MODELS[model], allow_patterns=files))


def _log_probabilities(folder, model):
    """Those of each held-out window, with the folder as transformers loads it, in float32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint(model))
    tokens = tokenizer(held_out_text().read_text("utf-8"), return_tensors="pt", verbose=False)
    windows = tokens.input_ids[0, : HELD_OUT_WINDOWS * WINDOW].reshape(HELD_OUT_WINDOWS, 1, WINDOW)
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        for window in windows:
            yield loaded(window, use_cache=False).logits[0].log_softmax(-1).numpy()


def divergences(model, folder):
    """KL(original || converted) in nats at each position, of the shape [windows, WINDOW]."""

    def save_original(path):
        path.mkdir()
        for number, window in enumerate(_log_probabilities(checkpoint(model), model)):
            np.save(path / f"{number}.npy", window)

    original, found = cached(f"{model}-log-probabilities", save_original), []
    for number, log_q in enumerate(_log_probabilities(folder, model)):
        log_p = np.load(original / f"{number}.npy", mmap_mode="r")
        found.append(np.vecdot(np.exp(log_p), log_p - log_q))
    return np.array(found, np.float64)


def mean_and_error(values):
    return values.mean(), values.std(ddof=1) / np.sqrt(values.size)


def gguf(model):
    """The original in 16 bits, from llama.cpp's converter."""

    def convert(path):
        folder = shutil.copytree(checkpoint(model), path.with_name(model))
        if model == "gpt2":  # the converter refuses its attention masks
            from safetensors.numpy import load_file, save_file

            tensors = load_file(folder / "model.safetensors")
            kept = {name: t for name, t in tensors.items() if not name.endswith(".attn.bias")}
            save_file(kept, folder / "model.safetensors", {"format": "pt"})
        converter = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
        output_of(sys.executable, converter, folder, "--outtype", "f16", "--outfile", path)

    return cached(f"{model}-f16.gguf", convert)


def llama(program, *arguments):
    return output_of(LLAMA_CPP / "bin" / program, "-c", WINDOW, "-t", THREADS, *arguments)


def gguf_divergence(model, file):
    """The mean and its standard error. llama-perplexity scores the second half of each window."""

    def save_original(path):
        text = ("-f", held_out_text(), "--chunks", HELD_OUT_WINDOWS)
        llama("llama-perplexity", "-m", gguf(model), *text, "--kl-divergence-base", path)

    original = cached(f"{model}-logits.bin", save_original)
    log = llama("llama-perplexity", "-m", file, "--kl-divergence-base", original, "--kl-divergence")
    return tuple(map(float, re.search(r"Mean +KLD: +(\S+) ± +(\S+)", log).groups()))


def main():
    model, *paths = sys.argv[1:]
    for path in map(Path, paths):
        if path.is_dir():
            mean, error = mean_and_error(divergences(model, path))
        else:
            mean, error = gguf_divergence(model, path)
        print(f"{path}: KL {mean:.5f} ± {error:.5f}", flush=True)


if __name__ == "__main__":
    main()
