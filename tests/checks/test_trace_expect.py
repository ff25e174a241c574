"""trace --expect, on the dumps of a chip that has one fault."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tflite_models import Builder, small_resnet

import qtool
from qtool.api.trace import open_model
from qtool.checks.dumps import tensors
from qtool.devices import open_device
from qtool.formats.base import ReadOptions
from qtool.graph.operators import prepare, runtime_for
from qtool.run.files import Files
from qtool.run.stream import Stream

TRACE = "trace m.tflite in.npy --expect"


@pytest.fixture
def model(folder, rng):
    Path("m.tflite").write_bytes(small_resnet(rng))
    np.save("in.npy", rng.integers(-128, 128, (3, 8, 8, 3), np.int8))
    Path("dumps").mkdir()
    files = Files(ReadOptions())
    yield open_model(files, "m.tflite")
    files.close()


def chip(model, index=None, fault=None):
    """Each layer's output. `fault(step, run, known)` gives one, on which later ones build."""
    known, stream = {model.inputs[0]: np.load("in.npy")[:, None]}, Stream(open_device(None)[0])

    def run(step):
        return step.run(stream, known)[step.layer.output]

    for layer in model.layers:
        step = prepare(layer, runtime_for("tflite"))
        if layer.index == index:
            known[layer.output] = fault(step, run, known)
        else:
            known |= step.run(stream, known)
    return {layer.name: known[layer.output][:, 0] for layer in model.layers}


def with_op(**fields):
    return lambda step, run, known: run(replace(step, op=replace(step.op, **fields)))


def with_stage(**fields):
    return lambda step, *rest: with_op(stage=replace(step.stage, **fields))(step, *rest)


def moved_window(step, *rest):
    down, across = (axis._replace(before=0) for axis in (step.op.down, step.op.across))
    return with_op(down=down, across=across)(step, *rest)


def floor_of_the_stage(step, run, known):
    stage, sums = step.stage, step.accumulators(Stream(open_device(None)[0]), known).astype(int)
    scaled = (sums + stage.bias) * stage.multiplier >> 31 + stage.shift
    return np.clip(scaled + stage.offset, stage.lowest, stage.highest).astype(np.int8)


def floor_of_the_average(step, run, known):
    return (known[step.reads[0]].reshape(3, 1, 2, 4, 2, 4, 8).sum((3, 5)) // 16).astype(np.int8)


def add_with_offset(step, run, known):
    output = replace(step.layer.output, offsets=np.array([-30]))
    return run(prepare(replace(step.layer, outputs=(output,)), runtime_for("tflite")))


def bad_channel(step, run, known):
    return run(step) ^ np.int8(np.arange(8) == 6)


FAULTS = [
    (0, "padding", "the padding holds 0, not the input offset -7", with_op(padding=0)),
    (0, "padding", "the padding holds -128,", with_op(padding=-128)),
    (1, "padding", "comes after the image", moved_window),
    (0, "input-offset", "is 7, not -7", with_op(offset=7, padding=7)),
    (0, "input-offset", "though the padding holds -7", with_op(offset=0)),
    (2, "output-offset", "the output offset is -90,", with_stage(offset=-90)),
    (1, "bias", "left out", with_stage(bias=np.zeros(8, np.int32))),
    (2, "truncation", "rounded down", floor_of_the_stage),
    (3, "output-offset", "the output offset is -30, not 5", add_with_offset),
    (4, "truncation", "rounded down", floor_of_the_average),
    (2, "channels", "channel 6 (of 8)", bad_channel),
    (2, "layout", "NCHW", lambda s, run, _: run(s).transpose(0, 1, 4, 2, 3)),
]


@pytest.mark.parametrize("index, kind, text, fault", FAULTS, ids=[row[2] for row in FAULTS])
def test_one_fault_shows_in_one_layer_with_its_cause(index, kind, text, fault, model, report):
    dumps = chip(model, index, fault)
    np.savez("dumps.npz", **dumps)
    expect = report(TRACE, "dumps.npz", status=1)["expect"]
    name = list(dumps)[index]
    assert [row["name"] for row in expect["layers"] if not row["equal"]] == [name]
    assert (expect["first_differing"], expect["reproduced_by"]) == (name, [])
    [cause] = expect["causes"]
    assert cause["kind"] == kind and text in cause["text"]


def test_an_add_that_wraps(folder, report):
    b = Builder()
    x = b.input((1, 256), "int8", 0.5, 0)
    b.layer("add", [x, x], b.tensor((1, 256), "int8", 0.25, 3))
    Path("m.tflite").write_bytes(b.build())
    codes = np.arange(-128, 128).reshape(1, 256)
    np.save("in.npy", codes.astype(np.int8))
    np.save("out.npy", (4 * codes + 3).astype(np.int8))
    assert report(TRACE, "out.npy", status=1)["expect"]["causes"][0]["kind"] == "wrap"


@pytest.mark.parametrize("kind", ["bias", "byte-order"])
def test_a_16x8_layer(kind, folder, report, rng):
    b = Builder()
    b.weighted(rng, "conv_2d", b.input((1, 5, 5, 3), "int16", 0.001, 0), 4)
    Path("m.tflite").write_bytes(b.build())
    np.save("in.npy", rng.integers(-9000, 9000, (1, 5, 5, 3), np.int16))
    with closing(Files(ReadOptions())) as files:
        model = open_model(files, "m.tflite")
    swapped = lambda step, run, known: run(step).byteswap()  # noqa: E731
    fault = with_stage(bias=np.zeros(4, np.int64)) if kind == "bias" else swapped
    qtool.save("out.hex", chip(model, 0, fault)["000_conv_2d"])
    assert report(TRACE, "out.hex", status=1)["expect"]["causes"][0]["kind"] == kind


def test_a_folder_of_some_layers_in_any_format(model, run, report, monkeypatch):
    monkeypatch.setattr(tensors, "IN_MEMORY", 0)
    dumps = list(chip(model).values())
    qtool.save("dumps/000_conv_2d.hex", dumps[0])
    np.savetxt("dumps/layer2_out.txt", dumps[2].reshape(-1, 16), "%d")
    dumps[3].tofile("dumps/3.bin")
    np.savez("dumps/more.npz", scores=dumps[7], notes=dumps[7])
    Path("dumps/4_weights.csv").write_text("1")
    found = report(TRACE, "dumps/", status=1)
    expect = found["expect"]
    assert [row["name"][:3] for row in expect["layers"]] == ["000", "002", "003", "007"]
    assert expect["first_differing"] is None and "tflite" in expect["reproduced_by"]
    assert expect["unmatched"] == ["dumps/4_weights.csv", "dumps/more.npz:notes"]
    assert "4_weights.csv" in found["warnings"][0]
    assert "not every dump was checked" in run(TRACE, "dumps/", status=1).stderr
    assert not list(Path().glob("*.npz"))


def test_another_runtime_is_named(model, run, report):
    run("trace m.tflite in.npy --match tflite-single -o dumps.h")
    expect = report(TRACE, "dumps.h", status=1)["expect"]
    assert "tflite-single" in expect["reproduced_by"] and "tflite" not in expect["reproduced_by"]
    assert expect["causes"] == []
    run(TRACE, "dumps.h --match tflite-single")


def test_dumps_that_are_only_stored_wrongly_do_not_colour_later_layers(model, report):
    dumps = {name: codes.view("u2").byteswap().view("i1") for name, codes in chip(model).items()}
    del dumps["001_depthwise_conv_2d"]
    np.savez("dumps.npz", **dumps)
    rows = report(TRACE, "dumps.npz", status=1)["expect"]["layers"]
    assert all(row["equal"] or row["causes"][0]["kind"] == "byte-order" for row in rows)


def test_a_lone_file_is_the_output_and_random_dumps_have_no_cause(model, run, report, rng):
    dumps = chip(model)
    np.savetxt("out.csv", dumps["007_softmax"], "%d", ",")
    run(TRACE, "out.csv")
    noise = {name: rng.integers(-128, 128, codes.shape, np.int8) for name, codes in dumps.items()}
    np.savez("noise.npz", **{name: noise[name] for name in list(noise)[1:]})
    assert report(TRACE, "noise.npz", status=1)["expect"]["causes"] == []
    text = run(TRACE, "noise.npz", status=1).stderr
    assert "not dumped whole: 000_conv_2d" in text and max(map(len, text.splitlines())) <= 80


def test_dumps_that_do_not_fit(model, run, report):
    assert "has no dump of a layer" in run(TRACE, "dumps", status=2).stderr
    Path("dumps/1.txt").write_text("1 2 3")
    np.save("dumps/2.npy", chip(model)["002_conv_2d"])
    first, second = report(TRACE, "dumps", status=1)["expect"]["layers"]
    assert first["problem"] == "it has 3 values, and the layer 1,536" and second["equal"]
    assert "is an input of this run" in run(TRACE, "dumps -o dumps/2.npy", status=2).stderr
    Path("dumps/002_conv_2d.txt").write_text("1")
    assert "are both dumps of" in run(TRACE, "dumps", status=2).stderr


def test_an_operator_that_qtool_lacks_is_passed_over_where_it_was_dumped(folder, run, report):
    b = Builder()
    x = b.input((1, 4), "int8", 0.5, 0)
    x = b.layer("sin", [x], b.like(x, (1, 4)))
    b.layer("relu", [x], b.like(x, (1, 4)))
    Path("m.tflite").write_bytes(b.build())
    np.save("in.npy", np.int8([[1, 2, 3, 4]]))
    dumps = {"0": np.int8([[5, -6, 7, -8]]), "1": np.int8([[5, 0, 7, 0]])}
    np.savez("dumps.npz", **dumps)
    first, second = report(TRACE, "dumps.npz")["expect"]["layers"]
    assert "lacks the operator sin" in first["passed_over"] and second["equal"]
    assert "lacks the operator sin" in run(TRACE, "dumps.npz:1", status=2).stderr
    assert "can be checked" in run(TRACE, "dumps.npz:0", status=2).stderr
