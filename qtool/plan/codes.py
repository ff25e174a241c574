"""What quantize plans alike for every type: its input, its statistics and its measurements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.ops.base import Loading
from qtool.ops.cast import Cast
from qtool.plan.dequantize import DequantizeJob, DequantizePlanner
from qtool.plan.job import Job, Planner
from qtool.plan.options import CALIBRATIONS, NAN_POLICIES, DequantizeOptions, QuantizeOptions
from qtool.plan.parsing import choice, refuse_unused
from qtool.types.table import FLOAT32, FLOAT64

WIDEN = Cast(FLOAT32, FLOAT64)


class Feed(NamedTuple):
    """A tensor as a quantize kernel reads it. Codes with many scales pass a `decoder` first."""

    entry: Entry[Reader]
    loading: Loading
    decoder: DequantizeJob | None = None
    warnings: tuple[str, ...] = ()


class CodesPlanner(Planner):
    """What quantize does for any type: it reads floats or codes, and may measure its error."""

    scales = True
    options: QuantizeOptions
    weighs: bool  # whether it searches for scales, so that importance changes them

    def __init__(self, options: QuantizeOptions) -> None:
        self.options = options
        if options.min_sqnr is not None and options.stats is False:
            raise InputError("--min-sqnr needs the error measured: leave out --no-stats")
        wanted = options.scale is None if options.stats is None else options.stats
        self.stats = wanted or options.min_sqnr is not None
        self.zero_nan = choice(options.nan, NAN_POLICIES, "--nan") == "zero"
        statistics = options.seen, options.importance, options.products
        self.observed = any(given is not None for given in statistics)
        default = "mse" if self.observed and options.scale is None else "minmax"
        self.calibrate = choice(options.calibrate or default, CALIBRATIONS, "--calibrate")
        self.gptq = self.calibrate == "gptq"
        if self.gptq and not self.observed:
            raise InputError("--calibrate gptq needs --activations, which qtool observe writes")
        if self.gptq:
            refuse_unused("does not go with gptq, which no runtime defines", match=options.match)
        given = DequantizeOptions(scale=options.input_scale, offset=options.input_offset)
        self.decoder = DequantizePlanner(given, for_quantize=True)

    def is_meant(self, entry: Entry[Reader]) -> bool:
        """Whether it holds floats; or codes, if the user gave their scale."""
        dtype = entry.values.dtype
        return dtype.is_wide_float if self.options.input_scale is None else dtype.quantized

    def is_readable(self, entry: Entry[Reader]) -> bool:
        return entry.values.dtype.is_wide_float or self.decoder.accepts(entry)

    @cached_property
    def bare(self) -> CodesPlanner:
        """The same planner, for codes alone."""
        return type(self)(replace(self.options, fake=False, stats=False, min_sqnr=None))

    def plan(self, entry: Entry[Reader], peers: Sequence[Entry[Reader]] = ()) -> Job:
        """`peers` are the tensors that share one global scale with it, if the type has one."""
        if not self.observed:
            return self.job(entry, peers, None)
        from qtool.plan.observed import plan_observed

        return plan_observed(self, entry, peers)

    def job(
        self, entry: Entry[Reader], peers: Sequence[Entry[Reader]], importance: Reader | None
    ) -> Job:
        """The work on the device. Only a search for scales makes use of `importance`."""
        raise NotImplementedError

    def decoder_of(self, entry: Entry[Reader]) -> DequantizeJob | None:
        """The job that turns its codes into float32, or None if it holds floats."""
        options, source = self.options, entry.values.dtype
        if source.quantized:
            return self.decoder.plan(entry)
        if not source.is_wide_float:
            raise InputError(
                f"{source} is neither float nor quantized: qtool cast makes it float32"
            )
        reason = f"is for quantized input, not {source.name}"
        refuse_unused(reason, input_scale=options.input_scale, input_offset=options.input_offset)
        return None
