"""Moving a dataset's values through HDF5 in tiles of whole chunks, so that each is coded once.

In this package, a chunk is HDF5's own unit of storage and compression.
"""

from __future__ import annotations

import math

from h5py import h5d, h5s

from qtool.formats.hdf5.objects import Handle
from qtool.storage import staging
from qtool.types.dtype import Shape

_MOST_CHUNKS = 1 << 10  # HDF5 takes about 6 KiB for each chunk that one call touches


def extents(shape: Shape, storage: Handle, values: int) -> Shape:
    """Return a tile of at most `values` values, or of one chunk if that is larger."""
    if storage.get_layout() != h5d.CHUNKED:
        return staging.grown(shape, (1,) * len(shape), values)
    chunk = storage.get_chunk()
    in_use = math.prod(map(min, chunk, shape))
    return staging.grown(shape, chunk, min(values, _MOST_CHUNKS * in_use))


def selection(dataset: Handle, box: staging.Box) -> tuple[Handle, Handle]:
    """Return the spaces in memory and in the file that a read or a write of `box` takes."""
    if not box:
        return h5s.ALL, h5s.ALL
    space = dataset.get_space()
    space.select_hyperslab(tuple(side.start for side in box), staging.box_shape(box))
    return h5s.create_simple(staging.box_shape(box)), space
