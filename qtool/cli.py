"""The click group. It loads only the command that runs, and turns errors into exit statuses."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise, takewhile
from typing import Any

import click

from qtool import __version__
from qtool.commands.common import debug_option
from qtool.errors import Error, InputError, describe
from qtool.report.terminal import as_json, say
from qtool.storage import standard

COMMANDS = (
    "quantize",
    "dequantize",
    "cast",
    "requantize-gemm",
    "trace",
    "devices",
    "inspect",
    "compare",
    "observe",
    "verify",
    "vectors",
)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            raise InputError(f"there is no command {args[0]!r}: choose from {', '.join(COMMANDS)}")
        return super().resolve_command(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from qtool.commands.help import write_commands, write_options

        write_commands([_load(name) for name in COMMANDS], formatter)
        write_options(ctx, formatter)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Read from the words themselves, since a usage error leaves them unparsed.
        options = list(takewhile(lambda word: word != "--", args))
        to_stdout = ("--report", "-") in pairwise(options) or "--report=-" in options
        ctx.meta["json"] = to_stdout or "--json" in options
        ctx.meta["brief"] = "-h" in options
        with _explained(ctx):  # --help and --version print from here
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _explained(ctx):
            if ctx.meta["json"]:
                standard.check_output()
            return super().invoke(ctx)


def _load(name: str) -> click.Command:
    module = importlib.import_module(f"qtool.commands.{name.replace('-', '_')}")
    command: click.Command = module.command
    return command


@contextmanager
def _explained(ctx: click.Context) -> Iterator[None]:
    """Turn any error into a message and an exit status."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except (click.exceptions.Exit, click.exceptions.NoArgsIsHelpError):
        raise
    except SystemExit:
        _print_json(ctx, "interrupted by a signal")
        raise
    except BrokenPipeError:
        ctx.exit(141)
    except Exception as error:
        if ctx.meta.get("debug"):
            import traceback

            traceback.print_exc()
        say("error", _message(error))
        _print_json(ctx, _message(error))
        ctx.exit(error.status if isinstance(error, Error) else 2)


def _print_json(ctx: click.Context, message: str) -> None:
    if ctx.meta["json"]:
        with suppress(OSError):  # standard error has the message too
            print(as_json({"error": message}), flush=True)


def _message(error: Exception) -> str:
    if isinstance(error, click.UsageError):
        return _usage_message(error)
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, OSError):
        return describe(error)
    if isinstance(error, MemoryError):
        return f"out of memory. {error}"
    return f"a fault in qtool: {error!r}; --debug shows where"


def _usage_message(error: click.UsageError) -> str:
    message = error.format_message()
    message += "" if message.endswith((".", "?", "?)")) else "."
    if error.ctx is None:
        return message
    takes_output = any(parameter.name == "output" for parameter in error.ctx.command.params)
    if takes_output and "extra argument" in message:
        return f"{message} Name the output with -o."
    return f"{message} See `{error.ctx.command_path} -h`."


EPILOG = """
`qtool COMMAND -h` shows a command's main options, and --help all of them.

Exit status: 0 done; 1 a check failed; 2 bad usage, bad input or an I/O failure; 3 the device is
missing or does not support this; 130 interrupted; 141 the pipe closed.

\b
Shell completion (for zsh or fish, replace bash):
  eval "$(_QTOOL_COMPLETE=bash_source qtool)"
"""


@click.group(cls=Commands, epilog=EPILOG, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="qtool %(version)s")
@debug_option
def cli() -> None:
    """\b
    Examples:
      qtool quantize in.npy --scale 0.5 --offset 1 --device cl
      qtool quantize Model/ --scheme W4A16
      qtool trace model.tflite in.npy --expect dumps/

    Quantizes tensors and models, and computes a chip's golden outputs, with the same bits on every
    device. Files are .npy, .npz, .h5, .safetensors, .gguf, checkpoint folders, raw .bin, text
    (.csv, .hex, .h), or - for a pipe.
    """
