"""What an error costs, as the factor of a matrix of products tells."""

import numpy as np
import pytest

from qtool.ops.factor import factorize
from qtool.ops.sharing import in_turn

pytestmark = pytest.mark.filterwarnings("error")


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
