"""`compare` on dumps, on data that is no tensor, and on many layers; tables at 80 columns."""

import io
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from file_helpers import floats, npy_bytes, safetensors_bytes
from safetensors.numpy import save_file

import qtool
from qtool.report import terminal
from qtool.report.check_text import inspect_blocks

CODES = np.int8([[1, -2, 3], [4, 5, -6]])


def with_foreign(path, code, data, shape=(2,), alone=False):
    header = {"z": {"dtype": code, "shape": shape, "data_offsets": [0, len(data)]}}
    if not alone:
        header["w"] = {"dtype": "U8", "shape": [1], "data_offsets": [len(data), len(data) + 1]}
    Path(path).write_bytes(safetensors_bytes(header, data + b"\7" * (not alone)))


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize(("code", "size"), [("C64", 16), ("F4", 1)])
def test_the_bytes_of_an_unknown_type(run, report, code, size, alone):
    with_foreign("a.safetensors", code, bytes(size), alone=alone)
    run("compare a.safetensors a.safetensors")
    with_foreign("b.safetensors", code, bytes(size - 1) + b"\1", alone=alone)
    assert "the bytes differ" in run("compare a.safetensors b.safetensors", status=1).stdout
    with_foreign("b.safetensors", code, bytes(size), shape=(1, 2), alone=alone)
    worst = report("compare a.safetensors b.safetensors", status=1)["tensors"][0]
    assert worst["problem"] == f"{code} [2] and {code} [1, 2]"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (np.array([1j]), np.array([2j])),
        (np.array("yes"), np.array("yep")),
        (np.zeros(1, "M8[s]"), np.zeros(1, "M8[D]")),
        (np.zeros(1, [("a", "i4")]), np.zeros(1, [("b", "i4")])),
        (np.array([1j]), np.array([1.0])),
        (np.array([1j]), None),
    ],
)
def test_members_that_are_no_tensors(run, report, ours, theirs):
    np.savez("a.npz", w=CODES, z=ours)
    np.savez_compressed("same.npz", z=ours, w=CODES)
    np.savez("b.npz", w=CODES, **({} if theirs is None else {"z": theirs}))
    run("compare a.npz same.npz --plot p.svg")
    for line in ("compare a.npz b.npz", "compare b.npz a.npz"):
        assert report(line, status=1)["first_differing"] == "z"


def test_second_arrays(run):
    Path("a.npy").write_bytes(npy_bytes(CODES, CODES))
    Path("b.npy").write_bytes(npy_bytes(CODES, -CODES))
    run("compare a.npy a.npy")
    run("compare a.npy b.npy", status=1)


@pytest.mark.parametrize("option", ["--min-sqnr 30", "--atol 0.5"])
def test_those_that_fail_are_counted_and_marked(run, report, option):
    x = floats(50)
    np.savez("a.npz", near=x, far=x, farther=x)
    np.savez("b.npz", near=x + 0.01, far=x + 1, farther=x + 2)
    _, *rows, verdict, first = run("compare a.npz b.npz", option, status=1).stdout.splitlines()
    marked = [row.split()[0] for row in rows if row.endswith(f"fails {option.split()[0]}")]
    assert (marked, len(rows), verdict) == (["farther", "far"], 3, "2 of 3 tensors fail")
    assert first.endswith(": far")


def save_hdf5(path, layers):
    with h5py.File(path, "w") as file:
        file.update(layers)


@pytest.mark.parametrize(
    ("suffix", "save"),
    [("h5", save_hdf5), ("safetensors", lambda path, layers: save_file(layers, path))],
)
def test_the_first_layer_that_differs_where_names_are_stored_sorted(run, report, suffix, save):
    golden = {f"layer{i}/out": np.zeros(3, "i4" if i % 2 else "i1") for i in range(30)}
    save(f"a.{suffix}", golden)
    dump = {name: x + max(0, i - 1) for i, (name, x) in enumerate(golden.items()) if i}
    save(f"b.{suffix}", dump)
    line = f"compare a.{suffix} b.{suffix}"
    assert report(line, status=1)["first_differing"] == "layer2/out"
    assert run(line, status=1).stdout.endswith("the first in file order that differs: layer2/out\n")


def test_the_first_layer_that_differs_where_one_file_keeps_the_order(report):
    golden = dict.fromkeys(["stem", "conv", "add"], CODES)
    np.savez("a.npz", **golden)
    save_hdf5("b.h5", golden | {"conv": CODES + 1, "add": CODES + 9})
    for line in ("compare a.npz b.h5", "compare b.h5 a.npz"):
        assert report(line, status=1)["first_differing"] == "conv"
    assert report("compare a.npz a.npz")["first_differing"] is None


@pytest.fixture(autouse=True)
def golden(folder):
    np.save("golden.npy", CODES)


@pytest.mark.parametrize("name", ["dump.bin", "dump.dat"])
def test_a_raw_dump_takes_the_other_sides_type_and_shape(run, report, name):
    CODES.tofile(name)
    run("compare golden.npy", name)
    (CODES + (CODES == 5)).tofile(name)
    assert report("compare", name, "golden.npy", status=1)["tensors"][0]["first_index"] == [1, 1]
    CODES.astype("f4").tofile(name)
    run("compare golden.npy --input-dtype f32", name)


def test_other_files_that_compare_can_place(run):
    np.save("bits.npy", CODES.astype(ml_dtypes.bfloat16))
    run("cast golden.npy --dtype bf16 -o typed.safetensors")
    run("compare typed.safetensors bits.npy")
    Path("misnamed.bin").write_bytes(npy_bytes(CODES))
    run("compare golden.npy misnamed.bin")
    Path("short.bin").write_bytes(bytes(5))
    assert "it has 5 bytes" in run("compare golden.npy short.bin", status=1).stdout
    expect = run("cast golden.npy --dtype i8 --expect short.bin", status=1).stderr
    assert "it has 5 bytes" in expect and "the values" not in expect
    assert "Only the first input" in run("quantize golden.npy --scale short.bin", status=2).stderr
    Path("notes").write_text("1 -2 3 4 5 -6")
    run("compare golden.npy notes")


@pytest.mark.parametrize("equal", [True, False])
@pytest.mark.parametrize("name", ["flat.npy", "wide.bin"])
def test_a_dump_that_is_flat_or_wider(run, report, name, equal):
    dump = CODES.astype("i4") + (not equal) * 256
    np.save("flat.npy", dump.reshape(-1))
    dump.tofile("wide.bin")
    assert report("compare golden.npy", name, status=1)["tensors"][0]["values_equal"] is equal
    assert ("values are equal" in run("compare golden.npy", name, status=1).stdout) is equal
    for dtype in ("int8", "int4"):
        line = f"cast golden.npy --dtype {dtype} --expect {name}"
        assert report(line, status=1)["expect"]["values_equal"] is equal
        assert ("values are equal" in run(line, status=1).stderr) is equal


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"scale": 1, "offset": 1}, "the offset differs"),
        ({"scale": 1, "dtype": "int8"}, "codes of uint8 and of int8"),
        ({"scale": [1, 1], "axis": 0}, "scales "),
    ],
)
def test_equal_codes_that_mean_something_else(report, options, problem):
    qtool.save("a.npy", qtool.quantize(np.ones((2, 2)), scale=1))
    qtool.save("b.npy", qtool.quantize(np.ones((2, 2)) - options.get("offset", 0), **options))
    (tensor,) = report("compare a.npy b.npy", status=1)["tensors"]
    assert tensor["differing"] == 0 and tensor["problem"].startswith(problem)


def sqnr(signal, other):
    signal, other = np.float64(signal), np.float64(other)
    return 10 * np.log10(np.square(signal).sum() / np.square(signal - other).sum())


@pytest.mark.parametrize("line", ["cast fp8", "cast f16", "quantize fp8", "quantize int8"])
@pytest.mark.parametrize("digits", ["%.9g", "%.2f", "%.0f"])
def test_text_is_not_rounded_before_its_error_is_measured(line, digits, run, report):
    np.savetxt("x.csv", 30 * floats(40), digits)
    x = np.loadtxt("x.csv", np.float64 if "int8" in line else np.float32)
    command, dtype = line.split()
    run(command, "x.csv --input-dtype f32 -o y.npy --dtype", dtype)
    y = qtool.load("y.npy")
    y = np.asarray((qtool.dequantize(y) if command == "quantize" else qtool.cast(y, "f32")).data)
    (tensor,) = report("compare x.csv y.npy --min-sqnr 10")["tensors"]
    assert tensor["max_difference"] == np.abs(np.float64(x) - y).max()
    assert (x == y).all() or tensor["sqnr_db"] == pytest.approx(sqnr(x, y))


def test_a_text_dump_of_codes_stays_codes_under_a_limit(run):
    qtool.save("y.npy", qtool.quantize(floats(40), dtype="int8"))
    np.savetxt("dump.txt", np.load("y.npy") | 1, "%d")
    run("compare y.npy dump.txt --atol 1")
    run("compare y.npy dump.txt --atol 0.5", status=1)


def test_two_conversions_are_held_to_a_limit_by_their_real_values(run, report):
    x = floats(8, 32)
    a, b = qtool.quantize(x, dtype="int8"), qtool.quantize(x, dtype="uint4", axis=0)
    qtool.save("a.npy", a)
    qtool.save("b.npy", b)
    real = [np.asarray(qtool.dequantize(side).data, np.float64) for side in (a, b)]
    (tensor,) = report("compare a.npy b.npy --min-sqnr 15")["tensors"]
    assert tensor["sqnr_db"] == pytest.approx(sqnr(*real))
    largest = np.abs(real[0] - real[1]).max()
    run(f"compare a.npy b.npy --atol {largest * 1.01}")
    run(f"compare a.npy b.npy --atol {largest * 0.99}", status=1)


def test_figures_gather_over_chunks(report, monkeypatch):
    monkeypatch.setenv("QTOOL_CHUNK", "64")
    x = np.full(1000, 4, np.float32)
    qtool.save("q.npy", qtool.quantize(x, scale=1))
    x[[70, 500, 999]] = 7, 5, 5
    np.save("x.npy", x)
    (tensor,) = report("compare q.npy x.npy --threads 1", status=1)["tensors"]
    keys = ("differing", "first_index", "first_values", "max_difference")
    assert [tensor[key] for key in keys] == [3, [70], [4, 7], 3]
    assert round(tensor["sqnr_db"], 3) == round(10 * np.log10((997 * 16 + 99) / 11), 3)


def test_inspect_counts(report):
    np.save("odd.npy", [np.nan, np.nan, np.inf])
    (tensor,) = report("inspect odd.npy")["tensors"]
    assert (tensor["nans"], tensor["infinities"]) == (2, 1)
    np.save("codes.npy", np.arange(256, dtype=np.uint8))
    (tensor,) = report("inspect codes.npy")["tensors"]
    assert tensor["histogram"] == {"edges": list(range(0, 256, 16)), "counts": [16] * 16}


@pytest.fixture
def at_80_columns(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")

    def shown(table):
        screen = io.StringIO()
        screen.isatty = lambda: True
        terminal.show([table], screen)
        return screen.getvalue()

    return shown


@pytest.mark.parametrize("length", [1, 2, 3, 5])
def test_no_table_breaks_a_word_at_80_columns(report, at_80_columns, length):
    names = [f"{'transformer.' * length}{i}.weight" for i in range(2)]
    qtool.save("m.npz", {name: qtool.quantize(floats(4, 64), axis=0) for name in names})
    table = inspect_blocks(report("inspect m.npz"))[0]
    text = at_80_columns(table)
    assert set(" ".join(map(" ".join, table.rows)).split()) <= set(text.split())
    assert all(len(line) <= 80 for line in text.splitlines() if "\x1b" not in line)


def test_only_a_name_that_is_too_long_gets_a_line_of_its_own(at_80_columns):
    rows = [("short", "4x4", "1"), ("n" * 70, "4096x11008", "-2.5"), ("層", "8", "3")]
    table = terminal.Table(("tensor", "shape", "min "), rows)
    assert at_80_columns(table).splitlines()[2:] == [
        "short   4x4            1",
        "n" * 70,
        "        4096x11008  -2.5",
        "層      8              3",
    ]


@pytest.mark.parametrize("length", [10, 70])
def test_a_narrow_terminal_goes_without_spare_columns(at_80_columns, length):
    table = terminal.Table(("tensor", "shape"), [("n" * length, "4096x11008")], ["shape"])
    assert ("4096x11008" in at_80_columns(table)) == (length == 10)


def test_text_wraps_so_that_short_names_stay_in_line(at_80_columns):
    text = "word " * 16
    rows = [(f"00{i}_conv_2d", text[:40], text[:40]) for i in range(9)] + [("n" * 40, text, text)]
    lines = at_80_columns(terminal.Table(("layer", "parameters", "options"), rows)).splitlines()
    assert [line for line in lines[2:] if "word" not in line] == ["n" * 40]
