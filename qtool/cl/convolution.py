"""The host's side of convolutions, of products with int16 A, and of their int64 stage."""

from __future__ import annotations

from typing import get_args

import numpy as np

from qtool.cl.gemm import stage_lists
from qtool.cl.queues import Queue
from qtool.ops.base import Chunk, Tally
from qtool.ops.convolution import Convolution, as_convolution
from qtool.ops.gemm import Product, Stage, Variant, WideStage
from qtool.types.grid import ceil_div
from qtool.types.table import INT16


class ConvolutionLauncher:
    """Holds the weights and the stage's lists on the device."""

    def __init__(self, op: Convolution | Product | WideStage, queue: Queue) -> None:
        self.stage = stage = op if isinstance(op, WideStage) else op.stage
        self._lists = [None] * 3
        if stage:
            self._lists = stage_lists(stage, queue, stage.bias.size, self, np.int64)
        self._kernel, self._defines, self._operands = "wide_stage", {}, []
        if not isinstance(op, WideStage):
            op = as_convolution(op) if isinstance(op, Product) else op
            weights = np.ascontiguousarray(op.weights.transpose(1, 2, 3, 0), np.int16)
            shape = np.array(op.fields(), np.int32)
            self._kernel, self._defines = "convolve", {"WIDE": op.source is INT16}
            self._operands = [queue.constant(self, "weights", weights), shape]

    def __call__(self, queue: Queue, chunk: Chunk) -> Tally:
        data, out = queue.upload("data", chunk.data), queue.buffer("out", chunk.out.nbytes)
        result = chunk.count, _stage_struct(self.stage, chunk), *self._lists, out, queue.totals
        groups = ceil_div(chunk.count, queue.traits.group_size)
        queue.launch(self._kernel, self._defines, (groups,), data, *self._operands, *result)
        queue.download("out", chunk.out)
        return queue.finish()


def _stage_struct(stage: Stage | None, chunk: Chunk) -> object:
    """Return the bytes of the structure `Stage` in result.cl."""
    bits = 8 * chunk.out.itemsize
    if stage is None:
        return np.array([-1, 0, 0, 0, bits, 1, 0], np.int32)
    variant, columns = get_args(Variant).index(stage.variant), stage.bias.size
    limits = stage.offset, stage.lowest, stage.highest
    return np.array([variant, *limits, bits, columns, chunk.start % columns], np.int32)
