"""Sets up the process, then runs the command line."""

import gc
import os
import signal
import sys

from qtool import system
from qtool.storage import standard


def _unwind(received: int, frame: object) -> None:
    """Exit as the shell reports a signal, removing temporary files undisturbed by a second one."""
    for number in system.STOPPING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + received)


def _raise_again(dropped: "sys.UnraisableHookArgs") -> None:
    """Raise a signal's exit again at the next call, if Python dropped it in a finalizer."""
    error = dropped.exc_value
    if not isinstance(error, SystemExit):
        sys.__unraisablehook__(dropped)
        return

    def at_next_call(frame: object, event: str, argument: object) -> None:
        if event == "call":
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
