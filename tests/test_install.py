"""The package, installed as users install it, and run from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.toolchain

ROOT = Path(__file__).parents[1]


def call(*command, status=0, **env):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def install(*requirement, **env):
    call(sys.executable, "-m", "venv", "venv")
    call("venv/bin/pip", "install", "--no-cache-dir", *requirement, **env)
    np.save("in.npy", np.float32([0, 0.25, 0.75, 200]))


def main_job(device, **env):
    done = call(
        "venv/bin/qtool",
        "quantize",
        "in.npy",
        "--scale",
        "0.5",
        "--offset",
        "1",
        "--device",
        device,
        "--json",
        **env,
    )
    assert np.load("in.quantized.npy").tolist() == [1, 1, 3, 255]
    return json.loads(done.stdout)


def test_a_wheel_built_from_the_sdist(folder):
    call(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    (wheel,) = Path("dist").glob("*.whl")
    install(f"{wheel}[pocl]")
    assert main_job("auto")["device"] == "cpu-vectorised"
    assert main_job("cl")["device"] == "cl"


def test_a_git_url(folder):
    install(f"qtool[pocl] @ git+file://localhost{ROOT}")
    assert main_job("auto")["device"] == "cpu-vectorised"
    assert main_job("cl")["device"] == "cl"


def test_an_editable_install(folder):
    shutil.copytree(ROOT / "qtool", "checkout/qtool", ignore=shutil.ignore_patterns("*.so"))
    for name in ("CMakeLists.txt", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, "checkout")
    install("--editable", "checkout")
    assert main_job("auto")["device"] == "cpu-vectorised"
    where = call("venv/bin/python", "-c", "import qtool; print(qtool.__file__)").stdout
    assert Path(where.strip()).samefile("checkout/qtool/__init__.py")


def test_without_a_c_compiler(folder):
    install(str(ROOT), CC="/bin/false", CMAKE_ARGS="-DCMAKE_C_COMPILER=NOTFOUND")
    report = main_job("auto")
    assert report["device"] == "cpu-ref" and "using cpu-ref" in report["warnings"][0]
    assert "compiler" in call("venv/bin/qtool", "devices").stdout
    call("venv/bin/qtool", "quantize", "in.npy", "--device", "cpu", status=3)
