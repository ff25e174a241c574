"""Operators on two operands `x` and `y` that broadcast. `a` and `b` are codes less their offsets.

Option: `pot_scale_int16` asks for plain shifts, if all scales are powers of two.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import takewhile

import numpy as np
from numpy.typing import ArrayLike

from qtool.errors import InputError
from qtool.graph.codes import (
    activation_limits,
    all_codes,
    clamped,
    in_pieces,
    looked_up,
    multiplier_of,
    named,
    power_of_two,
    rescaled,
)
from qtool.graph.model import Layer
from qtool.graph.records import (
    MICRO,
    OPTIMISED,
    REFERENCE,
    SIGNED,
    XNNPACK,
    Lanes,
    Operator,
    Rule,
)
from qtool.graph.shapes import require_shape, require_type
from qtool.graph.step import HostStep, Step
from qtool.ops.gemm import shift_away
from qtool.types.dtype import NDArray
from qtool.types.table import INT8, INT16

Formula = Callable[[NDArray, NDArray], NDArray]


def at_common_scale(layer: Layer, rule: Rule, sign: int = 1, shift_first: bool = False) -> Step:
    """Add or subtract: both inputs get spare low bits, and twice the larger of their scales."""
    first, second, scale = map(float, _scales(layer))
    common, spare = 2 * max(first, second), 15 if layer.x.dtype is INT16 else 20
    of_a, of_b = multiplier_of(first / common), multiplier_of(second / common)
    of_sum = multiplier_of(common / (2**spare * scale))

    def term(x: NDArray, m: int, n: int) -> NDArray:
        if shift_first:  # the multiplier's shift then rounds nothing
            return rescaled(x << spare >> n, (m, 0), rule.rounding)
        return rescaled(x << spare, (m, n), rule.rounding)

    def formula(a: NDArray, b: NDArray) -> NDArray:
        return rescaled(term(a, *of_a) + sign * term(b, *of_b), of_sum, rule.rounding)

    numbers = named(of_a, "input_") | named(of_b, "second_") | named(of_sum)
    return on_codes(layer, rule, formula, spare_bits=spare, **numbers)


def by_shifts(layer: Layer, rule: Rule, sign: int = 1) -> Step:
    """All scales are powers of two, so a rounding shift brings an input to the output's."""
    *own, wanted = (round(math.log2(scale)) for scale in _scales(layer))
    if max(own) != wanted:
        raise InputError("with powers of two as scales, the output's must be the larger input's")
    of_a, of_b = wanted - own[0], wanted - own[1]

    def formula(a: NDArray, b: NDArray) -> NDArray:
        return np.asarray(shift_away(a, of_a) + sign * shift_away(b, of_b))

    return on_codes(layer, rule, formula, input_shift=of_a, second_shift=of_b)


def by_one_shift(layer: Layer, rule: Rule, sign: int = 1) -> Step:
    """XNNPACK adds with two multipliers of up to 21 bits, and one shift that rounds ties up."""
    first, second, scale = _scales(layer)
    ratios = float(first / scale), float(second / scale)
    shift = 21 - math.frexp(max(ratios))[1]
    of_a, of_b = (round(math.ldexp(ratio, shift)) for ratio in ratios)

    def formula(a: NDArray, b: NDArray) -> NDArray:
        return np.asarray((a * of_a + sign * b * of_b + (1 << shift - 1)) >> shift)

    numbers = named((of_a, shift - 31), "input_") | named((of_b, shift - 31), "second_")
    return on_codes(layer, rule, formula, **numbers)


def product(layer: Layer, rule: Rule) -> Step:
    first, second, scale = map(float, _scales(layer))
    multiplier = multiplier_of(first * second / scale)
    return on_codes(
        layer, rule, lambda a, b: rescaled(a * b, multiplier, rule.rounding), **named(multiplier)
    )


def product_in_float(layer: Layer, rule: Rule) -> Step:
    first, second, scale = _scales(layer)
    real = first * second / scale
    return on_codes(
        layer, rule, lambda a, b: np.rint((a * b).astype(np.float32) * real), multiplier=real
    )


def on_codes(layer: Layer, rule: Rule, formula: Formula, **numbers: ArrayLike) -> Step:
    """Make a step from a formula that leaves out the offsets and the clamp."""
    x, y, output = layer.x, layer.input("y"), layer.output
    require_type(layer, x, y)
    limits, offsets = activation_limits(layer, rule), (x.offset, y.offset)

    def function(first: NDArray, second: NDArray) -> NDArray:
        steps = formula(first.astype(np.int64) - offsets[0], second.astype(np.int64) - offsets[1])
        return clamped(steps + output.offset, output, limits)

    return pairwise(layer, function, **numbers, clamp=list(limits))


def pairwise(layer: Layer, function: Formula, **numbers: ArrayLike) -> Step:
    """Make a step from a function of two values. For many bytes, it is a table of all pairs."""
    x, y, output = layer.x, layer.input("y"), layer.output
    require_shape(layer, np.broadcast_shapes(x.shape, y.shape))
    has_bytes = all(value.dtype.is_integer and value.dtype.bits == 8 for value in (x, y))

    @cache
    def table() -> NDArray:
        return in_pieces(function, output, all_codes(x)[:, None], all_codes(y))

    def compute(*arrays: NDArray) -> NDArray:
        rank = len(output.shape) + 1
        a, b = (np.expand_dims(v, tuple(range(1, 1 + rank - v.ndim))) for v in arrays)
        if has_bytes and max(len(a), len(b)) * output.size >= 2**15:
            return looked_up(table(), a, b)
        return in_pieces(function, output, a, b)

    return HostStep(layer, (x, y), compute, numbers=numbers)


def _scales(layer: Layer) -> tuple[np.float32, np.float32, np.float32]:
    return layer.x.scale, layer.input("y").scale, layer.output.scale


def _has_powers_of_two(layer: Layer) -> bool:
    is_wanted = layer.options.get("pot_scale_int16", False)
    return is_wanted and all(power_of_two(scale) is not None for scale in _scales(layer))


def _fits_one_shift(layer: Layer) -> bool:
    *own, scale = _scales(layer)
    return all(2**-10 <= each / scale < 2**8 for each in own)


def _fits_float_product(layer: Layer) -> bool:
    first, second, scale = _scales(layer)
    return bool(2**-16 <= first * second / scale < 2**8)


def _has_vector_kernel(layer: Layer) -> bool:
    return layer.x.dtype is not INT16 or layer.x.shape == layer.input("y").shape


def _shared_run(layer: Layer) -> int:
    """Count the values at the end of both inputs' shapes that are not broadcast."""
    pairs = zip(layer.x.shape[::-1], layer.input("y").shape[::-1], strict=False)
    return math.prod(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


# fmt: off
def _sums(sign: int) -> list[Rule]:
    """Return the rules that add and sub share. They differ in the sign of the second input."""
    return [
        Rule(REFERENCE | OPTIMISED, [INT16], partial(by_shifts, sign=sign), name="shift",
             takes=_has_powers_of_two),
        Rule(XNNPACK, [INT8], partial(by_one_shift, sign=sign), name="one-shift",
             takes=_fits_one_shift),
        Rule(MICRO | REFERENCE, SIGNED, partial(at_common_scale, sign=sign), "double"),
    ]


PAIR, OF_RESULTS = ("x", "y"), ("rounding", "clamp")
RECORDS = [
    Operator("add", PAIR, [
        *_sums(1),
        Rule(OPTIMISED, SIGNED, partial(at_common_scale, shift_first=True), "double",
             name="shift-first", takes=_has_vector_kernel,
             lanes=Lanes(16, _shared_run, _sums(1)[-1])),
    ], OF_RESULTS),
    Operator("sub", PAIR, _sums(-1), OF_RESULTS),
    Operator("mul", PAIR, [
        Rule(REFERENCE, SIGNED, product, "double"),
        Rule(XNNPACK, [INT8], product_in_float, name="float-even", takes=_fits_float_product),
    ], OF_RESULTS),
]
# fmt: on
