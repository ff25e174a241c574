"""Plans a run that has to do with llama.cpp: its files, its mixes or an importance matrix."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats.base import Input
from qtool.formats.gguf import GgufInput
from qtool.formats.statistics import StatisticsFile
from qtool.models import layouts
from qtool.models.targets.llama_cpp.mixes import ALIASES, FILE_TYPES, MIXES, fitting_type
from qtool.models.targets.llama_cpp.model import LlamaCppModel
from qtool.models.targets.llama_cpp.writing import Intent, LlamaCpp
from qtool.plan.cast import CastPlanner
from qtool.plan.dequantize import DequantizePlanner
from qtool.plan.ggml import GgmlPlanner
from qtool.plan.job import Job, Planner, copy_job
from qtool.plan.options import CastOptions, DequantizeOptions, QuantizeOptions
from qtool.types import table as dtypes
from qtool.types.dtype import DType
from qtool.types.ggml import Q8_0

MakePlanner = Callable[[Any], Planner]


def plan_gguf(
    source: Input,
    to_gguf: bool,
    scheme: str | None,
    options: Any,
    ruled: list[QuantizeOptions],
    seen: StatisticsFile | None,
    make_planner: MakePlanner,
) -> tuple[layouts.Layout, Planner, MakePlanner]:
    """The layout, the command's planner, and a maker of planners for its recipe's rules."""
    model = LlamaCppModel(source)
    # In other containers, one of ggml's types selects tensors and refuses widths as any type does.
    as_llama_cpp = bool(scheme) or isinstance(source, GgufInput)
    dtype, intent = _ggml_type(options, floats=False), None
    if scheme:
        dtype, intent = _mix(ALIASES.get(scheme, scheme), options, model, seen)
    elif dtype and as_llama_cpp:
        names = filter(model.converts, model.shapes)
        intent = Intent(FILE_TYPES[dtype], dict.fromkeys(names, dtype))
    named = [dtype, *(_ggml_type(rule, floats=as_llama_cpp) for rule in ruled)]
    used = {row for row in named if row and row.self_scaled}

    def make(given: Any) -> Planner:
        """A rule without a type has that of the command."""
        own, types = dtype, intent.types if intent else {}
        if given.dtype is not None and given is not options:
            own, types = _ggml_type(given, floats=as_llama_cpp), {}
        if own:
            selecting = model if as_llama_cpp else None
            return MixPlanner(given, own, types, selecting, idle=used == {Q8_0})
        planner = make_planner(given)
        selects = model.architecture and not isinstance(planner, DequantizePlanner)
        return MatrixPlanner(planner, model) if selects else planner

    layout = LlamaCpp(model, intent, seen) if to_gguf else layouts.layout_of(source)
    return layout, make(options), make


class MatrixPlanner(Planner):
    """Keeps another planner to the tensors that llama-quantize converts, so norms stay float32."""

    def __init__(self, inner: Planner, model: LlamaCppModel) -> None:
        self.inner, self.model = inner, model
        self.options, self.scales = inner.options, inner.scales

    def by_default(self, entry: Entry[Reader]) -> bool:
        return self.inner.by_default(entry) and self._is_safe(entry)

    def accepts(self, entry: Entry[Reader]) -> bool:
        return self.inner.accepts(entry) and self._is_safe(entry)

    def plan(self, entry: Entry[Reader]) -> Job:
        return self.inner.plan(entry)

    def matching(self, runtime: str) -> Planner:
        return self.inner.matching(runtime)

    def _is_safe(self, entry: Entry[Reader]) -> bool:
        # A cast that changes nothing is how a quantized model moves to another container.
        unchanged = isinstance(self.inner, CastPlanner) and self.inner.dtype is entry.values.dtype
        return unchanged or self.model.converts(entry.name)


class MixPlanner(Planner):
    """Gives each tensor its type in `types`, or else `dtype`.

    With a `model`, it selects tensors and falls back to other types as llama-quantize does.
    `idle` says that no type of the run can use importance.
    """

    scales = True

    def __init__(
        self,
        options: QuantizeOptions,
        dtype: DType,
        types: Mapping[str, DType],
        model: LlamaCppModel | None,
        idle: bool,
    ) -> None:
        self.options, self.dtype, self.types = options, dtype, types
        self.model, self.idle = model, idle
        self._planners: dict[DType, GgmlPlanner] = {}
        self._own = self._planner(dtype if dtype.self_scaled else Q8_0)  # it checks the options

    def by_default(self, entry: Entry[Reader]) -> bool:
        return self.accepts(entry) if self.model else self._own.by_default(entry)

    def accepts(self, entry: Entry[Reader]) -> bool:
        if not self.model:
            return self._own.accepts(entry)
        readable = entry.values.dtype.is_wide_float or entry.quantized
        return readable and self.model.converts(entry.name)

    def matching(self, runtime: str) -> Planner:
        return self._own.matching(runtime)

    def plan(self, entry: Entry[Reader]) -> Job:
        dtype = wanted = self.types.get(entry.name, self.dtype)
        if self.model:
            dtype = fitting_type(wanted, (entry.values.shape or (1,))[-1])
        if dtype is entry.values.dtype:
            warnings = [f"already {dtype}, so copied as it is"] if dtype.self_scaled else []
            job = replace(copy_job(entry), warnings=tuple(warnings))
        elif dtype.self_scaled:
            job = self._quantize(entry, dtype)
        elif self.options.fake:
            job = copy_job(entry)
        elif entry.quantized:
            job = DequantizePlanner(DequantizeOptions(dtype=dtype)).plan(entry)
        else:
            job = CastPlanner(CastOptions(dtype=dtype, overflow="error")).plan(entry)
        return job if dtype is wanted else replace(job, fallback=(wanted, dtype))

    def _quantize(self, entry: Entry[Reader], dtype: DType) -> Job:
        planner, seen = self._planner(dtype), self.options.statistics
        job = planner.plan(entry)
        if not (seen and self.idle) or planner.method.choose_codes:
            return job
        warning = f"{dtype} takes no importance, so {seen.label} changes no value"
        return replace(job, weighted=False, warnings=(*job.warnings, warning))

    def _planner(self, dtype: DType) -> GgmlPlanner:
        if dtype not in self._planners:
            self._planners[dtype] = GgmlPlanner(replace(self.options, dtype=dtype))
        return self._planners[dtype]


def _ggml_type(options: Any, floats: bool) -> DType | None:
    """The type that quantize is asked for, if it is one of ggml's. `floats` counts those too."""
    if not isinstance(options, QuantizeOptions) or options.dtype is None:
        return None
    ours = [dtype for dtype in FILE_TYPES if floats or dtype.self_scaled]
    dtype = dtypes.parse(options.dtype, [*dtypes.QUANTIZED_TYPES, *ours])
    return dtype if dtype in ours else None


def _mix(
    name: str, options: QuantizeOptions, model: LlamaCppModel, seen: StatisticsFile | None
) -> tuple[DType, Intent]:
    mix = MIXES[name]
    if options.dtype is not None:
        raise InputError(
            f"--scheme {name} is a mix of types, and --dtype is one type for all: give one of "
            "them. A --recipe gives some tensors another type"
        )
    if mix.needs_importance and seen is None:
        raise InputError(f"--scheme {name} needs --imatrix; Q2_K does not")
    if not model.architecture and all(model.role(name) == "other" for name in model.shapes):
        raise InputError(
            f"--scheme {name} goes by llama.cpp's names for tensors, and the input has none of "
            f"them: convert it with llama.cpp's convert_hf_to_gguf.py, or give --dtype {mix.dtype}"
        )
    return mix.dtype, Intent(mix.file_type, model.types(name, importance=seen is not None))
