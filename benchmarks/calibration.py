"""Each way to calibrate, beside AutoRound and llama-quantize, by KL divergence and by time.

    python -m benchmarks.calibration int4 MODEL [ROW...]     a checkpoint; ROW is a key of ROWS
    python -m benchmarks.calibration gguf MODEL MIX [ROW...]  a GGUF; ROW is a key of GGUF_ROWS
    python -m benchmarks.calibration time MODEL               gptq from saved statistics
    python -m benchmarks.calibration block                    one block of Llama 3.1 8B's shapes

All methods calibrate on the same windows, which the model writes: QTOOL_BENCHMARK_TOKENS of them
(262144). QTOOL_RELEASED is the command of qtool 0.2.0. See divergence.py for the other variables.
Delete a file of the cache to measure it again.
"""

import json
import os
import shlex
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.divergence import (
    LLAMA_CPP,
    TEXTS,
    THREADS,
    cached,
    checkpoint,
    divergences,
    gguf,
    gguf_divergence,
    output_of,
)

QTOOL = (sys.executable, "-m", "qtool")
TOKENS = int(os.environ.get("QTOOL_BENCHMARK_TOKENS", 262_144))
INT4 = ("--dtype", "int4", "--block-size", 32, "--fake")
NVFP4 = ("--dtype", "nvfp4", "--fake")
BEST = ("--calibrate", "best", "--max-tokens", TOKENS)


def timed(*command):
    """The wall seconds of a whole process."""
    started = time.perf_counter()
    output_of(*command)
    return time.perf_counter() - started


def own_tokens(model):
    """The windows that qtool has the model write. Their seed is fixed."""

    def write(path):
        from qtool.models.calibration.text import Text
        from qtool.models.frameworks.runner import Runner

        runner = Runner(str(checkpoint(model)), Text(max_tokens=TOKENS))
        with runner.running():
            np.save(path, runner.write_text(lambda done: None).numpy())

    return cached(f"{model}-{TOKENS}.npy", write)


def own_text(model):
    """The same windows as records of text, for programs that take no tokens."""

    def write(path):
        from transformers import AutoTokenizer

        texts = AutoTokenizer.from_pretrained(checkpoint(model)).batch_decode(
            np.load(own_tokens(model))
        )
        path.write_text("\n".join(map(json.dumps, texts)), "utf-8")

    return cached(f"{model}-{TOKENS}.jsonl", write)


def observed(model, suffix=".safetensors"):
    def observe(path):
        seconds = timed(*QTOOL, "observe", checkpoint(model), "--max-tokens", TOKENS, "-o", path)
        print(f"{model}: observe took {seconds:.1f} s", flush=True)

    return cached(f"{model}-{TOKENS}-statistics{suffix}", observe)


def ours(*flags, statistics=False):
    def convert(model, output):
        more = ("--activations", observed(model)) if statistics else ()
        return timed(*QTOOL, "quantize", checkpoint(model), "-o", output, *flags, *more)

    return convert


def released(model, output):
    """qtool 0.2.0's observe and gptq."""
    program, folder = shlex.split(os.environ["QTOOL_RELEASED"]), checkpoint(model)
    seen, codes = output.with_name("seen.safetensors"), output.with_name("codes")
    seconds = timed(*program, "observe", folder, "--text", own_text(model), "-o", seen)
    flags = ("--scheme", "W4A16", "--block-size", 32, "--calibrate", "gptq", "--activations", seen)
    seconds += timed(*program, "quantize", folder, "-o", codes, *flags)
    output_of(*program, "dequantize", codes, "-o", output)
    return seconds


def autoround(model, output):
    tokens = own_tokens(model)
    return timed(sys.executable, "-m", "benchmarks.autoround", checkpoint(model), tokens, output)


ROWS = {
    "minmax": ours(*INT4, "--calibrate", "minmax"),
    "mse": ours(*INT4),
    "gptq": ours(*INT4, statistics=True),
    "best": ours(*INT4, *BEST),
    "autoround": autoround,
    "released": released,
    "nvfp4-mse": ours(*NVFP4),
    "nvfp4-gptq": ours(*NVFP4, statistics=True),
    "nvfp4-best": ours(*NVFP4, *BEST),
}
GGUF_ROWS = ("llama-quantize", "mse", "gptq", "best")


def int4_table(model, *rows):
    print(f"\n| {model}, {TOKENS:,} tokens | KL |", *(f"{kind} |" for kind in TEXTS), "s |")
    for row in rows or ["minmax", "mse", "gptq", "best", "autoround"]:

        def measure(path, row=row):
            seconds = ROWS[row](model, path.with_name("model"))
            [found] = divergences(model, path.with_name("model"))
            path.write_text(json.dumps([found.tolist(), seconds]), "utf-8")

        found, seconds = json.loads(cached(f"{model}-{TOKENS}-{row}.json", measure).read_bytes())
        figures = (f"{figure:.4f} |" for figure in (np.mean(found), *np.mean(found, axis=1)))
        print(f"| {row} |", *figures, f"{seconds:.1f} |", flush=True)


def gguf_table(model, mix, *rows):
    """llama-quantize gets qtool's matrix, which also has an entry for the embedding."""

    def convert(row, output):
        if row == "llama-quantize":
            matrix = ("--imatrix", observed(model, ".gguf"))
            return timed(LLAMA_CPP / "bin" / row, *matrix, gguf(model), output, mix, THREADS)
        if row == "best":
            flags = (*BEST, "--model", checkpoint(model))
        else:
            flags = ("--activations", observed(model), "--calibrate", row)
        return timed(*QTOOL, "quantize", gguf(model), "-o", output, "--scheme", mix, *flags)

    print(f"\n| {model}, {mix}, {TOKENS:,} tokens | MB | KL |")
    for row in rows or GGUF_ROWS:

        def measure(path, row=row):
            file = path.with_suffix(".gguf")
            convert(row, file)
            figures = [file.stat().st_size / 1e6, *gguf_divergence(model, file)]
            path.write_text(json.dumps(figures), "utf-8")

        figures = json.loads(cached(f"{model}-{TOKENS}-{mix}-{row}.json", measure).read_bytes())
        print(f"| {row} |", "{:.1f} | {:.4f} ± {:.4f} |".format(*figures), flush=True)


def time_table(model):
    """The best of three whole processes."""
    flags = ("--scheme", "W4A16", "--block-size", 32, "--activations", observed(model), "--force")
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as folder:
        command = (*QTOOL, "quantize", checkpoint(model), "-o", Path(folder, "out"), *flags)
        for more in (), ("--no-stats",):
            seconds = min(timed(*command, *more) for _ in range(3))
            print(f"{model}: gptq", *more, f"took {seconds:.2f} s on {os.cpu_count()} CPUs")


def block_table():
    """`best` on one block of random weights and a small vocabulary. It needs a GPU."""
    import resource

    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    import qtool

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    words = [f"w{number}" for number in range(4096)]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        model, text, output = (Path(name, part) for part in ("model", "text.txt", "out"))
        config = LlamaConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
        with torch.device("cuda"):
            LlamaForCausalLM(config).bfloat16().save_pretrained(model)
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model)
        text.write_text(" ".join(np.random.default_rng(0).choice(words, TOKENS)), "utf-8")
        torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        options = {"scheme": "W4A16", "calibrate": "best", "text": text, "max_tokens": TOKENS}
        report = qtool.convert("quantize", model, output, **options)
        seconds = time.perf_counter() - started
    host = sum(tensor["seconds"]["compute"] for tensor in report["tensors"])
    print(f"one block, {TOKENS:,} tokens: {seconds:.1f} s, of which {host:.1f} on the host")
    peaks = torch.cuda.max_memory_allocated(), 1024 * resource.getrusage(0).ru_maxrss
    for place, peak in zip(("device", "host"), peaks, strict=True):
        forecast = report["model_run"][f"{place}_bytes"]
        print(f"{place}: peak {peak / 2**30:.1f} GiB, forecast {forecast / 2**30:.1f} GiB")


def main():
    tables = {"int4": int4_table, "gguf": gguf_table, "time": time_table, "block": block_table}
    if len(sys.argv) < 2 or sys.argv[1] not in tables:
        sys.exit(__doc__)
    tables[sys.argv[1]](*sys.argv[2:])


if __name__ == "__main__":
    main()
