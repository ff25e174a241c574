"""Plans the output stage of requantize-gemm."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qtool.errors import InputError
from qtool.ops import runtimes
from qtool.ops.gemm import (
    FAMILIES,
    WIDE_SHIFTS,
    Stage,
    Variant,
    WideStage,
    bias_codes,
    fixed_points,
    real_multiplier,
)
from qtool.plan import parameters
from qtool.plan.options import GemmOptions
from qtool.plan.parsing import as_reader, choice, flag_of, refuse_unused
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.table import INT32, INT64


class Operands(NamedTuple):
    """The float32 scales of A and B, where they are known."""

    a_scale: NDArray | None
    b_scale: NDArray | None

    def require(self, purpose: str) -> tuple[NDArray, NDArray]:
        if self.a_scale is None or self.b_scale is None:
            missing = (flag_of(name) for name, scale in self._asdict().items() if scale is None)
            raise InputError(f"{purpose} needs {' and '.join(missing)}: the input stores none")
        return self.a_scale, self.b_scale


def plan_stage(
    options: GemmOptions, dtype: DType, columns: int, operands: Operands, sums: DType = INT32
) -> Stage:
    """Plan the output stage for accumulators of the type `sums`."""
    runtime, shape = runtimes.lookup(options.match), (columns,)
    variant = _wide_variant(options, runtime) if sums is INT64 else _variant(options, runtime)
    runtimes.require(
        runtime, f"output stage to {dtype}", lambda r: r.stages and dtype in r.stage_types
    )
    adds_first = variant in FAMILIES["integer"]  # its offset goes to the accumulator
    if options.shift is not None or adds_first:
        multiplier, shift = _given_fixed_point(options, shape, adds_first)
    else:
        real = _real_multiplier(
            options, shape, operands, runtime.float64_multiplier or sums is INT64
        )
        multiplier, shift = real, np.zeros((), np.int32)
        if variant in FAMILIES["fixed-point"]:
            multiplier, shift = fixed_points(real.reshape(-1))
            if (shift < -30).any():
                raise InputError("the multiplier rounds to 2^30, which is too large")
    limits = (INT32 if adds_first else dtype).lowest, (INT32 if adds_first else dtype).highest
    given = 0 if options.offset is None else options.offset
    offset = int(parameters.integers(given, (), "--offset", *limits).values())
    arrays = np.broadcast_arrays(_bias(options, shape, operands, sums), multiplier, shift)
    bias, multiplier, shift = (array.flatten() for array in arrays)
    if sums is INT64 and (shift < WIDE_SHIFTS.start).any():
        raise InputError(
            f"int64 accumulators take shifts from {WIDE_SHIFTS.start} on, or multipliers below "
            f"{2**-WIDE_SHIFTS.start}, and this shift is {shift.min()}"
        )
    kind = WideStage if sums is INT64 else Stage
    return kind(sums, dtype, variant, bias, multiplier, shift, offset, *_clamp(options, dtype))


def _variant(options: GemmOptions, runtime: runtimes.Runtime) -> Variant:
    runtimes.require(runtime, "output stage", lambda r: r.stages)
    if options.stage is None and options.shift is None:
        return runtime.stages[0]
    family = choice(options.stage or "fixed-point", list(FAMILIES), "--stage")
    if family == "float":
        refuse_unused("belongs to the fixed-point and integer stages", shift=options.shift)
    runtimes.require(runtime, f"{family} stage", lambda r: set(r.stages) & set(FAMILIES[family]))
    return next(variant for variant in runtime.stages if variant in FAMILIES[family])


def _wide_variant(options: GemmOptions, runtime: runtimes.Runtime) -> Variant:
    runtimes.require(runtime, "stage for int64 accumulators", lambda r: r.wide_stage)
    assert runtime.wide_stage
    own = "float" if runtime.wide_stage in FAMILIES["float"] else "fixed-point"
    asked = options.stage or (own if options.shift is None else "fixed-point")
    if choice(asked, list(FAMILIES), "--stage") != own:
        raise InputError(f"int64 accumulators take the {own} stage here, and not the {asked} one")
    if own == "float":
        refuse_unused("belongs to the fixed-point and integer stages", shift=options.shift)
    return runtime.wide_stage


def _given_fixed_point(
    options: GemmOptions, shape: Shape, integer: bool
) -> tuple[NDArray, NDArray]:
    if options.multiplier is None:
        flag = "--stage integer" if integer else "--shift"
        raise InputError(f"{flag} needs an integer --multiplier")
    if integer:
        refuse_unused("does not describe the integer stage's output", scale=options.scale)
    least = INT32.lowest if integer else 0
    multiplier = parameters.integers(options.multiplier, shape, "--multiplier", least, 2**31 - 1)
    given = 0 if options.shift is None else options.shift
    shift = parameters.integers(given, shape, "--shift", 0 if integer else -30, 31)
    return multiplier.values(), shift.values()


def _real_multiplier(options: GemmOptions, shape: Shape, operands: Operands, wide: bool) -> NDArray:
    precision = np.float64 if wide else np.float32
    real: NDArray
    if options.multiplier is not None:
        with np.errstate(all="ignore"):
            real = parameters.reals(options.multiplier, shape, "--multiplier").astype(precision)
        if not (real > 0).all():
            raise InputError(f"--multiplier must be positive, and it has {real.min():g}")
    elif options.scale is None:
        raise InputError("the stage needs --multiplier, or the output's --scale")
    else:
        a, b = operands.require("--scale without --multiplier")
        real = real_multiplier(a, b, parameters.scales(options.scale, (), "--scale").values(), wide)
    if (real >= 2**30).any():
        hint = "" if options.multiplier is None else "; an integer multiplier needs its --shift"
        raise InputError(f"the multiplier {real.max():.10g} is 2^30 or more{hint}")
    return real


def _bias(options: GemmOptions, shape: Shape, operands: Operands, sums: DType) -> NDArray:
    if options.bias is None:
        return np.zeros((), sums.storage)
    given = as_reader(options.bias, "--bias")
    if given.size != shape[0]:
        raise InputError(f"--bias has {given.size} values, but there are {shape[0]} columns")
    if not given.dtype.is_float:
        return parameters.integers(given, shape, "--bias", sums.lowest, sums.highest, sums).values()
    a, b = operands.require("a float --bias")
    values = parameters.reals(given, shape, "--bias").reshape(-1)
    codes = bias_codes(values, a, b)
    fits = (codes >= sums.lowest) & (codes < sums.highest + 1)
    if not fits.all():
        column = int(np.argmin(fits))
        raise InputError(
            f"--bias {values[column]:g} of column {column} is {codes[column]:g} steps of "
            f"a_scale * b_scale, which does not fit {sums}"
        )
    return codes.astype(sums.storage)


def _clamp(options: GemmOptions, dtype: DType) -> tuple[int, int]:
    lowest, highest = int(dtype.lowest), int(dtype.highest)
    if options.min == options.max == 0:
        return lowest, highest
    if options.min is not None and options.max is not None and options.min > options.max:
        raise InputError(f"--min {options.min} is above --max {options.max}")
    low = lowest if options.min is None else max(options.min, lowest)
    high = highest if options.max is None else min(options.max, highest)
    if low > high:
        raise InputError(f"--min and --max leave no {dtype} value ({lowest} to {highest})")
    return low, high
