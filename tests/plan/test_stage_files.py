"""requantize-gemm --save-stage, and the probe of vectors as A, B and bias."""

from pathlib import Path

import numpy as np
import pytest

import qtool

STAGE = "requantize-gemm sums.npy --multiplier 0.75,0.001,3 --bias 1,-2,3 --match tflite"
ROWS = [[1610612736, 1099511628, 1610612736], [0, 9, -2], [1, -2, 3]]


@pytest.fixture(autouse=True)
def sums(folder):
    np.save("sums.npy", np.arange(-60, 60, dtype=np.int32).reshape(-1, 3))


@pytest.mark.parametrize("name", ["s.npz", "s.h", "s.safetensors"])
def test_the_saved_stage_gives_the_same_result(name, run):
    run(STAGE, "-o y.npy --save-stage", name)
    saved = qtool.load_all(name)
    assert [saved[part].data.tolist() for part in ("multiplier", "shift", "bias")] == ROWS
    options = (f"--{part} {name}:{part}" for part in saved)
    run("requantize-gemm sums.npy --match tflite --expect y.npy", *options)


@pytest.mark.parametrize("name", ["s.hex", "s.csv", "s.h"])
def test_text_states_the_sign_of_the_shift(name, run):
    run(STAGE, "--save-stage", name)
    assert "a positive shift is to the right" in Path(name).read_text()
    assert name == "s.h" or qtool.load(name).data.tolist() == ROWS


def test_it_is_written_only_on_success_and_over_no_other_file(run, folder):
    for options in ("--save-stage sums.npy --force", "-o y.npy --save-stage y.npy"):
        assert "would replace" in run(STAGE, options, status=2).stderr
    run(STAGE, "--save-stage s.h --dry-run")
    run(STAGE, "--save-stage s.h -o /dev/full", status=2)
    assert [path.name for path in folder.iterdir()] == ["sums.npy"]


@pytest.mark.parametrize(
    "stage, bias, name",
    [("--multiplier 0.25", "", "p.npz"), ("--multiplier 0.0123,0.00007", "--bias 5,-900", "p.hex")],
)
def test_the_operands_multiply_to_the_probe(stage, bias, name, run):
    run("vectors requantize-gemm --dtype int8", stage, bias, "-o probe.npy --operands", name)
    a, b, saved = (f"p.npz:{p}" if name == "p.npz" else f"p.{p}.hex" for p in ("a", "b", "bias"))
    product = qtool.load(a).data.astype(int) @ qtool.load(b).data
    assert product.ravel().tolist() == np.load("probe.npy").ravel().tolist()
    run("requantize-gemm probe.npy --dtype int8", stage, bias, "-o want.bin")
    run("requantize-gemm", a, b, stage, "--bias", saved, "--expect want.bin")
