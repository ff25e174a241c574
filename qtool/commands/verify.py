"""qtool verify"""

from __future__ import annotations

import sys
import warnings
from typing import Any

import click

from qtool.api.verify import verify
from qtool.commands.common import (
    FILE,
    Command,
    debug_option,
    emit,
    json_option,
    quiet_option,
    say_all,
)
from qtool.commands.text_options import text_options
from qtool.errors import CheckError, Notice
from qtool.report.terminal import progress
from qtool.report.verify_graphs import ranking_blocks
from qtool.report.verify_text import verify_blocks


@click.command("verify", cls=Command, short_help="Run a model beside its conversions.")
@click.argument("original", type=FILE)
@click.argument("converted", type=FILE, nargs=-1, required=True)
@text_options("Default: a short sample.")
@click.option(
    "--max-kl",
    type=float,
    metavar="X",
    help="Exit 1 if a KL divergence, in nats, is above this. Default: only if it is noise.",
)
@click.option(
    "--input",
    type=FILE,
    multiple=True,
    help="Samples for a .tflite or .onnx pair; repeatable, one file for each of its inputs.",
)
@click.option("--table", type=FILE, help="Write the figures as a model card's table, in Markdown.")
@click.option("--plot", type=FILE, help="Draw KL against size, or the ranking: .png, .svg or .pdf.")
@json_option
@quiet_option
@debug_option
def command(as_json: bool, quiet: bool, **values: Any) -> None:
    """\b
    Examples:
      qtool verify Model/ Model-int4/ --text sample.txt --max-kl 0.1
      qtool verify m-bf16.gguf m-Q4_K_M.gguf m-IQ3_M.gguf --table card.md
      qtool verify float.onnx int8.onnx --input samples.npy

    Loads checkpoint folders or GGUFs in transformers, on the CPU, and reports each conversion's
    size, KL divergence, top-1 agreement and perplexity. Exits 1 if one does not load, lacks
    weights, or gives NaN or noise. It needs the extra `transformers`, runs no model's own code and
    downloads nothing.

    With --input, it ranks the layers of a .tflite or .onnx model by their share of the output's
    error, and says why the worst ones harm. That needs the extra `litert` or `onnxruntime`.
    """
    try:
        with warnings.catch_warnings(action="ignore", category=Notice):
            report = verify(**values, progress=lambda label, total: progress(total, label, quiet))
    except CheckError as error:
        assert error.report
        report = error.report
    blocks = ranking_blocks if values["input"] else verify_blocks
    emit(report, as_json, lambda: blocks(report), None if quiet else sys.stdout)
    sys.stdout.flush()
    say_all("warning", report["warnings"])
    say_all("failed", report["failures"])
    click.get_current_context().exit(0 if report["passed"] else 1)
