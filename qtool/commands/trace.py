"""qtool trace"""

from __future__ import annotations

import sys
from typing import Any

import click

from qtool.commands import common
from qtool.commands.common import FILE, Command, emit, named
from qtool.ops.runtimes import RUNTIMES
from qtool.report import terminal
from qtool.report.layers import layer_blocks


@click.command("trace", cls=Command, short_help="Compute every layer's exact output of a model.")
@click.argument("model", type=FILE)
@click.argument("inputs", metavar="INPUT...", type=FILE, nargs=-1)
@named(
    "--match",
    choices=[row.name for row in RUNTIMES.values() if row.layers],
    metavar="RUNTIME",
    help="Use that runtime's arithmetic: {}. Default: tflite, or onnxruntime for ONNX.",
)
@named(
    "--keep",
    choices=["accumulators", "constants", "state"],
    metavar="LIST",
    multiple=True,
    help="Also write: {}. Constants are all that a layer needs, such as weights, offsets, "
    "multipliers and padding.",
)
@click.option(
    "-o",
    "--output",
    type=FILE,
    help="A container takes every layer, and a file for one tensor takes the model's output. "
    "FOLDER/{name}.hex is a file for each tensor. Default: INPUT.trace.npz.",
)
@click.option(
    "--tensor", multiple=True, metavar="GLOB", help="Compute only these tensors; repeatable."
)
@common.force_option
@common.bare_option
@common.device_option
@common.threads_option
@click.option("--input-dtype", metavar="TYPE", help="The type of raw inputs. Default: the model's.")
@common.word_bits_option
@common.follow_external_option
@click.option(
    "--expect",
    type=FILE,
    help="Compare each layer with this folder, container or log of dumps, and say why one differs. "
    "A lone file is the model's output, or what --tensor names. Layers are written only with -o.",
)
@click.option(
    "--dumps",
    multiple=True,
    metavar="FORM,...",
    help="How the chip stores every layer: nchw, nhwc, nhcwb16, channels=N or bytes=N (padded to a "
    "multiple), unsigned, first (only the first values). Default: qtool looks for the form.",
)
@common.dry_run_option
@common.json_option
@common.quiet_option
@common.debug_option
def command(quiet: bool, as_json: bool, **values: Any) -> None:
    """\b
    Examples:
      qtool trace model.tflite in.npy -o layers.npz
      qtool trace model.onnx in.npy --expect dumps/
      qtool trace model.tflite in.npy --match xnnpack --keep constants

    Runs a .tflite or .onnx model on one file for each of its inputs, and writes each operator's
    output under a name like 003_add. An input whose first dimension is N where the model's is 1
    is N inputs.
    """
    from qtool.api.trace import trace_files
    from qtool.report.trace import trace_blocks  # `qtool --help` loads this module, but no schema

    report = trace_files(progress=common.progress_bar("trace", quiet, as_json), **values)
    emit(report, as_json, lambda: trace_blocks(report), None if quiet else sys.stderr)
    common.say_all("warning", report["warnings"])
    if expect := report.get("expect"):
        if not (expect["equal"] and (quiet or as_json)):
            terminal.show(layer_blocks(expect, report["match"]), sys.stderr)
        click.get_current_context().exit(0 if expect["equal"] else 1)
