"""The host's side of requantize-gemm. What all chunks share is uploaded once, on the first call."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np

from qtool.cl import geometry
from qtool.cl.lanes import Buffer, Lane
from qtool.cl.programs import Defines, constant
from qtool.ops.base import Chunk, Tally
from qtool.ops.gemm import Product, Stage
from qtool.types.dtype import DType
from qtool.types.grid import Grid, ceil_div
from qtool.types.table import INT32


class Tiling(NamedTuple):
    """A product kernel, and the part of the problem that a work-group takes at a time."""

    kernel: str
    rows: int
    columns: int
    depth: int
    group: int
    run: int
    stages: int = 1


TILED = Tiling("product_tiled", 32, 32, 64, group=64, run=4)
TENSOR = Tiling("product_tensor", 128, 128, 64, group=128, run=16, stages=3)
NO_STAGE: Defines = {"STAGED": False, "TARGET": INT32, "VARIANT": 0, "SHIFTS_LEFT": False}
SUM_TEAM = 32  # work-items that sum a row together


def _round_up(n: int, unit: int) -> int:
    return ceil_div(n, unit) * unit


def _stage_defines(op: Stage) -> Defines:
    variant, left = constant(op.variant, "STAGE_"), bool(op.shift.min() < 0)
    return {"STAGED": True, "TARGET": op.target, "VARIANT": variant, "SHIFTS_LEFT": left}


def _stage_arguments(op: Stage, lane: Lane, columns: int) -> list[object]:
    """The three arrays, each made `columns` long, and the struct Limits."""
    arrays = [lane.constant(np.resize(a, columns)) for a in (op.bias, op.multiplier, op.shift)]
    return [*arrays, np.array([op.offset, op.lowest, op.highest], np.int32)]


class StageJob:
    def __init__(self, op: Stage) -> None:
        self.op = op
        self._arguments: list[object] = []

    def __call__(self, lane: Lane, chunk: Chunk) -> Tally:
        op, columns = self.op, self.op.bias.size
        self._arguments = self._arguments or _stage_arguments(op, lane, columns)
        run = geometry.coding_run_length(lane.traits, op.source, op.target)
        launch = geometry.elementwise(lane.traits, chunk.count, run)
        grid = Grid((1, geometry.MAX_COUNT, columns), (1, geometry.MAX_COUNT, 1))
        index = geometry.Indexing.of(grid, chunk.start % columns, range(columns), run)
        defines: Defines = {
            **launch.defines,
            **index.defines,
            "SOURCE": op.source,
            **_stage_defines(op),
        }
        data, out = lane.upload("data", chunk.data), lane.buffer("out", chunk.out.nbytes)
        arguments = data, chunk.count, index.grid, *self._arguments, out, lane.totals()
        lane.launch("stage", defines, launch.groups, *arguments)
        lane.download("out", chunk.out)
        return lane.finish()


class ProductJob:
    def __init__(self, op: Product, ptx: int) -> None:
        self.op, self.tiling = op, TENSOR if ptx >= 80 else TILED
        self._depth = _round_up(max(op.depth, 1), self.tiling.depth)
        self._pitch = _round_up(op.columns, self.tiling.run)
        self._defines: Defines = {}
        self._b: Buffer = None
        self._columns: list[object] = []
        self._lock = threading.Lock()

    def __call__(self, lane: Lane, chunk: Chunk) -> Tally:
        with self._lock:
            if self._b is None:
                self._set_up(lane)
        op, tiling = self.op, self.tiling
        depth, columns = op.depth, op.columns
        rows = chunk.count // columns
        padded = _round_up(rows, tiling.rows), self._depth
        a, a_sums = lane.upload("data", chunk.data.reshape(rows, depth), padded), None
        if self._defines["B_HAS_OFFSET"]:
            a_sums = lane.buffer("sums", 4 * rows)
            self._queue_sums(lane, a, op.a_dtype, rows, a_sums)
        problem = [rows, columns, self._pitch, depth, self._depth, op.a_offset]
        lane.launch(
            tiling.kernel,
            self._defines,
            (ceil_div(columns, tiling.columns), ceil_div(rows, tiling.rows)),
            a,
            self._b,
            np.array(problem).astype(np.uint32),
            a_sums,
            *self._columns,
            lane.buffer("out", rows * self._pitch * chunk.out.itemsize),
            lane.totals(),
        )
        lane.download("out", chunk.out.reshape(rows, columns), self._pitch)
        return lane.finish()

    def _set_up(self, lane: Lane) -> None:
        op, tiling, pitch = self.op, self.tiling, self._pitch
        depth, columns = op.depth, op.columns
        b_dtype, b = op.b.dtype, op.b.values().T if op.transposed else op.b.values()
        padded = np.zeros((_round_up(columns, tiling.columns), self._depth), b.dtype)
        for first in range(0, depth, 128):  # in bands, a transposition stays in the cache
            band = b[first : first + 128]
            padded[:columns, first : first + len(band)] = band.T
        b, b_sums = lane.constant(padded), lane.constant(np.zeros(pitch, np.int32))
        self._queue_sums(lane, b, b_dtype, columns, b_sums)
        lane.finish(counted=False)  # other lanes read the sums too

        index = geometry.Indexing.of(Grid((1, 1, pitch), (1, 1, 1)), 0, range(pitch), tiling.run)
        no_stage = [None, None, None, np.zeros(3, np.int32)]
        stage = _stage_arguments(op.stage, lane, pitch) if op.stage else no_stage
        self._columns = [b_sums, lane.constant(np.resize(op.b_offset, pitch)), index.grid, *stage]
        self._defines = {
            **geometry.in_runs(lane.traits, columns, tiling.run),
            **index.defines,
            "GROUP": tiling.group,
            "TILE_ROWS": tiling.rows,
            "TILE_COLUMNS": tiling.columns,
            "TILE_DEPTH": tiling.depth,
            "STAGES": tiling.stages,
            "A_TYPE": op.a_dtype,
            "B_TYPE": b_dtype,
            "B_HAS_OFFSET": bool(op.b_offset.any()),
            **(_stage_defines(op.stage) if op.stage else NO_STAGE),
        }
        self._b = b

    def _queue_sums(self, lane: Lane, matrix: Buffer, dtype: DType, rows: int, out: Buffer) -> None:
        groups = ceil_div(rows * SUM_TEAM, lane.traits.group)
        defines: Defines = {"SOURCE": dtype, "RUN": 16, "TEAM": SUM_TEAM}
        lane.launch("row_sums", defines, (groups,), matrix, rows, self._depth, out)
