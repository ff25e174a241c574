"""Builds of the C core that this process cannot load: for other CPUs, by Clang, sanitized."""

import ctypes
import os
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from kernel_cases import CORE_GROUPS, check_all

from qtool.devices import cpu_vectorised_abi as abi
from qtool.devices.cpu_vectorised import Vectorised

pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"
    ),
]

SANITIZE = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
FOR_ARM = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
UNSUPPORTED = 3


def tool(name):
    path = shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def build(folder, compiler, instruction_sets, *definitions, flags=()):
    """These libraries, by the project's own CMakeLists.txt, and the program that serves them."""
    cmake, compiler = tool("cmake"), tool(compiler)
    options = [f"-DCMAKE_C_COMPILER={compiler}", f"-DCMAKE_C_FLAGS={' '.join(flags)}", *definitions]
    targets = [f"core-{isa}" for isa in instruction_sets]
    commands = [[compiler, *flags, ROOT / "tests/replay.c", "-o", folder / "replay", "-ldl"]]
    if targets:
        commands.append([cmake, "-S", ROOT, "-B", folder, *options])
        commands.append([cmake, "--build", folder, "-j", str(os.cpu_count()), "-t", *targets])
    for command in commands:
        subprocess.run(command, check=True)
    return folder


class Replay:
    """Stands in for `abi.Core`, and has tests/replay.c make each call."""

    def __init__(self, process):
        self.process = process

    def execute(self, routine, op, start, count, *buffers):
        buffers = [*buffers, *[None] * 6][:6]
        request = [struct.pack("q", routine), bytes(op), bytes(abi.QtCall(start, count))]
        for buffer in buffers:
            data = b"" if buffer is None else buffer.tobytes("A")
            request += [struct.pack("q", -1 if buffer is None else len(data)), data]
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        assert self._receive(8) == bytes(8), "the core ran out of memory"
        call = abi.QtCall.from_buffer_copy(self._receive(ctypes.sizeof(abi.QtCall)))
        for buffer in buffers[1:4]:
            if buffer is not None:
                buffer.flat = np.frombuffer(self._receive(buffer.nbytes), buffer.dtype)
        return call

    def _receive(self, size):
        data = self.process.stdout.read(size)
        assert len(data) == size, f"the core stopped with status {self.process.wait()}"
        return data


def replay(command, library, isa, group):
    arguments = [*command, library, isa]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        check_all(Vectorised(isa, Replay(process)), group)
    assert process.returncode == 0


def supports(command, library, isa):
    status = subprocess.run([*command, library, isa], input=b"").returncode
    assert status in (0, UNSUPPORTED)
    return status == 0


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    return build(folder, "aarch64-linux-gnu-gcc", ["neon", "neon-dot"], *FOR_ARM)


def on_arm(folder, cpu):
    return [tool("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu, folder / "replay"]


@pytest.mark.parametrize("group", CORE_GROUPS)
def test_neon_equals_the_reference(arm, group):
    replay(on_arm(arm, "cortex-a53"), arm / "core-neon.so", "neon", group)


def test_neon_dot_product_equals_the_reference(arm):
    replay(on_arm(arm, "max"), arm / "core-neon-dot.so", "neon-dot", "product")


def test_dot_product_is_only_chosen_where_present(arm):
    assert not supports(on_arm(arm, "cortex-a53"), arm / "core-neon.so", "neon-dot")
    assert supports(on_arm(arm, "max"), arm / "core-neon.so", "neon-dot")


@pytest.mark.parametrize(
    ("cpu", "isa", "lacking"), [("qemu64", "baseline", "avx2"), ("Haswell", "avx2", "avx512")]
)
def test_older_x86_cpus_get_only_their_own_instructions(tmp_path, cpu, isa, lacking):
    command = [tool("qemu-x86_64"), "-cpu", cpu, build(tmp_path, "gcc", []) / "replay"]
    assert not supports(command, Path(abi.FOLDER, "core-baseline.so"), lacking)
    for group in ("fit", "dequantize", "stage", "product"):
        replay(command, Path(abi.FOLDER, f"core-{isa}.so"), isa, group)


@pytest.mark.parametrize("isa", ["avx2", "avx512-vnni"])
def test_a_clang_build_equals_the_reference(tmp_path, isa):
    if isa not in abi.supported():
        pytest.skip(f"this CPU lacks {isa}")
    build(tmp_path, "clang", [isa], flags=["-Werror"])
    for group in CORE_GROUPS:
        replay([tmp_path / "replay"], tmp_path / f"core-{isa}.so", isa, group)


def test_a_clang_build_for_arm_equals_the_reference(tmp_path):
    """The compiler and the instructions of a Mac."""
    flags = ["-Werror", "--target=aarch64-linux-gnu"]
    build(tmp_path, "clang", ["neon-dot"], *FOR_ARM, flags=flags)
    for group in CORE_GROUPS:
        replay(on_arm(tmp_path, "max"), tmp_path / "core-neon-dot.so", "neon-dot", group)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The widest build that this CPU runs: its vectors reach furthest."""
    isa, folder = abi.supported()[-1], tmp_path_factory.mktemp("sanitized")
    build(folder, "gcc", [isa], "-DCMAKE_BUILD_TYPE=None", flags=["-O1", "-g1", *SANITIZE])
    return [folder / "replay"], folder / f"core-{isa}.so", isa


@pytest.mark.parametrize("group", CORE_GROUPS)
def test_sanitizers_find_nothing(sanitized, group):
    replay(*sanitized, group)
