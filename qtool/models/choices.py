"""Chooses each tensor's options, and keeps the reason for each of them.

Options come in layers, and a later one overrides an earlier one: the target's defaults, the
scheme, the flags, and the first entry of the recipe that matches the tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import combinations
from typing import Any, NamedTuple

from qtool.errors import InputError, about
from qtool.formats.base import Input, Output
from qtool.ops.methods import METHODS
from qtool.plan.files import FilePlan, plan_files
from qtool.plan.job import Plan, Planner
from qtool.plan.layout import Layout
from qtool.plan.operations import OPERATIONS
from qtool.plan.options import QuantizeOptions, flags_of
from qtool.plan.recipe import RecipeEntry
from qtool.plan.select import Override, Selection
from qtool.types.ggml import Q8_0

DEFAULT, FLAG = "default", "flag"
# An option that a later layer sets takes the place of these too.
DISPLACES = {"axis": ("block_size", "block_axis"), "block_size": ("axis",)}
# A recipe's entry keeps these flags even if it conflicts with them, which is then an error.
BINDING = ("dtype", "nan", "fake", "stats", "min_sqnr")


Options = Mapping[str, Any]  # of quantize, as an entry of a recipe has them


class Choice(NamedTuple):
    """The options of quantize that have been set, `scheme` among them, and what set each."""

    values: Options
    reasons: Mapping[str, str]

    @classmethod
    def of(cls, reason: str, **values: Any) -> Choice:
        """Make one layer. Options that are None are not set."""
        values = {name: value for name, value in values.items() if value is not None}
        return cls(values, dict.fromkeys(values, reason))

    @property
    def scheme(self) -> str | None:
        return self.values.get("scheme")

    @property
    def options(self) -> QuantizeOptions:
        return QuantizeOptions(**self.without(["scheme"]).values)

    @property
    def has_statistics(self) -> bool:
        """Whether the layers' inputs are known: from a file, or since the method runs the model."""
        method = METHODS.get(str(self.values.get("calibrate")).lower())
        return "statistics" in self.values or bool(method and method.runs_model)

    def without(self, names: Collection[str]) -> Choice:
        kept = [name for name in self.values if name not in names]
        return Choice({n: self.values[n] for n in kept}, {n: self.reasons[n] for n in kept})

    def over(self, earlier: Choice) -> Choice:
        """Return these options, and those of an earlier layer that they leave open."""
        rest = earlier.without([other for name in self.values for other in DISPLACES.get(name, ())])
        return Choice({**rest.values, **self.values}, {**rest.reasons, **self.reasons})


class Request(NamedTuple):
    """What a command asks for, with its files open."""

    op: str
    source: Input
    options: Any  # the operation's flags
    output: str = ""
    layout: str | None = None
    scheme: str | None = None
    recipe: Sequence[RecipeEntry] = ()
    tensors: Sequence[str] = ()
    skips: Sequence[str] = ()
    kv_cache: str | None = None

    @property
    def flags(self) -> Choice:
        """The options of quantize that the command gives."""
        given = {
            option.name: getattr(self.options, option.name)
            for option in fields(QuantizeOptions)
            if getattr(self.options, option.name) is not option.default
        }
        return Choice.of(FLAG, scheme=self.scheme, **given)

    @property
    def layers(self) -> list[Choice]:
        """What is asked for some tensors or others: by the flags, and by each of the entries."""
        entries = [entry for entry in self.recipe if entry.values is not None]
        return [self.flags, *(_over_flags(entry, self.flags) for entry in entries)]


class Unit(NamedTuple):
    """Tensors that the target needs stored alike, and the ways in which it can load them."""

    names: tuple[str, ...]
    options: Sequence[Options | None]  # None leaves them as they are
    apart: bool = False  # whether they are selected only by an entry that names no others


class Target:
    """The program that will read the output. This one is qtool itself, with loose tensors.

    Its subclasses in models/targets have defaults, their own choice of tensors, and a layout.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.source = request.source  # or a view of it

    def with_defaults(self, asked: Choice) -> Choice:
        """Fill in what the scheme says, and then the target's own defaults."""
        return asked

    def quantizer(self, choice: Choice) -> Planner:
        return OPERATIONS["quantize"].make_planner(choice.options)

    def converter(self) -> Planner:
        """Return the planner of a request for another operation than quantize."""
        return OPERATIONS[self.request.op].make_planner(self.request.options)

    def units(self) -> list[Unit]:
        """Return what `--size` chooses among."""
        raise NotImplementedError

    def layout(self, planners: Mapping[str, Planner]) -> Layout:
        """Return the layout for an output in which these planners convert these tensors."""
        return Layout()

    def cautions(self, plan: Plan) -> list[str]:
        """Warn of what no single tensor shows."""
        statistics = self.request.op == "quantize" and self.request.options.statistics
        made = {job.result.values.dtype for job in plan.jobs if not job.is_copy}
        if statistics and Q8_0 in made and all(job.weighted is None for job in plan.jobs):
            return [f"{Q8_0} takes no importance, so {statistics.label} changes no value"]
        return []


def plan_request(target: Target, output: Output) -> FilePlan:
    """Plan every tensor. `output` says where and how to write, and has no entries yet."""
    request, choices = target.request, dict[Planner, Choice]()

    def quantizer(asked: Choice) -> Planner:
        choice = target.with_defaults(asked)
        planner = target.quantizer(choice)
        choices[planner] = choice
        return planner

    main = quantizer(request.flags) if request.op == "quantize" else target.converter()
    overrides = []
    for entry in request.recipe:
        with about(entry.label):
            planner = None if entry.values is None else quantizer(_inheriting(target, entry))
        overrides.append(Override(entry.globs, planner))
    way_out = OPERATIONS[request.op].way_out
    selection = Selection(main, way_out, request.tensors, request.skips, overrides)
    planners, warnings = selection.assign(target.source)
    planned = plan_files(planners, target.layout(planners), output._replace(source=target.source))
    reasons = {planner: _reasons(choice) for planner, choice in choices.items()}
    return planned._replace(
        warnings=(*warnings, *planned.warnings, *target.cautions(planned.plan)),
        reasons={name: reasons[own] for name, own in planners.items() if own in reasons},
    )


def _over_flags(entry: RecipeEntry, flags: Choice) -> Choice:
    own = Choice.of(entry.label, **entry.values or {})
    return own.over(flags.without(["dtype"]) if own.scheme else flags)


def _inheriting(target: Target, entry: RecipeEntry) -> Choice:
    """Return an entry's options over as many of the flags as go with them.

    An entry that names nvfp4, for instance, leaves out a `--block-size` that was meant for int4.
    """
    flags = target.request.flags
    optional = [name for name in flags_of(QuantizeOptions) if name in flags.values]
    optional = [name for name in optional if name not in BINDING]
    for count in range(len(optional)):
        for left_out in combinations(optional, count):
            asked = _over_flags(entry, flags.without(left_out))
            with suppress(InputError):
                target.quantizer(target.with_defaults(asked))
                return asked
    return _over_flags(entry, flags.without(optional))


def _reasons(choice: Choice) -> dict[str, str]:
    """Return the reasons for those options that users can name."""
    named = ("scheme", *flags_of(QuantizeOptions))
    return {name: choice.reasons[name] for name in named if name in choice.reasons}
