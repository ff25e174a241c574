"""What reading and writing HDF5 share: names, errors, and copies of attributes.

h5py's low-level calls are used throughout: they keep exact types, and cost a fraction per object.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5o, h5p, h5s

from qtool.errors import InputError
from qtool.types.dtype import NDArray

Handle = Any  # one of h5py's identifiers
Relink = Callable[[Any], Any]  # from a reference into the input to one into the output


def encoded(name: str) -> bytes:
    return name.encode(errors="surrogateescape") or b"/"


def decoded(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def normal(name: str) -> str:
    """A path as HDF5 understands it, without the leading slash. `..` is an ordinary name there."""
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def address(handle: Handle) -> tuple[int, int]:
    """What all names of one object have in common."""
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
        if number := re.search(r"errno = ([1-9]\d*)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), label) from None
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


def read_attribute(handle: Handle, name: str) -> NDArray | None:
    """An attribute's value, if it is there, is a single one, and NumPy has its type."""
    if not h5a.exists(handle, encoded(name)):
        return None
    attribute = h5a.open(handle, encoded(name))
    dtype = numpy_type(attribute)
    if dtype is None or attribute.shape != () or dtype.subdtype:
        return None
    value = np.empty((), dtype)
    attribute.read(value)
    return value


def read_text(handle: Handle, name: str) -> str | None:
    value = read_attribute(handle, name)
    text = None if value is None else value[()]
    return decoded(text) if isinstance(text, bytes) else None


def write_attribute(handle: Handle, name: str, value: NDArray | str) -> None:
    array = np.array(value, h5py.string_dtype()) if isinstance(value, str) else value
    kind = h5py.h5t.py_create(array.dtype, logical=True)
    h5a.create(handle, encoded(name), kind, h5s.create(h5s.SCALAR)).write(array)


def numpy_type(holder: Handle) -> np.dtype[Any] | None:
    try:
        dtype: np.dtype[Any] = holder.dtype
    except (TypeError, ValueError):
        return None
    return dtype


def copy_attributes(old: Handle, new: Handle, skip: Collection[str], relink: Relink) -> None:
    for name in attribute_names(old):
        if name in skip:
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
    """`value`, with every reference in it replaced. Arrays are changed in place."""
    if isinstance(value, h5py.Reference):
        return relink(value)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        for field in value.dtype.names or ():
            relinked(value[field], relink)
        if not value.dtype.names:
            for index in np.ndindex(value.shape):
                value[index] = relinked(value[index], relink)
    return value


def copy_without_attributes(old: Handle, file: Handle, path: bytes, links: Handle) -> None:
    options = h5p.create(h5p.OBJECT_COPY)
    options.set_copy_object(h5o.COPY_WITHOUT_ATTR_FLAG)
    h5o.copy(old, b".", file, path, copypl=options, lcpl=links)
