"""Tiles for GPTQ's kernels, with sizes around those of the C core's patches and vectors."""

import itertools

import numpy as np

from qtool.ops.base import Encoding
from qtool.ops.ggml.grid_tile import RoundGridTile
from qtool.ops.round_tile import RoundTile, Tile
from qtool.types import table as dtypes
from qtool.types.ggml import GGML_TYPES
from qtool.types.grid import Granularity

SHAPES = [(1, 1), (2, 15), (7, 16), (8, 17), (9, 33), (16, 48), (19, 70)]
GRID_SHAPES = [(1, 8), (3, 24), (9, 40)]


def _chunk(rng, shape, between_rows, scale, shifts, together=1):
    rows, columns = shape
    groups = np.arange(columns) // together
    shares = 0.1 * rng.standard_normal((columns, columns), np.float32)
    tile = Tile.empty(rows, np.where(np.greater.outer(groups, groups), shares, 0))
    given, _ = tile.arrays()
    tile.given[:] = rng.standard_normal(tile.given.shape)
    given.scales[:] = scale * rng.uniform(0.5, 1.5, (rows, groups[-1] + 1))[:, groups]
    given.shifts[:] = shifts
    if between_rows:
        tile = tile._replace(row_shares=np.tril(0.1 * rng.random((rows, rows), np.float32), -1))
    return tile.chunk()


def tiles(rng, small):
    for shape, between_rows in itertools.product(SHAPES, [False, True]):
        for name, scale, offset in [("int4", 0.4, 0), ("uint8", 0.03, 120), ("fp4", 0.5, 0)]:
            op = RoundTile(Encoding(dtypes.parse(name), Granularity().grid(shape)))
            yield f"{name} {shape}", op, _chunk(rng, shape, between_rows, scale, offset)
        chunk = _chunk(rng, shape, between_rows, 0.2, rng.standard_normal(shape))
        chunk.data[0, 3, :2] = 0  # a block of zeros has no scale
        yield f"levels {shape}", RoundTile(levels=(-12, -5, -1, 0, 2, 7, 13)), chunk
    grid_types = [dtype for dtype in GGML_TYPES if dtype.together > 1]
    for dtype, shape, between_rows in itertools.product(grid_types, GRID_SHAPES, [False, True]):
        step, pivots = 3 / dtype.element.highest, rng.random(shape[1])
        chunk = _chunk(rng, shape, between_rows, step, pivots, dtype.together)
        chunk.data[0, 3, :8] = 0
        yield f"{dtype} {shape}", RoundGridTile(dtype), chunk
