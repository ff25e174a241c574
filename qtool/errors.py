"""The errors that qtool raises, each with the exit status that the command gives it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Error(Exception):
    """Base of all of qtool's errors. The message says what was found, where, and the way out."""

    status = 2
    located = False  # whether the message names its file already


def describe(error: OSError) -> str:
    """Return an operating system's error as a message, with the file that it is about."""
    reason = error.strerror or str(error)
    return f"{error.filename}: {reason}" if error.filename else reason


class InputError(Error):
    """Bad options, bad data, or a file that cannot be read or written."""


class CheckError(Error):
    """The work ran, and a check that was asked for failed."""

    status = 1
    report: dict[str, Any] | None = None  # of `convert`


class DeviceError(Error):
    """The device is missing, failed, or cannot do this exactly."""

    status = 3


class Notice(RuntimeWarning):
    """A warning of a run, as Python's `warnings` shows it."""


class about:  # a class is quicker than a generator, and each tensor enters several
    """Put the file or tensor in front of an error's message, unless one is named there."""

    def __init__(self, subject: str | None) -> None:
        self.subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error) and self.subject and not error.located:
            error.args, error.located = (f"{self.subject}: {error}",), True


@contextmanager
def file_errors() -> Iterator[None]:
    """Turn the system's errors into qtool's, since the library raises only its own."""
    try:
        yield
    except BrokenPipeError:
        raise  # no fault of the input: the reader has gone
    except OSError as error:
        raise InputError(describe(error)) from error
