"""What a report adds for ggml's types: the real bits a weight, fallbacks, and importance."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from qtool.formats.base import listed
from qtool.plan.job import Job
from qtool.report import words


def mix_facts(jobs: Sequence[Job]) -> dict[str, Any]:
    """Nothing, unless the run makes one of ggml's types or falls back from one."""
    made = [job.result.values.dtype for job in jobs if not job.is_copy]
    asked = any(job.fallback or job.weighted is not None for job in jobs)
    if not (asked or any(dtype.self_scaled for dtype in made)):
        return {}
    values = sum(job.result.values.size for job in jobs)
    return {
        "bits_per_value": 8 * sum(job.result.nbytes for job in jobs) / values if values else None,
        "fallbacks": [
            {"name": job.source.name, "wanted": job.fallback[0].name, "used": job.fallback[1].name}
            for job in jobs
            if job.fallback
        ],
        "with_importance": [job.source.name for job in jobs if job.weighted],
        "without_importance": [job.source.name for job in jobs if job.weighted is False],
    }


def mix_lines(report: dict[str, Any]) -> list[str]:
    groups = defaultdict(list)
    for item in report.get("fallbacks", ()):
        groups[f"fell back from {item['wanted']} to {item['used']}"].append(item["name"])
    groups["had no importance"] = report.get("without_importance", [])
    lines = [
        f"{words.plural(len(names), 'tensor')} {what}: {listed(names, 1, str)}"
        for what, names in groups.items()
        if names
    ]
    if report.get("bits_per_value") and len(report["tensors"]) + len(report["copied"]) > 1:
        lines.append(f"{report['bits_per_value']:.2f} bits a value over all tensors")
    return lines
