"""Estimates what an error in each weight of a tensor adds to the model's KL divergence."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qtool.arrays import Entry, Reader
from qtool.models.calibration.lookup import ModelStatistics, is_readable
from qtool.ops.factor import factorize
from qtool.ops.gptq import row_factor
from qtool.ops.products import Band, MatrixStatistics
from qtool.ops.sharing import Each, each_or_within
from qtool.run.blas import one_blas_thread
from qtool.run.matrices import each_matrix
from qtool.run.stream import Stream
from qtool.types.dtype import NDArray


class Sensitivity(NamedTuple):
    """A tensor whose nearest codes have the errors E adds about sum(rows * columns * E^2) to the
    model's KL divergence, once GPTQ has chosen its codes."""

    rows: NDArray  # [experts or 1, N], in the tensor's own order
    columns: NDArray  # [experts or 1, K]


def sensitivity_of(
    entry: Entry[Reader], model: ModelStatistics, stream: Stream
) -> Sensitivity | None:
    """Return None without the tensor's gradients. This reads it, and factors its products."""
    statistics, values = model.of(entry), entry.values
    if not (statistics and statistics.gradients and is_readable(entry)):
        return None
    size = values.size // statistics.experts

    def of_expert(expert: int, own: Stream) -> Sensitivity | None:
        weights = values.dtype.decode(values.chunk(expert * size, size), size)
        known = statistics.matrix(expert, weights.reshape(-1, values.shape[-1]))
        return _of_matrix(known, own.each)

    found = each_matrix(stream, [size] * statistics.experts, of_expert)
    if None in found:
        return None
    return Sensitivity(*map(np.stack, zip(*found, strict=True)))


@one_blas_thread()
def _of_matrix(known: MatrixStatistics, each: Each) -> Sensitivity | None:
    if known.products is None or known.row_squares is None:
        return None
    tokens, rows = known.tokens, known.row_squares.astype(np.float64) / 2
    factor = factorize(known.products, np.arange(len(known.squares)), tokens, each)
    columns = factor.costs(tokens, each)

    def weigh(band: Band, within: Each) -> None:
        if rows[band.rows].any():
            rows[band.rows] = row_factor(band, tokens, within).costs(tokens, within) / 2

    each_or_within(known.bands, weigh, each)
    return Sensitivity(rows, columns)
