"""What quantize plans alike for every type: its input, its statistics and its measurements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qtool.arrays import Entry, Memory, Reader
from qtool.errors import InputError
from qtool.ops.base import Loading
from qtool.ops.cast import Cast
from qtool.ops.methods import GPTQ, METHODS, MINMAX, MSE, Method
from qtool.plan.dequantize import DequantizeJob, DequantizePlanner
from qtool.plan.job import Job, Planner
from qtool.plan.options import NAN_POLICIES, DequantizeOptions, QuantizeOptions
from qtool.plan.parsing import choice, refuse_unused
from qtool.plan.statistics import TensorStatistics, given_statistics
from qtool.types.dtype import DType
from qtool.types.table import FLOAT32, FLOAT64

NO_INPUT = "an expert or a layer saw no input, so all its columns count alike: observe more text"
WIDEN = Cast(FLOAT32, FLOAT64)


class Feed(NamedTuple):
    """A tensor as a quantize kernel reads it. Codes with many scales pass a `decoder` first."""

    entry: Entry[Reader]
    loading: Loading
    decoder: DequantizeJob | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class CodesJob(Job):
    """The device chooses any scales, and gives each value its nearest code."""

    feed: Feed
    importance: Reader | None = None  # of each column, or each expert's; it weighs a search
    zero_nan: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class CalibratedJob(Job):
    """The host also has work with matrix products: to choose the codes, or to measure them."""

    method: Method
    statistics: TensorStatistics | None  # None if the method gets them by running the model
    matrices: int  # how many parts of the tensor have statistics of their own
    # These two write scales and nearest codes, and measure nothing. The second takes one matrix in
    # float32, and is there if the method chooses codes and no scale serves several matrices.
    whole: CodesJob
    one_matrix: CodesJob | None
    fake: bool
    finished: Path | None = None  # where its result waits, once a run of the model has made it

    def rule(self) -> object:
        return self.whole.rule(), self.method, self.finished


class CodesPlanner(Planner):
    """What quantize does for any type: it reads floats or codes, and may measure its error."""

    scales = True
    options: QuantizeOptions
    dtype: DType
    weighs: bool  # whether it searches for scales, so that importance changes them

    def __init__(self, options: QuantizeOptions) -> None:
        self.options = options
        if options.min_sqnr is not None and options.stats is False:
            raise InputError("--min-sqnr needs the error measured: leave out --no-stats")
        wanted = options.scale is None if options.stats is None else options.stats
        self.stats = wanted or options.min_sqnr is not None
        self.zero_nan = choice(options.nan, NAN_POLICIES, "--nan") == "zero"
        given_arrays = options.importance is not None or options.products is not None
        self.has_statistics = given_arrays or options.statistics is not None
        self.method = method = self._method()
        if method.choose_codes and not (self.has_statistics or method.runs_model):
            raise InputError(
                f"--calibrate {method.name} needs --activations, which qtool observe writes"
            )
        if method.choose_codes:
            reason = f"does not go with {method.name}, which no runtime defines"
            refuse_unused(reason, match=options.match)
        given = DequantizeOptions(scale=options.input_scale, offset=options.input_offset)
        self.decoder = DequantizePlanner(given, for_quantize=True)

    def is_meant(self, entry: Entry[Reader]) -> bool:
        """Tell whether the tensor holds floats; or codes, if the user gave their scale."""
        dtype = entry.values.dtype
        return dtype.is_wide_float if self.options.input_scale is None else dtype.quantized

    def is_readable(self, entry: Entry[Reader]) -> bool:
        return entry.values.dtype.is_wide_float or self.decoder.accepts(entry)

    @cached_property
    def bare(self) -> CodesPlanner:
        """The same planner, for codes alone."""
        return type(self)(replace(self.options, fake=False, stats=False, min_sqnr=None))

    def plan(self, entry: Entry[Reader], peers: Sequence[Entry[Reader]] = ()) -> Job:
        """Plan a tensor. Its `peers` share one global scale with it, if the type has one."""
        if self.method.runs_model and len(entry.values.shape) > 1 and entry.values.size:
            alike = Memory.of(np.ones(entry.values.shape[-1]), FLOAT32)
            job: Job = replace(self.job(entry, peers, alike), weighted=True)
            return self._calibrated(job, peers, None, alike)
        known = self._statistics_of(entry)
        job = self._noting_statistics(self.job(entry, peers, known and known.importance), known)
        if not (known and entry.values.size):
            return job
        if self.method.choose_codes and not known.products:
            raise InputError(self._lack_of_products())
        # ggml's kernels weigh the error with the squares as they go.
        measures = self.stats and bool(known.products or not self.dtype.self_scaled)
        if self.method.choose_codes or measures:
            return self._calibrated(job, peers, known, known.importance)
        return job

    def job(
        self, entry: Entry[Reader], peers: Sequence[Entry[Reader]], importance: Reader | None
    ) -> CodesJob:
        """Plan the work on the device. Only a search for scales makes use of `importance`."""
        raise NotImplementedError

    def decoder_of(self, entry: Entry[Reader]) -> DequantizeJob | None:
        """Return the job that turns its codes into float32, or None if it holds floats."""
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

    def _method(self) -> Method:
        """Return the method that the options name, or else the best that the statistics allow."""
        options = self.options
        if options.calibrate:
            return METHODS[choice(options.calibrate, list(METHODS), "--calibrate")]
        if options.scale is not None or not self.has_statistics:
            return MINMAX
        has_products = options.statistics and options.statistics.has_products
        return GPTQ if has_products and not options.match else MSE

    def _statistics_of(self, entry: Entry[Reader]) -> TensorStatistics | None:
        options = self.options
        if options.statistics:
            return options.statistics.of(entry)
        if self.has_statistics:
            return given_statistics(options.importance, options.products, entry.values.shape)
        return None

    def _noting_statistics(self, job: Job, known: TensorStatistics | None) -> Job:
        """Add what the report says of the use of a model's statistics."""
        statistics, warnings = self.options.statistics, list(job.warnings)
        if statistics is None:
            return job
        if self.weighs or self.method.choose_codes:
            if not known and (reason := statistics.why_missing(job.source)):
                warnings.append(f"{reason}, so all columns count alike")
            if known and 0 in known.tokens:
                warnings.append(NO_INPUT)
            return replace(job, weighted=known is not None, warnings=tuple(warnings))
        if not (self.stats or self.dtype.self_scaled):  # q8_0 has its own warning
            warnings.append(
                f"no scale is searched for and no error is measured, so {statistics.label} is "
                "not used"
            )
        return replace(job, warnings=tuple(warnings))

    def _lack_of_products(self) -> str:
        needs = f"{self.method.name} needs the products of the inputs"
        if not self.options.statistics:
            return f"{needs}: give products, not importance"
        return (
            f"--calibrate {needs}, and {self.options.statistics.label} has only their squares: "
            "take a .safetensors file from qtool observe without --diagonal"
        )

    def _calibrated(
        self,
        job: Job,
        peers: Sequence[Entry[Reader]],
        known: TensorStatistics | None,
        importance: Reader,
    ) -> CalibratedJob:
        entry, steps = job.source, []
        matrices = known.experts if known else math.prod(entry.values.shape[:-2])
        whole, one_matrix = self.bare.job(entry, peers, importance), None
        if self.method.choose_codes:
            one_matrix = self._one_matrix(whole, peers or [entry], matrices)
            steps.append(self.method.name)
        if self.stats:
            steps.append("output error")
        shared = {item.name: getattr(job, item.name) for item in fields(Job)}
        shared["on_host"] = tuple(steps)
        shared["ops"] = (*whole.ops, *job.ops, *(one_matrix.ops if one_matrix else ()))
        return CalibratedJob(
            **shared,
            method=self.method,
            statistics=known,
            matrices=matrices,
            whole=whole,
            one_matrix=one_matrix,
            fake=self.options.fake,
        )

    def _one_matrix(
        self, whole: CodesJob, peers: Sequence[Entry[Reader]], matrices: int
    ) -> CodesJob | None:
        """Plan one matrix of the tensor, unless it shares scales or bytes with the others."""
        if self.options.input_scale is not None:
            return None
        shape = whole.source.values.shape
        if matrices > 1:
            shape = (1,) * len(shape[:-2]) + shape[-2:]
        unread = Memory(FLOAT32, shape, np.empty(0, np.float32))
        job = self.bare.job(Entry(whole.source.name, unread), peers, whole.importance)
        scales = [each.chosen["scale"].size for each in (whole, job) if each.chosen]
        shares_scales = bool(scales) and scales[0] != matrices * scales[1]
        shares_bytes = matrices > 1 and unread.size % self.dtype.group > 0
        return None if shares_scales or shares_bytes else job
