"""What the four operations' commands have in common."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from time import perf_counter
from typing import Any

import click

from qtool import formats
from qtool.commands.common import (
    FILE,
    check_side_file,
    debug_option,
    emit,
    input_options,
    json_option,
    named,
    quiet_option,
    stack,
    threads_option,
    write_side_file,
)
from qtool.convert import Request, convert, target_of
from qtool.devices import MODULES
from qtool.errors import InputError
from qtool.files import Files
from qtool.formats.base import Input, ReadOptions
from qtool.layouts import Layout
from qtool.ops.runtimes import RUNTIMES
from qtool.plan.select import Selection
from qtool.report import terminal, words
from qtool.report.run_text import expect_lines, run_blocks
from qtool.types import table as dtypes

Values = dict[str, Any]

match_option = named(
    "--match", choices=RUNTIMES, metavar="RUNTIME", help="Use that runtime's arithmetic: {}."
)
axis_option = click.option(
    "--axis", type=int, metavar="N", help="One scale per index of this axis."
)
block_options = stack(
    click.option(
        "--block-size", metavar="N|RxC", help="One scale per N values, or per tile of a matrix."
    ),
    click.option(
        "--block-axis",
        type=int,
        metavar="N",
        help="The axis along which blocks run. Default: the last.",
    ),
)
run_options = stack(
    click.option(
        "-o",
        "--output",
        type=FILE,
        help="Its suffix picks the format; - is standard output. Default: beside the input.",
    ),
    click.option(
        "--force", is_flag=True, help="Replace an input of this run, or a folder that qtool wrote."
    ),
    click.option("--bare", is_flag=True, help="Write a .npy with no parameters after it."),
    named(
        "-d",
        "--device",
        choices=["auto", *MODULES, "cl:gpu"],
        metavar="NAME",
        help="{} or cl:N. Default: $QTOOL_DEVICE, or auto.",
    ),
    threads_option,
    click.option(
        "--tensor",
        multiple=True,
        metavar="GLOB",
        help="Convert these tensors of a container; repeatable.",
    ),
    click.option(
        "--skip", multiple=True, metavar="GLOB", help="Copy these tensors unchanged; repeatable."
    ),
    input_options,
    click.option(
        "--expect",
        type=FILE,
        help="Compare the result with this file, and name the runtimes that reproduce it. "
        "A result is written only with -o.",
    ),
    click.option("--dry-run", is_flag=True, help="Check support and show the plan; write nothing."),
    json_option,
    click.option("--report", type=FILE, help="Write the report as JSON to this file."),
    quiet_option,
    debug_option,
)


def read_options(values: Values) -> ReadOptions:
    name, output = values["input_dtype"], values.get("output")
    dtype = None if name is None else dtypes.parse(name, option="--input-dtype")
    folder = formats.spool_folder(output) if output else None
    return ReadOptions(dtype, values["shape"], values["follow_external"], folder)


def options_of(kind: Any, values: Values, files: Files, *numeric: str) -> Any:
    """The options tuple `kind` from click's values, in which numbers are still text."""
    numbers = {
        name: files.numbers(values.get(name), f"--{name.replace('_', '-')}") for name in numeric
    }
    return kind(**{name: values[name] for name in kind._fields if name in values} | numbers)


def run(
    op: str, values: Values, prepare: Callable[[Files, Input], tuple[Selection, Layout]]
) -> None:
    names = ("output", "force", "bare", "device", "threads", "expect", "dry_run")
    request = Request(op, started=perf_counter(), **{name: values[name] for name in names})
    as_json, report_file = values["as_json"] or values["report"] == "-", values["report"]
    report_file = None if report_file == "-" else report_file
    with closing(Files(read_options(values))) as files:
        source = files.open(values["input"])
        target = target_of(request, source)
        if as_json and target == "-" and not request.dry_run:
            raise InputError(
                "--json and the result cannot share standard output: use --report FILE"
            )
        selection, layout = prepare(files, source)
        selection = selection._replace(tensors=values["tensor"], skips=values["skip"])
        if report_file:
            used = [target, request.expect, values.get("recipe"), *(i.path for i in files.inputs)]
            check_side_file(report_file, "--report", map(str, filter(None, used)))
        progress = partial(terminal.progress, label=op, quiet=values["quiet"])
        report = convert(request, files, source, selection, layout, progress)

    if report_file:
        write_side_file(report_file, f"{terminal.as_json(report)}\n".encode())
    silent = values["quiet"]
    emit(report, as_json, partial(run_blocks, report), None if silent else sys.stderr)
    _say_all("warning", report["warnings"])
    _say_all("failed", report["failures"])
    mismatch = "expect" in report and not report["expect"]["equal"]
    if mismatch or ("expect" in report and not (silent or as_json)):
        terminal.show(expect_lines(report["expect"]), sys.stderr)
    if report["failures"] or mismatch:
        click.get_current_context().exit(1)


def _say_all(kind: str, messages: list[str]) -> None:
    for message in messages[: words.SHOWN]:
        terminal.say(kind, message)
    if len(messages) > words.SHOWN:
        terminal.say(kind, f"and {len(messages) - words.SHOWN:,} more, which --json lists")
