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
from qtool.commands.text_options import text_options
from qtool.errors import Notice
from qtool.report import terminal, words


@click.command(
    "observe", cls=Command, short_help="Run a model over text, and save statistics to calibrate by."
)
@click.argument("model", type=FILE)
@text_options("Required.")
@click.option("-o", "--output", type=FILE, help="Default: MODEL.seen.safetensors.")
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
      qtool observe Model/ --text sample.txt -o seen.safetensors
      qtool observe Model/ --text chats.jsonl --diagonal

    Saves what the inputs of each linear layer were like, for `quantize --activations`, of the
    checkpoint or of its GGUF. It uses a GPU if PyTorch has one. It needs the extra
    `transformers`, runs no model's own code and downloads nothing.
    """
    from qtool.api.observe import observe

    shown = None if quiet or as_json else sys.stdout

    def announce(plan: dict[str, Any]) -> None:
        line = (
            f"{plan['output']} will take {words.size(plan['bytes'])}: {plan['inputs']:,} inputs of "
            f"{plan['weights']:,} weights, over {plan['tokens']:,} tokens, on {plan['device']}"
        )
        if not quiet:
            terminal.show([line], shown or sys.stderr)
            sys.stdout.flush()

    with warnings.catch_warnings(action="ignore", category=Notice):
        bar = progress_bar("observing", quiet, as_json)
        report = observe(**values, announce=announce, progress=bar)
    done = (
        []
        if report["dry_run"]
        else [f"wrote {report['output']} in {words.duration(report['seconds'])}"]
    )
    emit(report, as_json, lambda: done, shown)
    sys.stdout.flush()
    say_all("warning", report["warnings"])
