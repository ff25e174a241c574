"""qtool inspect"""

from __future__ import annotations

import sys
from contextlib import closing
from typing import Any

import click

from qtool.checks.inspect import inspect
from qtool.commands import common
from qtool.commands.common import FILE, Command, emit
from qtool.devices import open_device
from qtool.formats import check_word_bits
from qtool.report.check_text import inspect_blocks
from qtool.run.files import READING, Files, read_options
from qtool.run.stream import Stream


@click.command("inspect", cls=Command, short_help="List a file's tensors, parameters and ranges.")
@click.argument("file", type=FILE)
@common.input_options
@common.threads_option
@common.json_option
@common.debug_option
def command(**values: Any) -> None:
    """\b
    Examples:
      qtool inspect model.safetensors
      qtool inspect w.h5:dense/kernel

    Lists each tensor's shape, type and parameters, the range of its finite stored values and its
    count of NaN. One tensor also gets a histogram.
    """
    options = read_options(**{key: values[key] for key in READING})
    with closing(Files(options)) as files:
        source = files.open(values["file"])
        check_word_bits(options.word_bits, files.inputs)
        source.spool()
        report = inspect(source, Stream(open_device("cpu-ref")[0], values["threads"]))
        source.finish()
    emit(report, values["as_json"], lambda: inspect_blocks(report), sys.stdout)
