"""qtool cast"""

from __future__ import annotations

from typing import Any

import click

from qtool.commands import operation
from qtool.commands.common import FILE, Command
from qtool.plan.options import CastOptions


@click.command("cast", cls=Command, short_help="Change the type of the stored values.")
@click.argument("input", type=FILE)
@operation.flags(CastOptions)
@operation.run_options
def command(**values: Any) -> None:
    """\b
    Examples:
      qtool cast in.npy --dtype float16
      qtool cast acc.npy --dtype int8 --overflow wrap

    Each value is rounded once, with no regard to scale and offset. In a container, a float
    --dtype converts the float tensors, and any other all numeric ones. A model stays one: its
    quantized weights become the values that they stand for.
    """
    operation.run("cast", values)
