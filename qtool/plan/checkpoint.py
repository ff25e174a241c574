"""Plans `quantize` into the compressed-tensors layout: what is converted, and the defaults."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats.base import Input
from qtool.models.experts import split_experts
from qtool.models.layouts import CONFIG, refuse_unread
from qtool.models.model import Model
from qtool.models.schemes import SCHEMES, Scheme
from qtool.models.targets.compressed_tensors.consumers import doubt_about_negative_scales
from qtool.models.targets.compressed_tensors.writing import CompressedTensors
from qtool.plan.dequantize import DequantizePlanner
from qtool.plan.job import Job, Planner
from qtool.plan.options import DequantizeOptions, QuantizeOptions
from qtool.plan.parsing import refuse_unused
from qtool.plan.quantize import QuantizePlanner
from qtool.types import table as dtypes
from qtool.types.dtype import DType
from qtool.types.table import BFLOAT16, E4M3, INT4, INT8, MXFP4, MXFP8, NVFP4, UINT4, UINT8

TYPES = [INT8, UINT8, INT4, UINT4, E4M3, MXFP4, MXFP8, NVFP4]
BLOCK_SIZES = (128, 64, 32, 16)  # four-bit integers default to the first that fits every layer


def plan_checkpoint(
    source: Input, name: str | None, options: QuantizeOptions, ruled: Sequence[QuantizeOptions]
) -> tuple[CompressedTensors, Planner, Callable[[QuantizeOptions], Planner]]:
    """The layout, the command's planner, and a maker of planners for its recipe's rules."""
    if not source.container or source.read_file(CONFIG) is None:
        flag = f"--scheme {name}" if name else "--layout"
        raise InputError(f"{flag} needs a checkpoint folder with a {CONFIG}, not {source.label}")
    refuse_unread(source)
    model, scheme = Model(source), SCHEMES[name] if name else None
    if model.family.refusal:
        raise InputError(
            f"{source.label}: this family {model.family.refusal}, so this layout cannot hold "
            "them; use --fake instead"
        )
    # Block formats decompress to bfloat16 only.
    blocks = any(_dtype(each, scheme).block_size for each in (options, *ruled))
    activations = dtypes.parse(scheme.dtype, TYPES) if scheme and scheme.activations else None
    layout = CompressedTensors(model, BFLOAT16 if blocks else model.dtype, activations)
    # transformers loads turned stacks only split. It loads the others whole too, if unconverted.
    turned = model.family.stacked_experts == "K x N"
    if turned or (model.family.stacked_experts and scheme):
        layout.origins = split_experts(source, turned)
    make_planner = partial(LinearPlanner, layout=layout, scheme=scheme)
    return layout, make_planner(options), make_planner


def _dtype(options: QuantizeOptions, scheme: Scheme | None) -> DType:
    return dtypes.parse(options.dtype or (scheme.dtype if scheme else INT8), TYPES)


class LinearPlanner(Planner):
    """Quantizes the weights of linear layers, with the defaults of the scheme and of the layout."""

    scales = True

    def __init__(
        self, options: QuantizeOptions, layout: CompressedTensors, scheme: Scheme | None = None
    ) -> None:
        reason = "does not go with --layout or --scheme"
        refuse_unused(reason, scale=options.scale, offset=options.offset, fake=options.fake or None)
        self.model = model = layout.model
        self.dtype = dtype = _dtype(options, scheme)
        # Another program's weights cannot stay as they are, for its config is replaced.
        self.rest = DequantizePlanner(DequantizeOptions(dtype=layout.dtype))
        leaves_towers = scheme or (model.family.fragile_tower and dtype not in (E4M3, MXFP8))
        self.roles = ["linear layer"] if leaves_towers else ["linear layer", "tower"]
        # The greatest block size that divides the rows of all that is converted by default.
        entries = filter(self.by_default, model.source.entries.values())
        self.common_width = math.gcd(*(entry.values.shape[1] for entry in entries))

        options = replace(options, dtype=options.dtype or dtype)
        if not dtype.block_size:
            options = replace(options, scale_dtype=options.scale_dtype or layout.dtype)
        self.per_row: QuantizePlanner | None = None  # for what the scheme's tiles do not fit
        if options.axis is None and options.block_size is None and not dtype.block_size:
            size = self._default_block_size(scheme)
            if isinstance(size, tuple):
                self.per_row = QuantizePlanner(replace(options, axis=0))
            options = replace(options, block_size=size) if size else replace(options, axis=0)
        if options.axis not in (None, 0, -2) or options.block_axis not in (None, 1, -1):
            raise InputError(
                "--layout takes a scale per row (--axis 0), or blocks along the last axis"
            )
        self.inner = QuantizePlanner(options)
        self.activations = dtype is layout.activations
        doubt = doubt_about_negative_scales(self.activations)
        self.warning = doubt if options.signed_scales else None
        signed = options.statistics and options.signed_scales is None and not doubt
        if signed and self.inner.takes_signed_scales:
            self.inner = QuantizePlanner(replace(options, signed_scales=True))
        self._check(layout.dtype)

    def _default_block_size(self, scheme: Scheme | None) -> int | tuple[int, int] | None:
        size = scheme.block_size if scheme and scheme.dtype == self.dtype.name else None
        if size and self.common_width % (size[1] if isinstance(size, tuple) else size) == 0:
            return size
        fitting = (size for size in BLOCK_SIZES if self.common_width % size == 0)
        return next(fitting, None) if self.dtype.packed else None

    def _check(self, model_dtype: DType) -> None:
        dtype, inner, size = self.dtype, self.inner, self.inner.granularity.block_size
        if isinstance(size, tuple) and dtype is not E4M3:
            raise InputError(f"--layout takes tiles for {E4M3} only: give {dtype} --block-size N")
        if self.activations and (isinstance(size, int) or not inner.symmetric):
            raise InputError(
                "a scheme that quantizes activations takes neither --asymmetric nor "
                "--block-size N: --scheme W8A16 takes both"
            )
        if not dtype.block_size and inner.scale_dtype is not model_dtype:
            raise InputError(
                f"transformers would round {inner.scale_dtype} scales to the model's "
                f"{model_dtype}: leave out --scale-dtype"
            )

    def matching(self, runtime: str) -> Planner:
        raise InputError("no runtime defines a layout")

    def by_default(self, entry: Entry[Reader]) -> bool:
        return self.accepts(entry) and self.model.roles[entry.name] in self.roles

    def accepts(self, entry: Entry[Reader]) -> bool:
        readable = entry.values.dtype.is_wide_float or entry.quantized
        return readable and self.model.roles[entry.name] in ("linear layer", "tower")

    def plan(self, entry: Entry[Reader]) -> Job:
        role = self.model.roles[entry.name]
        if role in ("other", "embedding", "experts") or not entry.values.size:
            raise InputError(
                "this is not the N x K weight of a linear layer, so --layout cannot convert it"
            )
        if role == "head" and self.model.ties_head:
            raise InputError("the head is tied to the embedding, and must stay as it is: --skip it")
        peers = [self.model.source.entries[name] for name in self.model.tensors[entry.name].fused]
        size, width = self.inner.granularity.block_size, entry.values.shape[1]
        if isinstance(size, tuple):
            # In the matrix that vLLM fuses, no tile may span two weights.
            if self.per_row and any(peer.values.shape[0] % size[0] for peer in peers[:-1]):
                return self.per_row.plan(entry, peers)
            size = size[1] if self.activations else None
        if size and width % size:
            common = math.gcd(width, self.common_width)
            usual = [n for n in BLOCK_SIZES if common % n == 0]
            sizes = " or ".join(map(str, usual or [common]))
            other = "--axis 0" if self.activations else f"--block-size {sizes}"
            way_out = "" if self.dtype.block_size else f"use {other}, or "
            raise InputError(
                f"blocks of {size} do not divide its width of {width}: {way_out}--skip it"
            )
        job = self.inner.plan(entry, peers)
        return replace(job, warnings=(*job.warnings, self.warning)) if self.warning else job
