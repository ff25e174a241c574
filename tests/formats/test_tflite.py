"""`.tflite` as a file format: its constants, what `inspect` shows, and damaged files."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same

import qtool

if sys.platform != "linux":
    pytest.skip("the test extra has LiteRT on Linux only", allow_module_level=True)

import operator_cases
from layer_cases import KINDS, case
from tflite_models import Builder, schema, small_resnet, with_a_delay_line

from qtool.formats.tflite_model import parse

ROUNDS = int(os.environ.get("QTOOL_FUZZ_ROUNDS", 400))
RARER = re.compile("(rearranging|choosing|resize|svdf|matrices)-int8")
WEIGHTS = np.arange(-7, 8).reshape(3, 5)


def dense(weights="int8", name="dense/w:0"):
    b = Builder()
    x = b.input((1, 5), "int8", 0.5, 3, name="x")
    w = b.constant(WEIGHTS, weights, [0.25, 0.5, 1], name=name)
    bias = b.constant([1, 2, 3], "int32", [0.125, 0.25, 0.5], name="bias")
    y = b.tensor((1, 3), "int8", 2.0, -1, name="y")
    b.layer("fully_connected", [x, w, bias], y, fused_activation_function="relu")
    return b


def saved(builder):
    Path("m.tflite").write_bytes(builder.build())
    return "m.tflite"


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_constant_is_a_tensor_for_any_command(run, dtype):
    run("dequantize", saved(dense(dtype)) + ":dense/w:0")
    assert_same(np.load("m.dequantized.npy"), np.float32(WEIGHTS * [[0.25], [0.5], [1]]))
    assert qtool.load("m.tflite:dense/w:0").dtype == dtype


def test_a_model_is_known_by_its_bytes_and_is_never_written(run):
    os.rename(saved(dense()), "model.bin")
    assert "its operators" in run("dequantize model.bin --tensor dense* -o w.npz").stderr
    assert "does not write" in run("cast w.npz --dtype f16 -o w.tflite", status=2).stderr
    assert "qtool trace" in run("inspect model.bin:y", status=2).stderr


def test_inspect_lists_operators_tensors_and_parameters(run, report):
    found = report("inspect", saved(dense()))
    [layer] = found["model"]["operators"]
    assert layer["name"] == "000_fully_connected" and layer["inputs"] == ["x", "dense/w:0", "bias"]
    assert layer["options"]["fused_activation_function"] == "relu"
    assert layer["outputs"] == [
        {"name": "y", "shape": [1, 3], "dtype": "int8", "scale": 2.0, "offset": -1}
    ]
    assert [(t["name"], t["axis"]) for t in found["tensors"]] == [("dense/w:0", 0), ("bias", 0)]
    text = run("inspect m.tflite").stdout
    assert all(word in text for word in ("000_fully_connected", "scale 0.5, offset 3", "relu"))


def test_names_that_repeat_get_their_index(folder):
    assert list(qtool.load_all(saved(dense(name="bias")))) == ["bias#1", "bias#2"]


def test_a_bias_with_the_axis_of_its_weights_is_read(folder):
    b = dense()
    b.graph.tensors[2].quantization.quantizedDimension = 3
    assert qtool.load(saved(b) + ":bias").axis == 0


@pytest.mark.parametrize("newer, older", [(9, 0), (0, 9)])
def test_an_operators_code_is_the_larger_of_two_fields(newer, older):
    b = dense()
    [code] = b.model.operatorCodes
    code.builtinCode, code.deprecatedBuiltinCode = newer, older
    assert parse(b.build(), "").nodes[0].operator == "fully_connected"


def test_a_buffer_may_lie_after_the_schemas_part(folder):
    b = dense()
    buffer = b.model.buffers[1]
    data, buffer.data, buffer.offset, buffer.size = buffer.data.tobytes(), None, 4099, 15
    Path("m.tflite").write_bytes(b.build().ljust(4099, b"\0") + data)
    assert_same(qtool.load("m.tflite:dense/w:0"), np.int8(WEIGHTS))
    os.truncate("m.tflite", 4100)
    with pytest.raises(qtool.InputError, match="damaged TFLite model"):
        qtool.load_all("m.tflite")


def test_fields_and_types_that_are_newer_than_the_library(folder):
    b = dense()
    b.graph.operators[0].builtinOptions.quantSpec = np.uint8([1])
    with pytest.raises(qtool.InputError, match="the field quant_spec"):
        qtool.trace(saved(b), np.zeros(5, np.int8))
    b = dense()
    b.graph.tensors[1].externalBuffer, b.graph.tensors[1].buffer = 1, 0
    with pytest.raises(qtool.InputError, match="the field external_buffer"):
        qtool.trace(saved(b), np.zeros(5, np.int8))
    for name, size in {"int2": 2, "uint4": 4, "float8_e4m3fn": 8, "float8_e5m2": 8}.items():
        b = dense()
        b.constant(np.ones(size), "uint8", name="new")
        b.graph.tensors[-1].type = getattr(schema.TensorType, name.upper())
        b.graph.tensors[-1].shape = [8]
        assert qtool.load(saved(b) + ":new").dtype == name


def test_other_commands_do_not_load_the_schema():
    code = (
        "import sys, qtool.api.arrays, qtool.commands.trace, qtool.commands.inspect\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert b"qtool.commands.trace" in loaded and not {b"tflite", b"flatbuffers"} & {*loaded.split()}


def test_a_damaged_model_gives_an_error_or_a_trace_and_never_a_crash(folder, rng):
    models = [(small_resnet(rng), [np.zeros((1, 8, 8, 3), np.int8)])]
    small = [kind for kind in KINDS if kind.endswith(("weighted", "moving", "pool", "mean"))]
    models += [case(kind, "int8", 0) for kind in small]
    models += [operator_cases.case(kind, 0) for kind in operator_cases.KINDS if RARER.search(kind)]
    models.append((with_a_delay_line(rng), [np.zeros((2, 1, 4), np.int8)]))
    chance, errors = random.Random(0), 0
    for _ in range(ROUNDS):
        content, inputs = chance.choice(models)
        at = chance.randrange(len(content))
        new = chance.choice([chance.randbytes(1), b"\0", b"\x01", b"\xff", b"\xff" * 4, None])
        Path("m.tflite").write_bytes(
            content[:at] + (new + content[at + len(new) :] if new else b"")
        )
        try:
            qtool.load_all("m.tflite")
            qtool.trace("m.tflite", *inputs, match=chance.choice(["tflite", "xnnpack"]))
        except qtool.InputError:
            errors += 1
    assert ROUNDS // 5 < errors < ROUNDS
