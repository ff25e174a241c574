"""Damaged headers give an error or a readable tensor, and never a crash.

QTOOL_FUZZ_ROUNDS=100000 makes this a long run.
"""

import os
import random
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
from file_helpers import checkpoint, floats, read_all, write_all

from qtool.arrays import Entry, Memory
from qtool.errors import InputError
from qtool.types.grid import Granularity
from qtool.types.table import BFLOAT16, INT4, INT8

ROUNDS = int(os.environ.get("QTOOL_FUZZ_ROUNDS", 1000))
TOKENS = (
    b"0 1 -1 2 7 1.5 1e999 NaN 4294967296 9223372036854775808 null true True None [] {} () [[]] "
    b'[1,2] [0,0] (0,) "" "x" "\\ud800" "\\u0000" "F4" "BF16" "U8" "nvfp4" "mxfp8" "bool" "scale" '
    b"\"block_size\" \"global_scale\" \"__metadata__\" '>f8' '|O' '<V2' '|b1' '<f3' '|S0' '<U9'"
).split()
VALUE = re.compile(rb"\"[\w.-]*\"|'[<>|]\w+'|\d+|False|\[[\d, ]*\]|\([\d, ]*\)")


def damaged(data, rng):
    """`data` with a value swapped for another, bytes changed or removed, or its end cut off."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, kind = rng.randrange(len(data) + 1), rng.random()
        if kind < 0.55 and (values := list(VALUE.finditer(data))):
            value = rng.choice(values)
            token = rng.choice(TOKENS).ljust(len(value[0]))
            rest = data[value.end() :].replace(b" " * (len(token) - len(value[0])), b"", 1)
            data = data[: value.start()] + token + rest
        elif kind < 0.9:
            new = rng.choice([rng.randbytes(1), b"\0", b"\xff", b"\xff" * 4])
            data = data[:at] + new + data[at + len(new) :]
        else:
            data = data[:at] + data[at + rng.choice([1, 8, len(data)]) :]
    return data


def example(name):
    parameters = {"scale": Memory.of([[1, 2]] * 3, BFLOAT16), "offset": Memory.of(1, INT8)}
    values = Memory.of(np.arange(15).reshape(3, 5) - 8, INT4)
    write_all(name, [Entry("w", values, Granularity(None, 4, 1), parameters)])
    return Path(name).read_bytes()


def survives(spec, write, read=read_all):
    rng, errors = random.Random(0), 0
    for _ in range(ROUNDS):
        write(rng)
        try:
            read(spec)
        except InputError as error:
            assert str(error).isprintable()
            errors += 1
    assert ROUNDS / 4 < errors < ROUNDS  # the damage is neither harmless nor always fatal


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
