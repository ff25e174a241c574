"""Rewrites the parts of the docs that come from the code. A test keeps them current."""

import re
from pathlib import Path

import click

from qtool.cli import cli
from qtool.commands.help import SHARED
from qtool.graph.operators import OPERATORS, onnxruntime
from qtool.ops.runtimes import RUNTIMES
from qtool.report.runtimes import facts
from qtool.types.table import INT8, INT16

DOCS = Path(__file__).parent / "reference"


def commands(group, prefix=""):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def command_table():
    """Each command with its own options, and then those that several commands share."""
    shared = {f"--{name}" for names in SHARED.values() for name in names.split()}
    rows = []
    for name, command in commands(cli):
        flags = [flag for option in command.params for flag in option.opts + option.secondary_opts]
        own = [f"`{flag}`" for flag in flags if flag.startswith("--") and flag not in shared]
        rows.append([f"`{name}`", command.get_short_help_str(100), " ".join(own)])
    groups = [
        [title.lower(), " ".join(f"`--{name}`" for name in names.split())]
        for title, names in SHARED.items()
    ]
    own_table = markdown(["command", "job", "own options"], rows)
    return own_table + "\n" + markdown(["for", "options of several commands"], groups)


def runtime_table():
    titles = ["`--match`", *facts(RUNTIMES["armnn"])]
    rows = [
        [f"`{name}`", *(text or "-" for text in facts(row).values())]
        for name, row in RUNTIMES.items()
    ]
    return markdown(titles, rows)


def rule_table():
    """For each operator, the rules of each runtime's own kernels for int8 and for int16."""
    names = ["litert-ref", "tflite", "litert-opt", "xnnpack"]

    def cell(name, operator):
        own = [rule for rule in operator.rules if RUNTIMES[name].layers[0] in rule.libraries]
        texts = (
            ", ".join(
                f"{rule}*" if rule.takes else str(rule) for rule in own if dtype in rule.types
            )
            for dtype in (INT8, INT16)
        )
        return "/".join(dict.fromkeys(text or "-" for text in texts))

    alike = {}  # operators whose rules have the same names share a row
    for operator in (row for row in OPERATORS.values() if row not in onnxruntime.RECORDS):
        cells = tuple(cell(name, operator) for name in names)
        if {text for both in cells for text in both.split("/")} <= {"exact", "-"}:
            cells = ("exact", "-", "-", "-")
        alike.setdefault(cells, []).append(f"`{operator.name}`")
    rows = [[", ".join(operators), *cells] for cells, operators in alike.items()]
    return markdown(["operator", *(f"`{name}`" for name in names)], rows)


def markdown(titles, rows):
    lines = [f"| {' | '.join(row)} |\n" for row in (titles, ["---"] * len(titles), *rows)]
    return "".join(lines).replace("*", r"\*")


def pages():
    """Each page's path, and its text with the generated part up to date."""
    for name, part in {
        "commands.md": command_table(),
        "runtimes.md": runtime_table(),
        "trace.md": rule_table(),
    }.items():
        before, after = re.split(
            r"(?s)(?<=<!-- make docs -->\n).*(?=<!-- end -->)", (DOCS / name).read_text()
        )
        yield DOCS / name, before + part + after


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
