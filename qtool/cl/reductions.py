"""The host's side of the reductions that scales are chosen from."""

from __future__ import annotations

import numpy as np

from qtool.cl import geometry, operands
from qtool.cl.programs import Defines
from qtool.cl.queues import Buffer, Queue
from qtool.ops.base import Chunk, Tally
from qtool.ops.calibrate import HISTOGRAM_BITS, Costs, Histogram, Ranges
from qtool.types.grid import ceil_div


def _reduce(
    name: str,
    defines: Defines,
    op: Ranges | Costs,
    queue: Queue,
    chunk: Chunk,
    data: Buffer,
    *buffers: Buffer,
) -> None:
    """Launch a kernel that folds each block's values into a result, by the walk of walk.cl."""
    grid, width = op.encoding.grid, geometry.vector_width(op.source.dtype)
    launch, *structs = geometry.walk(queue.traits, grid, chunk, width)
    queue.launch(
        name,
        {**launch.defines, **operands.loading_defines(op.source), **defines},
        (*launch.groups, op.candidates if isinstance(op, Costs) else 1),
        data,
        chunk.count,
        operands.loading_struct(op.source),
        *structs,
        len(grid.window(chunk.start, chunk.count)),
        *buffers,
    )


def enqueue_ranges(op: Ranges, queue: Queue, chunk: Chunk, data: Buffer, blocks: int) -> Buffer:
    """Find each block's range, and leave it on the device in the buffer "ranges"."""
    out = queue.zeros("ranges", 8 * blocks)
    _reduce("ranges", {}, op, queue, chunk, data, out)
    return out


def enqueue_costs(
    op: Costs, queue: Queue, chunk: Chunk, data: Buffer, blocks: int, scale: Buffer, offset: Buffer
) -> Buffer:
    """Sum each candidate's errors, and leave them on the device in the buffer "costs"."""
    out = queue.zeros("costs", 8 * blocks * op.candidates)
    defines: Defines = {"CODES": operands.encoding_defines(op.encoding)["CODES"], "RULE": op.rule}
    weights, period = None, 0
    if chunk.weights is not None:  # a vector may run past the end of their period
        period = chunk.weights.size
        longer = np.resize(chunk.weights, period + geometry.vector_width(op.source.dtype))
        weights = queue.parameters("weights", longer)
    defines = {**defines, "WEIGHTED": period > 0}
    _reduce("costs", defines, op, queue, chunk, data, scale, offset, weights, period, out)
    return out


def ranges(op: Ranges, queue: Queue, chunk: Chunk) -> Tally:
    enqueue_ranges(op, queue, chunk, queue.upload("data", chunk.data), chunk.out.size // 2)
    queue.download("ranges", chunk.out)
    return queue.finish(counted=False)


def costs(op: Costs, queue: Queue, chunk: Chunk) -> Tally:
    assert chunk.candidates
    operands.check_magnitudes(queue.traits, chunk.candidates.scale)
    data, blocks = queue.upload("data", chunk.data), chunk.out.size // op.candidates
    scale, offset = (queue.upload(*pair) for pair in chunk.candidates._asdict().items())
    enqueue_costs(op, queue, chunk, data, blocks, scale, offset)
    queue.download("costs", chunk.out)
    return queue.finish(counted=False)


def histogram(op: Histogram, queue: Queue, chunk: Chunk) -> Tally:
    traits, width = queue.traits, geometry.vector_width(op.source.dtype)
    # Every work-group has bins of its own to clear and hand over, so there are few.
    groups = min(ceil_div(chunk.count, 16 * width * traits.group_size), 8 * traits.units)
    queue.launch(
        "histogram",
        {"WIDTH": width, "BINS": 1 << HISTOGRAM_BITS, **operands.loading_defines(op.source)},
        (groups,),
        queue.upload("data", chunk.data),
        chunk.count,
        operands.loading_struct(op.source),
        op.shift,
        *map(int, op.prefixes),
        queue.zeros("out", chunk.out.nbytes),
        queue.totals,
    )
    queue.download("out", chunk.out)
    return queue.finish()
