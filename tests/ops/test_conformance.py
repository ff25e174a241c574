"""Outputs recorded from the real runtimes, whose versions are under "systems" in the JSON."""

import json

import numpy as np
import pytest
from conftest import DATA, assert_same, many_programs

CASES = json.loads((DATA / "conformance.json").read_text())["cases"]


@pytest.fixture(scope="module")
def arrays():
    return dict(np.load(DATA / "conformance.npz"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
@many_programs
def test_recorded(case, arrays, device, run):
    for name, key in case["inputs"].items():
        np.save(f"{name}.npy", arrays[key])
    args = [f"{word[1:]}.npy" if word.startswith("@") else word for word in case["args"]]
    run(*args, "--device", device, "-o out.npy -q")
    assert_same(np.load("out.npy"), arrays[case["expected"]])
