"""Outputs for a test bench: C source, FPGA memories, and a file for each tensor."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import DATA, assert_same

import qtool

TRACE = f"trace '{DATA}/small.tflite' in.npy --keep constants"
COE = "memory_initialization_radix=16;\nmemory_initialization_vector=\nfe01,\n0003;\n"
MIF = (
    "DEPTH = 2;\nWIDTH = 16;\nADDRESS_RADIX = HEX;\nDATA_RADIX = HEX;\n"
    "CONTENT\nBEGIN\n0 : fe01;\n1 : 0003;\nEND;\n"
)


@pytest.fixture(autouse=True)
def image(folder, rng):
    np.save("in.npy", rng.integers(-128, 128, 192, np.int8))


@pytest.mark.parametrize("name, mark, text", [("g.coe", ";", COE), ("g.mif", "--", MIF)])
def test_a_memory_for_an_fpga(name, mark, text, run):
    np.save("x.npy", np.int8([1, -2, 3]))
    run("cast x.npy --dtype i8 --word-bits 16 -o", name)
    comment, _, rest = Path(name).read_text().partition("\n")
    assert comment.startswith(mark) and rest == text
    assert_same(qtool.load(name).data, np.load("x.npy"))
    Path(name).write_text(text)
    run("compare x.npy", name)
    Path(name).write_text(text.replace("radix=16", "radix=10").replace("= HEX", "= DEC"))
    assert "save the file in hex" in run("inspect --input-dtype i16", name, status=2).stderr


@pytest.mark.parametrize("suffix", ["hex", "coe", "mif", "h", "c", "npy"])
def test_a_file_for_each_tensor(suffix, run):
    run(TRACE, "-o all.npz")
    run(TRACE, f"-o golden/{{name}}.{suffix}")
    tensors = qtool.load_all("all.npz")
    assert {path.stem for path in Path("golden").glob(f"*.{suffix}")} == set(tensors)
    for name, tensor in tensors.items():
        assert_same(qtool.load(f"golden/{name}.{suffix}").data, tensor.data)


def test_such_a_folder_replaces_only_an_earlier_output(run):
    line = f"{TRACE} -o golden/{{name}}.hex"
    run(line)
    assert "--force" in run(line, status=2).stderr
    run(line, "--force --tensor 000_conv_2d")
    assert [path.name for path in Path("golden").glob("*.hex")] == ["000_conv_2d.hex"]
    Path("golden/mine.v").touch()
    assert "qtool did not write" in run(line, "--force", status=2).stderr
    assert "FOLDER/{name}" in run(TRACE, "-o all.hex", status=2).stderr


@pytest.mark.parametrize("name", ["g.cpp", "g.vh", "g.json", "golden/{name}.dat", "{name}.hex"])
def test_what_cannot_be_written_as_named_is_refused(name, run, folder):
    run("cast in.npy --dtype i8 -o", name, status=2)
    assert [path.name for path in folder.iterdir()] == ["in.npy"]


@pytest.mark.toolchain
def test_source_files_link_and_headers_go_together(run):
    run(TRACE, "-o source/{name}.c")
    run(TRACE, "-o golden/{name}.h")
    includes = "".join(f'#include "{path}"\n' for path in Path("golden").glob("*.h"))
    Path("main.c").write_text(
        f"{includes}extern const int8_t source_000_conv_2d[];\n"
        "int main(void) { return source_000_conv_2d[9] != golden_000_conv_2d[9]; }\n"
    )
    subprocess.run(["gcc", "-Wall", "-Werror", "main.c", *Path("source").glob("*.c")], check=True)
    subprocess.run("./a.out", check=True)
