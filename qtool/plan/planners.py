"""Chooses a run's planners and its layout, from `--layout`, `--scheme` and `--recipe`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtool import formats
from qtool.errors import InputError, about
from qtool.formats.base import Input
from qtool.models import layouts
from qtool.models.schemes import SCHEMES
from qtool.models.targets.llama_cpp.mixes import ALIASES, MIXES
from qtool.plan.job import Planner
from qtool.plan.parsing import Numbers, choice, refuse_unused
from qtool.plan.select import RecipeRule, Selection

if TYPE_CHECKING:
    from qtool.formats.statistics import StatisticsFile

SCHEME_NAMES = [*SCHEMES, *MIXES, *ALIASES]


def choose_planners(
    op: str,
    make_planner: Callable[[Any], Planner],
    options: Any,
    source: Input,
    target: str,
    *,
    layout: str | None,
    scheme: str | None,
    recipe: str | None,
    activations: StatisticsFile | None,
    numbers: Callable[[str, str, Path], Numbers | None],
) -> tuple[Selection, layouts.Layout]:
    """Which planner takes which tensors, and how their results are stored."""
    if op != "quantize":
        refuse_unused("is for quantize", layout=layout, scheme=scheme, recipe=recipe)
        refuse_unused("is for quantize", activations=activations)
    if op == "dequantize":
        options = replace(options, dtype=options.dtype or layouts.model_dtype(source))
    if activations:
        from qtool.models.calibration.lookup import ModelStatistics
        from qtool.models.targets.llama_cpp.model import LlamaCppModel

        statistics = ModelStatistics(activations, source, LlamaCppModel(source).shapes)
        options = replace(options, statistics=statistics)
    if layout is not None:
        choice(layout, layouts.LAYOUTS, "--layout")
    if scheme is not None:
        scheme = _scheme_name(scheme)
    tables = []
    if recipe:
        from qtool.plan.recipe import read_recipe

        tables = read_recipe(recipe, options, numbers)

    # Each convention gives its layout, the command's planner, and a maker of the rules' planners.
    arrangement: layouts.Layout
    ruled = [table.options for table in tables if table.options]
    to_gguf = formats.is_gguf(target, source)
    if layout and scheme and scheme not in SCHEMES:
        raise InputError(f"--scheme {scheme} is a mix for GGUF: leave out --layout")
    if layout or scheme in SCHEMES:
        from qtool.plan.checkpoint import plan_checkpoint

        arrangement, main, make_planner = plan_checkpoint(source, scheme, options, ruled)
    elif scheme or activations or to_gguf or source.suffix == ".gguf":
        from qtool.plan.gguf import plan_gguf

        arrangement, main, make_planner = plan_gguf(
            source, to_gguf, scheme, options, ruled, activations, make_planner
        )
    else:
        arrangement, main = layouts.layout_of(source), make_planner(options)

    rules = []
    for table in tables:
        with about(table.label):
            planner = make_planner(table.options) if table.options else None
        rules.append(RecipeRule(table.globs, planner))
    return Selection(main, rules=rules), arrangement


def _scheme_name(given: object) -> str:
    for name in SCHEME_NAMES:
        if str(given).upper() == name:
            return name
    raise InputError(f"--scheme is one of {', '.join(SCHEME_NAMES)}, not {given!r}")
