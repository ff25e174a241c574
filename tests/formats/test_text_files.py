"""Decimal tables, hex words and C arrays: as qtool writes them, and as others do."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import DATA, assert_same

import qtool
from qtool.formats.text import lines
from qtool.types.table import ELEMENT_TYPES

GOLDEN = np.int8([[1, -2, 3, 16], [-128, 127, 0, -1]])


@pytest.fixture(params=[lines.BLOCK, 12], ids=["whole", "cut"])
def blocks(request, monkeypatch):
    """Lines and comments also run across the ends of blocks."""
    monkeypatch.setattr(lines, "BLOCK", request.param)


def any_values(dtype, rng):
    np.frombuffer(rng.bytes(dtype.nbytes(5 * 67)), np.uint8).tofile("bits.bin")
    if dtype.is_bool:
        (rng.random(5 * 67) < 0.5).tofile("bits.bin")
    return qtool.load("bits.bin", input_dtype=dtype, shape=(5, 67))


@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_every_type_reads_back(dtype, folder, rng):
    tensor = any_values(dtype, rng)
    want = qtool.cast(tensor, dtype if dtype.is_integer else "float64", overflow="wrap").data
    for suffix in ("csv", "tsv", "txt", "hex", "mem", "h"):
        qtool.save(f"out.{suffix}", tensor)
        back = qtool.load(
            f"out.{suffix}", input_dtype=dtype if "v" in suffix or "t" in suffix else None
        )
        assert (back.dtype, back.shape) == (dtype.name, (5, 67))
        assert_same(
            qtool.cast(back, dtype if dtype.is_integer else "float64", overflow="wrap").data, want
        )


def test_floats_are_short_and_exact(run):
    # Through float64, the fourth would round twice, and come back as its neighbour.
    x = np.uint32([0x3DCCCCCD, 0x80000000, 0x7F7FFFFF, 0x15AE43FD, 1, 0xFF800000]).view(np.float32)
    qtool.save("x.csv", x.reshape(2, 3))
    assert Path("x.csv").read_text() == "0.1,-0.0,3.4028235e+38\n7.038531e-26,1e-45,-inf\n"
    assert_same(qtool.load("x.csv", input_dtype="f32").data.ravel(), x)


@pytest.mark.parametrize(
    "options, words",
    [
        ("--dtype i8", "01 fe 03 10 80 7f 00 ff"),
        ("--dtype i8 --word-bits 24", "03fe01 7f8010 00ff00"),
        ("--dtype i16 --word-bits 64", "00100003fffe0001 ffff0000007fff80"),
        ("--dtype i4", "1 e 3 7 8 7 0 f"),
        ("--dtype i4 --word-bits 16", "73e1 f078"),
    ],
)
def test_words_are_twos_complement_with_the_first_value_lowest(options, words, run):
    np.save("x.npy", GOLDEN)
    run("cast x.npy -o x.hex", options)
    comment, *rest = Path("x.hex").read_text().splitlines()
    assert comment.startswith("// ") and rest == words.split()
    Path("bare.hex").write_text("\n".join(rest))
    for dump in ("x.hex", "bare.hex"):
        run("cast x.npy", options.partition(" --word")[0], "--expect", dump)


DUMPS = [
    ("a.csv", "\ufeffc0,c1,c2,c3\r\n1,-2,3,16\r\n\r\n-128,127,0,-1\r\n,,,\r\n"),
    ("a.csv", '"1";"\u22122";"3";"16"\r-128;127;0;-1'),
    ("a.csv", "1.0e+00,-2.0,3,16.00\n-128, +127, 0, -1,\n"),
    ("a.tsv", "x\ty\tz\tw\n1\t-2\t3\t16\n-128\t127\t0\t-1\n"),
    ("a.txt", "[[   1   -2    3   16]\n [-128  127    0   -1]]\n"),
    (
        "a.txt",
        "# int8\n0x01 0xfe 0x03 /* a long\ncomment 5 */ 0x10 0xffffff80 // 7 and more\n1_27 0 -1",
    ),
    ("uart.log", "Boot\nLayer 3:\n1 -2 3\n16 -128 127\n0 -1\nDone\n"),
    ("a.hex", "// 0x00000000\n01\nFE\n03\n10\n// 0x00000004\n80\n7f\n00\nff\n"),
    ("a.mem", "@100 1 fe 3 10\r\n@104\r\n80 7f 0 ff\r\n"),
    ("a.hex", "Output\n0x01, 0xfe, 0x03, 0x10,\n0x80 0x7f 0x0 0xFF\n"),
    ("a.hex", "8'h01 8'hfe 8'h03 8'h10 8'sh80 8'h7f 8'h00 8'hff\n"),
    ("a.hex", "1003_fe01\nff00_7f80\n"),
    ("a.hex", "00000001 fffffffe 3 10 ffffff80 7f 0 000000ff"),
    (
        "a.h",
        "#include <x.h>\nconst int8_t out[2][4] ALIGN(16) = {{1, -2, 3, 16},\n{-128,127,0,-1}};",
    ),
    (
        "a.h",
        "unsigned char a[] = {\n 0x01, 0xfe, 3, 0x10, 0x80, 0x7f, 0, 0xffU\n};\nint len = 8;"
        "void f() { a[0] = len; }",
    ),
    ("a.h", "q7_t out[SIZE] = {1, -2, 3, 16, -128, 127, 0, -1,}; // golden"),
]
LABELLED = [
    ("a.txt", "cycles: 77\n" + "".join(f"out[{i}] = {v}\n" for i, v in enumerate(GOLDEN.flat))),
    ("a.txt", "[00:01.250] row 9: 1 -2 3 16\n[00:01.300] row 10: -128 127 0 -1\n"),
    ("a.hex", "2000: 1003fe01\n2004: ff007f80\n"),
]


@pytest.mark.parametrize("name, text", DUMPS + LABELLED)
def test_dumps_as_others_write_them(name, text, run):
    np.save("x.npy", GOLDEN)
    Path(name).write_bytes(text.encode())
    run("cast x.npy --dtype i8 --expect", name)
    run("compare", name, "x.npy")


def test_long_lines_and_comments_cross_blocks(blocks, folder):
    Path("a.txt").write_text(DUMPS[5][1].replace("0xffffff80", "-128") + " " * 50)
    assert_same(qtool.load("a.txt", input_dtype="i8", shape=(2, 4)).data, GOLDEN)
    x = np.arange(-60, 60, dtype=np.int32).reshape(3, 40)
    qtool.save("x.csv", x)
    assert_same(qtool.load("x.csv").data, x)
    Path("x.csv").write_text(Path("x.csv").read_text().replace(",58", ",5x"))
    with pytest.raises(qtool.InputError, match="line 3: '5x' has x or z"):
        qtool.load("x.csv")


@pytest.mark.parametrize(
    "name, text, options, message",
    [
        ("a.csv", "1,5;2,25\n", "", "line 1: '1,5;2,25' may have a decimal"),
        ("a.csv", '7\n"1,234"\n', "", "line 2: '\"1,234\"' may have a decimal"),
        ("a.txt", "1,5\n2,25\n", "", "may have a decimal"),
        ("a.csv", "1,5\n2,25\n", "--input-dtype f32", "may have a decimal"),
        ("a.csv", "1,2,3\n4,,6\n", "", "line 2: '4,,6' has an empty cell"),
        ("a.csv", "1,2,3\n4,5\n", "", "line 1 has 3 values, and line 2 has 2"),
        ("a.csv", "1\n#N/A\n2\n", "", "line 2: '#N/A' is no number"),
        ("a.csv", "oops,2\n3,4\n", "", "line 1: 'oops' is no number"),
        ("a.txt", "1 2\nreset\n3 4\n", "", "line 2: 'reset' is no number"),
        ("a.txt", "ff\n10\n", "", "line 1: 'ff' has hex digits"),
        ("a.txt", "1\n2\nx\n", "", "line 3: 'x' has x or z"),
        ("a.txt", "[1 2 ... 9]", "", "not printed"),
        ("a.txt", "1\n200\n", "--input-dtype i8", "line 2: '200' does not fit int8"),
        ("a.txt", "1.5\n", "--input-dtype i8", "does not fit int8"),
        ("a.txt", "1e9\n", "--input-dtype fp8", "does not fit float8"),
        ("a.txt", "1 2 3", "--shape 2,2", "has 3 values"),
        ("a.txt", "# nothing\n", "", "holds no numbers"),
        ("a.hex", "01\n", "", "give --input-dtype"),
        ("a.hex", "01\n// note\n0X\n", "--input-dtype i8", "line 3: '0x' has x or z"),
        ("a.hex", "zz\n01\n", "--input-dtype i8", "line 1: 'zz' has x or z"),
        ("a.hex", "0001\n0x12\n", "--input-dtype i16", "line 2: '0x12' has x or z"),
        ("a.hex", "@0 01 02\n@8 03\n", "--input-dtype i8", "line 2: '@8' leaves a gap"),
        ("a.hex", "0x01\n0x02\n@", "--input-dtype i8", "line 3: '@' leaves a gap"),
        ("a.hex", "8'h01 8'h 8'h03\n", "--input-dtype i8", 'line 1: "8\'h" is no number'),
        ("a.hex", "_\n", "--input-dtype i8", "holds no words"),
        ("a.hex", "-12\n", "--input-dtype i8", "name the file .txt"),
        ("a.hex", "01020304\n", "--input-dtype i8", "give --word-bits 32"),
        ("a.hex", "0100\n", "--input-dtype i8 --shape 1", "line 1: '0100' does not fit int8"),
        ("a.hex", "fffffe\n000001\n", "--input-dtype i32", "--word-bits 24 to extend"),
        ("a.hex", ":0400000001020304F2\n", "--input-dtype i8", "Intel HEX"),
        ("a.h", "int8_t a[4] = {1, 2};", "", "has 2 values"),
        ("a.h", "int8_t a[] = {1,\n 010};", "", "line 2: '010}' is octal"),
        ("a.h", "int8_t a[] = {1, 2", "", "truncated"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(name, text, options, message, run):
    Path(name).write_text(text)
    assert message in run("inspect", name, options, status=2).stderr


def test_words_narrower_than_the_type(run):
    Path("a.hex").write_text("3fffe\n00001\n")
    run("cast a.hex --input-dtype i32 --word-bits 18 --dtype i32 -o a.npy")
    assert np.load("a.npy").tolist() == [-2, 1]
    Path("bytes.hex").write_text("fe ff ff ff 01 00 00 00")
    run("compare a.npy bytes.hex")


@pytest.mark.parametrize(
    "line",
    [
        "quantize x.npy",
        "quantize x.npy -o x.csv",
        "inspect x.npy",
        "compare x.npy x.npy",
        "vectors quantize --scale 1",
        f"trace '{DATA}/small.tflite' image.npy",
    ],
)
def test_word_bits_are_refused_in_a_run_without_hex(line, run, folder):
    np.save("x.npy", np.float32([1, 2]))
    np.save("image.npy", np.zeros(192, np.int8))
    assert "this run has none" in run(line, "--word-bits 32", status=2).stderr
    assert len(list(folder.iterdir())) == 2


def test_word_bits_are_refused_if_the_words_have_another_width(run):
    qtool.save("a.hex", GOLDEN)
    with pytest.raises(qtool.InputError, match="has words of 8 bits, and --word-bits is 32"):
        qtool.load("a.hex", word_bits=32)
    run("cast a.hex --dtype i8 --word-bits 32 -o b.hex")
    run("cast a.hex --dtype i8 --word-bits 32 --expect b.hex")
    run("compare a.hex b.hex --word-bits 32")


@pytest.mark.parametrize("suffix", ["csv", "txt", "hex", "h"])
def test_empty_text_is_read_only_where_no_values_are_expected(suffix, run):
    np.save("none.npy", np.zeros((0, 3), np.int8))
    run(f"cast none.npy --dtype i8 -o none.{suffix}")
    run(f"compare none.npy none.{suffix}")
    Path(f"empty.{suffix}").touch()
    assert "is empty" in run(f"inspect empty.{suffix} --input-dtype i8", status=2).stderr


def test_a_line_that_is_passed_over_is_named_if_it_has_a_number(run):
    Path("a.txt").write_text("Results\n1 2\n3 4\ntook 12 ms\n")
    assert "line 4 ('took 12 ms')" in run("cast a.txt --dtype i8 -o a.npy").stderr
    assert np.load("a.npy").tolist() == [[1, 2], [3, 4]]


def test_types_follow_from_the_run(run):
    files = {"x.csv": "1,2,3\n4,5,6", "s.hex": "3f000000\n40000000", "b.hex": "ffffffff\n0\n1"}
    for name, text in files.items():
        Path(name).write_text(text)
    run("quantize x.csv --scale s.hex --axis 0 --dtype i8")
    assert Path("x.quantized.csv").read_text() == "2,4,6\n2,2,3\n"
    run("requantize-gemm x.csv --bias b.hex --multiplier 2 -o y.tsv")
    assert Path("y.tsv").read_text() == "0\t4\t8\n6\t10\t14\n"
    run("dequantize x.csv --scale 0.5 --offset 1 -o y.txt")
    assert Path("y.txt").read_text() == "0.0 0.5 1.0\n1.5 2.0 2.5\n"


def test_a_header_with_other_code_is_not_replaced(run):
    Path("a.h").write_text("#define N 2\nfloat a[N] = {0.5f, 2};")
    assert "C code" in run("cast a.h --dtype i8 -o a.h --force", status=2).stderr


def test_a_npy_file_is_one_under_any_suffix(folder):
    np.save("x.npy", GOLDEN)
    for name in ("old.hex", "old.csv", "old.h"):
        assert_same(qtool.load(shutil.copy("x.npy", name)).data, GOLDEN)


NAMES = ["0/a", "0_a", "0_A", "t", "int", 'x */\n#error "\\', "größe??/", "0_a_SIZE"]


@pytest.fixture
def header(folder, rng):
    x = rng.standard_normal((4, 32), np.float32)
    tensors = [
        qtool.quantize(x, dtype="int8", axis=0),
        qtool.quantize(x, dtype="uint4", block_size=(2, 8), scale_dtype="bf16"),
        qtool.quantize(x, dtype="nvfp4"),
        np.float32([np.nan, -np.inf, 1e-45, 0.1, 1e20]),
        np.int64([-(2**63), 2**63 - 1]),
        np.uint64(2**64 - 1),
        np.zeros((0, 3), np.int32),
        qtool.quantize(x, dtype="q8_0"),
    ]
    for name in ("size.h", "same.npz"):
        qtool.save(name, dict(zip(NAMES, tensors, strict=True)))
    return tensors


def test_a_header_reads_back_with_its_names_and_parameters(header, run):
    assert list(qtool.load_all("size.h")) == NAMES
    run("compare size.h same.npz")


@pytest.mark.toolchain
@pytest.mark.parametrize("compiler", [["gcc", "-xc", "-std=c99"], ["g++", "-xc++"]])
def test_a_header_compiles(header, compiler):
    Path("main.c").write_text(
        '#include "size.h"\n#include "size.h"\n#include <stdio.h>\nint main(void) {\n'
        'printf("%d %d %a", SIZE_0_A_DIM1, size_0_a[SIZE_0_A_SIZE - 1], size_0_a_scale[1]);\n}\n'
    )
    subprocess.run([*compiler, "-Wall", "-Wextra", "-pedantic", "-Werror", "main.c"], check=True)
    columns, last, scale = subprocess.check_output("./a.out", text=True).split()
    found = int(columns), int(last), float.fromhex(scale)
    assert found == (32, header[0].data[-1, -1], header[0].scale[1])
