"""A run's memory does not grow with the size of its input.

The largest case needs about 23 GiB of disk: its input, its spool file and its output.
"""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Goal, Row, Timing
from benchmarks.processes import (
    FILE_BYTES,
    GIVEN,
    MIB,
    QTOOL,
    agree,
    compile_package,
    expected,
    measured,
    peak_mib,
    run,
    sample,
)

COLUMNS = 1 << 14
# Inputs repeat this run of values. Its length is prime, so that a value out of place shows.
PATTERN = sample(1_000_003)
CODES = expected(PATTERN)


def rows():
    compile_package()
    with tempfile.TemporaryDirectory(prefix="qtool-benchmark-") as name:
        for case in ("C order", "Fortran order", "pipe to pipe", "spooled pipe"):
            yield peak_memory(Path(name), case)


def peak_memory(folder, case):
    peaks, timings = [], {}
    for nbytes in (FILE_BYTES, 10 * FILE_BYTES):
        peak, seconds = convert(folder, case, (nbytes // 4 // COLUMNS, COLUMNS))
        peaks.append(peak)
        timings[f"{nbytes // MIB:,} MiB, one run"] = Timing([seconds])
    goals = [
        Goal("peak memory, MiB", max(peaks), 128, at_most=True),
        Goal("peak at ten times the size", peaks[1] / peaks[0], 1.1, at_most=True),
    ]
    return Row(f"memory, {case}", timings, goals, "{:.1f} and {:.1f} MiB".format(*peaks))


def convert(folder, case, shape):
    """Peak memory and time of one checked run."""
    source, target, fortran = folder / "in.npy", folder / "out.npy", case == "Fortran order"
    write_input(source, shape, fortran)
    started = time.perf_counter()
    if "pipe" in case:
        # Scales from the data take two passes, and so a spool file.
        options = ("-q", "-o", target) if case == "spooled pipe" else GIVEN
        feed = subprocess.Popen(["cat", source], stdout=subprocess.PIPE)
        with feed, target.open("wb") as sink:
            drain = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=sink)
            with drain:
                pipes = {"stdin": feed.stdout, "stdout": drain.stdin}
                peak = peak_mib(measured(QTOOL, "quantize", "-", *options, **pipes))
    else:
        peak = peak_mib(measured(QTOOL, "quantize", source, *GIVEN, "-o", target))
    seconds = time.perf_counter() - started
    check_output(target, shape, fortran, chosen_codes(folder) if case == "spooled pipe" else CODES)
    source.unlink()
    target.unlink()
    return peak, seconds


def write_input(path, shape, fortran):
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": fortran, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for left in range(shape[0] * shape[1], 0, -PATTERN.size):
            file.write(PATTERN[:left])


def chosen_codes(folder):
    """The pattern alone has the range of the whole input, and so gets the same scale."""
    np.save(folder / "pattern.npy", PATTERN)
    run(QTOOL, "quantize", folder / "pattern.npy", "-q", "--device", "cpu-ref")
    return np.load(folder / "pattern.quantized.npy")


def check_output(path, shape, fortran, codes):
    """Compare 1,000 whole rows, the first and the last among them."""
    found, columns = np.load(path, mmap_mode="r"), np.arange(COLUMNS)
    agree(found.shape, shape, "qtool")
    for row in np.linspace(0, shape[0] - 1, 1000).astype(np.int64):
        places = columns * shape[0] + row if fortran else row * COLUMNS + columns
        agree(found[row], codes[places % codes.size], "qtool")
