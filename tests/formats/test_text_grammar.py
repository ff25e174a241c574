"""Text that could be misread gives the right values, or an error with the line and the cause."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same

import qtool
from qtool.formats.text import lines

INF, NAN = np.inf, np.nan
ARENA = [1, -2, 3, 16, -128, 127, 0, -1, 35, 47, 42, 32, 97, 98, 32, 99, 5, 9, 47, 47]


def indexed(*indices, label="out[{}]"):
    return "".join(f"{label.format(*np.atleast_1d(index))} = 7\n" for index in indices)


READ = [
    ("a.csv", ",a,b\n0,1.5,2\n1,3,4\n", [[1.5, 2], [3, 4]]),
    ("a.csv", ",0,1\n0,1.5,2\n1,3,4\n", [[1.5, 2], [3, 4]]),
    ("a.csv", ",0\n0,7\n1,8\n", [7, 8]),
    ("a.csv", '"","V1","V2"\n"1",5,6\n"x, y",7,8\n', [[5, 6], [7, 8]]),
    ("a.tsv", "\ta\tb\nfirst\t5\t6\nsecond\t7\t8\n", [[5, 6], [7, 8]]),
    ("a.csv", "Results,,\n,a,b\n,5,6\n,7,8\n,,\n", [[5, 6], [7, 8]]),
    ("a.csv", ",5,6\n,7,8\n", [[5, 6], [7, 8]]),
    ("a.csv", "5,6,\n7,8,\n", [[5, 6], [7, 8]]),
    ("a.csv", "1,234.5\n2,345.5\n", [[1, 234.5], [2, 345.5]]),
    ("a.txt", "1.#INF00\n-1.#INF\n-1.#IND00\n1.#QNAN0\n2 # two\n", [INF, -INF, NAN, NAN, 2]),
    ("a.txt", "########\n# A banner\n########\n1\n" + "#" * 40 + "\n2\n", [1, 2]),
    ("a.txt", "Results\n-------\n1 2\n3 4\n=======\nDone\n> ", [[1, 2], [3, 4]]),
    ("a.txt", "shape: 2 3\n1 2 3\n4 5 6\n", [[1, 2, 3], [4, 5, 6]]),
    ("a.txt", indexed(1, 2, 3), [7] * 3),
    ("a.txt", indexed(*np.ndindex(2, 3), label="y[{}][{}]"), [7] * 6),
    ("a.txt", indexed(100, 110, 120, label="{}"), [7] * 3),
    ("a.txt", "cycles: 77\nout: 1 2 3\n", [1, 2, 3]),
    ("a.txt", "out[0]: 1 2\nout[2]: 3 4\n", [[1, 2], [3, 4]]),
    ("a.log", "(gdb) x/3db p\n0x4019 <p>:\t1\t-2\n0x401b <p+2>:\t3\n(gdb) ", [1, -2, 3]),
    ("a.log", "0x10 (0x0):\t1\t-2\n0x12 (0x2):\t3\t4\n", [[1, -2], [3, 4]]),
    ("a.txt", "[1] 5 6\n[3] 7 8\n", [[5, 6], [7, 8]]),
    ("a.log", "12:00:01 5 6\n12:00:07 7 8\n", [[5, 6], [7, 8]]),
    ("a.log", "[0.125] 5 6\n[0.2] 7 8\n", [[5, 6], [7, 8]]),
    ("a.log", "$1 = {1, -2, 3}\n", [1, -2, 3]),
    ("a.h", 'const char *labels[] = {"a;", "b//"};\nint8_t a[] = {1, 2};', [1, 2]),
    ("a.h", 'char n[][2] = {"a"}; struct p s[] = {{1, 2}};\nint8_t a[] = {1, 2};', [1, 2]),
    ("a.h", "uint8_t arena[SIZE] = {0};\nint8_t a[] = {1, 2};", [1, 2]),
    ("a.h", "#define N 2\nint32_t a[N][3] = {0};", [[0] * 3] * 2),
    ("a.h", "unsigned a[] = {0xffffffff, 1};", [2**32 - 1, 1]),
    ("a.h", "unsigned long a[] = {0xffffffffUL, 1};", [2**32 - 1, 1]),
    ("a.h", "short unsigned int a[] = {0xffff, 1};", [2**16 - 1, 1]),
    ("a.h", "data_t a[R][C] = {{1, 2, 3}, {4, 5, 6}};", [[1, 2, 3], [4, 5, 6]]),
    ("a.h", "#ifdef X\nint8_t a[][2] = {1, 2, 3, 4};\n#endif", [[1, 2], [3, 4]]),
]


@pytest.mark.parametrize("name, text, values", READ)
def test_what_is_read(name, text, values, folder):
    Path(name).write_text(text)
    np.testing.assert_array_equal(qtool.load(name).data, np.array(values), strict=False)
    assert qtool.load(name).shape == np.shape(values)


REFUSED = [
    ("a.txt", "12\n13\nO.5\n", "line 3: 'O.5' is no number"),
    ("a.txt", "l2\n13\n", "line 1: 'l2' is no number"),
    ("a.txt", "12\n13\n*\n", "line 3: '*' is no number"),
    ("a.txt", "12\n########\n13\n", "line 2: '########' stands for a value that was too wide"),
    ("a.csv", "########\n13\n", "line 1: '########' stands for"),
    ("a.csv", "1,2\n3,#####\n", "line 2: '#####' stands for"),
    ("a.csv", "a,b\nabout 1,2\n3,4\n", "line 2: 'about' is no number"),
    ("a.txt", "oops 2 3\n4 5 6\n", "line 1: 'oops' is no number"),
    ("a.txt", "1 2\n3 4\nxx zz\n", "line 3: 'xx' has x or z"),
    ("a.txt", "x = [1 2\n 3 4]\n", "line 1: 'x' stands before values"),
    ("a.txt", "array([[1, 2],\n [3, 4],\n [5, 6]])\n", "line 1: 'array(' stands before"),
    ("a.csv", "1,2,\n,3,4\n", "line 2: ',3,4' has an empty cell"),
    ("a.csv", ",3,4\n1,2,\n", "line 2: '1,2,' has an empty cell"),
    ("a.csv", ",3,4\n", "line 1: ',3,4' has an empty cell"),
    ("a.csv", "1,2\n,\n3,4\n", "line 2: ',' has an empty cell"),
    ("a.csv", '1\n""\n3\n', "line 2: '\"\"' has an empty cell"),
    ("a.csv", '1\n3\n""\n', "line 3: '\"\"' has an empty cell"),
    ("a.csv", '""\n1\n3\n', "line 1: '\"\"' has an empty cell"),
    ("a.csv", ",a,b\n0,,2\n1,3,4\n", "has an empty cell"),
    ("a.tsv", "1\t2\t\n\t3\t4\n", "line 2: '3\\t4' has an empty cell"),
    ("a.tsv", "1,234.5\n2,345.5\n", "line 1: '1,234.5' may have a decimal or thousands comma"),
    ("a.tsv", "12.5\n1,234.5\n", "line 2: '1,234.5' may have a decimal or thousands comma"),
    ("a.txt", "1,234.5\n", "may have a decimal or thousands comma"),
    ("a.txt", indexed(2, 0, 1), "line 1: 'out[2] = 7' leaves a gap or goes back"),
    ("a.txt", indexed(0, 1, 3), "line 3: 'out[3] = 7' leaves a gap"),
    ("a.log", "0x10: -1\n0x 11: 2\n0x12: 3\n", "line 2: '0x 11: 2' leaves a gap"),
    ("a.csv", ',"\n"', "holds no numbers"),
    ("a.txt", indexed(0, 2, 4), "line 2: 'out[2] = 7' leaves a gap"),
    ("a.txt", indexed(0, 1, 3, label="{}"), "line 3: '3 = 7' leaves a gap"),
    ("a.txt", indexed((0, 0), (1, 0), (1, 1), label="y[{}][{}]"), "line 2: 'y[1][0] = 7' leaves"),
    ("a.txt", "in[0] = 1\n" + indexed(0, 1), "line 1: 'in[0] = 1' is no row with a label like"),
    ("a.txt", indexed(0, 1) + "out[2] = x\n", "line 3"),
    ("a.log", "0x4010 <p>:\t1\t-2\n0x4012 <p+2>:\t3\n0x4028 <p+24>:\t3\n", "leaves a gap"),
    ("a.log", "$1 = {1, 5 <repeats 11 times>, 9}\n", "set print repeats"),
    (
        "a.h",
        "int a[] = {1,\n#ifdef X\n2,\n#endif\n3};",
        "line 2: '#ifdef X' needs the preprocessor",
    ),
    ("a.h", 'int a[] = {\n#include "a.inc"\n};', "line 2: '#include \"a.inc\"' needs the pre"),
    ("a.h", "int a[] = {[2] = 5, 6};", "is a designator"),
    ("a.h", "int a[][3] = {{1, 2}, {3, 4}, {5, 6}};", "do not fill each row"),
    ("a.h", "int a[2][2] = {{1}, {2, 3, 4}};", "do not fill each row"),
    ("a.h", "int a[] = {1 -2, 3};", "is no number: write its value"),
    ("a.h", "int a[] = {1|2, 3};", "is part of an expression"),
    ("a.h", "float a[] = {0x3f800000};", "is no float"),
]


@pytest.mark.parametrize("name, text, message", REFUSED)
def test_what_is_refused(name, text, message, run):
    Path(name).write_text(text)
    assert message in run("inspect", name, status=2).stderr


@pytest.mark.toolchain
def test_the_hints_for_the_preprocessor_and_for_intel_hex_work(folder):
    Path("a.h").write_text("#include <stdint.h>\nint8_t a[] = {1,\n#ifdef X\n2,\n#endif\n3};")
    Path("plain.h").write_bytes(subprocess.check_output(["cc", "-E", "-P", "a.h"]))
    assert qtool.load("plain.h").data.tolist() == [1, 3]
    Path("a.hex").write_text(":0400000001020304F2\n:00000001FF\n")
    subprocess.run(["objcopy", "-I", "ihex", "-O", "verilog", "a.hex", "b.hex"], check=True)
    assert qtool.load("b.hex", input_dtype="i8").data.tolist() == [1, 2, 3, 4]


def test_an_array_that_is_refused_leaves_the_others_readable(folder):
    Path("a.h").write_text("int a[] = {[2] = 5};\nint b[] = {1, 2};")
    assert qtool.load("a.h:b").data.tolist() == [1, 2]


@pytest.mark.parametrize(
    "label",
    [
        "out[{}] = {}\n",
        "out[{:4}] = {}\n",
        "größe[0][{:03}]: {:3}\n",
        "[00:01.5] row {}: {}\n",
        "@{:x} {:x}\n",
    ],
)
def test_a_long_log_is_checked_across_blocks(label, folder, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK", 100)
    name = "a.hex" if "@" in label else "a.log"
    rows = ["Booting\n"] * 40 + [label.format(i, i % 100) for i in range(300)] + ["Stopped\n"] * 40
    Path(name).write_text("".join(rows), "utf-8")
    assert qtool.load(name, input_dtype="i8").data.tolist() == list(range(100)) * 3
    for line in range(200, 215):
        Path(name).write_text("".join(rows[:line] + rows[line + 1 :]), "utf-8")
        with pytest.raises(qtool.InputError, match=f"line {line + 1}: .* leaves a gap"):
            qtool.load(name, input_dtype="i8")
        Path(name).write_text("".join([*rows[:line], "reset\n", *rows[line:]]))
        with pytest.raises(qtool.InputError, match=f"line {line + 1}: 'reset' is no"):
            qtool.load(name, input_dtype="i8")


def test_a_narrow_type_takes_only_numbers_that_it_could_have_printed(run):
    x = np.float32([0.1234567, 1.7654321, -3.1415927])
    np.savetxt("x.csv", x)
    for dtype in ("f16", "bf16", "fp8"):
        run("cast x.csv -o y.npy --dtype", dtype)
        run("compare x.csv y.npy", status=1)
        for digits in ("%f", "%g", "%.4f"):
            np.savetxt("y.txt", qtool.cast(qtool.load("y.npy"), "f32").data, digits)
            run("compare y.txt y.npy")


XXD = "00000000: {}  ........#/* ab c\n00000010: {}                                ..//\n"
DEBUGGERS = {
    "xxd": XXD.format("01fe 0310 807f 00ff 232f 2a20 6162 2063", "0509 2f2f"),
    "xxd -g4": XXD.format("01fe0310 807f00ff 232f2a20 61622063", "05092f2f"),
    "xxd -e": XXD.format("1003fe01 ff007f80 202a2f23 63206261", "2f2f0905"),
    "OpenOCD": "> mdw 0x20000000 5\n0x20000000: 1003fe01 ff007f80 202a2f23 63206261 \n"
    "0x20000010: 2f2f0905 \n",
    "gdb": "(gdb) x/5xw arena\n0x4010 <arena>:\t0x1003fe01\t0xff007f80\t0x202a2f23\t0x63206261\n"
    "0x4020 <arena+16>:\t0x2f2f0905\n",
}


@pytest.mark.parametrize("name", ["a.hex", "a.txt", "a.log"])
@pytest.mark.parametrize("tool", DEBUGGERS)
def test_a_debuggers_dump_is_memory(tool, name, folder):
    Path(name).write_text(DEBUGGERS[tool])
    for dtype in ("int8", "int16", "int32"):
        assert_same(qtool.load(name, input_dtype=dtype).data, np.int8(ARENA).view(dtype))


def test_xxd_without_its_text_and_with_lines_left_out(folder):
    Path("a.hex").write_text("00000000: 0102 0304\n")
    assert qtool.load("a.hex", input_dtype="i8", shape=(4,)).data.tolist() == [1, 2, 3, 4]
    with pytest.raises(qtool.InputError, match="in which order"):
        qtool.load("a.hex", input_dtype="i16")
    Path("a.hex").write_text("00000000: 0000 0000  ....\n*\n00000020: 0102 0304  ....\n")
    with pytest.raises(qtool.InputError, match=r"line 2: '\*' .* repeated lines"):
        qtool.load("a.hex", input_dtype="i8")


@pytest.mark.parametrize("tool", ["xxd", "xxd -g1", "xxd -g4", "xxd -e", "xxd -u", "hexdump -Cv"])
@pytest.mark.parametrize("size", [256, 1003])
def test_what_the_tools_here_print(tool, size, folder, rng):
    if not shutil.which(tool.split()[0]):
        pytest.skip(f"{tool} is not installed")
    x = rng.integers(-128, 128, size, np.int8)
    x.tofile("x.bin")
    Path("x.txt").write_bytes(subprocess.check_output([*tool.split(), "x.bin"]))
    assert_same(qtool.load("x.txt", input_dtype="i8").data, x)
