"""Bit-exact quantization. What docs/reference/python.md does not describe is private."""

from __future__ import annotations

import importlib

from qtool.errors import CheckError, DeviceError, Error, InputError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from qtool.api.arrays import cast, dequantize, load, load_all, quantize, requantize_gemm, save
    from qtool.api.convert import convert
    from qtool.api.observe import observe
    from qtool.api.tensor import Tensor
    from qtool.api.trace import trace
    from qtool.api.verify import verify

__version__ = "0.3.0"

__all__ = [
    "CheckError",
    "DeviceError",
    "Error",
    "InputError",
    "Tensor",
    "cast",
    "convert",
    "dequantize",
    "load",
    "load_all",
    "observe",
    "quantize",
    "requantize_gemm",
    "save",
    "trace",
    "verify",
]
_OWN_MODULES = ("convert", "observe", "trace", "verify")  # the other names are in api/arrays.py


def __getattr__(name: str) -> object:
    # The command sets up its process before NumPy loads, so importing the package must not load it.
    if name in __all__:
        module = importlib.import_module(f"qtool.api.{name if name in _OWN_MODULES else 'arrays'}")
        return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'qtool' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
