"""What the whole-process suites share: the command, large inputs, and a process's peak memory."""

import compileall
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import qtool
from benchmarks.harness import race

QTOOL = str(Path(sys.executable).with_name("qtool"))
SCALE, OFFSET = 0.05, 128
GIVEN = ("--scale", str(SCALE), "--offset", str(OFFSET), "-q")
MIB = 1 << 20
# The size of the standard input file. A smaller one checks quickly that the suites work.
FILE_BYTES = int(os.environ.get("QTOOL_BENCHMARK_MIB", 1024)) * MIB

# Linux counts the parent's memory at the fork as the child's, so a small process starts the child.
_MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def compile_package():
    """An installed package has its bytecode, as the peers do. A checkout may have none yet."""
    compileall.compile_dir(Path(qtool.__file__).parent, quiet=1)


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def fresh_race(jobs, folder, repeats=9):
    """Race commands, each given with the file or folder that it makes. Removing that is untimed."""
    contenders = {name: partial(run, *command) for name, (_, command) in jobs.items()}
    return race(contenders, repeats, before=lambda name: _remove(folder / jobs[name][0]))


def _remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def measured(*command, **options):
    """Start a command, for `peak_mib`."""
    command = [sys.executable, "-S", "-c", _MEASURE, *map(str, command)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, **options)


def peak_mib(process):
    """Wait for a measured command, and give the most memory that it held."""
    with process:
        log = process.stderr.read().decode()
    if process.returncode:
        raise RuntimeError(log)
    return int(log.split()[-1]) / (MIB if sys.platform == "darwin" else 1024)


def sample(count):
    return np.random.default_rng(0).standard_normal(count, np.float32)


def expected(values):
    codes = np.rint(values / np.float32(SCALE)) + OFFSET
    return np.clip(codes, 0, 255).astype(np.uint8)


def agree(found, wanted, what):
    if not np.array_equal(found, wanted):
        raise AssertionError(f"{what} gave other values")
