"""`--size` and `--bits`: gives each tensor the type that makes the best model within a size.

A sample of each tensor's rows is rounded in every way that the target loads. The statistics turn
each error into the KL divergence that it would add, and bytes then go where they save most of it.
The result is a recipe, so from there on the run is like any other.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qtool import formats
from qtool.arrays import Entry, Memory, Reader, Writer
from qtool.errors import InputError
from qtool.models.calibration.lookup import ModelStatistics
from qtool.models.calibration.sensitivity import sensitivity_of
from qtool.models.choices import Choice, Options, Request, Unit
from qtool.models.model import CONFIG
from qtool.models.names import place
from qtool.models.targets.llama_cpp.checkpoint_names import gguf_names
from qtool.models.targets.table import target_for
from qtool.plan.files import FilePlan
from qtool.plan.job import Planner, copy_job
from qtool.plan.options import QuantizeOptions
from qtool.plan.parsing import byte_count, refuse_unused
from qtool.plan.quantize import quantize_planner
from qtool.plan.recipe import RecipeEntry
from qtool.plan.select import in_modules
from qtool.run.jobs import run_job
from qtool.run.matrices import each_matrix
from qtool.run.stream import Stream
from qtool.types.dtype import NDArray
from qtool.types.grid import ceil_div
from qtool.types.table import FLOAT32

SAMPLED_VALUES, FEWEST_ROWS = 1 << 16, 16  # of each tensor
# The statistics understate an error in attention by about so many times, beside one in an MLP, as
# measured by converting one kind of tensor at a time. The values suffer most: the statistics take
# each token on its own, but attention sums the values of many, whose errors are alike.
UNDERSTATED = {"attn_v": 8, "attn_qkv": 4, "attn_k": 3, "attn_q": 2, "attn_output": 2}


class Step(NamedTuple):
    """One way to store a unit."""

    nbytes: int
    kl: float
    options: Options | None


def byte_limit(request: Request, size: object, bits: float | None) -> int:
    """Return the most bytes that the output may have."""
    if bits is None:
        return byte_count(size, "--size")
    refuse_unused("and --bits say the same: give one of them", size=size)
    if not 0 < bits <= 64:
        raise InputError(f"--bits must be above 0 and at most 64, not {bits:g}")
    return int(bits * _values(request) / 8)


class Budget:
    """A limit that has been checked against a request, from headers alone."""

    def __init__(self, limit: int, request: Request, plan: Callable[[Request], FilePlan]) -> None:
        self.limit, self.request, self.plan = limit, request, plan
        flags, source = request.options, request.source
        reason = (
            "does not go with --size or --bits, which choose the types: a --recipe can fix some"
        )
        refuse_unused(reason, scheme=request.scheme, tensor=request.tensors or None)
        refuse_unused(reason, dtype=flags.dtype, axis=flags.axis, block_size=flags.block_size)
        refuse_unused("has the size of the input: leave it out", fake=flags.fake or None)
        if not (source.container and (source.suffix == ".gguf" or source.read_file(CONFIG))):
            raise InputError(
                f"--size and --bits are for a checkpoint or a GGUF, not {source.label}"
            )
        if any(entry.quantized for entry in source.entries.values()):
            raise InputError(
                f"{source.label} is quantized: --size and --bits start from its original, or "
                "from the result of qtool dequantize"
            )
        any_scheme = "Q8_0" if source.suffix == ".gguf" else "W8A16"
        self.target = target = target_for(request._replace(scheme=any_scheme))
        globs = [*request.skips, *(glob for entry in request.recipe for glob in entry.globs)]
        fixed = {name for glob in globs for name in in_modules(target.source, glob)}
        free = (
            unit._replace(names=tuple(name for name in unit.names if name not in fixed))
            for unit in target.units()
        )
        self.units = [unit for unit in free if unit.names]
        self._planners: dict[str, Planner] = {}  # by their options
        self.ladders = [self._ladder(unit) for unit in self.units]
        self.least = self._size_with([ladder[0] for ladder in self.ladders])
        if self.least > limit:
            megabytes = ceil_div(self.least, 10**4) / 100
            bits = ceil_div(800 * self.least, _values(request)) / 100
            raise InputError(
                f"{source.label} cannot be made as small as {limit:,} bytes: the smallest is "
                f"--size {megabytes:.2f}MB, or --bits {bits:.2f}"
            )

    def entries(self, statistics: ModelStatistics, stream: Stream) -> list[RecipeEntry]:
        """Return the entries that, after those of the request's recipe, make the best model."""
        if not statistics.has_gradients:
            raise InputError(
                f"{statistics.label} has no gradients, and mixing types does harm without them: "
                "run qtool observe again, to a .safetensors file and without --diagonal"
            )
        ladders = self._with_kl(statistics, stream)
        spare = self.limit - self.least
        while True:  # padding and the config depend on the choice, so it may be slightly too large
            steps = spend(ladders, spare)
            if not any(step.options for step in steps):
                raise InputError(f"{self.request.source.label} fits that size as it is")
            excess = self._size_with(steps) - self.limit
            if excess <= 0:
                return _entries(self.units, steps)
            if not spare:
                raise InputError(f"this model needs at least --size {self.limit + excess}")
            spare = max(0, spare - 2 * excess)

    def _planner(self, options: Options) -> Planner:
        if repr(options) not in self._planners:
            asked = Choice.of("--size", **options).over(self.request.flags)
            self._planners[repr(options)] = self.target.quantizer(self.target.with_defaults(asked))
        return self._planners[repr(options)]

    def _ladder(self, unit: Unit) -> list[Step]:
        """Return the unit's steps, the smallest first, with no KL divergence yet."""
        entries, steps = [self.target.source.entries[name] for name in unit.names], []
        for options in unit.options:
            plan = copy_job if options is None else self._planner(options).plan
            steps.append(Step(sum(plan(entry).result.nbytes for entry in entries), 0, options))
        return sorted(steps, key=lambda step: step.nbytes)

    def _with_kl(self, statistics: ModelStatistics, stream: Stream) -> list[list[Step]]:
        """Return the ladders, with the KL divergence that each step would add."""
        tensors = [
            (self.target.source.entries[name], ladder)
            for unit, ladder in zip(self.units, self.ladders, strict=True)
            for name in unit.names
            if any(step.options for step in ladder)
        ]

        def estimate(number: int, own: Stream) -> list[float] | None:
            entry, ladder = tensors[number]
            if (sample := _sample(entry, statistics, own)) is None:
                return None
            times = _understated(entry.name)
            return [
                times * sample.kl(self._planner(step.options).options, own) if step.options else 0
                for step in ladder
            ]

        found = each_matrix(stream, [entry.values.size for entry, _ in tensors], estimate)
        by_name = {entry.name: kls for (entry, _), kls in zip(tensors, found, strict=True)}
        return [
            _summed(ladder, [by_name[name] for name in unit.names if name in by_name])
            for unit, ladder in zip(self.units, self.ladders, strict=True)
        ]

    def _size_with(self, steps: Sequence[Step]) -> int:
        recipe = [*self.request.recipe, *_entries(self.units, steps)]
        output = self.plan(self.request._replace(recipe=recipe)).output
        size = formats.size_of(output, written=False)
        if size is None:
            raise InputError(f"--size and --bits write a folder or a GGUF, not {output.target}")
        return size


def spend(ladders: Sequence[Sequence[Step]], spare: int) -> list[Step]:
    """Start each ladder at its first step, and spend `spare` bytes where each saves most KL."""
    chosen = [ladder[0] for ladder in ladders]
    moves: list[tuple[float, int, int]] = []

    def offer(index: int) -> None:
        now = chosen[index]
        rates = [
            ((step.kl - now.kl) / max(step.nbytes - now.nbytes, 0.5), index, number)
            for number, step in enumerate(ladders[index])
            if step.kl < now.kl and 0 <= step.nbytes - now.nbytes <= spare
        ]
        if rates:
            heapq.heappush(moves, min(rates))

    for index in range(len(ladders)):
        offer(index)
    while moves:
        _, index, number = heapq.heappop(moves)
        step = ladders[index][number]
        if step.nbytes - chosen[index].nbytes <= spare:
            spare -= step.nbytes - chosen[index].nbytes
            chosen[index] = step
        offer(index)
    return chosen


def _summed(ladder: list[Step], estimates: list[list[float] | None]) -> list[Step]:
    """Return a unit's steps, each with the sum of what it adds for the unit's tensors."""
    known = [kls for kls in estimates if kls is not None]
    if len(known) < len(estimates):
        # Nothing is known of the harm, so the unit gets the most bits before all others.
        return [step._replace(kl=-1e9 * step.nbytes) for step in ladder if step.options]
    return [step._replace(kl=sum(kls[n] for kls in known)) for n, step in enumerate(ladder)]


def _understated(name: str) -> int:
    """Return what the predicted KL divergence of a checkpoint's or a GGUF's tensor counts for."""
    in_gguf = next(iter(gguf_names(name)), name)
    return UNDERSTATED.get(place(in_gguf).part, 1)


def _values(request: Request) -> int:
    return sum(entry.values.size for entry in request.source.entries.values())


class _Sample(NamedTuple):
    """Some rows of a tensor, drawn as often as they count, and what each value's error costs."""

    values: NDArray  # [rows, 1, K], so that each row can have the importance of its expert
    costs: NDArray

    def kl(self, options: QuantizeOptions, stream: Stream) -> float:
        weights = self.costs[:, 0] + np.finfo(np.float64).tiny
        importance = Memory.of(np.float32(weights / weights.max(1, keepdims=True)), FLOAT32)
        trial = replace(options, statistics=None, importance=importance, calibrate="mse")
        trial = replace(trial, fake=True, fake_dtype=None, stats=False, min_sqnr=None)
        job = quantize_planner(trial).plan(Entry[Reader]("", Memory.of(self.values, FLOAT32)))
        rounded = Memory(FLOAT32, self.values.shape)
        run_job(stream, job, Entry[Writer]("", rounded))
        return float(np.sum(self.costs * np.square(rounded.values() - self.values)))


def _sample(entry: Entry[Reader], statistics: ModelStatistics, stream: Stream) -> _Sample | None:
    sensitivity, reader = sensitivity_of(entry, statistics, stream), entry.values
    if sensitivity is None:
        return None
    width, totals = reader.shape[-1], np.cumsum(sensitivity.rows)
    draws = max(FEWEST_ROWS, SAMPLED_VALUES // width)
    drawn = np.searchsorted(totals, (np.arange(draws) + 0.5) * totals[-1] / draws)
    rows, counts = np.unique(drawn, return_counts=True)
    stored = np.concatenate([reader.chunk(int(row) * width, width) for row in rows])
    values = reader.dtype.decode(stored, stored.size).astype(np.float32)
    columns = sensitivity.columns[rows // sensitivity.rows.shape[1]]
    costs = columns * (counts * totals[-1] / draws)[:, None]
    return _Sample(np.nan_to_num(values).reshape(-1, 1, width), costs[:, None])


def _entries(units: Sequence[Unit], steps: Sequence[Step]) -> list[RecipeEntry]:
    """Return one entry for all units with the same options, unless a unit needs its own."""
    entries: dict[object, RecipeEntry] = {}
    for unit, step in zip(units, steps, strict=True):
        key = repr(step.options), unit.names if unit.apart else None
        known = entries.get(key, RecipeEntry("--size", (), step.options))
        entries[key] = known._replace(globs=[*known.globs, *unit.names])
    return list(entries.values())
