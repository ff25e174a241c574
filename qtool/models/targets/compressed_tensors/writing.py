"""Quantized weights as the tensors and the config that compressed-tensors expects."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qtool import formats
from qtool.arrays import Entry, Header, Writer
from qtool.errors import InputError
from qtool.formats.base import Output, Writers
from qtool.models.layouts import Layout
from qtool.models.model import Model
from qtool.models.targets.compressed_tensors.config import Groups, quantization_config
from qtool.models.targets.compressed_tensors.consumers import consumers_warnings, refuse_unloadable
from qtool.models.targets.compressed_tensors.packing import PackedWriter, WordPacking
from qtool.models.targets.plain import ACTIVATIONS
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


def stored_tensors(entry: Entry[Header], activations: bool) -> Iterator[StoredPart]:
    """Integers are packed, unless the layer's `activations` are quantized too."""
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

    if dtype.is_integer and not activations:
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


def group_of(entry: Entry[Header], activations: bool) -> dict[str, Any]:
    """A config group, less its targets."""
    dtype, block = entry.values.dtype, entry.granularity.block_size
    symmetric = not (dtype.is_integer and entry.parameters["offset"].shape)
    weights: dict[str, Any] = {
        "num_bits": dtype.bits,
        "type": "int" if dtype.is_integer else "float",
        "symmetric": symmetric,
        "strategy": "channel",
        "dynamic": False,
    }
    if isinstance(block, tuple):
        weights |= {"strategy": "block", "block_structure": list(block)}
    elif block:
        strategy = "tensor_group" if dtype.has_global_scale else "group"
        weights |= {"strategy": strategy, "group_size": block}
    if not symmetric:
        weights["zp_dtype"] = "torch.int8"
    name = "pack-quantized" if dtype.is_integer else "float-quantized"
    if dtype.scale_dtype:
        weights["scale_dtype"] = (
            f"torch.{UINT8 if dtype.scale_dtype is E8M0 else dtype.scale_dtype}"
        )
        name = f"{dtype}-quantized" if dtype is MXFP8 else f"{dtype}-pack-quantized"
    if not activations:
        return {"format": name, "weights": weights}
    # The consumer finds their scales as it runs: one for a token, or for each tile's width of it.
    inputs = {key: weights[key] for key in ("num_bits", "type", "symmetric")}
    inputs |= {"strategy": "token", "dynamic": True}
    if isinstance(block, tuple):
        inputs |= {"strategy": "group", "group_size": block[1]}
    name = f"{weights['type']}-quantized"
    return {"format": name, "weights": weights, "input_activations": inputs}


class Storage(NamedTuple):
    """How the weights of one type and shape are stored."""

    tensors: list[StoredPart]
    group: dict[str, Any]


class CompressedTensors(Layout):
    def __init__(self, model: Model, dtype: DType, activations: DType | None = None) -> None:
        self.model = model
        self.dtype = dtype  # the one that the config will state
        self.activations = activations  # layers with weights of this type quantize their inputs too
        self.origins: dict[str, str] = {}  # for each expert that was split off, its stack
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
        origins = dict(self.origins)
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
                origins[name] = self.origins.get(entry.name, entry.name)
        files = self.model.config_file(quantization_config(self.model, groups), self.dtype)
        return output._replace(entries=entries, origins=origins, files=files)

    def cautions(self, output: Output) -> list[str]:
        return consumers_warnings(self.model, self._groups)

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
        key = (entry.granularity, *[(part.dtype, part.shape) for part in parts])
        if key not in self._storages:
            activations = entry.values.dtype is self.activations
            tensors = list(stored_tensors(entry, activations))
            self._storages[key] = Storage(tensors, group_of(entry, activations))
        return self._storages[key]
