"""Measures a converted matrix: the error of its weights, of its output, and of the whole model."""

from __future__ import annotations

import numpy as np

from qtool.ops.base import Tally
from qtool.ops.factor import doubt_for
from qtool.ops.products import Each, MatrixStatistics, diagonal, through_gradients, traces
from qtool.types.dtype import NDArray


def measure(
    weights: NDArray, restored: NDArray, known: MatrixStatistics, fitted: bool, each: Each
) -> Tally:
    """Compare what the codes stand for with the weights. This overwrites `restored`.

    Codes that were `fitted` to few tokens do well on those alone. Their error is then moved toward
    the one that they have on inputs that are independent, as all other inputs are to them.
    """
    errors = np.subtract(restored, weights, out=restored)
    columns, error_columns = _column_sums(weights, weights), _column_sums(errors, errors)
    tally = Tally(
        signal=float(columns.sum()),
        noise=float(error_columns.sum()),
        max_error=float(max(errors.max(), -errors.min())),
    )
    if known.products is None:
        tally.output_signal = float(columns @ known.squares)
        tally.output_noise = float(error_columns @ known.squares)
        return tally
    if known.target is not None:
        errors += weights - known.target
    partners = [errors]
    if (weighted := through_gradients(errors, known, each)) is not None:
        partners.append(weighted)
    tally.output_signal, *noises = traces(
        [(weights, [weights]), (errors, partners)], known.products, each
    )
    found = np.array(noises)
    if fitted and (doubt := doubt_for(len(columns), known.tokens)):
        squares = diagonal(known.products)
        independent = np.array([_column_sums(errors, other) @ squares for other in partners])
        found += doubt * (independent - found)
    tally.output_noise = float(found[0])
    if weighted is not None:
        tally.predicted_kl = float(found[1]) / 2
    return tally


def _column_sums(first: NDArray, second: NDArray) -> NDArray:
    return np.asarray(np.einsum("ij,ij->j", first, second, dtype=np.float64))
