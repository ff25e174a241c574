"""The host's side of ggml's types. A kernel reads the type as data, so types share programs."""

from __future__ import annotations

import numpy as np

from qtool.cl.programs import Defines
from qtool.cl.quantize import tally_errors
from qtool.cl.queues import Queue
from qtool.devices.ggml_type import ggml_type
from qtool.ops.base import Chunk, Tally
from qtool.ops.ggml import DecodeBlocks, EncodeBlocks
from qtool.types.ggml import GgmlType
from qtool.types.grid import ceil_div

WIDTH = 8  # values in one load or store


def _group_size(queue: Queue) -> int:
    """On a CPU, PoCL 3 miscompiles larger groups: idle work-items write out of bounds."""
    return queue.traits.group_size if queue.traits.gpu else 1


def _defines(dtype: GgmlType, queue: Queue) -> Defines:
    sizes = {"WIDTH": WIDTH, "SUB_BLOCK": dtype.sub_block, "GROUP_SIZE": _group_size(queue)}
    return {**sizes, "GPU": queue.traits.gpu}


def encode(op: EncodeBlocks, queue: Queue, chunk: Chunk) -> Tally:
    dtype, search, size = op.target, op.target.search, _group_size(queue)
    assert search
    importance = chunk.given.scale if chunk.given else None
    columns = 0 if importance is None else importance.size
    defines: Defines = {**_defines(dtype, queue), "SOURCE": op.source}
    data, means = queue.upload("data", chunk.data), None
    if columns and search.by_row:
        rows = chunk.count // columns
        means = queue.buffer("means", 4 * rows)
        queue.launch("ggml_row_means", defines, (ceil_div(rows, size),), data, rows, columns, means)

    blocks = chunk.count // dtype.group
    partials = np.zeros((2, ceil_div(blocks, size), 2, 2), np.float32)  # weights, then outputs
    queue.launch(
        "ggml_encode",
        {**defines, "METHOD": int(search.kind)},
        (ceil_div(blocks, size),),
        data,
        blocks,
        queue.parameters("type", ggml_type(dtype)),
        columns,
        queue.parameters("importance", importance),
        means,
        op.stats,
        queue.buffer("out", chunk.out.nbytes),
        queue.totals,
        queue.buffer("partials", partials.nbytes),
    )
    queue.download("out", chunk.out)
    if op.stats:
        queue.download("partials", partials)
    tally = queue.finish()
    if op.stats:
        tally_errors(tally, partials[1])
        tally.output_signal, tally.output_noise = tally.signal, tally.noise
        tally_errors(tally, partials[0])
    return tally


def decode(op: DecodeBlocks, queue: Queue, chunk: Chunk) -> Tally:
    blocks = chunk.count // op.source.group
    queue.launch(
        "ggml_decode",
        {**_defines(op.source, queue), "TARGET": op.target},
        (ceil_div(blocks, _group_size(queue)),),
        queue.upload("data", chunk.data),
        blocks,
        queue.parameters("type", ggml_type(op.source)),
        queue.buffer("out", chunk.out.nbytes),
        queue.totals,
    )
    queue.download("out", chunk.out)
    return queue.finish()
