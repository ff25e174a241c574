"""qtool verify"""

from __future__ import annotations

import os
import sys
from contextlib import closing
from typing import Any

import click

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
from qtool.errors import InputError, file_errors
from qtool.models import frameworks
from qtool.models.calibration.text import read_text
from qtool.report.verify_text import verify_blocks
from qtool.run.files import Files, read_options


@click.command(
    "verify", cls=Command, short_help="Run a model beside its conversion, in transformers."
)
@click.argument("original", type=FILE)
@click.argument("converted", type=FILE)
@text_options("Default: a short sample.")
@click.option(
    "--max-kl",
    type=float,
    metavar="X",
    help="Exit 1 if the KL divergence, in nats, is above this. Default: only if it is noise.",
)
@json_option
@quiet_option
@debug_option
def command(**values: Any) -> None:
    """\b
    Examples:
      qtool verify Model/ Model-int4/
      qtool verify Model/ Model-int4/ --text sample.txt --max-kl 0.1

    Loads both folders in transformers, on the CPU, and reports the KL divergence, top-1 agreement
    and perplexity. Exits 1 if CONVERTED does not load, lacks weights, or gives NaN or noise. It
    needs the extra `transformers`, runs no model's own code and downloads nothing.
    """
    folders, max_kl = (values["original"], values["converted"]), values["max_kl"]
    if max_kl is not None and not max_kl >= 0:
        raise InputError(f"--max-kl must be 0 or more, not {max_kl:g}")
    for folder in folders:
        if not os.path.isdir(folder):
            raise InputError(f"{folder} is no folder: verify takes two checkpoint folders")
    with file_errors(), closing(Files(read_options())) as files:
        described = (values[name] for name in ("text", "field", "context", "max_tokens"))
        text = read_text(files, *described)
    with frameworks.session("verify"):
        from qtool.models.frameworks.verify import verify

        report = verify(*folders, text, max_kl)
    shown = None if values["quiet"] else sys.stdout
    emit(report, values["as_json"], lambda: verify_blocks(report), shown)
    sys.stdout.flush()
    say_all("warning", report["warnings"])
    say_all("failed", report["failures"])
    click.get_current_context().exit(0 if report["passed"] else 1)
