"""What a command says before it runs a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from qtool.report import words

QUICK_TOKENS = 16384


def forecast_lines(facts: Mapping[str, Any]) -> list[str]:
    text = facts["text"] or "its own text"
    where = facts["device"] if facts["ranks"] == 1 else f"{facts['ranks']} x {facts['device']}"
    memory = f"about {words.size(facts['host_bytes'])} of memory"
    if facts["device_bytes"]:
        memory += f", and {words.size(facts['device_bytes'])} on the GPU"
    lines = [
        f"{facts['output']} will take {words.size(facts['bytes'])}",
        f"running {facts['model']} on {where}, over {facts['tokens']:,} tokens of {text}: {memory}",
    ]
    if facts["device"] == "cpu" and facts["tokens"] > 4 * QUICK_TOKENS:
        lines.append(
            f"without a GPU this is slow: --max-tokens {QUICK_TOKENS} gives most of the gain"
        )
    if facts.get("resumed"):
        lines.append(f"going on from {facts['resumed']:,} finished tensors")
    return lines
