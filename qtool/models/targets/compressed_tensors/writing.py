"""Quantized weights as the tensors and the config that compressed-tensors expects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qtool import formats
from qtool.arrays import Entry, Header, Writer
from qtool.errors import InputError
from qtool.formats.base import Output, Writers
from qtool.models.model import QUANTIZATION, Model, config_file
from qtool.models.schemes import Scheme
from qtool.models.targets.compressed_tensors.config import Groups, quantization_config
from qtool.models.targets.compressed_tensors.consumers import consumers_warnings, refuse_unloadable
from qtool.models.targets.compressed_tensors.fixed_scales import KEY_SCALE, FixedScale
from qtool.models.targets.compressed_tensors.packing import PackedWriter, WordPacking
from qtool.models.vendors import ACTIVATIONS, SETTINGS_FILES
from qtool.plan.layout import Layout
from qtool.types.dtype import DType, NDArray
from qtool.types.table import E4M3, E8M0, FLOAT32, INT8, INT64, MXFP8, UINT8


class StoredPart(NamedTuple):
    """One tensor of the checkpoint, and how a part of a weight (or its shape) is written to it."""

    suffix: str
    header: Header
    role: str
    view: Callable[[Writer], Writer]


class _SameBytes(Writer):
    def __init__(self, header: Header, stored: Writer) -> None:
        super().__init__(header.dtype, header.shape)
        self.stored = stored

    def write(self, start: int, data: NDArray) -> None:
        self.stored.write(self.dtype.length(start), data)


def stored_tensors(entry: Entry[Header], scheme: Scheme | None) -> Iterator[StoredPart]:
    values, scale, dtype = entry.values, entry.parameters["scale"], entry.values.dtype
    rows, columns = values.shape

    def same_bytes(suffix: str, role: str, header: Header) -> StoredPart:
        return StoredPart(
            suffix, header, role, partial(_SameBytes, entry.parameters.get(role, values))
        )

    def packed(suffix: str, role: str, part: Header) -> StoredPart:
        shape = (rows, part.size // rows)
        packing = WordPacking(part.dtype, dtype.bits, shape, down_columns=role == "offset")
        return StoredPart(suffix, packing.stored, role, partial(PackedWriter, packing, shape))

    if _in_words(dtype, scheme):
        yield packed("_packed", "values", values)
        yield StoredPart("_shape", Header(INT64, (2,)), "shape", lambda writer: writer)
        if entry.parameters["offset"].shape:
            yield packed("_zero_point", "offset", entry.parameters["offset"])
    elif dtype.packed:
        yield same_bytes("_packed", "values", Header(UINT8, (rows, columns // 2)))
    else:
        yield same_bytes("", "values", Header(INT8 if dtype.is_integer else E4M3, values.shape))
    scale_dtype = UINT8 if scale.dtype is E8M0 else scale.dtype
    yield same_bytes("_scale", "scale", Header(scale_dtype, (*scale.shape, 1)[:2]))
    if dtype.has_global_scale:
        yield same_bytes("_global_scale", "global_scale", Header(FLOAT32, (1,)))


def group_of(entry: Entry[Header], scheme: Scheme | None) -> dict[str, Any]:
    """Return a config group, less its targets."""
    dtype, block = entry.values.dtype, entry.granularity.block_size
    symmetric = not (dtype.is_integer and entry.parameters["offset"].shape)
    otherwise = "tensor" if entry.granularity.per_tensor else "channel"
    weights = _arguments(dtype, block, otherwise, symmetric)
    name = f"{weights['type']}-quantized"
    if dtype.scale_dtype:
        name = f"{dtype}-quantized" if dtype is MXFP8 else f"{dtype}-pack-quantized"
    elif _in_words(dtype, scheme):
        name = "pack-quantized"
    if not (scheme and scheme.inputs):
        return {"format": name, "weights": weights}
    width = block[1] if isinstance(block, tuple) else scheme.inputs.block_size
    inputs = _arguments(scheme.inputs, width, "tensor" if scheme.fixed else "token", symmetric=True)
    if scheme.fixed:  # the scales of nvfp4's blocks are still found as the model runs
        inputs |= {"dynamic": "local" if width else False, "observer": "static_minmax"}
    else:
        inputs["dynamic"] = True
    return {"format": name, "weights": weights, "input_activations": inputs}


def _arguments(
    dtype: DType, block: int | tuple[int, int] | None, otherwise: str, symmetric: bool
) -> dict[str, Any]:
    """Describe codes as compressed-tensors does. Without blocks, the strategy is `otherwise`."""
    arguments: dict[str, Any] = {
        "num_bits": dtype.bits,
        "type": "int" if dtype.is_integer else "float",
        "symmetric": symmetric,
        "strategy": otherwise,
        "dynamic": False,
    }
    if isinstance(block, tuple):
        arguments |= {"strategy": "block", "block_structure": list(block)}
    elif block:
        strategy = "tensor_group" if dtype.has_global_scale else "group"
        arguments |= {"strategy": strategy, "group_size": block}
    if not symmetric:
        arguments["zp_dtype"] = "torch.int8"
    if dtype.scale_dtype:
        stored = UINT8 if dtype.scale_dtype is E8M0 else dtype.scale_dtype
        arguments["scale_dtype"] = f"torch.{stored}"
    return arguments


def _in_words(dtype: DType, scheme: Scheme | None) -> bool:
    """Integers are packed in int32 words, unless they multiply inputs of their own type."""
    return dtype.is_integer and not (scheme and scheme.inputs is dtype)


class Storage(NamedTuple):
    """How the weights of one type and shape are stored."""

    tensors: list[StoredPart]
    group: dict[str, Any]


class CompressedTensors(Layout):
    def __init__(
        self,
        model: Model,
        dtype: DType,
        schemes: Mapping[str, Scheme],
        fixed: Mapping[str, FixedScale],
    ) -> None:
        self.model = model
        self.dtype = dtype  # the one that the config will state
        self.schemes = schemes  # of the weights that follow one
        self._fixed = fixed
        self._kv_cache = any(name.endswith(KEY_SCALE) for name in fixed)
        self.constants = {name: scale.values for name, scale in fixed.items()}
        self._groups: Groups = {}  # of the output that was last arranged
        self._storages: dict[object, Storage] = {}  # a model has many tensors, and few shapes

    def arrange(self, output: Output) -> Output:
        if not formats.is_folder(output.target, output.source):
            raise InputError(f"--layout writes a folder with its config.json, not {output.target}")
        source = self.model.source
        storages = {
            entry.name: self._storage(entry) for entry in output.entries if entry.parameters
        }
        self._groups = groups = {name: storage.group for name, storage in storages.items()}
        refuse_unloadable(self.model, groups)
        entries: list[Entry[Header]] = []
        origins = {}
        for entry in output.entries:
            if not entry.parameters:
                if not (source.vendor and ACTIVATIONS.fullmatch(entry.name)):
                    entries.append(entry)
                continue
            for stored in storages[entry.name].tensors:
                name = entry.name + stored.suffix
                if stored.suffix and name in source.entries:
                    raise InputError(f"{source.label} already has a tensor {name!r}")
                entries.append(Entry(name, stored.header))
                origins[name] = entry.name
        for name, (origin, values) in self._fixed.items():
            entries.append(Entry(name, values))
            origins[name] = origin
        config = self.model.config_for(self.dtype)
        config[QUANTIZATION] = quantization_config(self.model, groups)
        if self._kv_cache:
            config[QUANTIZATION]["kv_cache_scheme"] = _arguments(E4M3, None, "tensor", True)
        return output._replace(
            entries=entries, origins=origins, files=config_file(config), outdated=[*SETTINGS_FILES]
        )

    def cautions(self, output: Output) -> list[str]:
        return consumers_warnings(self.model, self._groups, self._kv_cache)

    def writer(self, entry: Entry[Header], stored: Writers) -> Entry[Writer] | None:
        if not entry.parameters:
            return super().writer(entry, stored)
        name, tensors = entry.name, self._storage(entry).tensors
        parts = {s.role: s.view(stored[name + s.suffix].values) for s in tensors}
        if "shape" in parts:
            parts.pop("shape").write(0, np.array(entry.values.shape, np.int64))
        return Entry(name, parts.pop("values"), entry.granularity, parts)

    def _storage(self, entry: Entry[Header]) -> Storage:
        parts = (entry.values, *entry.parameters.values())
        scheme = self.schemes.get(entry.name)
        key = (scheme, entry.granularity, *[(part.dtype, part.shape) for part in parts])
        if key not in self._storages:
            tensors = list(stored_tensors(entry, scheme))
            self._storages[key] = Storage(tensors, group_of(entry, scheme))
        return self._storages[key]
