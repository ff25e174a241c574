"""qtool quantize"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, get_args

import click

from qtool.commands import operation
from qtool.commands.common import FILE, named, stack
from qtool.files import Files
from qtool.formats.base import Input
from qtool.layouts import LAYOUTS, Layout, layout_of
from qtool.ops.base import Rounding
from qtool.plan.fitting import CALIBRATIONS
from qtool.plan.job import Planner
from qtool.plan.options import choice
from qtool.plan.quantize import NAN_POLICIES, QuantizeOptions, QuantizePlanner
from qtool.plan.select import Selection
from qtool.report.runtimes import runtime_help
from qtool.types import table as dtypes

parameter_options = stack(
    named(
        "--dtype",
        choices=dtypes.QUANTIZED_TYPES,
        metavar="TYPE",
        help="{}, or Arm's name of one. Default: uint8.",
    ),
    click.option(
        "--scale",
        metavar="VALUES",
        help="A number (or a fraction, like 1/255), a list or a tensor file.",
    ),
    click.option("--offset", "--zero-point", metavar="VALUES", help="The code of 0.0. Default: 0."),
    operation.axis_option,
    click.option(
        "--input-scale",
        metavar="NUMBER",
        help="The scale of quantized input. Default: the stored one.",
    ),
    click.option("--input-offset", metavar="NUMBER", help="The offset of quantized input."),
)


def quantize_options(values: dict[str, Any], files: Files) -> QuantizeOptions:
    numeric = ("scale", "offset", "input_scale", "input_offset")
    options: QuantizeOptions = operation.options_of(QuantizeOptions, values, files, *numeric)
    return options


@click.command("quantize", short_help="Floats, or codes, to codes.", epilog=runtime_help())
@click.argument("input", type=FILE)
@parameter_options
@operation.block_options
@click.option(
    "--symmetric/--asymmetric",
    default=None,
    help="For scales from the data. Default: symmetric for signed types.",
)
@named(
    "--calibrate",
    choices=CALIBRATIONS,
    metavar="METHOD",
    help="How scales come from the data: {}. Default: minmax.",
)
@click.option(
    "--percentile", type=float, metavar="P", help="For --calibrate percentile. Default: 99.99."
)
@named(
    "--scale-dtype",
    choices=dtypes.SCALE_TYPES,
    metavar="TYPE",
    help="How scales are stored: {}. Default: float32.",
)
@named(
    "--rounding",
    choices=get_args(Rounding),
    metavar="RULE",
    help="{}. Default: half-even, or that of --match.",
)
@named(
    "--nan",
    choices=NAN_POLICIES,
    metavar="POLICY",
    default="error",
    help="error (the default), or zero for the code of 0.0.",
)
@click.option("--fake", is_flag=True, help="Write the dequantized result, in the input's type.")
@click.option(
    "--stats/--no-stats",
    default=None,
    help="Measure the error. Default: where qtool chooses the scales.",
)
@click.option(
    "--min-sqnr",
    type=float,
    metavar="DB",
    help="Exit 1, and keep no output, if a tensor is below this.",
)
@named(
    "--layout",
    choices=LAYOUTS,
    metavar="NAME",
    help="{}: write a checkpoint as transformers and vLLM load it.",
)
@click.option(
    "--recipe",
    type=FILE,
    help="A TOML file of [[rule]] tables that give tensors their own options.",
)
@operation.match_option
@operation.run_options
def command(**values: Any) -> None:
    """\b
    Examples:
      qtool quantize in.npy --scale 0.5 --offset 1 --device cl
      qtool quantize w.h5 --tensor '*/kernel' --dtype int8 --axis -1
      qtool quantize Model/ --dtype int4 --layout compressed-tensors

    Each code is even(x / scale) + offset, clamped to its type. Without --scale, scale and offset
    come from the data. They are stored inside the output. Quantized input is requantized.

    INPUT is a file, FILE:NAME, a checkpoint folder or -. In a container, every float tensor is
    converted, or with --axis or blocks every one of two or more dimensions.
    """

    def prepare(files: Files, source: Input) -> tuple[Selection, Layout]:
        options, layout = quantize_options(values, files), layout_of(source)
        make_planner: Callable[[QuantizeOptions], Planner] = QuantizePlanner
        if values["layout"]:
            from qtool.plan.checkpoint import Checkpoint

            choice(values["layout"], LAYOUTS, "--layout")
            layout = checkpoint = Checkpoint(source)
            make_planner = checkpoint.planner
        rules = []
        if values["recipe"]:
            from qtool.plan.recipe import read_recipe

            rules = read_recipe(values["recipe"], options, make_planner, files.numbers)
        return Selection(make_planner(options), rules=rules), layout

    operation.run("quantize", values, prepare)
