"""Quantized weights as the tensors and the config that compressed-tensors expects."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from qtool import formats
from qtool.arrays import Entry, Header, Writer
from qtool.errors import InputError
from qtool.formats.base import Output, Writers, listed
from qtool.layouts import Layout
from qtool.layouts.compressed_tensors.model import WEIGHT, Model, fused_set
from qtool.layouts.compressed_tensors.packing import PackedWriter, WordPacking
from qtool.types.dtype import DType, NDArray
from qtool.types.table import E4M3, E8M0, FLOAT32, INT64, MXFP8, UINT8


class Stored(NamedTuple):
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


def stored_tensors(entry: Entry[Header]) -> Iterator[Stored]:
    values, scale, dtype = entry.values, entry.parameters["scale"], entry.values.dtype
    rows, columns = values.shape

    def same_bytes(suffix: str, role: str, header: Header) -> Stored:
        return Stored(suffix, header, role, partial(_SameBytes, entry.parameters.get(role, values)))

    def packed(suffix: str, role: str, part: Header) -> Stored:
        shape = (rows, part.size // rows)
        packing = WordPacking(part.dtype, dtype.bits, shape, down_columns=role == "offset")
        return Stored(suffix, packing.stored, role, partial(PackedWriter, packing, shape))

    if dtype.is_integer:
        yield packed("_packed", "values", values)
        yield Stored("_shape", Header(INT64, (2,)), "shape", lambda writer: writer)
        if entry.parameters["offset"].shape:
            yield packed("_zero_point", "offset", entry.parameters["offset"])
    elif dtype.packed:
        yield same_bytes("_packed", "values", Header(UINT8, (rows, columns // 2)))
    else:
        yield same_bytes("", "values", Header(E4M3, values.shape))
    scale_dtype = UINT8 if scale.dtype is E8M0 else scale.dtype
    yield same_bytes("_scale", "scale", Header(scale_dtype, (*scale.shape, 1)[:2]))
    if dtype.has_global_scale:
        yield same_bytes("_global_scale", "global_scale", Header(FLOAT32, (1,)))


def scheme(entry: Entry[Header]) -> dict[str, Any]:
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
    return {"format": name, "weights": weights}


class CompressedTensors(Layout):
    def __init__(self, model: Model, dtype: DType) -> None:
        self.model, self.dtype = model, dtype  # the type is the one that the config will state

    def arrange(self, output: Output) -> Output:
        if not formats.is_folder(output.target, output.source):
            raise InputError(f"--layout writes a folder with its config.json, not {output.target}")
        schemes = {e.name: json.dumps(scheme(e)) for e in output.entries if e.parameters}
        self._check_fused_sets(schemes)
        entries: list[Entry[Header]] = []
        origins = {}
        header = cache(Header)  # a model has many tensors, and few shapes
        for entry in output.entries:
            if not entry.parameters:
                entries.append(entry)
                continue
            for stored in stored_tensors(entry):
                name = entry.name + stored.suffix
                if stored.suffix and name in self.model.source.entries:
                    raise InputError(f"{self.model.source.label} already has a tensor {name!r}")
                entries.append(Entry(name, header(stored.header.dtype, stored.header.shape)))
                origins[name] = entry.name
        files = self.model.config_file(self._config(schemes), self.dtype)
        return output._replace(entries=entries, origins=origins, files=files)

    def writer(self, entry: Entry[Header], stored: Writers) -> Entry[Writer] | None:
        if not entry.parameters:
            return super().writer(entry, stored)
        name = entry.name
        parts = {s.role: s.view(stored[name + s.suffix].values) for s in stored_tensors(entry)}
        if "shape" in parts:
            parts.pop("shape").write(0, np.array(entry.values.shape, np.int64))
        return Entry(name, parts.pop("values"), entry.granularity, parts)

    def _check_fused_sets(self, schemes: dict[str, str]) -> None:
        for name, own in schemes.items():
            members = [member for member in fused_set(name) if member in self.model.source.entries]
            if others := [member for member in members if schemes.get(member) != own]:
                raise InputError(
                    f"{name!r} would be stored unlike {listed(others)}, and vLLM fuses them into "
                    "one matrix: give them all the same options, or skip them all"
                )

    def _config(self, schemes: dict[str, str]) -> dict[str, Any]:
        modules: dict[str, list[str]] = {}
        for name, group in schemes.items():
            modules.setdefault(group, []).append(name.removesuffix(WEIGHT))
        groups = [
            {
                "targets": ["Linear"] if len(modules) == 1 else list(map(_target, names)),
                **json.loads(group),
            }
            for group, names in modules.items()
        ]
        # A tied head is a linear layer of the model, though the checkpoint has no tensor for it.
        left = [
            e.name
            for e in self.model.source.entries.values()
            if self.model.role(e) not in ("other", "embedding")
        ]
        ignored = [
            name.removesuffix(WEIGHT)
            for name in dict.fromkeys([*left, "lm_head" + WEIGHT])
            if name not in schemes
        ]
        names = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": names.pop() if len(names) == 1 else "mixed-precision",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": ignored,
        }


def _target(module: str) -> str:
    return f"re:(.*\\.)?{re.escape(module)}$"
