"""The KL divergence of converted models from their original, on four kinds of text.

    python -m benchmarks.divergence MODEL PATH...

MODEL is a key of MODELS, and each PATH a checkpoint folder or a GGUF file. What is slow to make
is kept in the folder QTOOL_BENCHMARK_CACHE. LLAMA_CPP is the prefix of llama.cpp's programs, and
LLAMA_CPP_SOURCE the folder of its convert_hf_to_gguf.py. No method sees these texts.
"""

import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "pythia": "EleutherAI/pythia-160m",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
CACHE = Path(os.environ.get("QTOOL_BENCHMARK_CACHE") or Path(tempfile.gettempdir(), "qtool-kl"))
LLAMA_CPP = Path(os.environ.get("LLAMA_CPP") or Path(__file__).parents[1] / ".llama-cpp").resolve()
THREADS = os.environ.get("OMP_NUM_THREADS") or os.cpu_count()
WINDOW = 512
WINDOWS = int(os.environ.get("QTOOL_BENCHMARK_WINDOWS", 8))  # of each kind of text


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


def _manual():
    """The openings of the topics of Python's manual."""
    return "\n\n".join(" ".join(topics[name].split())[:600] for name in sorted(topics))


def _source():
    names = "argparse.py bisect.py csv.py fractions.py json/decoder.py queue.py shlex.py wave.py"
    files = (Path(os.__file__).parent / name for name in names.split())
    return "\n".join(file.read_text("utf-8")[-3500:] for file in files)


def _licences():
    texts = [Path(os.__file__).with_name("LICENSE.txt").read_text("utf-8")]
    files = metadata.files("transformers")
    texts += [file.read_text("utf-8") for file in files if file.name == "LICENSE"]
    return " ".join(" ".join(texts).split())


def _readmes():
    names = "rich tqdm safetensors accelerate huggingface_hub transformers pandas click numpy"
    lines = (metadata.metadata(name).json["description"].splitlines() for name in names.split())
    prose = ([line for line in own if len(line) > 60 and "http" not in line] for own in lines)
    return "\n\n".join("\n".join(own)[:4000] for own in prose)


TEXTS = {"manual": _manual, "source": _source, "licences": _licences, "READMEs": _readmes}


def held_out(kind):
    return cached(f"{kind}.txt", lambda path: path.write_text(TEXTS[kind](), "utf-8"))


def checkpoint(model):
    def download(path):
        from huggingface_hub import hf_hub_download

        for name in FILES:
            hf_hub_download(MODELS[model], name, local_dir=path)

    return cached(model, download)


def _windows(model):
    """The first windows of each text, as tokens of the shape [texts * WINDOWS, WINDOW]."""
    import torch
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint(model))
    texts = [held_out(kind).read_text("utf-8") for kind in TEXTS]
    tokens = tokenizer(texts, verbose=False).input_ids
    return torch.tensor([own[: WINDOWS * WINDOW] for own in tokens]).view(-1, WINDOW), tokenizer


def divergences(model, *folders):
    """For each folder, the mean KL(original || converted) in nats, as [texts, WINDOWS].

    transformers runs all in float32.
    """
    import torch
    from transformers import AutoModelForCausalLM

    device, found = "cuda" if torch.cuda.is_available() else "cpu", []
    original, *converted = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
        for folder in (checkpoint(model), *folders)
    )
    with torch.no_grad():
        for window in _windows(model)[0].to(device).split(1):
            log_p = original(window, use_cache=False).logits[0].log_softmax(-1)
            for each in converted:
                log_q = each(window, use_cache=False).logits[0].log_softmax(-1)
                found.append(torch.linalg.vecdot(log_p.exp(), log_p - log_q).mean().item())
    return np.array(found).reshape(len(TEXTS), WINDOWS, len(folders)).transpose(2, 0, 1)


def gguf(model):
    """The original in 16 bits, from llama.cpp's converter."""

    def convert(path):
        converter = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
        output_of(
            sys.executable, converter, checkpoint(model), "--outtype", "auto", "--outfile", path
        )

    return cached(f"{model}.gguf", convert)


def llama(program, *arguments):
    return output_of(LLAMA_CPP / "bin" / program, "-c", WINDOW, "-t", THREADS, *arguments)


def gguf_divergence(model, file):
    """The mean and its standard error. llama-perplexity scores the second half of each window."""

    def save_original(path):
        windows, tokenizer = _windows(model)
        text = path.with_suffix(".txt")
        text.write_text(tokenizer.decode(windows.flatten()), "utf-8")
        llama("llama-perplexity", "-m", gguf(model), "-f", text, "--kl-divergence-base", path)

    original = cached(f"{model}-{WINDOWS}-logits.bin", save_original)
    log = llama("llama-perplexity", "-m", file, "--kl-divergence-base", original, "--kl-divergence")
    return tuple(map(float, re.search(r"Mean +KLD: +(\S+) ± +(\S+)", log).groups()))


def main():
    model, *paths = sys.argv[1:]
    for path in map(Path, paths):
        if path.is_dir():
            [found] = divergences(model, path)
            print(f"{path}: KL {found.mean():.4f}; by text", found.mean(axis=1).round(4))
        else:
            print("{}: KL {:.4f} ± {:.4f}".format(path, *gguf_divergence(model, path)))


if __name__ == "__main__":
    main()
