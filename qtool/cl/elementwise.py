"""The host's side of cast and dequantize."""

from __future__ import annotations

from qtool.cl import geometry, operands
from qtool.cl.programs import Defines, constant
from qtool.cl.queues import Queue
from qtool.ops.base import Chunk, Tally
from qtool.ops.cast import Cast
from qtool.ops.dequantize import Dequantize


def cast(op: Cast, queue: Queue, chunk: Chunk) -> Tally:
    width = geometry.vector_width(op.source, op.target)
    launch = geometry.elementwise(queue.traits, chunk.count, width)
    defines: Defines = {
        **launch.defines,
        "SOURCE": op.source,
        "SOURCE_BITS": op.source.bits,
        "TARGET": op.target,
        "WRAP": op.wrap,
        "AS_ONNX": op.as_onnx,
        "ROUNDING": constant(op.rounding),
    }
    data, out = queue.upload("data", chunk.data), queue.buffer("out", chunk.out.nbytes)
    queue.launch("cast", defines, launch.groups, data, chunk.count, out, queue.totals)
    queue.download("out", chunk.out)
    tally = queue.finish()
    operands.clear_spare_bits(chunk, op.target)
    return tally


def dequantize(op: Dequantize, queue: Queue, chunk: Chunk) -> Tally:
    assert chunk.given
    operands.check_scales(queue.traits, op.encoding, chunk.given.scale)
    width = geometry.vector_width(op.encoding.dtype, op.target)
    launch = geometry.elementwise(queue.traits, chunk.count, width)
    index = geometry.indexing(op.encoding.grid, chunk, width)
    defines: Defines = {
        **launch.defines,
        **index.defines,
        **operands.encoding_defines(op.encoding),
        "TARGET": op.target,
        "DISTRIBUTE": op.distribute,
    }
    queue.launch(
        "dequantize",
        defines,
        launch.groups,
        queue.upload("data", chunk.data),
        chunk.count,
        index.grid,
        operands.encoding_struct(op.encoding),
        queue.parameters("scale", chunk.given.scale),
        queue.parameters("offset", chunk.given.offset),
        queue.buffer("out", chunk.out.nbytes),
        queue.totals,
    )
    queue.download("out", chunk.out)
    return queue.finish()
