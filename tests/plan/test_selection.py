"""Which tensors of a container are converted: defaults, globs and recipes."""

from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same

import qtool


@pytest.fixture(autouse=True)
def tensors(folder, rng):
    arrays = {
        "a/kernel": rng.standard_normal((4, 32), np.float32),
        "a/bias": rng.standard_normal(4, np.float32),
        "b[0]/kernel": rng.standard_normal((4, 32)).astype(np.float16),
        "step": np.int64(7),
    }
    qtool.save("w.h5", arrays)
    return arrays


def types(path):
    return {name: tensor.dtype for name, tensor in qtool.load_all(path).items()}


@pytest.mark.parametrize(
    "command, converted",
    [
        ("quantize w.h5", ["a/bias", "a/kernel", "b[0]/kernel"]),
        ("quantize w.h5 --axis 0", ["a/kernel", "b[0]/kernel"]),
        ("quantize w.h5 --tensor '*' --skip '*bias'", ["a/kernel", "b[0]/kernel"]),
        ("quantize w.h5 --tensor 'b[0]/kernel' --tensor /a/bias", ["a/bias", "b[0]/kernel"]),
        ("cast w.h5 --dtype bf16", ["a/bias", "a/kernel", "b[0]/kernel"]),
        ("cast w.h5 --dtype bf16 --tensor step", ["step"]),
        ("cast w.h5 --dtype int8", ["a/bias", "a/kernel", "b[0]/kernel", "step"]),
    ],
)
def test_the_others_are_copied(command, converted, tensors, report):
    assert sorted(t["name"] for t in report(command, "-o out.h5")["tensors"]) == converted
    out = qtool.load_all("out.h5")
    for name in tensors.keys() - converted:
        assert_same(out[name], tensors[name])


def test_one_npy_takes_one_tensor(run, tensors):
    assert "'a/bias', 'a/kernel'" in run("quantize w.h5 -o out.npy", status=2).stderr
    run("quantize w.h5 --tensor a/bias -o out.npy")
    assert_same(np.load("out.npy"), qtool.quantize(tensors["a/bias"]))


def test_nothing_to_convert_is_an_error(run):
    assert "no tensor is selected" in run("dequantize w.h5", status=2).stderr


RECIPE = """\
[[rule]]
tensor = "b*"   # größer
skip = true

[[rule]]
tensor = "*/kernel"
dtype = "int4"
block-size = 16
asymmetric = true
scale_dtype = "bfloat16"
"""


@pytest.mark.parametrize("text", [RECIPE, "\ufeff" + RECIPE.replace("\n", "\r\n")])
def test_the_first_rule_wins_and_flags_serve_the_rest(text, run, tensors):
    Path("r.toml").write_bytes(text.encode())
    plan = run("quantize w.h5 --recipe r.toml --dtype int16 --dry-run").stderr
    assert "blocks of 16" in plan and "would write w.quantized.h5" in plan
    assert not Path("w.quantized.h5").exists()
    run("quantize w.h5 --recipe r.toml --dtype int16")
    assert types("w.quantized.h5") == {
        "a/kernel": "int4",
        "a/bias": "int16",
        "b[0]/kernel": "float16",
        "step": "int64",
    }
    want = qtool.quantize(
        tensors["a/kernel"], dtype="int4", block_size=16, symmetric=False, scale_dtype="bf16"
    )
    assert_same(qtool.dequantize(qtool.load("w.quantized.h5:a/kernel")), qtool.dequantize(want))


@pytest.mark.parametrize(
    "text, message",
    [
        ('[[rule]]\ntensor = "*"\nbits = 4', "rule 1: unknown key 'bits'"),
        ('[[rule]]\ntensor = "c*"\nskip = true', "'c*' matches none"),
        ('[[rule]]\ntensor = "*"\n[[rule]]\ntensor = "a/*"', "earlier rules take all"),
        ('[[rule]]\ntensor = "*"\nskip = "no"', "skip must be true or false"),
        ('[[rule]]\ntensor = "*"\ndtype = "int3"', "rule 1: --dtype cannot be 'int3'"),
        ('[[rule]]\ntensor = "*"\nskip = true\naxis = 0', "no use for 'axis'"),
        ("[[rule]]\nskip = true", "no tensor ="),
        ('[rule]\ntensor = "*"', "two brackets"),
        ('dtype = "int4"', "unknown key 'dtype'"),
        ("[[rule]]\ntensor = *", "line 2"),
        ('[[rule]]\ntensor =\xa0"*"', r"tensor =\xa0"),
        ('[[rule]]\ntensor = "*"'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_recipes(text, message, run):
    Path("r.toml").write_bytes(text.encode() if isinstance(text, str) else text)
    assert message in run("quantize w.h5 --recipe r.toml", status=2).stderr


def test_a_plan_says_once_what_all_its_tensors_share(run):
    plan = run("quantize w.h5 --dtype int4 --block-size 16 --dry-run").stderr.splitlines()
    assert plan[2].split()[:5] == ["a/kernel", "4x32", "float32", "->", "int4"]
    assert plan[3].split()[:5] == ["b[0]/kernel", "4x32", "float16", "->", "int4"]
    assert [line for line in plan if "blocks" in line] == [
        "2 tensors, offset 0, blocks of 16 along axis 1"
    ]
