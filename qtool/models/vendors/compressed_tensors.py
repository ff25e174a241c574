"""A compressed-tensors checkpoint's tensors, joined into weights with their parameters."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from qtool.arrays import Entry, Memory, Reader
from qtool.errors import InputError
from qtool.formats import limits
from qtool.formats.record import Retyped
from qtool.models.names import WEIGHT
from qtool.models.targets.compressed_tensors.packing import PackedReader, WordPacking
from qtool.models.vendors.parts import (
    Config,
    StoredWeight,
    Tensors,
    Unread,
    damaged,
    in_column_order,
)
from qtool.models.views import Mapped
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.grid import Granularity, Grid
from qtool.types.table import (
    E4M3,
    E5M2,
    FLOAT32,
    INT4,
    INT8,
    INT32,
    MXFP4,
    MXFP8,
    NVFP4,
    SCALE_TYPES,
    UINT8,
)

SUFFIXES = ("", "_packed", "_shape", "_scale", "_zero_point", "_global_scale", "_g_idx")
FLOAT8_STEP = np.float32(2**-9)  # every number of float8_e4m3fn is a multiple of it


def weights(tensors: Tensors, config: Config) -> Iterator[StoredWeight]:
    sparsity = config.get("sparsity_config")
    if config.get("transform_config") or (
        isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense"
    ):
        raise Unread("it reads no transforms and no sparse storage")
    for name, stored in tensors.items():
        module, _, last = name.rpartition(".")
        if last == "weight_packed" or (last == "weight" and stored.dtype.quantized):
            weight = module + WEIGHT
            parts = {end: tensors[weight + end] for end in SUFFIXES if weight + end in tensors}
            entry = _weight(module, parts, config)
            # Columns in their own order have no g_idx, or one that is filled with -1.
            if "_g_idx" in parts and (parts["_g_idx"].values() != -1).any():
                entry = in_column_order(entry, tensors, weight + "_g_idx")
            yield StoredWeight(entry, [name, *(weight + end for end in parts)])


def _weight(module: str, parts: dict[str, Reader], config: Config) -> Entry[Reader]:
    name = module + WEIGHT
    try:
        return _joined(name, parts, _arguments(config, module))
    except KeyError as error:
        missing = re.sub("^_", "weight_", str(error.args[0]))
        raise InputError(f"{name!r} cannot be read without {missing}") from None
    except (TypeError, ValueError, AttributeError, re.error, InputError) as error:
        raise InputError(f"{name!r} does not fit its quantization_config: {error}") from None


def _arguments(config: Config, module: str) -> dict[str, Any]:
    """Return the weights' arguments of the group that names a module, its pattern or its class."""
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
    values = _codes(parts, arguments)
    dtype, strategy = values.dtype, arguments["strategy"]
    block = {
        "group": arguments.get("group_size"),
        "tensor_group": arguments.get("group_size"),
        "block": tuple(arguments.get("block_structure") or ()),
        "channel": None,
        "tensor": None,
    }[strategy]
    if "_g_idx" in parts and strategy != "group":
        raise InputError(f"it has a weight_g_idx, and the strategy {strategy}")
    grain = Granularity(0 if strategy == "channel" else None, block).resolve(values.shape)
    shape, scale = grain.scale_shape(values.shape), parts["_scale"]
    allowed = [UINT8, dtype.scale_dtype] if dtype.scale_dtype else SCALE_TYPES
    parameters = {"scale": _relabelled(scale, dtype.scale_dtype or scale.dtype, shape, allowed)}
    if dtype.has_global_scale:
        parameters["global_scale"] = _relabelled(parts["_global_scale"], FLOAT32, (), [FLOAT32])
    symmetric = arguments.get("symmetric", True)
    if dtype.is_float and not symmetric:
        if dtype is not E4M3:
            raise Unread(f"it reads zero points of integers and of {E4M3}, not of {dtype}")
        zero = _relabelled(parts["_zero_point"], parts["_zero_point"].dtype, shape, [E4M3, INT8])
        return _less_zero_points(Entry(name, values, grain, parameters), zero)
    if dtype.is_integer and symmetric:
        parameters["offset"] = Memory.of(0, INT8)
    elif dtype.is_integer:
        offset = parts["_zero_point"]
        if offset.dtype is not INT8:
            offset = _unpacked(offset, INT8, dtype.bits, (*shape, 1)[:2], down_columns=True)
        parameters["offset"] = _relabelled(offset, INT8, shape, [INT8])
    return Entry(name, values, grain, parameters)


def _less_zero_points(entry: Entry[Reader], zero: Reader) -> Entry[Reader]:
    """Return float8 codes less their zero points, exactly, as whole numbers of FLOAT8_STEP."""
    stored = entry.parameters["scale"]

    def finer(scales: NDArray) -> NDArray:
        return stored.dtype.decode(scales, scales.size).astype(np.float32) * FLOAT8_STEP

    scale = Mapped(FLOAT32, stored.shape, stored, finer)
    steps = _Steps(entry.values, zero, entry.granularity.grid(entry.values.shape))
    return Entry(entry.name, steps, entry.granularity, {"scale": scale})


class _Steps(Reader):
    def __init__(self, codes: Reader, zero: Reader, grid: Grid) -> None:
        super().__init__(INT32, codes.shape)
        self.codes, self.zero, self.grid = codes, zero, grid

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        blocks, zero = self.grid.window(start, count), self.zero
        zeros = zero.dtype.decode(zero.chunk(blocks.start, len(blocks)), len(blocks))
        own = zeros[self.grid.block_of(np.arange(start, start + count)) - blocks.start]
        differences = E4M3.decode(self.codes.chunk(start, count), count) - own
        if np.isnan(differences).any():
            raise damaged("a float8 code or zero point is NaN")
        buffer[:] = differences / FLOAT8_STEP
        return buffer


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
        raise Unread("it reads packed integers of 4 and 8 bits, not {1}-bit {0}".format(*kind))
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
