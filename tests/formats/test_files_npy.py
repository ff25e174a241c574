"""`.npy`, `.npz` and raw files as users have them give the same result as a clean file."""

import json
import os
import subprocess
import threading
import time
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from conftest import COMMAND
from file_helpers import SCALE, codes, floats, npy_bytes, npy_with_header, refused, same

from qtool.types.table import ELEMENT_TYPES


def test_the_array_comes_first_and_the_record_follows(qtool_command):
    x = floats(3, 5)
    np.save("in.npy", x)
    qtool_command("quantize", "in.npy", *SCALE)
    assert Path("in.quantized.npy").read_bytes().startswith(npy_bytes(codes(x)))
    with open("in.quantized.npy", "rb") as file:
        _, record, scale, offset = (np.load(file) for _ in range(4))
        assert file.read() == b""
    parameters = {"scale": "float32", "offset": "uint8"}
    expected = {"qtool": 1, "dtype": "uint8", "shape": [3, 5], "parameters": parameters}
    assert json.loads(record.item()) == expected
    assert (scale, offset) == (0.5, 100)


def test_bare_output_and_plain_results_are_the_bytes_of_np_save(qtool_command):
    x = floats(3, 5)
    np.save("in.npy", x)
    qtool_command("quantize", "in.npy", *SCALE, "--bare")
    assert Path("in.quantized.npy").read_bytes() == npy_bytes(codes(x))
    qtool_command("cast", "in.npy", "--dtype", "float16")
    assert Path("in.cast.npy").read_bytes() == npy_bytes(x.astype(np.float16))


@pytest.mark.parametrize("shape", [(5, 7), (3, 900, 1001)])
@pytest.mark.parametrize("piped", [False, True])
def test_fortran_order_and_big_endian(qtool_command, shape, piped):
    x = floats(*shape)
    np.save("clean.npy", x)
    np.save("odd.npy", x.astype(">f4", order="F"))
    qtool_command("quantize", "clean.npy", "--axis", 1, "-o", "a.npy")
    given = {"input": Path("odd.npy").read_bytes()} if piped else {}
    qtool_command("quantize", "-" if piped else "odd.npy", "--axis", 1, "-o", "b.npy", **given)
    assert Path("a.npy").read_bytes() == Path("b.npy").read_bytes()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0), "Python 2"])
def test_header_versions(qtool_command, version):
    x = floats(2, 3)
    with open("in.npy", "wb") as file:
        if version == "Python 2":
            text = "{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L), }\n"
            file.write(npy_with_header(text, x.tobytes()))
        else:
            np.lib.format.write_array(file, x, version)
    qtool_command("quantize", "in.npy", *SCALE)
    same(np.load("in.quantized.npy"), codes(x))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalars_and_empty_arrays_keep_their_shape(qtool_command, device, shape):
    x = floats(*shape)
    np.save("in.npy", x)
    qtool_command("quantize", "in.npy", *SCALE, "--device", device)
    same(np.load("in.quantized.npy"), codes(x))


def test_more_than_two_to_the_31_values(folder):
    size = (1 << 31) + 5
    sparse = np.lib.format.open_memmap("in.npy", "w+", np.int8, (size,))
    sparse[[0, -6, -5, -1]] = [1, 2, 3, 4]
    del sparse
    command = [COMMAND, "cast", "in.npy", "--dtype", "uint8", "-o", "-", "-q"]
    found, position, buffer = {}, 0, np.empty(1 << 20, np.uint8)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        np.lib.format.read_magic(process.stdout)
        assert np.lib.format.read_array_header_1_0(process.stdout)[0] == (size,)
        while count := process.stdout.readinto(buffer):
            if buffer[:count].max():
                found |= {position + int(i): buffer[i] for i in np.flatnonzero(buffer[:count])}
            position += count
    assert (process.returncode, position) == (0, size)
    assert found == {0: 1, size - 6: 2, size - 5: 3, size - 1: 4}


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("IN.NPY", "IN.quantized.npy"),
        ("dump", "dump.quantized.npy"),
        ("layer.0", "layer.0.quantized.npy"),
        ("größe 重み: a.npy", "größe 重み: a.quantized.npy"),
    ],
)
def test_file_names(qtool_command, name, output):
    x = floats(4)
    Path(name).write_bytes(npy_bytes(x))
    qtool_command("quantize", name, *SCALE)
    same(np.load(output), codes(x))


def test_further_arrays_without_the_marker_are_the_users(qtool_command):
    Path("in.npy").write_bytes(npy_bytes(np.arange(4, dtype=np.uint8), b'{"a": 1}', np.ones(2)))
    assert "--scale" in refused(qtool_command, "dequantize", "in.npy")
    qtool_command("dequantize", "in.npy", "--scale", 2, "-o", "out.npy")
    same(np.load("out.npy"), np.float32([0, 2, 4, 6]))


@pytest.mark.parametrize("options", [SCALE, ("--axis", 0), ("--dtype", "int4", "--block-size", 32)])
def test_a_pipe_carries_the_same_bytes_as_a_file(qtool_command, options):
    data = npy_bytes(floats(701, 1003))
    Path("in.npy").write_bytes(data)
    qtool_command("quantize", "in.npy", *options, "-o", "q.npy")
    qtool_command("dequantize", "q.npy", "-o", "back.npy")
    piped = qtool_command("quantize", "-", *options, input=data).stdout
    assert piped == Path("q.npy").read_bytes()
    assert qtool_command("dequantize", "-", input=piped).stdout == Path("back.npy").read_bytes()


def test_a_fifo_that_delivers_a_few_bytes_at_a_time(qtool_command):
    x = floats(40)
    os.mkfifo("in.npy")

    def trickle():
        with open("in.npy", "wb", buffering=0) as fifo:
            data = npy_bytes(x)
            for start in range(0, len(data), 3):
                fifo.write(data[start : start + 3])
                time.sleep(0.001)

    threading.Thread(target=trickle, daemon=True).start()
    qtool_command("quantize", "in.npy", *SCALE, "-o", "out.npy")
    same(np.load("out.npy"), codes(x))


def test_process_substitution_and_redirection(folder):
    x = floats(40)
    np.save("in.npy", x)
    quantize = f"'{COMMAND}' quantize {' '.join(SCALE)}"
    script = f"{quantize} <(cat in.npy) > a.npy && {quantize} - -o /dev/stdout < in.npy > b.npy"
    subprocess.run(["bash", "-c", script], check=True)
    same(np.load("a.npy"), codes(x))
    same(np.load("b.npy"), codes(x))


@pytest.mark.parametrize("name", [row.name for row in ELEMENT_TYPES if not row.in_numpy])
def test_types_saved_by_ml_dtypes(run, name):
    x = np.float32([[-6, 1, 3], [0, 2, -4], [5, 7, -1]])
    x = (x.astype(np.int8) if "int" in name else x).astype(getattr(ml_dtypes, name))
    np.save("in.npy", np.asfortranarray(x))
    np.savez("in.npz", x=x)
    assert "--input-dtype" in run("cast in.npy --dtype float32", status=2).stderr
    for spec in ("in.npy", "in.npz:x"):
        run("cast", spec, "--dtype float32 -o out.npy --input-dtype", name)
        same(np.load("out.npy"), x.astype(np.float32))


@pytest.mark.parametrize("options", ["", "--input-dtype e4m3"])
def test_the_advice_for_f1_is_e5m2(run, options):
    np.save("in.npy", np.ones(3, ml_dtypes.float8_e5m2))
    message = run("cast in.npy --dtype float32", options, status=2).stderr
    assert "--input-dtype float8_e5m2" in message and "e4m3" not in message


@pytest.mark.parametrize("name", [row.name for row in ELEMENT_TYPES if not row.in_numpy])
@pytest.mark.parametrize("output", ["bits.npy --bare", "bits.bin"])
def test_bare_bits_of_every_type_come_back(run, name, output):
    np.save("in.npy", np.float32([[1, 1, 0.5 if "e8m0" in name else 0]] * 3))
    run("cast in.npy --dtype", name, "-o", output)
    run("cast", output.split()[0], "--shape 3,3 --dtype f32 -o back.npy --input-dtype", name)
    same(np.load("back.npy"), np.load("in.npy"))


def test_bare_bits_come_back_with_input_dtype(qtool_command):
    np.save("in.npy", np.int8([1, -2, 3]))
    qtool_command("cast", "in.npy", "--dtype", "int4", "--bare", "-o", "bits.npy")
    assert np.load("bits.npy").tobytes() == b"\xe1\x03"
    options = ("--input-dtype", "int4", "--shape", "3", "--dtype", "int8")
    qtool_command("cast", "bits.npy", *options, "-o", "back.npy")
    same(np.load("back.npy"), np.int8([1, -2, 3]))


def test_input_dtype_never_overrides_a_typed_file(qtool_command):
    np.save("in.npy", floats(4))
    assert "float32" in refused(qtool_command, "quantize", "in.npy", "--input-dtype", "int32")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(qtool_command, save):
    x, kept = floats(600, 700), {"ids": np.arange(4), "note": np.array("hi"), "z": np.array([1j])}
    save("in.npz", w=x.astype(">f4", order="F"), b=x[0], empty=x[:0], **kept)
    qtool_command("quantize", "in.npz", *SCALE)
    with np.load("in.quantized.npz") as out:
        for name, expected in {
            "w": codes(x),
            "b": codes(x[0]),
            "empty": codes(x[:0]),
            **kept,
        }.items():
            same(out[name], expected)
        assert (out["w.scale"], out["w.offset"]) == (0.5, 100)
        deflated = out.zip.getinfo("w.npy").compress_type == zipfile.ZIP_DEFLATED
        assert deflated == (save is np.savez_compressed)
    qtool_command("dequantize", "in.quantized.npz", "-o", "back.npz")
    with np.load("back.npz") as back:
        assert set(back) == {"w", "b", "empty", *kept}
        same(back["w"], (codes(x).astype(np.float32) - 100) / 2)


def test_one_tensor_of_a_container(qtool_command):
    x = floats(5)
    np.savez("in.npz", **{"a:0": x, "b": x + 1, "objects": np.array([{}])})
    qtool_command("quantize", "in.npz:a:0", *SCALE, "-o", "out.npy")
    same(np.load("out.npy"), codes(x))
    assert "'a:0', 'b'" in refused(qtool_command, "quantize", "in.npz:c")
    Path("in.npz:b").write_bytes(npy_bytes(-x))  # a path that exists as typed wins
    qtool_command("quantize", "in.npz:b", *SCALE, "-o", "out.npy")
    same(np.load("out.npy"), codes(-x))


def test_several_tensors_do_not_fit_one_npy(qtool_command):
    np.savez("in.npz", first=floats(5), second=floats(5))
    message = refused(qtool_command, "quantize", "in.npz", "-o", "out.npy")
    assert "first" in message and "second" in message


def test_raw_files_and_pipes(qtool_command):
    x = floats(6, 4)
    x.tofile("in.bin")
    options = (*SCALE, "--input-dtype", "float32", "--shape", "6,4")
    qtool_command("quantize", "in.bin", *options)
    assert Path("in.quantized.bin").read_bytes() == codes(x).tobytes()
    qtool_command("quantize", "-", *options, "-o", "out.npy", input=x.tobytes())
    same(np.load("out.npy"), codes(x))
    qtool_command("quantize", "-", *options[:-2], "-o", "flat.npy", input=x.tobytes())
    same(np.load("flat.npy"), codes(x).reshape(-1))


def test_raw_input_of_the_wrong_size(qtool_command):
    data = floats(6, 4).tobytes()
    Path("in.raw").write_bytes(data)
    options = (*SCALE, "--input-dtype", "float32", "-o", "out.npy")
    assert "--input-dtype" in refused(qtool_command, "quantize", "in.raw")
    assert "96 bytes" in refused(qtool_command, "quantize", "in.raw", *options, "--shape", "5,4")
    for shape in ("5,4", "7,4"):
        message = refused(qtool_command, "quantize", "-", *options, "--shape", shape, input=data)
        assert "96 bytes" in message


def test_raw_values_may_start_as_another_format_does(run):
    Path("in.bin").write_bytes(b"PK\3\4")
    run("cast in.bin --input-dtype u8 --shape 4 --dtype i32 -o out.npy")
    same(np.load("out.npy"), np.int32([80, 75, 3, 4]))


def test_standard_input_is_read_from_where_it_stands(qtool_command):
    Path("in.npy").write_bytes(npy_bytes(floats(4), -floats(4)))
    with open("in.npy", "rb", 0) as file:
        file.seek(144)
        done = qtool_command("cast", "-", "--dtype", "f32", stdin=file)
    assert done.stdout == npy_bytes(-floats(4))
