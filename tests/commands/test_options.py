"""Options as people type them, and the one message for each that cannot work."""

import json
import shlex

import numpy as np
import pytest
from conftest import assert_same

import qtool

X = np.float32([[-1, 0.3, 0.5], [1, 0.02, -0.7]])


@pytest.fixture(autouse=True)
def inputs(folder):
    np.save("x.npy", X)
    np.save("acc.npy", np.ones((2, 3), np.int32))
    np.save("codes.npy", np.ones((2, 3), np.int8))
    np.save("two.npy", np.int32([1, 2]))
    np.savez("scales.npz", s=np.float64([0.1, 0.2, 0.3]), z=np.int64([1, 2, 3]))


@pytest.mark.parametrize(
    "typed, meant",
    [
        ("--dtype i8 --scale 0.1 --offset -7", {"dtype": "int8", "scale": 0.1, "offset": -7}),
        ("--scale 1/255 --zero-point 3", {"scale": 1 / 255, "offset": 3}),
        ("--scale 1e-3 --dtype QSymmS16", {"scale": 0.001, "dtype": "int16"}),
        (
            "--scale '0.1, 0.2,0.3 ' --axis -1 --offset 9",
            {"scale": [0.1, 0.2, 0.3], "axis": 1, "offset": [9] * 3},
        ),
        (
            "--scale '[0.1 0.2]' --axis 0 --offset -1,-2 --dtype INT8",
            {"scale": [0.1, 0.2], "axis": 0, "offset": [-1, -2], "dtype": "int8"},
        ),
        (
            "--scale scales.npz:s --offset scales.npz:z --axis 1",
            {"scale": [0.1, 0.2, 0.3], "axis": 1, "offset": [1, 2, 3]},
        ),
        ("--dtype QAsymmU8 -d CPU", {}),
        ("--dtype fp8 --block-size 2X2", {"dtype": "float8_e4m3fn", "block_size": (2, 2)}),
    ],
)
def test_accepted(typed, meant, qtool_command):
    qtool_command("quantize", "x.npy", *shlex.split(typed))
    got, want = qtool.load("x.quantized.npy"), qtool.quantize(X, **meant)
    assert_same(got, want)
    assert_same(qtool.dequantize(got), qtool.dequantize(want))


REFUSED = {
    "quantize x.npy --scale 0,5": "read as a list of 2 values, 0 and 5",
    "quantize x.npy --scale 0,5 --axis 0": "read as a list of 2 values, 0 and 5",
    "quantize x.npy --scale 0": "--scale must be positive and finite as a float32, and it is 0",
    "quantize x.npy --scale -1": "it is -1",
    "quantize x.npy --scale nan": "it is nan",
    "quantize x.npy --scale inf": "it is inf",
    "quantize x.npy --scale 1e-50": "it is 1e-50",
    "quantize x.npy --scale 1e9 --scale-dtype f16": "as a float16",
    "quantize x.npy --scale 1,-2,3 --axis 1": "[1] is -2",
    "quantize x.npy --scale half": "no number, list of numbers or file",
    "quantize x.npy --scale 1 --offset 256": "from 0 to 255 here, and it is 256",
    "quantize x.npy --scale 1 --offset 1.5": "whole number",
    "quantize x.npy --scale 1 --offset 1 --dtype qsymm8": "--offset must be 0",
    "quantize x.npy --scale 1 --offset 1 --dtype fp8": "--offset must be 0",
    "quantize x.npy --scale 1,2,3,4 --axis 1": "has 4 values, but 3 are needed",
    "quantize x.npy --offset 1": "--offset needs --scale",
    "quantize x.npy --dtype int32": "int32 needs --scale",
    "quantize x.npy --dtype float32": "choose from int2, uint2, int4",
    "quantize x.npy --axis 2": "out of range for the shape (2, 3)",
    "quantize x.npy --axis 0 --block-size 2": "exclude each other",
    "quantize x.npy --block-size 0": "1 or more",
    "quantize x.npy --dtype mxfp4 --block-size 16": "one per 32 values",
    "quantize x.npy --calibrate percentile --axis 0": "per tensor only",
    "quantize x.npy --calibrate mse --scale 1": "excludes --scale",
    "quantize x.npy --dtype int4 --match tflite": "these do: onnxruntime",
    "quantize x.npy --match gemmlowp": "defines no quantize; these do: armnn",
    "quantize x.npy --match tf": "knows no runtime 'tf'",
    "quantize x.npy --axis 0 --bare": "without the 2 scales",
    "quantize x.npy --axis 0 -o out.bin": "without the 2 scales",
    "quantize x.npy --threads 0": "--threads must be 1 or more",
    "quantize x.npy -d tpu": "no device 'tpu'",
    "quantize x.npy -o - --json": "cannot share standard output",
    "quantize x.npy --report x.npy": "would replace an input",
    "quantize codes.npy": "give --input-scale",
    "quantize scales.npz --tensor 'w*'": "matches none of 's', 'z'",
    "dequantize codes.npy": "give --scale",
    "dequantize x.npy --scale 1": "not a quantized type",
    "cast x.npy --dtype uint8 --overflow error": "-1.0 at [0, 0] does not fit uint8",
    "requantize-gemm acc.npy": "needs --multiplier",
    "requantize-gemm x.npy --multiplier 1": "must be int32",
    "requantize-gemm acc.npy --multiplier 1 --min 9 --max 3": "--min 9 is above --max 3",
    "requantize-gemm acc.npy --multiplier 1 --bias two.npy": "2 values, but there are 3 columns",
    "requantize-gemm acc.npy --multiplier 5 --shift 32": "from -30 to 31",
    "requantize-gemm acc.npy --multiplier 1518500250": "needs its --shift",
    "requantize-gemm acc.npy --multiplier 5 --shift 1 --match onnx": "no fixed-point stage",
    "requantize-gemm acc.npy --multiplier 1 --match torch": "no output stage",
    "requantize-gemm acc.npy --multiplier 1 --output-3d-depth 3": "must divide M",
    "requantize-gemm codes.npy codes.npy --multiplier 1": "--transpose-b",
}


@pytest.mark.parametrize("command", REFUSED)
def test_refused(command, qtool_command, folder):
    before = sorted(folder.iterdir())
    done = qtool_command(*shlex.split(command), status=2)
    (line,) = done.stderr.decode().splitlines()
    assert line.startswith("error: ") and REFUSED[command] in line
    printed = {"error": line.removeprefix("error: ")} if "--json" in command else None
    assert json.loads(done.stdout or b"null") == printed
    assert sorted(folder.iterdir()) == before


def test_given_parameters_override_stored_ones_with_a_warning(run):
    run("quantize x.npy --scale 0.5 --offset 9 -o q.npy")
    assert "warning" not in run("dequantize q.npy --scale 0.5").stderr
    assert "--scale overrides a different stored scale" in run("dequantize q.npy --scale 2").stderr
    assert_same(np.load("q.dequantized.npy"), np.rint(X * 2) * 2 + 0)
    assert "drops the scale and offset" in run("cast q.npy --dtype int8").stderr


def test_the_device_comes_from_the_environment(report, monkeypatch):
    monkeypatch.setenv("QTOOL_DEVICE", "cpu-ref")
    assert report("cast x.npy --dtype f16")["device"] == "cpu-ref"
    assert report("cast x.npy --dtype f16 -d cpu-vectorized")["device"] == "cpu-vectorised"


def test_a_named_device_never_falls_back(qtool_command):
    assert b"cl:99" in qtool_command("quantize", "x.npy", "-d", "cl:99", status=3).stderr


def test_version_and_completion(qtool_command):
    assert qtool_command("--version").stdout.decode() == f"qtool {qtool.__version__}\n"
    env = {
        "_QTOOL_COMPLETE": "bash_complete",
        "COMP_WORDS": "qtool quantize --match tf",
        "COMP_CWORD": "3",
    }
    offered = qtool_command(env=env).stdout.split()
    assert offered == [b"plain,tflite", b"plain,tflite-2026.09", b"plain,tflite-single"]


@pytest.mark.parametrize(
    "command, named",
    [
        ("quantize x.npy --scale 1 --scale 2", "--scale"),
        ("quantize x.npy --scale 1 --offset 1 --zero-point=2", "--offset/--zero-point"),
        ("cast x.npy --dtype int8 -o a.npy --output b.npy", "-o/--output"),
        ("compare x.npy x.npy --atol 1 --atol 0", "--atol"),
    ],
)
def test_an_option_of_one_value_is_refused_twice(run, command, named):
    np.save("x.npy", np.float32([1, 2]))
    assert f"{named} takes one value, and is given 2" in run(command, status=2).stderr
