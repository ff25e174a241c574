"""Experts that are stored as one 3-d tensor, seen as a linear layer each; and the way back.

`experts.down_proj` holds a matrix for each expert, and `experts.gate_up_proj` two: gate, then up.
Llama 4 stores them turned, as K x N, so there a run of a weight's rows is a band of columns.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qtool import formats
from qtool.arrays import Entry, Header, Reader, Shifted, Writer
from qtool.errors import InputError
from qtool.formats.base import Input, Output, Writers
from qtool.models.targets.plain import PlainModel
from qtool.types.dtype import NDArray, Shape

BAND_VALUES = 1 << 21  # turned at a time
PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_WEIGHT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class PlaceInStack(NamedTuple):
    """Where an N x K weight lies, transposed, in its stack of experts."""

    shape: Shape
    corner: int  # the index of its first value
    stride: int  # from one of its columns to the next

    def bands(self, start: int, count: int) -> Iterator[tuple[range, slice, slice]]:
        """The bands of rows that a chunk touches, each with its part and that part of the chunk."""
        rows, width = self.shape
        height = max(1, BAND_VALUES // width)
        for top in range(start // width // height * height, rows, height):
            band = range(top, min(top + height, rows))
            first, stop = max(start, top * width), min(start + count, band.stop * width)
            if first >= stop:
                return
            inside = slice(first - top * width, stop - top * width)
            yield band, inside, slice(first - start, stop - start)

    def column_starts(self, band: range) -> range:
        first = self.corner + band.start
        return range(first, first + self.shape[1] * self.stride, self.stride)


def split_experts(source: Input, turned: bool) -> dict[str, str]:
    """Replace each stack in `source.entries` by its weights. Returns the stack of each of them."""
    entries: dict[str, Entry[Reader]] = {}
    origins = {}
    # The threads work through one weight together, so they share the last few bands.
    bands = _Bands()
    for name, entry in source.entries.items():
        stack, found = entry.values, _STACK.fullmatch(name)
        if not (found and len(stack.shape) == 3 and stack.dtype.is_wide_float and stack.size):
            entries[name] = entry
            continue
        for weight, place in _places(found[1], found[2], stack.shape, turned):
            view = (
                _TurnedReader(stack, place, bands)
                if turned
                else Shifted(stack, place.shape, place.corner)
            )
            entries[weight], origins[weight] = Entry(weight, view), name
    source.entries = entries
    return origins


def _places(
    parent: str, kind: str, shape: Shape, turned: bool
) -> Iterator[tuple[str, PlaceInStack]]:
    experts, rows, columns = shape
    outputs, width = (columns, rows) if turned else (rows, columns)
    outputs //= len(PROJECTIONS[kind])
    for expert in range(experts):
        for index, projection in enumerate(PROJECTIONS[kind]):
            corner = expert * rows * columns + index * outputs * (1 if turned else width)
            yield (
                f"{parent}.{expert}.{projection}.weight",
                PlaceInStack((outputs, width), corner, columns),
            )


class _Bands:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cached = lru_cache(maxsize=3)(self._turned)

    def get(self, stack: Reader, place: PlaceInStack, band: range) -> NDArray:
        with self._lock:
            return self._cached(stack, place, band)

    @staticmethod
    def _turned(stack: Reader, place: PlaceInStack, band: range) -> NDArray:
        columns = [stack.chunk(start, len(band)) for start in place.column_starts(band)]
        return np.array(columns).T.ravel()


class _TurnedReader(Reader):
    def __init__(self, stack: Reader, place: PlaceInStack, bands: _Bands) -> None:
        super().__init__(stack.dtype, place.shape)
        self.stack, self.place, self.bands = stack, place, bands

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        for band, inside, part in self.place.bands(start, count):
            buffer[part] = self.bands.get(self.stack, self.place, band)[inside]
        return buffer


class _TurnedWriter(Writer):
    """Writes a weight transposed into its stack. It holds a band of rows until that is complete."""

    def __init__(self, stack: Writer, place: PlaceInStack) -> None:
        super().__init__(stack.dtype, place.shape)
        self.stack, self.place = stack, place
        self._partial: dict[range, tuple[NDArray, int]] = {}
        self._lock = threading.Lock()

    def write(self, start: int, data: NDArray) -> None:
        for band, inside, part in self.place.bands(start, data.size):
            size = len(band) * self.shape[1]
            with self._lock:
                held, missing = self._partial.pop(band, None) or (np.empty(size, data.dtype), size)
                held[inside] = data[part]
                if missing := missing - (part.stop - part.start):
                    self._partial[band] = held, missing
                    continue
            columns = np.ascontiguousarray(held.reshape(len(band), -1).T)
            for first, column in zip(self.place.column_starts(band), columns, strict=True):
                self.stack.write(first, column)


class RestackedModel(PlainModel):
    """A dequantized Llama 4. Without a quantization config, transformers wants its stacks back."""

    def __init__(self, source: Input) -> None:
        super().__init__(source)
        self._places: dict[str, tuple[str, PlaceInStack]] = {}

    def arrange(self, output: Output) -> Output:
        output = super().arrange(output)
        in_folder = formats.is_folder(output.target, output.source)
        if not (in_folder and self._converts_weights(output)):
            return output
        if any(entry.quantized for entry in output.entries):
            return output
        entries, origins = {entry.name: entry for entry in output.entries}, dict(output.origins)
        sets: dict[tuple[str, str], list[Entry[Header]]] = {}
        for entry in output.entries:
            if found := _WEIGHT.fullmatch(entry.name):
                kind = "down_proj" if found[3] == "down" else "gate_up_proj"
                sets.setdefault((found[1], kind), []).append(entry)
        for (parent, kind), weights in sets.items():
            first, name, each = weights[0], f"{parent}.{kind}", len(PROJECTIONS[kind])
            shape = (len(weights) // each, first.values.shape[-1], first.values.shape[0] * each)
            places = dict(_places(parent, kind, shape, turned=True))
            wanted = {key: (first.values.dtype, place.shape) for key, place in places.items()}
            if wanted != {e.name: (e.values.dtype, e.values.shape) for e in weights}:
                raise InputError(
                    f"the experts of {parent!r} are not a full set of one type and shape"
                )
            for weight, place in places.items():
                self._places[weight] = name, place
                del entries[weight]
            entries[name] = Entry(name, Header(first.values.dtype, shape))
            origins[name] = origins.get(first.name, first.name)
        return output._replace(entries=list(entries.values()), origins=origins)

    def writer(self, entry: Entry[Header], stored: Writers) -> Entry[Writer] | None:
        if entry.name not in self._places:
            return super().writer(entry, stored)
        stack, place = self._places[entry.name]
        return Entry(entry.name, _TurnedWriter(stored[stack].values, place))
