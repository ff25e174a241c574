"""`compare --plot`: the error of each tensor as a chart."""

from __future__ import annotations

import importlib.util
import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from qtool.errors import InputError
from qtool.formats.base import listed
from qtool.models.names import place
from qtool.report.model import in_natural_order, ranked
from qtool.report.run import badness
from qtool.report.terminal import printable

NAMED = 40  # more tensors than this are drawn by rank, without names
MOST_STACKS, MOST_ROWS = 6, 90  # more would make a model's map unreadable

Stack = dict[str, dict[int, float]]  # the SQNR of each part, in each layer


def check_plot(path: str) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot writes .png, .svg or .pdf, not {path}")
    if not importlib.util.find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib: pip install matplotlib, or qtool's extra 'plot'")


def plot_errors(report: dict[str, Any], path: str, min_sqnr: float | None) -> bytes:
    """Layers against projections for a model, and else a bar for each tensor."""
    stacks = _stacks(report["tensors"])
    drawable = 0 < len(stacks) <= MOST_STACKS and sum(map(len, stacks.values())) <= MOST_ROWS
    figure = _map(stacks, report, min_sqnr) if drawable else _bars(report, min_sqnr)
    image = io.BytesIO()
    figure.savefig(image, format=Path(path).suffix[1:].lower())
    return image.getvalue()


def _stacks(tensors: list[dict[str, Any]]) -> dict[str, Stack]:
    """Return the stacks of several layers. A layer with many experts shows the worst of them."""
    stacks: dict[str, Stack] = {}
    for tensor in in_natural_order(tensors):
        stack, layer, part = place(tensor["name"])
        if layer is not None and tensor.get("sqnr_db") is not None:
            row = stacks.setdefault(stack, {}).setdefault(part, {})
            row[layer] = min(ranked(tensor["sqnr_db"]), row.get(layer, math.inf))
    return {name: rows for name, rows in stacks.items() if len(set().union(*rows.values())) > 1}


def _map(stacks: dict[str, Stack], report: dict[str, Any], min_sqnr: float | None) -> Any:
    from matplotlib.figure import Figure

    cells = [db for rows in stacks.values() for row in rows.values() for db in row.values()]
    finite = [db for db in cells if math.isfinite(db)] or [0.0]
    heights = [len(rows) for rows in stacks.values()]
    figure = Figure(figsize=(11, 0.9 + sum(0.8 + 0.3 * n for n in heights)), layout="constrained")
    panels = figure.subplots(len(stacks), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, rows) in zip(panels, stacks.items(), strict=True):
        layers = range(max(map(max, rows.values())) + 1)
        grid = np.array([[row.get(layer, np.nan) for layer in layers] for row in rows.values()])
        colours = {"vmin": min(finite), "vmax": max(finite), "cmap": "viridis"}
        shown = panel.imshow(np.maximum(grid, min(finite)), aspect="auto", **colours)
        failing = np.isneginf(grid) if min_sqnr is None else grid < min_sqnr
        panel.plot(*np.nonzero(failing)[::-1], "x", color="red")
        panel.set_yticks(range(len(rows)), list(map(_label, rows)), parse_math=False)
        panel.locator_params(axis="x", integer=True, nbins=16)
        panel.set_xlabel(f"layer of {_label(name)}", parse_math=False)
        panel.set_facecolor("0.92")
    figure.colorbar(shown, ax=panels, label="SQNR (dB)", aspect=max(8, sum(heights)), pad=0.02)
    title = "Error by layer: darker is worse, grey is equal or absent"
    if min_sqnr is not None:
        title += f", x is below {min_sqnr:g} dB"
    others = [
        f"{_label(tensor['name'])} {tensor['sqnr_db']:.1f} dB"
        for tensor in sorted(report["tensors"], key=badness)
        if tensor.get("sqnr_db") is not None and place(tensor["name"]).stack not in stacks
    ]
    if others:
        title += f"\nElsewhere: {listed(others, 2, str)}"
    figure.suptitle(title, fontsize="medium", parse_math=False)
    return figure


def _label(name: str) -> str:
    text = printable(name)
    return text if len(text) <= 60 else f"...{text[-57:]}"


def _bars(report: dict[str, Any], min_sqnr: float | None) -> Any:
    from matplotlib.figure import Figure

    tensors = [t for t in report["tensors"] if math.isfinite(t.get("sqnr_db") or math.inf)]
    tensors.sort(key=lambda tensor: tensor["sqnr_db"])
    named, ranks = len(tensors) <= NAMED, range(1, len(tensors) + 1)
    figure = Figure(figsize=(9, 1.8 + 0.22 * len(tensors) if named else 6), layout="constrained")
    quality, largest = figure.subplots(1, 2, sharey=True)
    quality.barh(ranks, [t["sqnr_db"] for t in tensors], 0.8 if named else 1)
    largest.barh(ranks, [t["max_difference"] for t in tensors], 0.8 if named else 1, color="C1")
    if min_sqnr is not None:
        quality.axvline(min_sqnr, color="C3", linestyle="--")
    names = [_label(tensor["name"]) for tensor in tensors]
    if named:  # a dollar sign in a name is no formula
        quality.set_yticks(ranks, names, parse_math=False)
    else:
        worst = "\n".join(["the worst:", *names[:3]])
        quality.set_title(worst, loc="left", fontsize="small", parse_math=False)
    quality.invert_yaxis()
    quality.set(xlabel="SQNR (dB)", ylabel="" if named else "tensors, worst first")
    largest.set(xlabel="largest difference")
    left_out = len(report["tensors"]) - len(tensors)
    figure.suptitle(
        f"Error per tensor ({left_out} equal or unpaired are not shown)"
        if left_out
        else "Error per tensor"
    )
    return figure
