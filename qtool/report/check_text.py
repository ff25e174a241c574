"""The reports of devices, inspect, compare and vectors as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any

from qtool.report import words
from qtool.report.model import module_table
from qtool.report.terminal import Block, Table
from qtool.types.grid import PER_TENSOR

Report = dict[str, Any]
KEY_WIDTH = 40  # characters of a key's value
BAR = 40  # characters of a histogram's longest bar


def devices_blocks(report: Report) -> list[Block]:
    blocks: list[Block] = []
    for device in report["devices"]:
        name = device.get("selector", device["name"])
        if not device["available"]:
            blocks += [f"{name}: not available: {device['reason']}", ""]
            continue
        blocks.append(f"{name}: {device['description']}")
        first = next(other for other in report["devices"] if other.get("types") == device["types"])
        if first is device:
            blocks += _type_lines(device["types"])
        else:
            blocks.append(f"  the same types as {first['selector']}")
        for op, reasons in device["missing"].items():
            blocks += [f"  no {op} {label}: {reason}" for label, reason in reasons.items()]
        blocks.append("")
    return blocks[:-1]


def _type_lines(by_operation: dict[str, list[str]]) -> Iterator[str]:
    for op, types in by_operation.items():
        yield from textwrap.wrap(
            ", ".join(types), 79, initial_indent=f"  {op:<17}", subsequent_indent=" " * 19
        )


def inspect_blocks(report: Report) -> list[Block]:
    tensors = report["tensors"]
    rows = [
        (
            t["name"],
            words.shape(t["shape"]),
            t["dtype"],
            words.parameters(t),
            words.number(t["min"], 4),
            words.number(t["max"], 4),
            f"{t['nans']:,}",
            f"{t['infinities']:,}" if t["infinities"] else "",
        )
        for t in tensors
    ]
    titles = ("tensor", "shape", "type", "parameters", "min ", "max ", "NaN ", "inf ")
    spare = [] if any(t["nans"] for t in tensors) else ["NaN "]
    blocks: list[Block] = [Table(titles, rows, spare)] if rows else []
    if len(tensors) == 1 and "histogram" in tensors[0]:
        edges, counts = tensors[0]["histogram"]["edges"], tensors[0]["histogram"]["counts"]
        bars = [
            (words.number(edge, 4), f"{count:,}", "#" * -(-BAR * count // max(counts)))
            for edge, count in zip(edges, counts, strict=True)
        ]
        blocks += ["", Table(("from ", "values ", ""), bars)]
    if keys := [(name, *_key_cells(key)) for name, key in report["keys"].items()]:
        blocks = [Table(("key", "type", "value"), keys), "", *blocks]
    if report["model"]:
        blocks = [*_model_blocks(report["model"]), "", *blocks]
    blocks += [f"{name}: another name of {target}" for name, target in report["links"].items()]
    blocks += [f"{name}: {kind}" for name, kind in report["others"].items()]
    if report["unread"]:
        blocks.append(f"{report['unread']}. These are its stored tensors")
    elif report["quant_method"]:
        blocks.append(f"read as quant_method {report['quant_method']}")
    return [*blocks, f"{words.plural(len(tensors), 'tensor')}, {words.size(report['bytes'])}"]


def _model_blocks(model: Report) -> list[Block]:
    """Make a row for each input and operator, with the tensor that it gives."""

    def row(name: str, value: Report, options: Report) -> tuple[str, ...]:
        scales = words.parameters(value | PER_TENSOR._asdict())
        shown = ", ".join(f"{k} {v}" for k, v in options.items() if _is_telling(k, v))
        shown = shown.replace("fused_activation_function", "activation")
        return name, words.shape(value["shape"]), value["dtype"], scales, shown, value["name"]

    rows = [row("input", value, {}) for value in model["inputs"]]
    for layer in model["operators"]:
        options = {"code": layer["operator"]} if layer["name"].endswith("custom") else {}
        rows += [row(layer["name"], v, options or layer["options"]) for v in layer["outputs"]]
    blocks: list[Block] = [
        Table(("layer", "shape", "type", "parameters", "options", "tensor"), rows, ["tensor"])
    ]
    blocks.append(f"outputs: {', '.join(model['outputs'])}")
    if model["other_graphs"]:
        blocks.append(f"not shown: {words.plural(model['other_graphs'], 'other graph')}")
    return blocks


def _is_telling(option: str, value: object) -> bool:
    """Tell whether an operator's option says more than its default."""
    is_factor = option.startswith(("stride", "dilation", "depth_multiplier"))
    return option != "quantized_bias_type" and value not in (1 if is_factor else 0, "none", [])


def _key_cells(key: Report) -> tuple[str, str]:
    """Return a key's type, and the start of its value on one line."""
    kind, length, value = key["type"], key["length"], key["value"]
    items = value if length is not None else [value]
    text = ", ".join(words.number(item) if "float" in kind else repr(item) for item in items)
    if len(text) > KEY_WIDTH or len(items) < (length or 0):
        text = text[: KEY_WIDTH - 3] + "..."
    return kind if length is None else f"{kind}[{length}]", text


def compare_blocks(report: Report) -> list[Block]:
    tensors = report["tensors"]
    failed = sum(not tensor["equal"] for tensor in tensors)
    shown = [t for t in tensors if t["problem"] or t.get("max_difference")]
    rows = [
        (
            t["name"],
            f"{t['differing']:,}" if "differing" in t else "",
            str(t["first_index"]) if t.get("first_index") is not None else "",
            words.number(t.get("max_difference"), 4),
            words.sqnr(t),
            _why_it_fails(t, report),
        )
        for t in shown[: words.SHOWN]
    ]
    titles = ("tensor", "differing ", "first", "largest ", "SQNR ", "problem")
    spare = [] if report["min_sqnr"] is None else ["first", "differing "]
    blocks: list[Block] = [Table(titles, rows, spare)] if rows else []
    kinds = [group for group in report.get("by_module", ()) if group["worst"]]
    if kinds and len(shown) > len(rows):
        blocks = [*module_table(kinds), "", *blocks]
    count = words.plural(len(tensors), "tensor")
    verb = "differ" if report["atol"] is None and report["min_sqnr"] is None else "fail"
    passed = f"{count} {'within the limits' if shown else 'equal'}"
    verb_form = f"{verb}s" if failed == 1 else verb
    verdict = f"{failed:,} of {count} {verb_form}" if failed else passed
    blocks.append(f"{verdict} (the worst {len(rows)} above)" if len(shown) > len(rows) else verdict)
    if failed and len(tensors) > 1:
        blocks.append(f"the first in file order that {verb}s: {report['first_differing']}")
    return blocks


def _why_it_fails(tensor: Report, report: Report) -> str:
    if "values_equal" in tensor:
        return f"{tensor['problem']}; {words.values_verdict(tensor['values_equal'])}"
    if tensor["equal"] or tensor["problem"]:
        return tensor["problem"] or ""
    if report["atol"] is not None and tensor["differing"]:
        return "fails --atol"
    return "" if report["min_sqnr"] is None else "fails --min-sqnr"


def vectors_blocks(report: Report) -> list[Block]:
    groups = report["groups"]
    place = "standard output" if report["output"] == "-" else report["output"]
    first = f"wrote {place}: {words.shape(report['shape'])} {report['dtype']}"
    if "operands" in report:
        first += f", and as operands {', '.join(report['operands'])}"
    if len(groups) == 1:
        return [first, f"no rules differ for these parameters: {', '.join(groups[0])}"]
    lines = [f"  {', '.join(names)}" for names in groups]
    return [
        first,
        f"it separates {len(groups)} groups; within each, the rules agree for these parameters:",
        *lines,
    ]
