"""The named schemes of checkpoints. The names, and what they mean, are llm-compressor's."""

from __future__ import annotations

from typing import NamedTuple


class Scheme(NamedTuple):
    dtype: str
    # An integer gives way to the layout's usual choice where it does not divide the layers' widths.
    # With None, a type that has no blocks of its own gets a scale for each row.
    block_size: int | tuple[int, int] | None = None
    # Whether the consumer also quantizes each layer's input, with scales that it finds as it runs.
    activations: bool = False


SCHEMES = {
    "W8A16": Scheme("int8"),
    "W4A16": Scheme("int4", 128),
    "NVFP4A16": Scheme("nvfp4"),
    "MXFP4A16": Scheme("mxfp4"),
}
