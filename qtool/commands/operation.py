"""What the four operations' commands have in common."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from dataclasses import MISSING, fields
from functools import partial
from typing import Any

import click

from qtool.api.convert import convert
from qtool.commands import common
from qtool.commands.common import FILE, emit, named, stack
from qtool.errors import CheckError, Notice
from qtool.plan.parsing import flag_of
from qtool.report import terminal
from qtool.report.forecast import forecast_lines
from qtool.report.run_text import expect_lines, run_blocks

Values = dict[str, Any]
CLICK_TYPES = {"integer": int, "real": float}


def flags(kind: type[Any], *only: str, **changes: Values) -> Callable[[Any], Any]:
    """Make click's options for an operation's options: all, or those that are named.

    `changes` gives an option another `help` or other `choices` in this command.
    """
    made, more = [], Values()
    for field in fields(kind):
        flag, name = field.metadata.get("flag"), flag_of(field.name)
        if not flag or (only and field.name not in only):
            continue
        flag = flag._replace(**changes.get(field.name, {}))
        more = {"required": True} if field.default is MISSING else {"default": field.default}
        if flag.kind == "switch":
            name += f"/--{flag.opposite}" if flag.opposite else ""
            made.append(click.option(name, is_flag=True, help=flag.help, **more))
        else:
            names = [name, f"--{flag.alias}"] if flag.alias else [name]
            more |= {"type": CLICK_TYPES.get(flag.kind, str), "metavar": flag.metavar}
            made.append(named(*names, choices=flag.choices, help=flag.help, **more))
    return stack(*made)


# fmt: off
run_options = stack(
    click.option(
        "-o",
        "--output",
        type=FILE,
        help="Where to write. The suffix picks the format, and - is standard output. "
        "Default: beside the input.",
    ),
    common.force_option,
    common.bare_option,
    click.option("--metadata", multiple=True, metavar="KEY=VALUE",
                 help="Set a key of a GGUF or safetensors output; repeatable."),
    click.option("--split-size", metavar="SIZE",
                 help="Write a larger GGUF as llama.cpp's shards of at most this size: 48GB."),
    common.device_option,
    common.threads_option,
    click.option("--tensor", multiple=True, metavar="GLOB",
                 help="Convert these tensors of a container; repeatable."),
    click.option("--skip", multiple=True, metavar="GLOB",
                 help="Copy these tensors unchanged; repeatable."),
    common.input_options,
    click.option(
        "--expect",
        type=FILE,
        help="Compare the result with this file, and name the runtimes that reproduce it. "
        "A result is written only with -o.",
    ),
    common.dry_run_option,
    common.json_option,
    click.option("--report", type=FILE, help="Write the report as JSON to this file."),
    common.quiet_option,
    common.debug_option,
)
# fmt: on


def run(op: str, values: Values) -> None:
    """Make the one library call, and show its report."""
    silent, as_json = values.pop("quiet"), values.pop("as_json")
    if values["report"] == "-":
        as_json, values["report"] = True, None
    progress = common.progress_bar(op, silent, as_json, "use --report FILE")

    def announce(forecast: dict[str, Any]) -> None:
        if not silent:
            terminal.show(forecast_lines(forecast), sys.stderr)

    try:
        with warnings.catch_warnings(action="ignore", category=Notice):
            report = convert(op, progress=progress, announce=announce, **values)
    except CheckError as error:
        report = error.report or {}
    if report.get("helped"):  # under torchrun, the first rank reports
        return
    emit(report, as_json, partial(run_blocks, report), None if silent else sys.stderr)
    common.say_all("warning", report["warnings"])
    common.say_all("failed", report["failures"])
    mismatch = "expect" in report and not report["expect"]["equal"]
    if mismatch or ("expect" in report and not (silent or as_json)):
        terminal.show(expect_lines(report["expect"]), sys.stderr)
    if report["failures"] or mismatch:
        click.get_current_context().exit(1)
