"""Sets up the process, then runs the command line."""

import atexit
import gc
import os
import signal
import sys

from qtool.storage import standard

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _unwind(received: int, frame: object) -> None:
    """Exit as the shell reports a signal, removing temporary files undisturbed by a second one."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + received)


def _raise_again(dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception in a finalizer, so a signal's exit is raised at the next call."""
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
    for number in SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _unwind)
    gc.set_threshold(100_000)  # imports and plans make many objects and next to no cycles
    from qtool.cli import cli

    try:
        cli(prog_name="qtool")
    finally:
        gc.freeze()  # spares the collection at exit


def _leave() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def script() -> None:
    """`main` as a whole process. A good run skips Python's teardown, a twentieth of a tiny one."""
    atexit.register(_leave)  # it runs once the threads have ended, and after all later handlers
    try:
        main()
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code == 0):
            atexit.unregister(_leave)
        raise


if __name__ == "__main__":
    script()
