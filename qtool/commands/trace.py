"""qtool trace"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import click

from qtool.commands import common
from qtool.commands.common import FILE, emit, named
from qtool.devices import MODULES
from qtool.errors import InputError
from qtool.ops.runtimes import RUNTIMES
from qtool.report import terminal
from qtool.report.layers import layer_blocks


@click.command("trace", short_help="Every layer's golden output of a TFLite model.")
@click.argument("model", type=FILE)
@click.argument("inputs", metavar="INPUT...", type=FILE, nargs=-1)
@named(
    "--match",
    choices=[row.name for row in RUNTIMES.values() if row.layers],
    metavar="RUNTIME",
    default="tflite",
    help="Use that runtime's arithmetic: {}. Default: tflite.",
)
@named(
    "--keep",
    choices=["accumulators", "constants"],
    metavar="LIST",
    multiple=True,
    help="Also write these for layers with weights: {} (weights, biases, multipliers and shifts).",
)
@click.option(
    "-o",
    "--output",
    type=FILE,
    help="A container takes every layer, and a file for one tensor takes the model's output. "
    "Default: INPUT.trace.npz.",
)
@click.option(
    "--tensor", multiple=True, metavar="GLOB", help="Write only these tensors; repeatable."
)
@click.option("--force", is_flag=True, help="Replace an input of this run, or a folder.")
@click.option("--bare", is_flag=True, help="Write a .npy with no parameters after it.")
@named(
    "-d",
    "--device",
    choices=["auto", *MODULES, "cl:gpu"],
    metavar="NAME",
    help="{} or cl:N. Default: $QTOOL_DEVICE, or auto.",
)
@common.threads_option
@common.word_bits_option
@click.option("--follow-external", is_flag=True, help="Read HDF5 data that lives in other files.")
@click.option(
    "--expect",
    type=FILE,
    help="Hold each layer against this container or folder of dumps, and say why one differs. "
    "A lone file is the model's output. Layers are written only with -o.",
)
@click.option("--dry-run", is_flag=True, help="Check support and show the plan; write nothing.")
@common.json_option
@common.quiet_option
@common.debug_option
def command(quiet: bool, as_json: bool, **values: Any) -> None:
    """\b
    Examples:
      qtool trace model.tflite in.npy -o layers.npz
      qtool trace model.tflite in.npy --expect dumps/
      qtool trace model.tflite in.npy --match xnnpack --keep constants

    Runs an int8 or 16x8 model on one file for each of its inputs, and writes each operator's
    output under a name like 003_add. An input whose first dimension is N where the model's is 1
    is N inputs.
    """
    from qtool.report.trace import trace_blocks  # `qtool --help` loads this module, but no schema
    from qtool.tracing import trace_files

    def progress(target: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        if as_json and target == "-":
            raise InputError("--json and the result cannot share standard output")
        return terminal.progress(total, "trace", quiet)

    report = trace_files(progress=progress, **values)
    emit(report, as_json, lambda: trace_blocks(report), None if quiet else sys.stderr)
    for warning in report["warnings"]:
        terminal.say("warning", warning)
    if expect := report.get("expect"):
        if not (expect["equal"] and (quiet or as_json)):
            terminal.show(layer_blocks(expect, report["match"]), sys.stderr)
        click.get_current_context().exit(0 if expect["equal"] else 1)
