"""The named schemes of checkpoints. The names, and what they mean, are llm-compressor's."""

from __future__ import annotations

from typing import NamedTuple

from qtool.errors import InputError
from qtool.models.targets.llama_cpp.mixes import ALIASES, MIXES
from qtool.types.dtype import DType
from qtool.types.table import E4M3, INT4, INT8, MXFP4, NVFP4


class Scheme(NamedTuple):
    dtype: DType
    # None leaves it to the layout, which also chooses where this does not divide every width.
    block_size: int | tuple[int, int] | None = None
    symmetric: bool | None = None
    inputs: DType | None = None  # the type to which the consumer quantizes each layer's input
    fixed: bool = False  # whether that takes a scale which was measured beforehand
    per_tensor: bool = False  # whether one scale serves a weight, and those fused with it


SCHEMES = {
    "FP8": Scheme(E4M3, inputs=E4M3, fixed=True, per_tensor=True),
    "FP8_DYNAMIC": Scheme(E4M3, inputs=E4M3),
    "FP8_BLOCK": Scheme(E4M3, (128, 128), inputs=E4M3),
    "W8A8": Scheme(INT8, inputs=INT8),
    "W8A16": Scheme(INT8, 128),
    "W4A16": Scheme(INT4, 128),
    "W4A16_ASYM": Scheme(INT4, 128, symmetric=False),
    "W4AFP8": Scheme(INT4, 128, inputs=E4M3),
    "NVFP4": Scheme(NVFP4, inputs=NVFP4, fixed=True),
    "NVFP4A16": Scheme(NVFP4),
    "MXFP4": Scheme(MXFP4, inputs=MXFP4),
    "MXFP4A16": Scheme(MXFP4),
}
SCHEME_NAMES = [*SCHEMES, *MIXES, *ALIASES]
LAYOUTS = ("compressed-tensors",)
KV_CACHES = ("fp8",)


def scheme_name(given: object) -> str:
    """Return the name of a scheme or a GGUF mix, which may be given in any letter case."""
    name = str(given).upper()
    if name not in SCHEME_NAMES:
        raise InputError(f"--scheme is one of {', '.join(SCHEME_NAMES)}, not {given!r}")
    return name
