"""The named schemes of checkpoints. The names, and what they mean, are llm-compressor's."""

from __future__ import annotations

from typing import NamedTuple


class Scheme(NamedTuple):
    dtype: str
    # None leaves it to the layout, which also chooses where this does not divide every width.
    block_size: int | tuple[int, int] | None = None
    # Whether the consumer also quantizes each layer's input, with scales that it finds as it runs.
    activations: bool = False


SCHEMES = {
    "FP8_DYNAMIC": Scheme("float8_e4m3fn", activations=True),
    "FP8_BLOCK": Scheme("float8_e4m3fn", (128, 128), activations=True),
    "W8A8": Scheme("int8", activations=True),
    "W8A16": Scheme("int8", 128),
    "W4A16": Scheme("int4", 128),
    "NVFP4A16": Scheme("nvfp4"),
    "MXFP4A16": Scheme("mxfp4"),
}
