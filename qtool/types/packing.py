"""Packings: how the codes of elements are laid out in bytes."""

from __future__ import annotations

import math

import numpy as np

from qtool.types.element import NDArray


class Packing:
    """Each element of `bits` bits fills whole bytes of its own."""

    def group(self, bits: int) -> int:
        """Return the fewest values that share no byte with others.

        A chunk starts at a multiple of it.
        """
        return 1

    def nbytes(self, count: int, bits: int) -> int:
        return count * ((bits + 7) // 8)

    def pack(self, codes: NDArray, bits: int) -> NDArray:
        return codes

    def unpack(self, data: NDArray, count: int, bits: int) -> NDArray:
        """Return the unsigned codes of the first `count` values."""
        return data.view(f"u{data.itemsize}")


class LowFirst(Packing):
    """Elements under a byte follow each other with no gap, the first in the lowest bits."""

    def group(self, bits: int) -> int:
        return 8 // math.gcd(bits, 8)

    def nbytes(self, count: int, bits: int) -> int:
        return (count * bits + 7) // 8

    def pack(self, codes: NDArray, bits: int) -> NDArray:
        if 8 % bits:  # elements straddle bytes, so they go bit by bit
            stream = np.unpackbits(codes[:, None], axis=1, count=bits, bitorder="little")
            return np.packbits(stream, bitorder="little")
        data = np.zeros(self.nbytes(codes.size, bits), np.uint8)
        for place in range(8 // bits):
            part = codes[place :: 8 // bits]
            data[: part.size] |= part << (place * bits)
        return data

    def unpack(self, data: NDArray, count: int, bits: int) -> NDArray:
        if 8 % bits:
            stream = np.unpackbits(data, count=count * bits, bitorder="little").reshape(-1, bits)
            return np.packbits(stream, axis=1, bitorder="little").reshape(-1)
        places = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(places, axis=-1).reshape(-1)[:count]


WHOLE, LOW_FIRST = Packing(), LowFirst()
