"""Steps on two operands `x` and `y` that broadcast, and the operators that rescale neither."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from qtool.errors import InputError
from qtool.graph.codes import all_codes, in_pieces, multiplier_of, rescaled
from qtool.graph.model import Layer
from qtool.graph.records import BYTES, NUMBERS, REFERENCE, Operator, Rule, exact
from qtool.graph.shapes import require_shape
from qtool.graph.step import Step, output_in
from qtool.ops.base import Chunk, Parameters
from qtool.ops.look_up import LookUp
from qtool.run.stream import Stream
from qtool.types.dtype import NDArray
from qtool.types.table import BOOL

Formula = Callable[[NDArray, NDArray], NDArray]
PAIR = ("x", "y")
TABLE_PAYS = 1 << 13  # values in one call, which is seldom the only one


@dataclass(frozen=True, eq=False)
class PairStep(Step):
    """A function of two values, on the host. For many bytes, it becomes a table of all pairs."""

    function: Formula

    @cached_property
    def _table(self) -> LookUp:
        x, y = (all_codes(value) for value in self.reads)
        parts = np.split(x[:, None], 8)  # larger ones would each map new memory
        results = np.concatenate([self.function(part, y) for part in parts])
        return LookUp(results.astype(self.layer.output.dtype.storage).view(np.uint8))

    def compute(self, stream: Stream, *arrays: NDArray) -> NDArray:
        return self._compute_in(None, stream, *arrays)

    def _compute_in(self, room: NDArray | None, stream: Stream, *arrays: NDArray) -> NDArray:
        output = self.layer.output
        a, b = np.broadcast_arrays(*aligned(output.shape, arrays))
        has_bytes = all(value.dtype in BYTES for value in self.reads) and output.dtype.bits == 8
        with np.errstate(all="ignore"):
            if not (has_bytes and a.size >= TABLE_PAYS):
                return in_pieces(self.function, output, a, b)
            kernel = stream.host_kernel(self._table)
        out = output_in(room, a.size, output.dtype)
        first, second, results = (array.ravel().view(np.uint8) for array in (a, b, out))
        kernel(Chunk(0, a.size, first, results, Parameters(second)))
        return out


def pairwise(layer: Layer, function: Formula, **numbers: ArrayLike) -> Step:
    x, y = layer.x, layer.input("y")
    require_shape(layer, np.broadcast_shapes(x.shape, y.shape))
    return PairStep(layer, (x, y), function, numbers=numbers)


def aligned(shape: tuple[int, ...], arrays: tuple[NDArray, ...]) -> list[NDArray]:
    """Give arrays the axes that they lack beside a tensor's shape, after the examples' axis."""
    return [x.reshape(len(x), *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:]) for x in arrays]


def as_stored(layer: Layer, rule: Rule, formula: Formula) -> Step:
    """Apply a formula to the values as they are, in their own type, and then the activation."""
    if layer.x.dtype is not layer.input("y").dtype:
        raise InputError(f"qtool lacks it on {layer.x.dtype} and {layer.input('y').dtype}")
    if "activation" not in layer.options:
        return pairwise(layer, formula)
    low, high = layer.options["activation"]
    return pairwise(layer, lambda a, b: np.clip(formula(a, b), low, high))


def on_numbers(formula: Formula) -> Rule:
    """Return the rule for floats and for integers that are no codes."""
    return Rule(REFERENCE, NUMBERS, partial(as_stored, formula=formula))


def compare_codes(layer: Layer, rule: Rule, formula: Formula) -> Step:
    """Compare the two sides, after each gets 8 spare bits and is multiplied by its scale."""
    sides = [(value.offset, multiplier_of(value.scale)) for value in (layer.x, layer.input("y"))]

    def real(codes: NDArray, offset: int, multiplier: tuple[int, int]) -> NDArray:
        return rescaled(codes.astype(np.int64) - offset << 8, multiplier, rule.rounding)

    return pairwise(layer, lambda a, b: formula(real(a, *sides[0]), real(b, *sides[1])))


def _comparison(formula: np.ufunc) -> Operator:
    on_codes = Rule(REFERENCE, BYTES, partial(compare_codes, formula=formula), "double")
    on_others = Rule(REFERENCE, (*NUMBERS, BOOL), partial(as_stored, formula=formula))
    return Operator(formula.__name__, PAIR, [on_codes, on_others])


def _floor_of_quotient(a: NDArray, b: NDArray) -> NDArray:
    return np.asarray(np.floor(a / b.astype(np.float64)) if a.dtype.kind == "f" else a // b)


COMPARISONS = np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal
RECORDS = [
    exact("maximum", PAIR, partial(as_stored, formula=np.maximum)),
    exact("minimum", PAIR, partial(as_stored, formula=np.minimum)),
    exact("logical_and", PAIR, partial(as_stored, formula=np.logical_and), [BOOL]),
    exact("logical_or", PAIR, partial(as_stored, formula=np.logical_or), [BOOL]),
    Operator("floor_div", PAIR, [on_numbers(_floor_of_quotient)]),
    Operator("floor_mod", PAIR, [on_numbers(np.mod)]),
    *map(_comparison, COMPARISONS),
]
