"""The package, installed as users install it, and run from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf_models
import numpy as np
import pytest
from conftest import ROOT

import qtool

pytestmark = pytest.mark.toolchain

MAIN_JOB = ["quantize", "in.npy", "--scale", "0.5", "--offset", "1", "--json", "--device"]
# For a processor that CMake does not know, the core is one library, and much quicker to build.
ONE_LIBRARY = "-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=unknown"
TEST_SETTINGS = ("PYTHONPATH", "OCL_ICD_FILENAMES")
# A CPU that is newer than the compiler in the `pocl` extra.
ZEN_5 = ("qemu-x86_64", "-cpu", "EPYC,family=26", "venv/bin/python")


def call(*command, status=0, **env):
    inherited = {name: value for name, value in os.environ.items() if name not in TEST_SETTINGS}
    done = subprocess.run(command, capture_output=True, text=True, env=inherited | env)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def install(*requirement, **env):
    call(sys.executable, "-m", "venv", "venv")
    call("venv/bin/pip", "install", "--no-cache-dir", "--no-compile", *requirement, **env)
    np.save("in.npy", np.float32([0, 0.25, 0.75, 200]))


def main_job(device, runner=(), **env):
    done = call(*runner, "venv/bin/qtool", *MAIN_JOB, device, **env)
    assert np.load("in.quantized.npy").tolist() == [1, 1, 3, 255]
    return json.loads(done.stdout)


def manylinux_wheel():
    """Built from the sdist, and given its tag by auditwheel."""
    call(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    (built,) = Path("dist").glob("*.whl")
    with_patchelf = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    call(sys.executable, "-m", "auditwheel", "repair", built, PATH=with_patchelf)
    (wheel,) = Path("wheelhouse").glob("*.whl")
    return wheel


def test_a_manylinux_wheel_needs_no_compiler_and_no_framework(folder):
    wheel = manylinux_wheel()
    assert wheel.name.startswith(f"qtool-{qtool.__version__}-py3-none-manylinux")
    assert "manylinux_2_17" in wheel.name

    Path("programs").mkdir()
    bare = {"PATH": str(folder / "programs"), "OCL_ICD_VENDORS": str(folder / "programs")}
    install("--only-binary", ":all:", f"{wheel}[opencl]", **bare)
    installed = call("venv/bin/pip", "freeze").stdout.lower()
    assert not [name for name in ("torch", "transformers", "litert", "gguf") if name in installed]

    assert main_job("auto", **bare)["device"] == "cpu-vectorised"
    assert main_job("cl", **bare)["device"] == "cl"

    gguf_models.write("m.gguf", {"blk.0.attn_q.weight": gguf_models.noise("q", 4, 256)})
    call("venv/bin/qtool", "quantize", "m.gguf", "--scheme", "Q4_K_M", **bare)
    qtool.convert("quantize", "m.gguf", "ref.gguf", scheme="Q4_K_M", device="cpu-ref")
    assert gguf_models.types_of("m-Q4_K_M.gguf") == {"blk.0.attn_q.weight": "Q4_K"}
    assert Path("m-Q4_K_M.gguf").read_bytes() == Path("ref.gguf").read_bytes()

    stored = ROOT / "tests/data"
    np.save("image.npy", np.arange(192).astype(np.int8))
    call("venv/bin/qtool", "trace", stored / "small.tflite", "image.npy", **bare)
    call("venv/bin/qtool", "compare", "image.trace.npz", stored / "stored-0.2.0/layers.npz", **bare)


def test_a_git_url(folder):
    install(f"qtool[opencl,pocl] @ git+file://localhost{ROOT}", CMAKE_ARGS=ONE_LIBRARY)
    assert main_job("auto")["device_name"] == "baseline"
    Path("no-drivers").mkdir()
    hidden = {"OCL_ICD_VENDORS": str(folder / "no-drivers")}
    assert main_job("cl", **hidden)["device"] == "cl"

    # On a new CPU, the driver that builds nothing is passed over, or named if it is alone.
    assert "Intel" in main_job("cl", ZEN_5, **hidden)["device_name"]
    hidden["OCL_ICD_FILENAMES"] = ""
    alone = call(*ZEN_5, "venv/bin/qtool", *MAIN_JOB, "cl", status=3, **hidden)
    assert "cannot build any program" in alone.stderr and "`opencl` extra" in alone.stderr


def test_an_editable_install(folder):
    shutil.copytree(ROOT / "qtool", "checkout/qtool", ignore=shutil.ignore_patterns("*.so"))
    for name in ("CMakeLists.txt", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, "checkout")
    install("--editable", "checkout", CMAKE_ARGS=ONE_LIBRARY)
    assert main_job("auto")["device"] == "cpu-vectorised"
    where = call("venv/bin/python", "-c", "import qtool; print(qtool.__file__)").stdout
    assert Path(where.strip()).samefile("checkout/qtool/__init__.py")


def test_without_a_c_compiler(folder):
    install(str(ROOT), CC="/bin/false", CMAKE_ARGS="-DCMAKE_C_COMPILER=NOTFOUND")
    report = main_job("auto")
    assert report["device"] == "cpu-ref" and "using cpu-ref" in report["warnings"][0]
    assert "compiler" in call("venv/bin/qtool", "devices").stdout
    call("venv/bin/qtool", "quantize", "in.npy", "--device", "cpu", status=3)
