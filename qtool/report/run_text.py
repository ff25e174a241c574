"""A run's report as text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from qtool.report import words
from qtool.report.mix import mix_lines
from qtool.report.model import module_table, scheme_table
from qtool.report.terminal import Block, Table

Report = dict[str, Any]


def run_blocks(report: Report) -> list[Block]:
    if "conversions" in report:
        return _ladder(report["conversions"])
    tensors, dry_run = report["tensors"], report["dry_run"]
    blocks: list[Block] = [_heading(report)]
    if steps := dict.fromkeys(step for tensor in tensors for step in tensor.get("on_host", ())):
        blocks.append(f"on the host, with NumPy's BLAS and LAPACK: {', '.join(steps)}")
    if len(tensors) == 1:
        blocks += _one_tensor(tensors[0])
    elif "by_module" in report and len(tensors) > words.SHOWN:
        blocks += _model(report)
    elif tensors:
        blocks += _plan(tensors) if dry_run else _many_tensors(tensors)
    if report["copied"]:
        copied, share = (
            words.plural(len(report["copied"]), "other tensor"),
            report["unconverted_share"],
        )
        blocks.append(f"{copied} copied unchanged: {share:.1%} of the bytes stay unconverted")
    blocks += mix_lines(report)
    if "predicted_kl" in report:
        blocks.append(f"predicted KL divergence: {report['predicted_kl']:.3g} nats")
    if not dry_run:
        phases = {name: time for name, time in report["seconds"].items() if time}
        blocks.append(
            Table([f"{name} " for name in phases], [list(map(words.duration, phases.values()))])
        )
    if report["output"]:
        verb = "would write" if dry_run else "wrote"
        place = "standard output" if report["output"] == "-" else report["output"]
        before = words.size(report["bytes_before"])
        blocks.append(f"{verb} {place}: {before} -> {words.size(_size(report))}")
    return blocks


def _size(report: Report) -> int:
    """Return the size of the output: that of its file if it has several tensors."""
    has_several = len(report["tensors"]) + len(report["copied"]) > 1
    size: int = (has_several and report["file_bytes"]) or report["bytes_after"]
    return size


def _heading(report: Report) -> str:
    threads = words.plural(report["threads"], "thread")
    runtimes = dict.fromkeys(tensor["match"] for tensor in report["tensors"] if tensor["match"])
    match = f", matching {', '.join(runtimes)}" if runtimes else ""
    return f"{report['op']} on {report['device']} ({report['device_name']}), {threads}{match}"


def _ladder(reports: list[Report]) -> list[Block]:
    """Give each of several conversions a row."""

    def median_sqnr(report: Report) -> str:
        measured = [t["sqnr_db"] for t in report["tensors"] if t.get("sqnr_db") is not None]
        return f"{words.median(measured):.2f}" if measured else ""

    columns: dict[str, Callable[[Report], str]] = {
        "would write" if reports[0]["dry_run"] else "wrote": lambda r: r["output"] or "(failed)",
        "size ": lambda r: words.size(_size(r)),
        "bits ": lambda r: words.number(r.get("bits_per_value"), 3),
        "fell back ": lambda r: words.number(len(r.get("fallbacks", ())) or None),
        "median SQNR ": median_sqnr,
        "predicted KL ": lambda r: words.number(r.get("predicted_kl"), 3),
    }
    rows = [[cell(report) for cell in columns.values()] for report in reports]
    seconds = words.duration(reports[-1]["seconds"]["total"])
    return [_heading(reports[0]), Table(list(columns), rows), f"{seconds} in all"]


def expect_lines(expect: Report) -> list[str]:
    from qtool.report.causes import UNCONFIRMED, cause_lines

    if expect["problems"]:
        lines = [f"{expect['file']}: {problem}" for problem in expect["problems"]]
        equal = expect["values_equal"]
        return (
            lines if equal is None else [*lines, words.values_verdict(equal), *cause_lines(expect)]
        )
    differing, values = expect["differing"], words.plural(expect["values"], "value")
    if not differing:
        lines = [f"{expect['file']} is equal to the result, in {values}"]
    else:
        largest = words.number(expect["max_difference"])
        extent = f"in {differing:,} of {values}, by up to {largest}"
        lines = [f"{expect['file']} differs from the result {extent}"]
    for item in expect["first"]:
        place = f"{item['tensor']} {item['index']}" if expect["named"] else str(item["index"])
        given = "" if item["input"] is None else f"input {words.number(item['input'], 9)}, "
        found = (
            f"result {words.number(item['result'], 9)}, file {words.number(item['expected'], 9)}"
        )
        lines.append(f"  at {place}: {given}{found}")
    if expect["reproduced_by"]:
        lines.append(f"reproduced exactly by --match {', '.join(expect['reproduced_by'])}")
        if expect["ambiguous"]:
            lines.append(
                "this input cannot tell their rules apart; qtool vectors makes one that does, "
                "if they can differ for these parameters"
            )
        elif expect["unconfirmed"]:
            lines.append(UNCONFIRMED)
    elif differing and expect["nearest"]:
        nearest = ", ".join(expect["nearest"])
        count = words.plural(expect["nearest_differing"], "value")
        lines.append(f"no runtime reproduces it; the nearest, off in {count}: {nearest}")
    if expect["tails_only"]:
        lines.append(
            f"it differs from {', '.join(expect['tails_only'])} only in the scalar tails of its "
            "rows (the last length mod 16 values), which --match does not copy"
        )
    lines += cause_lines(expect)
    return lines + [f"{name} was not tried: {why}" for name, why in expect["untried"].items()]


def _types(tensor: Report) -> str:
    return f"{tensor['from']} -> {tensor['to']}"


def _one_tensor(tensor: Report) -> list[Block]:
    first = f"{tensor['name']}: {words.shape(tensor['shape'])}, {_types(tensor)}"
    facts = []
    if "sqnr_db" in tensor:
        quality = words.sqnr(tensor)
        facts.append(quality if tensor["sqnr_db"] is None else f"SQNR {quality} dB")
        if tensor.get("output_sqnr_db") is not None:
            facts.append(f"output SQNR {tensor['output_sqnr_db']:.2f} dB")
        facts.append(f"largest error {tensor['max_error']:.3g}")
        facts.append(f"{tensor['bits_per_value'] or 0:.2f} bits a value")
    if "saturated" in tensor:
        facts += [f"{tensor['saturated']:,} clamped", f"{tensor['gb_per_s']:.3g} GB/s"]
    return list(
        filter(None, (", ".join(filter(None, (first, words.parameters(tensor)))), ", ".join(facts)))
    )


def _plan(tensors: list[Report]) -> list[Block]:
    """Describe a dry run. What all tensors share is said once, to leave room for their names."""
    columns = {
        "tensor": [t["name"] for t in tensors],
        "shape": [words.shape(t["shape"]) for t in tensors],
        "types": list(map(_types, tensors)),
        "parameters": list(map(words.parameters, tensors)),
        "size ": [words.size(t["bytes_after"]) for t in tensors],
    }
    common = [columns.pop(k)[0] for k in ("types", "parameters") if len(set(columns[k])) == 1]
    table = Table(list(columns), list(zip(*columns.values(), strict=True)), ["shape"])
    return [table, ", ".join(filter(None, [words.plural(len(tensors), "tensor"), *common]))]


def _model(report: Report) -> list[Block]:
    tensors, schemes = report["tensors"], scheme_table(report["by_scheme"])
    if report["dry_run"]:
        return [*_plan(tensors), schemes]
    blocks = [*module_table(report["by_module"]), "", schemes, ""]
    if any("output_sqnr_db" in tensor for tensor in tensors):
        blocks.insert(0, "median SQNR of the weights and of the layers' output; the worst output")
    if tensors[0].get("sqnr_db") is not None:
        blocks.append(f"the worst: {tensors[0]['name']}")
    return [*blocks, _totals(tensors, words.plural(len(tensors), "tensor"))]


def _many_tensors(tensors: list[Report]) -> list[Block]:
    kinds = {_types(tensor) for tensor in tensors}
    measured = [tensor["sqnr_db"] for tensor in tensors if tensor.get("sqnr_db") is not None]
    clamped = sum(tensor["saturated"] for tensor in tensors)
    columns: dict[str, Callable[[Report], str]] = {
        "tensor": lambda t: t["name"],
        "shape": lambda t: words.shape(t["shape"]),
        "types": lambda t: _types(t) if len(kinds) > 1 else "",
        "parameters": words.parameters,
        "bits ": lambda t: words.number(t["bits_per_value"], 3) if measured else "",
        "SQNR ": words.sqnr,
        "output ": lambda t: words.sqnr(t, "output_sqnr_db"),
        "error ": lambda t: words.number(t.get("max_error"), 2),
        "clamped ": lambda t: f"{t['saturated']:,}",
        "ms ": lambda t: f"{t['seconds']['total'] * 1e3:.2f}",
        "GB/s ": lambda t: f"{t['gb_per_s']:.2f}",
    }
    rows = [[cell(tensor) for cell in columns.values()] for tensor in tensors[: words.SHOWN]]
    count = words.plural(len(tensors), "tensor")
    if len(tensors) > len(rows):
        count += f" (the {'worst' if measured or clamped else 'first'} {len(rows)} above)"
    spare = ("parameters", "GB/s ", "ms ", "shape")
    return [Table(list(columns), rows, spare), _totals(tensors, count)]


def _totals(tensors: list[Report], count: str) -> str:
    kinds = {_types(tensor) for tensor in tensors}
    facts = [count, *kinds] if len(kinds) == 1 else [count]
    for key, label in (("sqnr_db", "median SQNR"), ("output_sqnr_db", "in the output")):
        if measured := [tensor[key] for tensor in tensors if tensor.get(key) is not None]:
            facts.append(f"{label} {words.median(measured):.2f} dB")
    return ", ".join([*facts, f"{sum(tensor['saturated'] for tensor in tensors):,} clamped"])
