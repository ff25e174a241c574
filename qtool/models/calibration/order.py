"""Converts a model's matrices in the order in which it uses them.

Each matrix is converted with the statistics that it has in the model converted so far, and then
takes its place in that model. What is done with the statistics is up to each job's method.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qtool.errors import about
from qtool.models.calibration.partial import Partial
from qtool.models.frameworks.stored_names import Finder
from qtool.models.frameworks.streams import Stage, Streams
from qtool.ops.products import MatrixStatistics
from qtool.plan.codes import CalibratedJob
from qtool.plan.job import Plan
from qtool.run.calibrated import Matrix
from qtool.run.held import HeldTensor
from qtool.run.stream import Stream

Parts = dict[Stage, list["Part"]]


class Part(NamedTuple):
    """One matrix of a job's tensor."""

    job: CalibratedJob
    number: int


def parts_of(jobs: Sequence[CalibratedJob], finder: Finder) -> Parts:
    """Return the jobs' matrices, by the stage whose rows they hold."""
    parts: Parts = defaultdict(list)
    for job in jobs:
        origin = finder.find(job.source)
        if origin and not origin.transposed:
            for number in range(job.matrices):
                expert = origin.expert + number if origin.layer.shape[0] > 1 else 0
                parts[Stage(origin.layer, expert)].append(Part(job, number))
    return dict(parts)


def convert_in_order(
    plan: Plan,
    parts: Parts,
    streams: Streams,
    stream: Stream,
    partial: Partial,
    advance: Callable[[Stage], None],
) -> None:
    """Leave each job's result in `partial`. One that is there already is only put in its place."""
    ranks, held = streams.runner.ranks, {}
    jobs = {part.job for some in parts.values() for part in some}
    saved = ranks.collect({job.source.name for job in jobs if partial.path_of(job).exists()})[0]
    finished = {
        stage
        for stage in streams.stages
        if all(job.source.name in saved for job, _ in parts.get(stage, ()))
    }
    for stage in streams.walk(finished):
        for job, number in parts.get(stage, ()) if ranks.leads else ():
            is_saved = job.source.name in saved
            with about(plan.subject(job.source.name)):
                if job not in held:
                    held[job] = HeldTensor(stream, job)
                    if is_saved:
                        held[job].load(partial.path_of(job))
                matrix = Matrix(held[job], number, held[job].stream.branch())
                weights = matrix.original()
                if not is_saved:
                    alike = MatrixStatistics(np.ones(weights.shape[1], np.float32))
                    matrix.convert(weights, streams.statistics(stage, weights) or alike)
                streams.replace(stage, weights, matrix.restored())
                matrix.finish()
            if number == job.matrices - 1:
                tensor = held.pop(job)
                if not is_saved:
                    partial.write(partial.path_of(job), tensor.save)
        advance(stage)
