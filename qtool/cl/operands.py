"""The ops' parameters as the kernels take them, and the refusal of what would be inexact."""

from __future__ import annotations

import numpy as np

from qtool.cl.driver import Traits
from qtool.cl.programs import Defines
from qtool.errors import DeviceError
from qtool.ops.base import Chunk, Encoding, Loading
from qtool.types.dtype import DType, NDArray
from qtool.types.table import FLOAT64, INT8, offset_dtype

SMALLEST_SCALE = 2.0**-100  # from here up, flushing denormals changes no code


def source_defines(source: Loading) -> Defines:
    return {"SOURCE": source.dtype, "SOURCE_QUANTIZED": source.dtype.quantized}


def source_struct(source: Loading) -> NDArray:
    return np.array([source.scale, source.offset], np.float32)


def encoding_defines(encoding: Encoding) -> Defines:
    asymmetric = encoding.offset is None
    return {
        "CODES": encoding.dtype,
        "SCALE": encoding.scale_dtype,
        "ASYMMETRIC": asymmetric,
        "OFFSET": offset_dtype(encoding.dtype) if asymmetric else INT8,
    }


def encoding_struct(encoding: Encoding) -> NDArray:
    return np.array([encoding.offset or 0, encoding.global_scale], np.float32)


def check_types(traits: Traits, *dtypes: DType) -> None:
    if FLOAT64 in dtypes and not traits.float64:
        raise DeviceError("this OpenCL device has no float64 (cl_khr_fp64): use --device cpu")


def check_source(traits: Traits, source: Loading) -> None:
    check_types(traits, source.dtype)
    check_magnitudes(traits, np.array([source.scale]))


def check_scales(traits: Traits, encoding: Encoding, stored: NDArray | None) -> None:
    if stored is not None and not traits.denormals:
        scales = encoding.scale_dtype.decode(stored, stored.size)
        check_magnitudes(traits, encoding.effective(scales))


def check_magnitudes(traits: Traits, scales: NDArray) -> None:
    """Refuse tiny scales, or the tiny ranges that lead to them, where denormals are flushed."""
    if not traits.denormals and ((scales > 0) & (scales < SMALLEST_SCALE)).any():
        raise DeviceError(
            "this OpenCL device flushes denormals to zero, so it is not exact for scales below "
            f"2^-100, and this needs {scales[scales > 0].min():.3g} or less: use --device cpu"
        )


def clear_spare_half(chunk: Chunk, dtype: DType) -> None:
    """Kernels write whole runs, so a last, lone four-bit code has another beside it."""
    if dtype.packed and chunk.count % 2:
        chunk.out[-1] &= 15
