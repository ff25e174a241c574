"""The device table. A device is one module and one row, imported only when it is asked for."""

from __future__ import annotations

import importlib
import os
import re

from qtool.devices.base import Device
from qtool.errors import DeviceError, InputError

MODULES = {"cpu-ref": "cpu_ref", "cpu-vectorised": "cpu_vectorised", "cl": "opencl"}
ALIASES = {"cpu": "cpu-vectorised", "cpu-vectorized": "cpu-vectorised"}


def open_device(name: str | None = None) -> tuple[Device, str | None]:
    """Return the named device, and a warning if a better one did not work."""
    name = (name or os.environ.get("QTOOL_DEVICE") or "auto").strip().lower()
    if name == "auto":
        try:
            return open_device("cpu-vectorised")
        except DeviceError as error:
            return open_device("cpu-ref")[0], f"using cpu-ref, which is slow: {error}"
    kind, _, selector = ALIASES.get(name, name).partition(":")
    if kind not in MODULES or (selector and not re.fullmatch(r"cl:(gpu|\d+)", name)):
        choices = ", ".join(["auto", *MODULES, "cl:gpu", "cl:N"])
        raise InputError(f"there is no device {name!r}: choose from {choices}")
    device: Device = importlib.import_module(f"{__name__}.{MODULES[kind]}").open_device(selector)
    return device, device.notice
