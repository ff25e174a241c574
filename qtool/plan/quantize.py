"""Plans quantize: checks the options against each other and against a tensor's header."""

from __future__ import annotations

from typing import NamedTuple, get_args

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.ops import runtimes
from qtool.ops.base import Encoding, Rounding
from qtool.ops.quantize import Quantize
from qtool.ops.rule import Rule
from qtool.plan import parameters
from qtool.plan.dequantize import DequantizeOptions, DequantizePlanner
from qtool.plan.fitting import CALIBRATIONS, FittedJob, fitting_op
from qtool.plan.job import Planner
from qtool.plan.options import BlockSize, Numbers, choice, granularity, refuse_unused
from qtool.plan.quantize_job import Feed, QuantizeJob, Settings
from qtool.types import table as dtypes
from qtool.types.dtype import DType
from qtool.types.grid import Granularity
from qtool.types.table import FLOAT32, INT32, UINT8

NAN_POLICIES = ("error", "zero")


class QuantizeOptions(NamedTuple):
    dtype: object = None
    scale: Numbers | None = None
    offset: Numbers | None = None
    axis: int | None = None
    block_size: BlockSize | None = None
    block_axis: int | None = None
    symmetric: bool | None = None
    calibrate: str | None = None
    percentile: float | None = None
    scale_dtype: object = None
    rounding: str | None = None
    nan: str = "error"
    fake: bool = False
    stats: bool | None = None
    min_sqnr: float | None = None
    input_scale: Numbers | None = None
    input_offset: Numbers | None = None
    match: str | None = None


class QuantizePlanner(Planner):
    def __init__(self, options: QuantizeOptions) -> None:
        self.options = options
        self.dtype = dtype = dtypes.parse(options.dtype or UINT8, dtypes.QUANTIZED_TYPES)
        self.runtime = runtimes.lookup(options.match)
        self.granularity = granularity(options.axis, options.block_size, options.block_axis)
        self.scale_dtype = dtypes.parse(
            options.scale_dtype or FLOAT32, dtypes.SCALE_TYPES, "--scale-dtype"
        )
        if dtype.scale_dtype:
            self._adopt_block_format(dtype.scale_dtype)
        self.calibrate = choice(options.calibrate or "minmax", CALIBRATIONS, "--calibrate")
        self.percentile = self._percentile()
        self.named_symmetric = dtypes.named_symmetry(options.dtype)
        self.symmetric = self._symmetric()
        self.rule = self._rule()
        if options.min_sqnr is not None and options.stats is False:
            raise InputError("--min-sqnr needs the error measured: leave out --no-stats")
        wanted = options.scale is None if options.stats is None else options.stats
        self.stats = wanted or options.min_sqnr is not None
        zero_nan = choice(options.nan, NAN_POLICIES, "--nan") == "zero"
        self.settings = Settings(zero_nan, options.fake, options.min_sqnr)
        given = DequantizeOptions(scale=options.input_scale, offset=options.input_offset)
        self.decoder = DequantizePlanner(given, "--input-")

    def by_default(self, entry: Entry[Reader]) -> bool:
        dtype, rank = entry.values.dtype, len(entry.values.shape)
        meant = dtype.is_wide_float if self.options.input_scale is None else dtype.quantized
        return meant and (self.granularity.per_tensor or rank >= 2)

    def accepts(self, entry: Entry[Reader]) -> bool:
        readable = entry.values.dtype.is_wide_float or self.decoder.accepts(entry)
        return readable and (self.granularity.per_tensor or bool(entry.values.shape))

    def matching(self, runtime: str | None) -> Planner:
        changes = self.options._replace(match=runtime, rounding=None, stats=False, min_sqnr=None)
        return QuantizePlanner(changes)

    def plan(self, entry: Entry[Reader]) -> QuantizeJob:
        options, shape, feed = self.options, entry.values.shape, self._feed(entry)
        grain = self.granularity.resolve(shape)
        encoding = Encoding(self.dtype, grain.grid(shape), self.scale_dtype)
        if options.scale is None:
            middle = (self.dtype.highest + 1) // 2 if self.dtype.is_unsigned else 0
            encoding = encoding._replace(offset=middle if self.symmetric else None)
            op = fitting_op(feed.source, encoding, self.rule, self.calibrate, self.stats)
            return FittedJob(entry, grain, feed, op, self.settings, self.percentile)

        shape = grain.scale_shape(shape)
        scale = parameters.scales(options.scale, shape, "--scale", self.scale_dtype)
        given = 0 if options.offset is None else options.offset
        offset = parameters.offsets(
            given, shape, "--offset", self.dtype, bool(self.named_symmetric)
        )
        encoding = encoding._replace(offset=parameters.constant(offset))
        op = Quantize(feed.source, encoding, self.rule, None, self.stats)
        job = QuantizeJob(entry, grain, feed, op, self.settings, scale, offset)
        if entry.values.dtype.quantized and self.runtime.requantize not in (None, "float"):
            job.requantize_as(self.runtime.requantize)
        return job

    def _feed(self, entry: Entry[Reader]) -> Feed:
        options, source = self.options, entry.values.dtype
        if source.is_wide_float:
            reason = f"is for quantized input, not {source}"
            refuse_unused(
                reason, input_scale=options.input_scale, input_offset=options.input_offset
            )
            return Feed(entry)
        if not source.quantized:
            raise InputError(
                f"{source} is neither float nor quantized: qtool cast makes it float32"
            )
        feed = Feed(entry, self.decoder.plan(entry))
        runtimes.require(self.runtime, "quantize of quantized input", lambda r: r.requantize)
        if self.runtime.requantize != "float":
            simple = feed.source.dtype in self.runtime.types and self.granularity.per_tensor
            if not simple or options.scale is None or self.scale_dtype is not FLOAT32:
                types = ", ".join(map(str, self.runtime.types))
                raise InputError(
                    f"--match {self.runtime.name} requantizes {types} codes that have one scale, "
                    "to one given float32 --scale"
                )
            if self.stats:
                raise InputError("the error is not measured under this rule: use qtool compare")
            if not self.runtime.name.startswith("acl"):
                refuse_unused("does not apply to a fixed-point rule", rounding=options.rounding)
        return feed

    def _adopt_block_format(self, scale_dtype: DType) -> None:
        options, size = self.options, self.dtype.block_size
        reason = f"does not apply to {self.dtype}, which has its own scales, one per {size} values"
        other_size = None if self.granularity.block_size == size else options.block_size
        refuse_unused(reason, scale=options.scale, axis=options.axis, block_size=other_size)
        refuse_unused(reason, scale_dtype=options.scale_dtype)
        self.granularity, self.scale_dtype = (
            Granularity(None, size, options.block_axis),
            scale_dtype,
        )

    def _percentile(self) -> float | None:
        if self.calibrate != "percentile":
            refuse_unused("needs --calibrate percentile", percentile=self.options.percentile)
            return None
        percentile = 99.99 if self.options.percentile is None else self.options.percentile
        if not 50 <= percentile <= 100:
            raise InputError(f"--percentile must be from 50 to 100, not {percentile:g}")
        if not self.granularity.per_tensor:
            raise InputError("--calibrate percentile is per tensor only; mse takes axes and blocks")
        return percentile

    def _symmetric(self) -> bool:
        options, dtype = self.options, self.dtype
        if options.scale is not None:
            reason = "chooses scales from the data, so it excludes --scale"
            refuse_unused(reason, calibrate=options.calibrate)
            if options.symmetric is not None:
                raise InputError(f"--{'a' * (not options.symmetric)}symmetric {reason}")
            return False
        refuse_unused("needs --scale; without it, both come from the data", offset=options.offset)
        if dtype is INT32:
            raise InputError(
                "int32 needs --scale: for a bias, the input's scale times the weights'"
            )
        if options.symmetric is False and (dtype.is_float or self.named_symmetric):
            raise InputError(f"{options.dtype} has no offset, so it cannot be --asymmetric")
        for answer in (options.symmetric, self.named_symmetric):
            if answer is not None:
                return answer
        return dtype.lowest < 0

    def _rule(self) -> Rule:
        runtime, dtype, grain = self.runtime, self.dtype, self.granularity
        runtimes.require(runtime, "quantize", lambda r: r.quantize)
        runtimes.require(runtime, f"quantize to {dtype}", lambda r: r.quantize and dtype in r.types)
        if grain.block_size is not None:
            tiles = isinstance(grain.block_size, tuple)
            what = f"quantize in {'tiles' if tiles else 'blocks'}"
            runtimes.require(runtime, what, lambda r: r.blocks and not tiles)
        if grain.axis is not None:
            runtimes.require(runtime, "quantize per axis", lambda r: r.per_axis)
        rule = runtime.quantize if grain.axis is None else runtime.per_axis
        assert rule is not None
        if self.options.rounding is None:
            return rule
        rounding = choice(self.options.rounding, get_args(Rounding), "--rounding")
        if dtype.is_float and rounding != "half-even":
            raise InputError(f"--rounding is for integer codes: {dtype} rounds half-even")
        return rule._replace(rounding=rounding)
