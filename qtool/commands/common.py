"""Options that several commands share, and how a report leaves the process."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

import click

from qtool.devices import MODULES
from qtool.errors import InputError
from qtool.report import terminal, words

if TYPE_CHECKING:
    from qtool.api.outputs import Progress

Function = TypeVar("Function", bound=Callable[..., Any])

FILE = click.Path(readable=False, allow_dash=True)  # completes paths; the formats check them


class Command(click.Command):
    """A command whose help has its options in groups, and which drops no value that is typed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, typed = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(typed).items():
            takes_one = isinstance(option, click.Option) and not (option.is_flag or option.multiple)
            if takes_one and count > 1 and not ctx.resilient_parsing:
                raise InputError(f"{'/'.join(option.opts)} takes one value, and is given {count}")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from qtool.commands.help import write_options

        write_options(ctx, formatter)


def stack(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(command: Function) -> Function:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def named(
    *flags: str, choices: Iterable[object], metavar: str, help: str, **more: Any
) -> Callable[[Function], Function]:
    """Declare an option whose values the shell completes, and the library checks."""
    names = list(map(str, choices))
    return click.option(
        *flags,
        metavar=metavar,
        help=help.format(", ".join(names)),
        shell_complete=lambda ctx, param, typed: [name for name in names if name.startswith(typed)],
        **more,
    )


def _remember_debug(ctx: click.Context, param: click.Parameter, value: bool) -> None:
    ctx.meta["debug"] = ctx.meta.get("debug") or value


def _shape(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    lengths = [word for word in re.split(r"[\s,xX]+", text.strip("[]() ")) if word]
    if not all(word.isdecimal() for word in lengths):
        raise InputError(f"--shape is a list of lengths, like 3,224,224, not {text!r}")
    return tuple(map(int, lengths))


debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, is_eager=True, callback=_remember_debug,
    help="Show a traceback with an error.",
)  # fmt: skip
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the report as JSON, on standard output."
)
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
device_option = named(
    "-d", "--device", choices=["auto", *MODULES, "cl:gpu"], metavar="NAME",
    help="Where to compute: {} or cl:N. Default: $QTOOL_DEVICE, or auto.",
)  # fmt: skip
bare_option = click.option("--bare", is_flag=True, help="Write a .npy with no parameters after it.")
force_option = click.option(
    "--force", is_flag=True, help="Replace an input of this run, or a folder that qtool wrote."
)
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Check support and show the plan; write nothing."
)
follow_external_option = click.option(
    "--follow-external", is_flag=True, help="Read HDF5 data that lives in other files."
)
threads_option = click.option(
    "--threads", type=int, metavar="N", help="How many threads. Default: one for each usable CPU."
)
word_bits_option = click.option(
    "--word-bits",
    type=int,
    metavar="N",
    help="The width of a word in .hex and .mem files; the first value is lowest.",
)
input_options = stack(
    click.option(
        "--input-dtype",
        metavar="TYPE",
        help="The type of a raw or text file, or of bytes that a file does not type.",
    ),
    click.option(
        "--shape", callback=_shape, metavar="LIST", help="The shape of a raw or text file."
    ),
    word_bits_option,
    follow_external_option,
)


def emit(
    report: Mapping[str, Any],
    as_json: bool,
    blocks: Callable[[], Sequence[terminal.Block]],
    file: TextIO | None,
) -> None:
    """Print a report: as JSON on standard output, or as text on `file` if there is one."""
    if as_json:
        try:
            print(terminal.as_json(report), flush=True)
        except OSError as error:
            if report.get("output") and not report.get("dry_run"):
                error.strerror = f"{error.strerror}. {report['output']} was written all the same"
            raise
    elif file:
        terminal.show(blocks(), file)


def say_all(kind: str, messages: Sequence[str]) -> None:
    """Print the first few warnings or failures, and count the rest."""
    for message in messages[: words.SHOWN]:
        terminal.say(kind, message)
    if len(messages) > words.SHOWN:
        terminal.say(kind, f"and {len(messages) - words.SHOWN:,} more, which --json lists")


def progress_bar(label: str, quiet: bool, as_json: bool, way_out: str = "use -o FILE") -> Progress:
    """Return the library's `progress` argument.

    It learns the target first, so it also refuses a target that the JSON report needs.
    """

    def progress(target: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        refuse_shared_output(as_json, target, way_out)
        return terminal.progress(total, label, quiet)

    return progress


def refuse_shared_output(as_json: bool, target: str, way_out: str = "use -o FILE") -> None:
    if as_json and target == "-":
        raise InputError(f"--json and the result cannot share standard output: {way_out}")
