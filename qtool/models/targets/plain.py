"""A model that is written without a layout: as floats, or as codes with qtool's own record."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

from qtool import formats
from qtool.arrays import Entry, Header, Reader, Writer
from qtool.errors import InputError
from qtool.formats.base import Input, Output, Writers, listed
from qtool.formats.safetensors import Contents
from qtool.models.choices import Request, Target
from qtool.models.experts import Restacked
from qtool.models.model import CONFIG, Model, config_file
from qtool.models.names import is_adapter
from qtool.models.vendors import ACTIVATIONS, SETTINGS_FILES, refuse_unjoined
from qtool.plan.cast import CastPlanner
from qtool.plan.dequantize import DequantizePlanner
from qtool.plan.job import Job, Plan, Planner
from qtool.plan.layout import Layout
from qtool.plan.options import DequantizeOptions
from qtool.types.dtype import DType
from qtool.types.table import (
    E4M3,
    E8M0,
    INT4,
    INT8,
    MXFP4,
    MXFP8,
    NVFP4,
    SCALE_TYPES,
    UINT4,
    UINT8,
)

LAYOUT_TYPES = [INT8, UINT8, INT4, UINT4, E4M3, MXFP4, MXFP8, NVFP4]  # of compressed-tensors
# These tell ComfyUI that weights are float8: a tensor beside each of them, or one key for all.
COMFY_TENSOR, COMFY_KEY = "comfy_quant", "_quantization_metadata"


class PlainTarget(Target):
    """Any framework, which loads a model's floats under their own names."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        source = self.source
        self.has_config = source.container and source.read_file(CONFIG) is not None
        self.is_model = self.has_config or (source.container and source.vendor is not None)
        if source.container and not request.tensors:
            refuse_unjoined(source)
        is_folder = source.container and not source.suffix
        if request.op == "quantize" and is_folder and is_adapter(source.entries):
            raise InputError(
                f"{source.label} is a LoRA adapter, which PEFT and vLLM load as floats only: "
                "merge it into its model with PEFT's merge_and_unload, and quantize that"
            )

    def converter(self) -> Planner:
        options = self.request.options
        if self.request.op == "cast" and self.is_model:
            return ModelCast(options)
        if self.request.op == "dequantize" and self.has_config and self.source.vendor:
            return DequantizePlanner(
                replace(options, dtype=options.dtype or Model(self.source).dtype)
            )
        return super().converter()

    def layout(self, planners: Mapping[str, Planner]) -> Layout:
        if self.has_config:
            return PlainModel(self.source, planners)
        return PlainFile(self.source, planners) if self.is_model else Layout()

    def cautions(self, plan: Plan) -> list[str]:
        again = [job.source.name for job in plan.jobs if job.source.parameters and _rounds(job)]
        if not (self.is_model and again):
            return super().cautions(plan)
        return [
            f"{listed(again, 2)} are quantized already. The errors add up, and the SQNR counts "
            "only the new one: if there is an original in floats, start from that",
            *super().cautions(plan),
        ]


def _rounds(job: Job) -> bool:
    return bool(job.chosen) or (job.result.values.dtype.self_scaled and not job.is_copy)


class ModelCast(CastPlanner):
    """Casts a model so that it stays one: codes become the values that they stand for."""

    def by_default(self, entry: Entry[Reader]) -> bool:
        return entry.quantized or super().by_default(entry)

    def accepts(self, entry: Entry[Reader]) -> bool:
        return entry.quantized or super().accepts(entry)

    def plan(self, entry: Entry[Reader]) -> Job:
        dtype = self.dtype
        if entry.quantized and dtype in SCALE_TYPES:
            return DequantizePlanner(DequantizeOptions(dtype=dtype)).plan(entry)
        if entry.quantized and dtype.is_wide_float:
            raise InputError("its codes stand for float32 values: use --dtype float32")
        keeps_fractions = dtype.is_float and dtype.bits >= 8 and dtype is not E8M0
        if entry.quantized or (entry.values.dtype.is_float and not keeps_fractions):
            raise InputError(
                f"without scales, {dtype} cannot hold a model's weights: use qtool quantize, "
                "which chooses them, with a --scheme such as W4A16, or Q4_K_M for a GGUF"
            )
        return super().plan(entry)


class PlainFile(Layout):
    """Another program's weights stay as they were stored, unless they are converted."""

    def __init__(self, source: Input, converted: Container[str]) -> None:
        self.source = source
        weights = set(source.vendor.weight_of.values() if source.vendor else ())
        self.kept = {name for name in weights if name not in converted}
        self.replaced = weights - self.kept

    def inputs(self, source: Input, target: str) -> Iterable[Entry[Reader]]:
        vendor = source.vendor
        # A file has no place for a folder's config, so there each weight gets qtool's record.
        if not vendor or (vendor.method and not formats.is_folder(target, source)):
            return source.entries.values()
        entries: dict[str, Entry[Reader]] = {}
        for name, stored in vendor.stored.items():
            weight = vendor.weight_of.get(name, name)
            if weight in self.kept:
                entries[name] = stored
            elif weight in source.entries and (name == weight or weight not in vendor.stored):
                entries[weight] = source.entries[weight]
        # What is left are experts that were split off a stack.
        entries |= {name: entry for name, entry in source.entries.items() if name not in self.kept}
        for weight in self.replaced:
            for part in ("input_scale", COMFY_TENSOR):
                entries.pop(weight.removesuffix("weight") + part, None)
        return entries.values()

    def arrange(self, output: Output) -> Output:
        source = self.source
        if not (self.replaced and isinstance(source, Contents) and COMFY_KEY in source.metadata):
            return output
        self.refuse_a_part(f"its metadata {COMFY_KEY}")
        unmarked = copy.copy(source)
        unmarked.metadata = {key: text for key, text in source.metadata.items() if key != COMFY_KEY}
        return output._replace(source=unmarked)

    def refuse_a_part(self, description: str) -> None:
        if self.kept and self.replaced:
            raise InputError(
                f"{self.source.label}: {description} is about all quantized weights, so "
                f"{listed(sorted(self.kept), 2)} would not load from the output: first dequantize "
                "all of it"
            )

    def cautions(self, output: Output) -> list[str]:
        vendor = self.source.vendor
        if vendor and vendor.unread:
            return [f"{vendor.unread}. The tensors that were named are taken as they are stored"]
        return []


class PlainModel(PlainFile):
    """A checkpoint, whose config is kept true: converting quantized weights drops their part."""

    def __init__(self, source: Input, converted: Container[str]) -> None:
        super().__init__(source, converted)
        self.model = Model(source)
        self._stacks = Restacked([])

    def arrange(self, output: Output) -> Output:
        if not formats.is_folder(output.target, output.source):
            return output
        model, dtype = self.model, self._new_dtype(output)
        self.refuse_a_part("its config")
        if self.replaced:
            entries = [entry for entry in output.entries if not ACTIVATIONS.fullmatch(entry.name)]
            # A weight goes where its scale was.
            assert self.source.vendor
            parts = self.source.vendor.weight_of
            origins = {name: name + "_scale" for name in self.replaced if name + "_scale" in parts}
            output = output._replace(entries=entries, origins=origins, outdated=[*SETTINGS_FILES])
        if self.replaced or dtype:
            config = model.config_for(dtype, keeps_quantization=not self.replaced)
            output = output._replace(files=config_file(config))
        # Without a quantization config, transformers wants Llama 4's experts in stacks again.
        all_floats = not (self.kept or any(entry.quantized for entry in output.entries))
        if all_floats and model.family.stacked_experts == "K x N":
            self._stacks = Restacked(output.entries)
            origins = {s: output.origins.get(w, w) for s, w in self._stacks.first_weights.items()}
            return output._replace(
                entries=self._stacks.entries, origins={**output.origins, **origins}
            )
        return output

    def writer(self, entry: Entry[Header], stored: Writers) -> Entry[Writer] | None:
        return self._stacks.writer(entry.name, stored) or super().writer(entry, stored)

    def cautions(self, output: Output) -> list[str]:
        types = {entry.values.dtype for entry in output.entries if entry.quantized}
        if not types:
            return super().cautions(output)
        if self.model.family.refusal or not types.issubset(LAYOUT_TYPES):
            way_out = "add --fake, which writes the rounded weights as floats"
        else:
            way_out = "use --layout compressed-tensors, or --fake"
        if any(dtype.self_scaled for dtype in types):
            way_out += ". For llama.cpp, start from the output of its convert_hf_to_gguf.py"
        return [
            *super().cautions(output),
            f"transformers and vLLM do not load codes stored this way: for them, {way_out}",
        ]

    def _new_dtype(self, output: Output) -> DType | None:
        """Return the type of most of the output's floats, if that is new to the model."""
        before, after = Counter[DType](), Counter[DType]()
        for sizes, entries in ((before, self.source.entries.values()), (after, output.entries)):
            for entry in entries:
                sizes[entry.values.dtype] += entry.values.size
        most = max(after, key=after.__getitem__)
        changed = most.is_wide_float and after[most] > before[most]
        return most if changed and most is not self.model.dtype else None
