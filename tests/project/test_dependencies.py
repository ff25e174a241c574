"""The main job through each library that qtool needs. `make test-oldest` runs it on the oldest."""

from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from conftest import DATA, require_device

import qtool
from qtool.ops.factor import factorize

VALUES, CODES = np.float32([[0, 0.25], [0.75, 200]]), [[1, 1], [3, 255]]
MAIN_JOB = "quantize in.npy --scale 0.5 --offset 1"


@pytest.fixture(autouse=True)
def input_file(folder):
    np.save("in.npy", VALUES)


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors", "h5", "bin"])
def test_the_main_job_in_each_format(run, device, suffix):
    run(MAIN_JOB, f"-d {device} -o codes.{suffix}")
    raw = "--input-dtype uint8 --shape 2,2 --scale 0.5 --offset 1" if suffix == "bin" else ""
    run(f"dequantize codes.{suffix} {raw} -d {device} -o back.npy")
    assert np.load("back.npy").tolist() == [[0, 0], [1, 127]]


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_main_job_on_each_opencl_driver(report):
    require_device("cl")
    listed = report("devices")["devices"]
    working = [one["selector"] for one in listed if one["name"] == "cl" and one["available"]]
    assert working
    for selector in working:
        codes = qtool.quantize(VALUES, scale=0.5, offset=1, device=selector)
        assert codes.data.tolist() == CODES


@pytest.mark.parametrize("experts", [1, 12])
def test_blas_has_one_thread_during_gptq_and_its_own_number_afterwards(experts, monkeypatch):
    blas, during = threadpoolctl.ThreadpoolController().select(user_api="blas"), []
    if not blas.info():
        pytest.skip("NumPy's BLAS has no setting for its threads")

    def threads():
        return {library["num_threads"] for library in blas.info()}

    def watched(*arguments):
        during.append(threads())
        return factorize(*arguments)

    weights, products = np.ones((experts, 4, 64)), np.tile(np.eye(64), (experts, 1, 1))
    options = {"dtype": "int8", "block_size": 32, "calibrate": "gptq", "threads": 3}
    monkeypatch.setattr("qtool.run.calibrated.factorize", watched)
    with blas.limit(limits=2):
        qtool.quantize(weights, products=products, **options)
        assert (during, threads()) == ([{1}] * experts, {2})


def test_tables_help_and_errors(run):
    assert "float32" in run("inspect in.npy").stdout
    assert "cpu-vectorised" in run("devices").stdout
    assert "--scale" in run("quantize --help").stdout
    assert "--scale" in run("quantize in.npy --scael 1", status=2).stderr


def test_a_plot(run):
    run(MAIN_JOB, "-o codes.npz")
    run("compare in.npy codes.npz --plot errors.png", status=1)
    assert Path("errors.png").read_bytes().startswith(b"\x89PNG")


def test_a_tflite_model(run):
    """The model is `tflite_models.small_resnet`, and the scores are TFLite Micro's."""
    model = DATA / "small.tflite"
    np.save("in.npy", np.arange(192).astype(np.int8))
    assert "003_add" in run("inspect", model).stdout
    run("trace", model, "in.npy -o scores.npy")
    assert np.load("scores.npy").tolist() == [
        [-128, -128, -128, -128, -128, 127, -128, -128, -128, -128]
    ]
