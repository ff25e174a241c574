"""--expect and vectors: finding the rule behind a dump."""

import numpy as np
import pytest

import qtool
from qtool.ops.runtimes import RUNTIMES

STAGE = "--a-scale 0.021 --b-scale 0.0137 --scale 0.0023016 --offset 3 --dtype int8"
SETTINGS = {
    "tensor": ("quantize", "--scale 0.0371 --offset 131"),
    "power-of-two": ("quantize", "--scale 0.5 --offset 1 --dtype int8"),
    "axis": ("quantize", "--scale 0.1,0.037,3 --offset 1,2,-7 --axis 0 --dtype int8"),
    "codes": ("quantize", "--input-scale 0.05 --input-offset 3 --scale 0.3 --offset 7"),
    "stage": ("requantize-gemm", "--multiplier 0.25 --offset 3 --dtype int8"),
    "scales": ("requantize-gemm", STAGE),
    "columns": ("requantize-gemm", "--multiplier 0.0123,0.00007 --bias 5,-900 --offset 128"),
    "integer": ("requantize-gemm", "--stage integer --multiplier 3 --shift 4 --dtype int8"),
}


def exhaustive(setting):
    """Input that leaves no room for the rules to differ anywhere else."""
    if setting == "codes":
        return np.arange(256, dtype=np.uint8)
    if setting in ("stage", "scales", "integer"):
        return np.arange(-3000, 3000, dtype=np.int32)
    if setting == "columns":
        return np.arange(-1_900_000, 1_900_000, dtype=np.int32).repeat(2).reshape(-1, 2)
    scale = np.float32(
        {"tensor": [0.0371], "power-of-two": [0.5], "axis": [0.1, 0.037, 3]}[setting]
    )
    ties = ((np.arange(-140, 140) + 0.5) * scale[:, None]).astype(np.float32)
    near = ties.view(np.int32)[..., None] + np.arange(-600, 601, dtype=np.int32)
    return near.view(np.float32).reshape(len(scale), -1)


@pytest.mark.parametrize("setting", SETTINGS)
def test_vectors_name_each_runtime_with_only_its_equals(setting, run, report):
    op, parameters = SETTINGS[setting]
    np.save("all.npy", exhaustive(setting))
    groups = report("vectors", op, parameters, "-o probe.npy")["groups"]
    named = [name for name in RUNTIMES if any(name in group for group in groups)]
    assert len(groups) > 1 and len(np.load("probe.npy")) <= 256
    outputs = {}
    for runtime in RUNTIMES:
        run(
            op,
            "all.npy",
            parameters,
            "-o out.npy --match",
            runtime,
            status=0 if runtime in named else 2,
        )
        if runtime in named:
            outputs[runtime] = np.load("out.npy").tobytes()
    run(op, "probe.npy", parameters, "-o default.npy")
    for runtime in named:
        run(op, "probe.npy", parameters, "-o dump.npy --match", runtime)
        differing = int((np.load("dump.npy") != np.load("default.npy")).sum())
        expect = report(
            op, "probe.npy", parameters, "--expect dump.npy", status=int(differing > 0)
        )["expect"]
        assert expect["differing"] == differing
        assert expect["reproduced_by"] == [
            name for name in named if outputs[name] == outputs[runtime]
        ]


def test_vectors_are_deterministic_and_reach_both_ends(run, folder):
    for name in ("a.npy", "b.npy"):
        run("vectors quantize --scale 0.5 --dtype int8 -o", name)
    assert (folder / "a.npy").read_bytes() == (folder / "b.npy").read_bytes()
    x = np.load("a.npy")
    assert x.min() < -65 and x.max() > 65 and x.size % 16 == 0
    assert {0.25, np.nextafter(np.float32(0.25), 1), -0.25} <= set(x)


@pytest.fixture
def ties(folder):
    x = (np.arange(40, dtype=np.float32) + 0.5).reshape(2, 20)
    np.save("x.npy", x)
    return x


def test_a_mismatch_is_explained_and_writes_nothing(ties, run, folder, device):
    np.save("dump.npy", (ties + 0.5).astype(np.uint8))
    text = run("quantize x.npy --scale 1 --expect dump.npy -d", device, status=1).stderr
    assert "in 20 of 40 values, by up to 1" in text
    assert "at [0, 2]: input 2.5, result 2, file 3" in text
    assert "--match armnn, tflite, tflite-single, litert-ref\n" in text
    assert sorted(path.name for path in folder.iterdir()) == ["dump.npy", "x.npy"]
    run("quantize x.npy --scale 1 --expect dump.npy -o kept.npy", status=1)
    assert np.load("kept.npy")[0, 2] == 2


def test_input_that_cannot_tell_points_to_vectors(ties, run):
    np.rint(ties).astype(np.uint8).tofile("dump.bin")
    assert "qtool vectors" in run("quantize x.npy --scale 1 --expect dump.bin").stderr


@pytest.mark.parametrize("column, step, tails", [(16, 1, True), (15, 1, False), (19, 5, False)])
def test_scalar_tails(column, step, tails, ties, run):
    dump = np.rint(ties).astype(np.uint8)
    dump[:, column] += step
    np.save("dump.npy", dump)
    text = run("quantize x.npy --scale 1 --expect dump.npy", status=1).stderr
    assert "no runtime reproduces it; the nearest, off in 2 values: acl-cl" in text
    assert ("acl-neon, acl-neon-20.08 only in the scalar tails" in text) == tails


@pytest.mark.parametrize(
    "dump, message",
    [(np.zeros(40, np.uint8), "wrong shape"), (np.zeros((2, 20), np.int8), "wrong type")],
)
def test_a_wrong_shape_or_type_is_named(dump, message, ties, run):
    np.save("dump.npy", dump)
    assert message in run("quantize x.npy --scale 1 --expect dump.npy", status=1).stderr


def test_a_raw_dump_of_the_wrong_size_is_named(ties, run):
    ties.tofile("dump.bin")
    text = run("quantize x.npy --scale 1 --expect dump.bin", status=1).stderr
    assert "wrong shape or type: it has 160 bytes" in text


def test_every_op_takes_expect(ties, run, report):
    q = qtool.quantize(ties, dtype="int4", block_size=4)
    qtool.save("q.npy", q)
    qtool.save("back.npy", qtool.dequantize(q))
    np.save("half.npy", ties.astype(np.float16))
    run("quantize x.npy --dtype int4 --block-size 4 --expect q.npy")
    run("dequantize q.npy --expect back.npy")
    run("dequantize q.npy --expect x.npy", status=1)
    run("cast x.npy --dtype float16 --expect half.npy")
    np.save("a.npy", np.uint8([[1, 2]]))
    np.save("b.npy", np.uint8([[2], [4]]))
    np.save("y.npy", np.uint8([[2]]))
    expect = report("requantize-gemm a.npy b.npy --multiplier 0.25 --expect y.npy", status=1)[
        "expect"
    ]
    assert (expect["first"][0]["input"], expect["reproduced_by"]) == (
        10,
        ["onnxruntime", "xnnpack"],
    )


def test_containers_pair_by_name(ties, report):
    np.savez("in.npz", a=ties, b=ties)
    np.savez("dump.npz", b=(ties + 0.5).astype(np.uint8), a=np.rint(ties).astype(np.uint8))
    expect = report("quantize in.npz --scale 1 --expect dump.npz", status=1)["expect"]
    assert (expect["differing"], expect["first"][0]["tensor"]) == (20, "b")
