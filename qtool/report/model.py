"""A model's many tensors, summed up by kind of module and by scheme."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from qtool.models.names import place
from qtool.report import words
from qtool.report.terminal import Block, Table

Report = dict[str, Any]

MOST_KINDS = 24  # rows of the text
NAME_WIDTH = 36  # with it, the tables fit 80 columns


def in_natural_order(tensors: Sequence[Report]) -> list[Report]:
    """Sort the kinds of module by stack and part, with those outside the layers last."""

    def key(tensor: Report) -> tuple[bool, str, str]:
        stack, _, part = place(tensor["name"])
        return not stack, stack, part

    return sorted(tensors, key=key)


def model_facts(op: str, tensors: Sequence[Report]) -> Report:
    """Return the keys `by_module` and `by_scheme`, or none if these tensors are no model's."""
    if len(tensors) < 2:
        return {}
    places = {tensor["name"]: place(tensor["name"]) for tensor in tensors}
    stacks = {where.stack for where in places.values() if where.stack}
    if not stacks:
        return {}
    # What all stacks' names begin with tells no kinds apart.
    columns = zip(*(stack.split(".") for stack in stacks), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))

    def kind(tensor: Report) -> str:
        stack, _, part = places[tensor["name"]]
        return ".".join([*stack.split(".")[shared:], part]) if stack else part

    facts = {"by_module": _groups(in_natural_order(tensors), "module", kind)}
    if op != "compare":
        codes = "from" if op == "dequantize" else "to"
        facts["by_scheme"] = _groups(tensors, "scheme", lambda tensor: _scheme(tensor, codes))
        facts["by_scheme"].sort(key=lambda group: -group["bytes_after"])
    return facts


def module_table(groups: Sequence[Report]) -> list[Block]:
    """Make the table of the kinds of module, or of the worst ones if there are many."""
    worst = {group["module"] for group in sorted(groups, key=_badness)[:MOST_KINDS]}
    shown = [group for group in groups if group["module"] in worst]
    table = _table(
        shown,
        {
            "module": lambda group: _shortened(group["module"]),
            **_figures(groups),
            "layer ": lambda group: words.number(place(group["worst"] or "").layer),
        },
    )
    if hidden := len(groups) - len(shown):
        return [table, f"and {words.plural(hidden, 'more kind')}, which --json lists"]
    return [table]


def scheme_table(groups: Sequence[Report]) -> Table:
    return _table(
        groups,
        {
            "scheme": lambda group: _shortened(group["scheme"]),
            **_figures(groups),
            "size ": lambda group: words.size(group["bytes_after"]),
        },
    )


def _groups(tensors: Sequence[Report], key: str, label: Callable[[Report], str]) -> list[Report]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[label(tensor)].append(tensor)
    return [{key: name, **_summed(members)} for name, members in groups.items()]


def _summed(tensors: Sequence[Report]) -> Report:
    """Exact tensors, and those whose error was not measured, have no SQNR."""
    sums: Report = {"tensors": len(tensors)}
    if "bytes_after" in tensors[0]:
        values = sum(math.prod(tensor["shape"]) for tensor in tensors)
        sums |= {key: sum(t[key] for t in tensors) for key in ("bytes_before", "bytes_after")}
        sums["bits_per_value"] = 8 * sums["bytes_after"] / values if values else None
    sums |= dict.fromkeys(("median_sqnr_db", "worst_sqnr_db", "worst"))
    for key in ("sqnr_db", "output_sqnr_db"):  # where the second is known, it names the worst
        if measured := sorted(
            (ranked(t[key]), t["name"]) for t in tensors if t.get(key) is not None
        ):
            sums[f"median_{key}"] = words.median([figure for figure, _ in measured])
            sums[f"worst_{key}"], sums["worst"] = measured[0]
    return sums


def ranked(sqnr: float) -> float:
    """Return a key for sorting by SQNR, in which NaN is the lowest of all."""
    return -math.inf if math.isnan(sqnr) else sqnr


def _scheme(tensor: Report, codes: str) -> str:
    size, parts = tensor["block_size"], [tensor[codes]]
    if isinstance(size, int):
        parts.append(f"blocks of {size}")
    elif size:
        parts.append(f"{words.shape(size)} tiles")
    elif tensor["axis"] is not None:
        parts.append(f"per axis {tensor['axis']}")
    if isinstance(tensor["offset"], dict):
        parts.append("offsets")
    return ", ".join(parts)


def _worst(group: Report) -> float | None:
    worst: float | None = group.get("worst_output_sqnr_db", group["worst_sqnr_db"])
    return worst


def _badness(group: Report) -> tuple[float, int]:
    worst = _worst(group)
    return math.inf if worst is None else worst, -group["tensors"]


def _shortened(name: str) -> str:
    return name if len(name) <= NAME_WIDTH else f"{name[:10]}...{name[13 - NAME_WIDTH :]}"


def _decimals(key: str) -> Callable[[Report], str]:
    return lambda group: "" if group.get(key) is None else f"{group[key]:.2f}"


def _figures(groups: Sequence[Report]) -> Mapping[str, Callable[[Report], str]]:
    medians = {"median SQNR ": _decimals("median_sqnr_db")}
    if any("median_output_sqnr_db" in group for group in groups):
        medians = {
            "weights ": medians["median SQNR "],
            "output ": _decimals("median_output_sqnr_db"),
        }
    return {
        "tensors ": lambda group: f"{group['tensors']:,}",
        "bits ": _decimals("bits_per_value"),
        **medians,
        "worst ": lambda group: "" if (worst := _worst(group)) is None else f"{worst:.2f}",
    }


def _table(groups: Sequence[Report], columns: Mapping[str, Callable[[Report], str]]) -> Table:
    return Table(list(columns), [[cell(group) for cell in columns.values()] for group in groups])
