"""qtool requantize-gemm"""

from __future__ import annotations

from typing import Any

import click

from qtool import layouts
from qtool.commands import operation
from qtool.commands.common import FILE, named, stack
from qtool.files import Files
from qtool.formats.base import Input
from qtool.ops.gemm import FAMILIES
from qtool.plan.gemm import OUTPUT_TYPES, GemmPlanner
from qtool.plan.select import Selection
from qtool.plan.stage import GemmOptions

PER_COLUMN = ("multiplier", "shift", "b_scale", "bias")

stage_options = stack(
    named(
        "--dtype",
        choices=OUTPUT_TYPES,
        metavar="TYPE",
        help="{} (the accumulators of A and B). Default: A's type, or uint8.",
    ),
    named(
        "--stage",
        choices=FAMILIES,
        metavar="FAMILY",
        help="{}. Default: float, or that of --match or --shift.",
    ),
    click.option(
        "--multiplier",
        metavar="VALUES",
        help="One value or one per column: real, or with --shift an integer.",
    ),
    click.option(
        "--shift", metavar="VALUES", help="One value or one per column; positive is to the right."
    ),
    click.option("--a-scale", metavar="NUMBER", help="Default: the stored scale of A."),
    click.option(
        "--b-scale",
        metavar="VALUES",
        help="One value or one per column. Default: the stored scale of B.",
    ),
    click.option(
        "--scale",
        metavar="NUMBER",
        help="The output's scale: the multiplier is a_scale * b_scale / scale.",
    ),
    click.option(
        "--bias",
        metavar="FILE",
        help="One per column: int32, or float, which is quantized with a_scale * b_scale.",
    ),
    click.option(
        "--offset", "--zero-point", metavar="NUMBER", help="The output's offset. Default: 0."
    ),
    click.option("--min", type=int, metavar="CODE", help="Clamp from below."),
    click.option(
        "--max", type=int, metavar="CODE", help="Clamp from above; --min 0 --max 0 means no clamp."
    ),
)


def gemm_options(values: dict[str, Any], files: Files) -> GemmOptions:
    numeric = (*PER_COLUMN, "a_scale", "scale", "offset", "a_offset", "b_offset")
    b = None if values.get("b") is None else files.tensor(values["b"])
    options: GemmOptions = operation.options_of(GemmOptions, values | {"b": b}, files, *numeric)
    return options


@click.command("requantize-gemm", short_help="An 8-bit matrix product's output stage, or both.")
@click.argument("input", type=FILE)
@click.argument("b", type=FILE, required=False)
@stage_options
@click.option(
    "--a-offset", metavar="NUMBER", help="Subtracted from A. Default: the stored offset, or 0."
)
@click.option(
    "--b-offset", metavar="VALUES", help="Subtracted from B; one value or one per column."
)
@click.option("--transpose-b", is_flag=True, help="B is [N, K].")
@click.option(
    "--output-3d-depth",
    type=int,
    default=1,
    metavar="D",
    help="Reshape [..., M, N] to [..., D, M/D, N].",
)
@operation.match_option
@operation.run_options
def command(**values: Any) -> None:
    """\b
    Examples:
      qtool requantize-gemm acc.npy --bias b.npy --multiplier 0.0123 --offset 3
      qtool requantize-gemm a.npy b.npy --scale 0.4 --offset 27 --match tflite

    With one input, int32 accumulators go through an output stage. With two, int8 or uint8
    matrices INPUT [..., M, K] and B [K, N] are multiplied first, exactly.

    qtool quantize --help lists each runtime's stage.
    """

    def prepare(files: Files, source: Input) -> tuple[Selection, layouts.Layout]:
        return Selection(GemmPlanner(gemm_options(values, files))), layouts.layout_of(source)

    operation.run("requantize-gemm", values, prepare)
