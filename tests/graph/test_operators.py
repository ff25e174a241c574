"""The table of operators: one row adds one, and a misspelt name fails at once."""

from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same

import qtool
from qtool.graph.codes import ratio_of, rescaled, table_step
from qtool.graph.operators import OPERATORS
from qtool.graph.records import REFERENCE, SIGNED, Operator, Rule
from qtool.ops.base import round_to_integer
from qtool.ops.gemm import scaled_by

Builder = pytest.importorskip("tflite_models").Builder


def positive_part(layer, rule):
    return table_step(layer, lambda q: rescaled(q.clip(0), ratio_of(layer), rule.rounding))


def test_one_row_adds_an_operator_with_its_rule_and_its_mistakes(folder, report, monkeypatch):
    row = Operator("sign", ["x"], [Rule(REFERENCE, SIGNED, positive_part, "double")], ["rounding"])
    monkeypatch.setitem(OPERATORS, row.name, row)
    b, codes = Builder(), np.arange(-128, 128, dtype=np.int8)
    b.layer("sign", [b.input([256], "int8", 1.0)], b.tensor([256], "int8", 2.0))
    Path("m.tflite").write_bytes(b.build())
    assert_same(qtool.trace("m.tflite", codes)["000_sign"], np.int8(np.ceil(codes.clip(0) / 2)))
    np.save("in.npy", codes)
    np.save("chip.npy", codes.clip(0) // 2)
    causes = report("trace m.tflite in.npy --expect chip.npy", status=1)["expect"]["causes"]
    assert causes[0]["kind"] == "truncation"


@pytest.mark.parametrize(
    "misspelt",
    [
        lambda: Rule(REFERENCE, SIGNED, positive_part, "dubble"),
        lambda: Operator("sign", ["x"], [], ["ronding"]),
        lambda: Operator("sign", ["x"], [], states=["cell"]),
        lambda: scaled_by("dubble", *np.ones((3, 1), np.int64), 0),
        lambda: round_to_integer(np.ones(1), "half_even"),
    ],
)
def test_a_misspelt_name_fails(misspelt):
    with pytest.raises(ValueError, match=r"dubble|ronding|cell|half_even"):
        misspelt()
