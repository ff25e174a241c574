"""qtool observe"""

from __future__ import annotations

import sys
import warnings
from typing import Any

import click

from qtool.commands.common import (
    FILE,
    Command,
    debug_option,
    emit,
    json_option,
    progress_bar,
    quiet_option,
    say_all,
)
from qtool.commands.text_options import model_option, text_options
from qtool.errors import Notice
from qtool.report import terminal, words
from qtool.report.forecast import forecast_lines


@click.command(
    "observe", cls=Command, short_help="Run a model over text, and save statistics to calibrate by."
)
@click.argument("model", type=FILE)
@text_options("Default: the model writes its own.")
@model_option("checkpoint")
@click.option(
    "-o",
    "--output",
    type=FILE,
    help="Default: MODEL.seen.safetensors. A .gguf gets llama-imatrix's format.",
)
@click.option(
    "--diagonal", is_flag=True, help="Keep only mean squares: a small file, but not one for gptq."
)
@click.option("--dry-run", is_flag=True, help="Say how large the file would be; write nothing.")
@json_option
@quiet_option
@debug_option
def command(as_json: bool, quiet: bool, **values: Any) -> None:
    """\b
    Examples:
      qtool observe Model/ -o seen.safetensors
      qtool observe m-bf16.gguf --text chats.jsonl -o imatrix.gguf

    Saves the statistics of each linear layer's inputs and gradients, for `quantize --activations`,
    of the checkpoint or of its GGUF. It uses a GPU if PyTorch has one. It needs the extra
    `transformers`, runs no model's own code and downloads nothing.
    """
    from qtool.api.observe import observe

    shown = None if quiet or as_json else sys.stdout

    def announce(plan: dict[str, Any]) -> None:
        if not quiet:
            terminal.show(forecast_lines(plan), shown or sys.stderr)
            sys.stdout.flush()

    with warnings.catch_warnings(action="ignore", category=Notice):
        bar = progress_bar("observing", quiet, as_json)
        report = observe(**values, announce=announce, progress=bar)
    if report.get("helped"):  # under torchrun, the first rank reports
        return
    done = (
        []
        if report["dry_run"]
        else [f"wrote {report['output']} in {words.duration(report['seconds'])}"]
    )
    emit(report, as_json, lambda: done, shown)
    sys.stdout.flush()
    say_all("warning", report["warnings"])
