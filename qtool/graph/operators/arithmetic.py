"""Operators on two operands `x` and `y` that broadcast. `a` and `b` are codes less their offsets.

Option: `pot_scale_int16` asks for plain shifts, if all scales are powers of two.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import takewhile

import numpy as np
from numpy.typing import ArrayLike

from qtool.errors import InputError
from qtool.graph.codes import (
    activation_limits,
    clamped,
    in_pieces,
    multiplier_of,
    named,
    power_of_two,
    rescaled,
)
from qtool.graph.model import Layer
from qtool.graph.operators.pairs import PAIR, Formula, on_numbers, pairwise
from qtool.graph.records import (
    BYTES,
    CODES,
    MICRO,
    MICRO_2026_09,
    OPTIMISED,
    REFERENCE,
    REFERENCE_2_3,
    TOSA,
    XNNPACK,
    Lanes,
    Operator,
    Rule,
    older,
    with_older,
)
from qtool.graph.shapes import require_shape, require_type
from qtool.graph.step import HostStep, Step
from qtool.ops import fixed_point as fixed
from qtool.ops.gemm import fixed_point, shift_away
from qtool.types.dtype import NDArray
from qtool.types.table import INT8, INT16


def at_common_scale(
    layer: Layer, rule: Rule, sign: int = 1, shift_first: bool = False, precision: type = np.float64
) -> Step:
    """Add or subtract: both inputs get spare low bits, and twice the larger of their scales."""
    first, second, scale = map(precision, _scales(layer))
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
    """Bring the inputs to the output's scale by rounding shifts. All scales are powers of two."""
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


def product(layer: Layer, rule: Rule, precision: type = np.float64) -> Step:
    first, second, scale = map(precision, _scales(layer))
    m, n = fixed_point(float(first * second / scale))

    def formula(a: NDArray, b: NDArray) -> NDArray:
        if n < -30:  # released models have such scales; on x86, the shift and its count wrap
            return fixed.times((a * b << (-n & 31)).astype(np.int32).astype(np.int64), m, 32)
        return rescaled(a * b, (m, n), rule.rounding)

    return on_codes(layer, rule, formula, **named((m, n)))


def product_in_float(layer: Layer, rule: Rule) -> Step:
    first, second, scale = _scales(layer)
    real = first * second / scale
    return on_codes(
        layer, rule, lambda a, b: np.rint((a * b).astype(np.float32) * real), multiplier=real
    )


def quotient(layer: Layer, rule: Rule, precision: type = np.float64) -> Step:
    """Multiply by the divisor's reciprocal, with the dividend shifted as far left as it goes."""
    first, second, scale = map(precision, _scales(layer))
    m, n = multiplier_of(first / (second * scale))

    def formula(a: NDArray, b: NDArray) -> NDArray:
        a = np.where(b < 0, -a, a)
        inverse, shift = fixed.reciprocal(np.maximum(np.abs(b), 1))
        spare = 31 - fixed.bit_length(np.where(a < 0, ~a, a))
        high, shifts = fixed.times(fixed.times(a << spare, inverse, 32), m, 32), n + shift + spare
        # C defines no shift beyond 31. On x86, the count wraps around, and the rounding adds 1.
        wrapped = (high >> (shifts & 31)) + (high >= 0)
        return np.where(shifts > 31, wrapped, shift_away(high, shifts.clip(0, 31)))

    return on_codes(layer, rule, formula, **named((m, n)))


def squared_difference(layer: Layer, rule: Rule) -> Step:
    first, second, scale = map(float, _scales(layer))
    common, spare = 2 * max(first, second), 0 if layer.x.dtype is INT16 else 7
    of_a, of_b = multiplier_of(first / common), multiplier_of(second / common)
    of_square = multiplier_of(common**2 / (4**spare * scale))

    def formula(a: NDArray, b: NDArray) -> NDArray:
        terms = rescaled(a << spare, of_a, rule.rounding), rescaled(b << spare, of_b, rule.rounding)
        return rescaled((terms[0] - terms[1]) ** 2, of_square, rule.rounding)

    numbers = named(of_a, "input_") | named(of_b, "second_") | named(of_square)
    return on_codes(layer, rule, formula, spare_bits=spare, **numbers)


def prelu(layer: Layer, rule: Rule, precision: type = np.float64) -> Step:
    """Rescale `x`, and multiply it by the slope `y` where it is below zero."""
    first, second, scale = map(precision, _scales(layer))
    above, below = multiplier_of(first / scale), multiplier_of(first * second / scale)

    def formula(a: NDArray, b: NDArray) -> NDArray:
        sides = rescaled(a, above, rule.rounding), rescaled(a * b, below, rule.rounding)
        return np.where(a >= 0, *sides)

    return on_codes(layer, rule, formula, **named(above), **named(below, "alpha_"))


def sum_of_all(layer: Layer, rule: Rule) -> Step:
    """Sum the operands at the first one's scale, and take its offset off once too often."""
    x, output, reads = layer.x, layer.output, tuple(layer.inputs.values())
    require_type(layer, *reads)
    for value in reads:
        require_shape(layer, value.shape)
    multiplier = multiplier_of(2 * float(x.scale) / (2**20 * float(output.scale)))
    start, offset = -(len(reads) + 1) * x.offset, output.offset

    def function(*arrays: NDArray) -> NDArray:
        sums = np.stack(arrays).sum(0, np.int64) + start
        return clamped(rescaled(sums << 19, multiplier, rule.rounding) + offset, output)

    return HostStep(layer, reads, partial(in_pieces, function, output), numbers=named(multiplier))


def _divided(a: NDArray, b: NDArray) -> NDArray:
    """Integers are rounded toward zero, as in C."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def on_codes(layer: Layer, rule: Rule, formula: Formula, **numbers: ArrayLike) -> Step:
    """Make a step from a formula that leaves out the offsets and the clamp."""
    x, y, output = layer.x, layer.input("y"), layer.output
    require_type(layer, x)
    limits, offsets = activation_limits(layer, rule), (x.offset, y.offset)

    def function(first: NDArray, second: NDArray) -> NDArray:
        steps = formula(first.astype(np.int64) - offsets[0], second.astype(np.int64) - offsets[1])
        return clamped(steps + output.offset, output, limits)

    return pairwise(layer, function, **numbers, clamp=list(limits))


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
        Rule(XNNPACK, BYTES, partial(by_one_shift, sign=sign), name="one-shift",
             takes=_fits_one_shift),
        Rule(MICRO | REFERENCE | TOSA, CODES, partial(at_common_scale, sign=sign), "double"),
    ]


OF_RESULTS = ("rounding", "clamp")
RECORDS = [
    Operator("add", PAIR, [
        *_sums(1),
        on_numbers(np.add),
        Rule(OPTIMISED, CODES, partial(at_common_scale, shift_first=True), "double",
             name="shift-first", takes=_has_vector_kernel,
             lanes=Lanes(16, _shared_run, _sums(1)[-1])),
    ], OF_RESULTS),
    Operator("sub", PAIR, [
        *_sums(-1), older(_sums(-1)[-1], MICRO_2026_09), on_numbers(np.subtract),
    ], OF_RESULTS),
    Operator("mul", PAIR, [
        *with_older(Rule(REFERENCE, CODES, product, "double"), REFERENCE_2_3 | TOSA),
        Rule(XNNPACK, BYTES, product_in_float, name="float-even", takes=_fits_float_product),
        on_numbers(np.multiply),
    ], OF_RESULTS),
    Operator("div", PAIR, [
        *with_older(Rule(REFERENCE, CODES, quotient, name="fixed-point"), REFERENCE_2_3),
        on_numbers(_divided),
    ]),
    Operator("squared_difference", PAIR, [
        Rule(MICRO, [INT16], squared_difference, "double"),
        Rule(REFERENCE | TOSA, [INT8], squared_difference, "double"),
        on_numbers(lambda a, b: np.square(a - b)),
    ], ["rounding"]),
    Operator("prelu", PAIR, [
        *with_older(Rule(REFERENCE, CODES, prelu, "double"), REFERENCE_2_3),
    ], ["rounding"]),
    Operator("add_n", ["x"], [Rule(MICRO, [INT8], sum_of_all, "double")]),
]
# fmt: on
