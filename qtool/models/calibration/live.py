"""Prepares and carries out a conversion whose method runs the model, as `--calibrate best` does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qtool.arrays import Memory
from qtool.errors import InputError
from qtool.models.calibration import forecast
from qtool.models.calibration.model_run import Advance, ModelRun
from qtool.models.calibration.order import convert_in_order, parts_of
from qtool.models.calibration.partial import Partial
from qtool.models.frameworks import saved
from qtool.models.frameworks.gradients import Gradients
from qtool.models.frameworks.layers import Layer
from qtool.models.frameworks.runner import Runner
from qtool.models.frameworks.stored_names import Finder
from qtool.models.frameworks.streams import Stage, Streams
from qtool.plan.codes import CalibratedJob
from qtool.plan.files import FilePlan
from qtool.plan.job import Job
from qtool.plan.statistics import TensorStatistics
from qtool.run.stream import Stream
from qtool.types.table import FLOAT32

UNREACHED = "text does not reach it as a matrix of N x K, so all its columns count alike"


def convert_live(
    run: ModelRun, planned: FilePlan, jobs: Sequence[CalibratedJob], stream: Stream, dry_run: bool
) -> tuple[FilePlan, dict[str, Any], Partial]:
    """Return the plan that writes the finished tensors, the facts of the run, and their folder."""
    partial = Partial(planned.output.target, [run.source.label, run.path], run.text, jobs)
    runner = Runner(run.path, run.text, run.dtype)
    parts = parts_of(jobs, Finder(runner.layers.values()))
    reached = {part.job for some in parts.values() for part in some}
    if not reached or (run.model and 2 * len(reached) < len(jobs)):
        way_out = f"leave out --calibrate {jobs[0].method.name}"
        if run.model:
            way_out = "give --model the checkpoint that the GGUF was made from"
        raise InputError(
            f"only {len(reached)} of the {len(jobs)} tensors of {run.source.label} are matrices of "
            f"N x K that text reaches in {run.path}: {way_out}"
        )
    layers = sorted({stage.layer for stage in parts}, key=lambda layer: layer.turn)
    results = sum(job.whole.result.nbytes for job in reached)
    facts = {
        **forecast.forecast(runner, layers, two_streams=True, products=True),
        "text": run.text.label,
        "output": str(partial.root),
        "bytes": results + forecast.gradient_bytes(runner, layers),
        "resumed": sum(partial.path_of(job).exists() for job in reached),
    }
    run.tell(facts)

    if not dry_run:
        work = forecast.STREAMS + forecast.GRADIENTS + (0 if run.text.files else forecast.WRITING)
        total = sum(_size(stage) for stage in parts)
        with run.counting(planned.output.target, work * runner.tokens) as advance, runner.running():
            _make_batches(runner, partial, advance)
            gradients = _gradients(runner, layers, partial, advance) if runner.predicts else None
            streams = Streams(runner, gradients, layers)

            def finish(stage: Stage) -> None:
                advance(forecast.STREAMS * runner.tokens * _size(stage) // total)

            convert_in_order(planned.plan, parts, streams, stream, partial, finish)

    done: dict[Job, Job] = {
        job: replace(job, finished=partial.path_of(job)) if job in reached else _unreached(job)
        for job in jobs
    }
    plan = planned.plan._replace(jobs=tuple(done.get(job, job) for job in planned.plan.jobs))
    return (
        planned._replace(plan=plan, warnings=(*planned.warnings, *runner.warnings)),
        facts,
        partial,
    )


def _size(stage: Stage) -> int:
    return stage.layer.shape[1] * stage.layer.shape[2]


def _make_batches(runner: Runner, partial: Partial, advance: Advance) -> None:
    """Have the model write its text, unless the user or an earlier try has given it."""
    if runner.windows:
        return runner.make_batches(None)
    path = partial.folder / "text.pt"
    written = runner.ranks.collect(saved.load(path) if path.exists() else None)[0]
    if written is None:
        written = runner.write_text(lambda done: advance(forecast.WRITING * done))
        if runner.ranks.leads:
            partial.write(path, lambda file: saved.save(written, file))
    else:
        advance(forecast.WRITING * runner.tokens)
    runner.make_batches(written)


def _gradients(
    runner: Runner, layers: Sequence[Layer], partial: Partial, advance: Advance
) -> Gradients:
    """Collect them, unless an earlier try with the same batches has."""
    gradients, ranks, device = Gradients(runner, layers), runner.ranks, runner.placement.device
    batching = f"{device.type}-{runner.batch_tokens}-{ranks.own}-of-{ranks.count}"
    path = partial.folder / f"gradients-{batching}.pt"
    if all(ranks.collect(path.exists())):
        gradients.restore(saved.load(path, device))
        advance(forecast.GRADIENTS * runner.tokens)
    else:
        gradients.collect(lambda done: advance(forecast.GRADIENTS * done))
        partial.write(path, lambda file: saved.save(gradients.state(), file))
    return gradients


def _unreached(job: CalibratedJob) -> CalibratedJob:
    alike = Memory.of(np.ones((job.matrices, job.source.values.shape[-1])), FLOAT32)
    warnings = (*job.warnings, UNREACHED)
    return replace(job, statistics=TensorStatistics(alike), weighted=False, warnings=warnings)
