"""What is no tensor (text, compound and complex data, ...): copying it, and comparing it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5o, h5p, h5t

from qtool.formats.hdf5 import objects, tiles
from qtool.formats.hdf5.objects import Handle
from qtool.storage import staging
from qtool.storage.disk import PIECE, Spool
from qtool.types.dtype import NDArray
from qtool.types.table import UINT8

Locate = Callable[[Any], str]  # from a reference to words for what it points to

_DIGEST_BYTES = 16  # what stands for one item of varying length
_ITEMS = 1 << 14  # of varying length, read at a time


def description(handle: Handle) -> str:
    dtype = _plain(_dtype(handle))
    members = h5py.check_enum_dtype(_dtype(handle))
    shape = getattr(handle, "shape", None)  # a named type has none, nor has a null dataset
    words = [dtype, members and sorted(members.items()), None if shape is None else list(shape)]
    return " ".join(str(word) for word in words if word is not None)


def pieces(dataset: Handle, locate: Locate, spool: Spool) -> Iterator[bytes]:
    """Return the items in C order, as bytes that are the same whatever the chunks, padding or byte
    order.

    An item of varying length, or a reference, is replaced by a digest.
    """
    dtype = _dtype(dataset)
    width = _DIGEST_BYTES if dtype.hasobject else _plain(dtype).itemsize

    def decode(box: staging.Box) -> NDArray:
        items = _read(dataset, box[:-1])
        if dtype.hasobject:
            digests = [_digest(item, locate) for item in items.reshape(-1)["item"]]
            return np.frombuffer(b"".join(digests), np.uint8)
        return items.astype(_plain(items.dtype)).reshape(-1).view(np.uint8)

    count = _ITEMS if dtype.hasobject else staging.BOX_BYTES // width
    extents = tiles.extents(dataset.shape, dataset.get_create_plist(), count)
    array = staging.decoded(UINT8, (*dataset.shape, width), (*extents, width), decode, spool)
    for start in range(0, array.size, PIECE):
        yield array.chunk(start, min(PIECE, array.size - start)).tobytes()


def create(old: Handle, file: Handle, path: bytes, links: Handle) -> None:
    """Copy a dataset or a named type, without attributes. `complete` must follow."""
    if _has_text_as_fill_value(old):  # HDF5's own copy would leave that pointing into the old file
        kind, storage = old.get_type().copy(), old.get_create_plist()
        h5d.create(file, path, kind, old.get_space(), storage, links)
    else:
        options = h5p.create(h5p.OBJECT_COPY)
        options.set_copy_object(h5o.COPY_WITHOUT_ATTR_FLAG)
        h5o.copy(old, b".", file, path, copypl=options, lcpl=links)


def complete(old: Handle, file: Handle, path: bytes, relink: objects.Relink) -> None:
    """Write the values that `create` could not, once all that a reference may point to is there."""
    if not isinstance(old, h5d.DatasetID) or old.shape is None:
        return
    if _has_text_as_fill_value(old) or old.get_type().detect_class(h5t.REFERENCE):
        new, in_memory = h5d.open(file, path), h5t.py_create(old.dtype)
        extents = tiles.extents(old.shape, old.get_create_plist(), _ITEMS)
        for box in staging.boxes(old.shape, extents):
            items = objects.relinked(_read(old, box), relink)
            new.write(*tiles.selection(new, box), items, in_memory)


def _has_text_as_fill_value(handle: Handle) -> bool:
    """Say whether its fill value is text of varying length, as for NetCDF's strings."""
    return bool(
        isinstance(handle, h5d.DatasetID)
        and _dtype(handle).hasobject
        and handle.get_type().detect_class(h5t.STRING)
        and handle.get_create_plist().fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    )


def _read(dataset: Handle, box: staging.Box) -> NDArray:
    """Read the items of a box, each in a field, or NumPy would turn array types into axes."""
    dtype = _dtype(dataset)
    items = np.zeros(staging.box_shape(box), [("item", dtype)])
    dataset.read(*tiles.selection(dataset, box), items, objects.memory_type(dataset, dtype))
    return items


def _dtype(handle: Handle) -> np.dtype[Any]:
    """Return its NumPy type, or plain bytes where NumPy has none."""
    dtype = objects.numpy_type(handle)
    kind = handle if isinstance(handle, h5t.TypeID) else handle.get_type()
    return np.dtype(f"V{kind.get_size()}") if dtype is None else dtype


def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the same type, little-endian and without padding."""
    if dtype.names:
        return np.dtype([(name, _plain(dtype[name])) for name in dtype.names])
    if dtype.subdtype:
        return np.dtype((_plain(dtype.base), dtype.shape))
    return np.dtype(dtype.newbyteorder("<").str)


def _digest(item: Any, locate: Locate) -> bytes:
    if isinstance(item, h5py.Reference):
        data = objects.encoded(locate(item))
    elif isinstance(item, bytes):
        data = item
    elif item.dtype.hasobject:
        parts = item if item.shape == () else item.reshape(-1)  # its fields, or its elements
        data = b"".join(_digest(part, locate) for part in parts)
    else:
        data = str(item.dtype.name).encode() + item.astype(_plain(item.dtype)).tobytes()
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()
