"""The KL divergence of `--size` beside the named mixes, by llama-perplexity.

    python -m benchmarks.size MODEL ROW...

Each ROW is a mix, or a size such as 80MB. `=Q4_K_M` is the size of that mix's file. All rows have
the same statistics, from 16,384 tokens that the model writes. divergence.py has the texts.
"""

import json
import sys
from pathlib import Path

from benchmarks.divergence import cached, checkpoint, gguf, gguf_divergence, output_of
from benchmarks.processes import QTOOL

TOKENS = 16_384


def quantized(model, *flags):
    """Return the report of one conversion."""

    def observe(path):
        output_of(QTOOL, "observe", checkpoint(model), "--max-tokens", TOKENS, "-o", path)

    statistics = cached(f"{model}-{TOKENS}-statistics.safetensors", observe)
    command = (QTOOL, "quantize", gguf(model), "--activations", statistics, "--json", "--no-stats")
    return json.loads(output_of(*command, *flags))


def figures(model, row):
    def measure(path):
        flags = ("--size", row) if row[0].isdecimal() else ("--scheme", row)
        if row.startswith("="):
            flags = ("--size", quantized(model, "--scheme", row[1:], "--dry-run")["file_bytes"])
        file = path.with_name("model.gguf")
        size = quantized(model, *flags, "-o", file)["file_bytes"]
        path.write_text(json.dumps([size, *gguf_divergence(model, file)]), "utf-8")

    return json.loads(Path(cached(f"{model}-size-{row}.json", measure)).read_bytes())


def main():
    model, *rows = sys.argv[1:]
    for row in rows:
        size, mean, error = figures(model, row)
        print(f"| {model} | {row} | {size / 1e6:.2f} | {mean:.4f} ± {error:.4f} |", flush=True)


if __name__ == "__main__":
    main()
