"""Measures a converted matrix: the error of its weights, of its output, and of the whole model."""

from __future__ import annotations

import numpy as np

from qtool.ops.base import Tally
from qtool.ops.factor import doubt_for
from qtool.ops.products import MatrixStatistics, diagonal, through_gradients, traces
from qtool.ops.sharing import Each, pieces, results_of
from qtool.types.dtype import NDArray


def measure(
    weights: NDArray, restored: NDArray, known: MatrixStatistics, fitted: bool, each: Each
) -> Tally:
    """Compare what the codes stand for with the weights. This overwrites `restored`.

    Codes that were `fitted` to few tokens do well on those alone. Their error is then moved toward
    the one that they have on inputs that are independent, as all other inputs are to them.
    """
    errors = restored

    def compare(rows: slice) -> tuple[NDArray, NDArray, float]:
        own, error = weights[rows], errors[rows]
        error -= own
        found = _column_sums(own, own), _column_sums(error, error), max(error.max(), -error.min())
        if known.target is not None:  # the output's error is that against the target
            error += own - known.target[rows]
        return found

    signals, noises, peaks = zip(*results_of(pieces(*weights.shape), compare, each), strict=True)
    columns, error_columns = np.sum(signals, axis=0), np.sum(noises, axis=0)
    tally = Tally(
        signal=float(columns.sum()), noise=float(error_columns.sum()), max_error=float(max(peaks))
    )
    if known.products is None:
        tally.output_signal = float(columns @ known.squares)
        tally.output_noise = float(error_columns @ known.squares)
        return tally
    partners = [errors]
    if (weighted := through_gradients(errors, known, each)) is not None:
        partners.append(weighted)
    tally.output_signal, *by_partner = traces(
        [(weights, [weights]), (errors, partners)], known.products, each
    )
    found = np.array(by_partner)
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
