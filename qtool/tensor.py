"""The Python API's tensor, and how NumPy arrays become entries."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qtool.arrays import Entry, Header, Memory, Reader
from qtool.errors import InputError
from qtool.types import table as dtypes
from qtool.types.dtype import NDArray, Shape
from qtool.types.table import numpy_name


class Tensor:
    """Stored values, with the parameters that give them meaning if they are codes."""

    def __init__(self, entry: Entry[Reader]) -> None:
        self._entry = entry
        self.saturated = 0  # how many values the operation that made this clamped
        self.sqnr_db: float | None = None  # set by `stats=True`, unless the result is exact

    @property
    def data(self) -> NDArray:
        """The stored data: unsigned bits if NumPy lacks the type, and flat if it is packed."""
        values = self._entry.values
        assert isinstance(values, Memory)
        return values.data if values.dtype.packed else values.data.reshape(values.shape)

    @property
    def dtype(self) -> str:
        return self._entry.values.dtype.name

    @property
    def shape(self) -> Shape:
        return self._entry.values.shape

    @property
    def scale(self) -> Any:
        return self._parameter("scale")

    @property
    def offset(self) -> Any:
        return self._parameter("offset")

    @property
    def global_scale(self) -> Any:
        return self._parameter("global_scale")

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

    def __repr__(self) -> str:
        scales = f", scales {self._entry.granularity}" if self._entry.parameters else ""
        return f"<qtool.Tensor {self.dtype} {list(self.shape)}{scales}>"

    def _parameter(self, name: str) -> Any:
        """A NumPy scalar or array, or None if there is no such parameter."""
        reader = self._entry.parameters.get(name)
        return None if reader is None else reader.values()[()]


def as_entry(
    x: Tensor | ArrayLike, name: str = "data", input_dtype: object = None
) -> Entry[Reader]:
    if isinstance(x, Tensor):
        return Entry(name, x._entry.values, x._entry.granularity, x._entry.parameters)
    try:
        array = np.asarray(x, order="C")
        dtype = dtypes.parse(array.dtype, dtypes.ELEMENT_TYPES)
    except (ValueError, InputError):
        found = getattr(x, "dtype", type(x).__name__)
        raise InputError(f"qtool takes arrays of real numbers, not {found}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if input_dtype is not None:
        held, dtype = dtype, dtypes.parse(input_dtype, dtypes.ELEMENT_TYPES, "input_dtype")
        if held.bits != dtype.bits:
            raise InputError(f"an array of {held} cannot hold the bits of {dtype}")
    data = array.reshape(-1).view(dtype.storage)
    if dtype.packed:  # ml_dtypes keeps one to a byte
        data = dtype.repack(data)
    return Entry(name, Memory(dtype, array.shape, data))


def destination(header: Header, out: NDArray | None, source: Reader) -> Memory:
    """Memory for a result: new, or the caller's `out`."""
    dtype = header.dtype
    if out is None:
        return Memory(dtype, header.shape)
    shape = (header.nbytes,) if dtype.packed else header.shape
    stored = numpy_name(dtype.storage)
    usable = isinstance(out, np.ndarray) and out.flags.c_contiguous and out.flags.writeable
    names = (stored, dtype.name) if dtype.bits > 4 else (stored,)
    if not (
        usable and out.shape == shape and out.dtype.isnative and numpy_name(out.dtype) in names
    ):
        raise InputError(f"out must be a writable, contiguous {stored} array of shape {shape}")
    if isinstance(source, Memory) and np.may_share_memory(out, source.data):
        raise InputError("out overlaps the input")
    return Memory(dtype, header.shape, out.reshape(-1).view(dtype.storage))
