"""Turns the keywords of `convert` that are about models into requests, and those into plans."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from qtool import formats
from qtool.errors import about
from qtool.formats.base import Output
from qtool.formats.statistics import StatisticsFile
from qtool.models.calibration.model_run import ModelRun
from qtool.models.calibration.running import observed_now
from qtool.models.choices import Request, Target, plan_request
from qtool.models.schemes import KV_CACHES, LAYOUTS, SCHEMES, Scheme, scheme_name
from qtool.plan.files import FilePlan
from qtool.plan.parsing import as_list, choice, refuse_unused
from qtool.plan.recipe import RecipeEntry, read_recipe, recipe_text
from qtool.run.files import FilePath, Files
from qtool.run.stream import Stream


class ModelFlags(NamedTuple):
    """The flags of quantize that are about a whole model, and so cannot stand in a recipe."""

    scheme: str | Iterable[str] | None = None
    layout: str | None = None
    kv_cache: str | None = None
    activations: FilePath | None = None
    recipe: FilePath | None = None
    size: int | str | None = None
    bits: float | None = None
    save_recipe: FilePath | None = None

    @classmethod
    def taken_from(cls, op: str, options: dict[str, Any]) -> ModelFlags:
        """Remove these flags from `options`, and check them against each other."""
        flags = cls(**{name: options.pop(name) for name in cls._fields if name in options})
        schemes = [] if flags.scheme is None else as_list(flags.scheme)
        flags = flags._replace(scheme=list(dict.fromkeys(map(scheme_name, schemes))) or None)
        if op != "quantize":
            refuse_unused("is for quantize", **flags._asdict())
        if flags.limit is None:
            reason = "keeps the choice of --size or --bits: give one of them"
            refuse_unused(reason, save_recipe=flags.save_recipe)
        return flags

    @property
    def limit(self) -> str | None:
        """The size that was asked for, as it goes into the output's name."""
        if self.bits is not None:
            return f"{self.bits:g}bpw"
        return None if self.size is None else str(self.size).replace(" ", "")


class Requests:
    """A command's requests, one for each output."""

    def __init__(self, common: Request, flags: ModelFlags, files: Files) -> None:
        self.flags = flags
        self.recipe_file = b"" if flags.recipe is None else files.read(flags.recipe)
        if flags.layout is not None:
            common = common._replace(layout=choice(flags.layout, LAYOUTS, "--layout"))
        if flags.kv_cache is not None:
            common = common._replace(kv_cache=choice(flags.kv_cache, KV_CACHES, "--kv-cache"))
        if flags.recipe is not None:
            entries = read_recipe(os.fspath(flags.recipe), self.recipe_file, files.numbers)
            common = common._replace(recipe=list(map(_with_scheme_checked, entries)))
        self.each = [common._replace(scheme=name) for name in flags.scheme or ()] or [common]
        if flags.activations is not None:
            self._use(files.statistics(flags.activations))

    def fit_limit(self, how: Output, stream: Stream, model_run: ModelRun) -> bytes:
        """Choose types that meet `--size` or `--bits`, and return the recipe that says which."""
        from qtool.models.size import Budget, byte_limit

        limit = byte_limit(self.each[0], self.flags.size, self.flags.bits)
        budget = Budget(limit, self.each[0], partial(_planned, how=how))
        if self.each[0].options.statistics is None:
            self._use(observed_now(model_run))
        [request] = self.each
        entries = budget.entries(request.options.statistics, stream)
        self.each = [request._replace(recipe=[*request.recipe, *entries])]
        return self.recipe_file + recipe_text(entries).encode()

    def plans(self, how: Output) -> list[FilePlan]:
        return [_planned(request, how) for request in self.each]

    @property
    def lack_ranges(self) -> bool:
        """Whether an output will store fixed scales for activations that have not been observed."""
        first = self.each[0]
        if first.op != "quantize" or first.options.statistics or first.options.fake:
            return False
        return bool(first.kv_cache) or any(scheme.fixed for scheme in self._schemes())

    def observe(self, model_run: ModelRun) -> None:
        """Run the model for its ranges. Where GPTQ gains much, gather its statistics too."""
        has_few_bits = any(scheme.dtype.bits < 8 for scheme in self._schemes())
        uses_gptq = has_few_bits and self.each[0].options.calibrate is None
        self._use(observed_now(model_run, diagonal=not uses_gptq))

    def _schemes(self) -> list[Scheme]:
        names = [layer.scheme for request in self.each for layer in request.layers]
        return [SCHEMES[name] for name in names if name in SCHEMES]

    def _use(self, file: StatisticsFile) -> None:
        from qtool.models.calibration.lookup import ModelStatistics
        from qtool.models.targets.llama_cpp.model import LlamaCppModel

        source, options = self.each[0].source, self.each[0].options
        statistics = ModelStatistics(file, source, LlamaCppModel(source).shapes)
        options = replace(options, statistics=statistics)
        self.each = [request._replace(options=options) for request in self.each]


def _with_scheme_checked(entry: RecipeEntry) -> RecipeEntry:
    if not (entry.values and "scheme" in entry.values):
        return entry
    with about(entry.label):
        scheme = scheme_name(entry.values["scheme"])
    return entry._replace(values={**entry.values, "scheme": scheme})


def _planned(request: Request, how: Output) -> FilePlan:
    source, target = request.source, Target(request)
    may_be_a_model = source.suffix in ("", ".safetensors", ".gguf")
    names_a_target = request.layout or request.scheme or request.kv_cache or request.recipe
    if may_be_a_model or names_a_target or formats.is_gguf(request.output, source):
        from qtool.models.targets.table import target_for

        target = target_for(request)
    return plan_request(target, how._replace(target=request.output))
