"""One of ggml's types as both fast devices take it: `GgmlType` of native/ggml_layout.h."""

from __future__ import annotations

import struct
from functools import cache

import numpy as np

from qtool.errors import DeviceError
from qtool.ops.ggml.blocks import WEIGHTED_SWEEP
from qtool.ops.ggml.grids import halves
from qtool.types import ggml
from qtool.types.dtype import NDArray
from qtool.types.ggml.packing import Field
from qtool.types.ggml.record import GgmlType, Kind, Levels, Search, Vectors

# The kernels take much of a type as data, but their searches and their arrays have constants of
# these types. A new one joins them once tests/kernel_cases.py holds it equal to cpu-ref.
# fmt: off
WRITTEN_FOR = {
    ggml.Q8_0, ggml.Q4_0, ggml.Q4_1, ggml.Q5_0, ggml.Q5_1, ggml.IQ4_NL, ggml.MXFP4,
    ggml.Q2_K, ggml.Q3_K, ggml.Q4_K, ggml.Q5_K, ggml.Q6_K, ggml.IQ4_XS,
    ggml.IQ2_XXS, ggml.IQ2_XS, ggml.IQ2_S, ggml.IQ3_XXS, ggml.IQ3_S,
    ggml.IQ1_S, ggml.IQ1_M, ggml.TQ1_0, ggml.TQ2_0, ggml.Q1_0, ggml.Q2_0, ggml.NVFP4,
    ggml.Q8_1, ggml.Q8_K,
}
# Where each field starts among the numbers of a `Block`.
FIRST_NUMBER: dict[Field, int] = {
    "codes": 0, "sub_scales": 256, "sub_mins": 272, "signs": 288, "scale": 320, "min": 321,
}
# fmt: on
EVENLY_SPACED, SIXTEEN_LEVELS, IN_TABLE = range(3)
MOST_RUNS = 32


@cache
def ggml_type(dtype: GgmlType) -> NDArray:
    """Return the structure's bytes, or refuse a type that the kernels were not written for."""
    if dtype not in WRITTEN_FOR:
        raise DeviceError(f"this device has no kernel for ggml's {dtype}: use --device cpu-ref")
    packing, search = dtype.packing, dtype.search or Search(Kind.BYTES)
    element, sub_element, bits = dtype.element, dtype.sub_element, packing.field_bits
    integers = [packing.size, packing.length, packing.sub_block, packing.together]
    integers += [bits.get("scale", 0), bits.get("min", 0)]
    integers += [bits.get("sub_scales", 0), bits.get("signs", 0)]
    integers += [len(element.table) - 1, len(sub_element.table) - 1]
    integers += [_spacing(element), _spacing(sub_element)]
    integers += [int(element.levels[0]), int(sub_element.levels[0])]
    integers += [search.kind, search.spread, search.by_row, search.spill]
    sweeps = (*search.sweep, *WEIGHTED_SWEEP)
    parts = [
        np.frombuffer(struct.pack("18i 2f2i 2f2i i", *integers, *sweeps, len(packing.runs)), "i4"),
        _runs(dtype),
        np.resize(np.array(element.levels, np.float32), 16),
        np.resize(sub_element.table, 256),
        np.pad(element.table.astype(np.int8), [(0, 0), (0, -packing.together % 4)]),
    ]
    if isinstance(element, Vectors) and dtype.search:
        parts.append(halves(element).astype(np.int32))
    return np.concatenate([part.reshape(-1).view(np.int32) for part in parts])


def _is_signed(element: Levels) -> bool:
    return element.levels == ggml.Q8_0.element.levels


def _spacing(element: Levels) -> int:
    levels = element.levels
    if _is_signed(element) or (isinstance(levels, range) and levels.step == 1):
        return EVENLY_SPACED
    return SIXTEEN_LEVELS if len(element.table) <= 16 else IN_TABLE


def _runs(dtype: GgmlType) -> NDArray:
    signed = {"codes": _is_signed(dtype.element), "sub_scales": _is_signed(dtype.sub_element)}
    rows = np.zeros((MOST_RUNS, 9), np.int32)
    for index, run in enumerate(dtype.packing.runs):
        numbers = FIRST_NUMBER[run.field] + run.numbers.start, run.numbers.step, len(run.numbers)
        mask = -1 if signed.get(run.field) else (1 << run.bits) - 1
        rows[index] = *numbers, run.bytes.start, run.bytes.step, run.bit, mask, run.shift, run.times
    return rows
