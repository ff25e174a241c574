"""The error of a layer's output, and the KL divergence that it predicts."""

import numpy as np
import pytest
from conftest import assert_same
from gptq_cases import CASES, INT4, Observed, layer, output_sqnr, products_of, values_of

import qtool
from qtool.errors import CheckError
from qtool.ops.output_error import measure
from qtool.ops.sharing import in_turn

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("case", ["int4", "fp8", "q4_k", "q8_0"])
def test_importance_alone_gives_the_error_for_inputs_that_are_independent(case):
    weights, inputs = layer(16, 256)
    squares = products_of(inputs).diagonal()
    tensor = qtool.quantize(weights, importance=squares, stats=True, **CASES[case])
    wanted = output_sqnr(weights, values_of(tensor), np.diag(np.sqrt(squares)))
    assert tensor.output_sqnr_db == pytest.approx(wanted, 1e-5)
    unmeasured = qtool.quantize(weights, importance=squares, **CASES[case])
    assert_same(tensor.data, unmeasured.data)


@pytest.mark.parametrize("band", [1, 525])
def test_the_errors_of_a_tall_matrix_are_those_of_the_formulas(band, rng):
    weights, inputs = layer(4200, 288)
    products, spread = products_of(inputs), rng.normal(size=(8, 4200))
    gradients, rows = products_of(spread) + np.eye(4200, dtype="f4"), rng.permutation(4200)
    statistics = Observed(weights, products, gradients, rows, band).of(None)
    errors = rng.normal(0, 0.1, weights.shape).astype("f4")
    restored = weights + errors
    errors = (restored - weights).astype("f8")
    tally = measure(weights, restored, statistics.matrix(0, weights), False, in_turn)
    mixed = errors @ products
    twice_kl = sum(
        np.sum(gradients[np.ix_(part, part)] @ errors[part] * mixed[part])
        for part in rows.reshape(-1, band)
    )
    assert tally.max_error == np.abs(errors).max()
    assert tally.noise == pytest.approx(np.square(errors).sum(), 1e-12)
    assert tally.output_signal == pytest.approx(np.sum(weights.astype("f8") @ products * weights))
    assert tally.output_noise == pytest.approx(np.sum(mixed * errors))
    assert tally.predicted_kl == pytest.approx(twice_kl / 2)


def test_min_sqnr_judges_the_output():
    weights, inputs = layer(16, 256)
    options = dict(products=products_of(inputs), min_sqnr=24, **INT4)
    assert qtool.quantize(weights, calibrate="gptq", **options).sqnr_db < 24
    with pytest.raises(CheckError, match=r"output SQNR 2\d\.\d\d dB is below --min-sqnr 24"):
        qtool.quantize(weights, **options)
