"""Plans a run from files to a file: a job for each tensor, and all that the output will hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from qtool import formats
from qtool.errors import InputError, about
from qtool.formats.base import Output
from qtool.plan.job import Plan, Planner, copy_job
from qtool.plan.layout import Layout


class FilePlan(NamedTuple):
    plan: Plan
    planners: Mapping[str, Planner]  # of the tensors that are converted
    layout: Layout
    output: Output
    warnings: tuple[str, ...]
    reasons: Mapping[str, Mapping[str, str]] = {}  # for each of those, what set each option


def plan_files(planners: Mapping[str, Planner], layout: Layout, output: Output) -> FilePlan:
    """Plan a run. `output` names the source and the place to write, and gets its entries here."""
    source = output.source
    assert source
    plan, jobs = Plan((), source.label, source.container), []
    keeps_others = formats.is_container(output.target, source)
    for entry in layout.inputs(source, output.target):
        if entry.name in planners:
            with about(plan.subject(entry.name)):
                jobs.append(planners[entry.name].plan(entry))
        elif keeps_others:
            jobs.append(copy_job(entry))
    plan = plan._replace(jobs=tuple(jobs))
    output = layout.arrange(output._replace(entries=[job.result for job in jobs]))
    _check_parameters_survive(plan, output)
    output = formats.check_output(output)
    return FilePlan(plan, planners, layout, output, tuple(layout.cautions(output)))


def _check_parameters_survive(plan: Plan, output: Output) -> None:
    """Refuse to lose many scales. A single one is stated in a warning of the report."""
    if not formats.keeps_parameters(output.target, output.source, output.bare):
        for job in plan.jobs:
            scale = job.chosen.get("scale")
            if scale and job.result.parameters and (scale.shape or "global_scale" in job.chosen):
                raise InputError(
                    f"{output.target} would hold the codes without the {scale.size} scales that "
                    "qtool chose: write a normal file, and make this one from it with qtool cast"
                )
