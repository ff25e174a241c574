"""Arrays of NumPy, ml_dtypes and PyTorch as qtool's own, without a copy where that is possible."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from qtool.arrays import Memory
from qtool.errors import InputError
from qtool.types import table as dtypes
from qtool.types.dtype import DType, NDArray
from qtool.types.ggml import EVERY_GGML_TYPE

_AS_BITS = [
    *dtypes.ELEMENT_TYPES,
    *EVERY_GGML_TYPE,
]  # the types that need no arrays beside their bits


def as_numpy(x: Any) -> tuple[NDArray, DType]:
    """Return the array that shares `x`'s memory, which may hold bare bits, and its type."""
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    try:
        if not (torch and isinstance(x, torch.Tensor)):
            array = np.asarray(x)
            return array, dtypes.parse(array.dtype, dtypes.ELEMENT_TYPES)
        dtype = dtypes.parse(x.dtype, dtypes.ELEMENT_TYPES)
    except (ValueError, InputError):
        found = getattr(x, "dtype", type(x).__name__)
        raise InputError(f"qtool takes arrays of real numbers, not {found}") from None
    if x.device.type != "cpu" or x.layout is not torch.strided:
        raise InputError("qtool takes dense tensors on the CPU: call .cpu() or .to_dense() first")
    bits = getattr(torch, f"int{8 * x.element_size()}")
    return x.detach().resolve_neg().view(bits).numpy().view(dtype.storage), dtype


def from_array(x: Any, input_dtype: object = None) -> Memory:
    """Hold an array as qtool's own. With `input_dtype`, its bits are read as that type."""
    array, dtype = as_numpy(x)
    array = np.asarray(
        array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None, "C"
    )
    if input_dtype is not None:
        held, dtype = dtype, dtypes.parse(input_dtype, _AS_BITS, "input_dtype")
        if dtype.self_scaled:
            return _from_blocks(array, dtype)
        if held.bits != dtype.bits:
            raise InputError(f"an array of {held} cannot hold the bits of {dtype}")
    data = array.reshape(-1).view(dtype.storage)
    return Memory(dtype, array.shape, dtype.repack(data) if dtype.packed else data)


def _from_blocks(array: NDArray, dtype: DType) -> Memory:
    """Hold ggml blocks that come as rows of bytes, as from `Tensor.data` or `gguf`."""
    block = dtype.nbytes(dtype.group)
    if array.dtype != np.uint8 or not array.ndim or array.shape[-1] % block:
        raise InputError(
            f"{dtype} is stored as uint8 rows of a multiple of {block} bytes, not as "
            f"{array.dtype} {list(array.shape)}"
        )
    return Memory(dtype, (*array.shape[:-1], dtype.count(array.shape[-1])), array.reshape(-1))
