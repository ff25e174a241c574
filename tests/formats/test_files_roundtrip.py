"""Every format gives back what it was given, and files of format version 1 stay readable."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
from conftest import DATA
from file_helpers import floats, read_all, same, write_all
from hypothesis import given
from hypothesis import strategies as st

from qtool.arrays import Entry, Memory
from qtool.storage import staging
from qtool.types.grid import Granularity
from qtool.types.table import (
    BFLOAT16,
    E4M3,
    E8M0,
    ELEMENT_TYPES,
    FLOAT32,
    INT4,
    INT8,
    INT32,
    MXFP4,
    NVFP4,
)

OUTPUTS = ["out.npy", "out.npz", "out.h5", "out.safetensors", "out/"]
VALUES = np.arange(15).reshape(3, 5) % 2


def entry(dtype, granularity=None, shape=(3, 5), **parameters):
    parts = {role: Memory.of(*part) for role, part in parameters.items()}
    values = Memory.of(np.resize(VALUES, shape), dtype)
    return Entry("data", values, granularity or Granularity(), parts)


ENTRIES = [
    *(entry(dtype, shape=shape) for dtype in ELEMENT_TYPES for shape in [(3, 5), (), (0, 2)]),
    entry(INT8, scale=(0.5, BFLOAT16), offset=(-3, INT8)),
    entry(INT4, Granularity(0), scale=([1, 2, 4], FLOAT32), offset=([1, 0, -8], INT8)),
    entry(E4M3, Granularity(None, (2, 4)), scale=([[1, 2], [4, 8]], FLOAT32)),
    entry(MXFP4, Granularity(None, 32, 1), scale=([[1], [2], [4]], E8M0)),
    entry(NVFP4, Granularity(None, 16, 0), scale=([[2] * 5], E4M3), global_scale=(3, FLOAT32)),
    entry(INT32, a_scale=(2, FLOAT32), b_scale=([1, 2, 3, 4, 5], FLOAT32)),
]


@pytest.mark.parametrize("output", OUTPUTS)
def test_every_type_and_granularity(folder, output):
    for number, written in enumerate(ENTRIES):
        write_all(f"{number}{output}", [written], step=4)
        dtype, granularity, values, parameters = read_all(f"{number}{output}")["data"]
        assert (dtype, granularity) == (written.values.dtype.name, written.granularity)
        same(values, written.values.values())
        assert parameters.keys() == written.parameters.keys()
        for role, part in written.parameters.items():
            same(parameters[role], part.values())


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(4, 400), st.data())
def test_any_shape_in_boxes_of_any_size(tmp_path_factory, shape, box_bytes, data):
    x, folder = floats(*shape), tmp_path_factory.mktemp("boxes")
    np.save(folder / "f.npy", np.asfortranarray(x))
    with h5py.File(folder / "c.h5", "w") as file:
        chunks = tuple(data.draw(st.integers(1, n)) for n in shape)
        file.create_dataset("data", data=x, chunks=chunks, compression="gzip")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "BOX_BYTES", box_bytes)
        patch.setattr(staging, "SMALL_BYTES", 0)
        for name in ("f.npy", "c.h5"):
            same(read_all(folder / name, step=5)["data"][2], x)


def test_each_stored_chunk_is_decoded_once(folder, monkeypatch):
    x, touched, empty_box = floats(300, 200), np.zeros((3, 29), int), staging.empty_box
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("data", data=x, chunks=(128, 7), compression="gzip")

    def counting(dtype, box):
        rows, columns = (
            slice(s.start // n, -(-s.stop // n)) for s, n in zip(box, (128, 7), strict=True)
        )
        touched[rows, columns] += 1
        return empty_box(dtype, box)

    monkeypatch.setattr(staging, "BOX_BYTES", 10_000)
    monkeypatch.setattr(staging, "empty_box", counting)
    same(read_all("in.h5", step=1000)["data"][2], x)
    assert (touched == 1).all()


@pytest.mark.parametrize(
    "name", ["q.npy", "q.npz", "q.h5", "q.safetensors", "folder", "q.bin", "q.h", "q.hex", "q.csv"]
)
def test_files_of_format_version_1(qtool_command, name):
    given = ("--axis", 0, "--scale", "0.5,2,0.25", "--offset", "0,1,-2")
    raw = ("--input-dtype", "int4", "--shape", "3,3", *given)
    options = {"q.bin": raw, "q.hex": given, "q.csv": given}.get(name, ())
    path = DATA / "format-1" / name
    qtool_command("dequantize", path, *options, "-o", "out.npy")
    same(np.load("out.npy"), np.float32([[-4, 0.5, 3.5], [-6, 0, 12], [0.25, -1.5, 2]]))


def test_a_npy_run_imports_no_other_format(folder):
    np.save("in.npy", floats(4))
    command = [sys.executable, "-v", "-m", "qtool", "quantize", "in.npy"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "import 'qtool.formats.npy'" in log
    for module in (
        "h5py",
        "qtool.formats.npz",
        "qtool.formats.safetensors",
        "qtool.formats.folder",
    ):
        assert f"import '{module}'" not in log
