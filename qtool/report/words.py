"""Figures as people read them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qtool.types.grid import Granularity

SHOWN = 12  # rows of a long list


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def duration(seconds: float) -> str:
    if round(seconds, 3) >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 0}f} ms"


def shape(lengths: Sequence[int]) -> str:
    return "x".join(map(str, lengths)) or "scalar"


def number(value: float | None, digits: int = 7) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def sqnr(tensor: dict[str, Any], key: str = "sqnr_db") -> str:
    if key not in tensor:
        return ""
    return "exact" if tensor[key] is None else f"{tensor[key]:.2f}"


def median(figures: Sequence[float]) -> float:
    ordered = sorted(figures)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def values_verdict(equal: bool) -> str:
    """Describe a dump that has the right number of values, in the wrong shape or type."""
    return f"taken in order, the values {'are equal' if equal else 'differ'}"


def parameters(tensor: dict[str, Any]) -> str:
    """Return a tensor's scale, offset and granularity, as far as they are known."""
    parts = []
    for name in ("scale", "offset", "global_scale"):
        value = tensor.get(name)
        if isinstance(value, dict) and value["min"] == value["max"]:
            value = value["min"]
        if isinstance(value, dict):
            parts.append(f"{name} {number(value['min'], 3)} to {number(value['max'], 3)}")
        elif isinstance(value, int | float):
            parts.append(f"{name} {number(value)}")
    grain = Granularity(tensor["axis"], tensor["block_size"], tensor["block_axis"])
    if not grain.per_tensor:
        parts.append(str(grain))
    return ", ".join(parts)
