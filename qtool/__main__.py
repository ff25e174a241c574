"""Sets up the process, then runs the command line."""

import gc
import os
import signal
import sys
from importlib.machinery import ExtensionFileLoader
from types import FrameType

from qtool import system
from qtool.storage import standard


def _unwind(received: int, frame: FrameType | None) -> None:
    """Exit as the shell reports a signal, removing temporary files undisturbed by a second one."""
    for number in system.STOPPING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    error = SystemExit(128 + received)
    if not _loads_extension(frame):
        raise error
    _raise_later(error)


def _loads_extension(frame: FrameType | None) -> bool:
    """Say whether a compiled module is being set up. One in C++ aborts on an exception there."""
    steps = ExtensionFileLoader.create_module.__code__, ExtensionFileLoader.exec_module.__code__
    while frame and frame.f_code not in steps:
        frame = frame.f_back
    return frame is not None


def _raise_again(dropped: "sys.UnraisableHookArgs") -> None:
    """Raise a signal's exit again, if Python dropped it in a finalizer."""
    if isinstance(dropped.exc_value, SystemExit):
        _raise_later(dropped.exc_value)
    else:
        sys.__unraisablehook__(dropped)


def _raise_later(error: SystemExit) -> None:
    """Raise the error at the next call of a Python function where that is safe."""

    def at_next_call(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and not _loads_extension(frame):
            raise error

    sys.setprofile(at_next_call)


def main() -> None:
    standard.prepare()
    # qtool brings its own threads, and OpenBLAS spins up idle ones while NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.unraisablehook = _raise_again
    for number in system.STOPPING_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _unwind)
    gc.set_threshold(100_000)  # imports and plans make many objects and next to no cycles
    from qtool.cli import cli

    try:
        # On Windows click would expand a tensor's glob against the names of files.
        cli(prog_name="qtool", windows_expand_args=False)
    finally:
        gc.freeze()  # spares the collection at exit


if __name__ == "__main__":
    main()
