"""What verify makes for a model card: `--table` and `--plot`."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path

from qtool.report import words
from qtool.report.terminal import printable
from qtool.report.verify_text import Report, columns, name_of


def card_table(report: Report) -> str:
    """Return a Markdown table, and a sentence that says how it was measured."""
    cells = columns(report)
    rows = [[_escaped(cell) for cell in row] for row in zip(*cells.values(), strict=True)]
    alignments = ["---", *["--:"] * (len(cells) - 1)]
    lines = [f"| {' | '.join(row)} |" for row in (list(cells), alignments, *rows)]
    if positions := max(each["positions"] for each in report["conversions"]):
        texts = ", ".join(map(os.path.basename, report["text_files"])) or "qtool's sample text"
        method = (
            f"Measured by `qtool verify` against {_escaped(name_of(report['original']))}, over "
            f"{words.plural(positions, 'prediction')} of {_escaped(texts)}. The KL divergence is "
            "in nats, with its standard error: lower is better."
        )
        lines += ["", method]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    """Escape text for Markdown. An underscore inside a word, as in Q4_K_M, may stay."""
    return re.sub(r"[\\|*`<\[\]&~$]|\b_|_\b", r"\\\g<0>", printable(text))


def plot_divergence(report: Report, path: str) -> bytes:
    """Draw each conversion's KL divergence against its size, and a line through the best ones."""
    from matplotlib.figure import Figure

    shown = sorted((each for each in report["conversions"] if each["kl"]), key=lambda c: c["bytes"])
    unit, divisor = ("GB", 1e9) if report["original"]["bytes"] >= 4e9 else ("MB", 1e6)
    sizes, divergences = [each["bytes"] / divisor for each in shown], [each["kl"] for each in shown]
    best = [i for i, kl in enumerate(divergences) if kl <= min(divergences[: i + 1])]

    figure = Figure(figsize=(8, 5), layout="constrained")
    panel = figure.subplots()
    panel.plot([sizes[i] for i in best], [divergences[i] for i in best], color="0.7")
    panel.errorbar(sizes, divergences, [each["kl_error"] or 0 for each in shown], fmt="o")
    names = [printable(name_of(each)).removesuffix(".gguf") for each in shown]
    shared = os.path.commonprefix(names).rfind("-") + 1  # noqa: RUF071 (they are no paths)
    for name, size, kl in zip(names, sizes, divergences, strict=True):
        place = {"xytext": (6, 4), "textcoords": "offset points"}
        panel.annotate(name[shared:], (size, kl), fontsize="small", parse_math=False, **place)
    panel.set(xlabel=f"size ({unit})", ylabel="KL divergence (nats)")
    panel.set_title(printable(name_of(report["original"])), parse_math=False)
    panel.margins(x=0.12)
    if shown:
        panel.set_yscale("log")
    image = io.BytesIO()
    figure.savefig(image, format=Path(path).suffix[1:].lower())
    return image.getvalue()
