"""qtool cast"""

from __future__ import annotations

from typing import Any, get_args

import click

from qtool import layouts
from qtool.commands import operation
from qtool.commands.common import FILE, named
from qtool.ops.base import Rounding
from qtool.plan.cast import OVERFLOWS, CastOptions, CastPlanner
from qtool.plan.select import Selection
from qtool.types import table as dtypes


@click.command("cast", short_help="Stored values to another type.")
@click.argument("input", type=FILE)
@named("--dtype", choices=dtypes.ELEMENT_TYPES, metavar="TYPE", required=True, help="{}.")
@named(
    "--overflow",
    choices=OVERFLOWS,
    metavar="POLICY",
    default="saturate",
    help="{}. Default: saturate.",
)
@named(
    "--rounding",
    choices=get_args(Rounding),
    metavar="RULE",
    help="From float to integer: {}. Default: toward-zero.",
)
@operation.run_options
def command(**values: Any) -> None:
    """\b
    Examples:
      qtool cast in.npy --dtype float16
      qtool cast acc.npy --dtype int8 --overflow wrap

    Each value is rounded once, with no regard to scale and offset. In a container, a float
    --dtype converts the float tensors, and any other all numeric ones.
    """
    planner = CastPlanner(CastOptions(values["dtype"], values["overflow"], values["rounding"]))
    operation.run("cast", values, lambda _, source: (Selection(planner), layouts.layout_of(source)))
