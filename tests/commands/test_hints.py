"""An error's hint leads to a run that works, and not to another error."""

import h5py
import ml_dtypes
import numpy as np
import pytest
from file_helpers import checkpoint, floats, refusal

GEMM = "requantize-gemm a.npy b.npy"
STAGE = "--a-scale 1 --b-scale 1 --scale 8"
# A command, the words of its error, and the commands that do what they say.
HINTS = [
    ("quantize two.npz -o o.npy", "FILE:NAME", ["quantize two.npz:a -o o.npy"]),
    ("quantize two.npz -o o.npy", "--tensor", ["quantize two.npz --tensor a -o o.npy"]),
    ("quantize two.npz -o o.npy", "write a .npz", ["quantize two.npz -o o.npz"]),
    ("quantize x.npy -o x.npy", "--force", ["quantize x.npy -o x.npy --force"]),
    ("quantize x.npy o.npy", "with -o", ["quantize x.npy -o o.npy"]),
    (
        "quantize x.npy --json -o -",
        "use --report FILE",
        ["quantize x.npy --report r.json -o o.npy"],
    ),
    ("quantize x.npy --scale two.npz", "FILE:NAME", ["quantize x.npy --scale two.npz:s"]),
    ("quantize inf.npy", "with --scale", ["quantize inf.npy --scale 1"]),
    ("quantize clash.npz --axis 0", "--skip", ["quantize clash.npz --axis 0 --skip w"]),
    ("quantize clash.h5", "--skip", ["quantize clash.h5 --skip w"]),
    ("quantize link.h5", "--follow-external", ["quantize link.h5 --follow-external"]),
    (
        "quantize x.npy --axis 0 --block-size 2",
        "--block-axis",
        ["quantize x.npy --block-axis 0 --block-size 2"],
    ),
    (
        "quantize x.npy --dtype q4_k",
        "int4 with --block-size",
        ["quantize x.npy --dtype int4 --block-size 32"],
    ),
    (
        "quantize x.bin",
        "--input-dtype and --shape",
        ["quantize x.bin --input-dtype float32 --shape 4,6"],
    ),
    (
        "cast f8.npy --dtype f32",
        "--input-dtype float8_e4m3fn",
        ["cast f8.npy --dtype f32 --input-dtype float8_e4m3fn"],
    ),
    (
        "cast x.npy --dtype uint2 --overflow error",
        "--overflow saturate",
        ["cast x.npy --dtype uint2 --overflow saturate"],
    ),
    (
        "quantize x.npy --scale s.bin",
        "a .npy with qtool cast",
        [
            "cast s.bin --input-dtype f32 --shape 1 --dtype f32 -o s.npy",
            "quantize x.npy --scale s.npy",
        ],
    ),
    (GEMM, "needs --multiplier", [f"{GEMM} --multiplier 0.125"]),
    (GEMM, "the output's --scale", [f"{GEMM} {STAGE}"]),
    (f"{GEMM} --dtype int64", "use --dtype int32", [f"{GEMM} --dtype int32"]),
    (
        "requantize-gemm x.npy b.npy --multiplier 1",
        "or quantize",
        ["quantize x.npy -o q.npy", "requantize-gemm q.npy b.npy --multiplier 1"],
    ),
]


@pytest.fixture
def inputs(folder):
    x = floats(4, 6)
    np.save("x.npy", x)
    x.tofile("x.bin")
    np.float32([0.5]).tofile("s.bin")
    np.save("inf.npy", np.float32([1, np.inf]))
    np.save("f8.npy", x.astype(ml_dtypes.float8_e4m3fn))
    np.save("a.npy", x.astype(np.int8))
    np.save("b.npy", x.T.astype(np.int8))
    np.savez("two.npz", a=x, b=x, s=np.float32(0.5))
    np.savez("clash.npz", **{"w": x, "w.scale": np.arange(3), "v": x})
    with h5py.File("clash.h5", "w") as file:
        file["w"], file["v"] = x, x
        file["w"].attrs["scale"] = "linear"
    with h5py.File("link.h5", "w") as file:
        file["v"] = h5py.ExternalLink("clash.h5", "v")


@pytest.mark.parametrize("command, hint, followed", HINTS)
def test_following_a_hint_works(run, inputs, command, hint, followed):
    assert hint in refusal(run, command)
    for step in followed:
        run(step)


def test_an_earlier_output_folder_is_replaced_as_its_hint_says(run):
    checkpoint("m")
    run("cast m --dtype f16 -o out")
    assert "replace it with --force" in refusal(run, "cast m --dtype bf16 -o out")
    run("cast m --dtype bf16 -o out --force")
