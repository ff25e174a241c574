"""Scalings: which parameters a block of codes has, and how they are chosen from its values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from qtool.types.dtype import DType


class Scaling(NamedTuple):
    """A code stands for `(code - offset) * scale`, where only integers have an offset.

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
