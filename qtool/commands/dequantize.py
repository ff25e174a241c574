"""qtool dequantize"""

from __future__ import annotations

from typing import Any

import click

from qtool import layouts
from qtool.commands import operation
from qtool.commands.common import FILE, named
from qtool.files import Files
from qtool.formats.base import Input
from qtool.plan.dequantize import DequantizeOptions, DequantizePlanner
from qtool.plan.select import Selection
from qtool.types import table as dtypes


@click.command("dequantize", short_help="Codes to floats.")
@click.argument("input", type=FILE)
@named(
    "--dtype",
    choices=dtypes.SCALE_TYPES,
    metavar="TYPE",
    help="{}. Default: float32, or a compressed-tensors model's type.",
)
@click.option(
    "--scale",
    metavar="VALUES",
    help="A number, a list or a tensor file. Default: the stored scale.",
)
@click.option(
    "--offset", "--zero-point", metavar="VALUES", help="Default: the stored offset, or 0."
)
@operation.axis_option
@operation.block_options
@operation.match_option
@operation.run_options
def command(**values: Any) -> None:
    """\b
    Examples:
      qtool dequantize in.quantized.npy -o back.npy
      qtool dequantize dump.bin --input-dtype int8 --shape 1,1000 --scale 0.1

    Each value is (code - offset) * scale in float32, then rounded to --dtype. In a container,
    every tensor that has parameters is converted.
    """

    def prepare(files: Files, source: Input) -> tuple[Selection, layouts.Layout]:
        options = operation.options_of(DequantizeOptions, values, files, "scale", "offset")
        options = options._replace(dtype=options.dtype or layouts.model_dtype(source))
        return Selection(DequantizePlanner(options)), layouts.layout_of(source)

    operation.run("dequantize", values, prepare)
