"""What a run did, as the data that `--json` prints. Keys are only ever added."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from time import perf_counter
from typing import Any

import numpy as np

from qtool import formats
from qtool.arrays import Entry, Header, Memory, Reader, Writer, copy
from qtool.formats.base import Writers, listed
from qtool.ops.base import Tally
from qtool.ops.runtimes import lookup
from qtool.plan.files import FilePlan
from qtool.plan.job import Job
from qtool.report.mix import mix_facts
from qtool.report.model import model_facts
from qtool.run.jobs import Outcome, not_run
from qtool.run.stream import Stream
from qtool.storage.sink import label_of
from qtool.types.dtype import NDArray

PHASES = ("read", "upload", "compute", "download", "write")


class Watched(Writer):
    """Notes the range of a parameter on its way to `writer`, if it has one."""

    _lock = threading.Lock()

    def __init__(self, header: Header, writer: Writer | None = None) -> None:
        super().__init__(header.dtype, header.shape)
        self.writer = writer
        self.ends: list[Any] = []

    def write(self, start: int, data: NDArray) -> None:
        if self.writer:
            self.writer.write(start, data)
        # The bits of positive floats order as their values do, and compare faster.
        bits = data.view(f"u{data.itemsize}") if self.dtype.is_float else data
        ends = data if data.size < 3 else data.take([bits.argmin(), bits.argmax()])
        values = self.dtype.decode(ends, ends.size).tolist()
        if self.dtype.is_float and math.copysign(1, values[-1]) < 0:
            every = self.dtype.decode(data, data.size)
            values = [every.min().item(), every.max().item()]
        with self._lock:
            values += self.ends
            self.ends = [min(values), max(values)]

    def summary(self) -> Any:
        """Return a number, an array's shape and range, or None for what is yet to be chosen."""
        low, high = self.ends or (None, None)
        return {"shape": list(self.shape), "min": low, "max": high} if self.shape else low


def _noted(part: Header) -> Watched:
    watched = Watched(part)
    if isinstance(part, Reader):
        copy(part, watched)
    return watched


def summarize(part: Header) -> Any:
    return _noted(part).summary()


@dataclass(eq=False, repr=False)
class RunReport:
    """Gathers a run's facts as it goes."""

    op: str
    match: str | None
    stream: Stream
    planned: FilePlan
    notice: str | None
    dry_run: bool
    started: float
    expect: dict[str, Any] | None = None
    model_run: dict[str, Any] | None = None  # the forecast, if the method runs the model
    setup: float = 0.0  # seconds
    kept: bool = False  # whether the output is in its place

    def __post_init__(self) -> None:
        self.outcomes = not_run(self.planned.plan)
        self._watched: dict[Job, dict[str, Watched]] = {}
        self._noted = lru_cache(_noted)  # many tensors may share a given parameter

    @property
    def failed(self) -> bool:
        return any(outcome.failure for outcome in self.outcomes)

    def writers(self, job: Job, stored: Writers) -> Entry[Writer] | None:
        """Return the job's writers. They note the range of each parameter that is not in memory."""
        out = self.planned.layout.writer(job.result, stored)
        if out is None or job.is_copy:
            return out
        watched = {
            name: Watched(part, out.parameters.get(name))
            for name, part in {**job.given, **job.chosen}.items()
            if not isinstance(part, Memory)
        }
        if not watched:
            return out
        self._watched[job] = watched
        return Entry(out.name, out.values, out.granularity, {**out.parameters, **watched})

    def as_dict(self) -> dict[str, Any]:
        stream, output, named = self.stream, self.planned.output, self.planned.plan.named
        total = Tally()
        by_warning: dict[str, list[str]] = {}
        for outcome in self.outcomes:
            total.add(outcome.tally)
            for warning in (*outcome.job.warnings, *outcome.warnings):
                by_warning.setdefault(warning, []).append(outcome.job.source.name)
        warnings = [*filter(None, [self.notice, formats.left_out(output)]), *self.planned.warnings]
        for text, names in by_warning.items():
            warnings.append(f"{listed(names, 3)}: {text}" if named else text)
        failed = sorted((o for o in self.outcomes if o.failure), key=lambda o: o.sqnr_db or 0)
        tensors = [self._tensor(outcome) for outcome in self.outcomes if not outcome.job.is_copy]
        warnings += self._lost_parameters(tensors)
        is_written = not failed and output.target != os.devnull
        unconverted = sum(o.job.source.nbytes for o in self.outcomes if o.job.is_copy)
        before = unconverted + sum(tensor["bytes_before"] for tensor in tensors)
        return {
            "op": self.op,
            "device": stream.device.name,
            "device_name": stream.device.description,
            "threads": stream.threads,
            "match": lookup(self.match).label,
            "dry_run": self.dry_run,
            "output": formats.path_of(output) if is_written else None,
            "bytes_before": before,
            "bytes_after": sum(entry.nbytes for entry in output.entries),
            "file_bytes": formats.size_of(output, self.kept) if is_written else None,
            "seconds": {"setup": self.setup} | _phases(total, perf_counter() - self.started),
            "tensors": sorted(tensors, key=badness),
            "unconverted_share": unconverted / before if before else 0.0,
            "copied": [o.job.source.name for o in self.outcomes if o.job.is_copy],
            **model_facts(self.op, tensors),
            **({"predicted_kl": total.predicted_kl} if total.predicted_kl else {}),
            **mix_facts(self.planned.plan.jobs),
            "warnings": warnings,
            "failures": [
                f"{o.job.source.name!r}: {o.failure}" if named else o.failure for o in failed
            ],
            **({"model_run": self.model_run} if self.model_run else {}),
            **({"expect": self.expect} if self.expect else {}),
        }

    def _lost_parameters(self, tensors: list[dict[str, Any]]) -> list[str]:
        """State the scale that qtool chose, if the output has no place for it."""
        output = self.planned.output
        chose = any(job.chosen and job.result.parameters for job in self.planned.plan.jobs)
        has_place = formats.keeps_parameters(output.target, output.source, output.bare)
        if has_place or not (chose and self.kept):
            return []
        return [
            f"{label_of(output.target)} holds only the codes: to read them, give --scale "
            f"{tensor['scale']!r} --offset {tensor['offset'] or 0}"
            for tensor in tensors
        ]

    def _tensor(self, outcome: Outcome) -> dict[str, Any]:
        job, tally = outcome.job, outcome.tally
        source, result, watched = job.source, job.result, self._watched.get(job, {})
        size, before, after = result.values.size, source.nbytes, result.nbytes
        report: dict[str, Any] = {
            "name": source.name,
            "shape": list(result.values.shape),
            "from": source.values.dtype.name,
            "to": result.values.dtype.name,
            "match": job.match,
            "scale": None,
            "offset": None,
            **job.granularity._asdict(),
            "bytes_before": before,
            "bytes_after": after,
            "bits_per_value": 8 * after / size if size else None,
        }
        for name, part in {**job.given, **job.chosen}.items():
            report[name] = (watched.get(name) or self._noted(part)).summary()
        if reasons := self.planned.reasons.get(source.name):
            report["chosen_by"] = reasons
        if job.on_host:
            report["on_host"] = list(job.on_host)
        if self.dry_run:
            return report
        report |= {"saturated": tally.saturated, "nans": tally.nans}
        if job.measures_error:
            report |= {"sqnr_db": tally.sqnr_db, "max_error": tally.max_error}
        if outcome.has_output:
            report["output_sqnr_db"] = tally.output_sqnr_db
        if tally.predicted_kl:
            report["predicted_kl"] = tally.predicted_kl
        report["seconds"] = _phases(tally, outcome.seconds)
        report["gb_per_s"] = (before + after) / outcome.seconds / 1e9
        return report


def combined(runs: Sequence[RunReport]) -> dict[str, Any]:
    """Return the report of the only run, or one that lists the reports of several."""
    reports = [run.as_dict() for run in runs]
    if len(reports) == 1:
        return reports[0]
    names = [run.planned.output.target for run in runs]
    result: dict[str, Any] = {"conversions": reports}
    for key in ("warnings", "failures"):
        where: dict[str, list[str]] = {}
        for name, report in zip(names, reports, strict=True):
            for text in report[key]:
                where.setdefault(text, []).append(name)
        result[key] = [
            text if len(own) == len(names) else f"{', '.join(own)}: {text}"
            for text, own in where.items()
        ]
    return result


def badness(tensor: dict[str, Any]) -> tuple[float, int]:
    """Sorts the lowest SQNR first, the output's where it is known, and then the most clamped."""
    sqnr = tensor.get("output_sqnr_db", tensor.get("sqnr_db"))
    return np.inf if sqnr is None else sqnr, -tensor.get("saturated", 0)


def _phases(tally: Tally, total: float) -> dict[str, float]:
    return {phase: tally.seconds.get(phase, 0.0) for phase in PHASES} | {"total": total}
