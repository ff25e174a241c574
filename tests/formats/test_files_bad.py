"""A bad file gets one clear message, status 2, and no output."""

import gzip
import io
import json
import os
import pickle
import resource
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from file_helpers import SCALE, floats, npy_bytes, npy_with_header, refused, safetensors_bytes

NPY = npy_bytes(floats(100))
RECORD = {"qtool": 1, "dtype": "uint8", "shape": [2, 3], "axis": 0}
RECORD["parameters"] = {"scale": "float32"}


class Trap:
    """Unpickling this makes a folder, which the test would notice."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def little_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))


def claiming(shape):
    return npy_with_header(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}")


def recorded(scale=(1, 2), **changes):
    record = json.dumps(RECORD | changes).encode()
    return npy_bytes(np.zeros((2, 3), np.uint8), record, np.float32(scale))


def zipped(members, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def tensor(begin, end, shape=(2,)):
    return {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}


def hdf5(name):
    stream = io.BytesIO()
    with h5py.File(stream, "w") as file:
        file[name] = floats(1000)
    return stream.getvalue()


LONG = npy_bytes(floats(100_000))
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
BAD = {
    "empty.npy": (b"", "is empty"),
    "short header.npy": (NPY[:40], "truncated"),
    "short data.npy": (NPY[:-1], "truncated"),
    "huge promise.npy": (claiming((1 << 50,)), "truncated"),
    "beyond size.npy": (claiming((1 << 40, 1 << 40, 0)), "2^56"),
    "beyond rank.npy": (claiming((1,) * 33), "limit is 32"),
    "beyond header.npy": (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "limit is 65,536"),
    "negative.npy": (claiming((-1,)), "not a shape"),
    "nested.npy": (claiming("(" * 5000 + ")" * 5000), "damaged"),
    "code.npy": (claiming("__import__('os').mkdir('ran')"), "damaged"),
    "future.npy": (b"\x93NUMPY\x04" + NPY[7:], "version 4"),
    "objects.npy": (npy_bytes(np.array([Trap()])), "pickled"),
    "complex.npy": (npy_bytes(np.array([1j])), "complex"),
    "words.npy": (npy_bytes(np.array(["a"])), "text"),
    "fields.npy": (npy_bytes(np.zeros(2, "i4,f4")), "structured"),
    "newer.npy": (recorded(qtool=2), "upgrade qtool"),
    "short record.npy": (recorded()[:150], "truncated"),
    "short scales.npy": (recorded()[:-1], "truncated"),
    "few scales.npy": (recorded(scale=[1]), "shape (1,), not (2,)"),
    "stale shape.npy": (recorded(shape=[3, 2]), "(3, 2)"),
    "stale type.npy": (recorded(dtype="int8"), "int8"),
    "bad axis.npy": (recorded(axis=2), "axis 2"),
    "NaN scale.npy": (recorded(scale=[1, np.nan]), "scale"),
    "objects.npz": (zipped({"w.npy": NPY, "o.npy": npy_bytes(np.array([Trap()]))}), "pickled"),
    "only text.npz": (zipped({"w.npy": npy_bytes(np.array(["a"]))}), "text"),
    "twice.npz": (zipped({"w.npy": NPY, "w": NPY}), "same name"),
    "bzip2.npz": (zipped({"w.npy": NPY}, zipfile.ZIP_BZIP2), "never uses"),
    "short.npz": (zipped({"w.npy": NPY})[:-30], "truncated"),
    "short member.npz": (zipped({"w.npy": NPY[:-4]}), "truncated"),
    "checksum.npz": (zipped({"w.npy": LONG}).replace(LONG[-8:], bytes(8)), "CRC"),
    "short.h5": (hdf5("w")[:-100], "truncated"),
    "deep.h5": (hdf5("g/" * 101 + "w"), "limit is 100"),
    "short.safetensors": (safetensors_bytes({"w": tensor(0, 8)}, bytes(7)), "truncated"),
    "long.safetensors": (safetensors_bytes({"w": tensor(0, 8)}, bytes(9)), "follow its last"),
    "overlap.safetensors": (
        safetensors_bytes({"a": tensor(0, 8), "b": tensor(4, 12)}, bytes(12)),
        "'a' and 'b' overlap",
    ),
    "gap.safetensors": (safetensors_bytes({"w": tensor(4, 12)}, bytes(12)), "no tensor"),
    "size.safetensors": (safetensors_bytes({"w": tensor(0, 8, [3])}, bytes(8)), "12 bytes"),
    "twice.safetensors": (safetensors_bytes('{"w": 1, "w": 2}'), "occurs twice"),
    "nested.safetensors": (safetensors_bytes('{"w":' + "[" * 200_000), "nested too deeply"),
    "beyond header.safetensors": (b"\xff" * 16, "limit is 100,000,000"),
    "pointer.safetensors": (LFS, "git lfs pull"),
    "pointer.bin": (LFS, "git lfs pull"),
    "model.pt": (zipped({"model/data.pkl": pickle.dumps(Trap())}), "save_file"),
    "pytorch_model.bin": (pickle.dumps(Trap(), 2), "save_file"),
    "page.html": (b"<!doctype html>", "a web page"),
    "noise.dat": (b"\0\1\2\3", "--input-dtype"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file(run, name):
    contents, words = BAD[name]
    Path(name).write_bytes(contents)
    result = run("quantize", Path(name), *SCALE, status=2)
    assert os.listdir() == [name] and not result.stdout
    message = result.stderr
    assert name in message and words in message.replace(name, "") and len(message) < 400


def test_the_file_that_the_bad_records_are_made_from_is_good(qtool_command):
    assert qtool_command("dequantize", "-", input=recorded()).stdout == npy_bytes(
        np.zeros((2, 3), "f4")
    )


@pytest.mark.parametrize(
    "name", ["short header.npy", "short data.npy", "huge promise.npy", "short scales.npy"]
)
@pytest.mark.parametrize("options", [SCALE, ()], ids=["streamed", "spooled"])
def test_a_truncated_stream(qtool_command, name, options):
    command = ("quantize", "-", *options, "--threads", 2, "-o", "out.npy")
    message = refused(qtool_command, *command, input=BAD[name][0], preexec_fn=little_memory)
    assert "standard input is truncated" in message


def test_too_many_tensors(qtool_command):
    Path("in.safetensors").write_bytes(safetensors_bytes(dict.fromkeys(range(1_000_001), 0)))
    assert "limit is 1,000,000" in refused(qtool_command, "quantize", "in.safetensors")


FOREIGN = {
    "x.tsv": ("1\t2\n".encode("utf-16"), "is text"),
    "x.json": (b'{"w": [1, 2]}', "JSON"),
    "x.onnx": (b"\x08\x0a\x12\x07pytorch\x1a\x03\0", "ONNX"),
    "x.ggml": (b"tjgg\3\0\0\0", "GGML"),
    "x.tflite": (b"\x1c\0\0\0TFL3\0\0\0\0", "TFLite"),
    "x.npy.gz": (gzip.compress(NPY), "gzip"),
    "x.png": (b"\x89PNG\r\n\x1a\n", "PNG"),
    "x.jpg": (b"\xff\xd8\xff\xe0\0\x10JFIF\0\0", "JPEG"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_file_of_another_kind_is_named_and_never_read_as_raw(run, name):
    contents, words = FOREIGN[name]
    for path in (name, "download", "download.safetensors"):
        Path(path).write_bytes(contents)
        message = run("quantize", path, status=2).stderr
        assert words in message and "--input-dtype" not in message
    assert words in run("cast --dtype f32 --input-dtype u8", name, status=2).stderr


@pytest.mark.parametrize("name", ["dump", "dump.bin", "dump.dat", "dump.png"])
def test_raw_values_may_look_like_text(run, name):
    Path(name).write_bytes(b"ABCD")
    run("cast --dtype i32 --input-dtype u8 -o out.npy", name)
    assert np.load("out.npy").tolist() == [65, 66, 67, 68]
    assert ("--input-dtype" in run("inspect", name, status=2).stderr) == (name == "dump.bin")


def test_a_file_that_is_not_there(qtool_command):
    assert "in.npy: No such file" in refused(qtool_command, "quantize", "in.npy")
