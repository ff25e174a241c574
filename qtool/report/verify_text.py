"""The report of verify as text."""

from __future__ import annotations

from typing import Any

from qtool.report import words
from qtool.report.terminal import Block


def verify_blocks(report: dict[str, Any]) -> list[Block]:
    figures = {}
    if report["kl"] is not None:
        figures["KL divergence"] = (
            f"{report['kl']:.4g} nats, over {words.plural(report['positions'], 'prediction')}"
        )
        figures["top-1 agreement"] = f"{report['top1_agreement']:.1%}"
    if report["perplexity"]:
        figures["perplexity"] = "{original:.4g} -> {converted:.4g}".format(**report["perplexity"])
    for name, sqnr in report["sqnr_db"].items():
        figures[f"SQNR of {name}"] = "exact" if sqnr is None else f"{sqnr:.1f} dB"
    width = max(map(len, figures), default=0)
    return [
        f"{report['model']} ({report['kind']}) in transformers {report['transformers']}",
        *(f"{name:<{width}}  {value}" for name, value in figures.items()),
        "passed" if report["passed"] else "failed",
    ]
