"""Seeded damage to a file's bytes. QTOOL_FUZZ_ROUNDS=100000 makes its tests a long run."""

import os
import random
import re

from file_helpers import read_all

from qtool.errors import InputError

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
