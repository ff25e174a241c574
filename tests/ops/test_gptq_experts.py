"""GPTQ on a stack of experts, each with statistics of its own."""

import numpy as np
import pytest
from conftest import assert_same
from gptq_cases import (
    CASES,
    choices,
    layer,
    output_sqnr,
    plain_gptq,
    products_of,
    products_of_experts,
    values_of,
)

import qtool
from qtool.arrays import Memory
from qtool.errors import InputError, Notice

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("dtype", ["int4", "int2"])
def test_experts_may_end_inside_a_byte(dtype):
    weights, inputs = layer(9, 33)
    products = products_of_experts(inputs, 3)
    options = {"calibrate": "gptq", "dtype": dtype, "block_size": 11}
    stack = qtool.quantize(weights.reshape(3, 3, 33), products=products, **options)
    allowed = choices(stack)
    for expert, got in enumerate(values_of(stack)):
        rows = slice(3 * expert, 3 * expert + 3)
        assert_same(got, plain_gptq(weights[rows], products[expert], allowed[:, expert]))


@pytest.mark.parametrize("case", ["int4", "q4_0"])
def test_each_expert_has_its_own_statistics_and_one_may_have_none(case):
    layers = [layer(4, 64, seed) for seed in range(3)]
    weights = np.array([weights for weights, _ in layers])
    products = np.array([products_of(inputs) for _, inputs in layers])
    products[1] = 0
    with pytest.warns(Notice, match="an expert or a layer saw no input"):
        stack = values_of(
            qtool.quantize(weights, calibrate="gptq", products=products, **CASES[case])
        )
    for expert in (0, 2):
        options = dict(calibrate="gptq", products=products[expert], **CASES[case])
        assert_same(stack[expert], values_of(qtool.quantize(weights[expert], **options)))
    alike = qtool.quantize(weights[1], importance=np.ones(64), **CASES[case])
    assert_same(stack[1], values_of(alike))


@pytest.mark.parametrize("case", ["int4", "nvfp4", "q4_0"])
def test_nan_in_one_expert_leaves_the_codes_of_the_others(case):
    weights, inputs = layer(12, 64)
    products = products_of_experts(inputs, 3)
    weights, options = weights.reshape(3, 4, 64), dict(calibrate="gptq", **CASES[case])
    weights[2, 1, 7] = 0
    wanted = qtool.quantize(weights, products=products, **options)
    weights[2, 1, 7] = np.nan
    with pytest.raises(InputError, match=r"1 NaN, the first at \[2, 1, 7\]"):
        qtool.quantize(weights, products=products, **options)
    assert_same(qtool.quantize(weights, products=products, nan="zero", **options).data, wanted.data)


@pytest.mark.parametrize("case", ["int4", "nvfp4", "q4_k"])
def test_experts_on_several_threads_get_the_codes_of_one_thread(case, device):
    weights, inputs = layer(30, 256)
    products = products_of_experts(inputs, 5)
    options = dict(calibrate="gptq", products=products, stats=True, **CASES[case])
    wanted = qtool.quantize(weights.reshape(5, 6, 256), threads=1, **options)
    got = qtool.quantize(weights.reshape(5, 6, 256), threads=3, device=device, **options)
    assert_same(got.data, wanted.data)
    assert (got.saturated, got.output_sqnr_db) == (wanted.saturated, wanted.output_sqnr_db)


@pytest.mark.parametrize("case", ["int4-signed", "uint4", "nvfp4", "mxfp4"])
def test_an_expert_is_measured_without_the_scales_of_later_ones(case, monkeypatch):
    class Dirty(Memory):
        """New memory may hold anything. All ones are NaN in any type of scales."""

        def __init__(self, dtype, shape, data=None):
            super().__init__(dtype, shape, data)
            if data is None:
                self.data.view(np.uint8)[:] = 255

    weights, inputs = layer(12, 64)
    products = products_of_experts(inputs, 3)
    options = dict(calibrate="gptq", products=products, stats=True, threads=1, **CASES[case])
    monkeypatch.setattr("qtool.run.held.Memory", Dirty)
    tensor = qtool.quantize(weights.reshape(3, 4, 64), **options)
    restored = values_of(tensor).reshape(12, 64)
    assert tensor.sqnr_db == pytest.approx(output_sqnr(weights, restored, np.eye(64)), 1e-6)
