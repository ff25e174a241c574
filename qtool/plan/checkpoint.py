"""Plans `quantize --layout compressed-tensors`: the scheme's defaults, and what it cannot load."""

from __future__ import annotations

import math
from functools import cached_property

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats.base import Input, Output
from qtool.layouts import CONFIG
from qtool.layouts.compressed_tensors.model import CONV1D_MODELS, QUANTIZATION, Model, fused_set
from qtool.layouts.compressed_tensors.writing import CompressedTensors
from qtool.plan.fitting import FittedJob
from qtool.plan.job import Job, Planner
from qtool.plan.options import refuse_unused
from qtool.plan.quantize import QuantizeOptions, QuantizePlanner
from qtool.types import table as dtypes
from qtool.types.table import BFLOAT16, E4M3, INT4, INT8, MXFP4, MXFP8, NVFP4, UINT4, UINT8

TYPES = [INT8, UINT8, INT4, UINT4, E4M3, MXFP4, MXFP8, NVFP4]
BLOCK_SIZES = (128, 64, 32, 16)  # four-bit integers default to the first that fits every layer


class Checkpoint(CompressedTensors):
    def __init__(self, source: Input) -> None:
        if not source.container or source.read_file(CONFIG) is None:
            raise InputError(
                f"--layout needs a checkpoint folder with a {CONFIG}, not {source.label}"
            )
        super().__init__(Model(source))
        entries = source.entries.values()
        if self.model.config.get(QUANTIZATION) or any(entry.parameters for entry in entries):
            raise InputError(
                f"{source.label} is already quantized: start from the original, or dequantize it"
            )
        if self.model.config.get("model_type") in CONV1D_MODELS:
            raise InputError(
                f"{source.label}: {self.model.config['model_type']} keeps its weights as K x N, "
                "not in N x K linear layers, so this layout cannot hold them; use --fake instead"
            )
        widths = [e.values.shape[1] for e in entries if self.model.role(e) == "linear layer"]
        self.common_width = math.gcd(*widths)
        self.jobs: dict[str, FittedJob] = {}

    def planner(self, options: QuantizeOptions) -> Planner:
        planner = _LinearPlanner(self, options)
        if planner.dtype.block_size:  # these decompress to bfloat16 only
            self.dtype = BFLOAT16
        return planner

    def arrange(self, output: Output) -> Output:
        arranged = super().arrange(output)
        for name, job in self.jobs.items():
            job.group = [self.jobs[member] for member in fused_set(name) if member in self.jobs]
        return arranged


class _LinearPlanner(Planner):
    def __init__(self, checkpoint: Checkpoint, options: QuantizeOptions) -> None:
        reason = "does not go with --layout"
        refuse_unused(reason, scale=options.scale, offset=options.offset, fake=options.fake or None)
        self.checkpoint, self.model = checkpoint, checkpoint.model
        options = options._replace(dtype=options.dtype or INT8)
        self.dtype = dtype = dtypes.parse(options.dtype, TYPES)
        if options.axis is None and options.block_size is None and not dtype.block_size:
            fitting = [size for size in BLOCK_SIZES if checkpoint.common_width % size == 0]
            blocks = dtype.bits == 4 and fitting
            options = (
                options._replace(block_size=fitting[0]) if blocks else options._replace(axis=0)
            )
        if options.axis not in (None, 0, -2) or options.block_axis not in (None, 1, -1):
            raise InputError(
                "--layout takes a scale per row (--axis 0), or blocks along the last axis"
            )
        self.options = options
        if isinstance(QuantizePlanner(options).granularity.block_size, tuple) and dtype is not E4M3:
            raise InputError(f"--layout takes tiles for {E4M3} only: give {dtype} --block-size N")

    @cached_property
    def inner(self) -> QuantizePlanner:
        """Made late, since any rule of a recipe can change the model's type."""
        if self.dtype.block_size:
            return QuantizePlanner(self.options)
        wanted = self.checkpoint.dtype
        planner = QuantizePlanner(
            self.options._replace(scale_dtype=self.options.scale_dtype or wanted)
        )
        if planner.scale_dtype is not wanted:
            raise InputError(
                f"transformers would round {planner.scale_dtype} scales to the model's {wanted}: "
                "leave out --scale-dtype"
            )
        return planner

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
        job = self.inner.plan(entry)
        assert isinstance(job, FittedJob)
        size, width = job.result.granularity.block_size, entry.values.shape[1]
        if isinstance(size, int) and width % size:
            common = math.gcd(width, self.checkpoint.common_width)
            usual = [n for n in BLOCK_SIZES if common % n == 0]
            sizes = " or ".join(map(str, usual or [common]))
            way_out = "" if self.dtype.block_size else f"use --block-size {sizes}, or "
            raise InputError(
                f"blocks of {size} do not divide its width of {width}: {way_out}--skip it"
            )
        self.checkpoint.jobs[entry.name] = job
        return job
