"""Plans quantize for a tensor whose inputs were observed.

The statistics weigh the search for scales, on the device. GPTQ and the error of the layer's output
need matrix products, so a job that has either of them is wrapped in one that runs on the host too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from qtool.arrays import Entry, Memory, Reader, position
from qtool.errors import InputError
from qtool.models.targets.llama_cpp.names import EMBEDDINGS, HEAD
from qtool.plan.codes import CodesPlanner
from qtool.plan.ggml import GgmlJob
from qtool.plan.importance import Seen, seen_of, why_unseen
from qtool.plan.job import Job
from qtool.plan.parsing import as_reader
from qtool.plan.quantize import QuantizeJob
from qtool.types.dtype import Shape
from qtool.types.table import FLOAT32

ASYMMETRY = 1e-4  # of the geometric mean of two inputs' squares: more than rounding explains
UNSEEN = "an expert or a layer saw no input, so all its columns count alike: observe more text"


@dataclass(frozen=True, eq=False, kw_only=True)
class ObservedJob(Job):
    inner: QuantizeJob | GgmlJob  # it makes the scales and the nearest codes, and measures nothing
    seen: Seen
    gptq: bool
    fake: bool

    def rule(self) -> object:
        return self.inner.rule(), self.gptq


def plan_observed(
    planner: CodesPlanner, entry: Entry[Reader], peers: Sequence[Entry[Reader]]
) -> Job:
    options, file = planner.options, planner.options.seen
    seen = seen_of(file, entry) if file else _given(planner, entry.values.shape)
    job = planner.job(entry, peers, seen.importance if seen else None)
    if file and (planner.weighs or planner.gptq):
        warnings = list(job.warnings)
        # llama-imatrix passes over these by default.
        if not seen and entry.name not in (HEAD, *EMBEDDINGS):
            warnings.append(f"{why_unseen(file, entry)}, so all columns count alike")
        if seen and 0 in seen.tokens:
            warnings.append(UNSEEN)
        job = replace(job, weighted=seen is not None, warnings=tuple(warnings))
    elif file and not (planner.stats or isinstance(job, GgmlJob)):  # q8_0 has its own warning
        idle = f"no scale is searched for and no error is measured, so {file.label} is not used"
        job = replace(job, warnings=(*job.warnings, idle))
    if not (seen and entry.values.size):
        return job
    if planner.gptq and not seen.products:
        raise InputError(
            f"--calibrate gptq needs the products of the inputs, and {file.label} has only their "
            "squares: run qtool observe without --diagonal"
            if file
            else "gptq needs the products of the inputs: give products, not importance"
        )
    # ggml's kernels weigh the error with the squares as they go.
    measures = planner.stats and bool(seen.products or not isinstance(job, GgmlJob))
    if not (planner.gptq or measures):
        return job
    inner = planner.bare.job(entry, peers, seen.importance)
    assert isinstance(inner, QuantizeJob | GgmlJob)
    shared = {item.name: getattr(job, item.name) for item in fields(Job)}
    shared["on_host"] = ("gptq",) * planner.gptq + ("output error",) * planner.stats
    shared["ops"] = inner.ops + job.ops
    return ObservedJob(**shared, inner=inner, seen=seen, gptq=planner.gptq, fake=options.fake)


def _given(planner: CodesPlanner, shape: Shape) -> Seen:
    """The statistics that a Python caller gave as an array."""
    options = planner.options
    if options.products is None:
        assert options.importance is not None
        return Seen(_fitting(as_reader(options.importance, "importance"), shape, 1), None, ())
    if options.importance is not None:
        raise InputError("the diagonal of products is the importance: give only one of them")
    width = shape[-1] if shape else 0
    with np.errstate(all="ignore"):
        matrices = _fitting(as_reader(options.products, "products"), shape, 2).values()
        matrices = matrices.astype(np.float32, copy=False)
        squares = np.einsum("...ii->...i", matrices)
        roots = np.sqrt(squares)
        bounds = ASYMMETRY * roots[..., None] * roots[..., None, :]
        sound = np.abs(matrices - matrices.swapaxes(-1, -2)) <= bounds
    if not sound.all():
        place = position(int(np.argmin(sound)), sound.shape)
        raise InputError(
            f"products must be finite and symmetric, with no negative diagonal, and is not at "
            f"{place}: it is x.T @ x / len(x), for inputs x"
        )
    triangles = matrices[..., np.tri(width, dtype=bool)]
    squares = np.where(squares.any(axis=-1, keepdims=True), squares, 1)
    return Seen(Memory.of(squares, FLOAT32), Memory.of(triangles, FLOAT32), ())


def _fitting(given: Reader, shape: Shape, rank: int) -> Reader:
    """The statistics, if they have `rank` axes for the tensor's columns: once, or each expert's."""
    name, part = ("importance", "row") if rank == 1 else ("array of products", "matrix")
    if not shape:
        raise InputError(f"the {name} is for the columns of a tensor, and a scalar has none")
    one, experts = (shape[-1],) * rank, math.prod(shape[:-2])
    if given.shape[-rank:] != one or math.prod(given.shape[:-rank]) not in (1, experts):
        each = f", or {[experts, *one]} with a {part} for each expert" if experts > 1 else ""
        raise InputError(
            f"the {name} has the shape {list(given.shape)}, and a tensor of {list(shape)} needs "
            f"{list(one)}{each}: was it measured on another model?"
        )
    return given
