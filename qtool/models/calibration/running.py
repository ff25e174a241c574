"""The two things for which quantize runs a model. The framework is loaded only when one is done."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from qtool.formats.statistics import StatisticsFile
from qtool.models.calibration.model_run import ModelRun
from qtool.plan.codes import CalibratedJob
from qtool.plan.files import FilePlan
from qtool.run.stream import Stream


class Helped(Exception):
    """Under torchrun, this rank has done its share, and the first one writes the outputs."""


def observed_now(run: ModelRun, diagonal: bool = False) -> StatisticsFile:
    """Observe the model into a temporary file, which is gone when it is closed."""
    folder = tempfile.TemporaryDirectory(
        ".qtool", dir=run.files.options.spool_folder, ignore_cleanup_errors=True
    )
    with folder:
        path = os.path.join(folder.name, "statistics.safetensors")
        with run.session("quantize"):
            from qtool.models.calibration.collect import collect

            collect(run, path, diagonal, dry_run=False, on_every_rank=True)
        return run.files.statistics(path)


@contextmanager
def converted_live(
    run: ModelRun, planned: FilePlan, stream: Stream, dry_run: bool
) -> Iterator[tuple[FilePlan, dict[str, Any] | None]]:
    """Convert the tensors whose method runs the model, and give the plan that writes them out.

    The facts of the run come with it. After a failure, the tensors wait for another try.
    """
    jobs = [job for job in planned.plan.jobs if isinstance(job, CalibratedJob)]
    jobs = [job for job in jobs if job.method.runs_model]
    if not jobs:
        yield planned, None
        return
    with run.session(f"quantize --calibrate {jobs[0].method.name}"):
        from qtool.models.calibration.live import convert_live

        planned, facts, partial = convert_live(run, planned, jobs, stream, dry_run)
    yield planned, facts
    if not dry_run:
        partial.remove()
