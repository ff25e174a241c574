"""qtool compare"""

from __future__ import annotations

import sys
from contextlib import closing
from typing import Any

import click

from qtool.checks.compare import Limits, compare, open_pair
from qtool.commands import common
from qtool.commands.common import FILE, Command, emit
from qtool.devices import open_device
from qtool.errors import InputError
from qtool.formats import check_word_bits
from qtool.report import plot
from qtool.report.check_text import compare_blocks
from qtool.run.files import READING, Files, read_options
from qtool.run.stream import Stream
from qtool.storage.side_file import check_side_file, write_side_file


@click.command("compare", cls=Command, short_help="Show how two files' tensors differ.")
@click.argument("a", type=FILE)
@click.argument("b", type=FILE)
@click.option("--atol", type=float, metavar="X", help="Values that are this close count as equal.")
@click.option(
    "--min-sqnr", type=float, metavar="DB", help="Tensors pass if their SQNR is at least this."
)
@click.option(
    "--plot", type=FILE, help="Draw the error per tensor in this .png, .svg or .pdf file."
)
@common.input_options
@common.threads_option
@common.json_option
@common.quiet_option
@common.debug_option
def command(**values: Any) -> None:
    """\b
    Examples:
      qtool compare golden.npy npu.npy
      qtool compare model.safetensors model.quantized.safetensors --min-sqnr 20

    Exits 1 if the values differ; NaN equals NaN. Against a float tensor, a quantized one is
    dequantized first. Two quantized tensors must agree in their codes and parameters, or with
    --atol or --min-sqnr in their real values. A raw dump takes the type and shape of the other
    file.
    """
    atol, min_sqnr, chart = values["atol"], values["min_sqnr"], values["plot"]
    if atol is not None and not atol >= 0:
        raise InputError(f"--atol must be 0 or more, not {atol:g}")
    limits = Limits(atol, min_sqnr)
    options = read_options(**{key: values[key] for key in READING})
    with closing(Files(options._replace(needs_tensors=False))) as files:
        pair = open_pair(files, [values["a"], values["b"]], limits)
        check_word_bits(options.word_bits, files.inputs)
        if chart:
            plot.check_plot(chart)
            check_side_file(chart, "--plot", files.paths())
        report = compare(pair, Stream(open_device("auto")[0], values["threads"]), limits)
    if chart:
        write_side_file(chart, plot.plot_errors(report, chart, min_sqnr))
    file = None if values["quiet"] else sys.stdout
    emit(report, values["as_json"], lambda: compare_blocks(report), file)
    click.get_current_context().exit(0 if report["equal"] else 1)
