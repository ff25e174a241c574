"""The options that describe the text on which a command runs a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from qtool.commands.common import FILE, stack
from qtool.models.calibration.text import CONTEXT, MAX_TOKENS


def model_option(keyword: str) -> Callable[[Any], Any]:
    return click.option(
        "--model",
        keyword,
        type=FILE,
        metavar="DIR",
        help="The checkpoint that a GGUF was made from, if transformers cannot run the GGUF.",
    )


def text_options(default: str) -> Callable[[Any], Any]:
    """Add the options for text to a command, which uses `default` without --text."""
    return stack(
        click.option(
            "--text",
            type=FILE,
            multiple=True,
            help=f"UTF-8 text, or JSON records in a .jsonl or .json file; repeatable. {default}",
        ),
        click.option(
            "--field",
            multiple=True,
            metavar="NAME",
            help="Where a record has its text; repeatable. Default: messages, conversations, text "
            "or content.",
        ),
        click.option(
            "--context", type=int, metavar="N", help=f"Tokens in a window. Default: {CONTEXT}."
        ),
        click.option(
            "--max-tokens",
            type=int,
            metavar="N",
            help=f"Use no more tokens than this. Default: {MAX_TOKENS}.",
        ),
    )
