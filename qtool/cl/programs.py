"""Programs: put together from the .cl files, built once, and kept on disk."""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from qtool.cl.driver import HOW_TO_GET, Traits, cl, describe
from qtool.devices.kernel_type import KernelType, kernel_type
from qtool.errors import DeviceError
from qtool.ops.rule import Rule
from qtool.types.dtype import DType

Define = int | str | DType | KernelType | Rule
Defines = Mapping[str, Define]

FOLDER = Path(__file__).parent
COMMON = ("prelude.cl", "../native/arithmetic.h", "convert.cl", "vectors.cl")
_CODES = ("grid.cl", "encoding.cl", "errors.cl", "codes.cl")
_PRODUCT = ("grid.cl", "columns.cl", "product.cl")
_GGML = ("ggml_lanes.cl", "../native/ggml_layout.h")
_GGML_SEARCHES = [f"../native/ggml_{name}.h" for name in ("fits", "methods", "grids", "encode")]
_RESULT = ("../native/wide.h", "result.cl")
# Each kernel is in the file of its name, which comes after COMMON and these.
NEEDS = {
    "cast": (),
    "quantize": _CODES,
    "quantize_blocks": (*_CODES, "range.cl"),
    "dequantize": ("grid.cl", "encoding.cl"),
    "ranges": ("grid.cl", "walk.cl", "range.cl"),
    "costs": ("grid.cl", "walk.cl"),
    "candidates": ("grid.cl", "encoding.cl"),
    "best": ("grid.cl", "encoding.cl"),
    "histogram": (),
    "stage": ("grid.cl", "columns.cl"),
    "copy_matrix": (),
    "row_sums": (),
    "product_portable": _PRODUCT,
    "product_tensor": _PRODUCT,
    "convolve": _RESULT,
    "wide_stage": _RESULT,
    "ggml_encode": (*_GGML, *_GGML_SEARCHES, "errors.cl"),
    "ggml_row_means": ("ggml_lanes.cl",),
    "ggml_decode": _GGML,
}
TOTALS = (32, 32)  # sets of counters, and the words from one to the next


def constant(name: str, prefix: str = "") -> str:
    """Return the name that arithmetic.h has for one of Python's literals."""
    return f"QT_{prefix}{name}".upper().replace("-", "_")


def _literal(value: Define) -> str:
    if isinstance(value, DType | KernelType):
        fields = kernel_type(value) if isinstance(value, DType) else value
        return f"((qt_type){{{', '.join(map(str, fields))}}})"
    if isinstance(value, Rule):
        offset, rounding = constant(value.offset, "OFFSET_"), constant(value.rounding)
        return f"((qt_rule){{{value.reciprocal:d}, {offset}, {rounding}}})"
    return value if isinstance(value, str) else f"{value:d}"


def _argument_type(argument: object) -> np.dtype[Any] | None:
    if isinstance(argument, np.ndarray):
        return np.dtype((np.void, argument.nbytes))
    return np.dtype(np.uint32) if isinstance(argument, int) else None


@cache
def _text(name: str) -> str:
    return f'#line 1 "{name}"\n' + (FOLDER / name).read_text("utf-8")


def source(name: str, defines: Defines, traits: Traits) -> str:
    """Return the whole text of the program that holds this kernel."""
    defaults: Defines = {
        "HAS_DIVISION": traits.division,
        "HAS_FLOAT64": traits.float64,
        "HAS_DENORMALS": traits.denormals,
        "PTX": traits.ptx,
        "GROUP_SIZE": traits.group_size,
        "TOTAL_SETS": TOTALS[0],
        "TOTAL_PITCH": TOTALS[1],
        "WIDTH": 1,
        "VECTORS": 1,
        "RAGGED": True,
        "DIMENSIONS": 0,
        "ALONG_VECTOR": "SAME_BLOCK",
        "WIDE_INDEX": False,
        "SIGNED_SCALES": False,
    }
    lines = [f"#define {key} {_literal(value)}\n" for key, value in {**defaults, **defines}.items()]
    return "".join([*lines, *map(_text, (*COMMON, *NEEDS[name], f"{name}.cl"))])


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("QTOOL_CACHE_DIR") or Path(home, "qtool"))


class Programs:
    """The built programs of one device, each with one kernel. Any thread may ask for one."""

    def __init__(self, context: Any, traits: Traits) -> None:
        self.context, self.device = context, context.devices[0]
        self._options = ["-cl-std=CL1.2", "-w"]
        if traits.division:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if not traits.denormals:
            self._options.append("-cl-denorms-are-zero")
        self._kernels: dict[str, Any] = {}
        self._lock = threading.Lock()
        self.launching = threading.Lock()  # a kernel holds its arguments until it is enqueued

    def kernel(
        self, name: str, defines: Defines, traits: Traits, arguments: Iterable[object]
    ) -> Any:
        """Return the kernel, for arguments like these. Its program is built only once."""
        text = source(name, defines, traits)
        # pyopencl warns of a driver's remarks, and its older versions of a kernel's reused name.
        with self._lock, warnings.catch_warnings(action="ignore"):
            if text not in self._kernels:
                try:
                    kernel = cl.Kernel(self._load_or_build(text), name)
                except cl.Error:
                    self.check_compiler()  # if no program builds, that is the cause to report
                    raise
                # Left to guess, pyopencl takes 25 microseconds over an argument that is no buffer.
                kernel.set_scalar_arg_dtypes([_argument_type(argument) for argument in arguments])
                self._kernels[text] = kernel
            return self._kernels[text]

    def check_compiler(self) -> None:
        """Refuse a driver that builds nothing, as one does that is older than the CPU."""
        try:
            with warnings.catch_warnings(action="ignore"):
                self._load_or_build("kernel void probe(global int *x) { *x = 1; }")
        except cl.Error as error:
            raise DeviceError(
                f"the OpenCL driver of {describe(self.device)} cannot build any program: "
                f"{HOW_TO_GET}"
            ) from error

    def _load_or_build(self, text: str) -> Any:
        key = [describe(self.device), self.device.platform.version, *self._options, text]
        path = cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.bin"
        with suppress(OSError, cl.Error):
            # Drivers crash on damaged binaries, so a file starts with the digest of the rest.
            content = path.read_bytes()
            if content[:32] == hashlib.sha256(content[32:]).digest():
                return cl.Program(self.context, [self.device], [content[32:]]).build(self._options)
        program = cl.Program(self.context, text).build(self._options, cache_dir=False)
        with suppress(OSError):
            _store(path, program)
        return program


def _store(path: Path, program: Any) -> None:
    """Write the file under another name first, so that other runs see all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        # PoCL compiles once more to give a binary, so it is asked only when there is a place.
        draft, binary = Path(folder, path.name), program.binaries[0]
        draft.write_bytes(hashlib.sha256(binary).digest() + binary)
        draft.replace(path)
