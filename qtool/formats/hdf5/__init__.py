"""`.h5` and `.hdf5`: the output mirrors the input's tree, with its attributes and links.

A record is the attribute `qtool` of its dataset. A single scale or offset is an attribute too, and
an array of them is the dataset NAME.scale or NAME.offset.
"""

from qtool.formats.hdf5.reading import read
from qtool.formats.hdf5.writing import check, write

__all__ = ["check", "read", "write"]
