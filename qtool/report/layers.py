"""The report of `trace --expect` as text."""

from __future__ import annotations

import textwrap
from typing import Any

from qtool.formats.base import listed
from qtool.report import words
from qtool.report.causes import UNCONFIRMED, cause_lines
from qtool.report.terminal import Block, Table

Report = dict[str, Any]
DETAILED = 3  # layers whose differences are described


def layer_blocks(expect: Report, match: str) -> list[Block]:
    layers = expect["layers"]
    checked = [row for row in layers if not row["passed_over"]]
    differing = [row for row in checked if not row["equal"]]
    shown = layers if len(layers) <= 2 * words.SHOWN else differing[: words.SHOWN]
    rows = [
        (
            row["name"],
            f"{row['values']:,}",
            f"{row['differing']:,}" if row["differing"] else "",
            words.number(row.get("max_difference") or None, 4),
            _verdict(row),
        )
        for row in shown
    ]
    lines = []
    for reason in dict.fromkeys(row["passed_over"] for row in layers if row["passed_over"]):
        names = [row["name"] for row in layers if row["passed_over"] == reason]
        lines.append(
            f"{listed(names, 3, str)} {'is' if len(names) == 1 else 'are'} passed over: {reason}"
        )
    for row in differing[:DETAILED]:
        lines += ["", *_details(row)]
    count = words.plural(len(checked), "checked layer")
    if differing:
        verb = "differs" if len(differing) == 1 else "differ"
        first = f"the first is {expect['first_differing']}"
        lines += ["", f"{len(differing)} of {count} {verb} from {match}; {first}"]
    elif not expect["equal"]:
        unchecked = ", but not every dump was checked" if expect["unmatched"] else ""
        lines.append(f"no checked layer differs from {match}{unchecked}")
    else:
        lines.append(f"{expect['file']} is equal to {match}, in {count}")
    if expect["reproduced_by"] and checked:
        lines += [
            f"all are reproduced by --match {', '.join(expect['reproduced_by'])}",
            UNCONFIRMED,
        ]
    if expect["form_is_found"]:
        lines += [
            "",
            "the dumps are in another form than the model's, and were judged in it. If the chip "
            f"is meant to store them so, give --dumps\N{NO-BREAK SPACE}{expect['form']}",
        ]
    blocks: list[Block] = [part for line in lines for part in _wrapped(line)]
    table = Table(("layer", "values ", "differing ", "by ", "verdict"), rows)
    return [table, *blocks] if rows else blocks


def _verdict(row: Report) -> str:
    if row["passed_over"] or row["problem"]:
        problem = "no codes" if row["differing"] else "wrong size"
        return "passed over" if row["passed_over"] else problem
    if row["equal"]:
        return "equal"
    if row["reproduced_by"]:
        return f"as {row['reproduced_by'][0]}"
    return row["causes"][0]["kind"] if row["causes"] else "no known cause"


def _details(row: Report) -> list[str]:
    if row["problem"]:
        return [f"{row['name']}: {row['dump']}: {row['problem']}"]
    first = row["first"][0]
    values = f"result {words.number(first['result'])}, dump {words.number(first['expected'])}"
    lines = cause_lines(row)
    if row["reproduced_by"]:
        lines = [f"reproduced exactly by --match {', '.join(row['reproduced_by'])}"]
    elif row["undumped"] and not row["causes"]:
        earlier = listed(reversed(row["undumped"]), 4, str)
        lines.append(f"the fault may lie in a layer before it that was not dumped whole: {earlier}")
    return [
        f"{row['name']} differs first at {first['index']}: {values}",
        *(f"  {x}" for x in lines),
    ]


def _wrapped(line: str) -> list[str]:
    indent = "    " if line.startswith(" ") else "  "
    lines = textwrap.wrap(line, 80, subsequent_indent=indent, break_on_hyphens=False)
    return [part.replace("\N{NO-BREAK SPACE}", " ") for part in lines] or [""]
