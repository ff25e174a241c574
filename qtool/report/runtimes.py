"""The runtime table in words, for `--help` and the docs."""

from __future__ import annotations

import textwrap

from qtool.ops.runtimes import RUNTIMES, Runtime

NOT_COPIED = (
    "No rule copies a runtime's handling of NaN, of denormals and of values beyond int32, or its "
    "float16 arithmetic."
)


def _quantize_rule(runtime: Runtime) -> str:
    parts = []
    if runtime.quantize:
        parts.append(f"{runtime.quantize} to {', '.join(map(str, runtime.types))}")
    if runtime.per_axis:
        is_same = runtime.per_axis == runtime.quantize
        parts.append("per axis too" if is_same else f"per axis {runtime.per_axis}")
    if runtime.blocks:
        parts.append("blocks too")
    return "; ".join(parts)


def facts(runtime: Runtime) -> dict[str, str]:
    """Return a runtime's row of the table, by the columns' titles."""
    stages = ", ".join(runtime.stages)
    if runtime.float64_multiplier:
        stages += "; M in float64"
    wide = runtime.wide_stage or ""
    return {
        "checked against": runtime.checked,
        "quantize": _quantize_rule(runtime),
        "quantized input": runtime.requantize.formula if runtime.requantize else "",
        "GEMM stage": stages,
        "int64 stage": {"single": "64-bit rule"}.get(wide, wide),
        "trace": "yes" if runtime.layers else "",
        "not copied": runtime.not_copied,
    }


def runtime_help() -> str:
    paragraphs = [
        "Runtimes of --match. s is the scale, z the offset and r = 1/s; even and away round to "
        "nearest with that rule for ties. Quantized input goes from si, zi to so, zo, with "
        f"s' = so/si, r' = 1/s' and c = zi*si/so. {NOT_COPIED}"
    ]
    for runtime in RUNTIMES.values():
        lines = [f"\b\n{runtime.name}"]
        for title, text in facts(runtime).items():
            lines += textwrap.wrap(
                text, 76, initial_indent=f"  {title:<17}", subsequent_indent=" " * 19
            )
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)
