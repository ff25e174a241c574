"""qtool vectors"""

from __future__ import annotations

import sys
from contextlib import ExitStack, closing
from typing import Any

import click

from qtool.checks.operands import operand_files
from qtool.checks.vectors import ProbeSearch
from qtool.commands.common import (
    FILE,
    Command,
    debug_option,
    emit,
    json_option,
    quiet_option,
    refuse_shared_output,
    stack,
    word_bits_option,
)
from qtool.commands.operation import flags
from qtool.errors import InputError
from qtool.formats import check_word_bits
from qtool.formats.base import Output
from qtool.ops.runtimes import DEFAULT
from qtool.plan.gemm import GemmPlanner
from qtool.plan.options import GemmOptions, QuantizeOptions
from qtool.plan.parsing import as_reader
from qtool.plan.quantize import QuantizePlanner
from qtool.report.check_text import vectors_blocks
from qtool.run.files import Files, read_options
from qtool.run.stage_file import saved
from qtool.storage.side_file import check_side_file
from qtool.types import table as dtypes

INPUT_TYPES = [row for row in dtypes.ELEMENT_TYPES if row.quantized or row in dtypes.SCALE_TYPES]
PARAMETERS = ("dtype", "scale", "offset", "axis", "input_scale", "input_offset", "narrow_range")
PER_COLUMN = ("multiplier", "shift", "b_scale", "bias")
STAGE = (*PER_COLUMN, "dtype", "stage", "a_scale", "scale", "offset", "min", "max")

output_options = stack(
    click.option(
        "-o",
        "--output",
        type=FILE,
        default="vectors.npy",
        help="Where to write. Default: vectors.npy.",
    ),
    word_bits_option,
    json_option,
    quiet_option,
    debug_option,
)


@click.group("vectors", short_help="Make an input that tells the runtimes' rules apart.")
def command() -> None:
    """\b
    Example:
      qtool vectors quantize --scale 0.1 --offset 3 -o probe.npy
      (run probe.npy through the chip, into dump.npy)
      qtool quantize probe.npy --scale 0.1 --offset 3 --expect dump.npy

    Writes a small input that separates every pair of rules which can differ for the given
    parameters, with ties, near-ties and both ends of the range.
    """


@command.command("quantize", cls=Command, short_help="Input for quantize.")
@flags(
    QuantizeOptions,
    *PARAMETERS,
    dtype={"choices": [row for row in dtypes.QUANTIZED_TYPES if not row.block_size]},
    input_scale={"help": "Make quantized vectors, with this scale."},
)
@click.option(
    "--input-dtype",
    metavar="TYPE",
    help="The type of the vectors. Default: float32, or uint8 with --input-scale.",
)
@output_options
def for_quantize(**values: Any) -> None:
    """\b
    Example:
      qtool vectors quantize --scale 0.1 --offset 3 --dtype int8 -o probe.npy

    With --axis, each channel gets values of its own.
    """
    with closing(Files(read_options(word_bits=values["word_bits"]))) as files:
        options = files.options_of(QuantizeOptions, {name: values[name] for name in PARAMETERS})
        if options.scale is None:
            raise InputError("vectors quantize needs --scale")
        default = "float32" if options.input_scale is None else "uint8"
        dtype = dtypes.parse(values["input_dtype"] or default, INPUT_TYPES, "--input-dtype")
        channels = 1 if options.axis is None else as_reader(options.scale, "--scale").size
        _write(ProbeSearch(QuantizePlanner(options), dtype, options.axis, channels), files, values)


@command.command("requantize-gemm", cls=Command, short_help="Accumulators for requantize-gemm.")
@flags(
    GemmOptions,
    *STAGE,
    dtype={"help": "The result's type: {}. Default: uint8.", "choices": DEFAULT.stage_types},
    a_scale={"help": "A's scale."},
    b_scale={"help": "B's scale, or one per column."},
    stage={"help": "Its arithmetic: {}. Default: float, or that of --shift."},
)
@click.option(
    "--operands",
    type=FILE,
    help="Also write int8 matrices a and b whose product is the probe, and the bias. A format for "
    "one tensor gets three files: FILE.hex gives FILE.a.hex, FILE.b.hex and FILE.bias.hex.",
)
@output_options
def for_gemm(**values: Any) -> None:
    """\b
    Example:
      qtool vectors requantize-gemm --multiplier 0.25 --dtype int8 -o acc.npy

    With parameters per column, each column gets values of its own.
    """
    with closing(Files(read_options(word_bits=values["word_bits"]))) as files:
        options = files.options_of(GemmOptions, {name: values[name] for name in STAGE})
        given = [getattr(options, name) for name in PER_COLUMN]
        columns = max(as_reader(1 if value is None else value, "").size for value in given)
        axis = -1 if columns > 1 or options.bias is not None else None
        _write(ProbeSearch(GemmPlanner(options), dtypes.INT32, axis, columns), files, values)


def _write(search: ProbeSearch, files: Files, values: dict[str, Any]) -> None:
    refuse_shared_output(values["as_json"], values["output"])
    check_word_bits(files.options.word_bits, files.inputs, values["output"], values.get("operands"))
    entry, report = search.run()
    contents = {values["output"]: [entry]}
    if (path := values.get("operands")) is not None:
        more = operand_files(path, search.job, entry.values)
        for name in more:
            check_side_file(name, "--operands", [values["output"], *map(str, files.paths())])
        contents |= more
        report["operands"] = list(more)
    with ExitStack() as outputs:
        for target, entries in contents.items():
            output = Output(target, list(entries), inputs=tuple(files.inputs))
            outputs.enter_context(
                saved(output._replace(word_bits=files.options.word_bits), entries)
            )
    report["output"] = values["output"]
    file = None if values["quiet"] else sys.stderr
    emit(report, values["as_json"], lambda: vectors_blocks(report), file)
