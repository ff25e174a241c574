"""`qtool devices`. It asks each device to prepare real ops, so there is no second list."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from qtool.arrays import Entry, Memory, Reader
from qtool.devices import MODULES, open_device
from qtool.errors import DeviceError
from qtool.plan.job import Job
from qtool.plan.operations import planner_for
from qtool.plan.options import (
    GEMM_TYPES,
)
from qtool.types import table as dtypes
from qtool.types.dtype import DType
from qtool.types.ggml import EVERY_GGML_TYPE, GGML_TYPES
from qtool.types.table import FLOAT32, INT8, INT16, INT32, INT64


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
        devices += [{"name": name, "selector": one, **_describe(one)} for one in selectors]
    return {"op": "devices", "devices": devices}


def _describe(selector: str) -> dict[str, Any]:
    try:
        device = open_device(selector)[0]
        device.check()
    except DeviceError as error:
        return {"available": False, "reason": str(error)}
    types: dict[str, list[str]] = {}
    missing: dict[str, dict[str, str]] = {}
    for name, label, job in _jobs():
        try:
            for op in job.ops:
                device.prepare(op)
            types.setdefault(name, []).append(label)
        except DeviceError as error:
            missing.setdefault(name, {})[label] = str(error)
    found = {"description": device.description, "types": types, "missing": missing}
    return {"available": True, **found}


def _sample(dtype: DType, width: int = 32) -> Entry[Reader]:
    data = np.zeros(dtype.length(32 * width), dtype.storage)
    return Entry("", Memory(dtype, (32, width), data))


def _jobs() -> Iterator[tuple[str, str, Job]]:
    def job(op: str, source: DType, width: int = 32, **options: Any) -> Job:
        return planner_for(op, **options).plan(_sample(source, width))

    for dtype in dtypes.WIDE_FLOATS:
        yield "quantize from", dtype.name, job("quantize", dtype)
    for dtype in [*dtypes.QUANTIZED_TYPES, *GGML_TYPES]:
        given = 1.0 if dtype is INT32 else None
        yield "quantize", dtype.name, job("quantize", FLOAT32, 256, dtype=dtype, scale=given)
    for dtype in [*dtypes.QUANTIZED_TYPES, *EVERY_GGML_TYPE]:
        given = None if dtype.self_scaled else 1.0
        yield "dequantize", dtype.name, job("dequantize", dtype, 256, scale=given)
    for dtype in dtypes.ELEMENT_TYPES:
        yield "cast", dtype.name, job("cast", FLOAT32, dtype=dtype)
    gemm = "requantize-gemm"
    for dtype in GEMM_TYPES:
        given, a = None if dtype in (INT32, INT64) else 1.0, INT16 if dtype is INT64 else INT8
        yield gemm, dtype.name, job(gemm, a, b=_sample(INT8), dtype=dtype, multiplier=given)
    yield gemm, "float64 stage", job(gemm, INT32, multiplier=1.0, match="litert-ref")
