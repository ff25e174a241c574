"""The Python API's tensor, and how NumPy arrays become entries."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qtool.arrays import Entry, Header, Memory, Reader, in_memory
from qtool.errors import InputError
from qtool.interop import as_numpy, from_array
from qtool.types import table as dtypes
from qtool.types.dtype import NDArray, Shape


class Tensor:
    """Stored values, with the parameters that give them meaning if they are codes."""

    def __init__(self, entry: Entry[Reader]) -> None:
        self._entry = entry
        self.saturated = 0  # how many values the operation that made this clamped
        self.sqnr_db: float | None = None  # set by `stats=True`, unless the result is exact
        self.output_sqnr_db: float | None = None  # likewise, with `importance` or `products`

    @property
    def data(self) -> NDArray:
        """The stored data: unsigned bits if NumPy lacks the type, and flat if it is packed."""
        values = self._entry.values
        assert isinstance(values, Memory)
        return values.data.reshape(values.stored_shape)

    @property
    def dtype(self) -> str:
        return self._entry.values.dtype.name

    @property
    def shape(self) -> Shape:
        return self._entry.values.shape

    scale = property(lambda self: self._parameter("scale"))
    offset = property(lambda self: self._parameter("offset"))
    global_scale = property(lambda self: self._parameter("global_scale"))

    @property
    def axis(self) -> int | None:
        return self._entry.granularity.axis

    @property
    def block_size(self) -> int | tuple[int, int] | None:
        return self._entry.granularity.block_size

    @property
    def block_axis(self) -> int | None:
        return self._entry.granularity.block_axis

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        stored = self._entry.values.dtype
        if copy is False and not stored.in_numpy:
            raise ValueError(f"{stored} values cannot be widened without a copy")
        values = self.data if stored.in_numpy else self._entry.values.values()
        return np.array(values, dtype, copy=copy)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_entry": held_entry(self._entry)}

    def __repr__(self) -> str:
        scales = f", scales {self._entry.granularity}" if self._entry.parameters else ""
        return f"<qtool.Tensor {self.dtype} {list(self.shape)}{scales}>"

    def _parameter(self, name: str) -> Any:
        """Return a NumPy scalar or array, or None if there is no such parameter."""
        reader = self._entry.parameters.get(name)
        return None if reader is None else reader.values()[()]


def as_entry(
    x: Tensor | ArrayLike, name: str = "data", input_dtype: object = None
) -> Entry[Reader]:
    if isinstance(x, Tensor):
        return Entry(name, x._entry.values, x._entry.granularity, x._entry.parameters)
    return Entry(name, from_array(x, input_dtype))


def destination(header: Header, out: object, source: Reader) -> Memory:
    """Return the memory for a result: a new array, or the caller's `out`."""
    dtype, shape = header.dtype, header.stored_shape
    if out is None:
        return Memory(dtype, header.shape)
    stored = dtypes.parse(dtype.storage)
    array, held = as_numpy(out) if hasattr(out, "dtype") else (np.empty(0), None)
    usable = array.flags.c_contiguous and array.flags.writeable and array.dtype.isnative
    if not (
        usable and array.shape == shape and held in (stored, stored if dtype.packed else dtype)
    ):
        raise InputError(f"out must be a writable, contiguous {stored} array of shape {shape}")
    if isinstance(source, Memory) and np.may_share_memory(array, source.data):
        raise InputError("out overlaps the input")
    return Memory(dtype, header.shape, array.reshape(-1).view(dtype.storage))


def held_entry(entry: Entry[Reader]) -> Entry[Reader]:
    """Return the entry with all of its arrays in memory."""
    parameters = {name: in_memory(reader) for name, reader in entry.parameters.items()}
    return Entry(entry.name, in_memory(entry.values), entry.granularity, parameters)
