"""qtool requantize-gemm"""

from __future__ import annotations

from typing import Any

import click

from qtool.commands import operation
from qtool.commands.common import FILE, Command
from qtool.plan.options import GemmOptions


@click.command(
    "requantize-gemm",
    cls=Command,
    short_help="Multiply quantized matrices, or apply an output stage.",
)
@click.argument("input", type=FILE)
@click.argument("b", type=FILE, required=False)
@operation.flags(GemmOptions)
@click.option(
    "--save-stage",
    type=FILE,
    help="Also write the tensors multiplier, shift and bias; to a file for one tensor, as three "
    "rows. In fixed point, M is multiplier * 2^(-31 - shift): a positive shift is to the right, "
    "and TFLite's and CMSIS-NN's have the opposite sign.",
)
@operation.run_options
def command(**values: Any) -> None:
    """\b
    Examples:
      qtool requantize-gemm acc.npy --bias b.npy --multiplier 0.0123 --offset 3
      qtool requantize-gemm a.npy b.npy --scale 0.4 --offset 27 --match tflite

    With one input, int32 accumulators go through an output stage. With two, int8 or uint8
    matrices INPUT [..., M, K] and B [K, N] are multiplied first, exactly. A batched B [..., K, N]
    broadcasts with INPUT, as in numpy.matmul. An int16 INPUT has int64 accumulators, which take
    TFLite's 64-bit rule.

    qtool quantize --help lists each runtime's stage.
    """
    operation.run("requantize-gemm", values)
