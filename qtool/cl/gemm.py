"""The host's side of requantize-gemm. What all chunks share is uploaded once, on the first call."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np

from qtool.cl import geometry
from qtool.cl.driver import Traits
from qtool.cl.programs import Defines, constant
from qtool.cl.queues import Buffer, Queue
from qtool.ops.base import Chunk, Tally
from qtool.ops.gemm import Product, Stage
from qtool.types.dtype import DType, NDArray
from qtool.types.grid import Grid, ceil_div
from qtool.types.table import INT32

THIN = 16  # if K and N are no longer than this, a square patch would be mostly padding
PANEL_VALUES = 1 << 20  # how much of B the host holds at a time
MAX_PATCHES_DOWN = 65535  # work-groups that a GPU launches along the second dimension
NO_STAGE: Defines = {"STAGED": False, "TARGET": INT32, "VARIANT": 0, "SHIFTS_LEFT": False}


class Patch(NamedTuple):
    """A product kernel, and the rows and columns of the result that one work-group computes."""

    kernel: str
    rows: int
    columns: int
    depth: int  # how far along K it gets in one step
    group_size: int
    width: int  # columns that a work-item stores together
    team: int  # work-items that share the sum of one row, in row_sums.cl

    @classmethod
    def of(cls, op: Product, traits: Traits) -> Patch:
        """The patch for this product. In the portable kernel, a work-item has 4 x 4 results."""
        size = min(traits.group_size, 64)
        if max(op.depth, op.columns) <= THIN:
            return cls("product_portable", 4 * size, 4, 4, size, width=4, team=1)
        if traits.ptx >= 80:
            return cls("product_tensor", 128, 128, 64, traits.group_size, width=16, team=32)
        rows, columns = 4 * max(size // 8, 1), 4 * min(size, 8)
        return cls("product_portable", rows, columns, 64, size, width=4, team=min(size, 32))


def _round_up(n: int, unit: int) -> int:
    return ceil_div(n, unit) * unit


def _stage_defines(op: Stage) -> Defines:
    variant, left = constant(op.variant, "STAGE_"), bool(op.shift.min() < 0)
    return {"STAGED": True, "TARGET": op.target, "VARIANT": variant, "SHIFTS_LEFT": left}


def _stage_arguments(op: Stage, queue: Queue, columns: int) -> list[object]:
    """The bias, multiplier and shift of each of `columns`, and the struct Limits of columns.cl."""
    arrays = [queue.constant(np.resize(a, columns)) for a in (op.bias, op.multiplier, op.shift)]
    return [*arrays, np.array([op.offset, op.lowest, op.highest], np.int32)]


class StageLauncher:
    def __init__(self, op: Stage) -> None:
        self.op = op
        self._arguments: list[object] = []

    def __call__(self, queue: Queue, chunk: Chunk) -> Tally:
        op, columns = self.op, self.op.bias.size
        self._arguments = self._arguments or _stage_arguments(op, queue, columns)
        width = geometry.coding_width(queue.traits, op.source, op.target)
        launch = geometry.elementwise(queue.traits, chunk.count, width)
        grid = Grid((1, geometry.MAX_COUNT, columns), (1, geometry.MAX_COUNT, 1))
        index = geometry.Indexing.of(grid, chunk.start % columns, range(columns), width)
        defines = {**launch.defines, **index.defines, "SOURCE": op.source, **_stage_defines(op)}
        data, out = queue.upload("data", chunk.data), queue.buffer("out", chunk.out.nbytes)
        arguments = data, chunk.count, index.grid, *self._arguments, out, queue.totals()
        queue.launch("stage", defines, launch.groups, *arguments)
        queue.download("out", chunk.out)
        return queue.finish()


class ProductLauncher:
    """Puts B on the device at the first call, and again only if the work-groups had to shrink."""

    def __init__(self, op: Product) -> None:
        self.op = op
        self._uploaded: dict[Traits, _UploadedProduct] = {}
        self._lock = threading.Lock()

    def __call__(self, queue: Queue, chunk: Chunk) -> Tally:
        with self._lock:
            if queue.traits not in self._uploaded:
                self._uploaded[queue.traits] = _UploadedProduct(self.op, queue)
        uploaded, tally = self._uploaded[queue.traits], Tally()
        out = chunk.out.reshape(-1, self.op.columns)
        a = chunk.data.reshape(len(out), self.op.depth)
        step = MAX_PATCHES_DOWN * uploaded.patch.rows
        for top in range(0, len(out), step):
            tally.add(uploaded.multiply(queue, a[top : top + step], out[top : top + step]))
        return tally


class _UploadedProduct:
    """B and the parameters of its columns on the device, laid out as product.cl describes."""

    def __init__(self, op: Product, queue: Queue) -> None:
        self.op, self.patch = op, Patch.of(op, queue.traits)
        patch, columns = self.patch, op.columns
        self.padded_depth = _round_up(max(op.depth, 1), patch.depth)
        self.pitch = pitch = _round_up(columns, patch.width)
        panels = (
            (n.start or 0, k.start or 0, b.T) for k, n, b in op.panels(PANEL_VALUES) if b.size
        )
        self.b = queue.matrix((_round_up(columns, patch.columns), self.padded_depth), panels)
        b_sums = queue.constant(np.zeros(pitch, np.int32))
        self._sum_rows(queue, self.b, op.b.dtype, columns, b_sums)
        queue.finish(counted=False)  # other queues read the sums too

        index = geometry.Indexing.of(Grid((1, 1, pitch), (1, 1, 1)), 0, range(pitch), patch.width)
        no_stage = [None, None, None, np.zeros(3, np.int32)]
        stage = _stage_arguments(op.stage, queue, pitch) if op.stage else no_stage
        self.arguments = [b_sums, queue.constant(np.resize(op.b_offset, pitch)), index.grid, *stage]
        self.defines: Defines = {
            **geometry.vector_defines(queue.traits, columns, patch.width),
            **index.defines,
            "GROUP_SIZE": patch.group_size,
            "PATCH_ROWS": patch.rows,
            "PATCH_COLUMNS": patch.columns,
            "SLICE_DEPTH": patch.depth,
            "A_TYPE": op.a_dtype,
            "B_TYPE": op.b.dtype,
            "B_HAS_OFFSET": bool(op.b_offset.any()),
            **(_stage_defines(op.stage) if op.stage else NO_STAGE),
        }

    def multiply(self, queue: Queue, rows_of_a: NDArray, result: NDArray) -> Tally:
        op, patch, rows = self.op, self.patch, len(result)
        padded = _round_up(rows, patch.rows), self.padded_depth
        a, a_sums = queue.upload("data", rows_of_a, padded), None
        if self.defines["B_HAS_OFFSET"]:
            a_sums = queue.buffer("sums", 4 * rows)
            self._sum_rows(queue, a, op.a_dtype, rows, a_sums)
        problem = np.array([rows, op.columns, self.pitch, op.depth, self.padded_depth, op.a_offset])
        out = queue.buffer("out", rows * self.pitch * result.itemsize)
        arguments = a, self.b, problem.astype(np.uint32), a_sums, *self.arguments, out
        patches = ceil_div(op.columns, patch.columns), ceil_div(rows, patch.rows)
        queue.launch(patch.kernel, self.defines, patches, *arguments, queue.totals())
        queue.download("out", result, self.pitch)
        return queue.finish()

    def _sum_rows(self, queue: Queue, matrix: Buffer, dtype: DType, rows: int, out: Buffer) -> None:
        team, width = self.patch.team, min(self.patch.depth, 16)
        groups = ceil_div(rows * team, queue.traits.group_size)
        defines: Defines = {"SOURCE": dtype, "WIDTH": width, "TEAM": team}
        queue.launch("row_sums", defines, (groups,), matrix, rows, self.padded_depth, out)
