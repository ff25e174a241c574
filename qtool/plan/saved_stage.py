"""`--save-stage`: a run's output stage as tensors, for firmware or a test bench."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool import formats
from qtool.arrays import Entry, Memory, Reader
from qtool.errors import InputError
from qtool.formats.base import LONE_NAME, Output
from qtool.ops.gemm import FAMILIES, Product, Stage
from qtool.plan.gemm import GemmJob
from qtool.plan.job import Job
from qtool.types import table as dtypes
from qtool.types.dtype import NDArray

PARTS = ("multiplier", "shift", "bias")
TO_THE_RIGHT = "a positive shift is to the right; TFLite's and CMSIS-NN's have the opposite sign"
FORMULAS = {
    "float": "M is the multiplier itself, in this float stage, and the shift is 0",
    "fixed-point": f"M = multiplier * 2^(-31 - shift)\n{TO_THE_RIGHT}",
    "integer": f"M = multiplier * 2^-shift\n{TO_THE_RIGHT}",
}


def stage_output(jobs: Sequence[Job], output: Output) -> tuple[Output, list[Entry[Reader]]]:
    """Return `output` with the stages of these jobs, and its entries with their values."""
    ops = {job.result.name: job.op for job in jobs if isinstance(job, GemmJob)}
    stages = {name: op.stage if isinstance(op, Product) else op for name, op in ops.items()}
    if not any(stages.values()):
        raise InputError("--save-stage needs an output stage, and this run has none")
    entries, notes = [], {}
    for name, stage in stages.items():
        assert stage
        prefix = f"{name}." if len(stages) > 1 else ""
        arrays = [getattr(stage, part) for part in PARTS]
        if formats.is_container(output.target, None):
            entries += [_entry(prefix + part, a) for part, a in zip(PARTS, arrays, strict=True)]
            notes[f"{prefix}shift"] = formula(stage)
        else:
            entries.append(_entry(prefix + LONE_NAME, np.stack(arrays)))
            notes[prefix + LONE_NAME] = f"three rows: {', '.join(PARTS)}\n{formula(stage)}"
    output = output._replace(entries=list(entries), notes=notes)
    formats.check_output(output)
    return output, entries


def formula(stage: Stage) -> str:
    return next(FORMULAS[name] for name, variants in FAMILIES.items() if stage.variant in variants)


def _entry(name: str, array: NDArray) -> Entry[Reader]:
    return Entry(name, Memory.of(array, dtypes.parse(array.dtype)))
