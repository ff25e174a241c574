"""Each kind of mistake is planted, by arithmetic of the test's own, and --expect names it."""

import math

import numpy as np
import pytest

from qtool.checks import causes, job_subjects

STAGE = "--multiplier 1518500250 --shift 8 --offset -5 --a-offset 7 --b-offset 0 --bias bias.npy"
GEMM = f"requantize-gemm a.npy b.npy {STAGE} --match tflite"


def rounded(high, shift=8):
    return np.sign(high) * (np.abs(high) + (1 << shift - 1) >> shift)


def saturated(values):
    return np.clip(values, -128, 127).astype(np.int8)


@pytest.fixture
def chip(folder, rng):
    """The product of GEMM, with any of its steps replaced."""
    a, b = rng.integers(-128, 128, (40, 24), np.int8), rng.integers(-128, 128, (24, 16), np.int8)
    bias = rng.integers(-9000, 9000, 16, np.int32)
    for name, array in {"a": a, "b": b, "bias": bias}.items():
        np.save(name, array)

    def compute(
        a_offset=7, b_offset=0, offset=-5, biases=1, shift=rounded, clamp=saturated, **more
    ):
        left, right = more.get("a", np.asarray)(a), more.get("b", np.asarray)(b)
        sums = (left.astype(int) - a_offset) @ (right.astype(int) - b_offset) + biases * bias
        high = more.get("sums", np.asarray)(sums).astype(int) * 1518500250 + 2**30 >> 31
        return more.get("stored", np.asarray)(clamp(shift(high) + offset))

    return compute


def off_in_channels(codes):
    codes[:, [3, 9]] ^= 1
    return codes


PLANTED = [
    ("output-offset", "the output offset is 3, not -5", {"offset": 3}),
    ("output-offset", "the output offset is 0, not -5", {"offset": 0}),
    ("input-offset", "the input offset is -7, not 7", {"a_offset": -7}),
    ("input-offset", "the input offset is 40, not 7", {"a_offset": 40}),
    ("input-offset", "the second input's offset is 2, not 0", {"b_offset": 2}),
    ("bias", "left out", {"biases": 0}),
    ("bias", "added twice", {"biases": 2}),
    ("truncation", "", {"shift": lambda high: high >> 8}),
    ("truncation", "toward zero", {"shift": lambda high: np.fix(high / 256).astype(int)}),
    ("wrap", "does not saturate", {"clamp": lambda values: values.astype(np.int8)}),
    ("wrap", "at 16 bits", {"sums": lambda sums: sums.astype(np.int16)}),
    ("layout", "the dump is transposed", {"stored": np.transpose}),
    ("layout", "B is read transposed", {"b": lambda b: b.reshape(16, 24).T}),
    ("byte-order", "each 32-bit word", {"stored": lambda y: y.view("u4").byteswap().view("i1")}),
    ("signedness", "uint8 codes", {"stored": lambda y: y.view(np.uint8) ^ 128}),
    ("signedness", "right bits", {"stored": lambda y: y.view(np.uint8)}),
    ("signedness", "input's bits", {"a": lambda a: a.view(np.uint8)}),
    ("signedness", "weights' bits", {"b": lambda b: b.view(np.uint8)}),
    ("channels", "channels 3, 9 (of 16)", {"stored": off_in_channels}),
]


def found_by(report, command, dump, suffix=".npy"):
    if suffix == ".npy":
        np.save("dump.npy", dump)
    else:
        np.savetxt("dump.txt", dump, "%d")
    return report(command, f"--expect dump{suffix}", status=1)["expect"]


@pytest.mark.parametrize("kind, text, mistake", PLANTED, ids=[f"{k}: {t}" for k, t, _ in PLANTED])
def test_a_mistake_in_a_product_is_named(kind, text, mistake, chip, report):
    for suffix in (".npy", ".txt"):
        [cause] = found_by(report, GEMM, chip(**mistake), suffix)["causes"]
        assert cause["kind"] == kind and text in cause["text"]


def test_a_mistake_must_reproduce_every_value(chip, report, monkeypatch):
    monkeypatch.setattr(job_subjects, "STEP", 16)
    monkeypatch.setattr(causes, "SAMPLE", 24)
    dump = chip(offset=3)
    assert found_by(report, GEMM, dump)["causes"][0]["kind"] == "output-offset"
    dump[-1, -1] ^= 1
    assert found_by(report, GEMM, dump)["causes"] == []


def test_a_right_dump_is_not_searched_and_asks_for_vectors(chip, run, report, monkeypatch):
    monkeypatch.setattr(causes, "diagnose", None)
    np.save("dump.npy", chip())
    assert report(GEMM, "--expect dump.npy")["expect"]["causes"] == []
    assert "qtool vectors" in run(GEMM, "--expect dump.npy").stderr


def test_random_dumps_have_no_cause(chip, report, rng):
    right = chip()
    for share in (1, 0.5, 0.02, 0.005):
        noise = rng.integers(-128, 128, right.shape, np.int8)
        for other in (noise, saturated(right + np.sign(noise).astype(int))):
            dump = np.where(rng.random(right.shape) < share, other, right)
            dump[0, 0] = right[0, 0] ^ 1
            assert found_by(report, GEMM, dump)["causes"] == []
    assert found_by(report, GEMM, np.full_like(right, -128))["constant"] == -128


def test_without_a_cause_the_differences_are_shown(chip, run, report):
    dump = chip().astype(int)
    dump[5, :7] += [-1, -1, 2, 3, 4, 40, -1]
    expect = found_by(report, GEMM, dump, ".txt")
    bins = [(item["from"], item["to"], item["count"]) for item in expect["histogram"]]
    assert bins == [(-1, -1, 3), (2, 2, 1), (3, 4, 2), (40, 40, 1)]
    text = run(GEMM, "--expect dump.txt", status=1).stderr
    assert "  +3 to +4  2  ###" in text and "on axis 0 (of length 40), they lie at 5\n" in text


def bfloat16_cut(x):
    return (x.view(np.uint32) >> 16).astype(np.uint16)


QUANTIZE = "quantize x.npy --dtype int8 --scale 0.02 --offset 3"
PER_AXIS = "quantize x.npy --dtype int8 --axis 3 --scale 0.02,0.03,0.05,0.07 --offset 1,2,3,4"
SCALES, STEP = np.float32([0.02, 0.03, 0.05, 0.07]), np.float32(0.02)
OTHER_OPS = [
    (QUANTIZE, "output-offset", lambda x, q: saturated(np.rint(x / STEP) - 20)),
    (QUANTIZE, "truncation", lambda x, q: saturated(np.floor(x / STEP) + 3)),
    (QUANTIZE, "wrap", lambda x, q: (np.rint(x / STEP) + 3).astype(int).astype(np.int8)),
    (QUANTIZE, "layout", lambda x, q: saturated(np.rint(x / STEP) + 3).transpose(0, 3, 1, 2)),
    (PER_AXIS, "output-offset", lambda x, q: saturated(np.rint(x / SCALES))),
    (PER_AXIS, "channels", lambda x, q: saturated(np.rint(x / STEP) + np.arange(1, 5))),
    (
        "quantize x.npy --dtype int8",
        "truncation",
        lambda x, q: saturated(np.trunc(x / (np.abs(x).max() / np.float32(127)))),
    ),
    (
        "quantize q.npy --dtype int8 --input-scale 1 --input-offset 9 --scale 1 --match tflite",
        "input-offset",
        lambda x, q: saturated(q.astype(int) + 9),
    ),
    (
        "dequantize q.npy --scale 0.02 --offset 3",
        "input-offset",
        lambda x, q: (q - np.float32(11)) * STEP,
    ),
    ("dequantize q.npy --scale 0.02", "signedness", lambda x, q: q.view(np.uint8) * STEP),
    ("dequantize q.npy --scale 0.02", "byte-order", lambda x, q: (q * STEP).byteswap()),
    ("cast x.npy --dtype bfloat16", "truncation", lambda x, q: bfloat16_cut(x)),
    ("cast q.npy --dtype int16", "byte-order", lambda x, q: q.astype(np.int16).byteswap()),
    ("cast q.npy --dtype uint8", "wrap", lambda x, q: q.view(np.uint8)),
    (
        "requantize-gemm sums.npy --multiplier 0.3 --dtype int8",
        "truncation",
        lambda x, q: saturated(np.floor(q * np.float32(0.3))),
    ),
]


@pytest.mark.parametrize("command, kind, mistake", OTHER_OPS)
def test_a_mistake_in_any_op_is_named(command, kind, mistake, report, rng):
    shape = (2, 5, 6, 4)
    x = 2 * rng.standard_normal(shape, np.float32)
    q = rng.integers(-128, 128, math.prod(shape), np.int8).reshape(shape)
    for name, array in {"x": x, "q": q, "sums": q.astype(np.int32)}.items():
        np.save(name, array)
    assert kind in [cause["kind"] for cause in found_by(report, command, mistake(x, q))["causes"]]
