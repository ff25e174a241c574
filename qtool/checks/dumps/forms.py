"""The forms in which a chip may store every layer, as `--dumps` names them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from qtool.errors import InputError
from qtool.graph.model import Value
from qtool.types.dtype import NDArray, Shape

NHWC, NCHW, BRICKS = "nhwc", "nchw", "nhcwb16"
BRICK = 16  # channels
WORDS = (NCHW, NHWC, BRICKS, "channels=N", "bytes=N", "unsigned", "first")
# Signed codes are made unsigned in one of two ways: -1 becomes 255, or it becomes 127.
SAME_BITS, MOVED_UP = "the same bits", "moved up"
MOST_PADDING = 1 << 16


class Layout(NamedTuple):
    """Where the values of a tensor of this shape lie. Only images have an order."""

    shape: Shape
    order: str = NHWC
    channels: int = 0  # the length of the last axis with its padding; 0 if it has none

    @property
    def size(self) -> int:
        return math.prod(self._padded_shape)

    def arranged(self, values: NDArray, fill: int = 0) -> NDArray:
        """Return the values in the order in which they are stored, with `fill` as padding."""
        padded = values.reshape(self.shape)
        if self.channels:
            padded = np.full(self._padded_shape, fill, values.dtype)
            padded[..., : self.shape[-1]] = values.reshape(self.shape)
        if self.order == BRICKS:
            padded = padded.reshape(*self.shape[:3], -1, BRICK).swapaxes(2, 3)
        return (padded.transpose(0, 3, 1, 2) if self.order == NCHW else padded).reshape(-1)

    def restored(self, stored: NDArray) -> NDArray:
        """Undo `arranged`, and return the values flat."""
        padded = stored.reshape(self._padded_shape)
        if self.order != NHWC:
            n, height, width, channels = self._padded_shape
            if self.order == NCHW:
                padded = stored.reshape(n, channels, height, width).transpose(0, 2, 3, 1)
            else:
                bricks = stored.reshape(n, height, -1, width, BRICK)
                padded = bricks.swapaxes(2, 3).reshape(self._padded_shape)
        return (padded[..., : self.shape[-1]] if self.channels else padded).reshape(-1)

    @property
    def _padded_shape(self) -> Shape:
        return (*self.shape[:-1], self.channels) if self.channels else self.shape


class Form(NamedTuple):
    """How a chip stores every layer. The default is the model's own form."""

    order: str = ""  # empty for the order that the model's file has
    channels: int = 1  # the last axis is padded to a multiple of this
    bytes: int = 1  # and the whole tensor to a multiple of so many bytes
    unsigned: str | None = None  # SAME_BITS or MOVED_UP
    first: bool = False  # whether a dump may stop early

    def __str__(self) -> str:
        """Return the value of `--dumps` that states it."""
        words = {
            self.order: self.order,
            f"channels={self.channels}": self.channels > 1,
            f"bytes={self.bytes}": self.bytes > 1,
            "unsigned": self.unsigned,
            "first": self.first,
        }
        return ",".join(word for word, applies in words.items() if applies)

    def order_of(self, value: Value) -> str:
        return self.order or (NCHW if value.stored else NHWC)

    def layouts(self, value: Value) -> list[Layout]:
        """Return the layout of such a tensor, and then what a chip may keep to instead.

        Chips leave some tensors without padding or bricks, such as the model's output.
        """
        order, shape = self.order_of(value), value.shape
        multiple = math.lcm(self.channels, BRICK if order == BRICKS else 1)
        unbricked = NHWC if order == BRICKS else order
        return list(dict.fromkeys([_layout(shape, order, multiple), _layout(shape, unbricked, 1)]))


def parse_form(texts: Iterable[str]) -> Form | None:
    fields: dict[str, Any] = {}
    for word in (word.strip().lower() for text in texts for word in text.split(",")):
        padding = re.fullmatch(r"(channels|bytes)=(\d+)", word)
        if padding and 0 < int(padding[2]) <= MOST_PADDING:
            field: tuple[str, Any] = padding[1], int(padding[2])
        elif word in (NHWC, NCHW, BRICKS):
            field = "order", word
        elif word in ("unsigned", "first"):
            field = word, SAME_BITS if word == "unsigned" else True
        else:
            raise InputError(
                f"--dumps takes {', '.join(WORDS)}, with N from 1 to {MOST_PADDING:,}; not {word!r}"
            )
        if fields.setdefault(*field) != field[1]:
            raise InputError(f"--dumps gives the {field[0]} twice: keep one")
    return Form(**fields) if fields else None


def usual_forms(is_channels_first: bool) -> list[Form]:
    """Return the forms that are tried without `--dumps`, the simplest first."""
    forms = [
        Form(order, channels, nbytes, unsigned, first)
        for first, unsigned in product((False, True), (None, SAME_BITS, MOVED_UP))
        for order in ("", NHWC if is_channels_first else NCHW, BRICKS)
        for nbytes in ((1,) if first else (1, 16, 32, 64, 8, 4, 128, 256, 512, 1024, 4096))
        for channels in ((1,) if order == BRICKS else (1, 16, 8, 4, 32, 64))
    ]
    return sorted(forms, key=lambda form: str(form).count(",") + bool(str(form)))


def _layout(shape: Shape, order: str, multiple: int) -> Layout:
    """Return a layout in its simplest terms, so that layouts that store alike are equal."""
    channels = shape[-1] + -shape[-1] % multiple if shape else 0
    moves = len(shape) == 4 and (
        (order == NCHW and channels > 1 and shape[1] * shape[2] > 1)
        or (order == BRICKS and channels > BRICK and shape[2] > 1)
    )
    return Layout(
        shape, order if moves else NHWC, channels if shape and channels > shape[-1] else 0
    )
