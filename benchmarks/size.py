"""The KL divergence of `--size` beside the named mixes, by llama-perplexity.

    python -m benchmarks.size MODEL ROW...

Each ROW is a mix, or a size such as 80MB. `=Q4_K_M` is the size of that mix's file. All rows have
the statistics of calibration.py, and divergence.py has the texts.
"""

import json
import sys

from benchmarks.calibration import TOKENS, observed
from benchmarks.divergence import cached, gguf, gguf_divergence, output_of
from benchmarks.processes import QTOOL


def quantized(model, *flags):
    """Return the report of one conversion."""
    command = QTOOL, "quantize", gguf(model), "--activations", observed(model)
    return json.loads(output_of(*command, "--json", "--no-stats", *flags))


def figures(model, row):
    def measure(path):
        flags = ("--size", row) if row[0].isdecimal() else ("--scheme", row)
        if row.startswith("="):
            flags = ("--size", quantized(model, "--scheme", row[1:], "--dry-run")["file_bytes"])
        file = path.with_name("model.gguf")
        size = quantized(model, *flags, "-o", file)["file_bytes"]
        path.write_text(json.dumps([size, *gguf_divergence(model, file)]), "utf-8")

    return json.loads(cached(f"{model}-{TOKENS}-size-{row}.json", measure).read_bytes())


def main():
    model, *rows = sys.argv[1:]
    for row in rows:
        size, mean, error = figures(model, row)
        print(f"| {model} | {row} | {size / 1e6:.2f} | {mean:.4f} ± {error:.4f} |", flush=True)


if __name__ == "__main__":
    main()
