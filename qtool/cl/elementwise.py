"""The host's side of cast and dequantize."""

from __future__ import annotations

from qtool.cl import geometry, operands
from qtool.cl.lanes import Lane
from qtool.cl.programs import Defines, constant
from qtool.ops.base import Chunk, Tally
from qtool.ops.cast import Cast
from qtool.ops.dequantize import Dequantize


def cast(op: Cast, lane: Lane, chunk: Chunk) -> Tally:
    run = geometry.run_length(op.source, op.target)
    launch = geometry.elementwise(lane.traits, chunk.count, run)
    defines: Defines = {
        **launch.defines,
        "SOURCE": op.source,
        "SOURCE_BITS": op.source.bits,
        "TARGET": op.target,
        "WRAP": op.wrap,
        "ROUNDING": constant(op.rounding),
    }
    data, out = lane.upload("data", chunk.data), lane.buffer("out", chunk.out.nbytes)
    lane.launch("cast", defines, launch.groups, data, chunk.count, out, lane.totals())
    lane.download("out", chunk.out)
    tally = lane.finish()
    operands.clear_spare_half(chunk, op.target)
    return tally


def dequantize(op: Dequantize, lane: Lane, chunk: Chunk) -> Tally:
    assert chunk.given
    operands.check_scales(lane.traits, op.encoding, chunk.given.scale)
    run = geometry.run_length(op.encoding.dtype, op.target)
    launch = geometry.elementwise(lane.traits, chunk.count, run)
    index = geometry.indexing(op.encoding.grid, chunk, run)
    defines: Defines = {
        **launch.defines,
        **index.defines,
        **operands.encoding_defines(op.encoding),
        "TARGET": op.target,
        "DISTRIBUTE": op.distribute,
    }
    lane.launch(
        "dequantize",
        defines,
        launch.groups,
        lane.upload("data", chunk.data),
        chunk.count,
        index.grid,
        operands.encoding_struct(op.encoding),
        lane.upload("scale", chunk.given.scale),
        lane.upload("offset", chunk.given.offset),
        lane.buffer("out", chunk.out.nbytes),
        lane.totals(),
    )
    lane.download("out", chunk.out)
    return lane.finish()
