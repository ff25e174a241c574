"""`qtool devices`. It asks each device to prepare real ops, so there is no second list."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from qtool.arrays import Entry, Memory, Reader
from qtool.devices import MODULES, open_device
from qtool.devices.base import Device
from qtool.errors import DeviceError
from qtool.plan.cast import CastPlanner
from qtool.plan.dequantize import DequantizePlanner
from qtool.plan.gemm import GemmPlanner
from qtool.plan.ggml import GgmlPlanner
from qtool.plan.job import Job
from qtool.plan.options import (
    GEMM_TYPES,
    CastOptions,
    DequantizeOptions,
    GemmOptions,
    QuantizeOptions,
)
from qtool.plan.quantize import QuantizePlanner
from qtool.types import table as dtypes
from qtool.types.dtype import DType
from qtool.types.ggml import GGML_TYPES
from qtool.types.table import FLOAT32, INT8, INT32


def survey() -> dict[str, Any]:
    devices = []
    for name in MODULES:
        try:
            open_device(name)
        except DeviceError as error:
            devices.append({"name": name, "available": False, "reason": str(error)})
            continue
        module = importlib.import_module(f"qtool.devices.{MODULES[name]}")
        several = getattr(module, "list_devices", None)
        selectors = [f"{name}:{i}" for i in range(len(several()))] if several else [name]
        devices += [_describe(name, selector) for selector in selectors]
    return {"op": "devices", "devices": devices}


def _describe(name: str, selector: str) -> dict[str, Any]:
    try:
        device = open_device(selector)[0]
    except DeviceError as error:
        return {"name": name, "selector": selector, "available": False, "reason": str(error)}
    supported: dict[str, list[str]] = {}
    missing: dict[str, dict[str, str]] = {}
    for op, label, job in _jobs():
        reason = _refusal(device, job)
        if reason:
            missing.setdefault(op, {})[label] = reason
        else:
            supported.setdefault(op, []).append(label)
    return {
        "name": name,
        "selector": selector,
        "available": True,
        "description": device.description,
        "types": supported,
        "missing": missing,
    }


def _refusal(device: Device, job: Job) -> str | None:
    try:
        for op in job.ops:
            device.prepare(op)
    except DeviceError as error:
        return str(error)
    return None


def _sample(dtype: DType, width: int = 32) -> Entry[Reader]:
    data = np.zeros(dtype.length(32 * width), dtype.storage)
    return Entry("", Memory(dtype, (32, width), data))


def _jobs() -> Iterator[tuple[str, str, Job]]:
    for dtype in dtypes.WIDE_FLOATS:
        yield "quantize from", dtype.name, QuantizePlanner(QuantizeOptions()).plan(_sample(dtype))
    for dtype in dtypes.QUANTIZED_TYPES:
        options = QuantizeOptions(dtype=dtype, scale=1.0 if dtype is INT32 else None)
        yield "quantize", dtype.name, QuantizePlanner(options).plan(_sample(FLOAT32))
    for dtype in dtypes.QUANTIZED_TYPES:
        yield (
            "dequantize",
            dtype.name,
            DequantizePlanner(DequantizeOptions(scale=1.0)).plan(_sample(dtype)),
        )
    for dtype in GGML_TYPES:
        planner = GgmlPlanner(QuantizeOptions(dtype=dtype))
        yield "quantize", dtype.name, planner.plan(_sample(FLOAT32, dtype.group))
        blocks = _sample(dtype, dtype.group)
        yield "dequantize", dtype.name, DequantizePlanner(DequantizeOptions()).plan(blocks)
    for dtype in dtypes.ELEMENT_TYPES:
        yield "cast", dtype.name, CastPlanner(CastOptions(dtype=dtype)).plan(_sample(FLOAT32))
    for dtype in GEMM_TYPES:
        product = GemmOptions(
            b=_sample(INT8), dtype=dtype, multiplier=None if dtype is INT32 else 1.0
        )
        yield "requantize-gemm", dtype.name, GemmPlanner(product).plan(_sample(INT8))
    wide = GemmOptions(multiplier=1.0, match="litert-ref")
    yield "requantize-gemm", "float64 stage", GemmPlanner(wide).plan(_sample(INT32))
