"""trace --expect on a simulated chip: each bug in each form, with its layer and its cause."""

from pathlib import Path

import numpy as np
import pytest
from simulated_chip import BUGS, FORMS, Chip, dump, in_arena
from tflite_models import Builder

import qtool

TRACE = "trace m.tflite in.npy --expect"
FAULTY = 2


@pytest.fixture(scope="module")
def content():
    rng, b = np.random.default_rng(1), Builder()
    x = b.input((1, 8, 6, 3), "int8", 0.02, -7, name="image")
    x = b.weighted(rng, "conv_2d", x, 12, fused_activation_function="relu", offset=-90)
    side = b.weighted(rng, "conv_2d", x, 20, (1, 1), offset=9)
    x = b.weighted(rng, "conv_2d", side, 20, offset=-5)
    x = b.weighted(rng, "depthwise_conv_2d", x, 20)
    x = b.layer("add", [side, x], b.tensor((1, 8, 6, 20), "int8", b.scale(side) * 0.8, 5))
    pool = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}
    x = b.layer("average_pool_2d", [x], b.like(x, (1, 4, 3, 20)), padding="valid", **pool)
    x = b.layer("reshape", [x, b.constant([-1, 240])], b.like(x, (1, 240)))
    x = b.weighted(rng, "fully_connected", x, 30)
    for tensor in b.graph.tensors:  # these scales let each layer use many codes
        if tensor.buffer and tensor.quantization and len(tensor.shape) > 1:
            tensor.quantization.scale = [1.8 * scale for scale in tensor.quantization.scale]
    return b.build()


@pytest.fixture
def chip(content, folder):
    Path("m.tflite").write_bytes(content)
    np.save("in.npy", np.random.default_rng(2).integers(-128, 128, (1, 8, 6, 3), np.int8))
    return Chip(content)


def blamed(expect):
    """Each layer that differs, with the kinds of its causes."""
    rows = (row for row in expect["layers"] if row["equal"] is False)
    return {row["name"]: [cause["kind"] for cause in row["causes"]] for row in rows}


@pytest.mark.parametrize("form", FORMS)
def test_a_right_chip_passes_in_every_form(form, chip, run, report):
    flag = FORMS[form][0]
    dumps = dump(chip, chip.run(np.load("in.npy")), form, "dumps")
    expect = report(TRACE, dumps, status=1 if flag else 0)["expect"]
    assert expect["form"] == flag and [row["equal"] for row in expect["layers"]] == [True] * 8
    if flag:
        hint = run(TRACE, dumps, status=1).stderr.partition("--dumps ")[2]
        run(TRACE, dumps, "--dumps", hint)


# Every bug and every form is in the quick tests, and the slow ones have all their pairs.
PAIRS = [
    pytest.param(
        bug,
        form,
        id=f"{' '.join(bug)}, {form}",
        marks=[] if i % len(FORMS) == j else [pytest.mark.toolchain],
    )
    for i, bug in enumerate(BUGS)
    for j, form in enumerate(FORMS)
]


@pytest.mark.parametrize("bug, form", PAIRS)
def test_a_bug_shows_in_its_layer_with_its_cause(bug, form, chip, report):
    dumps = dump(chip, chip.run(np.load("in.npy"), {FAULTY: BUGS[bug]}), form, "dumps")
    expect = report(TRACE, dumps, status=1)["expect"]
    assert blamed(expect) == {chip.names[FAULTY]: [bug[0]]}
    assert bug[1] in expect["causes"][0]["text"] and expect["form"] == FORMS[form][0]


@pytest.mark.parametrize("form", ["raw", "nchw", "real"])
def test_dumps_that_later_layers_overwrote(form, chip, report):
    dumps = dump(chip, in_arena(chip.run(np.load("in.npy"))), form, "dumps")
    expect = report(TRACE, dumps, status=1)["expect"]
    assert blamed(expect) == {name: ["overwritten"] for name in chip.names[:5]}


def test_faults_that_give_the_same_dump_are_only_possible(chip, report):
    np.save("in.npy", np.load("in.npy") // 64 - 7)
    y = chip.run(np.load("in.npy"))[0]
    assert y.max() < 0  # so that clearing the top bit is adding 128
    outputs = chip.run(np.load("in.npy"), {0: {"output": lambda y, chip: y & 127}})
    np.savez("dumps.npz", **dict(zip(chip.names, outputs, strict=True)))
    [row, *_] = report(TRACE, "dumps.npz", status=1)["expect"]["layers"]
    assert not row["causes"] and {"stuck-bit", "signedness"} <= {c["kind"] for c in row["possible"]}


def test_a_stretch_that_is_left_from_the_input_before(chip, report):
    images = np.random.default_rng(3).integers(-128, 128, (2, 1, 8, 6, 3), np.int8)
    np.save("in.npy", images[:, 0])
    before = chip.run(images[0])
    old = before[FAULTY].reshape(-1)
    stale = {"output": lambda y, chip: np.where(np.arange(y.size) // 100 == 4, old, y)}
    both = zip(chip.names, before, chip.run(images[1], {FAULTY: stale}), strict=True)
    np.savez("dumps.npz", **{name: np.concatenate(outputs) for name, *outputs in both})
    [cause] = report(TRACE, "dumps.npz", status=1)["expect"]["causes"]
    assert cause["kind"] == "stale" and "002_conv_2d for the input before" in cause["text"]


WRONG_INPUTS = {"BGR": lambda x: x[..., ::-1], "128 was not taken off": lambda x: x ^ -128}


@pytest.mark.parametrize("dumped", ["input", "layers", "output"])
@pytest.mark.parametrize("text", WRONG_INPUTS)
def test_a_wrong_input(text, dumped, chip, report):
    x = WRONG_INPUTS[text](np.load("in.npy"))
    dumps = dict(zip(chip.names, chip.run(x), strict=True))
    dumps = {"input": x} | dumps if dumped == "input" else dumps
    np.savez("dumps.npz", **({"output_0": chip.outputs[-1]} if dumped == "output" else dumps))
    expect = report(TRACE, "dumps.npz", status=1)["expect"]
    first = {"input": "input", "layers": chip.names[0], "output": chip.names[-1]}[dumped]
    assert list(blamed(expect)) == [first]
    [cause] = expect["causes"]
    assert text in cause["text"]


@pytest.mark.parametrize(
    "bug",
    [bug for bug in BUGS if bug[0] in ("bias", "padding", "multiplier", "truncation")],
    ids=" ".join,
)
def test_a_bug_of_a_kernel_is_found_from_the_output_alone(bug, chip, report):
    np.save("out.npy", chip.run(np.load("in.npy"), dict.fromkeys([0, 1, 2], BUGS[bug]))[-1])
    [cause] = report(TRACE, "out.npy", status=1)["expect"]["causes"]
    assert cause["kind"] == bug[0] and "in every conv_2d, " in cause["text"]


def test_an_output_alone_has_no_cause_that_does_not_give_it(chip, report):
    np.save("out.npy", chip.run(np.load("in.npy"), {FAULTY: BUGS["seam", "row"]})[-1])
    assert report(TRACE, "out.npy", status=1)["expect"]["causes"] == []


def test_layers_after_a_fault_that_was_not_dumped_whole_are_not_blamed(chip, report):
    outputs = chip.run(np.load("in.npy"), {FAULTY: BUGS["bias", "left out"]})
    np.savez("dumps.npz", **{n: y.ravel()[:100] for n, y in zip(chip.names, outputs, strict=True)})
    expect = report(TRACE, "dumps.npz", status=1)["expect"]
    assert blamed(expect) == {chip.names[FAULTY]: ["bias"]} and expect["form"] == "first"
    assert "002_conv_2d differs" in expect["layers"][-1]["passed_over"]


@pytest.mark.parametrize(
    "name", ["{1}.bin", "layer{1}.bin", "{1:03}_{2}.bin", "Result_0/{0}.raw", "layer{0}/output.bin"]
)
def test_dumps_that_count_from_one_or_lie_in_subfolders(name, chip, report):
    for index, y in enumerate(chip.run(np.load("in.npy"))):
        path = Path("dumps", name.format(index, index + 1, chip.layers[index][0]))
        path.parent.mkdir(parents=True, exist_ok=True)
        y.tofile(path)
    Path("dumps/README.md").touch()
    assert [row["name"] for row in report(TRACE, "dumps")["expect"]["layers"]] == chip.names


def test_output_0_is_the_models_output_unless_the_layers_are_named_so(chip, report):
    outputs = chip.run(np.load("in.npy"))
    Path("dumps").mkdir()
    np.load("in.npy").tofile("dumps/input_0.bin")
    outputs[-1].tofile("dumps/output_0.bin")
    rows = report(TRACE, "dumps")["expect"]["layers"]
    assert [row["name"] for row in rows] == ["input", chip.names[-1]]
    for index, y in enumerate(outputs):
        y.tofile(f"dumps/output_{index}.bin")
    assert len(report(TRACE, "dumps")["expect"]["layers"]) == 9


def test_a_lone_dump_is_what_tensor_or_its_record_names(chip, run, report):
    run("trace m.tflite in.npy --tensor 001_conv_2d -o g.hex")
    chip.run(np.load("in.npy"))[1].tofile("g.bin")
    for line in ("g.hex", "g.hex --tensor 001_conv_2d", "g.bin --tensor '001*'"):
        assert [row["name"] for row in report(TRACE, line)["expect"]["layers"]] == ["001_conv_2d"]
    run(TRACE, "g.bin --tensor 002_conv_2d", status=1)


def test_all_that_trace_writes_is_checked(chip, run, report):
    run("trace m.tflite in.npy --keep accumulators,constants -o all/{name}.hex")
    rows = report(TRACE, "all")["expect"]["layers"]
    assert {row["name"] for row in rows} == {path.stem for path in Path("all").glob("*.hex")}


def test_dumped_accumulators_and_multipliers(chip, report):
    x = np.load("in.npy")
    kept = qtool.trace("m.tflite", x, keep="constants")
    bias, multiplier, shift = (
        kept[f"002_conv_2d.{k}"].data for k in ("bias", "multiplier", "shift")
    )
    chip.run(x)
    right = {"2_acc": chip.sums[2] + bias, "2_multiplier": multiplier, "2_shift": -shift}
    np.savez("dumps.npz", **right, layer1_acc=chip.sums[1], layer2_in=chip.outputs[1])
    assert len(report(TRACE, "dumps.npz")["expect"]["layers"]) == 5
    chip.run(x, {2: BUGS["padding", "holds 0"]})
    np.savez("dumps.npz", **{"2_acc": chip.sums[2] + bias, "2_multiplier": multiplier >> 16 << 16})
    assert blamed(report(TRACE, "dumps.npz", status=1)["expect"]) == {
        "002_conv_2d.multiplier": ["multiplier"],
        "002_conv_2d.accumulators": ["padding"],
    }


def test_a_log_of_several_inputs_with_labels(chip, report):
    images = np.random.default_rng(3).integers(-128, 128, (2, 1, 8, 6, 3), np.int8)
    np.save("in.npy", images[:, 0])
    lines = []
    for number, x in enumerate(images):
        lines += [f"Running input {number}"]
        for index, y in enumerate(chip.run(x)):
            lines += [f"op {index}: {', '.join(map(str, y.flat))}"]
        lines += [f"layer {index} cycles: 120" for index in range(8)]
    Path("uart.log").write_text("\n".join(lines))
    assert len(report(TRACE, "uart.log")["expect"]["layers"]) == 8


def test_real_values_with_too_few_digits_are_named_as_such(chip, report):
    real = qtool.dequantize(qtool.trace("m.tflite", "in.npy")["000_conv_2d"]).data
    np.savetxt("000_conv_2d.txt", real.ravel(), "%.1f")
    [row] = report(TRACE, "000_conv_2d.txt", status=1)["expect"]["layers"]
    assert "too few digits" in row["problem"]


@pytest.mark.parametrize("digits", ["%f", "%g"])
def test_floats_that_firmware_printed_are_equal(digits, folder, run, rng):
    b = Builder()
    x = b.input((1, 64), "int8", 0.0123457, 3)
    b.layer("dequantize", [x], b.tensor((1, 64), "float32"))
    Path("m.tflite").write_bytes(b.build())
    np.save("in.npy", rng.integers(-128, 128, (1, 64), np.int8))
    real = (np.load("in.npy") - np.float32(3)) * np.float32(0.0123457)
    np.savetxt("out.txt", real, digits)
    run(TRACE, "out.txt")
    np.savetxt("out.txt", real + 0.00002, digits)
    run(TRACE, "out.txt", status=1)


@pytest.mark.parametrize("flag", ["nchw", "channels=8", "unsigned"])
def test_a_16x8_layer_in_hex_and_in_decimals(flag, folder, run, rng):
    b = Builder()
    b.weighted(rng, "conv_2d", b.input((1, 5, 5, 3), "int16", 0.001, 0), 4)
    Path("m.tflite").write_bytes(b.build())
    np.save("in.npy", rng.integers(-9000, 9000, (1, 5, 5, 3), np.int16))
    y = np.asarray(qtool.trace("m.tflite", "in.npy")["000_conv_2d"].data)
    stored = {
        "nchw": y.transpose(0, 3, 1, 2),
        "channels=8": np.concatenate([y, 0 * y], axis=3),
        "unsigned": y.view(np.uint16),
    }[flag].ravel()
    np.savetxt("out.txt", stored, "%d")
    np.savetxt("out.hex", stored.view(np.uint32), "%08x")
    for name in ("out.txt", "out.hex"):
        run(TRACE, name, "--dumps", flag)


def test_each_output_of_a_layer_is_checked(folder, report, rng):
    b = Builder()
    x = b.input((1, 64), "int8", 0.5, 0)
    halves = [b.like(x, (1, 32)) for _ in range(2)]
    b.layer("split", [b.constant(1), x], halves[0], num_splits=2)
    b.graph.operators[-1].outputs = halves
    Path("m.tflite").write_bytes(b.build())
    codes = rng.integers(-128, 128, 64, np.int8)
    np.save("in.npy", codes)
    np.savez("dumps.npz", output_0=codes[:32], output_1=codes[32:] | 4)
    assert blamed(report(TRACE, "dumps.npz", status=1)["expect"]) == {"000_split.1": ["stuck-bit"]}


@pytest.mark.parametrize("flag", ["nwhc", "channels=0", "nchw,nhcwb16"])
def test_a_form_that_is_none_is_refused(flag, chip, run):
    assert "--dumps" in run(TRACE, "in.npy --dumps", flag, status=2).stderr
