"""The host's side of quantize: with given parameters, or with ones that the device chooses."""

from __future__ import annotations

import numpy as np

from qtool.cl import geometry, operands, reductions
from qtool.cl.programs import Defines
from qtool.cl.queues import Buffer, Queue
from qtool.ops.base import Chunk, Tally
from qtool.ops.calibrate import Costs, Fit, Ranges
from qtool.ops.quantize import Quantize
from qtool.types.dtype import NDArray
from qtool.types.grid import ceil_div

# In quantize_blocks.cl, a team of work-items shares each block.
TEAM_WIDTH = 16  # values that a member takes at a time
LONGEST_TEAM_BLOCK = 1 << 15  # longer blocks are too few to keep a GPU busy


def quantize(op: Quantize, queue: Queue, chunk: Chunk) -> Tally:
    stored = chunk.chosen if op.fit else chunk.given
    assert stored
    traits, encoding = queue.traits, op.encoding
    data, totals = queue.upload("data", chunk.data), queue.totals
    parameters = stored._asdict()
    if op.fit:
        scale, offset = (queue.buffer(role, 4 * stored.scale.size) for role in parameters)
    else:
        operands.check_scales(traits, encoding, stored.scale)
        scale, offset = (queue.parameters(role, array) for role, array in parameters.items())

    ranges = np.zeros(0, np.float32)
    layout: tuple[object, ...]
    if length := _team_block(op, queue):
        name, team = "quantize_blocks", min(length // TEAM_WIDTH, traits.group_size)
        shift = (team - 1).bit_length()
        defines = geometry.vector_defines(traits, chunk.count, TEAM_WIDTH)
        defines = {**defines, "SIGNED_SCALES": bool(op.fit and op.fit.signed)}
        groups, layout = ceil_div(stored.scale.size << shift, traits.group_size), (length, shift)
    else:
        if op.fit:
            _choose(op, op.fit, queue, chunk, data, scale, offset, totals)
        if op.fit and not traits.denormals:  # a range that is flushed leaves no sign in its scale
            ranges = np.empty(2 * stored.scale.size, np.float32)
            queue.download("ranges", ranges)
        name, width = "quantize", geometry.coding_width(traits, op.source.dtype, encoding.dtype)
        if encoding.grid.block[2] == 1:  # each value has parameters of its own to keep in registers
            width = min(width, 8)
        defines, (groups,) = geometry.elementwise(traits, chunk.count, width)
        index = geometry.indexing(encoding.grid, chunk, width)
        defines, layout = {**defines, **index.defines}, (index.grid,)

    partials = np.zeros((groups * op.stats, 2, 2), np.float32)
    queue.launch(
        name,
        {**defines, **_defines(op)},
        (groups,),
        data,
        chunk.count,
        operands.loading_struct(op.source),
        *layout,
        operands.encoding_struct(encoding),
        scale,
        offset,
        queue.buffer("out", chunk.out.nbytes),
        totals,
        queue.buffer("partials", partials.nbytes),
    )
    queue.download("out", chunk.out)
    if op.stats:
        queue.download("partials", partials)
    for role, array in parameters.items():
        if op.fit and array is not None:
            queue.download(role, array)
    tally = queue.finish()

    operands.clear_spare_bits(chunk, encoding.dtype)
    if ranges.size:
        operands.check_magnitudes(traits, np.abs(ranges).reshape(2, -1).max(axis=0))
        operands.check_scales(traits, encoding, stored.scale)
    if op.stats:
        tally_errors(tally, partials)
    return tally


def tally_errors(tally: Tally, partials: NDArray) -> None:
    """Fill in the error sums from each work-group's `Errors` of errors.cl."""
    tally.signal, tally.noise = _sum_squares(partials[:, 0]), _sum_squares(partials[:, 1])
    tally.max_error = float(partials[:, 1, 0].max())


def _defines(op: Quantize) -> Defines:
    types = {**operands.loading_defines(op.source), **operands.encoding_defines(op.encoding)}
    return {**types, "RULE": op.rule, "STATS": op.stats}


def _team_block(op: Quantize, queue: Queue) -> int | None:
    """Return a block's length, if one pass can find both its range and its codes."""
    length = geometry.block_length(op.encoding.grid)
    if not (op.fit and not op.fit.searches and queue.traits.denormals and length):
        return None
    return length if length % TEAM_WIDTH == 0 and length <= LONGEST_TEAM_BLOCK else None


def _choose(
    op: Quantize, fit: Fit, queue: Queue, chunk: Chunk, data: Buffer, *outputs: Buffer
) -> None:
    """Launch the kernels that choose parameters, and write `outputs`: scales, offsets, totals."""
    assert chunk.chosen
    blocks, candidates = chunk.chosen.scale.size, len(fit.ratios)
    groups = ceil_div(blocks, queue.traits.group_size)
    defines = {**operands.encoding_defines(op.encoding), "SIGNED_SCALES": fit.signed}
    struct = operands.encoding_struct(op.encoding)
    ranges = reductions.enqueue_ranges(Ranges(op.source, op.encoding), queue, chunk, data, blocks)
    inputs = ranges, blocks, queue.parameters("ratios", np.array(fit.ratios, np.float32))
    costs = None
    if candidates > 1:
        tried = [queue.buffer(role, 4 * blocks * candidates) for role in ("scales", "offsets")]
        queue.launch("candidates", defines, (groups, candidates), *inputs, struct, *tried)
        costs_op = Costs(op.source, op.encoding, op.rule, candidates)
        costs = reductions.enqueue_costs(costs_op, queue, chunk, data, blocks, *tried)
    queue.launch("best", defines, (groups,), *inputs, candidates, costs, struct, *outputs)


def _sum_squares(partials: NDArray) -> float:
    """Add up the work-groups' sums of squares, each in its own unit, as errors.cl describes."""
    exponents = np.clip(partials.view(np.int32)[:, 0] >> 23, 1, 253) - 127
    return float(np.ldexp(partials[:, 1].astype(np.float64), 2 * exponents).sum())
