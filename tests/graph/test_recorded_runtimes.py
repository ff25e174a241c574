"""The runtimes that do not run in the tests, against digests of what they gave.

Each case in the record has its seeds, and then the digest of the real runtime's outputs. The
versions are those of docs/reference/runtimes.md.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT

pytest.importorskip("ai_edge_litert")

import layer_cases
import operator_cases
from tflite_models import Builder

import qtool

RECORD = json.loads((ROOT / "tests/data/trace-recordings.json").read_text())


def saved_case(name, seed):
    is_rarer = name in operator_cases.KINDS
    case = (
        operator_cases.case(name, seed)
        if is_rarer
        else layer_cases.case(*name.rsplit("-", 1), seed)
    )
    Path("m.tflite").write_bytes(case[0])
    return case[1]


@pytest.mark.parametrize("runtime, name", [(r, name) for r in RECORD for name in RECORD[r]])
def test_a_recorded_layer(runtime, name, folder):
    *seeds, wanted = RECORD[runtime][name].split()
    digest = hashlib.sha256()
    for seed in seeds:
        traced = qtool.trace("m.tflite", *saved_case(name, int(seed)), match=runtime, threads=1)
        digest.update([*traced.values()][-1].data.tobytes())
    assert digest.hexdigest()[:12] == wanted


def test_expect_tells_two_versions_apart(folder, run, report):
    np.save("in.npy", *saved_case("relu-unary-int16", 0))
    run("trace m.tflite in.npy --match tflite-2026.09 -o chip.npy")
    fitting = report("trace m.tflite in.npy --expect chip.npy", status=1)["expect"]["reproduced_by"]
    assert "tflite-2026.09" in fitting and "tflite" not in fitting


@pytest.mark.parametrize(
    "options",
    [{"fused_activation_function": "relu"}, {"stride_h": 2}, {"stride_h": 2, "stride_w": 2}],
)
def test_cmsis_nn_refuses_what_it_gets_wrong(options, folder, rng):
    b = Builder()
    b.weighted(rng, "transpose_conv", b.input((1, 3, 3, 2), "int8", 0.1), 2, (4, 4), **options)
    Path("m.tflite").write_bytes(b.build())
    with pytest.raises(qtool.InputError, match="does not copy"):
        qtool.trace("m.tflite", np.zeros(18, np.int8), match="cmsis-nn")
