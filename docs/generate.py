"""Rewrites the parts of the docs that come from the code. A test keeps them current."""

import re
from itertools import pairwise
from pathlib import Path

import click

from qtool.cli import cli
from qtool.commands.help import SHARED
from qtool.graph.operators import OPERATORS, rules_of
from qtool.ops.runtimes import RUNTIMES
from qtool.report.runtimes import facts
from qtool.types.table import INT8, INT16

DOCS = Path(__file__).parent / "reference"


def help_pages(command, name="qtool", parent=None):
    context = click.Context(
        command, parent, name.split()[-1], terminal_width=78, **command.context_settings
    )
    text = command.get_help(context).partition("\n  Runtimes of --match.")[0].rstrip()
    yield name, text
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from help_pages(command.get_command(context, child), f"{name} {child}", context)


def reference():
    """Each command's help. A group of options that an earlier command has too is not repeated."""
    first_with = {}
    for name, text in help_pages(cli):
        paragraphs = []
        for paragraph in text.split("\n\n"):
            title = paragraph.partition("\n")[0]
            if title[:-1] in SHARED and first_with.setdefault(paragraph, name) != name:
                paragraph = f"{title} as for `{first_with[paragraph]}`."
            paragraphs.append(paragraph)
        yield "## {}\n\n```text\n{}\n```\n".format(name, "\n\n".join(paragraphs))


def runtime_table():
    titles = ["`--match`", *facts(RUNTIMES["armnn"])]
    rows = [
        [f"`{name}`", *(text or "-" for text in facts(row).values())]
        for name, row in RUNTIMES.items()
    ]
    return markdown(titles, rows)


def rule_table():
    """For each operator and runtime, the rules in the order in which they are tried."""
    names = ["tflite", "litert-ref", "litert-opt", "xnnpack"]

    def cell(name, operator):
        tried = {}
        for dtype in (INT8, INT16):
            rules = []
            for rule in rules_of(operator, RUNTIMES[name]):
                if dtype in rule.types:
                    rules.append(f"{rule}*" if rule.takes else str(rule))
                    if not rule.takes:
                        break
            tried[", ".join(rules) or "-"] = None
        return " / ".join(tried)

    alike = {}  # operators whose rules have the same names share a row
    for operator in OPERATORS.values():
        cells = [cell(name, operator) for name in names]
        shown = [text if text != before else "=" for before, text in pairwise([None, *cells])]
        alike.setdefault(tuple(shown), []).append(f"`{operator.name}`")
    rows = [[", ".join(operators), *cells] for cells, operators in alike.items()]
    return markdown(["operator", *(f"`{name}`" for name in names)], rows)


def markdown(titles, rows):
    lines = [f"| {' | '.join(row)} |\n" for row in (titles, ["---"] * len(titles), *rows)]
    return "".join(lines).replace("*", r"\*")


def pages():
    """Each page's path, and its text with the generated part up to date."""
    for name, part in {
        "commands.md": "\n".join(reference()),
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
