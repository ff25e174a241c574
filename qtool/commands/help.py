"""How help groups each command's options. Only a run that asks for help loads this module."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import click

Groups = dict[str, str]  # a title, and the flags under it without their dashes
Row = tuple[str, str]  # a flag or a command, and what it does

MAIN, OTHER = "Main options", "Other options"
NAME_WIDTH = 21  # a longer flag gets a line of its own

# Each command's own groups. `-h` shows only the main one.
OWN: dict[str, Groups] = {
    "quantize": {
        MAIN: "output dtype scale offset axis scheme",
        "Scales from the data": "block-size block-axis symmetric signed-scales calibrate "
        "percentile scale-dtype",
        "Arithmetic": "match rounding narrow-range nan fake input-scale input-offset",
        "Models": "activations size bits save-recipe recipe kv-cache layout",
        "Running the model": "text field context max-tokens model",
    },
    "dequantize": {
        MAIN: "output dtype scale offset",
        "Arithmetic": "axis block-size block-axis match",
    },
    "cast": {MAIN: "output dtype overflow", "Arithmetic": "rounding match"},
    "requantize-gemm": {
        MAIN: "output dtype scale multiplier offset bias match",
        "The product": "transpose-b a-scale a-offset b-scale b-offset output-3d-depth",
        "The output stage": "stage shift min max save-stage",
    },
    "trace": {MAIN: "output expect dumps match keep tensor"},
    "inspect": {MAIN: "json"},
    "compare": {MAIN: "atol min-sqnr plot"},
    "observe": {MAIN: "text output diagonal model", "The text": "field context max-tokens"},
    "verify": {MAIN: "text input max-kl table plot", "The text": "field context max-tokens"},
    "vectors quantize": {
        MAIN: "output dtype scale offset",
        "Arithmetic": "axis narrow-range input-dtype input-scale input-offset",
    },
    "vectors requantize-gemm": {
        MAIN: "output dtype multiplier offset operands",
        "The output stage": "stage shift scale a-scale b-scale bias min max",
    },
}
# Where a flag goes if its command has no place of its own for it.
SHARED: Groups = {
    "Choosing tensors": "tensor skip",
    "Files": "force bare metadata split-size input-dtype shape word-bits follow-external",
    "Checking": "expect min-sqnr stats dry-run",
    "Running and reporting": "device threads json report quiet debug help",
}
JOBS: Groups = {
    "Convert tensors and models": "quantize dequantize cast",
    "Measure a model": "observe verify",
    "Check a chip": "trace requantize-gemm vectors",
    "Look at files and devices": "inspect compare devices",
}


def option_groups(ctx: click.Context) -> dict[str, list[Row]]:
    """Return the options of the context's command, by title.

    Those in no table come last, as OTHER.
    """
    rows = {}
    for option in ctx.command.get_params(ctx):
        if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
            flag = next(flag for flag in option.opts if flag.startswith("--"))
            rows[flag.removeprefix("--")] = row
    own = OWN.get(_name(ctx))
    return _grouped(rows, own | SHARED, OTHER) if own else {"Options": list(rows.values())}


def write_options(ctx: click.Context, formatter: click.HelpFormatter) -> None:
    groups = option_groups(ctx)
    if MAIN in groups and ctx.meta.get("brief"):
        _write({MAIN: groups[MAIN]}, formatter)
        formatter.write_paragraph()
        formatter.write_text(f"`qtool {_name(ctx)} --help` lists all options.")
    else:
        _write(groups, formatter)


def write_commands(commands: Sequence[click.Command], formatter: click.HelpFormatter) -> None:
    rows = {str(command.name): (str(command.name), str(command.short_help)) for command in commands}
    _write(_grouped(rows, JOBS, "Other commands"), formatter)


def _name(ctx: click.Context) -> str:
    """Return the words that name the command after the program's own, as in `vectors quantize`."""
    return f"{_name(ctx.parent)} {ctx.command.name}".strip() if ctx.parent else ""


def _grouped(rows: dict[str, Row], groups: Groups, rest: str) -> dict[str, list[Row]]:
    """Put each row under the first title that lists its name, or else under `rest`."""
    left = dict(rows)
    found = {
        title: [left.pop(name) for name in names.split() if name in left]
        for title, names in groups.items()
    }
    found[rest] = list(left.values())
    return {title: members for title, members in found.items() if members}


def _write(groups: dict[str, list[Row]], formatter: click.HelpFormatter) -> None:
    """Write the groups. Unlike click's, they share columns, and no name breaks at a hyphen."""
    longest = max(len(name) for rows in groups.values() for name, _ in rows)
    indent = " " * (min(longest, NAME_WIDTH) + 4)
    for title, rows in groups.items():
        with formatter.section(title):
            for name, text in rows:
                first = f"  {name}  ".ljust(len(indent))
                if len(first) > len(indent):
                    formatter.write(f"  {name}\n")
                    first = indent
                wrapped = textwrap.fill(
                    text,
                    formatter.width,
                    initial_indent=first,
                    subsequent_indent=indent,
                    break_on_hyphens=False,
                )
                formatter.write(f"{wrapped}\n")
