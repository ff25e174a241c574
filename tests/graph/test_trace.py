"""`qtool trace`: its inputs, outputs and refusals. test_trace_live.py checks the arithmetic."""

import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same

import qtool

if sys.platform != "linux":
    pytest.skip("the test extra has LiteRT on Linux only", allow_module_level=True)

from layer_cases import case
from tflite_models import Builder, small_resnet

NAMES = [
    *("000_conv_2d", "001_depthwise_conv_2d", "002_conv_2d", "003_add", "004_average_pool_2d"),
    *("005_reshape", "006_fully_connected", "007_softmax"),
]


@pytest.fixture(autouse=True)
def images(folder, rng):
    Path("m.tflite").write_bytes(small_resnet(rng))
    np.save("in.npy", rng.integers(-128, 128, (7, 8, 8, 3), np.int8))
    return np.load("in.npy")


def refusal(builder, *inputs, **options):
    Path("b.tflite").write_bytes(builder.build())
    with pytest.raises(qtool.InputError) as caught:
        qtool.trace("b.tflite", *inputs, **options)
    return str(caught.value)


@pytest.mark.parametrize("suffix", ["npz", "safetensors", "h5"])
def test_each_layer_is_written_with_its_parameters(report, images, suffix, monkeypatch):
    monkeypatch.setenv("QTOOL_CHUNK", "300")  # two examples at a time
    found = report(f"trace m.tflite in.npy -o out.{suffix} -d cpu-ref --threads 2")
    assert (found["examples"], found["match"], found["tensors"]) == (7, "tflite", NAMES)
    assert [row["runs_on"] for row in found["layers"][2:4]] == ["cpu-ref", "numpy"]
    written = qtool.load_all(f"out.{suffix}")
    assert (written["007_softmax"].scale, written["007_softmax"].offset) == (1 / 256, -128)
    for index in (0, 6):
        for name, alone in qtool.trace("m.tflite", images[index]).items():
            assert_same(written[name].data[index : index + 1], alone)


def test_a_lone_file_takes_the_models_output_or_a_chosen_layer(run, images):
    traced = qtool.trace("m.tflite", images)
    run("trace m.tflite in.npy -o out.npy")
    assert_same(np.load("out.npy"), traced["007_softmax"])
    run("trace m.tflite in.npy -o out.npy --tensor 003*")
    assert_same(np.load("out.npy"), traced["003_add"])
    run("trace m.tflite in.npy")
    assert list(qtool.load_all("in.trace.npz")) == NAMES
    assert "is an input" in run("trace m.tflite in.npy -o in.npy", status=2).stderr


@pytest.mark.parametrize("runtime", ["tflite", "cmsis-nn-single", "litert-ref", "xnnpack"])
def test_what_is_kept_gives_the_layer_again(images, runtime):
    kept = qtool.trace("m.tflite", images, match=runtime, keep="accumulators,constants")
    layer = kept["006_fully_connected"]
    parts = {name.partition(".")[2]: t.data for name, t in kept.items() if name.startswith("006")}
    x = kept["005_reshape"]
    assert_same(parts["accumulators"], (x.data.astype(np.int32) - x.offset) @ parts["weights"].T)
    stage = {name: parts.get(name) for name in ("bias", "multiplier", "shift")}
    again = qtool.requantize_gemm(
        parts["accumulators"], dtype="int8", offset=layer.offset, match=runtime, **stage
    )
    assert_same(again, layer)


def test_the_sign_of_shifts_is_stated(run):
    assert "positive shift is to the right" in run("trace m.tflite in.npy --keep constants").stderr


@pytest.mark.parametrize("runtime", ["tflite-single", "cmsis-nn-single"])
def test_single_rounding_rounds_once(runtime):
    b = Builder()
    x, w = b.input((8, 1), "int8", 1.0), b.constant([[1]], "int8", 1.0)
    b.layer("fully_connected", [x, w, None], b.tensor((8, 1), "int8", 4.0))
    Path("b.tflite").write_bytes(b.build())
    [codes] = qtool.trace("b.tflite", [-10, -6, -2, 1, 2, 5, 6, 10], match=runtime).values()
    assert codes.data.ravel().tolist() == [-2, -1, 0, 0, 1, 1, 2, 3]


@pytest.mark.parametrize("name", ["in.bin", "in.csv", "in.hex", "wide.npy"])
def test_an_input_takes_the_models_type_and_shape(images, name):
    qtool.save(name, images.astype(np.int64) if name == "wide.npy" else images)
    assert_same(*(qtool.trace("m.tflite", given)["003_add"] for given in (name, images)))


@pytest.mark.parametrize(
    "given, message",
    [
        (
            [np.zeros((1, 8, 8, 3), np.float32)],
            "qtool quantize --dtype int8 --scale 0.02 --offset -7",
        ),
        ([np.full((1, 8, 8, 3), 200, np.uint8)], "holds 200"),
        ([np.zeros((1, 3, 8, 8), np.int8)], r"the model takes \[1, 8, 8, 3\]"),
        ([np.zeros((0, 8, 8, 3), np.int8)], r"the model takes \[1, 8, 8, 3\]"),
        ([], "has 1 input, and got 0: give one for each of 'image'"),
    ],
)
def test_a_wrong_input_is_refused(given, message):
    with pytest.raises(qtool.InputError, match=message):
        qtool.trace("m.tflite", *given)


def test_other_parameters_of_an_input_are_warned_of(images):
    with pytest.warns(RuntimeWarning, match="another scale"):
        qtool.trace("m.tflite", qtool.quantize(np.float32(images), dtype="int8", scale=1))


def test_one_example_of_an_input_serves_all_of_another():
    content, (a, b) = case("add-pairs", "int8", 0)
    Path("b.tflite").write_bytes(content)
    [both] = qtool.trace("b.tflite", np.stack([b, a]), b).values()
    assert_same(both.data[1], qtool.trace("b.tflite", a, b)["000_add"])
    with pytest.raises(qtool.InputError, match="equally many"):
        qtool.trace("b.tflite", np.stack([a] * 2), np.stack([b] * 3))


def test_all_that_qtool_lacks_is_named_before_any_work(run):
    b = Builder()
    x = b.input((1, 4), "int16", 0.5)
    x = b.layer("hard_swish", [b.layer("l2_normalization", [x], b.like(x))], b.like(x))
    b.layer("my-op", [x], b.like(x), custom=True)
    Path("b.tflite").write_bytes(b.build())
    message = run("trace b.tflite absent.npy -o out.npz", status=2).stderr
    parts = "000_l2_normalization", "no rule of tflite for hard_swish", "custom operator my-op"
    assert all(part in message for part in parts) and not Path("out.npz").exists()
    assert "these do: tflite" in run("trace m.tflite in.npy --match torch", status=2).stderr


def test_float_and_vela_models_have_their_own_messages():
    b = Builder()
    b.layer("relu", [b.input((1, 4), "float32")], b.tensor((1, 4), "float32"))
    assert "float model" in refusal(b, np.zeros(4))
    b = Builder()
    b.layer("ethos-u", [b.input((1, 4), "int8", 1.0)], b.tensor((1, 4), "int8", 1.0), custom=True)
    assert "Vela" in refusal(b, np.zeros(4, np.int8))


def test_a_shape_that_the_inputs_do_not_give_is_refused(rng):
    b = Builder()
    y = b.weighted(rng, "conv_2d", b.input((1, 4, 4, 1), "int8", 1.0), 2)
    b.graph.tensors[y].shape = [1, 5, 4, 2]
    assert "give the shape [1, 4, 4, 2]" in refusal(b, np.zeros(16, np.int8))


def test_memory_does_not_grow_with_the_number_of_inputs(run, monkeypatch):
    monkeypatch.setenv("QTOOL_CHUNK", "16384")
    peaks = []
    for count in (1, 500, 4000):
        np.save("in.npy", np.zeros((count, 8, 8, 3), np.int8))
        tracemalloc.start()
        run("trace m.tflite in.npy -o out.safetensors --threads 1")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]
