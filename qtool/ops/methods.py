"""The ways to calibrate: each value of --calibrate is one row."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from qtool.ops.factor import Factor
from qtool.ops.gptq import round_with_feedback
from qtool.ops.products import MatrixStatistics
from qtool.ops.rounders import Rounder
from qtool.ops.sharing import Each
from qtool.types.dtype import NDArray

# Gives a matrix new codes, from its weights, its statistics and the factor of their products.
ChooseCodes = Callable[[NDArray, MatrixStatistics, Factor, Rounder, Each], None]


class Method(NamedTuple):
    """By default, a block's scale follows from its range, and each value gets the nearest code."""

    name: str
    clips: bool = False  # whether the range ends at a percentile
    searches: bool = False  # whether it tries several scales, for the least weighted error
    choose_codes: ChooseCodes | None = None
    runs_model: bool = False  # whether each layer's statistics come from the model converted so far


MINMAX = Method("minmax")
MSE = Method("mse", searches=True)
PERCENTILE = Method("percentile", clips=True)
GPTQ = Method("gptq", searches=True, choose_codes=round_with_feedback)
BEST = GPTQ._replace(name="best", runs_model=True)

METHODS = {method.name: method for method in (MINMAX, MSE, PERCENTILE, GPTQ, BEST)}
