"""Fixtures that every test module shares."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command does, before NumPy loads
# PoCL compiles a program a second time for qtool's cache, so the tests share PoCL's own instead.
os.environ.setdefault("QTOOL_CACHE_DIR", os.devnull)
os.environ.setdefault("POCL_CACHE_DIR", str(Path(__file__).resolve().parents[1] / "build/pocl"))

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from qtool.cli import cli
from qtool.devices import MODULES, open_device
from qtool.errors import DeviceError

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "tests/data"
COMMAND = str(Path(sys.executable).with_name("qtool"))


def require_device(name):
    """The device; without it the test is skipped, or fails in CI."""
    try:
        return open_device(name)[0]
    except DeviceError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(params=list(MODULES))
def device(request):
    """The name of each device in turn."""
    require_device(request.param)
    return request.param


# For a test whose many programs take a CPU driver long to build: `cl` runs with the toolchain.
many_programs = pytest.mark.parametrize(
    "device",
    [pytest.param(name, marks=[pytest.mark.toolchain] * (name == "cl")) for name in MODULES],
    indirect=True,
)


@pytest.fixture(scope="session")
def llama_cpp():
    """The prefix in which llama.cpp is installed: $LLAMA_CPP, or that of `make test-consumers`."""
    prefix = Path(os.environ.get("LLAMA_CPP") or ROOT / ".llama-cpp")
    if not (prefix / "bin/llama-quantize").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{prefix} has no llama.cpp")
    return prefix.resolve()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def qtool_command(folder):
    """Run the installed command in `folder`, and check its status. Output comes back as bytes."""

    def run(*args, status=0, env=None, **options):
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"} | (env or {})
        command = [COMMAND, *map(str, args)]
        done = subprocess.run(command, capture_output=True, env=environment, timeout=300, **options)
        assert done.returncode == status, done.stderr.decode(errors="replace")
        assert b"Traceback" not in done.stderr, done.stderr.decode(errors="replace")
        return done

    return run


@pytest.fixture
def run(folder):
    """Run a command in this process, which is quicker, and check its status."""

    def invoke(*args, status=0):
        words = [
            word
            for arg in args
            for word in (shlex.split(arg) if isinstance(arg, str) else [str(arg)])
        ]
        result = CliRunner().invoke(cli, words, catch_exceptions=False, prog_name="qtool")
        assert result.exit_code == status, result.stderr
        assert "a fault in qtool" not in result.stderr
        return result

    return invoke


@pytest.fixture
def report(run):
    """Run a command with --json, and return what it printed."""
    return lambda *args, status=0: json.loads(run(*args, "--json", status=status).stdout)


@pytest.fixture
def rng():
    return np.random.default_rng(2026)


def downloaded(repository, *more):
    """A folder with a public model's weights and config, and `more` of its files."""
    from huggingface_hub import hf_hub_download

    names = "config.json", "model.safetensors", *more
    (folder,) = {Path(hf_hub_download(repository, name)).parent for name in names}
    return folder


def assert_same(got, want):
    """Equal in type, shape and bits, except that any NaN equals any other."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    bits = f"u{want.itemsize}"
    both_nan = (got != got) & (want != want)
    np.testing.assert_array_equal(got.view(bits)[~both_nan], want.view(bits)[~both_nan])


@pytest.fixture
def cl():
    return require_device("cl")
