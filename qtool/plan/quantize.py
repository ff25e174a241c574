"""Plans quantize: checks the options against each other and against a tensor's header."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import get_args

from qtool.arrays import Entry, Header, Memory, Reader
from qtool.errors import InputError
from qtool.ops import runtimes
from qtool.ops.base import Encoding, Loading, Op, Rounding
from qtool.ops.calibrate import Costs, Fit, Histogram, Ranges, least_squares_fit
from qtool.ops.dequantize import Dequantize
from qtool.ops.methods import Method
from qtool.ops.quantize import Quantize
from qtool.ops.requantize import Shortcut
from qtool.ops.rule import Rule
from qtool.plan import parameters
from qtool.plan.codes import WIDEN, CodesJob, CodesPlanner, Feed
from qtool.plan.ggml import GgmlPlanner
from qtool.plan.job import Planner
from qtool.plan.options import QuantizeOptions
from qtool.plan.parsing import choice, granularity, refuse_unused
from qtool.types import table as dtypes
from qtool.types.dtype import DType, Shape
from qtool.types.ggml import GGML_TYPES
from qtool.types.grid import Granularity
from qtool.types.table import FLOAT32, FLOAT64, INT32, UINT8, offset_dtype

STORED: tuple[str, ...] = ("scale", "offset", "global_scale")  # in the order of a record
# The given parameters, those that will be chosen, and the offset if one serves all blocks.
Planned = tuple[dict[str, Reader], dict[str, Header], int | None]


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizeJob(CodesJob):
    """If it has `chosen` parameters, `op.fit` says how they are chosen."""

    op: Quantize
    shortcut: Shortcut | None  # a runtime's own way from codes to codes, which replaces `op`
    peers: tuple[Feed, ...] = ()  # the tensors that share its global scale, or its only scale
    percentile: float | None
    fake: bool

    @property
    def group(self) -> int:
        """Its chunks start at multiples of this."""
        return math.lcm(self.source.values.group, self.op.encoding.dtype.group)


def quantize_planner(options: QuantizeOptions) -> CodesPlanner:
    """Return the planner for the type that the options name."""
    if dtypes.parse(options.dtype or UINT8, [*dtypes.QUANTIZED_TYPES, *GGML_TYPES]).self_scaled:
        return GgmlPlanner(options)
    return QuantizePlanner(options)


class QuantizePlanner(CodesPlanner):
    """For the types whose scales are stored beside their codes."""

    def __init__(self, options: QuantizeOptions) -> None:
        super().__init__(options)
        self.dtype = dtype = dtypes.parse(options.dtype or UINT8, dtypes.QUANTIZED_TYPES)
        self.runtime = runtimes.lookup(options.match)
        self.granularity = granularity(options.axis, options.block_size, options.block_axis)
        self.scale_dtype = dtypes.parse(
            options.scale_dtype or FLOAT32, dtypes.SCALE_TYPES, "--scale-dtype"
        )
        if dtype.scale_dtype:
            self._adopt_block_format(dtype.scale_dtype)
        self.weighs = self.method.searches
        self.percentile = self._percentile()
        self.named_symmetric = dtypes.named_symmetry(options.dtype)
        self.symmetric = self._symmetric()
        self.rule = self._rule()
        # A model has many tensors and few shapes.
        self._by_shape: dict[Shape, Planned] = {}
        self._alike: dict[tuple[DType, Shape], QuantizeJob] = {}
        if self.has_statistics and not (self.weighs or self.stats or options.statistics):
            raise InputError(
                f"importance weighs a search for scales, or the error: {dtype} needs "
                "--calibrate mse, or --stats"
            )
        if options.narrow_range and not (dtype.is_integer and dtype.lowest < 0):
            raise InputError(f"--narrow-range is for signed integers, such as int8, not {dtype}")
        if options.signed_scales:
            self._check_signed_scales()

    @property
    def takes_signed_scales(self) -> bool:
        """Whether the other options would go with `signed_scales`."""
        try:
            self._check_signed_scales()
        except InputError:
            return False
        return True

    def by_default(self, entry: Entry[Reader]) -> bool:
        rank = len(entry.values.shape)
        return self.is_meant(entry) and (self.granularity.per_tensor or rank >= 2)

    def accepts(self, entry: Entry[Reader]) -> bool:
        return self.is_readable(entry) and (self.granularity.per_tensor or bool(entry.values.shape))

    def matching(self, runtime: str) -> Planner:
        changed = replace(self.options, match=runtime, rounding=None, stats=False, min_sqnr=None)
        return QuantizePlanner(changed)

    def job(
        self, entry: Entry[Reader], peers: Sequence[Entry[Reader]], importance: Reader | None
    ) -> QuantizeJob:
        feed, key = self._feed(entry), (entry.values.dtype, entry.values.shape)
        if entry.values.dtype.quantized:  # it brings scales of its own
            job = self._job(feed)
        else:
            job = self._alike.get(key) or self._alike.setdefault(key, self._job(feed))
        shares_scale = self.granularity.per_tensor and len(peers) > 1 and self.dtype.is_float
        feeds = tuple(map(self._feed, peers)) if self.dtype.has_global_scale or shares_scale else ()
        return job.for_tensor(entry, feed=feed, peers=feeds, importance=importance)

    def _job(self, feed: Feed) -> QuantizeJob:
        """Plan what follows from a tensor's type and shape. `job` adds the rest."""
        options, entry, shape = self.options, feed.entry, feed.entry.values.shape
        grain = self.granularity.resolve(shape)
        if (scales := grain.scale_shape(shape)) not in self._by_shape:
            self._by_shape[scales] = self._parameters(scales)
        given, chosen, offset = self._by_shape[scales]
        encoding = Encoding(
            self.dtype, grain.grid(shape), self.scale_dtype, offset, narrow=options.narrow_range
        )
        method = self.method if chosen else None
        signed = bool(options.signed_scales)
        op, *ops = _ops(feed.loading, encoding, self.rule, method, signed, self.stats)
        assert isinstance(op, Quantize)
        requantize, shortcut = self.runtime.requantize, None
        if entry.values.dtype.quantized and requantize and requantize.shortcut:
            shortcut = requantize.shortcut(op, float(given["scale"].values()))

        ops = [shortcut.op if shortcut else op, *ops, *(feed.decoder.ops if feed.decoder else ())]
        known: dict[str, Header] = {**given, **chosen}
        stored = {name: known[name] for name in STORED if name in known}
        result = Entry(entry.name, Header(self.dtype, shape), grain, stored)
        if options.fake:
            restored = entry.values.dtype if entry.values.dtype.is_wide_float else FLOAT32
            restored = options.fake_dtype or restored
            result = Entry(entry.name, Header(restored, shape))
            if restored is FLOAT64:
                ops += [Dequantize(encoding, FLOAT32), WIDEN]
            else:
                ops.append(Dequantize(encoding, restored))
        return QuantizeJob(
            source=entry,
            result=result,
            given=given,
            chosen=chosen,
            granularity=grain,
            ops=tuple(ops),
            match=self.runtime.label,
            warnings=feed.warnings,
            measures_error=self.stats,
            min_sqnr=options.min_sqnr,
            feed=feed,
            op=op,
            shortcut=shortcut,
            percentile=self.percentile,
            zero_nan=self.zero_nan,
            fake=options.fake,
        )

    def _parameters(self, shape: Shape) -> Planned:
        options, dtype = self.options, self.dtype
        if options.scale is not None:
            scale = parameters.scales(options.scale, shape, "--scale", self.scale_dtype)
            given = 0 if options.offset is None else options.offset
            zero = bool(self.named_symmetric)
            offset = parameters.offsets(given, shape, "--offset", dtype, zero, options.narrow_range)
            known: dict[str, Reader] = (
                {"scale": scale} if dtype.is_float else {"scale": scale, "offset": offset}
            )
            return known, {}, parameters.constant(offset)
        chosen = {"scale": Header(self.scale_dtype, shape)}
        if dtype.has_global_scale:
            chosen["global_scale"] = Header(FLOAT32, ())
        if not self.symmetric:
            return {}, chosen | {"offset": Header(offset_dtype(dtype), shape)}, None
        middle = int(dtype.highest + 1) // 2 if dtype.is_unsigned else 0
        known = {} if dtype.is_float else {"offset": Memory.of(middle, offset_dtype(dtype))}
        return known, chosen, middle

    def _feed(self, entry: Entry[Reader]) -> Feed:
        options, source = self.options, entry.values.dtype
        decoder = self.decoder_of(entry)
        if decoder is None:
            return Feed(entry, Loading(source))
        feed = Feed(entry, Loading(FLOAT32), decoder, decoder.warnings)
        if not source.block_size and decoder.given["scale"].shape == ():
            scale, offset = (reader.values().item() for reader in decoder.given.values())
            feed = feed._replace(loading=Loading(source, scale, offset), decoder=None)
        runtimes.require(self.runtime, "quantize of quantized input", lambda r: r.requantize)
        if self.runtime.requantize and self.runtime.requantize.shortcut:
            simple = feed.loading.dtype in self.runtime.types and feed.loading.scale > 0
            one_scale = self.granularity.per_tensor and options.scale is not None
            if not (simple and one_scale and self.scale_dtype is FLOAT32):
                types = ", ".join(map(str, self.runtime.types))
                raise InputError(
                    f"--match {self.runtime.name} requantizes {types} codes that have one positive "
                    "scale, to one given float32 --scale"
                )
            if self.stats:
                raise InputError("the error is not measured under this rule: use qtool compare")
            if not self.runtime.requantize.takes_rounding:
                refuse_unused("does not apply to a fixed-point rule", rounding=options.rounding)
        return feed

    def _adopt_block_format(self, scale_dtype: DType) -> None:
        options, size = self.options, self.dtype.block_size
        reason = f"does not apply to {self.dtype}, which has its own scales, one per {size} values"
        other_size = None if self.granularity.block_size == size else options.block_size
        refuse_unused(reason, scale=options.scale, axis=options.axis, block_size=other_size)
        refuse_unused(reason, scale_dtype=options.scale_dtype)
        self.granularity = Granularity(None, size, options.block_axis)
        self.scale_dtype = scale_dtype

    def _percentile(self) -> float | None:
        if not self.method.clips:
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
                flag = "--symmetric" if options.symmetric else "--asymmetric"
                raise InputError(f"{flag} {reason}")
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

    def _check_signed_scales(self) -> None:
        options, dtype = self.options, self.dtype
        if options.scale is not None:
            problem = "chooses scales from the data, so it excludes --scale"
        elif dtype.is_float:
            problem = f"is for integers: {dtype} reaches equally far on both sides of zero"
        elif not self.symmetric:
            way_out = "leave out --asymmetric" if options.symmetric is False else "add --symmetric"
            problem = f"is for symmetric scales, as an offset already uses every code: {way_out}"
        elif options.narrow_range:
            problem = "uses the lowest code, which --narrow-range leaves out"
        else:
            return runtimes.require(self.runtime, "negative scales", lambda r: r.negative_scales)
        raise InputError(f"--signed-scales {problem}")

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


@lru_cache  # a model has many tensors and few shapes, so their jobs share ops
def _ops(
    loading: Loading,
    encoding: Encoding,
    rule: Rule,
    method: Method | None,
    signed: bool,
    stats: bool,
) -> tuple[Op, ...]:
    """Return the main op, and those that share its work where a block is larger than a chunk."""
    given = Quantize(loading, encoding, rule, None, stats)
    if method is None:
        return (given,)
    fit = least_squares_fit(encoding, signed) if method.searches else Fit(signed=signed)
    ops = [replace(given, fit=fit), given, Ranges(loading, encoding)]
    if method.searches:
        ops.append(Costs(loading, encoding, rule, len(fit.ratios)))
    if method.clips:
        ops.append(Histogram(loading, 0, (0, 0)))
    return tuple(ops)
