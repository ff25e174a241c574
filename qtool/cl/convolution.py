"""The host's side of convolutions, of products with int16 A, and of their int64 stage."""

from __future__ import annotations

import threading
from typing import get_args

import numpy as np

from qtool.cl.programs import Defines
from qtool.cl.queues import Queue
from qtool.ops.base import Chunk, Tally
from qtool.ops.convolution import Convolution, as_convolution
from qtool.ops.gemm import Product, Stage, Variant, WideStage
from qtool.types.grid import ceil_div
from qtool.types.table import INT16


class ConvolutionLauncher:
    """Puts the weights and the stage's lists on the device at the first call."""

    def __init__(self, op: Convolution | Product | WideStage) -> None:
        self.op, self.stage = op, op if isinstance(op, WideStage) else op.stage
        self._lock = threading.Lock()
        self._lists: list[object] = []
        self._operands: list[object] = []
        self._defines: Defines = {}

    def __call__(self, queue: Queue, chunk: Chunk) -> Tally:
        with self._lock:
            if not self._lists:
                self._upload(queue)
        kernel = "wide_stage" if isinstance(self.op, WideStage) else "convolve"
        data, out = queue.upload("data", chunk.data), queue.buffer("out", chunk.out.nbytes)
        result = chunk.count, _stage_struct(self.stage, chunk), *self._lists, out, queue.totals()
        groups = ceil_div(chunk.count, queue.traits.group_size)
        queue.launch(kernel, self._defines, (groups,), data, *self._operands, *result)
        queue.download("out", chunk.out)
        return queue.finish()

    def _upload(self, queue: Queue) -> None:
        op, stage = as_convolution(self.op) if isinstance(self.op, Product) else self.op, self.stage
        if isinstance(op, Convolution):
            weights = np.ascontiguousarray(op.weights.transpose(1, 2, 3, 0), np.int16)
            self._operands = [queue.constant(weights), np.array(op.fields(), np.int32)]
            self._defines = {"WIDE": op.source is INT16}
        lists = (stage.bias.astype(np.int64), stage.multiplier, stage.shift) if stage else ()
        self._lists = [queue.constant(array) for array in lists] or [None] * 3


def _stage_struct(stage: Stage | None, chunk: Chunk) -> object:
    """`Stage` of result.cl."""
    bits = 8 * chunk.out.itemsize
    if stage is None:
        return np.array([-1, 0, 0, 0, bits, 1, 0], np.int32)
    variant, columns = get_args(Variant).index(stage.variant), stage.bias.size
    limits = stage.offset, stage.lowest, stage.highest
    return np.array([variant, *limits, bits, columns, chunk.start % columns], np.int32)
