"""Sets up the process, then runs the command line."""

import gc
import os
import signal
import sys


def main() -> None:
    # qtool brings its own threads, and OpenBLAS spins up idle ones while NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Exit as the shell reports a signal, but by unwinding, so that temporary files are removed.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, frame: sys.exit(128 + received))
    gc.set_threshold(100_000)  # imports and plans make many objects and next to no cycles
    from qtool.cli import cli

    try:
        cli(prog_name="qtool")
    finally:
        gc.freeze()  # spares the collection at exit


if __name__ == "__main__":
    main()
