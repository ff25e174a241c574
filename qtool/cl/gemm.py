"""The host's side of requantize-gemm. A launcher holds what all chunks share on the device."""

from __future__ import annotations

import math
import threading
from typing import NamedTuple

import numpy as np

from qtool.cl import geometry
from qtool.cl.driver import Traits
from qtool.cl.programs import Defines, constant
from qtool.cl.queues import Buffer, Queue
from qtool.devices.base import SharedWork
from qtool.ops.base import Chunk, Tally
from qtool.ops.gemm import Product, Stage
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.grid import Grid, ceil_div
from qtool.types.table import INT32

THIN = 16  # if K and N are no longer than this, a square patch would be mostly padding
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
        """Return the patch for this product.

        In the portable kernel, a work-item has 4 x 4 results.
        """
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


def stage_lists(
    op: Stage, queue: Queue, columns: int, owner: object, bias_type: type = np.int32
) -> list[Buffer]:
    """Return the bias, multiplier and shift of each of `columns`, on the device."""
    lists = {"bias": op.bias.astype(bias_type), "multiplier": op.multiplier, "shift": op.shift}
    return [queue.constant(owner, role, _repeated(a, columns)) for role, a in lists.items()]


def _stage_arguments(op: Stage, queue: Queue, columns: int, owner: object) -> list[object]:
    """Return the stage's lists, and the struct Limits of columns.cl."""
    limits = np.array([op.offset, op.lowest, op.highest], np.int32)
    return [*stage_lists(op, queue, columns, owner), limits]


def _repeated(array: NDArray, length: int) -> NDArray:
    return np.tile(array, ceil_div(length, array.size))[:length]


def _copy_matrix(
    queue: Queue, source: Buffer, shape: Shape, steps: Shape, to: Buffer, pitch: int, first: int = 0
) -> None:
    """Run copy_matrix.cl on the device, with its `MatrixCopy` counted in bytes."""
    if groups := ceil_div(math.prod(shape), queue.traits.group_size):
        copy = np.array([*shape, *steps, first, pitch], np.uint64)
        queue.launch("copy_matrix", {}, (groups,), source, copy, to)


class StageLauncher:
    def __init__(self, op: Stage, queue: Queue) -> None:
        self.op, self._arguments = op, _stage_arguments(op, queue, op.bias.size, self)

    def __call__(self, queue: Queue, chunk: Chunk) -> Tally:
        op, columns = self.op, self.op.bias.size
        width = geometry.coding_width(queue.traits, op.source, op.target)
        launch = geometry.elementwise(queue.traits, chunk.count, width)
        grid = Grid((1, geometry.MAX_COUNT, columns), (1, geometry.MAX_COUNT, 1))
        index = geometry.Indexing.of(grid, chunk.start % columns, range(columns), width)
        defines = {**launch.defines, **index.defines, "SOURCE": op.source, **_stage_defines(op)}
        data, out = queue.upload("data", chunk.data), queue.buffer("out", chunk.out.nbytes)
        arguments = data, chunk.count, index.grid, *self._arguments, out, queue.totals
        queue.launch("stage", defines, launch.groups, *arguments)
        queue.download("out", chunk.out)
        return queue.finish()


class ProductLauncher:
    """B and the parameters of its columns on the device, laid out as product.cl describes."""

    def __init__(self, op: Product, queue: Queue) -> None:
        self.op, self.patch = op, Patch.of(op, queue.traits)
        patch, columns = self.patch, op.columns
        self.padded_depth = _round_up(max(op.depth, 1), patch.depth)
        self.pitch = pitch = _round_up(columns, patch.width)
        nbytes = _round_up(columns, patch.columns) * self.padded_depth
        self.b = queue.clear(queue.lasting(self, "b", nbytes), nbytes)
        self.b_sums = queue.clear(queue.lasting(self, "b_sums", 4 * pitch), 4 * pitch)
        # This waits for the commands above too, so that other queues may go on from there.
        b_offsets = queue.constant(self, "b_offsets", _repeated(op.b_offset, pitch))

        lines, length = op.b.shape
        self._panel_lines = max(1, queue.traits.tuning.panel_values // max(length, 1))
        self._panels, self._missing_lines = SharedWork(range(0, lines, self._panel_lines)), lines
        self._writing_b = threading.Lock()  # OpenCL lets one queue at a time change a buffer

        index = geometry.Indexing.of(Grid((1, 1, pitch), (1, 1, 1)), 0, range(pitch), patch.width)
        no_stage = [None, None, None, np.zeros(3, np.int32)]
        stage = _stage_arguments(op.stage, queue, pitch, self) if op.stage else no_stage
        self.arguments = [self.b_sums, b_offsets, index.grid, *stage]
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

    def __call__(self, queue: Queue, chunk: Chunk) -> Tally:
        tally = Tally()
        self._panels.complete(lambda first: tally.add(self._upload_panel(queue, first)))
        out = chunk.out.reshape(-1, self.op.columns)
        a = chunk.data.reshape(len(out), self.op.depth)
        step = MAX_PATCHES_DOWN * self.patch.rows
        for top in range(0, len(out), step):
            tally.add(self._multiply(queue, a[top : top + step], out[top : top + step]))
        return tally

    def _upload_panel(self, queue: Queue, first: int) -> Tally:
        """Send some of B's lines to the device as they are stored, and lay them out there."""
        op, (lines, length), pitch = self.op, self.op.b.shape, self.padded_depth
        lines = min(self._panel_lines, lines - first)
        panel = queue.upload("data", op.b.chunk(first * length, lines * length))
        if op.transposed:
            shape, steps, start = (lines, length), (length, 1), first * pitch
        else:
            shape, steps, start = (length, lines), (1, length), first
        with self._writing_b:
            _copy_matrix(queue, panel, shape, steps, self.b, pitch, start)
            if lines == self._missing_lines:
                self._sum_rows(queue, self.b, op.b.dtype, op.columns, self.b_sums)
            tally = queue.finish(counted=False)
            self._missing_lines -= lines
        return tally

    def _multiply(self, queue: Queue, rows_of_a: NDArray, result: NDArray) -> Tally:
        op, patch, rows = self.op, self.patch, len(result)
        a, a_sums = self._upload_a(queue, rows_of_a), None
        if self.defines["B_HAS_OFFSET"]:
            a_sums = queue.buffer("sums", 4 * rows)
            self._sum_rows(queue, a, op.a_dtype, rows, a_sums)
        problem = np.array([rows, op.columns, self.pitch, op.depth, self.padded_depth, op.a_offset])
        out = queue.buffer("out", rows * self.pitch * result.itemsize)
        arguments = a, self.b, problem.astype(np.uint32), a_sums, *self.arguments, out
        patches = ceil_div(op.columns, patch.columns), ceil_div(rows, patch.rows)
        queue.launch(patch.kernel, self.defines, patches, *arguments, queue.totals)
        if self.pitch == op.columns:
            queue.download("out", result)
        else:
            line, pitch = op.columns * result.itemsize, self.pitch * result.itemsize
            unpadded = queue.buffer("unpadded", result.nbytes)
            _copy_matrix(queue, out, (rows, line), (pitch, 1), unpadded, line)
            queue.download("unpadded", result)
        return queue.finish()

    def _upload_a(self, queue: Queue, a: NDArray) -> Buffer:
        """Send rows of A to the device.

        The rows that fill up the last patch may hold anything, since their results are not stored.
        """
        nbytes = _round_up(len(a), self.patch.rows) * self.padded_depth
        if self.op.depth == self.padded_depth:
            queue.buffer("data", nbytes)
            return queue.upload("data", a)
        data, padded = queue.upload("data", a), queue.zeros("padded", nbytes)
        _copy_matrix(queue, data, a.shape, (self.op.depth, 1), padded, self.padded_depth)
        return padded

    def _sum_rows(self, queue: Queue, matrix: Buffer, dtype: DType, rows: int, out: Buffer) -> None:
        team, width = self.patch.team, min(self.patch.depth, 16)
        groups = ceil_div(rows * team, queue.traits.group_size)
        defines: Defines = {"SOURCE": dtype, "WIDTH": width, "TEAM": team}
        queue.launch("row_sums", defines, (groups,), matrix, rows, self.padded_depth, out)
