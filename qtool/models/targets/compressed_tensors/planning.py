"""Plans `quantize` of a checkpoint: which tensors are converted, and with which defaults.

They are the same with a scheme, with `--layout` and with neither. Only the storage differs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from qtool.arrays import Entry, Header, Reader
from qtool.errors import InputError
from qtool.models.choices import DEFAULT, Choice, Options, Request, Unit
from qtool.models.experts import split_experts
from qtool.models.model import CONFIG, Model
from qtool.models.names import Role
from qtool.models.schemes import SCHEMES, Scheme
from qtool.models.targets.compressed_tensors.consumers import (
    KERNEL_BLOCKS,
    NEGATIVE_SCALES,
    doubts_about_selection,
)
from qtool.models.targets.compressed_tensors.fixed_scales import fixed_scales
from qtool.models.targets.compressed_tensors.writing import CompressedTensors
from qtool.models.targets.plain import LAYOUT_TYPES, PlainTarget
from qtool.models.vendors import refuse_unjoined
from qtool.plan.codes import CodesPlanner
from qtool.plan.dequantize import DequantizePlanner
from qtool.plan.job import Job, Plan, Planner, copy_job
from qtool.plan.layout import Layout
from qtool.plan.options import DequantizeOptions
from qtool.plan.parsing import refuse_unused
from qtool.plan.quantize import QuantizePlanner, quantize_planner
from qtool.types import table as dtypes
from qtool.types.dtype import DType
from qtool.types.ggml import GGML_TYPES
from qtool.types.table import BFLOAT16, E4M3, INT8, MXFP8, UINT8

BLOCK_SIZES = (128, 64, 32, 16)  # packed integers default to the first that fits every layer


class CheckpointTarget(PlainTarget):
    """transformers and vLLM, which load the compressed-tensors layout, and plain floats."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        source, layers = self.source, request.layers
        schemes = [layer.scheme for layer in layers if layer.scheme]
        self.follows_layout = bool(request.layout or schemes)
        self.packs = self.follows_layout and not request.options.fake
        if not self.has_config:
            flag = f"--scheme {schemes[0]}" if schemes else "--layout"
            raise InputError(
                f"{flag} needs a checkpoint folder with a {CONFIG}, not {source.label}: a GGUF "
                "takes a mix such as --scheme Q4_K_M, and other files take --dtype"
            )
        if self.follows_layout:
            refuse_unjoined(source)  # even if tensors are named, since the config is replaced
        family = Model(source).family
        if self.packs and family.refusal:
            raise InputError(
                f"{source.label}: this family {family.refusal}, so this layout cannot hold "
                "them; add --fake, which writes the rounded weights as floats"
            )
        # transformers loads turned stacks only split. It loads the others whole, if unconverted.
        turned = family.stacked_experts == "K x N"
        if turned or (family.stacked_experts and schemes):
            self.source = split_experts(source, turned)
        self.model = Model(self.source)
        # Block formats decompress to bfloat16 only.
        in_blocks = self.follows_layout and any(self.dtype_of(layer).block_size for layer in layers)
        self.float_type = BFLOAT16 if in_blocks else self.model.dtype

    def dtype_of(self, asked: Choice) -> DType:
        default = UINT8 if "scale" in asked.values else INT8
        default = SCHEMES[asked.scheme].dtype if asked.scheme else default
        allowed = LAYOUT_TYPES if self.follows_layout else [*dtypes.QUANTIZED_TYPES, *GGML_TYPES]
        return dtypes.parse(asked.values.get("dtype", default), allowed)

    def scheme_of(self, asked: Choice) -> Scheme | None:
        """Return the scheme, unless a later layer has replaced its type."""
        scheme = SCHEMES.get(asked.scheme or "")
        return scheme if scheme and scheme.dtype is self.dtype_of(asked) else None

    def roles_of(self, asked: Choice) -> tuple[Role, ...]:
        """Return the roles of the tensors that are converted if the user names none."""
        is_packed = self.dtype_of(asked) not in (E4M3, MXFP8)
        leaves_towers = asked.scheme or (self.model.family.fragile_tower and is_packed)
        roles = (Role.LINEAR,) if leaves_towers else (Role.LINEAR, Role.TOWER)
        return roles if self.follows_layout else (*roles, Role.CONVOLUTION)

    def common_width(self, asked: Choice) -> int:
        """Return the greatest block size that divides the inputs of all those tensors."""
        return math.gcd(*(self.model.widths.get(role, 0) for role in self.roles_of(asked)))

    def with_defaults(self, asked: Choice) -> Choice:
        dtype, scheme, width = self.dtype_of(asked), self.scheme_of(asked), self.common_width(asked)
        if scheme:
            size = scheme.block_size
            fits = size and width % (size[1] if isinstance(size, tuple) else size) == 0
            named = {"block_size": size if fits else None, "symmetric": scheme.symmetric}
            asked = asked.over(Choice.of("scheme", dtype=dtype, **named))
        asked = asked.over(Choice.of(DEFAULT, dtype=dtype, fake_dtype=self.float_type))
        options = asked.options
        if dtype.self_scaled or options.scale is not None:
            return asked

        defaults: dict[str, object] = {}
        if not dtype.block_size:
            defaults["scale_dtype"] = self.float_type
        if not (dtype.block_size or (scheme and scheme.per_tensor)):
            sizes = [size for size in BLOCK_SIZES if dtype.packed and width % size == 0]
            defaults |= {"block_size": sizes[0]} if sizes else {"axis": 0}
        # With statistics, the method is the best one that they allow.
        if not (asked.has_statistics or options.match):
            defaults["calibrate"] = "mse"
        choice = asked.over(Choice.of(DEFAULT, **defaults))
        searches = asked.has_statistics or choice.options.calibrate not in (None, "minmax")
        quantizes_inputs = scheme and scheme.inputs
        signed = searches and not quantizes_inputs
        if signed and QuantizePlanner(choice.options).takes_signed_scales:
            return choice.over(Choice.of(DEFAULT, signed_scales=True))
        return choice

    def quantizer(self, choice: Choice) -> Planner:
        return LinearPlanner(self, choice)

    def layout(self, planners: Mapping[str, Planner]) -> Layout:
        if not self.packs:
            return super().layout(planners)
        schemes = {
            name: planner.scheme
            for name, planner in planners.items()
            if isinstance(planner, LinearPlanner) and planner.scheme
        }
        statistics = self.request.options.statistics
        fixed = fixed_scales(self.model, schemes, bool(self.request.kv_cache), statistics)
        return CompressedTensors(self.model, self.float_type, schemes, fixed)

    def units(self) -> list[Unit]:
        model, members = self.model, dict[object, list[str]]()
        for name, info in model.tensors.items():
            is_own_head = info.role is Role.HEAD and not model.ties_head
            if info.role in (Role.LINEAR, Role.TOWER) or is_own_head:
                # transformers decodes the experts of all layers in one way.
                key = "experts" if info.expert is not None else info.fused
                members.setdefault(key, []).append(name)
        return [self._unit(tuple(names), key == "experts") for key, names in members.items()]

    def _unit(self, names: tuple[str, ...], are_experts: bool) -> Unit:
        infos = [self.model.tensors[name] for name in names]
        if infos[0].role is Role.TOWER:
            return Unit(names, [None])
        options: list[Options | None] = [{"scheme": "W8A16", "axis": 0}]
        for size in KERNEL_BLOCKS:
            if all(info.shape[1] % size == 0 for info in infos):
                options.append({"scheme": "W4A16", "block_size": size})
                if not are_experts:
                    options.append({"scheme": "W4A16_ASYM", "block_size": size})
        return Unit(names, options if are_experts else [*options, None], infos[0].role is Role.HEAD)

    def cautions(self, plan: Plan) -> list[str]:
        copied = {job.source.name for job in plan.jobs if not job.chosen}
        return [*super().cautions(plan), *doubts_about_selection(self.model, copied)]


class LinearPlanner(Planner):
    """Quantizes the weights of a checkpoint's linear layers, or of a convolutional network."""

    scales = True

    def __init__(self, target: CheckpointTarget, choice: Choice) -> None:
        self.target, self.model, self.choice = target, target.model, choice
        self.options = options = choice.options
        self.dtype, self.scheme = target.dtype_of(choice), target.scheme_of(choice)
        self.inputs = self.scheme.inputs if self.scheme else None
        self.roles = target.roles_of(choice)
        self.packs = target.packs and not options.fake
        # Another program's weights cannot stay as they are, for its config is replaced.
        if target.follows_layout or target.source.vendor:
            self.rest = DequantizePlanner(DequantizeOptions(dtype=target.float_type))
        if target.follows_layout:
            reason = "does not go with --layout or --scheme"
            refuse_unused(reason, scale=options.scale, offset=options.offset)
        self.inner = quantize_planner(options)
        self.size: int | tuple[int, int] | None = None
        if isinstance(self.inner, QuantizePlanner):
            self.size = self.inner.granularity.block_size
            if self.packs:
                self._check_layout(self.inner)

    def _check_layout(self, inner: QuantizePlanner) -> None:
        options, dtype, floats = self.options, self.dtype, self.target.float_type
        if options.axis not in (None, 0, -2) or options.block_axis not in (None, 1, -1):
            raise InputError(
                "--layout takes a scale per row (--axis 0), or blocks along the last axis"
            )
        if isinstance(self.size, tuple) and dtype is not E4M3:
            raise InputError(f"--layout takes tiles for {E4M3} only: give {dtype} --block-size N")
        in_blocks = isinstance(self.size, int) and not dtype.packed
        if isinstance(self.size, tuple) and self.scheme and self.scheme.fixed:
            raise InputError("tiles do not go with fixed scales for inputs: use --scheme FP8_BLOCK")
        if self.inputs and (in_blocks or not inner.symmetric):
            raise InputError(
                "a scheme that quantizes activations takes no --asymmetric, and at eight bits no "
                "--block-size N: --scheme W8A16 takes both"
            )
        if not dtype.block_size and inner.scale_dtype is not floats:
            raise InputError(
                f"transformers would round {inner.scale_dtype} scales to the model's "
                f"{floats}: leave out --scale-dtype"
            )

    def matching(self, runtime: str) -> Planner:
        if self.packs:
            raise InputError("no runtime defines a layout")
        return self.inner.matching(runtime)

    def by_default(self, entry: Entry[Reader]) -> bool:
        return self.model.roles[entry.name] in self.roles and self.accepts(entry)

    def accepts(self, entry: Entry[Reader]) -> bool:
        is_linear = self.model.roles[entry.name] in (Role.LINEAR, Role.TOWER)
        return (is_linear or not self.target.follows_layout) and self.inner.accepts(entry)

    def plan(self, entry: Entry[Reader]) -> Job:
        peers = [self.model.source.entries[name] for name in self.model.tensors[entry.name].fused]
        planner = self._planner_of(entry, peers)
        if self.packs:
            self._check_weight(entry, planner)
        job = planner.plan(entry, peers)
        if entry.quantized and _stored_alike(job):
            return replace(copy_job(entry), warnings=("stored in this way already, so copied",))
        if self.packs and self.inputs and self.options.signed_scales:
            return replace(job, warnings=(*job.warnings, NEGATIVE_SCALES))
        return job

    def _planner_of(self, entry: Entry[Reader], peers: list[Entry[Reader]]) -> CodesPlanner:
        """Fit a granularity that the user did not give to the way in which this weight lies."""
        options, reasons = self.options, self.choice.reasons
        is_kernel = self.model.roles[entry.name] is Role.CONVOLUTION
        if is_kernel and reasons.get("block_size") == DEFAULT:  # its rows are only a few taps long
            return quantize_planner(replace(options, block_size=None, axis=0))
        if self.model.tensors[entry.name].transposed:
            if reasons.get("axis") == DEFAULT:
                return quantize_planner(replace(options, axis=-1))
            if isinstance(self.size, int) and options.block_axis is None:
                return quantize_planner(replace(options, block_axis=-2))
        # In the matrix that vLLM fuses, no tile may span two weights.
        if isinstance(self.size, tuple) and reasons["block_size"] == "scheme":
            height = self.size[0]
            if any(peer.values.shape[0] % height for peer in peers[:-1]):
                return quantize_planner(replace(options, block_size=None, axis=0))
        return self.inner

    def _check_weight(self, entry: Entry[Reader], planner: CodesPlanner) -> None:
        role = self.model.roles[entry.name]
        others = Role.OTHER, Role.EMBEDDING, Role.EXPERTS, Role.CONVOLUTION
        if role in others or not entry.values.size:
            raise InputError(
                "this is not the N x K weight of a linear layer, so --layout cannot convert it"
            )
        if role is Role.HEAD and self.model.ties_head:
            raise InputError("the head is tied to the embedding, and must stay as it is: --skip it")
        size, width = self.size if planner is self.inner else None, entry.values.shape[1]
        if isinstance(size, tuple):  # the inputs are quantized in blocks as wide as a tile
            size = size[1] if self.inputs else None
        if size and width % size:
            common = math.gcd(width, self.target.common_width(self.choice))
            usual = [n for n in BLOCK_SIZES if common % n == 0]
            sizes = " or ".join(map(str, usual or [common]))
            other = "--axis 0" if isinstance(self.size, tuple) else f"--block-size {sizes}"
            way_out = "" if self.dtype.block_size else f"use {other}, or "
            raise InputError(
                f"blocks of {size} do not divide its width of {width}: {way_out}--skip it"
            )


def _stored_alike(job: Job) -> bool:
    """Tell whether the job's source has the form of its result, so that rounding only loses."""

    def form(entry: Entry[Header]) -> object:
        dtype = entry.values.dtype
        kind = ("integer", dtype.bits) if dtype.is_integer else dtype
        shapes = {role: part.shape for role, part in entry.parameters.items()}
        return kind, entry.granularity, shapes

    source, result = job.source, job.result
    if "scale" not in job.chosen or form(source) != form(result):
        return False
    has_offsets = "offset" in job.chosen  # a single offset is in no file, so it must be the same
    same_codes = has_offsets or source.values.dtype is result.values.dtype
    return same_codes and source.parameters["scale"].dtype is result.parameters["scale"].dtype
