"""The ops' parameters as the kernels take them, and the refusal of what would be inexact."""

from __future__ import annotations

import numpy as np

from qtool.cl.driver import Traits
from qtool.cl.programs import Defines
from qtool.devices.ggml_type import ggml_type
from qtool.devices.kernel_type import kernel_type
from qtool.errors import DeviceError
from qtool.ops.base import Chunk, Encoding, Loading, Op
from qtool.ops.gemm import Stage
from qtool.ops.ggml import EncodeBlocks
from qtool.ops.quantize import Quantize
from qtool.types.dtype import DType, NDArray
from qtool.types.ggml import GgmlType
from qtool.types.table import FLOAT64, INT8, offset_dtype

SMALLEST_SCALE = 2.0**-100  # from here up, flushing denormals changes no code
FLUSHES = "this OpenCL device flushes denormals to zero"


def loading_defines(source: Loading) -> Defines:
    return {"SOURCE": source.dtype, "SOURCE_QUANTIZED": source.dtype.quantized}


def loading_struct(source: Loading) -> NDArray:
    return np.array([source.scale, source.offset], np.float32)


def encoding_defines(encoding: Encoding) -> Defines:
    asymmetric = encoding.offset is None
    return {
        "CODES": kernel_type(encoding.dtype, encoding.narrow),
        "SCALE": encoding.scale_dtype,
        "ASYMMETRIC": asymmetric,
        "OFFSET": offset_dtype(encoding.dtype) if asymmetric else INT8,
    }


def encoding_struct(encoding: Encoding) -> NDArray:
    return np.array([encoding.offset or 0, encoding.global_scale], np.float32)


def check(traits: Traits, op: Op) -> None:
    """Refuse an op if no kernel was written for its types, or this device lacks what they need."""
    dtypes = []
    for field in vars(op).values():
        if isinstance(field, DType | Loading | Encoding):
            dtypes.append(field if isinstance(field, DType) else field.dtype)
        if isinstance(field, Loading):
            check_magnitudes(traits, np.array([field.scale]))
        if isinstance(field, Stage):
            check(traits, field)
    if isinstance(op, Stage) and op.variant == "float64":
        dtypes.append(FLOAT64)
    for dtype in dtypes:
        if isinstance(dtype, GgmlType):
            ggml_type(dtype)
        else:
            kernel_type(dtype)
    divides_exactly = traits.division or traits.float64
    if isinstance(op, EncodeBlocks) and not (divides_exactly and traits.denormals):
        raise DeviceError(
            "this OpenCL device lacks denormals, or exact division and square roots, so it is not "
            f"exact for {op.target}: use --device cpu"
        )
    if FLOAT64 in dtypes and not traits.float64:
        raise DeviceError("this OpenCL device has no float64 (cl_khr_fp64): use --device cpu")
    if isinstance(op, Quantize) and not traits.denormals and _needs_denormals(op.encoding.dtype):
        raise DeviceError(
            f"{FLUSHES}, so it is not exact for {op.encoding.dtype}: use --device cpu"
        )


def _needs_denormals(codes: DType) -> bool:
    """Return whether a value below 2^-126 can get another code than the zero of the same sign."""
    adds_zero = bool(kernel_type(codes).adds_zero)
    return codes.is_float and (adds_zero or codes.as_float.smallest * SMALLEST_SCALE < 2.0**-125)


def check_scales(traits: Traits, encoding: Encoding, stored: NDArray | None) -> None:
    if stored is not None and not traits.denormals:
        scales = encoding.scale_dtype.decode(stored, stored.size)
        check_magnitudes(traits, encoding.effective(scales))


def check_magnitudes(traits: Traits, scales: NDArray) -> None:
    """Refuse tiny scales, or the tiny ranges that lead to them, where denormals are flushed."""
    if traits.denormals:
        return
    if (tiny := np.abs(scales[(scales != 0) & (np.abs(scales) < SMALLEST_SCALE)])).size:
        raise DeviceError(
            f"{FLUSHES}, so it is not exact for scales below 2^-100, and this needs "
            f"{tiny.min():.3g} or less: use --device cpu"
        )


def clear_spare_bits(chunk: Chunk, dtype: DType) -> None:
    """Kernels write whole vectors, so a last byte of packed codes may hold too many."""
    if used := chunk.count * dtype.bits % 8:
        chunk.out[-1] &= (1 << used) - 1
