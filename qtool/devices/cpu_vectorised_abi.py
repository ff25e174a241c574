"""The compiled core as Python sees it: the structures of native/core.h, and its libraries."""

from __future__ import annotations

import ctypes
import os
from enum import IntEnum
from functools import cache

from qtool import system
from qtool.devices.kernel_type import KernelType
from qtool.errors import DeviceError
from qtool.types.dtype import NDArray

FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "native")
# Of those that are built, each needs more of the CPU than the one before.
INSTRUCTION_SETS = ["baseline", "avx2", "avx512", "avx512-vnni", "neon", "neon-dot"]
STAGE_REPEAT = 2048
PACKED_DEPTH, PACKED_SPARE = 4, 256

Routine = IntEnum(
    "Routine",
    "CAST QUANTIZE DEQUANTIZE RANGES COSTS HISTOGRAM STAGE PACK PRODUCT GGML_ENCODE GGML_DECODE "
    "WIDE_STAGE PACK_FILTERS CONVOLVE GRID_TILE ROUND_TILE LOOK_UP",
    start=0,
)
Type = ctypes.c_int32 * len(KernelType._fields)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class QtOp(ctypes.Structure):
    """`qt_op`: the frozen parameters of any op."""

    _fields_ = [
        *_fields(Type, "source target scale_type offset_type"),
        *_fields(ctypes.c_int32, "reciprocal offset_rule rounding wrap as_onnx distribute stats"),
        *_fields(ctypes.c_int32, "candidates signed_scales"),
        *_fields(ctypes.c_int32, "variant stage_offset lowest highest shift"),
        *_fields(ctypes.c_uint32 * 2, "prefixes"),
        *_fields(ctypes.c_int32, "a_offset b_transposed"),
        *_fields(ctypes.c_int64 * 3, "shape block"),
        *_fields(ctypes.c_int64, "stage_columns depth columns"),
        *_fields(ctypes.c_double, "source_scale source_offset offset global_scale"),
    ]


class QtCall(ctypes.Structure):
    """`qt_call`: one chunk, and its tally."""

    _fields_ = [
        *_fields(ctypes.c_int64, "start count"),
        *_fields(ctypes.c_void_p, "data out scale offset table packed"),
        *_fields(ctypes.c_int64, "saturated nans unfit subnormal"),
        *_fields(ctypes.c_double, "signal noise max_error output_signal output_noise"),
    ]


class Core:
    """One instruction set's library. Calls release the GIL."""

    def __init__(self, path: str) -> None:
        try:
            self.library = ctypes.CDLL(path)
            self._execute = self.library.qt_execute
        except (OSError, AttributeError) as error:
            raise DeviceError(
                f"the compiled core does not load: {error}; reinstall qtool"
            ) from None

    def execute(
        self, routine: int, op: QtOp, start: int, count: int, *buffers: NDArray | None
    ) -> QtCall:
        """Call a routine with the buffers of `QtCall`, in its order. The result holds the tally."""
        call = QtCall(start, count, *[None if b is None else b.ctypes.data for b in buffers])
        if self._execute(routine, ctypes.byref(op), ctypes.byref(call)):
            raise MemoryError
        return call


@cache
def load(isa: str) -> Core:
    return Core(_path(isa))


@cache
def supported() -> list[str]:
    """Return the instruction sets that are built and that this CPU has, the best last."""
    built = [isa for isa in INSTRUCTION_SETS if os.path.exists(_path(isa))]
    if not built and os.path.exists(os.path.join(FOLDER, "..", "..", "CMakeLists.txt")):
        raise DeviceError(
            "cpu-vectorised is not built in this checkout: with GCC or Clang as the C compiler, "
            "run `pip install -e .` in it"
        )
    if not built:
        raise DeviceError(
            "cpu-vectorised was not built, since qtool was installed without a C compiler that it "
            "can use: install GCC or Clang, then reinstall qtool"
        )
    return [isa for isa in built if load(built[0]).library.qt_supports(isa.encode())]


def _path(isa: str) -> str:
    return os.path.join(FOLDER, f"core-{isa}{system.LIBRARY_SUFFIX}")
