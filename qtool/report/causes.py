"""Why a dump differs, as text."""

from __future__ import annotations

import math
from typing import Any

from qtool.report import words

Report = dict[str, Any]
BAR = 40  # characters of a histogram's longest bar
STRETCH = 16  # differing values that may be called a stretch
UNCONFIRMED = "ordinary data can hide a wrong rule: only qtool vectors can confirm this one"


def cause_lines(found: Report) -> list[str]:
    """Describe the causes; and unless one reproduces the dump, the differences."""
    lines = [f"cause ({cause['kind']}): {cause['text']}" for cause in found["causes"]]
    if found.get("possible"):
        lines.append("these values do not settle the cause, so dump more inputs. These faults fit:")
        lines += [f"  {cause['text']}" for cause in found["possible"]]
        return lines
    explained = found["reproduced_by"] or any(c["kind"] != "channels" for c in found["causes"])
    if explained or "histogram" not in found:
        return lines
    if found["constant"] is not None:
        return [*lines, f"every value of the dump is {words.number(found['constant'])}"]
    lead = "the" if lines else "no usual mistake reproduces it; the"
    return [*lines, f"{lead} dump less the result is:", *_bars(found["histogram"]), *_where(found)]


def _bars(bins: list[Report]) -> list[str]:
    most = max(item["count"] for item in bins)
    ends = [dict.fromkeys(f"{item[end]:+.4g}" for end in ("from", "to")) for item in bins]
    names = [" to ".join(pair) for pair in ends]
    width, digits = max(map(len, names)), len(f"{most:,}")
    return [
        f"  {name:>{width}}  {item['count']:>{digits},}  {'#' * -(-BAR * item['count'] // most)}"
        for name, item in zip(names, bins, strict=True)
    ]


def _where(found: Report) -> list[str]:
    lines = []
    for axis in found["where"]:
        count, length = axis["count"], axis["length"]
        if count == length or (count is None and axis["last"] - axis["first"] + 1 == length):
            continue
        if count == len(axis["indices"]):
            places = ", ".join(map(str, axis["indices"]))
        else:
            places = f"{count:,} indices from " if count else ""
            places += f"{axis['first']} to {axis['last']}"
        lines.append(f"on axis {axis['axis']} (of length {length:,}), they lie at {places}")
    if found["on_border"]:
        lines.append("all lie on the border of the image")
    first, last = found["stretch"]
    count = sum(item["count"] for item in found["histogram"])
    size = math.prod(axis["length"] for axis in found["where"])
    if count >= STRETCH and last - first < min(2 * count, size // 2):
        lines.append(
            f"they fill one stretch, from value {first:,} to {last:,}, as stale memory does"
        )
    return lines or ["they lie all over the tensor"]
