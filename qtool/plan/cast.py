"""Plans cast."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

from qtool.arrays import Entry, Header, Reader
from qtool.errors import InputError
from qtool.ops import runtimes
from qtool.ops.base import Rounding
from qtool.ops.cast import Cast
from qtool.plan.job import Job, Planner
from qtool.plan.options import OVERFLOWS, CastOptions
from qtool.plan.parsing import choice
from qtool.types import table as dtypes


@dataclass(frozen=True, eq=False, kw_only=True)
class CastJob(Job):
    """With `strict`, a value that does not fit is an error."""

    op: Cast
    strict: bool


class CastPlanner(Planner):
    def __init__(self, options: CastOptions) -> None:
        self.options = options
        self.dtype = dtype = dtypes.parse(options.dtype, dtypes.ELEMENT_TYPES)
        self.runtime = runtimes.lookup(options.match)
        runtimes.require(self.runtime, "cast", lambda r: r.onnx_cast)
        overflow = choice(options.overflow, OVERFLOWS, "--overflow")
        self.strict, self.wrap = overflow == "error", overflow == "wrap"
        self.as_onnx = self.runtime.onnx_cast and dtype.is_float
        rounding = "half-even" if dtype.is_float else "toward-zero"
        if self.runtime.onnx_cast and not (dtype.is_float and dtype.bits <= 8):
            # ONNX keeps an integer's low bits, and lets a wide float overflow to infinity.
            self.wrap = True
            rounding = "half-away" if dtype.packed else rounding
        self.rounding: Rounding = choice(
            options.rounding or rounding, get_args(Rounding), "--rounding"
        )
        if dtype.is_float and self.rounding != "half-even":
            raise InputError(f"--rounding is for integer output: {dtype} rounds half-even")

    def by_default(self, entry: Entry[Reader]) -> bool:
        source = entry.values.dtype
        numeric = source.is_float or (source.is_integer and not self.dtype.is_float)
        # Codes would pass for values, though they lack their scale.
        is_misread = entry.quantized and self.dtype.is_wide_float
        return numeric and self.accepts(entry) and not is_misread

    def accepts(self, entry: Entry[Reader]) -> bool:
        source = entry.values.dtype  # in a model, tensors of E8M0 are other tensors' scales
        return source is not dtypes.E8M0 and not source.block_size

    def plan(self, entry: Entry[Reader]) -> Job:
        source = entry.values.dtype
        if source.block_size:
            raise InputError(f"{source} means nothing without its scales: use dequantize")
        op = Cast(source, self.dtype, self.wrap, self.rounding, self.as_onnx)
        dropped = "cast drops the scale and offset; dequantize applies them"
        return CastJob(
            source=entry,
            result=Entry(entry.name, Header(self.dtype, entry.values.shape)),
            op=op,
            ops=(op,),
            strict=self.strict,
            match=self.runtime.label,
            warnings=(dropped,) if entry.parameters else (),
        )
