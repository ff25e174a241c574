"""A tiny run's time is that of its imports, so it loads no large library that it does not use."""

import subprocess
import sys

import numpy as np

SCRIPT = """
import atexit, sys, click, numpy
before = set(sys.modules)
atexit.register(lambda: print(*set(sys.modules) - before))
from qtool.__main__ import main
main()
"""


def test_a_plain_run_needs_only_click_and_numpy(folder):
    np.save("x.npy", np.arange(4, dtype=np.float32))
    command = [sys.executable, "-c", SCRIPT, "quantize", "x.npy"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"qtool"}
