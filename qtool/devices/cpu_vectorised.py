"""cpu-vectorised: each op as a call into the compiled core. The stream supplies the threads."""

from __future__ import annotations

import os
import threading
from typing import Any, get_args

import numpy as np

from qtool.devices import cpu_vectorised_abi as abi
from qtool.devices.base import Device
from qtool.devices.cpu_vectorised_abi import Core, Entry, Parameters
from qtool.devices.kernel_type import kernel_type
from qtool.errors import DeviceError
from qtool.ops.base import Chunk, Encoding, Kernel, Loading, Op, Rounding, Tally
from qtool.ops.calibrate import Costs, Histogram, Ranges
from qtool.ops.cast import Cast
from qtool.ops.dequantize import Dequantize
from qtool.ops.gemm import Product, Stage, Variant
from qtool.ops.quantize import Quantize
from qtool.ops.rule import Rule
from qtool.types.dtype import NDArray
from qtool.types.table import offset_dtype

ROUNDINGS, VARIANTS = get_args(Rounding), get_args(Variant)
PACK_COLUMNS = 256  # columns of B that one thread packs at a time

Fields = dict[str, Any]


class Vectorised(Device):
    name = "cpu-vectorised"
    any_chunk = True
    product_rows = 128

    def __init__(self, isa: str, core: Core) -> None:
        self.description = isa
        self.core = core

    def prepare(self, op: Op) -> Kernel:
        if isinstance(op, Product):
            return ProductKernel(self.core, op)
        entry, fields, table = _describe(op)
        core, parameters = self.core, Parameters(**fields)
        return lambda chunk: _run(core, entry, parameters, *_buffers(chunk), table)


class ProductKernel:
    """Its first callers share the work of packing B."""

    def __init__(self, core: Core, op: Product) -> None:
        self.core, self.op = core, op
        depth, self.columns = op.depth, op.columns
        self.table: NDArray | None
        fields, self.table = _stage(op.stage) if op.stage else ({}, None)
        fields["source"] = kernel_type(op.a_dtype)
        self.parameters = Parameters(
            offset_type=kernel_type(op.b.dtype),
            a_offset=op.a_offset,
            b_transposed=op.transposed,
            depth=depth,
            columns=self.columns,
            **fields,
        )
        self.packed = np.empty(core.run(Entry.PACKED_SIZE, self.parameters, 0, 0)[0], np.uint8)
        self.unpacked = {first: threading.Lock() for first in range(0, self.columns, PACK_COLUMNS)}

    def __call__(self, chunk: Chunk) -> Tally:
        for wait in (False, True):  # take the parts that are free, then wait for the others
            for first, lock in self.unpacked.copy().items():
                if lock.acquire(wait):
                    try:
                        self._pack(first)
                    finally:
                        lock.release()
        return _run(
            self.core, Entry.PRODUCT, self.parameters, *_buffers(chunk), self.table, self.packed
        )

    def _pack(self, first: int) -> None:
        if first in self.unpacked:
            count = min(PACK_COLUMNS, self.columns - first)
            buffers = (
                self.op.b.values(),
                self.packed,
                None,
                np.ascontiguousarray(self.op.b_offset, np.int32),
            )
            _run(self.core, Entry.PACK, self.parameters, first, count, *buffers)
            del self.unpacked[first]


def _buffers(chunk: Chunk) -> tuple[Any, ...]:
    """The fields of `Call`, which has one pair of pointers for any kind of parameters."""
    return (*chunk[:4], *(chunk.given or chunk.chosen or chunk.candidates or (None, None)))


def _run(core: Core, entry: int, parameters: Parameters, *arguments: Any) -> Tally:
    status, c = core.run(entry, parameters, *arguments)
    if status < 0:
        raise MemoryError
    return Tally(c.saturated, c.nans, c.unfit, c.subnormal, c.signal, c.noise, c.max_error)


def _describe(op: Op) -> tuple[int, Fields, NDArray | None]:
    """An op's entry point, its fields of `Parameters`, and its table."""
    fields: Fields
    match op:
        case Quantize():
            fields = _source(op.source) | _encoding(op.encoding, "target") | _rule(op.rule)
            ratios = np.array(op.fit.ratios, np.float32) if op.fit else None
            fields.update(stats=op.stats, candidates=len(op.fit.ratios) if op.fit else 0)
            return Entry.QUANTIZE, fields, ratios
        case Dequantize():
            fields = {"target": kernel_type(op.target), "distribute": op.distribute}
            return Entry.DEQUANTIZE, fields | _encoding(op.encoding, "source"), None
        case Cast():
            fields = {"source": kernel_type(op.source), "target": kernel_type(op.target)}
            fields.update(wrap=op.wrap, as_onnx=op.as_onnx)
            return Entry.CAST, fields | _rule(Rule(rounding=op.rounding)), None
        case Stage():
            return Entry.STAGE, *_stage(op)
        case Ranges():
            return Entry.RANGES, _source(op.source) | _encoding(op.encoding, "target"), None
        case Costs():
            fields = _source(op.source) | _encoding(op.encoding, "target") | _rule(op.rule)
            return Entry.COSTS, fields | {"candidates": op.candidates}, None
        case Histogram():
            fields = {"shift": op.shift, "prefixes": op.prefixes}
            return Entry.HISTOGRAM, fields | _source(op.source), None
    raise DeviceError(f"cpu-vectorised has no kernel for {type(op).__name__}: use --device cpu-ref")


def _source(source: Loading) -> Fields:
    scale, offset = (source.scale, source.offset) if source.dtype.quantized else (1, 0)
    return {"source": kernel_type(source.dtype), "source_scale": scale, "source_offset": offset}


def _encoding(encoding: Encoding, side: str) -> Fields:
    return {
        side: kernel_type(encoding.dtype, encoding.narrow),
        "scale_type": kernel_type(encoding.scale_dtype),
        "offset_type": kernel_type(offset_dtype(encoding.dtype)),
        "shape": encoding.grid.shape,
        "block": encoding.grid.block,
        "offset": encoding.offset or 0,
        "global_scale": encoding.global_scale,
    }


def _rule(rule: Rule) -> Fields:
    return {
        "reciprocal": rule.reciprocal or rule.offset == "fused",
        "offset_rule": ("after", "before", "fused").index(rule.offset),
        "rounding": ROUNDINGS.index(rule.rounding),
    }


def _stage(stage: Stage) -> tuple[Fields, NDArray]:
    columns = stage.bias.size
    repeated = np.arange(columns + abi.STAGE_REPEAT) % columns
    lists = [a[repeated].view(np.int32) for a in (stage.bias, stage.shift, stage.multiplier)]
    fields = {
        "source": kernel_type(stage.source),
        "target": kernel_type(stage.target),
        "variant": VARIANTS.index(stage.variant),
        "stage_offset": stage.offset,
        "lowest": stage.lowest,
        "highest": stage.highest,
        "stage_columns": columns,
        "shift": int(stage.shift.min()),
    }
    return fields, np.concatenate(lists)


def open_device(selector: str) -> Device:
    choices = abi.supported()
    isa = os.environ.get("QTOOL_ISA", "").strip().lower() or choices[-1]
    if isa not in choices:
        raise DeviceError(
            f"QTOOL_ISA is {isa!r}, which this CPU does not have: "
            f"unset it, or choose from {', '.join(choices)}"
        )
    return Vectorised(isa, abi.load(isa))
