"""Where the fields of a ggml block lie in its bytes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from qtool.types.element import NDArray
from qtool.types.packing import Packing

Field = Literal["codes", "scale", "min", "sub_scales", "sub_mins", "signs"]
FLOAT_FIELDS: tuple[Field, ...] = ("scale", "min")
SIGNS_TOGETHER = 8  # the values whose signs are the bits of one number, the first the lowest


class Blocks(NamedTuple):
    """The fields of some blocks, a row for each. All but `scale` and `min` are unsigned codes."""

    codes: NDArray
    scale: NDArray | None = None
    min: NDArray | None = None
    sub_scales: NDArray | None = None
    sub_mins: NDArray | None = None
    signs: NDArray | None = None


class Run(NamedTuple):
    """Some numbers of a field have `bits` bits, from `shift` up, at the same `bit` of some bytes.

    NumPy and the kernels move a block's bits a run at a time.
    """

    field: Field
    numbers: range
    bytes: range
    bit: int
    bits: int
    shift: int = 0
    times: int = 1  # a byte is first multiplied by this, modulo 256, which can only be read


class Plane(NamedTuple):
    """Neighbouring numbers lie in neighbouring bytes, `width` of them from `byte` on.

    The next ones lie above them in the same bytes until those are full, and then in the next
    `width` bytes. Each number has `bits` bits here, from its bit `shift` up.
    """

    field: Field
    byte: int
    bits: int
    width: int
    shift: int = 0
    part: range | None = None  # the numbers that it covers, if not all
    bit: int = 0  # the lowest bit that it takes of its bytes

    def runs(self, count: int) -> Iterator[Run]:
        for run, first in enumerate((self.part or range(count))[:: self.width]):
            full, above = divmod(run, 8 // self.bits)
            byte, bit = self.byte + full * self.width, self.bit + above * self.bits
            numbers, stored = range(first, first + self.width), range(byte, byte + self.width)
            yield Run(self.field, numbers, stored, bit, self.bits, self.shift)


class Packed(NamedTuple):
    """Neighbouring numbers follow each other bit by bit, from the bit `bit` of `byte` on.

    After `each` numbers, the next ones start `pitch` bytes further on.
    """

    field: Field
    byte: int
    bits: int
    each: int = 1
    pitch: int = 1
    shift: int = 0
    bit: int = 0
    shared: bool = False  # whether those `each` numbers all have the same bits

    def runs(self, count: int) -> Iterator[Run]:
        for first in range(self.each):
            numbers = range(first, count, self.each)
            start = 8 * self.byte + self.bit + (0 if self.shared else first * self.bits)
            for byte in range(start // 8, (start + self.bits + 7) // 8):
                low, high = max(start, 8 * byte), min(start + self.bits, 8 * byte + 8)
                stored = range(byte, byte + len(numbers) * self.pitch, self.pitch)
                shift = self.shift + low - start
                yield Run(self.field, numbers, stored, low % 8, high - low, shift)


class Trits(NamedTuple):
    """`width` bytes hold `digits` ternary digits each, as a fraction of 256 in base 3.

    A code is its byte after the earlier digits were multiplied out, so its own digit leads.
    """

    byte: int
    width: int
    digits: int
    first: int  # the first value that it covers
    field: Field = "codes"

    def runs(self, count: int) -> Iterator[Run]:
        stored = range(self.byte, self.byte + self.width)
        for digit in range(self.digits):
            first = self.first + digit * self.width
            yield Run(self.field, range(first, first + self.width), stored, 0, 8, times=3**digit)


class BlockPacking(Packing):
    """`size` values in `length` bytes. `scale` and `min` are the bytes of those float16 numbers.

    `sub_block` values share a sub-scale, and `together` values share a code.
    """

    def __init__(
        self,
        size: int,
        length: int,
        *places: Plane | Packed | Trits,
        scale: int | None = None,
        min: int | None = None,
        sub_block: int = 32,
        together: int = 1,
    ) -> None:
        self.size, self.length, self.places = size, length, list(places)
        self.sub_block, self.together = sub_block, together
        if scale is not None:
            self.places.append(Packed("scale", scale, bits=16))
        if min is not None:
            self.places.append(Packed("min", min, bits=16))
        self.counts: dict[Field, int] = {
            "codes": size // together,
            "scale": 1,
            "min": 1,
            "sub_scales": size // sub_block,
            "sub_mins": size // sub_block,
            "signs": size // SIGNS_TOGETHER,
        }

    @cached_property
    def runs(self) -> list[Run]:
        return [run for place in self.places for run in place.runs(self.counts[place.field])]

    @cached_property
    def field_bits(self) -> dict[Field, int]:
        """How many bits the numbers have, for each field that the blocks have."""
        found: dict[Field, int] = {}
        for run in self.runs:
            found[run.field] = max(found.get(run.field, 0), run.shift + run.bits)
        return found

    def group(self, bits: int) -> int:
        return self.size

    def nbytes(self, count: int, bits: int) -> int:
        return count // self.size * self.length

    def join(self, blocks: Blocks) -> NDArray:
        """Return the flat bytes of these blocks."""
        data = np.zeros((len(blocks.codes), self.length), np.uint8)
        for run in self.runs:
            field = getattr(blocks, run.field)
            numbers = field.view(f"u{field.itemsize}")[:, _slice(run.numbers)]
            part = numbers >> run.shift & (1 << run.bits) - 1
            data[:, _slice(run.bytes)] |= part.astype(np.uint8, copy=False) << run.bit
        return data.reshape(-1)

    def split(self, data: NDArray) -> Blocks:
        """Return the fields of flat bytes."""
        return Blocks(**{str(name): self.field(data, name) for name in self.field_bits})

    def field(self, data: NDArray, name: Field) -> NDArray:
        """Return one field of flat bytes, with a row for each block."""
        data, size = data.reshape(-1, self.length), (self.field_bits[name] + 7) // 8
        field = np.zeros((len(data), self.counts[name]), f"u{size}")
        for run in self.runs:
            if run.field == name:
                stored = data[:, _slice(run.bytes)]
                if run.times != 1:
                    stored = stored * np.uint8(run.times)
                part = stored >> run.bit & (1 << run.bits) - 1
                field[:, _slice(run.numbers)] |= part.astype(field.dtype, copy=False) << run.shift
        return field.view(f"f{size}") if name in FLOAT_FIELDS else field


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)
