"""How the cl device shares a chunk among work-items: the host's arithmetic, and each geometry."""

import itertools
import math
from functools import cache

import numpy as np
import pytest
from conftest import assert_same, require_device
from kernel_cases import MSE, Case, cases
from opencl_cases import Launch, check_all, covering, device_with, in_new_process, launches

import qtool
from qtool.arrays import Memory
from qtool.ops.base import Chunk, Encoding, Loading, Parameters
from qtool.ops.calibrate import Costs, Fit, Ranges
from qtool.ops.dequantize import Dequantize
from qtool.ops.gemm import Product
from qtool.ops.quantize import Quantize
from qtool.ops.rule import Rule
from qtool.types.grid import Granularity, Grid
from qtool.types.table import FLOAT32, INT4, INT8, UINT8

SHAPES = [*itertools.product([1, 2, 3], [1, 2, 3, 8], [1, 2, 3, 4, 8, 16]), (64, 1, 3), (1, 63, 2)]
GRANULARITIES = [
    Granularity(),
    *(Granularity(axis=axis) for axis in range(3)),
    *(Granularity(block_size=n, block_axis=axis) for n in (1, 2, 3, 8) for axis in range(3)),
    *(Granularity(block_size=tile) for tile in [(2, 2), (3, 4), (2, 8), (128, 128)]),
]
# Beyond 2^32 values, with extents that fit in 32 bits and extents that do not.
HUGE_GRIDS = [
    Grid((1, 1 << 30, 24), (1, 1, 8)),
    Grid((1, 1 << 33, 12), (1, 1 << 33, 1)),
    Grid((1, 3, (1 << 32) + 6), (1, 1, 100)),
    Grid((1 << 28, 7, 10), (1, 3, 4)),
]


@pytest.fixture
def geometry():
    require_device("cl")
    from qtool.cl import geometry

    return geometry


@cache
def small_chunks():
    """(grid, chunk) for every granularity of each small shape, in chunks that start anywhere."""
    grids = {each.resolve(shape).grid(shape) for shape in SHAPES for each in GRANULARITIES}
    found = []
    for grid in sorted(grids):
        size = math.prod(grid.shape)
        for start in sorted(start for start in {0, 1, 4, 8, size // 2} if start < size):
            counts = {min(count, size - start) for count in (1, 7, size)}
            found += [(grid, Chunk(start, count, None, None)) for count in sorted(counts)]
    return found


def blocks_found(index, count):
    """What `block_of` in grid.cl gives for each value, from the same defines and struct."""
    dimensions, fields = index.defines.get("DIMENSIONS", 0), index.grid.tolist()
    (plane, row, column), (down, across, first) = fields[:3], fields[-3:]
    rows, columns, *block = (fields[i : i + 3] for i in range(3, 18, 3))

    def quotient(n, divisor):
        return (n * divisor[1] >> 32) + n >> divisor[2]

    column, line = column + np.arange(count), 0
    if dimensions >= 2:
        lines = quotient(column, columns)
        row, column = row + lines, column - lines * columns[0]
        if dimensions == 3:
            planes = quotient(row, rows)
            row, line = row - planes * rows[0], quotient(plane + planes, block[0]) * down
        line += quotient(row, block[1])
    found = line * across + quotient(column, block[2]) - first
    return found % 2**32 if dimensions else np.zeros(count, int)


def test_every_value_of_every_small_chunk_finds_its_block(geometry):
    for grid, chunk in small_chunks():
        wanted = Encoding(INT8, grid).blocks(chunk).tolist()
        for width in (1, 2, 4, 8, 16):
            index = geometry.indexing(grid, chunk, width)
            along = index.defines.get("ALONG_VECTOR", "SAME_BLOCK")
            found = blocks_found(index, chunk.count).tolist()
            if along != "ANY_BLOCK":  # the kernel looks up only a vector's first value
                step = along == "NEXT_BLOCK"
                assert not (step and any(block % width for block in found[::width]))
                found = [found[i - i % width] + i % width * step for i in range(chunk.count)]
            assert found == wanted, (grid, chunk, width)


@cache
def visits_each_once(vectors, items, step, depth):
    """Whether FOR_WALK in walk.cl does so."""
    item = np.arange(items)[:, None]
    visited = item // step * step * depth + item % step + step * np.arange(depth)
    return np.sort(visited[visited < vectors]).tolist() == list(range(vectors))


@pytest.mark.parametrize(("gpu", "group_size"), [(False, 128), (True, 128), (True, 2)])
def test_a_reduction_visits_every_value_of_every_small_chunk_once(geometry, gpu, group_size):
    traits = device_with(gpu=gpu, group_size=group_size).traits
    for (grid, chunk), widest in itertools.product(small_chunks(), (2, 4, 16)):
        (defines, (groups,)), _, walk = geometry.walk(traits, grid, chunk, widest)
        vectors, spare = divmod(chunk.count, defines["WIDTH"])
        assert defines["RAGGED"] or not spare
        assert defines.get("ALONG_VECTOR", "SAME_BLOCK") == "SAME_BLOCK"
        assert visits_each_once(vectors + (spare > 0), groups * group_size, *walk.tolist())


def cases_on(grid, start, count):
    """A case of each op that looks up blocks."""
    rng, encoding = np.random.default_rng(0), Encoding(INT8, grid)
    blocks, source = len(grid.window(start, count)), Loading(FLOAT32)
    x, codes = rng.normal(size=count).astype("f4"), rng.integers(-128, 128, count, "i1")
    scales, costs = rng.uniform(0.01, 0.1, 2 * blocks).astype("f4"), np.zeros(2 * blocks, "u8")
    given, tried = Parameters(scales[:blocks]), Parameters(scales, 0 * scales)
    for op, chunk in [
        (Quantize(source, encoding), Chunk(start, count, x, codes, given)),
        (Ranges(source, encoding), Chunk(start, count, x, np.zeros(2 * blocks, "f4"))),
        (Dequantize(encoding, FLOAT32), Chunk(start, count, codes, x, given)),
        (Costs(source, encoding, Rule(), 2), Chunk(start, count, x, costs, candidates=tried)),
    ]:
        yield Case(f"{op} [{start}:+{count}]", op, chunk)


def cases_of_each_class(geometry, traits):
    """The small chunks fall into classes by the host's choices. The longest stands for a class."""
    longest = {}
    for grid, chunk in sorted(small_chunks(), key=lambda pair: pair[1].count):
        launch, _, (step, _) = geometry.walk(traits, grid, chunk, 4)
        indices = (geometry.indexing(grid, chunk, width).defines for width in (4, 8))
        longest[repr([launch.defines, step == 1, *indices])] = grid, *chunk[:2]
    return [case for place in longest.values() for case in cases_on(*place)]


@pytest.mark.parametrize("op", [Quantize, Ranges])
def test_each_way_to_find_blocks(geometry, op):
    device = device_with()
    found = [case for case in cases_of_each_class(geometry, device.traits) if type(case.op) is op]
    check_all(device, covering(device, found, Launch.geometry))


@pytest.mark.toolchain
def test_each_geometry_of_each_kernel(geometry):
    """All that a GPU would launch, and then those that only a CPU would."""
    # `fits` has one type of codes, so that the five kernels of a fit are built only once.
    found = [case for case in cases() if getattr(case.op, "fit", None) is None]
    found = [case for case in found if "ggml" not in case.id]  # PoCL cannot run a GPU's launch
    found += [*fits(), *whole_work_groups()]
    found += [case for grid in HUGE_GRIDS for case in cases_on(grid, (1 << 33) - 400, 1001)]
    done = set()
    for device in (device_with(gpu=True), device_with(gpu=False)):
        found += cases_of_each_class(geometry, device.traits)
        chosen = covering(device, found, lambda launch: launch.geometry() - done)
        check_all(device, chosen)
        done.update(*(each.geometry() for case in chosen for each in launches(device, case)))


def test_chunks_beyond_32_bit_indices():
    for grid in HUGE_GRIDS[::2]:
        check_all(device_with(), list(cases_on(grid, (1 << 33) - 400, 1001))[:1])


def whole_work_groups():
    """On a GPU, such chunks get programs without any check for the end."""
    count = 1 << 13
    yield from cases_on(Grid((1, count // 256, 256), (1, count // 256, 1)), 0, count)
    for group in ("cast", "stage"):
        name, op, chunk = next(case for case in cases(group) if not case.op.source.packed)
        out = np.zeros(op.target.length(count), op.target.storage)
        yield Case(name, op, Chunk(0, count, np.resize(chunk.data, count), out))


def fit_case(shape, fit, size=1.0, **granularity):
    grid = Granularity(**granularity).resolve(shape).grid(shape)
    x = (np.random.default_rng(0).uniform(-1, 1, shape) * size).astype("f4").ravel()
    x[1] = np.nan
    op = Quantize(Loading(FLOAT32), Encoding(INT4, grid, offset=None), fit=fit, stats=True)
    chosen = Parameters(*(np.zeros(math.prod(grid.blocks), dtype) for dtype in ("f4", "i1")))
    chunk = Chunk(0, x.size, x, np.zeros(x.size // 2, "u1"), chosen=chosen)
    return Case(f"{op} at {size}", op, chunk)


def fits():
    """Blocks for teams of every kind, then a search. Errors are summed at any magnitude."""
    for size in (1, 3e38, 1e-38):
        for length in (16, 32, 48, 4096, 4800):
            yield fit_case((37, length), Fit(), size, axis=0)
        yield fit_case((37, 4800), MSE, size, axis=1)


def test_many_work_groups_choose_scales_and_sum_errors():
    check_all(device_with(), list(fits()))


@pytest.mark.parametrize(
    ("shape", "options"), [((64, 1, 3), {"axis": 1}), ((63, 2), {"block_size": (128, 128)})]
)
def test_one_block_of_short_rows(shape, options, rng):
    require_device("cl")
    x = rng.normal(size=shape).astype("f4")
    ours, wanted = (qtool.quantize(x, dtype="int8", device=d, **options) for d in ("cl", "cpu-ref"))
    assert_same(ours.data, wanted.data)
    assert_same(ours.scale, wanted.scale)


def product_case(rows, depth, columns):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, rows * depth, "u1"), rng.integers(-128, 128, depth * columns, "i1")
    offsets = rng.integers(1, 9, columns, "i4")
    op = Product(UINT8, 3, Memory(INT8, (depth, columns), b), False, offsets, None)
    chunk = Chunk(0, rows * columns, a, np.zeros(rows * columns, "i4"))
    return Case(f"{rows}x{depth}x{columns}", op, chunk)


def test_a_product_takes_any_number_of_rows(monkeypatch):
    device = device_with()
    shapes = [(1 << 20, 1, 1), (300_001, 4, 4), (1000, 16, 13), (70_001, 17, 2), (1, 70, 300)]
    check_all(device, [product_case(*shape) for shape in shapes])
    monkeypatch.setattr("qtool.cl.gemm.MAX_PATCHES_DOWN", 3)
    check_all(device, [product_case(1000, 4, 4), product_case(1000, 70, 9)])


def check_work_groups_of(size, every_kernel):
    """Runs in a process whose PoCL allows no larger ones."""
    device = device_with()
    assert device.traits.group_size == size
    chosen = [product_case(37, 70, 45), fit_case((9, 96), Fit(), 1e-38, axis=0)]
    if every_kernel:
        chosen += [
            product_case(99, 5, 7),
            fit_case((9, 96), MSE, axis=1),
            *cases("histogram", True),
        ]
    check_all(device, chosen)


@pytest.mark.parametrize(
    ("limit", "size", "every_kernel"),
    [(1, 1, False), pytest.param(24, 16, True, marks=pytest.mark.toolchain)],
)
def test_a_driver_with_small_work_groups(limit, size, every_kernel):
    if "Portable Computing Language" not in require_device("cl").description:
        pytest.skip("only PoCL can be told to have small work-groups")
    call = f"test_opencl_geometry.check_work_groups_of({size}, {every_kernel})"
    in_new_process(call, POCL_MAX_WORK_GROUP_SIZE=str(limit))


def test_a_kernel_whose_own_limit_is_lower_than_the_devices(monkeypatch):
    device = device_with(ptx=0)
    from qtool.cl.driver import cl

    def enqueue(queue, kernel, groups, size, original=cl.enqueue_nd_range_kernel, **options):
        assert kernel.function_name != "product_portable" or size[0] <= 3
        return original(queue, kernel, groups, size, **options)

    def limit(kernel, *_):
        return 3 if kernel.function_name == "product_portable" else 1024

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", enqueue)
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", limit)
    case = product_case(37, 70, 45)
    check_all(device, [case])
    (product,) = (each for each in launches(device, case) if each.kernel == "product_portable")
    assert dict(product.defines)["GROUP_SIZE"] == 2
