"""GPTQ and the error of a layer's output, on arrays."""

import warnings

import numpy as np
import pytest
from conftest import assert_same

import qtool
from qtool.arrays import Memory
from qtool.errors import CheckError, InputError, Notice
from qtool.ops.factor import factorize
from qtool.ops.methods import METHODS, Method
from qtool.ops.output_error import measure
from qtool.ops.products import keys_of
from qtool.ops.sharing import in_turn
from qtool.plan.statistics import TensorStatistics
from qtool.types.ggml import GGML_TYPES
from qtool.types.table import FLOAT32, INT64

pytestmark = pytest.mark.filterwarnings("error")

STORED = {
    "int4": {"dtype": "int4", "block_size": 32},
    "int4-signed": {
        "dtype": "int4",
        "block_size": 32,
        "signed_scales": True,
        "scale_dtype": "bfloat16",
    },
    "uint4": {"dtype": "uint4", "block_size": 64},
    "int4-down": {"dtype": "int4", "block_size": 2, "block_axis": 0},
    "int4-columns": {"dtype": "int4", "axis": 1},
    "int8": {"dtype": "int8", "axis": 0, "narrow_range": True},
    "uint8": {"dtype": "uint8"},
    "fp8": {"dtype": "fp8", "axis": 0},
    "fp8-tiles": {"dtype": "fp8", "block_size": (2, 128)},
    "nvfp4": {"dtype": "nvfp4"},
    "mxfp4": {"dtype": "mxfp4"},
}
CASES = STORED | {dtype.name: {"dtype": dtype.name} for dtype in GGML_TYPES if dtype.together == 1}
INT4 = STORED["int4"]


def layer(rows, width, seed=0):
    """Weights, and inputs that are correlated and of unequal size, as a model's are."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(4 * width, width // 8)) @ rng.normal(size=(width // 8, width))
    inputs = shared / np.sqrt(width // 8) + 0.3 * rng.normal(size=shared.shape)
    return rng.normal(size=(rows, width)).astype("f4"), inputs * rng.lognormal(0, 0.5, width)


def products_of(inputs):
    return (inputs.T @ inputs / len(inputs)).astype("f4")


def values_of(tensor):
    return np.asarray(qtool.dequantize(tensor), np.float64)


def output_sqnr(weights, restored, inputs):
    exact = weights.astype("f8") @ inputs.T
    return 10 * np.log10(np.square(exact).sum() / np.square(exact - restored @ inputs.T).sum())


def choices(tensor):
    """[code, row, column]: every value that each place could have with the tensor's scales."""
    entry = tensor._entry
    dtype, found = entry.values.dtype, []
    for code in range(1 << dtype.bits):
        codes = np.full(entry.values.size, code, np.uint8)
        level = dtype.element.decode(codes[:1])[0]
        if not np.isfinite(level) or (level == -128 and dtype.name in ("q8_0", "int8")):
            continue
        if dtype.self_scaled:
            blocks = dtype.packing.split(entry.values.data)
            data = dtype.packing.join(blocks._replace(codes=codes.reshape(blocks.codes.shape)))
        else:
            data = dtype.packing.pack(codes, dtype.bits).view(dtype.storage)
        constant = entry._replace(values=Memory(dtype, tensor.shape, data))
        found.append(values_of(qtool.Tensor(constant)))
    return np.array(found)


def plain_gptq(weights, products, allowed):
    """The published method, with our damping: column by column, by H's inverse, in float64."""
    weights, result = weights.astype("f8"), np.empty(weights.shape)
    squares = products.diagonal().astype("f8")
    inverse = np.linalg.inv(products + 0.1 * np.diag(squares + np.median(squares)))
    for column in np.argsort(-squares):
        nearest = np.abs(allowed[:, :, column] - weights[:, column]).argmin(axis=0)
        result[:, column] = allowed[nearest, np.arange(len(weights)), column]
        share = inverse[column] / inverse[column, column]
        weights -= np.outer(weights[:, column] - result[:, column], share)
        inverse -= np.outer(inverse[:, column], share)
    return result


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


@pytest.mark.parametrize("case", ["int4", "fp8", "q4_k", "q8_0"])
def test_importance_alone_gives_the_error_for_inputs_that_are_independent(case):
    weights, inputs = layer(16, 256)
    squares = products_of(inputs).diagonal()
    tensor = qtool.quantize(weights, importance=squares, stats=True, **CASES[case])
    wanted = output_sqnr(weights, values_of(tensor), np.diag(np.sqrt(squares)))
    assert tensor.output_sqnr_db == pytest.approx(wanted, 1e-5)
    unmeasured = qtool.quantize(weights, importance=squares, **CASES[case])
    assert_same(tensor.data, unmeasured.data)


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


@pytest.mark.parametrize("dtype", ["int4", "int2"])
def test_experts_may_end_inside_a_byte(dtype):
    weights, inputs = layer(9, 33)
    products = np.array([products_of(inputs[first::3]) for first in range(3)])
    options = {"calibrate": "gptq", "dtype": dtype, "block_size": 11}
    stack = qtool.quantize(weights.reshape(3, 3, 33), products=products, **options)
    allowed = choices(stack)
    for expert, got in enumerate(values_of(stack)):
        rows = slice(3 * expert, 3 * expert + 3)
        assert_same(got, plain_gptq(weights[rows], products[expert], allowed[:, expert]))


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


class Observed:
    """A model's statistics, for one matrix whose rows were observed in the order `rows`."""

    label, has_products = "statistics", True

    def __init__(self, weights, products, gradients, rows, band):
        bands = [gradients[np.ix_(part, part)] for part in rows.reshape(-1, band)]
        self.of = lambda entry: TensorStatistics(
            Memory.of(products.diagonal(), FLOAT32),
            Memory.of(products[np.tril_indices(len(products))][None], FLOAT32),
            row_keys=Memory.of(keys_of(weights[rows])[None], INT64),
            gradients=Memory.of([[g[np.tril_indices(band)] for g in bands]], FLOAT32),
        )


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


@pytest.mark.parametrize("case", ["int4", "nvfp4", "q4_0"])
def test_nan_in_one_expert_leaves_the_codes_of_the_others(case):
    weights, inputs = layer(12, 64)
    products = np.array([products_of(inputs[first::3]) for first in range(3)])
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
    products = np.array([products_of(inputs[first::5]) for first in range(5)])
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
    products = np.array([products_of(inputs[first::3]) for first in range(3)])
    options = dict(calibrate="gptq", products=products, stats=True, threads=1, **CASES[case])
    monkeypatch.setattr("qtool.run.calibrated.Memory", Dirty)
    tensor = qtool.quantize(weights.reshape(3, 4, 64), **options)
    restored = values_of(tensor).reshape(12, 64)
    assert tensor.sqnr_db == pytest.approx(output_sqnr(weights, restored, np.eye(64)), 1e-6)


def test_min_sqnr_judges_the_output():
    weights, inputs = layer(16, 256)
    options = dict(products=products_of(inputs), min_sqnr=24, **INT4)
    assert qtool.quantize(weights, calibrate="gptq", **options).sqnr_db < 24
    with pytest.raises(CheckError, match=r"output SQNR 2\d\.\d\d dB is below --min-sqnr 24"):
        qtool.quantize(weights, **options)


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


@pytest.mark.parametrize("mean", [0, 30])
def test_the_damping_does_not_inflate_the_cost_of_errors(mean, rng):
    """A head's inputs can have a large mean, which makes its pivots far larger than its costs."""
    width, tokens = 600, 6000
    x = rng.standard_normal((tokens, width)) + mean * rng.standard_normal(width)
    products = x.T @ x / tokens
    triangle = np.float32(products[np.tril_indices(width)])
    factor = factorize(triangle, np.arange(width), tokens, in_turn)
    moves = np.linalg.inv(factor.dense() + np.eye(width))
    exact = np.diag(moves @ products[np.ix_(factor.order, factor.order)] @ moves.T)
    damped = factor.pivots[factor.order] * factor.unit
    expected = np.minimum(2 * exact, damped).sum()
    assert factor.costs(tokens, in_turn).sum() == pytest.approx(expected, rel=0.1)
    assert damped.sum() > 20 * exact.sum() or not mean
    assert factor.costs(1, in_turn).sum() == pytest.approx(damped.sum(), rel=0.01)


def test_the_damping_of_a_few_huge_inputs_does_not_lower_the_cost_of_the_others(rng):
    """GPT-2's embedding has such inputs, and `--size` must not take it for robust."""
    width, tokens = 600, 6000
    x = rng.standard_normal((tokens, width))
    x[:, :8] += 300 * rng.standard_normal((tokens, 1))
    x[:, -1] = x[:, 0] * 3
    triangle = np.float32((x.T @ x / tokens)[np.tril_indices(width)])
    factor = factorize(triangle, np.arange(width), tokens, in_turn)
    shares = factor.costs(tokens, in_turn) / (factor.pivots * factor.unit)
    assert shares[8:-1] == pytest.approx(1) and np.median(shares[:8]) < 0.5
