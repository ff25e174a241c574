"""cpu-vectorised: each op as a call into the compiled core. The stream supplies the threads."""

from __future__ import annotations

import os
import threading
from typing import Any, get_args

import numpy as np

from qtool.devices import cpu_vectorised_abi as abi
from qtool.devices.base import Device, SharedWork
from qtool.devices.cpu_vectorised_abi import Core, QtOp, Routine
from qtool.devices.ggml_type import ggml_type
from qtool.devices.kernel_type import kernel_type
from qtool.errors import DeviceError
from qtool.ops.base import Chunk, Encoding, Kernel, Loading, Op, Rounding, Tally
from qtool.ops.calibrate import Costs, Histogram, Ranges
from qtool.ops.cast import Cast
from qtool.ops.convolution import Convolution, as_convolution, is_convolution
from qtool.ops.dequantize import Dequantize
from qtool.ops.gemm import Product, Stage, Variant, WideStage
from qtool.ops.ggml import DecodeBlocks, EncodeBlocks
from qtool.ops.ggml.grid_tile import RoundGridTile
from qtool.ops.look_up import LookUp
from qtool.ops.quantize import Quantize
from qtool.ops.round_tile import RoundTile
from qtool.ops.rule import Rule
from qtool.types.dtype import NDArray
from qtool.types.table import offset_dtype

ROUNDINGS, VARIANTS = get_args(Rounding), get_args(Variant)
PACK_VALUES = 1 << 19  # about how much of B one thread reads and packs at a time

Fields = dict[str, Any]


class Vectorised(Device):
    name = "cpu-vectorised"
    any_chunk = True
    product_rows = 128

    def __init__(self, isa: str, core: Core) -> None:
        self.description = isa
        self.core = core

    def prepare(self, op: Op) -> Kernel:
        if is_convolution(op):
            return ConvolutionKernel(self.core, op)
        if isinstance(op, Product):
            return ProductKernel(self.core, op)
        if isinstance(op, RoundTile | RoundGridTile):
            return _tile_kernel(self.core, op)
        if isinstance(op, EncodeBlocks | DecodeBlocks):
            return _ggml_kernel(self.core, op)
        routine, fields, table = _describe(op)
        core, qt_op = self.core, QtOp(**fields)

        def kernel(chunk: Chunk) -> Tally:
            parameters = chunk.given or chunk.chosen or chunk.candidates or (None, None)
            own, weights = qt_op, chunk.weights
            if weights is not None:
                own = QtOp.from_buffer_copy(qt_op)
                own.columns = weights.size
            return _tally(core.execute(routine, own, *chunk[:4], *parameters, table, weights))

        return kernel


class ProductKernel:
    """Its first callers share the work of reading and packing B, a few stored lines at a time."""

    def __init__(self, core: Core, op: Product) -> None:
        self.core, self.op = core, op
        self.table: NDArray | None
        fields, self.table = _stage(op.stage) if op.stage else ({}, None)
        fields.update(source=kernel_type(op.a_dtype), offset_type=kernel_type(op.b.dtype))
        fields.update(a_offset=op.a_offset, b_transposed=op.transposed)
        self.qt_op = QtOp(depth=op.depth, columns=op.columns, **fields)
        padded = op.depth + -op.depth % abi.PACKED_DEPTH
        self.packed = np.empty(padded * op.columns + abi.PACKED_SPARE, np.uint8)
        self.offsets = np.ascontiguousarray(op.b_offset, np.int32)
        self.sums, self.adding = np.zeros(op.columns, np.uint32), threading.Lock()
        lines, length = op.b.shape
        # A power of two, so that pieces hold whole panels and whole steps of the packed layout.
        fewest = 1 if op.transposed else abi.PACKED_DEPTH
        self.lines = max(fewest, PACK_VALUES >> (length - 1).bit_length())
        self.unpacked = SharedWork(range(0, lines, self.lines))

    def __call__(self, chunk: Chunk) -> Tally:
        self.unpacked.complete(self._pack)
        buffers = self.sums, self.offsets, self.table, self.packed
        return _tally(self.core.execute(Routine.PRODUCT, self.qt_op, *chunk[:4], *buffers))

    def _pack(self, first: int) -> None:
        lines, length = self.op.b.shape
        count = min(self.lines, lines - first)
        piece = self.op.b.chunk(first * length, count * length)
        totals = self.sums[first : first + count] if self.op.transposed else self.sums
        sums = np.zeros_like(totals)
        self.core.execute(Routine.PACK, self.qt_op, first, count, piece, self.packed, sums)
        with self.adding:
            totals += sums


def _ggml_kernel(core: Core, op: EncodeBlocks | DecodeBlocks) -> Kernel:
    if isinstance(op, EncodeBlocks):
        routine, table = Routine.GGML_ENCODE, ggml_type(op.target)
        fields: Fields = {"source": kernel_type(op.source), "stats": op.stats}
    else:
        routine, table = Routine.GGML_DECODE, ggml_type(op.source)
        fields = {"target": kernel_type(op.target)}

    def kernel(chunk: Chunk) -> Tally:
        importance = chunk.given.scale if chunk.given else None
        columns = 0 if importance is None else importance.size
        qt_op = QtOp(**fields, depth=table.size, columns=columns)
        return _tally(core.execute(routine, qt_op, *chunk[:4], importance, None, table))

    return kernel


def _tile_kernel(core: Core, op: RoundTile | RoundGridTile) -> Kernel:
    routine, table = Routine.ROUND_TILE, None
    if isinstance(op, RoundGridTile):
        grid, routine = op.target.element, Routine.GRID_TILE
        table = np.ascontiguousarray(grid.table.T)
        fields: Fields = {"candidates": len(grid.table), "depth": len(table), "lowest": grid.lowest}
        fields.update(variant=op.target.has_even_signs)
    elif op.encoding:
        fields = _rule(op.rule) | {"target": kernel_type(op.encoding.dtype, op.encoding.narrow)}
    else:
        fields, table = {"lowest": min(op.levels), "highest": max(op.levels)}, op.nearest

    def kernel(chunk: Chunk) -> Tally:
        assert chunk.given
        qt_op = QtOp(columns=chunk.data.shape[-1], **fields)
        return _tally(core.execute(routine, qt_op, *chunk[:4], *chunk.given, table))

    return kernel


class ConvolutionKernel:
    """Its first caller packs the weights."""

    def __init__(self, core: Core, op: Convolution | Product) -> None:
        self.core, self.op, self.packing = core, op, threading.Lock()
        self.table: NDArray | None
        fields, self.table = _stage(op.stage) if op.stage else ({}, None)
        source = op.a_dtype if isinstance(op, Product) else op.source
        self.qt_op = QtOp(**fields | {"source": kernel_type(source)})
        self.buffers: list[NDArray | None] = []

    def __call__(self, chunk: Chunk) -> Tally:
        with self.packing:
            self.buffers = self.buffers or self._pack()
        return _tally(self.core.execute(Routine.CONVOLVE, self.qt_op, *chunk[:4], *self.buffers))

    def _pack(self) -> list[NDArray | None]:
        op = as_convolution(self.op) if isinstance(self.op, Product) else self.op
        filters, rows, columns, depth = op.weights.shape
        # Enough for any instruction set. The pages that this one leaves alone take no memory.
        packed = np.empty(4 * (filters + 16 * op.groups) * rows * columns * (depth + 3) + 64, "u1")
        weights, shape = np.ascontiguousarray(op.weights, np.int16), np.array(op.fields(), np.int64)
        self.core.execute(Routine.PACK_FILTERS, self.qt_op, 0, 0, weights, packed, None, shape)
        return [weights.reshape(filters, -1).sum(1, np.int64), shape, self.table, packed]


def _tally(c: abi.QtCall) -> Tally:
    errors = c.signal, c.noise, c.max_error, c.output_signal, c.output_noise
    return Tally(c.saturated, c.nans, c.unfit, c.subnormal, *errors)


def _describe(op: Op) -> tuple[int, Fields, NDArray | None]:
    """Return an op's routine, its fields of `QtOp`, and its table."""
    fields: Fields
    match op:
        case Quantize():
            fields = _source(op.source) | _encoding(op.encoding, "target") | _rule(op.rule)
            ratios = np.array(op.fit.ratios, np.float32) if op.fit else None
            fields.update(stats=op.stats, candidates=len(op.fit.ratios) if op.fit else 0)
            fields.update(signed_scales=bool(op.fit and op.fit.signed))
            return Routine.QUANTIZE, fields, ratios
        case Dequantize():
            fields = {"target": kernel_type(op.target), "distribute": op.distribute}
            return Routine.DEQUANTIZE, fields | _encoding(op.encoding, "source"), None
        case Cast():
            fields = {"source": kernel_type(op.source), "target": kernel_type(op.target)}
            fields.update(wrap=op.wrap, as_onnx=op.as_onnx)
            return Routine.CAST, fields | _rule(Rule(rounding=op.rounding)), None
        case Stage():
            return Routine.WIDE_STAGE if isinstance(op, WideStage) else Routine.STAGE, *_stage(op)
        case Ranges():
            return Routine.RANGES, _source(op.source) | _encoding(op.encoding, "target"), None
        case Costs():
            fields = _source(op.source) | _encoding(op.encoding, "target") | _rule(op.rule)
            return Routine.COSTS, fields | {"candidates": op.candidates}, None
        case Histogram():
            fields = {"shift": op.shift, "prefixes": op.prefixes}
            return Routine.HISTOGRAM, fields | _source(op.source), None
        case LookUp():
            return Routine.LOOK_UP, {}, op.table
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
