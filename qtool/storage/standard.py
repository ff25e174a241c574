"""The standard streams, made safe to use when they are closed or full."""

from __future__ import annotations

import io
import os
import sys
from typing import Any, TextIO

from qtool import system


class _Output(io.FileIO):
    """After a write fails, the rest is thrown away, so that Python's last flush succeeds."""

    def write(self, data: Any) -> int:
        try:
            with system.writing_to_pipe():
                return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if self.fileno() == 2:  # nobody can be told, and the run itself is not at fault
                return super().write(data)
            error.filename = "standard output"
            raise


def check_output() -> None:
    """Raise OSError if standard output is closed, or is a device that takes nothing."""
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    if isinstance(raw, _Output):
        raw.write(b"")


def prepare() -> None:
    # The next file to be opened would take a closed stream's number. The stand-in is open in the
    # wrong direction, so that using it fails as using the closed stream would.
    for stream, mode in (
        (sys.stdin, os.O_WRONLY),
        (sys.stdout, os.O_RDONLY),
        (sys.stderr, os.O_RDONLY),
    ):
        if stream is None:
            os.open(os.devnull, mode)
    encoding = system.log_encoding()
    if not system.is_console(1):
        sys.stdout = _text_stream(1, encoding)
    if not system.is_console(2):
        sys.stderr = _text_stream(2, encoding)


def _text_stream(number: int, encoding: str | None) -> TextIO:
    return io.TextIOWrapper(
        io.BufferedWriter(_Output(number, "w", closefd=False)),
        encoding,
        errors="backslashreplace",
        line_buffering=number == 2 or os.isatty(number),
    )
