"""The report of `verify` for a pair of graphs, as text and as a chart."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

from qtool.report import words
from qtool.report.terminal import Block, Table, printable

Report = dict[str, Any]
LISTED, DRAWN, NODE_WIDTH = 10, 25, 48


def ranking_blocks(report: Report) -> list[Block]:
    layers = report["layers"]
    rows = [
        (layer["name"], f"{layer['share']:.1%}", _sqnr(layer), _shortened(layer["node"]))
        for layer in layers[:LISTED]
    ]
    blocks: list[Block] = [_summary(report), ""]
    blocks.append(Table(("layer", "share ", "SQNR alone ", "node"), rows, ["node"]))
    if rest := layers[LISTED:]:
        share = sum(layer["share"] for layer in rest)
        blocks.append(f"and {len(rest):,} more with {share:.1%} together, which --json lists")
    for layer in layers:
        if layer["cause"]:
            blocks += ["", f"{layer['name']}: {layer['cause']['text']}"]
            blocks += [
                f"  {remedy['text']} would take it from {_sqnr(layer)} to {_sqnr(remedy)}"
                for remedy in layer["remedies"]
            ] or ["  only leaving this layer in floats would help"]
    return blocks


def plot_ranking(report: Report, path: str) -> bytes:
    """Draw a bar for each of the worst layers, as long as its share of the output's error."""
    from matplotlib.figure import Figure

    layers = report["layers"][:DRAWN]
    figure = Figure(figsize=(9, 1.6 + 0.26 * len(layers)), layout="constrained")
    panel, ranks = figure.subplots(), range(len(layers))
    colours = ["C3" if layer["cause"] else "C0" for layer in layers]
    bars = panel.barh(ranks, [100 * layer["share"] for layer in layers], color=colours)
    causes = (f", {layer['cause']['kind']}" if layer["cause"] else "" for layer in layers)
    labels = [_sqnr(layer) + cause for layer, cause in zip(layers, causes, strict=True)]
    panel.bar_label(bars, labels, padding=3, fontsize="small")
    panel.set_yticks(ranks, [printable(layer["name"]) for layer in layers], parse_math=False)
    panel.invert_yaxis()
    panel.margins(x=0.35, y=0.01)
    panel.set_xlabel("share of the output's error (%), and the output's SQNR from this layer alone")
    title = f"The worst {len(layers)} of {len(report['layers'])} layers\n{_summary(report)}"
    figure.suptitle(title, fontsize="medium", parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format=Path(path).suffix[1:].lower())
    return image.getvalue()


def _summary(report: Report) -> str:
    figures = [f"output SQNR {_sqnr(report)}"]
    if report["top1_agreement"] is not None:
        figures.append(f"top-1 agreement {report['top1_agreement']:.1%}")
    samples = words.plural(report["samples"], "sample")
    return f"{', '.join(figures)}, on {samples} in {report['runtime']}"


def _sqnr(row: Report) -> str:
    return "exact" if row["sqnr_db"] is None else f"{row['sqnr_db']:.1f} dB"


def _shortened(name: str) -> str:
    return name if len(name) <= NODE_WIDTH else f"...{name[3 - NODE_WIDTH :]}"
