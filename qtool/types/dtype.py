"""A type: an element, a packing and a scaling, and what follows from the three."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from qtool.types.element import Bool, Element, Float, Integer, NDArray, PowerOfTwo
from qtool.types.packing import WHOLE, Packing

__all__ = ["DType", "NDArray", "Scaling", "Shape"]

Shape = tuple[int, ...]


class Scaling(NamedTuple):
    """Which parameters a block of codes has, and how they are chosen from its values.

    A code stands for `(code - offset) * scale`, where only integers have an offset.

    `method` names the formula in ops/calibrate.py that chooses a block's scale:

    range         the block's range over the codes' range
    power-of-two  the power of two that puts the largest value in the codes' top octave
    two-level     as `range`, but stored relative to one float32 `global_scale` for the tensor
    in-block      ggml's searches in ops/ggml/, whose results are stored among the codes
    """

    method: Literal["range", "power-of-two", "two-level", "in-block"]
    # A block format fixes these two. Otherwise they are the user's to choose.
    block_size: int | None = None
    scale_dtype: DType | None = None
    # Whether a float's quotient has 0.0 added to it before it is rounded, so that -0.0 gets code 0.
    adds_zero: bool = False

    @property
    def has_global_scale(self) -> bool:
        return self.method == "two-level"


class DType:
    """One row of the type table. Rows are unique, so they compare by identity."""

    self_scaled = False  # whether the scales lie among the codes, and not in arrays of their own

    def __init__(
        self,
        name: str,
        *,
        element: Element,
        packing: Packing = WHOLE,
        scaling: Scaling | None = None,  # None if it holds values, and never codes
        aliases: tuple[str, ...] = (),
        safetensors: str | None = None,
    ) -> None:
        self.name, self.aliases, self.safetensors = name, aliases, safetensors
        self.element, self.packing, self.scaling = element, packing, scaling
        self.bits, self.lowest, self.highest = element.bits, element.lowest, element.highest
        self.is_bool = isinstance(element, Bool)
        self.is_integer = isinstance(element, Integer)
        self.is_unsigned = self.is_integer and self.lowest == 0
        self.is_float = isinstance(element, Float | PowerOfTwo)
        self.quantized = scaling is not None
        self.is_wide_float = isinstance(element, Float) and not self.quantized
        self.block_size = scaling.block_size if scaling else None
        self.scale_dtype = scaling.scale_dtype if scaling else None
        self.has_global_scale = bool(scaling and scaling.has_global_scale)
        self.group = packing.group(self.bits)
        self.packed = self.group > 1
        self.in_numpy = hasattr(np, name)
        # The NumPy type of the stored data, which is unsigned bits where NumPy lacks the type.
        self.storage: np.dtype[Any] = np.dtype(name if self.in_numpy else f"u{-(-self.bits // 8)}")
        self.widened = self.storage if self.in_numpy else element.widened

    def __repr__(self) -> str:
        return self.name

    @property
    def as_float(self) -> Float:
        """The element of a type that has a sign, an exponent and a mantissa."""
        assert isinstance(self.element, Float)
        return self.element

    def nbytes(self, count: int) -> int:
        return self.packing.nbytes(count, self.bits)

    def count(self, nbytes: int) -> int:
        """Return the most values that so many bytes hold."""
        return 8 * nbytes // self.bits

    def length(self, count: int) -> int:
        """Return how many items of `storage` hold `count` values."""
        return self.nbytes(count) if self.packed else count

    def check_rows(self, shape: Shape) -> None:
        """Refuse a shape that this type cannot have. Most types can have any."""

    def stored_shape(self, shape: Shape) -> Shape:
        """Return the shape of the stored data. Packed values are flat bytes."""
        return (self.nbytes(math.prod(shape)),) if self.packed else shape

    def decode(self, data: NDArray, count: int) -> NDArray:
        """Return the `count` values in flat stored `data`, exactly, as `widened`."""
        return self.element.decode(self.packing.unpack(data, count, self.bits))

    def encode(self, values: NDArray) -> NDArray:
        """Return flat stored data for `values`, each of which this type holds exactly."""
        codes = self.element.encode(values.reshape(-1))
        return self.packing.pack(codes, self.bits).view(self.storage)

    def repack(self, items: NDArray) -> NDArray:
        """Pack codes that lie one to a byte, as ml_dtypes keeps packed types."""
        return self.packing.pack(items.view(np.uint8) & (1 << self.bits) - 1, self.bits)
