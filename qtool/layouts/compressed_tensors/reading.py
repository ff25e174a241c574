"""A compressed-tensors checkpoint's tensors, joined into weights with their parameters."""

from __future__ import annotations

import re
from typing import Any

from qtool.arrays import Entry, Memory, Reader
from qtool.errors import InputError
from qtool.formats import limits
from qtool.formats.base import Input
from qtool.formats.record import Retyped
from qtool.layouts.compressed_tensors.model import WEIGHT, Model
from qtool.layouts.compressed_tensors.packing import PackedReader, WordPacking
from qtool.types.dtype import DType, Shape
from qtool.types.grid import Granularity
from qtool.types.table import (
    E4M3,
    E5M2,
    FLOAT32,
    INT4,
    INT8,
    MXFP4,
    MXFP8,
    NVFP4,
    SCALE_TYPES,
    UINT8,
)

SUFFIXES = ("", "_packed", "_shape", "_scale", "_zero_point", "_global_scale", "_g_idx")


def unpack(source: Input) -> None:
    """Replace the stored tensors in `source.entries` by the weights that they make up."""
    config = Model(source).compression
    if config is None:
        return
    sparsity = config.get("sparsity_config")
    if config.get("transform_config") or (
        isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense"
    ):
        raise InputError(
            f"{source.label}: qtool reads no checkpoint with transforms or sparse storage"
        )
    entries: dict[str, Entry[Reader]] = {}
    used: set[str] = set()
    for name, entry in source.entries.items():
        module, _, last = name.rpartition(".")
        if last == "weight_packed" or (last == "weight" and entry.values.dtype.quantized):
            weight = module + WEIGHT
            parts = {
                s: source.entries[weight + s].values
                for s in SUFFIXES
                if weight + s in source.entries
            }
            entries[weight] = _weight(f"{source.label}: {weight!r}", module, parts, config)
            used.update(weight + suffix for suffix in parts if suffix)
        else:
            entries.setdefault(name, entry)
    source.entries = {name: entry for name, entry in entries.items() if name not in used}


def _weight(
    subject: str, module: str, parts: dict[str, Reader], config: dict[str, Any]
) -> Entry[Reader]:
    """The config is the user's JSON, so any part of it may be missing or of another type."""
    try:
        return _joined(module + WEIGHT, parts, _arguments(config, module))
    except KeyError as error:
        missing = re.sub("^_", "weight_", str(error.args[0]))
        raise InputError(f"{subject} cannot be read without {missing}") from None
    except (TypeError, ValueError, AttributeError, re.error, InputError) as error:
        raise InputError(f"{subject} does not fit its quantization_config: {error}") from None


def _arguments(config: dict[str, Any], module: str) -> dict[str, Any]:
    """The weights' arguments of the group that names this module: itself, by pattern, by class."""
    ranked = []
    for group in config["config_groups"].values():
        for target in group["targets"] if group.get("weights") else ():
            by_pattern = target.startswith("re:") and re.match(target[3:], module)
            if target == module or by_pattern or target in ("Linear", "Embedding"):
                rank = (
                    target != module,
                    not by_pattern,
                    (target == "Embedding") != ("embed" in module),
                )
                ranked.append((rank, group["weights"]))
    if not ranked:
        raise InputError("no group targets it")
    arguments: dict[str, Any] = min(ranked, key=lambda pair: pair[0])[1]
    return arguments


def _joined(name: str, parts: dict[str, Reader], arguments: dict[str, Any]) -> Entry[Reader]:
    if "_g_idx" in parts:
        raise InputError("qtool does not read groups in activation order (weight_g_idx)")
    values = _codes(parts, arguments)
    dtype, strategy = values.dtype, arguments["strategy"]
    block = {
        "group": arguments.get("group_size"),
        "tensor_group": arguments.get("group_size"),
        "block": tuple(arguments.get("block_structure") or ()),
        "channel": None,
        "tensor": None,
    }[strategy]
    grain = Granularity(0 if strategy == "channel" else None, block).resolve(values.shape)
    shape, scale = grain.scale_shape(values.shape), parts["_scale"]
    allowed = [UINT8, dtype.scale_dtype] if dtype.scale_dtype else SCALE_TYPES
    parameters = {"scale": _relabelled(scale, dtype.scale_dtype or scale.dtype, shape, allowed)}
    if dtype.has_global_scale:
        parameters["global_scale"] = _relabelled(parts["_global_scale"], FLOAT32, (), [FLOAT32])
    if dtype.is_integer and arguments.get("symmetric", True):
        parameters["offset"] = Memory.of(0, INT8)
    elif dtype.is_integer:
        offset = parts["_zero_point"]
        if offset.dtype is not INT8:
            offset = _unpacked(offset, INT8, dtype.bits, (*shape, 1)[:2], down_columns=True)
        parameters["offset"] = _relabelled(offset, INT8, shape, [INT8])
    return Entry(name, values, grain, parameters)


def _codes(parts: dict[str, Reader], arguments: dict[str, Any]) -> Reader:
    kind, mx = (arguments["type"], arguments["num_bits"]), parts["_scale"].dtype not in SCALE_TYPES
    if "_packed" not in parts:
        stored = parts[""]
        dtype = MXFP8 if mx else stored.dtype
        return _relabelled(stored, dtype, stored.shape, [E4M3] if mx else [INT8, E4M3, E5M2])
    if kind == ("float", 4):
        rows, half = parts["_packed"].shape
        return _relabelled(
            parts["_packed"],
            NVFP4 if "_global_scale" in parts else MXFP4,
            (rows, 2 * half),
            [UINT8],
        )
    if kind not in (("int", 4), ("int", 8)):
        raise InputError(
            "qtool reads packed integers of 4 and 8 bits, not {1}-bit {0}".format(*kind)
        )
    dtype = INT4 if kind[1] == 4 else INT8
    lengths = _relabelled(parts["_shape"], parts["_shape"].dtype, (2,), [parts["_shape"].dtype])
    shape = limits.checked_shape(tuple(lengths.values().tolist()), "weight_shape")
    return _unpacked(parts["_packed"], dtype, dtype.bits, shape, down_columns=False)


def _unpacked(stored: Reader, dtype: DType, bits: int, shape: Shape, down_columns: bool) -> Reader:
    packing = WordPacking(dtype, bits, shape, down_columns)
    if (stored.dtype, stored.shape) != (packing.stored.dtype, packing.stored.shape):
        raise InputError(
            f"{stored.dtype} {list(stored.shape)} is not {list(shape)} packed in {bits} bits"
        )
    return PackedReader(packing, shape, stored)


def _relabelled(stored: Reader, dtype: DType, shape: Shape, allowed: list[DType]) -> Reader:
    view = Retyped(dtype, shape, stored)
    lengths = [[n for n in array.shape if n != 1] for array in (view, stored)]
    fits = view.nbytes == stored.nbytes and (dtype.packed or lengths[0] == lengths[1])
    if stored.dtype not in allowed or not fits:
        raise InputError(
            f"it has {stored.dtype} {list(stored.shape)} in place of {dtype} {list(shape)}"
        )
    return view
