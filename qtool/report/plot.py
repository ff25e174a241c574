"""`compare --plot`: the error of each tensor as a chart."""

from __future__ import annotations

import importlib.util
import io
import math
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.report.terminal import printable

NAMED = 40  # more tensors than this are drawn by rank, without names


def check_plot(path: str) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot writes .png, .svg or .pdf, not {path}")
    if not importlib.util.find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib: pip install matplotlib, or qtool's extra 'plot'")


def plot_errors(report: dict[str, Any], path: str, min_sqnr: float | None) -> bytes:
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
    names = [printable(tensor["name"])[-60:] for tensor in tensors]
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
        "Error per tensor" + f" ({left_out} equal or unpaired are not shown)" * bool(left_out)
    )
    image = io.BytesIO()
    figure.savefig(image, format=Path(path).suffix[1:].lower())
    return image.getvalue()
