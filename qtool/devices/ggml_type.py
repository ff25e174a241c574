"""One of ggml's types as both fast devices take it: `GgmlType` of native/ggml_layout.h."""

from __future__ import annotations

import struct
from functools import cache
from typing import get_args

import numpy as np

from qtool.ops.ggml.blocks import CHOOSERS, METHODS, WEIGHTED_SWEEP, Spill
from qtool.types.dtype import NDArray
from qtool.types.ggml import GgmlType

# These two are in the order of the header's enums.
KINDS, SPILLS = list(CHOOSERS), get_args(Spill)
FIRST_NUMBER = {"codes": 0, "sub_scales": 256, "sub_mins": 272}  # of each field, in a `Block`
MOST_PLANES = 8


@cache
def ggml_type(dtype: GgmlType) -> NDArray:
    """The structure's bytes."""
    packing, method = dtype.packing, METHODS[dtype]
    elements = dtype.element, dtype.sub_element
    integers = [packing.size, packing.length, dtype.sub_block]
    integers += [packing.floats["scale"], packing.floats.get("min", 0)]
    integers += [len(element.levels) - 1 for element in elements]
    integers += [element.levels[0] for element in elements]
    integers += [KINDS.index(method.kind), method.spread, method.by_row, SPILLS.index(method.spill)]
    planes = np.zeros((MOST_PLANES, 7), np.int32)
    for row, plane in zip(planes, packing.planes, strict=False):
        part = plane.part or range(packing.size if plane.field == "codes" else dtype.sub_blocks)
        first = FIRST_NUMBER[plane.field] + part.start
        row[:] = first, len(part), plane.byte, plane.bit, plane.bits, plane.width, plane.shift
    head = struct.pack(
        "13i 2f2i 2f2i i", *integers, *method.sweep, *WEIGHTED_SWEEP, len(packing.planes)
    )
    return np.frombuffer(head + planes.tobytes(), np.int32)
