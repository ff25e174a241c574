"""The report of verify as text."""

from __future__ import annotations

import math
import os
from typing import Any

from qtool.report import words
from qtool.report.terminal import Block, Table

Report = dict[str, Any]


def verify_blocks(report: Report) -> list[Block]:
    blocks: list[Block] = [
        f"{report['model']} ({report['kind']}) in transformers {report['transformers']}"
    ]
    if len(report["conversions"]) == 1:
        blocks += _lines(report["conversions"][0])
    else:
        first, *others = columns(report).items()
        headings = [first[0], *(f"{heading} " for heading, _ in others)]
        blocks.append(Table(headings, list(map(list, zip(*columns(report).values(), strict=True)))))
    return [*blocks, "passed" if report["passed"] else "failed"]


def columns(report: Report) -> dict[str, list[str]]:
    """Return the cells under each heading: the original's, then each conversion's by its size."""
    conversions = sorted(report["conversions"], key=lambda each: -each["bytes"])
    perplexities = [each["perplexity"] for each in conversions if each["perplexity"]]
    rows = [_size_cells(report["original"])]
    if perplexities:
        rows[0]["perplexity"] = f"{perplexities[0]['original']:.4g}"
    for each in conversions:
        rows.append(_size_cells(each) | _quality_cells(each))
        if not each["passed"]:
            rows[-1]["check"] = "failed"
    headings = ["model", "size", "bits", "KL divergence", "top-1 agreement", "perplexity", "check"]
    found = {heading: [row.get(heading, "") for row in rows] for heading in headings}
    return {heading: cells for heading, cells in found.items() if any(cells)}


def name_of(model: Report) -> str:
    """Return a model's name without its folder, since the table is for others to read."""
    return os.path.basename(os.path.abspath(str(model["path"])))


def _size_cells(model: Report) -> dict[str, str]:
    nbytes = model["bytes"]
    size = f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"
    return {"model": name_of(model), "size": size, "bits": f"{model['bits_per_value']:.2f}"}


def _quality_cells(conversion: Report) -> dict[str, str]:
    cells = {}
    if conversion["kl"] is not None:
        kl, error = conversion["kl"], conversion["kl_error"]
        cells["KL divergence"] = f"{kl:.4g}"
        if error and math.isfinite(error):
            places = max(0, 1 - math.floor(math.log10(error)))  # two digits of the error
            cells["KL divergence"] = f"{kl:.{places}f} ± {error:.{places}f}"
        cells["top-1 agreement"] = f"{conversion['top1_agreement']:.1%}"
    if conversion["perplexity"]:
        cells["perplexity"] = f"{conversion['perplexity']['converted']:.4g}"
    return cells


def _lines(conversion: Report) -> list[str]:
    size = _size_cells(conversion)
    figures = {"size": f"{size['size']}, {size['bits']} bits a value"} | _quality_cells(conversion)
    if conversion["kl"] is not None:
        count = words.plural(conversion["positions"], "prediction")
        figures["KL divergence"] += f" nats, over {count}"
    if conversion["perplexity"]:
        figures["perplexity"] = "{original:.4g} -> {converted:.4g}".format(
            **conversion["perplexity"]
        )
    for name, sqnr in conversion["sqnr_db"].items():
        figures[f"SQNR of {name}"] = "exact" if sqnr is None else f"{sqnr:.1f} dB"
    width = max(map(len, figures))
    return [f"{name:<{width}}  {value}" for name, value in figures.items()]
