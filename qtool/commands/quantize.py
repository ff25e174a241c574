"""qtool quantize"""

from __future__ import annotations

from typing import Any

import click

from qtool.commands import operation
from qtool.commands.common import FILE, Command, named
from qtool.commands.text_options import model_option, text_options
from qtool.models.schemes import KV_CACHES, LAYOUTS, SCHEME_NAMES
from qtool.plan.options import QuantizeOptions


class _WithRuntimes(Command):
    """Its help ends with the table of runtimes, which is laid out only when it is asked for."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from qtool.report.runtimes import runtime_help

        self.epilog = None if ctx.meta.get("brief") else runtime_help()
        super().format_epilog(ctx, formatter)


@click.command(
    "quantize", cls=_WithRuntimes, short_help="Turn floats into codes of fewer bits, with scales."
)
@click.argument("input", type=FILE)
@operation.flags(QuantizeOptions)
@named(
    "--scheme",
    choices=SCHEME_NAMES,
    metavar="NAME",
    multiple=True,
    help="For a checkpoint or a GGUF model: {}. Other flags and a recipe refine it. Repeatable: "
    "each gets an output, and -o is then their folder.",
)
@click.option(
    "--size",
    metavar="SIZE",
    help="Choose each tensor's type, for the best model that is no larger: 8GB, 7.5GiB, 80MB.",
)
@click.option("--bits", type=float, metavar="N", help="The same, in bits for each of its values.")
@click.option("--save-recipe", type=FILE, help="Keep that choice, as a file for --recipe.")
@named(
    "--kv-cache",
    choices=KV_CACHES,
    metavar="TYPE",
    help="{}: store measured scales for the keys and values of attention.",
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
@click.option(
    "--activations",
    "--imatrix",
    "activations",
    type=FILE,
    help="Statistics of each layer's inputs, from qtool observe or llama-imatrix. They weigh each "
    "column's error.",
)
@text_options("Default: the model writes its own.")
@model_option("model")
@operation.run_options
def command(**values: Any) -> None:
    """\b
    Examples:
      qtool quantize in.npy --scale 0.5 --offset 1 --device cl
      qtool quantize w.h5 --tensor '*/kernel' --dtype int8 --axis -1
      qtool quantize Model/ --scheme W4A16 --calibrate best
      qtool quantize m-bf16.gguf --scheme Q4_K_M --imatrix im.gguf

    Each code is x / scale, rounded to nearest even, plus offset, and clamped to its type. Without
    --scale, scale and offset come from the data. They are stored inside the output. Quantized
    input is requantized.

    INPUT is a file, FILE:NAME, a checkpoint folder or -. In a container, every float tensor is
    converted, or with --axis or blocks every one of two or more dimensions. In a checkpoint, the
    weights of linear layers are.
    """
    operation.run("quantize", values)
