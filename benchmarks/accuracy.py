"""Size, SQNR and perplexity of SmolLM2-135M in each format: python -m benchmarks.accuracy."""

import math
import statistics
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.checkpoint import report
from benchmarks.divergence import checkpoint

SCHEMES = [
    "--dtype int8",
    "--dtype fp8",
    "--dtype mxfp8",
    "--dtype int4 --block-size 32",
    "--dtype int4 --block-size 32 --calibrate minmax",
    "--dtype int4 --block-size 32 --asymmetric",
    "--dtype mxfp4",
    "--dtype nvfp4",
]
WINDOWS, WINDOW = 8, 512
PROMPT = "The capital of France is"


def evaluate(path, tokenizer):
    """Perplexity on evenly spaced windows of Python's language reference, and a sample."""
    text = "\n".join(topics[name] for name in sorted(topics))
    windows = (
        tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].unfold(0, WINDOW, WINDOW)
    )
    windows = windows[:: len(windows) // WINDOWS][:WINDOWS]
    model = AutoModelForCausalLM.from_pretrained(path)
    with torch.no_grad():
        loss = statistics.mean(model(w[None], labels=w[None]).loss.item() for w in windows)
        tokens = model.generate(
            **tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=6, do_sample=False
        )
    return math.exp(loss), tokenizer.decode(tokens[0])


def main():
    model = checkpoint("135m")
    tokenizer = AutoTokenizer.from_pretrained(model)
    print(
        "| options | bits a value | file, MB | median SQNR, dB | worst, dB | perplexity |\n"
        + "|---" * 6
        + "|"
    )

    def row(options, path, *figures):
        perplexity, text = evaluate(path, tokenizer)
        megabytes = (path / "model.safetensors").stat().st_size / 1e6
        bits, median, worst = figures
        print(f"| {options} | {bits} | {megabytes:.0f} | {median} | {worst} | {perplexity:.2f} |")
        print(f"    it writes {text!r}", file=sys.stderr)

    row("the original, bfloat16", model, 16, "", "")
    for scheme in SCHEMES:
        with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
            out = Path(name, "model")
            tensors = report(
                "quantize", model, "-o", out, "--layout", "compressed-tensors", *scheme.split()
            )["tensors"]
            bits = (
                8
                * sum(t["bytes_after"] for t in tensors)
                / sum(math.prod(t["shape"]) for t in tensors)
            )
            sqnr = [tensor["sqnr_db"] for tensor in tensors]
            row(
                f"`{scheme}`",
                out,
                *(f"{x:.2f}" for x in (bits, statistics.median(sqnr), min(sqnr))),
            )


if __name__ == "__main__":
    main()
