"""The codes that GPTQ gives one matrix."""

import warnings

import numpy as np
import pytest
from conftest import assert_same
from gptq_cases import (
    CASES,
    INT4,
    STORED,
    Observed,
    choices,
    layer,
    output_sqnr,
    plain_gptq,
    products_of,
    values_of,
)

import qtool
from qtool.errors import InputError, Notice
from qtool.ops.methods import METHODS, Method

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("case", CASES)
def test_the_blocked_algorithm_equals_the_plain_one(case):
    weights, inputs = layer(3, 768 if case in ("int4", "q4_k") else 512)
    products = products_of(inputs)
    tensor = qtool.quantize(weights, calibrate="gptq", products=products, **CASES[case])
    np.testing.assert_array_equal(values_of(tensor), plain_gptq(weights, products, choices(tensor)))


@pytest.mark.parametrize("case", CASES)
def test_it_gains_three_decibels_in_the_output_and_loses_in_the_weights(case):
    weights, inputs = layer(16, 256)
    options = dict(products=products_of(inputs), stats=True, **CASES[case])
    nearest = qtool.quantize(weights, **options)
    better = qtool.quantize(weights, calibrate="gptq", **options)
    assert better.output_sqnr_db > nearest.output_sqnr_db + 3
    assert better.sqnr_db < nearest.sqnr_db
    for tensor in (nearest, better):
        restored = values_of(tensor)
        assert tensor.output_sqnr_db == pytest.approx(output_sqnr(weights, restored, inputs), 1e-4)
        assert tensor.sqnr_db == pytest.approx(output_sqnr(weights, restored, np.eye(256)), 1e-6)


@pytest.mark.parametrize("case", STORED)
def test_independent_inputs_leave_nothing_to_make_up_for(case):
    weights = layer(6, 256)[0]
    weights[1, :64] = 0
    tensor = qtool.quantize(weights, calibrate="gptq", products=np.eye(256), **STORED[case])
    nearest = qtool.quantize(weights, calibrate="mse", importance=np.ones(256), **STORED[case])
    assert_same(tensor.scale, nearest.scale)
    assert_same(tensor.data, nearest.data)
    assert tensor.saturated == nearest.saturated


@pytest.mark.parametrize("case", ["int4", "nvfp4", "q4_k"])
def test_devices_and_threads_give_the_same_codes(case, device):
    weights, inputs = layer(5, 1280)
    options = dict(calibrate="gptq", products=products_of(inputs), **CASES[case])
    wanted = qtool.quantize(weights, device="cpu-ref", threads=1, **options)
    assert_same(qtool.quantize(weights, device=device, threads=3, **options).data, wanted.data)


@pytest.mark.parametrize("case", ["int4", "nvfp4", "q4_k", "iq3_s"])
def test_a_matrix_that_threads_share_in_pieces_gets_the_same_codes(case, monkeypatch):
    weights, inputs = layer(7, 256)
    options = {"calibrate": "gptq", "products": products_of(inputs), "stats": True}
    options |= CASES.get(case, {"dtype": case})
    wanted = qtool.quantize(weights, **options)
    monkeypatch.setattr("qtool.ops.sharing.PIECE_VALUES", 512)
    got = qtool.quantize(weights, threads=3, **options)
    assert_same(got.data, wanted.data)
    assert got.sqnr_db == pytest.approx(wanted.sqnr_db, 1e-12)


@pytest.mark.parametrize("float_type", ["f2", "f4", "f8"])
@pytest.mark.parametrize("case", ["uint4", "nvfp4", "q4_1"])
def test_fake_gives_what_the_codes_stand_for(case, float_type):
    weights, inputs = layer(4, 64)
    weights = weights.astype(float_type)
    options = dict(calibrate="gptq", products=products_of(inputs), **CASES[case])
    wanted = values_of(qtool.quantize(weights, **options)).astype(float_type)
    assert_same(qtool.quantize(weights, fake=True, **options), wanted)


def test_codes_serve_as_input():
    weights, inputs = layer(4, 64)
    options = dict(calibrate="gptq", products=products_of(inputs), **INT4)
    for first in ({"dtype": "int8"}, {"dtype": "int8", "axis": 0}):
        codes = qtool.quantize(weights, **first)
        wanted = qtool.quantize(qtool.dequantize(codes), **options)
        assert_same(qtool.quantize(codes, **options).data, wanted.data)


def dead(inputs):
    inputs[:, 3:40] = 0
    return inputs


@pytest.mark.parametrize("case", ["int4", "nvfp4", "q4_k"])
def test_dead_inputs_give_a_sound_result_and_a_warning(case):
    weights, inputs = layer(16, 256)
    options = dict(products=products_of(dead(inputs)), stats=True, **CASES[case])
    with pytest.warns(Notice, match="always 0"):
        tensor = qtool.quantize(weights, calibrate="gptq", **options)
    nearest = qtool.quantize(weights, **options)
    assert tensor.output_sqnr_db > nearest.output_sqnr_db + 3
    assert tensor.sqnr_db > qtool.quantize(weights, stats=True, **CASES[case]).sqnr_db - 6


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_size_of_the_statistics_does_not_matter(size):
    weights, inputs = layer(4, 64)
    options = dict(calibrate="gptq", stats=True, **INT4)
    size = 2.0 ** round(np.log2(size))
    scaled = qtool.quantize(weights, products=products_of(inputs) * size, **options)
    usual = qtool.quantize(weights, products=products_of(inputs), **options)
    assert_same(scaled.data, usual.data)
    assert scaled.output_sqnr_db == pytest.approx(usual.output_sqnr_db, 1e-5)


def test_a_huge_input_does_not_drown_the_others():
    weights, inputs = layer(16, 256)
    huge = inputs.copy()
    huge[:, 0] = np.random.default_rng(1).normal(0, 1e3, len(huge))
    weights[:, 0] = 0
    usual, beside = (
        values_of(qtool.quantize(weights, calibrate="gptq", products=products_of(x), **INT4))
        for x in (inputs, huge)
    )
    assert output_sqnr(weights, beside, inputs) > output_sqnr(weights, usual, inputs) - 1


def test_products_that_no_inputs_have_get_more_damping_or_an_error():
    weights, products = layer(4, 64)[0], np.eye(64)
    products[0, 1] = products[1, 0] = 1.3
    with warnings.catch_warnings(record=True, action="always") as caught:
        qtool.quantize(weights, calibrate="gptq", products=products, **INT4)
    assert "needed a damping of 30%" in str(caught[-1].message)
    products[0, 1] = products[1, 0] = 4
    with pytest.raises(InputError, match="no inputs can have these mean products"):
        qtool.quantize(weights, calibrate="gptq", products=products, **INT4)


def test_a_method_is_one_row(monkeypatch):
    def all_zero(weights, known, factor, rounder, each):
        rounder.store(np.zeros_like(weights))

    monkeypatch.setitem(METHODS, "zero", Method("zero", searches=True, choose_codes=all_zero))
    weights, inputs = layer(4, 64)
    for options in (INT4, {"dtype": "q4_0"}):
        tensor = qtool.quantize(
            weights, calibrate="zero", products=products_of(inputs), stats=True, **options
        )
        assert not values_of(tensor).any() and tensor.output_sqnr_db == 0


def plain_two_sided(weights, products, gradients, allowed):
    """One weight at a time, by Q = round(W + M^T E L - E), in float64."""

    def factor(matrix):
        squares = matrix.diagonal().astype("f8")
        order = np.argsort(squares)
        damped = matrix + 0.1 * np.diag(squares + np.median(squares))
        lower = np.linalg.cholesky(damped[np.ix_(order, order)])
        return order, lower / lower.diagonal()

    (rows, down), (columns, across) = factor(gradients), factor(products)
    errors, result = np.zeros(weights.shape), np.empty(weights.shape)
    for i in reversed(range(len(rows))):
        from_below = down[:, i] @ errors @ across
        for j in reversed(range(len(columns))):
            at = rows[i], columns[j]
            target = weights[at] + from_below[j] + errors[i] @ across[:, j]
            result[at] = allowed[:, *at][np.abs(allowed[:, *at] - target).argmin()]
            errors[i, j] = weights[at] - result[at]
    return result


@pytest.mark.parametrize("case", ["int4-signed", "nvfp4", "q4_1"])
def test_errors_move_between_the_rows_of_a_band_in_any_order(case, monkeypatch):
    monkeypatch.setattr("qtool.ops.gptq.TILE_ROWS", 11)
    weights, inputs = layer(32, 288)
    products, gradients = products_of(inputs), products_of(layer(1, 32, seed=1)[1])
    rows = np.random.default_rng(0).permutation(32)
    statistics = Observed(weights, products, gradients, rows, band=16)
    tensor = qtool.quantize(weights, statistics=statistics, **CASES[case])
    got, allowed = values_of(tensor), choices(tensor)
    for band in rows.reshape(2, 16):
        own = gradients[np.ix_(band, band)]
        wanted = plain_two_sided(weights[band], products, own, allowed[:, band])
        np.testing.assert_array_equal(got[band], wanted)
    reference = qtool.quantize(weights, statistics=statistics, device="cpu-ref", **CASES[case])
    assert_same(reference.data, tensor.data)


def test_nan_is_an_error_or_zero():
    weights, inputs = layer(4, 64)
    options = dict(calibrate="gptq", products=products_of(inputs), **INT4)
    weights[2, 7] = 0
    wanted = qtool.quantize(weights, **options)
    weights[2, 7] = np.nan
    with pytest.raises(InputError, match=r"1 NaN, the first at \[2, 7\]"):
        qtool.quantize(weights, **options)
    assert_same(qtool.quantize(weights, nan="zero", **options).data, wanted.data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs --activations"),
        ({"importance": np.ones(64)}, "give products, not importance"),
        ({"products": np.eye(64), "importance": np.ones(64)}, "only one of them"),
        ({"products": np.eye(32)}, r"shape \[32, 32\].*needs \[64, 64\]"),
        ({"products": np.tri(64)}, r"symmetric.*\[0, 1\]"),
        ({"products": -np.eye(64)}, "no negative diagonal"),
        ({"products": np.full((64, 64), np.nan)}, "finite"),
        ({"products": np.eye(64), "match": "onnxruntime"}, "--match does not go with gptq"),
        ({"products": np.eye(64), "scale": 1}, "excludes --scale"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        qtool.quantize(layer(4, 64)[0], dtype="int8", calibrate="gptq", **options)
