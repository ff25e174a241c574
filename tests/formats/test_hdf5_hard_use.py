"""Full disks, signals and awkward chunks, for HDF5 and the other arrays that are staged."""

import os
import resource
import signal
import subprocess
import sys
import time
import zlib

import h5py
import numpy as np
import pytest
from conftest import COMMAND
from file_helpers import SCALE, codes, floats, refused, same
from hypothesis import given
from hypothesis import strategies as st

from qtool.arrays import Memory
from qtool.storage import staging
from qtool.storage.disk import File
from qtool.types.table import FLOAT32


def limited(kib):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (kib << 10, kib << 10))


@pytest.mark.parametrize("kib", [82, 88])
@pytest.mark.parametrize("storage", [{"compression": "gzip"}, {"chunks": (64, 8)}], ids=str)
def test_a_disk_that_fills_while_chunks_are_written(qtool_command, storage, kib):
    with h5py.File("in.h5", "w") as file:
        for i in range(20):
            file.create_dataset(f"w{i}", data=floats(64, 64, seed=i), **storage)
            file[f"w{i}"].attrs["note"] = "x" * 500

    message = refused(qtool_command, "quantize", "in.h5", preexec_fn=limited(kib))
    assert message.endswith("in.quantized.h5: File too large")


def test_a_disk_that_fills_while_text_is_written(qtool_command):
    with h5py.File("in.h5", "w") as file:
        file["w"] = floats(4)
        file.create_dataset("text", (3000,), h5py.string_dtype(), fillvalue="?")
    message = refused(qtool_command, "quantize", "in.h5", preexec_fn=limited(20))
    assert message.endswith("in.quantized.h5: File too large")


# Makes each write to a file slow, sends a signal during the fifth, and prints a dot for each.
SLOW = """
import itertools, os, sys, time
from qtool.__main__ import main
from qtool.storage import disk, staging

staging.BOX_BYTES, number = 1 << 12, int(sys.argv.pop())
write, count = disk.File.write, itertools.count(1)

def slow(*arguments):
    os.write(1, b".")
    if next(count) == 5:
        os.kill(os.getpid(), number)
    time.sleep(0.02)
    write(*arguments)

disk.File.write = slow
main()
"""


@pytest.mark.parametrize(("name", "number"), [("in.h5", signal.SIGINT), ("in.npy", signal.SIGTERM)])
def test_a_signal_does_not_wait_for_the_decoding(folder, name, number):
    x = floats(2, 1 << 19)  # its first row needs every one of 1,024 tiles
    np.save("in.npy", np.asfortranarray(x))
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", data=x, chunks=(2, 512))
    arguments = ["quantize", name, *SCALE, "--threads", "4", str(number.value)]
    done = subprocess.run([sys.executable, "-c", SLOW, *arguments], capture_output=True)
    assert (done.returncode, done.stderr) == (128 + number, b"")
    assert len(done.stdout) < 60
    assert sorted(os.listdir()) == ["in.h5", "in.npy"]


def test_a_signal_while_chunks_are_compressed(folder):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", (16, 1 << 20), "f4", chunks=(1, 1 << 20), compression="gzip")
        noise = zlib.compress((floats(1 << 20) / 20).tobytes(), 0)
        for row in range(16):
            file["w"].id.write_direct_chunk((row, 0), noise)
    with subprocess.Popen([COMMAND, "quantize", "in.h5", *SCALE], stderr=subprocess.PIPE) as run:
        while not any(path.stat().st_size > 100_000 for path in folder.glob(".qtool-*")):
            assert run.poll() is None
            time.sleep(0.01)
        run.terminate()
        assert (run.stderr.read(), run.wait()) == (b"", 128 + signal.SIGTERM)
    assert os.listdir() == ["in.h5"]


def test_no_call_to_hdf5_takes_very_many_chunks(run, monkeypatch):
    """It takes some KiB for each."""
    x, boxes, empty_box = floats(5000, 3), [], staging.empty_box
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", data=x, chunks=(1, 3))
    monkeypatch.setattr(staging, "empty_box", lambda *a: boxes.append(a[1]) or empty_box(*a))
    run("quantize in.h5", *SCALE)
    assert max(rows.stop - rows.start for rows, _ in boxes) == 1024
    with h5py.File("in.quantized.h5") as file:
        same(file["w"][...], codes(x))


def test_long_columns_are_not_spooled_row_by_row(run, monkeypatch):
    x, writes, write = floats(1 << 20, 3), [], File.write
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", data=x, chunks=(len(x), 1))
    monkeypatch.setattr(File, "write", lambda *a: writes.append(a[1]) or write(*a))
    run("quantize in.h5", *SCALE)
    assert len(writes) < 1000
    with h5py.File("in.quantized.h5") as file:
        same(file["w"][...], codes(x))


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.integers(1, 60), st.data())
def test_tiles_of_any_shape_are_written_in_steps_of_any_size(shape, step, data):
    x, extents = floats(*shape), tuple(data.draw(st.integers(1, n)) for n in shape)
    stored = Memory(FLOAT32, x.shape)
    tiled = staging.Tiled(stored, extents)
    for start in range(0, x.size, step):
        tiled.write(start, x.reshape(-1)[start : start + step])
    same(stored.data, np.concatenate([x[box].ravel() for box in staging.boxes(x.shape, extents)]))
    assert staging.in_c_order(x.shape, extents) == np.array_equal(stored.data, x.ravel())
