"""What a run did, as the data that `--json` prints. Keys are only ever added."""

from __future__ import annotations

import os
import threading
from time import perf_counter
from typing import Any

import numpy as np

from qtool.arrays import Entry, Header, Reader, Writer
from qtool.formats.base import Output, listed
from qtool.ops.base import Tally
from qtool.plan.job import Job, copy
from qtool.run.stream import Stream
from qtool.types.dtype import NDArray

PHASES = ("read", "upload", "compute", "download", "write")


class Watched(Writer):
    """Notes the range of a parameter on its way to `writer`, if it has one."""

    def __init__(self, header: Header, writer: Writer | None = None) -> None:
        super().__init__(header.dtype, header.shape)
        self.writer = writer
        self.ends: list[Any] = []
        self._lock = threading.Lock()

    def write(self, start: int, data: NDArray) -> None:
        if self.writer:
            self.writer.write(start, data)
        # Scales are positive, so their bits order as their values do, and compare faster.
        order = data.view(f"u{data.itemsize}") if self.dtype.is_float else data
        ends = [order[0]] if data.size == 1 else [order.min(), order.max()]
        with self._lock:
            ends += self.ends
            self.ends = [min(ends), max(ends)]

    def summary(self) -> Any:
        """A number, or for an array its shape and range; None where it is yet to be chosen."""
        low = high = None
        if self.ends:
            stored = np.array(self.ends).view(self.dtype.storage)
            low, high = self.dtype.decode(stored, 2).tolist()
        return {"shape": list(self.shape), "min": low, "max": high} if self.shape else low


def summarize(part: Header) -> Any:
    watched = Watched(part)
    if isinstance(part, Reader):
        copy(part, watched)
    return watched.summary()


class Outcome:
    """A job, and what became of it."""

    def __init__(self, job: Job, copied: bool = False) -> None:
        self.job, self.copied = job, copied
        self.tally = Tally()
        self.seconds = 0.0
        self.failure: str | None = None
        self._summaries: dict[str, Any] = {}  # of the parameters that were written

    def run(self, stream: Stream, out: Entry[Writer]) -> None:
        watched = {}
        if not self.copied:
            parts = {**self.job.applied, **self.job.result.parameters}
            watched = {k: Watched(v, out.parameters.get(k)) for k, v in parts.items()}
            out = Entry(out.name, out.values, out.granularity, watched)
        started = perf_counter()
        self.tally = self.job.run(stream, out)
        self.seconds = perf_counter() - started
        self.failure = self.job.shortfall(self.tally)
        self._summaries = {name: part.summary() for name, part in watched.items() if part.ends}

    def report(self, dry_run: bool) -> dict[str, Any]:
        job, tally = self.job, self.tally
        source, result = job.source, job.result
        grain = result.granularity if result.parameters else job.granularity
        report: dict[str, Any] = {
            "name": source.name,
            "shape": list(result.values.shape),
            "from": source.values.dtype.name,
            "to": result.values.dtype.name,
            "scale": None,
            "offset": None,
            **grain._asdict(),
            "bytes_before": source.nbytes,
            "bytes_after": result.nbytes,
            "bits_per_value": 8 * result.nbytes / result.values.size
            if result.values.size
            else None,
        }
        for name, part in {**job.applied, **result.parameters}.items():
            report[name] = self._summaries[name] if name in self._summaries else summarize(part)
        if dry_run:
            return report
        report |= {"saturated": tally.saturated, "nans": tally.nans}
        if job.measures_error:
            report |= {"sqnr_db": tally.sqnr_db, "max_error": tally.max_error}
        report["seconds"] = _phases(tally) | {"total": self.seconds}
        report["gb_per_s"] = (source.nbytes + result.nbytes) / self.seconds / 1e9
        return report


def run_report(
    op: str,
    stream: Stream,
    output: Output,
    outcomes: list[Outcome],
    warnings: list[str],
    dry_run: bool,
) -> dict[str, Any]:
    total = Tally()
    by_warning: dict[str, list[str]] = {}
    for outcome in outcomes:
        total.add(outcome.tally)
        for warning in outcome.job.warnings:
            by_warning.setdefault(warning, []).append(outcome.job.source.name)
    named = bool(output.source and output.source.container)
    failed = sorted((o for o in outcomes if o.failure), key=lambda o: o.tally.sqnr_db or 0.0)
    tensors = [outcome.report(dry_run) for outcome in outcomes if not outcome.copied]
    return {
        "op": op,
        "device": stream.device.name,
        "device_name": stream.device.description,
        "threads": stream.threads,
        "dry_run": dry_run,
        "output": None if failed or output.target == os.devnull else output.target,
        "bytes_before": sum(outcome.job.source.nbytes for outcome in outcomes),
        "bytes_after": sum(entry.nbytes for entry in output.entries),
        "seconds": {"setup": 0.0, **_phases(total), "total": 0.0},
        "tensors": sorted(tensors, key=badness),
        "copied": [outcome.job.source.name for outcome in outcomes if outcome.copied],
        "warnings": warnings
        + [f"{listed(names, 3)}: " * named + warning for warning, names in by_warning.items()],
        "failures": [f"{o.job.source.name!r}: " * named + str(o.failure) for o in failed],
    }


def badness(tensor: dict[str, Any]) -> tuple[float, int]:
    """Sorts the lowest SQNR first, and then the most clamped."""
    sqnr = tensor.get("sqnr_db")
    return np.inf if sqnr is None else sqnr, -tensor.get("saturated", 0)


def _phases(tally: Tally) -> dict[str, float]:
    return {phase: tally.seconds.get(phase, 0.0) for phase in PHASES}
