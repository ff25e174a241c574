"""What the methods share: finding a weight's stored tensors, and checking them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.models.views import Gathered
from qtool.types.dtype import DType, Shape
from qtool.types.grid import Granularity, ceil_div
from qtool.types.table import INT32, INT64, UINT4, UINT8

Tensors = Mapping[str, Reader]
Config = Mapping[str, Any]  # the user's JSON, so any part of it may be missing or of another type


class StoredWeight(NamedTuple):
    entry: Entry[Reader]
    parts: Sequence[str]  # the names of its stored tensors, that of the codes first


class Unread(Exception):
    """A sound checkpoint of a kind that qtool does not read. Its stored tensors can be listed."""


def stems(tensors: Tensors, *suffixes: str) -> Iterator[str]:
    """Return what comes before any of these suffixes in the tensors' names, once each."""
    found = (name.removesuffix(end) for name in tensors for end in suffixes if name.endswith(end))
    return iter(dict.fromkeys(found))


def part(
    tensors: Tensors, name: str, dtypes: Iterable[DType], shape: Sequence[int | None]
) -> Reader:
    """Return the tensor `name`, if it has one of these types and this shape. None is any length."""
    if name not in tensors:
        raise damaged(f"{name!r} is missing")
    found = tensors[name]
    fits = len(found.shape) == len(shape) and all(
        length > 0 and wanted in (None, length)
        for length, wanted in zip(found.shape, shape, strict=True)
    )
    if found.dtype not in dtypes or not fits:
        lengths = ", ".join("any" if length is None else str(length) for length in shape)
        wanted = " or ".join(map(str, dtypes))
        raise damaged(f"{name!r} is {found.dtype} {list(found.shape)}, not {wanted} [{lengths}]")
    return found


def require_absent(tensors: Tensors, name: str, codes: str) -> None:
    if name in tensors:
        raise damaged(f"it has both {name!r} and {codes!r}")


def damaged(fault: str) -> InputError:
    return InputError(
        f"the checkpoint does not fit its quantization_config: {fault}. Copy or download it again"
    )


def code_type(bits: object) -> DType:
    if bits not in (4, 8):
        raise Unread(f"it reads 4 and 8 bits, not {bits!r:.20}")
    return UINT4 if bits == 4 else UINT8


def group_size(config: Config, width: int) -> int:
    """Return how many columns share a scale. A stated -1 stands for a whole row."""
    size = config.get("group_size", 128)
    if type(size) is not int or not (size > 0 or size == -1):
        raise damaged(f"its group_size is {size!r:.20}")
    return width if size == -1 else size


class ScatteredEntry(Entry[Reader]):
    """Each value seems to have parameters of its own, and only those of its group are stored."""

    @property
    def nbytes(self) -> int:
        parts = (p.groups if isinstance(p, Gathered) else p for p in self.parameters.values())
        return self.values.nbytes + sum(stored.nbytes for stored in parts)


def in_column_order(entry: Entry[Reader], tensors: Tensors, name: str) -> Entry[Reader]:
    """Apply the tensor `name`, a g_idx: the group of each column, if they are not in order."""
    shape: Shape = entry.values.shape
    size = entry.granularity.block_size
    size = size if isinstance(size, int) else shape[1]
    g_idx = part(tensors, name, [INT32, INT64], shape[1:])
    groups, count = g_idx.values(), ceil_div(shape[1], size)
    if np.array_equal(groups, np.arange(shape[1]) // size):
        return entry
    if groups.min() < 0 or groups.max() >= count:
        raise damaged(
            f"{name!r} names the groups {groups.min()} to {groups.max()}, and there are {count}"
        )
    parameters = {
        role: Gathered(stored, g_idx) if stored.shape else stored
        for role, stored in entry.parameters.items()
    }
    return ScatteredEntry(entry.name, entry.values, Granularity(None, 1, 1), parameters)
