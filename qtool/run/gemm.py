"""Runs requantize-gemm."""

from __future__ import annotations

import threading
from dataclasses import replace
from functools import lru_cache

from qtool.arrays import Entry, Reader, Writer
from qtool.ops.base import Chunk, Kernel
from qtool.ops.gemm import Product
from qtool.plan.batches import Batches
from qtool.plan.gemm import GemmJob
from qtool.run.stream import Computed, Stream, cut
from qtool.types.dtype import NDArray
from qtool.types.grid import ceil_div

PRODUCT_CHUNK = 1 << 24  # the most values of A, or of the result, in a chunk of several rows


def run_gemm(stream: Stream, job: GemmJob, out: Entry[Writer]) -> list[str]:
    op, values = job.op, job.source.values
    if not isinstance(op, Product):
        stage = stream.through(values, out.values.dtype, lambda c: stream.count(stream.call(op, c)))
        stream.map(stage, out.values)
    elif job.batches and out.values.size:
        _run_product(stream, values, job.batches, op, out.values)
    return []


def _run_product(
    stream: Stream, values: Reader, batches: Batches, op: Product, out: Writer
) -> None:
    lock = threading.Lock()

    @lru_cache(stream.threads)  # a kernel holds its matrix, so only those in use are kept
    def kernel_for(matrix: int) -> Kernel:
        return stream.device.prepare(replace(op, b=batches.b_matrix(matrix)))

    def compute(start: int, count: int, buffer: NDArray) -> None:
        a_row, matrix = batches.operands_of(start // op.columns)
        a = stream.fetch(values, a_row * op.depth, count // op.columns * op.depth)
        with lock:
            kernel = kernel_for(matrix)
        stream.count(stream.timed(kernel, Chunk(start, count, a, buffer)))

    longest = max(op.depth, op.columns)
    rows = min(
        max(stream.device.product_rows, stream.chunk_values // (op.depth + op.columns)),
        max(stream.device.fewest_product_rows, ceil_div(out.size // op.columns, stream.threads)),
        ceil_div(stream.forced_chunk or PRODUCT_CHUNK, longest),
    )
    results = cut(range(out.size), batches.rows * op.columns)
    parts = (part for result in results for part in cut(result, rows * op.columns))
    stream.map(Computed(out.dtype, out.shape, compute), out, parts)
