"""qtool devices"""

from __future__ import annotations

import sys

import click

from qtool.checks.support import survey
from qtool.commands.common import Command, debug_option, emit, json_option
from qtool.report.check_text import devices_blocks


@click.command(
    "devices", cls=Command, short_help="List the devices, and the types that each supports."
)
@json_option
@debug_option
def command(as_json: bool) -> None:
    """\b
    Example:
      qtool devices

    Lists each device with its instruction set or driver, the types that it supports for each
    operation, and the reason for whatever is missing.
    """
    report = survey()
    emit(report, as_json, lambda: devices_blocks(report), sys.stdout)
