"""Carries out several plans for one source in a single pass over it.

All the jobs of a tensor follow each other, so the tensor and its statistics come from the disk
once. A job that several plans have in common runs once, and writes to all their outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from qtool.arrays import Entry, Writer
from qtool.plan.codes import CalibratedJob
from qtool.plan.job import Job, Plan
from qtool.run.jobs import Outcome, run_plan
from qtool.run.stream import Stream
from qtool.types.dtype import NDArray

# Told the number of a plan and one of its jobs, it returns that job's writers.
WritersOf = Callable[[int, Job], Entry[Writer] | None]


def _work(job: Job) -> object:
    """Return a key that is equal for jobs on the same tensor if their results are."""
    # What a run of the model has made depends on how all earlier tensors were converted.
    made_before = job.finished if isinstance(job, CalibratedJob) else None
    form = job.result.values.dtype, job.granularity, tuple(job.result.parameters)
    return form, job.rule(), made_before


def merged(plans: Sequence[Plan]) -> dict[Job, list[tuple[int, Job]]]:
    """Return the jobs to run, in order, each with the plans' jobs that it stands for."""
    by_tensor: dict[str, dict[object, list[tuple[int, Job]]]] = {}
    for number, plan in enumerate(plans):
        for job in plan.jobs:
            by_tensor.setdefault(job.source.name, {}).setdefault(_work(job), []).append(
                (number, job)
            )
    return {same[0][1]: same for works in by_tensor.values() for same in works.values()}


def total_values(plans: Sequence[Plan]) -> int:
    jobs = plans[0].jobs if len(plans) == 1 else merged(plans)
    return sum(job.result.values.size for job in jobs)


def run_plans(stream: Stream, plans: Sequence[Plan], writers: WritersOf) -> list[list[Outcome]]:
    """Return the outcomes of each plan."""
    if len(plans) == 1:
        return [run_plan(stream, plans[0], lambda job: writers(0, job))]
    stands_for = merged(plans)

    def all_writers(job: Job) -> Entry[Writer] | None:
        entries = [entry for own in stands_for[job] if (entry := writers(*own))]
        return _joined(entries) if entries else None

    outcomes = {
        job: outcome._replace(job=job)
        for outcome in run_plan(stream, plans[0]._replace(jobs=tuple(stands_for)), all_writers)
        for _, job in stands_for[outcome.job]
    }
    return [[outcomes[job] for job in plan.jobs] for plan in plans]


def _joined(entries: list[Entry[Writer]]) -> Entry[Writer]:
    roles = {role for entry in entries for role in entry.parameters}
    parameters = {
        role: _Tee([entry.parameters[role] for entry in entries if role in entry.parameters])
        for role in roles
    }
    values = _Tee([entry.values for entry in entries])
    return Entry(entries[0].name, values, entries[0].granularity, parameters)


class _Tee(Writer):
    def __init__(self, writers: list[Writer]) -> None:
        super().__init__(writers[0].dtype, writers[0].shape)
        self.writers = writers

    def write(self, start: int, data: NDArray) -> None:
        for writer in self.writers:
            writer.write(start, data)
