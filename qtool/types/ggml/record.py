"""What one of ggml's types consists of, and which values its blocks stand for.

A block has a float16 `scale` and perhaps a float16 `min`. A block of 256 values is cut into
sub-blocks, and each of those has a small number that multiplies the one, and one for the other:

    value = (scale * sub_scale) * level - min * sub_min

A block of 32 values has no such numbers: value = scale * level + min. In the *grid types* one code
stands for 4 or 8 levels, a vector of the type's grid, and the values' signs are stored apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qtool.errors import InputError
from qtool.types.dtype import DType, Scaling, Shape
from qtool.types.element import Element, NDArray
from qtool.types.ggml.packing import SIGNS_TOGETHER, BlockPacking, Blocks


class Levels(Element):
    """The code c stands for `levels[c]`."""

    widened = np.dtype(np.float32)

    def __init__(self, levels: Sequence[float]) -> None:
        self.levels, self.bits = levels, (len(levels) - 1).bit_length()
        self.lowest, self.highest = min(levels), max(levels)

    @cached_property
    def table(self) -> NDArray:
        """Return a row for each code, with what it stands for."""
        return np.array(self.levels, np.float32)[:, None]

    def decode(self, codes: NDArray) -> NDArray:
        return self.table.take(codes, axis=0).reshape(*codes.shape[:-1], -1 if codes.size else 0)


class Vectors(Levels):
    """The code c stands for vector c of a grid in grids.txt, where a digit d is `levels[d]`.

    With several `shifts`, the grid follows once for each, with that number added to its levels.
    """

    def __init__(self, grid: str, levels: Sequence[int], shifts: Sequence[int] = (0,)) -> None:
        super().__init__(levels)
        self.grid, self.shifts = grid, shifts

    @cached_property
    def digits(self) -> NDArray:
        text = Path(__file__).with_name("grids.txt").read_bytes()
        words = text.split(f"[{self.grid}]".encode())[1].partition(b"[")[0].split()
        return np.frombuffer(b"".join(words), np.uint8).reshape(len(words), -1) - ord("0")

    @cached_property
    def table(self) -> NDArray:
        vectors = np.array(self.levels, np.float32)[self.digits]
        return np.concatenate([vectors + shift for shift in self.shifts])


# These two have the order of their enums in native/ggml_layout.h. ops/ggml/blocks.py explains them.
class Kind(IntEnum):
    BYTES = 0
    CENTRED = 1
    WITH_MIN = 2
    K_WITH_MIN = 3
    THREE_BITS = 4
    SIX_BITS = 5
    UNEVEN = 6
    POWER_OF_TWO = 7
    GRID = 8


class Spill(IntEnum):
    CAPPED = 0
    INTO_MINS = 1
    INTO_LATER = 2


class Sweep(NamedTuple):
    """A search tries the numbers `first + step * k`, for each k below `tries`."""

    first: float
    step: float
    tries: int
    absolute: bool = False  # whether the magnitudes of the errors count, and not their squares


class Search(NamedTuple):
    """How a block's fields are chosen for given values.

    A value x weighs `importance * sqrt(spread * mean + x^2)`, or with no spread its importance.
    The mean is that of the squares in its block, or `by_row` in its whole row.
    """

    kind: Kind
    spread: int = 0
    by_row: bool = False
    sweep: Sweep = Sweep(0, 0, 0)
    spill: Spill = Spill.CAPPED


class GgmlType(DType):
    """Its stored data is all that a tensor needs, so `decode` gives the values themselves."""

    self_scaled = True
    element: Levels
    packing: BlockPacking

    def __init__(
        self,
        name: str,
        number: int,  # that of ggml, and of a GGUF file
        *,
        levels: Sequence[int] | Vectors,
        packing: BlockPacking,
        sub_levels: Sequence[float] = (1,),  # what the codes of sub-scales and sub-mins stand for
        search: Search | None = None,  # None if the type is only read
        fallback: GgmlType | None = None,  # llama-quantize's, for rows that blocks do not divide
    ) -> None:
        element = levels if isinstance(levels, Vectors) else Levels(levels)
        scaling = Scaling("in-block", block_size=packing.size)
        super().__init__(name, element=element, packing=packing, scaling=scaling)
        self.number, self.search, self.fallback = number, search, fallback
        self.sub_element = Levels(sub_levels)
        self.sub_block, self.sub_blocks = packing.sub_block, packing.size // packing.sub_block
        # How many neighbouring values can only be rounded as one.
        self.together = SIGNS_TOGETHER if packing.together > 1 else 1
        self.takes_importance = bool(search and search.kind not in (Kind.BYTES, Kind.POWER_OF_TWO))

    def check_rows(self, shape: Shape) -> None:
        """Refuse a shape in which blocks would run from one row into the next."""
        length = shape[-1] if shape else 1
        if length % self.group:
            ways = "int8 or int4 with --block-size"
            if length % 32 == 0:
                ways = f"a type with blocks of 32, such as q8_0 or q5_0, or {ways}"
            raise InputError(
                f"{self} needs rows of a multiple of {self.group} values, not {length}: use {ways}"
            )

    def stored_shape(self, shape: Shape) -> Shape:
        """There is a row of bytes for each row of values, as in the `gguf` package."""
        self.check_rows(shape)
        return (*shape[:-1], self.nbytes(shape[-1]))

    def count(self, nbytes: int) -> int:
        return nbytes // self.packing.length * self.group

    def decode(self, data: NDArray, count: int) -> NDArray:
        with np.errstate(invalid="ignore", over="ignore"):  # a stored scale may be infinite
            return self.values(self.packing.split(data)).reshape(-1)[:count]

    def steps(self, blocks: Blocks) -> tuple[NDArray, NDArray]:
        """Return each sub-block's `step` and `lift` in float32: value = step * level - lift."""
        step = np.ones((len(blocks.codes), 1), np.float32)
        if blocks.scale is not None:
            step = blocks.scale.astype(np.float32)
        if blocks.sub_scales is not None:
            step = step * self.sub_element.decode(blocks.sub_scales)
        if blocks.min is None:
            return step, np.zeros_like(step)
        times = -1 if blocks.sub_mins is None else self.sub_element.decode(blocks.sub_mins)
        return step, blocks.min.astype(np.float32) * times

    def values(self, blocks: Blocks) -> NDArray:
        """Return what the blocks stand for, in float32, as [block, sub-block, value]."""
        levels = self.element.decode(blocks.codes)
        if blocks.signs is not None:
            signs = blocks.signs
            if self.has_even_signs:
                signs = signs | np.bitwise_xor.reduce(np.unpackbits(signs[None], axis=0)) << 7
            levels[np.unpackbits(signs, axis=1, bitorder="little").view(bool)] *= -1
        levels = levels.reshape(-1, self.sub_blocks, self.sub_block)
        step, lift = self.steps(blocks)
        return np.asarray(step[..., None] * levels - lift[..., None])

    @property
    def has_even_signs(self) -> bool:
        """Say whether only 7 signs of 8 are stored, and the last makes the negative ones even."""
        return self.packing.field_bits.get("signs") == SIGNS_TOGETHER - 1
