"""qtool dequantize"""

from __future__ import annotations

from typing import Any

import click

from qtool.commands import operation
from qtool.commands.common import FILE, Command
from qtool.plan.options import DequantizeOptions


@click.command("dequantize", cls=Command, short_help="Turn codes back into floats.")
@click.argument("input", type=FILE)
@operation.flags(DequantizeOptions)
@operation.run_options
def command(**values: Any) -> None:
    """\b
    Examples:
      qtool dequantize in.quantized.npy -o back.npy
      qtool dequantize dump.bin --input-dtype int8 --shape 1,1000 --scale 0.1

    Each value is (code - offset) * scale in float32, then rounded to --dtype. In a container,
    every tensor that has parameters is converted.
    """
    operation.run("dequantize", values)
