"""ggml's types, whose blocks hold their own scales beside their codes.

A block has a float16 `scale` and perhaps a float16 `min`. A block of 256 values is cut into
sub-blocks, and each of those has a small integer that multiplies the one, and one for the other:

    value = (scale * sub_scale) * level - min * sub_min

A block of 32 values has no such integers: value = scale * level + min.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from qtool.errors import InputError
from qtool.types.dtype import DType, Shape
from qtool.types.element import Element, NDArray
from qtool.types.packing import Packing
from qtool.types.scaling import Scaling


class Levels(Element):
    """The code c stands for the integer `levels[c]`."""

    widened = np.dtype(np.float32)

    def __init__(self, levels: Sequence[int]) -> None:
        self.levels, self.bits = levels, (len(levels) - 1).bit_length()
        self.lowest, self.highest = min(levels), max(levels)

    def decode(self, codes: NDArray) -> NDArray:
        return np.array(self.levels, np.float32).take(codes)


class Blocks(NamedTuple):
    """The fields of some blocks, a row for each. All but the two floats are unsigned codes."""

    codes: NDArray
    scale: NDArray
    min: NDArray | None = None
    sub_scales: NDArray | None = None
    sub_mins: NDArray | None = None


class Plane(NamedTuple):
    """Where `bits` bits of each number in a field lie, from the number's bit `shift` up.

    Neighbouring numbers go to the `width` bytes from `byte` on. The next ones go above them in the
    same bytes until those are full, and then to the next `width` bytes.
    """

    field: Literal["codes", "sub_scales", "sub_mins"]
    byte: int
    bits: int
    width: int
    shift: int = 0
    part: range | None = None  # the numbers that it covers, if not all
    bit: int = 0  # the lowest bit that it takes of its bytes

    def places(self, count: int) -> list[tuple[slice, slice, int]]:
        """Each run of `width` numbers, with its bytes and its lowest bit in them."""
        found = []
        for run, first in enumerate((self.part or range(count))[:: self.width]):
            full, above = divmod(run, 8 // self.bits)
            byte = self.byte + full * self.width
            numbers, stored = slice(first, first + self.width), slice(byte, byte + self.width)
            found.append((numbers, stored, self.bit + above * self.bits))
        return found


class BlockPacking(Packing):
    """`size` values in `length` bytes. `scale` and `min` are the bytes at which those begin."""

    def __init__(
        self, size: int, length: int, *planes: Plane, scale: int, min: int | None = None
    ) -> None:
        self.size, self.length, self.planes = size, length, planes
        self.floats = {"scale": scale} if min is None else {"scale": scale, "min": min}

    def group(self, bits: int) -> int:
        return self.size

    def nbytes(self, count: int, bits: int) -> int:
        return count // self.size * self.length

    def join(self, blocks: Blocks) -> NDArray:
        """The flat bytes of these blocks."""
        data = np.zeros((len(blocks.codes), self.length), np.uint8)
        for name, byte in self.floats.items():
            data[:, byte : byte + 2] = getattr(blocks, name).astype("<f2").view(np.uint8)
        for plane in self.planes:
            field = getattr(blocks, plane.field).astype(np.uint8)
            for numbers, stored, bit in plane.places(field.shape[1]):
                data[:, stored] |= (field[:, numbers] >> plane.shift & (1 << plane.bits) - 1) << bit
        return data.reshape(-1)

    def split(self, data: NDArray, sub_blocks: int) -> Blocks:
        """The fields of flat bytes."""
        data = data.reshape(-1, self.length)
        fields = {
            name: data[:, byte : byte + 2].copy().view("<f2") for name, byte in self.floats.items()
        }
        for plane in self.planes:
            count = self.size if plane.field == "codes" else sub_blocks
            field = fields.setdefault(plane.field, np.zeros((len(data), count), np.uint8))
            for numbers, stored, bit in plane.places(count):
                field[:, numbers] |= (data[:, stored] >> bit & (1 << plane.bits) - 1) << plane.shift
        return Blocks(**fields)


class GgmlType(DType):
    """Its stored data is all that a tensor needs, so `decode` gives the values themselves."""

    self_scaled = True
    element: Levels
    packing: BlockPacking

    def __init__(
        self,
        name: str,
        *,
        levels: Sequence[int],
        packing: BlockPacking,
        sub_block: int = 32,  # how many values share a sub-scale
        sub_levels: Sequence[int] = (1,),  # what the codes of sub-scales and sub-mins stand for
    ) -> None:
        scaling = Scaling("in-block", block_size=packing.size)
        super().__init__(name, element=Levels(levels), packing=packing, scaling=scaling)
        self.sub_block, self.sub_element = sub_block, Levels(sub_levels)
        self.sub_blocks = packing.size // sub_block

    def check_rows(self, shape: Shape) -> None:
        """Refuse a shape in which blocks would run from one row into the next."""
        if not shape or shape[-1] % self.group:
            length = shape[-1] if shape else 1
            smaller = "a type with blocks of 32, such as q8_0 or q5_0, or " * (length % 32 == 0)
            raise InputError(
                f"{self} needs rows of a multiple of {self.group} values, not {length}: "
                f"use {smaller}int8 or int4 with --block-size"
            )

    def stored_shape(self, shape: Shape) -> Shape:
        """A row of bytes for each row of values, as the `gguf` package keeps them."""
        self.check_rows(shape)
        return (*shape[:-1], self.nbytes(shape[-1]))

    def count(self, nbytes: int) -> int:
        return nbytes // self.packing.length * self.group

    def decode(self, data: NDArray, count: int) -> NDArray:
        with np.errstate(invalid="ignore"):  # a stored scale may be infinite
            return self.values(self.packing.split(data, self.sub_blocks)).reshape(-1)[:count]

    def steps(self, blocks: Blocks) -> tuple[NDArray, NDArray]:
        """Each sub-block's `scale` and `lift` in float32, where value = scale * level - lift."""
        scale = blocks.scale.astype(np.float32)
        if blocks.sub_scales is not None:
            scale = scale * self.sub_element.decode(blocks.sub_scales)
        if blocks.min is None:
            return scale, np.zeros_like(scale)
        times = -1 if blocks.sub_mins is None else self.sub_element.decode(blocks.sub_mins)
        return scale, blocks.min.astype(np.float32) * times

    def values(self, blocks: Blocks) -> NDArray:
        """What the blocks stand for, in float32, as [block, sub-block, value]."""
        levels = self.element.decode(blocks.codes).reshape(-1, self.sub_blocks, self.sub_block)
        scale, lift = self.steps(blocks)
        return np.asarray(scale[..., None] * levels - lift[..., None])


_INT8 = [*range(128), *range(-128, 0)]  # two's complement
_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Sixteen numbers of six bits in twelve bytes. The first four of each kind lie whole, and the spare
# bits above them hold the tops of the last four.
_SIX_BITS = (
    Plane("sub_scales", byte=4, bits=6, width=4, part=range(4)),
    Plane("sub_mins", byte=8, bits=6, width=4, part=range(4)),
    Plane("sub_scales", byte=4, bit=6, bits=2, width=4, shift=4, part=range(4, 8)),
    Plane("sub_mins", byte=8, bit=6, bits=2, width=4, shift=4, part=range(4, 8)),
    Plane("sub_scales", byte=12, bits=4, width=4, part=range(4, 8)),
    Plane("sub_mins", byte=12, bit=4, bits=4, width=4, part=range(4, 8)),
)

# fmt: off
Q8_0 = GgmlType("q8_0", levels=_INT8, packing=BlockPacking(
    32, 34, Plane("codes", byte=2, bits=8, width=32), scale=0))
Q4_0 = GgmlType("q4_0", levels=range(-8, 8), packing=BlockPacking(
    32, 18, Plane("codes", byte=2, bits=4, width=16), scale=0))
Q4_1 = GgmlType("q4_1", levels=range(16), packing=BlockPacking(
    32, 20, Plane("codes", byte=4, bits=4, width=16), scale=0, min=2))
Q5_0 = GgmlType("q5_0", levels=range(-16, 16), packing=BlockPacking(
    32, 22,
    Plane("codes", byte=2, bits=1, width=1, shift=4),
    Plane("codes", byte=6, bits=4, width=16),
    scale=0))
Q5_1 = GgmlType("q5_1", levels=range(32), packing=BlockPacking(
    32, 24,
    Plane("codes", byte=4, bits=1, width=1, shift=4),
    Plane("codes", byte=8, bits=4, width=16),
    scale=0, min=2))
Q2_K = GgmlType("q2_k", levels=range(4), sub_block=16, sub_levels=range(16), packing=BlockPacking(
    256, 84,
    Plane("sub_scales", byte=0, bits=4, width=16),
    Plane("sub_mins", byte=0, bit=4, bits=4, width=16),
    Plane("codes", byte=16, bits=2, width=32),
    scale=80, min=82))
Q3_K = GgmlType(
    "q3_k", levels=range(-4, 4), sub_block=16, sub_levels=range(-32, 32), packing=BlockPacking(
    256, 110,
    Plane("codes", byte=0, bits=1, width=32, shift=2),
    Plane("codes", byte=32, bits=2, width=32),
    Plane("sub_scales", byte=96, bits=4, width=8),
    Plane("sub_scales", byte=104, bits=2, width=4, shift=4),
    scale=108))
Q4_K = GgmlType("q4_k", levels=range(16), sub_levels=range(64), packing=BlockPacking(
    256, 144, *_SIX_BITS, Plane("codes", byte=16, bits=4, width=32), scale=0, min=2))
Q5_K = GgmlType("q5_k", levels=range(32), sub_levels=range(64), packing=BlockPacking(
    256, 176,
    *_SIX_BITS,
    Plane("codes", byte=16, bits=1, width=32, shift=4),
    Plane("codes", byte=48, bits=4, width=32),
    scale=0, min=2))
Q6_K = GgmlType("q6_k", levels=range(-32, 32), sub_block=16, sub_levels=_INT8, packing=BlockPacking(
    256, 210,
    Plane("codes", byte=0, bits=4, width=64),
    Plane("codes", byte=128, bits=2, width=32, shift=4),
    Plane("sub_scales", byte=192, bits=8, width=16),
    scale=208))
IQ4_NL = GgmlType("iq4_nl", levels=_UNEVEN, packing=Q4_0.packing)
IQ4_XS = GgmlType("iq4_xs", levels=_UNEVEN, sub_levels=range(-32, 32), packing=BlockPacking(
    256, 136,
    Plane("sub_scales", byte=2, bits=2, width=1, shift=4),
    Plane("sub_scales", byte=4, bits=4, width=1),
    Plane("codes", byte=8, bits=4, width=16),
    scale=0))
# fmt: on

GGML_TYPES = [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS]
