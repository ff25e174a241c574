"""What reading and writing HDF5 share: names, errors, and copies of attributes.

h5py's low-level calls are used throughout: they keep exact types, and cost a fraction per object.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5s, h5t, h5z

from qtool.errors import InputError
from qtool.types.dtype import NDArray

Handle = Any  # one of h5py's identifiers
Relink = Callable[[Any], Any]  # from a reference into the input to one into the output


def encoded(name: str) -> bytes:
    return name.encode(errors="surrogateescape") or b"/"


def decoded(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def normal(name: str) -> str:
    """Return a path as HDF5 understands it, without the leading slash.

    `..` is an ordinary name there.
    """
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def address(handle: Handle) -> tuple[int, int]:
    """Return an object's file and its place there, which are the same under each of its names."""
    found = h5py.h5g.get_objinfo(handle)
    return found.fileno[0], found.objno[0]


@contextmanager
def explained(label: str, problem: str) -> Iterator[None]:
    """Turn the library's many exceptions into the system's error, or one message."""
    try:
        yield
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
        if isinstance(error, OSError) and error.filename:
            raise
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, os.strerror(error.errno), label) from None
        raise InputError(f"{label} {problem}: {' '.join(str(error).split())}") from None


def attribute_names(handle: Handle) -> list[str]:
    if not h5a.get_num_attrs(handle):
        return []
    names: list[bytes] = []
    tracked = not isinstance(handle, h5py.h5t.TypeID) and (
        handle.get_create_plist().get_attr_creation_order()
    )
    order = h5py.h5.INDEX_CRT_ORDER if tracked else h5py.h5.INDEX_NAME
    h5a.iterate(handle, names.append, index_type=order)
    return list(map(decoded, names))


def has(handle: Handle, attribute: str) -> bool:
    return bool(h5a.exists(handle, encoded(attribute)))


def read_attribute(handle: Handle, name: str) -> NDArray | None:
    """Return an attribute's value, if it has one and NumPy has its type."""
    if not has(handle, name):
        return None
    attribute = h5a.open(handle, encoded(name))
    dtype = numpy_type(attribute)
    if dtype is None or attribute.shape is None or dtype.subdtype or not dtype.itemsize:
        return None
    value = np.empty(attribute.shape, dtype)
    attribute.read(value, mtype=memory_type(attribute, dtype))
    return value


def read_text(handle: Handle, name: str) -> str | None:
    value = read_attribute(handle, name)
    text = value.item() if value is not None and value.size == 1 else None
    return decoded(text) if isinstance(text, bytes) else None


def write_attribute(handle: Handle, name: str, value: NDArray | str) -> None:
    array = np.array(value, h5py.string_dtype()) if isinstance(value, str) else value
    kind = h5py.h5t.py_create(array.dtype, logical=True)
    h5a.create(handle, encoded(name), kind, h5s.create_simple(array.shape)).write(array)


def numpy_type(holder: Handle) -> np.dtype[Any] | None:
    try:
        dtype: np.dtype[Any] = holder.dtype
    except (TypeError, ValueError):
        return None
    return dtype


def memory_type(holder: Handle, dtype: np.dtype[Any]) -> Handle:
    """Return the HDF5 type in which to move a dataset's or an attribute's values as `dtype`.

    HDF5 converts neither opaque bytes nor fields of single bits, in which PyTables keeps
    booleans, so those move as they are stored.
    """
    stored = holder.get_type()
    is_bytes = stored.get_class() == h5t.OPAQUE or dtype == np.dtype(f"V{stored.get_size()}")
    if is_bytes or (has_bits(stored) and not dtype.hasobject):
        return stored
    return h5t.py_create(dtype)


def has_bits(kind: Handle) -> bool:
    """Say whether this type is, or contains, a field of bits that fills one byte."""
    if kind.get_class() == h5t.BITFIELD:
        return bool(kind.get_size() == 1)
    return bool(kind.detect_class(h5t.BITFIELD))


def copy_attributes(
    old: Handle, new: Handle, changes: Mapping[str, NDArray | None], relink: Relink
) -> None:
    """Copy all attributes, in order. `changes` has new values for some; None leaves one out."""
    for name in attribute_names(old):
        if name in changes:
            if (changed := changes[name]) is not None:
                write_attribute(new, name, changed)
            continue
        source = h5a.open(old, encoded(name))
        kind, space, dtype = source.get_type().copy(), source.get_space(), numpy_type(source)
        copy = h5a.create(new, encoded(name), kind, space)
        if space.get_simple_extent_npoints() == 0:
            continue
        if dtype is not None and dtype.hasobject:  # strings, sequences and references
            value, in_memory = np.zeros(source.shape, dtype), h5py.h5t.py_create(dtype)
        else:  # as bytes, whatever they mean
            value, in_memory = np.zeros(source.shape, f"V{kind.get_size()}"), kind
        source.read(value, mtype=in_memory)
        copy.write(relinked(value, relink), mtype=in_memory)


def relinked(value: Any, relink: Relink) -> Any:
    """Return `value` with every reference in it replaced. Arrays are changed in place."""
    if isinstance(value, h5py.Reference):
        return relink(value)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        for field in value.dtype.names or ():
            relinked(value[field], relink)
        if not value.dtype.names:
            for index in np.ndindex(value.shape):
                value[index] = relinked(value[index], relink)
    return value


def missing_filter(storage: Handle) -> str | None:
    """Return what to tell the user if a dataset needs a filter that is not installed."""
    for number, _, _, title in map(storage.get_filter, range(storage.get_nfilters())):
        if not h5z.filter_avail(number):
            with suppress(ImportError):
                import hdf5plugin  # noqa: F401  (registers its filters)
        if not h5z.filter_avail(number):
            return (
                f"needs the HDF5 filter {number} ({decoded(title).split(';')[0]!r:.40}). "
                "The package hdf5plugin has the common ones: pip install hdf5plugin"
            )
    return None
