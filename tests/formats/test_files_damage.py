"""Damaged headers give an error or a readable tensor, and never a crash."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from damage import damaged, survives
from file_helpers import checkpoint, floats, write_all

from qtool.arrays import Entry, Memory
from qtool.types.grid import Granularity
from qtool.types.table import BFLOAT16, INT4, INT8


def example(name):
    parameters = {"scale": Memory.of([[1, 2]] * 3, BFLOAT16), "offset": Memory.of(1, INT8)}
    values = Memory.of(np.arange(15).reshape(3, 5) - 8, INT4)
    write_all(name, [Entry("w", values, Granularity(None, 4, 1), parameters)])
    return Path(name).read_bytes()


@pytest.mark.parametrize("name", ["in.npy", "in.npz", "in.safetensors"])
def test_damaged_files(folder, name):
    data = example(name)
    survives(name, lambda rng: Path(name).write_bytes(damaged(data, rng)))


def test_a_damaged_compressed_archive(folder):
    np.savez_compressed("in.npz", w=np.asfortranarray(floats(3, 4)), text="words")
    data = Path("in.npz").read_bytes()
    survives("in.npz", lambda rng: Path("in.npz").write_bytes(damaged(data, rng)))


def test_damaged_members_with_good_checksums(folder):
    example("in.npz")
    with zipfile.ZipFile("in.npz") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def write(rng):
        victim = rng.choice(list(members))
        with zipfile.ZipFile("in.npz", "w") as archive:
            for name, data in members.items():
                archive.writestr(name, damaged(data, rng) if name == victim else data)

    survives("in.npz", write)


def test_a_damaged_safetensors_header_of_the_right_length(folder):
    data = example("in.safetensors")
    end = 8 + int.from_bytes(data[:8], "little")

    def write(rng):
        header = damaged(data[8:end], rng)
        Path("in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data[end:])

    survives("in.safetensors", write)


def test_a_damaged_record_of_the_right_length(folder):
    example("in.npy")
    with open("in.npy", "rb") as file:
        values, record, *parameters = (np.load(file) for _ in range(4))

    def write(rng):
        with open("in.npy", "wb") as file:
            for array in (values, damaged(record.item(), rng), *parameters):
                np.save(file, array)

    survives("in.npy", write)


def test_a_damaged_index(folder):
    checkpoint("model")
    index = Path("model/model.safetensors.index.json")
    data = index.read_bytes()
    survives("model", lambda rng: index.write_bytes(damaged(data, rng)))
