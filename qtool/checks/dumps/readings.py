"""Reads a dump, as a chip stored it, as the codes of a tensor in the graph's own order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qtool.arrays import Reader
from qtool.checks.dumps.forms import MOVED_UP, Form, Layout
from qtool.checks.spans import read_span
from qtool.graph.model import Value
from qtool.types import table as dtypes
from qtool.types.dtype import DType, NDArray
from qtool.types.table import FLOAT16, FLOAT32, FLOAT64, INT16, INT32, INT64

WIDER = (FLOAT32, INT32, INT16, FLOAT16, FLOAT64, INT64)  # what else raw bytes may hold
OFF_GRID = 0.4  # of a step: a real value that lies further from every code's names none


class Stored(NamedTuple):
    """A dump as its file has it."""

    label: str
    parts: Sequence[Reader]  # one for all examples, or one for each
    is_bytes: bool = False  # whether its type is only a guess
    is_decimal: bool = False


class Way(NamedTuple):
    """One way to read a dump. Ways that are equal give the same codes."""

    layout: Layout
    element: DType | None  # what its bytes hold; None if it is taken in its own type
    stride: int  # items from one example to the next
    is_real: bool
    unsigned: str | None


class Reading(Reader):
    """A dump's codes for all examples. Where it has only the first values, the rest are 0."""

    def __init__(self, stored: Stored, value: Value, examples: int, way: Way) -> None:
        self.stored, self.value, self.examples, self.way = stored, value, examples, way
        self.length = min(way.stride, way.layout.size)
        self._latest = -1, np.zeros(0)  # an example, and its codes
        dtype = way.element or dtypes.parse(
            np.result_type(*(p.dtype.widened for p in stored.parts))
        )
        super().__init__(INT64 if way.is_real or way.unsigned else dtype, (examples * value.size,))

    @cached_property
    def known(self) -> NDArray | None:
        """Which values of an example were dumped; None if all were."""
        if self.length == self.way.layout.size:
            return None
        mask = self.way.layout.restored(np.arange(self.way.layout.size) < self.length)
        return None if mask.all() else mask

    @property
    def is_printed(self) -> bool:
        """Whether it is decimal text of a tensor of floats, which may lack their last digits."""
        return self.stored.is_decimal and self.value.dtype.is_float and self.dtype.is_float

    @property
    def count(self) -> int:
        """How many values of the tensor it has, over all examples."""
        return self.size if self.known is None else self.examples * int(self.known.sum())

    def codes(self, example: int) -> NDArray:
        """Return one example's codes in the order of the dump, padding included."""
        items, value = self._items(example), self.value
        if self.way.is_real:
            items = np.rint(np.nan_to_num(self._steps(items)).clip(-(2**40), 2**40)) + value.offset
        elif self.way.unsigned:
            whole, items = 1 << value.dtype.bits, items.astype(np.int64)
            if self.way.unsigned == MOVED_UP:
                items = np.where(items < 0, items + whole, items) - whole // 2
            else:
                items = np.where((items >= whole // 2) & (items < whole), items - whole, items)
        return items.astype(self.dtype.storage, copy=False)

    def example(self, index: int) -> NDArray:
        """Return one example's codes in the graph's order, flat."""
        return self._in_order(self.codes(index))

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        size, done = self.value.size, 0
        while done < count:
            example, first = divmod(start + done, size)
            if (latest := self._latest)[0] != example:
                latest = self._latest = example, self.example(example)
            part = latest[1][first : first + count - done]
            buffer[done : done + part.size] = part
            done += part.size
        return buffer

    def release(self) -> None:
        """Let go of the example that was kept for the next read."""
        self._latest = -1, np.zeros(0)

    @cached_property
    def is_off_grid(self) -> bool:
        """Whether its real values lie between those of the codes."""
        steps = self._steps(self._sample()) if self.way.is_real else np.zeros(1)
        return not (np.abs(steps - np.rint(steps)) < OFF_GRID).all()

    def is_plausible(self) -> bool:
        """Tell whether the dump can hold this kind of number, by the values that it then has."""
        dtype, way, value = self.value.dtype, self.way, self.value
        if way.element is dtype or not (
            way.is_real or way.element or self.stored.parts[0].dtype.is_float
        ):
            return True
        sample = self._sample()
        if way.is_real and way.element:
            steps = np.abs(self._steps(sample))
            return bool(((steps == 0) | (steps > 1e-6) & (steps < 4 << dtype.bits)).all())
        if way.is_real:
            return self.stored.parts[0].dtype.is_float or not self.is_off_grid
        if way.element and dtype.is_integer:
            if way.element.bits > 2 * dtype.bits:  # there is room for codes that were not clamped
                return bool((np.abs(sample.astype(np.float64)) < 16 << dtype.bits).all())
            return bool(sample.min() >= dtype.lowest and sample.max() < 1 << dtype.bits)
        return not _has_real_values(value) or bool((sample == np.rint(sample)).all())

    def _items(self, example: int) -> NDArray:
        parts, element = self.stored.parts, self.way.element
        part, start = (
            (parts[example], 0) if len(parts) > 1 else (parts[0], example * self.way.stride)
        )
        if element is None:
            return read_span(part, range(start, start + self.length))
        first, stop = (part.dtype.count(element.nbytes(n)) for n in (start, start + self.length))
        return part.chunk(first, stop - first).view(element.storage)

    def _in_order(self, stored: NDArray) -> NDArray:
        missing = self.way.layout.size - stored.size
        return self.way.layout.restored(np.pad(stored, (0, missing)) if missing else stored)

    def _sample(self) -> NDArray:
        values = self._in_order(self._items(0))
        return (values if self.known is None else values[self.known])[: 1 << 14]

    def _steps(self, real: NDArray) -> NDArray:
        with np.errstate(all="ignore"):
            return np.asarray(real.astype(np.float64) / float(self.value.scale))


def ways_for(
    stored: Stored, value: Value, examples: int, form: Form, is_input: bool
) -> Iterator[Way]:
    """Yield the ways to read a dump that its size allows under this form."""
    if len(stored.parts) not in (1, examples) or not value.size:
        return
    layouts = form.layouts(value)
    if is_input:  # it may be dumped before it is put into the chip's form
        layouts = list(dict.fromkeys([*layouts, *Form().layouts(value)]))
    own = stored.parts[0].dtype
    for element in _elements(stored, value):
        dtype = element or own
        nbytes = value.dtype.storage.itemsize if stored.is_decimal else dtype.storage.itemsize
        sizes = {element.count(p.nbytes) if element else p.size for p in stored.parts}
        if len(sizes) > 1 or (element and stored.parts[0].nbytes % element.storage.itemsize):
            continue
        copies = examples // len(stored.parts)
        kinds = [False] if not (element and dtype.is_float and value.dtype.is_integer) else []
        if _has_real_values(value) and (dtype.is_float or stored.is_decimal):
            kinds.append(True)
        for layout in layouts:
            stride = _stride(
                min(sizes), copies, layout.size, max(1, form.bytes // nbytes), form.first
            )
            for is_real in kinds if stride else ():
                yield Way(
                    layout, element, stride, is_real, None if is_real else _sign(form, value, dtype)
                )


def _elements(stored: Stored, value: Value) -> list[DType | None]:
    own = stored.parts[0].dtype
    if not stored.is_bytes or own.packed or value.dtype.packed:
        return [None]
    wider = [dtype for dtype in WIDER if dtype.bits > value.dtype.bits and dtype.bits > own.bits]
    if value.dtype.is_float:
        wider = [dtype for dtype in wider if dtype.is_float]
    return [value.dtype if own.bits <= value.dtype.bits else None, *wider]


def _stride(count: int, copies: int, size: int, multiple: int, may_stop_early: bool) -> int:
    """Return the items from one of `copies` tensors to the next; 0 if `count` does not fit."""
    padded = size + -size % multiple
    if count in (copies * size, copies * size + -(copies * size) % multiple):
        return size
    if count == copies * padded:
        return padded
    return count // copies if may_stop_early and count < copies * size and not count % copies else 0


def _sign(form: Form, value: Value, stored: DType) -> str | None:
    """Return how the codes were made unsigned, unless that changes nothing."""
    is_signed = value.dtype.is_integer and value.dtype.lowest < 0
    if not is_signed or value.dtype.bits > (16 if form.unsigned == MOVED_UP else 32):
        return None
    return None if stored is value.dtype and form.unsigned != MOVED_UP else form.unsigned


def _has_real_values(value: Value) -> bool:
    return value.dtype.is_integer and value.scales.size == 1
