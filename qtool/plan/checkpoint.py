"""Plans `quantize --layout compressed-tensors`: the scheme's defaults, and what it cannot load."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats.base import Input
from qtool.layouts import CONFIG
from qtool.layouts.compressed_tensors.model import CONV1D_MODELS, QUANTIZATION, Model, fused_set
from qtool.layouts.compressed_tensors.writing import CompressedTensors
from qtool.layouts.schemes import SCHEMES
from qtool.plan.job import Job, Planner
from qtool.plan.options import QuantizeOptions
from qtool.plan.parsing import refuse_unused
from qtool.plan.quantize import QuantizePlanner
from qtool.types import table as dtypes
from qtool.types.table import BFLOAT16, E4M3, INT4, INT8, MXFP4, MXFP8, NVFP4, UINT4, UINT8

TYPES = [INT8, UINT8, INT4, UINT4, E4M3, MXFP4, MXFP8, NVFP4]
BLOCK_SIZES = (128, 64, 32, 16)  # four-bit integers default to the first that fits every layer


def plan_checkpoint(
    source: Input, name: str | None, options: QuantizeOptions, ruled: Iterable[QuantizeOptions]
) -> tuple[CompressedTensors, Planner, Callable[[QuantizeOptions], Planner]]:
    """The layout, the command's planner, and a maker of planners for its recipe's rules."""
    if name:
        options = replace(options, dtype=options.dtype or SCHEMES[name].dtype)
    layout = checkpoint_layout(source, [options, *ruled])
    return layout, LinearPlanner(options, layout), partial(LinearPlanner, layout=layout)


def checkpoint_layout(source: Input, all_options: Iterable[QuantizeOptions]) -> CompressedTensors:
    """The layout for a run with these options: the command's, and those of its recipe."""
    if not source.container or source.read_file(CONFIG) is None:
        raise InputError(f"--layout needs a checkpoint folder with a {CONFIG}, not {source.label}")
    model, entries = Model(source), source.entries.values()
    if model.config.get(QUANTIZATION) or any(entry.parameters for entry in entries):
        raise InputError(
            f"{source.label} is already quantized: start from the original, or dequantize it"
        )
    if model.config.get("model_type") in CONV1D_MODELS:
        raise InputError(
            f"{source.label}: {model.config['model_type']} keeps its weights as K x N, "
            "not in N x K linear layers, so this layout cannot hold them; use --fake instead"
        )
    # Block formats decompress to bfloat16 only.
    blocks = any(dtypes.parse(o.dtype or INT8, TYPES).block_size for o in all_options)
    return CompressedTensors(model, BFLOAT16 if blocks else model.dtype)


class LinearPlanner(Planner):
    """Quantizes the weights of linear layers, with the layout's defaults."""

    scales = True

    def __init__(self, options: QuantizeOptions, layout: CompressedTensors) -> None:
        reason = "does not go with --layout"
        refuse_unused(reason, scale=options.scale, offset=options.offset, fake=options.fake or None)
        self.model = layout.model
        self.dtype = dtype = dtypes.parse(options.dtype or INT8, TYPES)
        options = replace(options, dtype=options.dtype or INT8)
        if options.axis is None and options.block_size is None and not dtype.block_size:
            fitting = [size for size in BLOCK_SIZES if self.model.common_width % size == 0]
            blocks = dtype.packed and fitting
            options = (
                replace(options, block_size=fitting[0]) if blocks else replace(options, axis=0)
            )
        if options.axis not in (None, 0, -2) or options.block_axis not in (None, 1, -1):
            raise InputError(
                "--layout takes a scale per row (--axis 0), or blocks along the last axis"
            )
        if not dtype.block_size:
            options = replace(options, scale_dtype=options.scale_dtype or layout.dtype)
        self.inner = QuantizePlanner(options)
        if isinstance(self.inner.granularity.block_size, tuple) and dtype is not E4M3:
            raise InputError(f"--layout takes tiles for {E4M3} only: give {dtype} --block-size N")
        if not dtype.block_size and self.inner.scale_dtype is not layout.dtype:
            raise InputError(
                f"transformers would round {self.inner.scale_dtype} scales to the model's "
                f"{layout.dtype}: leave out --scale-dtype"
            )

    def matching(self, runtime: str) -> Planner:
        raise InputError("no runtime defines a layout")

    def accepts(self, entry: Entry[Reader]) -> bool:
        return entry.values.dtype.is_wide_float and self.model.role(entry) == "linear layer"

    def plan(self, entry: Entry[Reader]) -> Job:
        role = self.model.role(entry)
        if role in ("other", "embedding") or not entry.values.size:
            raise InputError(
                "this is not the N x K weight of a linear layer, so --layout cannot convert it"
            )
        if role == "head" and self.model.config.get("tie_word_embeddings", True):
            raise InputError("the head is tied to the embedding, and must stay as it is: --skip it")
        entries = self.model.source.entries
        job = self.inner.plan(entry, [entries[n] for n in fused_set(entry.name) if n in entries])
        size, width = job.result.granularity.block_size, entry.values.shape[1]
        if isinstance(size, int) and width % size:
            common = math.gcd(width, self.model.common_width)
            usual = [n for n in BLOCK_SIZES if common % n == 0]
            sizes = " or ".join(map(str, usual or [common]))
            way_out = "" if self.dtype.block_size else f"use --block-size {sizes}, or "
            raise InputError(
                f"blocks of {size} do not divide its width of {width}: {way_out}--skip it"
            )
        return job
