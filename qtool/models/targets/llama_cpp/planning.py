"""Plans a run that has to do with llama.cpp: it reads or writes a GGUF, or uses a mix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from qtool import formats
from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats.gguf import GgufInput
from qtool.models.choices import FLAG, Choice, Request, Unit
from qtool.models.targets.llama_cpp.mixes import ALIASES, FILE_TYPES, MIXES, fitting_type
from qtool.models.targets.llama_cpp.model import LlamaCppModel
from qtool.models.targets.llama_cpp.writing import Intent, LlamaCpp
from qtool.models.targets.plain import ModelCast, PlainTarget
from qtool.plan.cast import CastPlanner
from qtool.plan.dequantize import DequantizePlanner
from qtool.plan.ggml import GgmlPlanner
from qtool.plan.job import Job, Planner, copy_job
from qtool.plan.layout import Layout
from qtool.plan.options import CastOptions, DequantizeOptions, QuantizeOptions
from qtool.types import table as dtypes
from qtool.types.dtype import DType
from qtool.types.ggml import Q8_0


class GgufTarget(PlainTarget):
    """llama.cpp, for which tensors are selected, and fall back to other types, as it would."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.model = LlamaCppModel(self.source)
        self.quantizes = request.op == "quantize"
        has_mix = self.quantizes and any(layer.scheme for layer in request.layers)
        # From another container, one of ggml's types selects tensors as any type does.
        self.as_llama_quantize = has_mix or isinstance(self.source, GgufInput)
        if request.scheme and request.options.dtype is not None:
            raise InputError(
                f"--scheme {request.scheme} is a mix of types, and --dtype is one type for all: "
                "give one of them. A --recipe gives some tensors another type"
            )

    def quantizer(self, choice: Choice) -> Planner:
        if types := self._types(choice):
            return MixPlanner(self.model, choice.options, *types)
        return self._on_matrices(super().quantizer(choice))

    def converter(self) -> Planner:
        if self.request.op == "cast" and self.model.architecture:
            return self._on_matrices(ModelCast(self.request.options))
        return super().converter()

    def layout(self, planners: Mapping[str, Planner]) -> Layout:
        if not formats.is_gguf(self.request.output, self.source):
            return super().layout(planners)
        if not self.quantizes:
            return LlamaCpp(self.model, None, None)
        types = self._types(self.request.flags)
        statistics = self.request.options.statistics
        return LlamaCpp(self.model, types[1] if types else None, statistics and statistics.file)

    def units(self) -> list[Unit]:
        units = []
        for name in filter(self.model.converts, self.source.entries):
            width = self.model.shapes[name][-1]
            fitting = [row for row in FILE_TYPES if row.self_scaled and width % row.group == 0]
            units.append(Unit((name,), [*({"dtype": row.name} for row in fitting), None]))
        return units

    def _on_matrices(self, planner: Planner) -> Planner:
        return MatrixPlanner(self.model, planner) if self.model.architecture else planner

    def _types(self, choice: Choice) -> tuple[DType, Intent] | None:
        """Return the main type and each tensor's type, unless the choice is none of llama.cpp's."""
        if choice.scheme and "dtype" not in choice.values:
            return self._mix(ALIASES.get(choice.scheme, choice.scheme), choice.has_statistics)
        if not (self.as_llama_quantize and "dtype" in choice.values):
            return None
        dtype = dtypes.parse(choice.values["dtype"], [*dtypes.QUANTIZED_TYPES, *FILE_TYPES])
        if dtype not in FILE_TYPES:
            return None
        if not dtype.self_scaled and choice.reasons["dtype"] == FLAG:
            raise InputError(f"{dtype} needs no scales: use qtool cast --dtype {dtype}")
        names = filter(self.model.converts, self.model.shapes)
        return dtype, Intent(FILE_TYPES[dtype], dict.fromkeys(names, dtype))

    def _mix(self, name: str, has_importance: bool) -> tuple[DType, Intent]:
        mix, model = MIXES[name], self.model
        if not model.architecture and all(model.role(each) == "other" for each in model.shapes):
            way_out = "make a GGUF with llama.cpp's convert_hf_to_gguf.py, and quantize that"
            if self.has_config:
                way_out += ". For transformers and vLLM, use --scheme W4A16"
            raise InputError(
                f"--scheme {name} goes by llama.cpp's names for tensors, and {self.source.label} "
                f"has none of them: {way_out}"
            )
        if mix.needs_importance and not has_importance:
            raise InputError(f"--scheme {name} needs --imatrix, which qtool observe writes")
        return mix.dtype, Intent(mix.file_type, model.types(name, importance=has_importance))


class MatrixPlanner(Planner):
    """Keeps another planner to the tensors that llama-quantize converts, so norms stay float32."""

    def __init__(self, model: LlamaCppModel, inner: Planner) -> None:
        self.model, self.inner = model, inner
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
    """Gives each tensor its type in the `intent`, or else `dtype`, or what fits in its place."""

    scales = True

    def __init__(
        self, model: LlamaCppModel, options: QuantizeOptions, dtype: DType, intent: Intent
    ) -> None:
        self.model, self.options, self.dtype, self.types = model, options, dtype, intent.types
        self._planners: dict[DType, GgmlPlanner] = {}
        self._own = self._planner(dtype if dtype.self_scaled else Q8_0)  # it checks the options

    def accepts(self, entry: Entry[Reader]) -> bool:
        readable = entry.values.dtype.is_wide_float or entry.quantized
        return readable and self.model.converts(entry.name)

    def matching(self, runtime: str) -> Planner:
        return self._own.matching(runtime)

    def plan(self, entry: Entry[Reader]) -> Job:
        wanted = self.types.get(entry.name, self.dtype)
        dtype = fitting_type(wanted, (entry.values.shape or (1,))[-1])
        if dtype is entry.values.dtype:
            warnings = [f"already {dtype}, so copied as it is"] if dtype.self_scaled else []
            job = replace(copy_job(entry), warnings=tuple(warnings))
        elif dtype.self_scaled:
            job = self._planner(dtype).plan(entry)
        elif self.options.fake:
            job = copy_job(entry)
        elif entry.quantized:
            job = DequantizePlanner(DequantizeOptions(dtype=dtype)).plan(entry)
        else:
            job = CastPlanner(CastOptions(dtype=dtype, overflow="error")).plan(entry)
        return job if dtype is wanted else replace(job, fallback=(wanted, dtype))

    def _planner(self, dtype: DType) -> GgmlPlanner:
        if dtype not in self._planners:
            self._planners[dtype] = GgmlPlanner(replace(self.options, dtype=dtype))
        return self._planners[dtype]
