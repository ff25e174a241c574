"""Runs requantize-gemm."""

from __future__ import annotations

import threading
from dataclasses import replace
from functools import lru_cache

from qtool.arrays import Entry, Writer
from qtool.ops.base import Chunk, Kernel
from qtool.ops.gemm import Product
from qtool.plan.gemm import GemmJob
from qtool.run.stream import Computed, Stream, cut
from qtool.types.dtype import NDArray
from qtool.types.grid import ceil_div

PRODUCT_CHUNK = 1 << 24  # the most values of A, or of the result, in a chunk of several rows


def run_gemm(stream: Stream, job: GemmJob, out: Entry[Writer]) -> list[str]:
    op, result = job.op, job.result.values
    if not isinstance(op, Product):
        stage = stream.through(
            job.source.values, result.dtype, lambda chunk: stream.count(stream.call(op, chunk))
        )
        stream.map(stage, out.values)
    elif result.size:
        _run_product(stream, job, op, out.values)
    return []


def _run_product(stream: Stream, job: GemmJob, op: Product, out: Writer) -> None:
    lock, batch_size = threading.Lock(), job.rows * op.columns

    @lru_cache(stream.threads)  # a kernel holds its matrix, so only those in use are kept
    def kernel_for(matrix: int) -> Kernel:
        return stream.device.prepare(replace(op, b=job.b_matrix(matrix)))

    def compute(start: int, count: int, buffer: NDArray) -> None:
        a_row, matrix = job.operands_of(start // op.columns)
        a = stream.fetch(job.source.values, a_row * op.depth, count // op.columns * op.depth)
        with lock:
            kernel = kernel_for(matrix)
        stream.count(stream.timed(kernel, Chunk(start, count, a, buffer)))

    longest = max(op.depth, op.columns)
    rows = min(
        max(stream.device.product_rows, stream.chunk_values // (op.depth + op.columns)),
        ceil_div(out.size // op.columns, stream.threads),
        ceil_div(stream.forced_chunk or PRODUCT_CHUNK, longest),
    )
    batches = cut(range(out.size), batch_size)
    runs = (run for batch in batches for run in cut(batch, rows * op.columns))
    stream.map(Computed(out.dtype, out.shape, compute), out, runs)
