"""A dump from hardware, read in the type and shape of the tensor that it is held against."""

from __future__ import annotations

import os
from contextlib import suppress

from qtool.arrays import Header
from qtool.errors import InputError
from qtool.formats.base import Input
from qtool.formats.foreign import suffix_of
from qtool.formats.table import RAW
from qtool.run.files import Files
from qtool.types.table import FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8


def open_dump(files: Files, spec: str, like: Header) -> tuple[Input, str | None]:
    """Return the open file, and what is wrong with its size, if it is raw.

    Raw values, text, and bits that NumPy could not type get the type and shape of `like`. A raw
    file of another size gets the wider type that fits it, or else is plain bytes.
    """
    if suffix_of(spec) not in RAW.suffixes or not os.path.isfile(spec):
        return files.open_like(spec, like), None
    if (size := os.path.getsize(spec)) == like.nbytes:
        return files.open_as(spec, like.dtype, like.shape), None
    with suppress(InputError):  # another format, under a raw file's suffix
        return files.open_as(spec, None, None), None
    wider = (FLOAT16, FLOAT32, FLOAT64) if like.dtype.is_float else (INT8, INT16, INT32, INT64)
    problem = f"it has {size:,} bytes, and {like.dtype} {list(like.shape)} takes {like.nbytes:,}"
    for dtype in wider:
        if dtype.nbytes(like.size) == size > like.nbytes:
            return files.open_as(spec, dtype, like.shape), f"{problem}, so it is read as {dtype}"
    return files.open_as(spec, UINT8, (size,)), problem
