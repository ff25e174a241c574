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


def hinted(message, start):
    """The command in a message, from `start` to the end."""
    return message[message.index(start) :].strip()


@pytest.mark.parametrize("flags", ["--scale 1", "--scale 0.02 --offset 3", "--axis 3"])
def test_codes_with_other_parameters_are_refused(run, images, flags):
    np.save("x.npy", images / np.float32(50))
    run("quantize x.npy --dtype int8 -o q.npy", flags)
    message = run("trace m.tflite q.npy -o out.npz", status=2).stderr
    assert "another scale or offset" in message
    run(hinted(message, "quantize --dtype"), "q.npy -o right.npy")
    run("trace m.tflite right.npy -o out.npy")
    assert_same(np.load("out.npy"), qtool.trace("m.tflite", np.load("right.npy"))["007_softmax"])


def test_raw_bytes_that_could_be_floats_need_their_type(run, report, images):
    np.float32(images[0] / 50).tofile("x.bin")
    message = run("trace m.tflite x.bin", status=2).stderr
    assert "4 inputs of int8, and of 1 of float32" in message
    assert report("trace m.tflite x.bin --input-dtype int8")["examples"] == 4
    assert "is float32" in run("trace m.tflite x.bin --input-dtype float32", status=2).stderr
    run(hinted(message, "quantize --dtype"), "x.bin -o codes.npy")
    assert report("trace m.tflite codes.npy")["examples"] == 1


def test_a_lone_file_for_several_tensors_names_a_way_out(run):
    command = "trace m.tflite in.npy --keep constants -o all.hex"
    message = run(command, status=2).stderr
    run(command, hinted(message, "--tensor").partition(",")[0])
    assert "FILE:NAME" not in message and Path("all.hex").exists()


def with_a_last_layer(rng, operator, custom=False):
    b = Builder()
    x = b.weighted(rng, "conv_2d", b.input((1, 8, 8, 3), "int8", 0.02, -7), 4)
    x = b.layer(operator, [b.layer("relu", [x], b.like(x))], b.like(x), custom=custom)
    b.weighted(rng, "conv_2d", x, 2)
    Path("b.tflite").write_bytes(b.build())


def test_only_the_layers_that_are_asked_for_run(run, report, rng):
    with_a_last_layer(rng, "lsh_projection")
    command = "trace b.tflite in.npy -o out.npz"
    assert "as with --tensor 001_relu." in run(command, status=2).stderr
    assert len(report(command, "--tensor 001_relu")["layers"]) == 2
    assert [row["name"] for row in report(command, "--tensor 000*")["layers"]] == ["000_conv_2d"]
    assert "lsh_projection" in run(command, "--tensor 003*", status=2).stderr
    weights = report(command, "--keep constants --tensor *.weights")
    assert len(weights["tensors"]) == 2 and not weights["layers"]


def test_a_trace_stops_before_a_custom_operator(run, report, rng):
    with_a_last_layer(rng, "decoder", custom=True)
    found = report("trace b.tflite in.npy -o out.npz")
    assert found["tensors"] == ["000_conv_2d", "001_relu"]
    assert found["warnings"] == ["the trace stops before the custom 002_custom (decoder)"]
    assert "--tensor 001_relu" in run("trace b.tflite in.npy -o out.npy", status=2).stderr


def test_the_constants_are_all_that_a_layer_needs(run):
    """A test bench that knows only what was kept computes a convolution and an add."""
    run("trace m.tflite in.npy --keep constants -o kept.npz")
    kept = {name: np.int64(tensor.data) for name, tensor in qtool.load_all("kept.npz").items()}

    def scaled(values, layer, prefix=""):
        m, n = kept[f"{layer}.{prefix}multiplier"], kept[f"{layer}.{prefix}shift"]
        high = (values * m + 2**30) >> 31
        return np.sign(high) * ((np.abs(high) + (1 << n >> 1)) >> n)

    def finished(values, layer):
        codes = scaled(values, layer) + kept[f"{layer}.output_offset"]
        return np.clip(codes, *kept[f"{layer}.clamp"])

    conv = {name[12:]: array for name, array in kept.items() if name.startswith("000_conv_2d.")}
    assert [*conv["stride"], *conv["dilation"], *conv["weights_offset"]] == [1, 1, 1, 1, 0]
    x = np.pad(
        np.load("in.npy") - conv["input_offset"], [(0, 0), *conv["padding"].reshape(2, 2), (0, 0)]
    )
    windows = np.lib.stride_tricks.sliding_window_view(x, conv["window"], (1, 2))
    sums = np.einsum("nhwcij,fijc->nhwf", windows, conv["weights"]) + conv["bias"]
    assert_same(finished(sums, "000_conv_2d"), kept["000_conv_2d"])
    terms = [
        scaled(
            kept[name] - kept[f"003_add.{role}offset"] << kept["003_add.spare_bits"],
            "003_add",
            role,
        )
        for name, role in [("000_conv_2d", "input_"), ("002_conv_2d", "second_")]
    ]
    assert_same(finished(sum(terms), "003_add"), kept["003_add"])
    assert {"007_softmax.multiplier", "007_softmax.shift", "007_softmax.radius"} <= kept.keys()


@pytest.mark.parametrize("operator, dtype", [("softmax", "int8"), ("mul", "int16")])
def test_memory_follows_the_largest_layer(operator, dtype):
    b, shape = Builder(), (2**12, 2**9)
    x = b.input(shape, dtype, 0.1)
    inputs, options = ([x], {"beta": 1.0}) if operator == "softmax" else ([x, x], {})
    b.layer(operator, inputs, b.tensor(shape, dtype, 1 / 256, -128), **options)
    Path("b.tflite").write_bytes(b.build())
    codes = np.ones(shape, dtype)
    qtool.trace("m.tflite", "in.npy")  # it loads the modules
    tracemalloc.start()
    qtool.trace("b.tflite", codes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * codes.nbytes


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
    x = b.layer("hard_swish", [b.layer("lsh_projection", [x], b.like(x))], b.like(x))
    b.layer("my-op", [x], b.like(x), custom=True)
    Path("b.tflite").write_bytes(b.build())
    message = run("trace b.tflite absent.npy -o out.npz", status=2).stderr
    parts = "000_lsh_projection", "no rule of tflite for hard_swish", "custom operator my-op"
    assert all(part in message for part in parts) and not Path("out.npz").exists()
    assert (
        "these do: onnxruntime, tflite"
        in run("trace m.tflite in.npy --match torch", status=2).stderr
    )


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
    monkeypatch.setenv("QTOOL_CHUNK", "2048")
    peaks = []
    for count in (1, 500, 4000):
        np.save("in.npy", np.zeros((count, 8, 8, 3), np.int8))
        tracemalloc.start()
        run("trace m.tflite in.npy -o out.safetensors --threads 1")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]
