"""The errors that qtool raises, each with the exit status that the command gives it."""


class Error(Exception):
    """Base of all of qtool's errors. The message says what was found, where, and the way out."""

    status = 2


def describe(error: OSError) -> str:
    """An operating system's error as a message, with the file that it is about."""
    reason = error.strerror or str(error)
    return f"{error.filename}: {reason}" if error.filename else reason


class InputError(Error):
    """Bad options, bad data, or a file that cannot be read or written."""


class CheckError(Error):
    """The work ran, and a check that was asked for failed."""

    status = 1


class DeviceError(Error):
    """The device is missing, failed, or cannot do this exactly."""

    status = 3
