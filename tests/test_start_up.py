"""A tiny run's time is that of its imports, so a feature that it does not use must load nothing."""

import subprocess
import sys

import numpy as np

# By package. A module belongs here only if every run needs it: others are imported where used.
NEEDED = {
    "qtool": "__main__ arrays cli conversion errors frozen interop",
    "qtool.commands": "common operation quantize",
    "qtool.devices": "base cpu_ref cpu_vectorised cpu_vectorised_abi kernel_type",
    "qtool.formats": "base foreign limits npy npy_header record table",
    "qtool.layouts": "llama_cpp llama_cpp.mixes schemes",
    "qtool.ops": "base calibrate cast convolution dequantize gemm ggml layer_rules quantize "
    "requantize rule runtimes",
    "qtool.plan": "codes dequantize files job likely operations options parameters parsing "
    "planners quantize select",
    "qtool.report": "mix run run_text terminal words",
    "qtool.run": "dequantize files jobs quantize stream workers",
    "qtool.storage": "disk input_file side_file sink standard",
    "qtool.types": "dtype element ggml grid packing scaling table",
}
# What these import differs between versions. click itself loads locale and difflib as it runs,
# and the finder of an editable install loads importlib.util.
LIBRARIES = "click, dataclasses, difflib, gc, importlib.util, json, locale, numpy, pathlib, signal"
SCRIPT = f"""
import atexit, sys, {LIBRARIES}
before = set(sys.modules)
atexit.register(lambda: print(*set(sys.modules) - before))
from qtool.__main__ import main
main()
"""


def loaded_by(*options):
    np.save("x.npy", np.arange(4, dtype=np.float32))
    command = [sys.executable, "-c", SCRIPT, "quantize", "x.npy", *options]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_a_plain_run_loads_only_what_it_needs(folder):
    needed = {f"{package}.{name}" for package, names in NEEDED.items() for name in names.split()}
    assert loaded_by("--scale", "0.5") - needed == set(NEEDED)


def test_choosing_scales_loads_no_other_library(folder):
    assert {name.partition(".")[0] for name in loaded_by()} == {"qtool"}
