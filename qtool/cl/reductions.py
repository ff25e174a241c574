"""The host's side of the reductions that scales are chosen from."""

from __future__ import annotations

from qtool.cl import geometry, operands
from qtool.cl.lanes import Buffer, Lane
from qtool.cl.programs import Defines
from qtool.ops.base import Chunk, Tally
from qtool.ops.calibrate import HISTOGRAM_BITS, Costs, Histogram, Ranges
from qtool.types.grid import ceil_div


def _reduce(
    name: str,
    defines: Defines,
    op: Ranges | Costs,
    lane: Lane,
    chunk: Chunk,
    data: Buffer,
    *buffers: Buffer,
) -> None:
    grid, run = op.encoding.grid, geometry.run_length(op.source.dtype)
    launch, *structs = geometry.walk(lane.traits, grid, chunk, run)
    lane.launch(
        name,
        {**launch.defines, **operands.source_defines(op.source), **defines},
        (*launch.groups, op.candidates if isinstance(op, Costs) else 1),
        data,
        chunk.count,
        operands.source_struct(op.source),
        *structs,
        len(grid.window(chunk.start, chunk.count)),
        *buffers,
    )


def queue_ranges(op: Ranges, lane: Lane, chunk: Chunk, data: Buffer, blocks: int) -> Buffer:
    """Fill the buffer "ranges"."""
    out = lane.zeros("ranges", 8 * blocks)
    _reduce("ranges", {}, op, lane, chunk, data, out)
    return out


def queue_costs(
    op: Costs, lane: Lane, chunk: Chunk, data: Buffer, blocks: int, scale: Buffer, offset: Buffer
) -> Buffer:
    """Fill the buffer "costs"."""
    out = lane.zeros("costs", 8 * blocks * op.candidates)
    defines: Defines = {"CODES": op.encoding.dtype, "RULE": op.rule}
    _reduce("costs", defines, op, lane, chunk, data, scale, offset, out)
    return out


def ranges(op: Ranges, lane: Lane, chunk: Chunk) -> Tally:
    queue_ranges(op, lane, chunk, lane.upload("data", chunk.data), chunk.out.size // 2)
    lane.download("ranges", chunk.out)
    return lane.finish(counted=False)


def costs(op: Costs, lane: Lane, chunk: Chunk) -> Tally:
    assert chunk.candidates
    operands.check_magnitudes(lane.traits, chunk.candidates.scale)
    data, blocks = lane.upload("data", chunk.data), chunk.out.size // op.candidates
    scale, offset = (
        lane.upload("scale", chunk.candidates.scale),
        lane.upload("offset", chunk.candidates.offset),
    )
    queue_costs(op, lane, chunk, data, blocks, scale, offset)
    lane.download("costs", chunk.out)
    return lane.finish(counted=False)


def histogram(op: Histogram, lane: Lane, chunk: Chunk) -> Tally:
    traits, run = lane.traits, geometry.run_length(op.source.dtype)
    # Every work-group has bins of its own to clear and hand over, so there are few.
    groups = min(ceil_div(chunk.count, 16 * run * traits.group), 8 * traits.units)
    lane.launch(
        "histogram",
        {"RUN": run, "BINS": 1 << HISTOGRAM_BITS, **operands.source_defines(op.source)},
        (groups,),
        lane.upload("data", chunk.data),
        chunk.count,
        operands.source_struct(op.source),
        op.shift,
        *map(int, op.prefixes),
        lane.zeros("out", chunk.out.nbytes),
        lane.totals(),
    )
    lane.download("out", chunk.out)
    return lane.finish()
