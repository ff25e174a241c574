"""One array as NumPy saves it, which `.npy` and `.npz` files are made of."""

from __future__ import annotations

import ast
import io
import math
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import Header, Reader
from qtool.errors import InputError
from qtool.formats import limits, record
from qtool.formats.base import ReadOptions
from qtool.storage.disk import Spool
from qtool.storage.staging import transposed
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.table import E5M2, TYPES

MAGIC = b"\x93NUMPY"
PICKLED = "pickled Python objects"
_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float"}
_NOT_NUMBERS = {"O": PICKLED, "c": "complex data", "S": "text", "U": "text"}
_NOT_NUMBERS |= {"M": "dates", "m": "durations"}
# How NumPy saves the types of ml_dtypes, each with the way to read it.
_UNTYPED = {
    ("V", 1): "--input-dtype, such as --input-dtype float8_e4m3fn",
    ("V", 2): "--input-dtype bfloat16",
    ("f", 1): "--input-dtype float8_e5m2, the only type that is saved as '<f1'",
}


class NpyHeader(NamedTuple):
    order: str  # "<", ">", "|" or "="
    kind: str  # NumPy's letter; "R" for records of several fields
    itemsize: int
    fortran: bool
    shape: Shape
    descr: str  # the type as the header spells it, with its fields or its unit of time
    length: int  # of the header itself, in bytes

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)

    @property
    def swapped(self) -> bool:
        return self.order == (">" if sys.byteorder == "little" else "<")

    @property
    def dtype(self) -> DType | None:
        if self.kind not in _KINDS:
            return None
        name = _KINDS[self.kind] + str(8 * self.itemsize)
        return TYPES.get("bool" if name == "bool8" else name)

    @property
    def untyped(self) -> bool:
        """Say whether these are the bare bytes that NumPy saves for the types of ml_dtypes."""
        return (self.kind, self.itemsize) in _UNTYPED

    @property
    def contents(self) -> str:
        """What this is, if it is no tensor."""
        if self.kind in _KINDS:
            return f"{8 * self.itemsize}-bit {_KINDS[self.kind]} data"
        return _NOT_NUMBERS.get(self.kind, "structured data")

    @property
    def may_be_record(self) -> bool:
        return self.kind == "S" and self.shape == ()


def parse(read: Callable[[int], bytes], where: str) -> NpyHeader:
    """Parse a header. `read` gives the next bytes, or fewer at the end of the input."""

    def take(count: int) -> bytes:
        if len(data := read(count)) < count:
            raise InputError(f"{where} is truncated: it ends inside a .npy header")
        return data

    start = take(8)
    if not start.startswith(MAGIC):
        raise InputError(f"{where} is damaged: it does not start as a .npy array does")
    if start[6] not in (1, 2, 3):
        raise InputError(f"{where} has .npy version {start[6]}, and qtool reads versions 1 to 3")
    width = 2 if start[6] == 1 else 4
    length = int.from_bytes(take(width), "little")
    limits.at_most(length, limits.NPY_HEADER_BYTES, "bytes of header", where)
    text = take(length)
    fields = _fields(text)
    if fields is None:
        raise InputError(f"{where} is damaged: its .npy header reads {text.strip()[:80]!r}")
    order, kind, itemsize, fortran, shape, descr = fields
    shape = limits.checked_shape(shape, where)
    return NpyHeader(order, kind, itemsize, fortran, shape, descr, 8 + width + length)


def refusal(header: NpyHeader, where: str, options: ReadOptions) -> str:
    """Return the message for an array that is not made of real numbers of a known type."""
    if header.untyped:
        flag = _UNTYPED[header.kind, header.itemsize]
        return (
            f"{where} holds {header.itemsize}-byte values without a type, as NumPy saves those of "
            f"ml_dtypes: name it with {flag}{options.dtype_caveat}"
        )
    never = ", which qtool never loads" if header.contents == PICKLED else ""
    return f"{where} holds {header.contents}{never}: save it as an array of real numbers"


def reader(
    header: NpyHeader,
    given: DType | None,
    make: Callable[[DType, Shape], Reader],
    spool: Spool,
) -> Reader | None:
    """Return the array in C order, if its type is known.

    `make` gives the values as the file has them.
    """
    dtype = header.dtype
    possible = header.untyped and (header.kind == "V" or given is E5M2)
    if possible and given and given.storage.itemsize == header.itemsize:
        dtype = TYPES["uint8"] if given.packed else given
    if dtype is None:
        return None
    if header.fortran and sum(n > 1 for n in header.shape) > 1 and header.nbytes:
        array = transposed(make(dtype, header.shape[::-1]), spool)
    else:
        array = make(dtype, header.shape)
    return _Packed(given, array) if header.untyped and given and given.packed else array


def encode(array: Header) -> bytes:
    """Return the header that `np.save` writes for this array as it is stored."""
    return _encode(array.dtype.storage.str, array.stored_shape)


def encode_text(text: str) -> bytes:
    """Return a record, as a 0-d array of bytes."""
    return _encode(f"|S{len(text)}", ()) + text.encode("ascii")


def record_in(header: NpyHeader, read: Callable[[int], bytes]) -> str | None:
    """Return the record that an array holds, or None if the array is the user's."""
    if not header.may_be_record:
        return None
    text = read(min(header.nbytes, limits.RECORD_BYTES + 1)).decode("latin-1")
    return text if record.is_record(text) else None


class _Packed(Reader):
    """Packed values, which ml_dtypes keeps one to a byte."""

    def __init__(self, dtype: DType, stored: Reader) -> None:
        super().__init__(dtype, stored.shape)
        self._stored = stored

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        return self.dtype.repack(self._stored.chunk(start, count))


@lru_cache(maxsize=256)
def _encode(descr: str, shape: Shape) -> bytes:
    stream = io.BytesIO()
    fields = {"descr": descr, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(stream, fields)
    return stream.getvalue()


@lru_cache(maxsize=256)
def _fields(text: bytes) -> tuple[Any, ...] | None:
    """Parse byte order, kind, item size, Fortran order, shape and `descr`, or return None."""
    try:
        # Python 2 wrote a shape as (3L, 4L). Only the names of fields have backslashes.
        fields = ast.literal_eval(re.sub(r"(?<=\d)L\b|\\.", "", text.decode("latin-1")))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None
    if not isinstance(fields, dict) or fields.keys() != {"descr", "fortran_order", "shape"}:
        return None
    descr = fields["descr"]
    rest = fields["fortran_order"], fields["shape"], str(descr)
    if not isinstance(fields["fortran_order"], bool):
        return None
    if isinstance(descr, list):
        return "|", "O" if b"'|O'" in text else "R", 0, *rest
    found = re.fullmatch(r"([<>|=]?)([biufcmMOSUV])([0-9]{0,12})(\[\w+\])?", str(descr))
    if not found:
        return None
    order, kind, size, _ = found.groups()
    return order, kind, int(size or 0) * (4 if kind == "U" else 1), *rest
