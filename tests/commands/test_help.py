"""Help starts with an example, fits a terminal, and has each option in a group."""

import re

import pytest

from qtool.cli import COMMANDS, cli
from qtool.commands.help import MAIN, OWN

NAMES = [*COMMANDS, "vectors quantize", "vectors requantize-gemm"]


def listed(text):
    """The first long flag of each option in a help page."""
    return re.findall(
        r"(?m)^  (?:-\w, )?(--[\w-]+)(?:,| [A-Z/ ]|$)", text.partition("ptions:\n")[2]
    )


def declared(name):
    command = cli
    for word in name.split():
        command = command.get_command(None, word)
    flags = ([flag for flag in option.opts if flag.startswith("--")] for option in command.params)
    return [names[0] for names in flags if names] + ["--help"]


@pytest.mark.parametrize("name", ["", *NAMES])
def test_help_starts_with_an_example_and_has_each_option_once(name, run):
    text = run(name, "--help").stdout
    lines = text.splitlines()
    assert lines[2].startswith("  Example") and lines[3].startswith(f"    qtool {name}")
    assert max(map(len, lines)) <= 80
    assert sorted(listed(text)) == sorted(declared(name))
    assert not re.search(r"(?m)^Other \w+:", text), "give it a group in qtool/commands/help.py"


@pytest.mark.parametrize("name", [name for name in NAMES if len(declared(name)) > 3])
def test_the_short_help_has_the_main_options(name, run):
    assert name in OWN, "give it groups in qtool/commands/help.py, and cls=Command"
    main = [f"--{flag}" for flag in OWN[name][MAIN].split()]
    text = run(name, "-h").stdout
    assert listed(text) == main and len(main) <= 7
    assert text.endswith(f"`qtool {name} --help` lists all options.\n")
    assert listed(run(name, "--help").stdout)[: len(main)] == main
