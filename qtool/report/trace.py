"""The report of `qtool trace`, and a model's part of `qtool inspect`."""

from __future__ import annotations

from typing import Any

from qtool.formats.base import Output
from qtool.graph.operators import rule_of
from qtool.graph.step import WeightedStep
from qtool.graph.trace import Trace, traced_shape
from qtool.ops.runtimes import Runtime
from qtool.report import words
from qtool.report.terminal import Block, Table
from qtool.run.stream import Stream
from qtool.storage.sink import label_of

Report = dict[str, Any]
SHIFTS = (
    "M = multiplier * 2^(-31 - shift): a positive shift is to the right, and TFLite's and "
    "CMSIS-NN's have the opposite sign"
)


def trace_report(
    traced: Trace, runtime: Runtime, stream: Stream, output: Output, notice: str | None
) -> Report:
    names = [entry.name for entry in output.entries]
    layers = [
        {
            "name": name,
            "operator": step.layer.operator,
            "tensor": value.name,
            "shape": list(traced_shape(value.in_file, traced.examples)),
            "dtype": value.type_name,
            "rule": str(rule_of(step.layer, runtime)),
            "runs_on": stream.device.name if isinstance(step, WeightedStep) else "numpy",
        }
        for step in traced.needed_for(set(names))
        for name, value in step.layer.named_outputs.items()
    ]
    has_shifts = any(name.endswith("shift") for name in names)
    return {
        "op": "trace",
        "match": runtime.name,
        "device": stream.device.name,
        "threads": stream.threads,
        "examples": traced.examples,
        "output": output.target or None,
        "tensors": names,
        "layers": layers,
        "shift_convention": SHIFTS if has_shifts else None,
        "warnings": list(
            filter(None, (notice, traced.prepared.notice, *traced.prepared.graph.notices))
        ),
    }


def trace_blocks(report: Report) -> list[Block]:
    if report["output"] is None:
        return ["the dumps can be checked; nothing would be written"] * report["dry_run"]
    rows = [
        (row["name"], words.shape(row["shape"]), row["dtype"], row["rule"], row["runs_on"])
        for row in report["layers"]
    ]
    verb = "would write" if report["dry_run"] else "wrote"
    summary = (
        f"{verb} {words.plural(len(report['tensors']), 'tensor')} to {label_of(report['output'])}: "
        f"{words.plural(report['examples'], 'input')} under {report['match']}, "
        f"{words.duration(report['seconds'])}"
    )
    table = Table(("layer", "shape", "type", "rule", "runs on"), rows)
    return [table, summary, *filter(None, [report["shift_convention"]])]
