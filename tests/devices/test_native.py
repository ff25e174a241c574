"""cpu-vectorised against cpu-ref, kernel by kernel, on every instruction set that this CPU has."""

import ctypes
import ctypes.util
import itertools
import math
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import get_args

import numpy as np
import pytest
from conftest import require_device
from kernel_cases import CORE_GROUPS, MSE, cases, check, check_all, output_of

from qtool.arrays import Memory
from qtool.devices import cpu_vectorised, open_device
from qtool.devices import cpu_vectorised_abi as abi
from qtool.errors import DeviceError
from qtool.ops.base import Chunk, Encoding, Loading, Parameters, Rounding
from qtool.ops.calibrate import Fit, Ranges
from qtool.ops.cast import Cast
from qtool.ops.dequantize import Dequantize
from qtool.ops.gemm import Product, Stage
from qtool.ops.look_up import LookUp
from qtool.ops.quantize import Quantize
from qtool.ops.rule import Rule
from qtool.types import table as dtypes
from qtool.types.grid import Granularity
from qtool.types.table import offset_dtype

FLOATS = Loading(dtypes.FLOAT32)


# avx512 differs from avx512-vnni only in its products, so it runs with the slow tests.
ISAS = [
    pytest.param(isa, marks=[pytest.mark.toolchain] * (isa == "avx512"))
    for isa in abi.INSTRUCTION_SETS
]


@pytest.fixture(params=ISAS)
def native(request, monkeypatch):
    require_device("cpu-vectorised")
    if request.param not in abi.supported():
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv("QTOOL_ISA", request.param)
    device = open_device("cpu-vectorised")[0]
    assert device.description == request.param
    return device


@pytest.mark.parametrize("group", CORE_GROUPS)
def test_kernels_equal_the_reference(native, group):
    check_all(native, group)


def test_a_table_of_pairs_is_looked_up_as_the_reference_does(native, rng):
    op, (a, b) = LookUp(rng.integers(0, 256, (256, 256), "u1")), np.indices((256, 256), "u1")
    for count in (1, 7, 9, a.size):
        chunk = Chunk(0, count, a.flat[:count], np.empty(count, "u1"), Parameters(b.flat[:count]))
        check(native.prepare(op), op, chunk)


@pytest.mark.parametrize("fault", ["code", "count", "overrun"])
def test_the_check_notices(fault):
    device = require_device("cpu-vectorised")
    _, op, chunk = next(cases("quantize"))

    def faulty(chunk):
        tally = device.prepare(op)(chunk)
        chunk.out[-1] ^= fault == "code"
        tally.saturated += fault == "count"
        ctypes.memset(chunk.out.ctypes.data + chunk.out.nbytes, 0, fault == "overrun")
        return tally

    with pytest.raises(AssertionError):
        check(faulty, op, chunk)


def random_grids(rng, how_many):
    extents = [1, 2, 3, 5, 16, 24, 32, 64, 100, 257, 2048, 5000]
    while how_many:
        shape = tuple(rng.choice(extents, 3).tolist())
        size, other, axis = *rng.choice(extents, 2).tolist(), int(rng.integers(3))
        choices = [
            Granularity(axis),
            Granularity(None, size, axis),
            Granularity(None, (size, other)),
        ]
        if math.prod(shape) <= 60_000:
            how_many -= 1
            yield choices[how_many % 3].grid(shape)


def test_any_chunk_of_any_grid(native):
    rng = np.random.default_rng(0)
    for i, grid in enumerate(random_grids(rng, 240)):
        size = math.prod(grid.shape)
        x = rng.standard_normal(size, np.float32)
        dtype = [dtypes.UINT4, dtypes.UINT2][i % 2]
        encoding = Encoding(dtype, grid, offset=None)

        start = int(rng.integers(size)) // dtype.group * dtype.group
        count = int(rng.integers(1, size - start + 1))
        spans = list(grid.spans(9000, dtype.group))
        whole = spans[i % len(spans)]
        for op, first, n in [
            (Quantize(FLOATS, encoding), start, count),
            (Ranges(FLOATS, encoding), start, count),
            (Quantize(FLOATS, encoding, fit=MSE if i % 5 == 0 else Fit()), whole.start, len(whole)),
        ]:
            blocks = len(grid.window(first, n))
            scale, offset = rng.random(blocks, np.float32) + 0.1, rng.integers(0, 4, blocks, "u1")
            chunk = Chunk(first, n, x[first : first + n], np.zeros(2 * blocks, "f4"))
            if isinstance(op, Quantize):
                role = {"chosen" if op.fit else "given": Parameters(scale, offset)}
                chunk = chunk._replace(out=output_of(dtype, n), **role)
            check(native.prepare(op), op, chunk)


def test_indices_beyond_32_bits(native):
    rng, start, count = np.random.default_rng(1), 2**33 + 6, 5000
    for granularity in (Granularity(0), Granularity(1), Granularity(None, 32, 1)):
        grid = granularity.grid((2**24, 1001))
        op = Quantize(FLOATS, Encoding(dtypes.INT8, grid))
        given = Parameters(rng.random(len(grid.window(start, count)), "f4"))
        chunk = Chunk(start, count, rng.standard_normal(count, "f4"), np.zeros(count, "i1"), given)
        check(native.prepare(op), op, chunk)


@pytest.fixture(params=[0, 1], ids=["as on Intel", "as on AMD"])
def streaming(native, request):
    """The core writes past the cache, as it does for large calls on most CPUs."""
    limit = ctypes.c_int64.in_dll(native.core.library, "qt_streamed_from")
    in_order = ctypes.c_int64.in_dll(native.core.library, "qt_in_order")
    before = limit.value, in_order.value
    limit.value, in_order.value = 1, request.param
    yield
    limit.value, in_order.value = before


def test_calls_that_bypass_the_cache(native, streaming, rng):
    count = 2**16 + 37
    x = rng.standard_normal(count, np.float32) * 90
    # Their strips are written twice: quickly, then with care.
    x[[10_000, 20_000, 30_000, 40_000]] = 1e10, np.nan, -np.inf, -32768
    for name in ("float16", "fp8", "int32", "uint16", "int8", "uint8", "int4", "int2"):
        op = Cast(dtypes.FLOAT32, dtypes.parse(name))
        check(native.prepare(op), op, Chunk(0, count, x, output_of(op.target, count)))


def test_a_streamed_output_starts_and_ends_anywhere_in_a_cache_line(native, streaming, rng):
    kernel = native.prepare(Cast(dtypes.INT8, dtypes.INT16))
    x = rng.integers(-128, 128, 6200, np.int8)
    for first, count in itertools.product(range(64), [1, 31, 32, 33, 2048, 2049, 4100, 6200]):
        memory = np.full(2 * count + 128, 0xA5, np.uint8)
        wanted, place = memory.copy(), slice(first, first + 2 * count)
        wanted[place] = x[:count].astype(np.int16).view(np.uint8)
        kernel(Chunk(0, count, x[:count], memory[place].view(np.int16)))
        assert np.array_equal(memory, wanted), (first, count)


def test_every_kind_of_kernel_can_bypass_the_cache(native, streaming):
    check_all(native, None, small=True)


@pytest.mark.parametrize("rows, depth, columns", [(210, 8, 1040), (2**15 + 1, 3, 4)])
def test_products_of_many_strips(native, rng, rows, depth, columns):
    b = Memory.of(rng.integers(-128, 128, (depth, columns)), dtypes.INT8)
    zeros = np.zeros(columns, np.int32)
    multiplier = rng.uniform(0.001, 0.01, columns).astype(np.float32)
    a = rng.integers(0, 256, rows * depth, np.uint8)
    for target in (dtypes.INT8, dtypes.INT16):
        stage = Stage(dtypes.INT32, target, "float", zeros, multiplier, zeros, 3, -100, 120)
        op = Product(dtypes.UINT8, 3, b, False, zeros, stage)
        check(
            native.prepare(op), op, Chunk(0, rows * columns, a, output_of(target, rows * columns))
        )


@pytest.mark.parametrize("name", ["int4", "uint4", "int8", "uint8"])
def test_whole_strips_of_short_codes_under_every_rule(native, name, rng):
    dtype, count = dtypes.parse(name), 5 * 2048 + 64
    x = (rng.integers(-700, 700, count) / 4).astype(np.float32)
    x[2048::2048] = np.nan, 3e9, -3e9, -32768, 32768
    switches = itertools.product([False, True], ["after", "before", "fused"], get_args(Rounding))
    granularities = [Granularity(), Granularity(1), Granularity(None, 32, 1)]
    for granularity, rule in itertools.product(granularities, itertools.starmap(Rule, switches)):
        grid = granularity.grid((count // 64, 64))
        blocks = len(grid.window(0, count))
        scale = rng.choice(np.float32([0.5, 1, 0.7, 24]), blocks)
        offset = rng.integers(0, 8, blocks, offset_dtype(dtype).storage)
        op = Quantize(FLOATS, Encoding(dtype, grid, offset=None), rule)
        check(
            native.prepare(op),
            op,
            Chunk(0, count, x, output_of(dtype, count), Parameters(scale, offset)),
        )


@pytest.mark.parametrize("name", ["int4", "uint4", "mxfp4"])
@pytest.mark.parametrize("target", [dtypes.FLOAT16, dtypes.BFLOAT16], ids=str)
def test_four_bit_blocks_to_16_bit_floats(native, streaming, name, target, rng):
    dtype = dtypes.parse(name)
    for block, count in [(32, 2**16 + 96), (128, 6240), (4096, 8192), (None, 6240)]:
        grid = Granularity(None, block, 0 if block else None).grid((count,))
        blocks = len(grid.window(0, count))
        scale = np.float32(10 ** rng.uniform(-9, 3, blocks))
        scale[blocks // 2] = 6000  # some of its values overflow float16
        offset = (
            rng.integers(0, 8, blocks, offset_dtype(dtype).storage) if dtype.is_integer else None
        )
        op = Dequantize(Encoding(dtype, grid, offset=0 if offset is None else None), target)
        codes = rng.integers(0, 256, count // 2, np.uint8)
        check(
            native.prepare(op),
            op,
            Chunk(0, count, codes, output_of(target, count), Parameters(scale, offset)),
        )


def at_odd_address(array):
    if not isinstance(array, np.ndarray):
        return array and Parameters(*map(at_odd_address, array))
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype)
    moved[:] = array
    return moved


def test_buffers_need_no_alignment(native):
    def misaligned(kernel):
        def call(chunk):
            moved = Chunk(chunk.start, chunk.count, *map(at_odd_address, chunk[2:]))
            tally = kernel(moved)
            chunk.out[:] = moved.out
            for array, result in zip(chunk.chosen or (), moved.chosen or (), strict=True):
                if array is not None:
                    array[:] = result
            return tally

        return call

    for _, op, chunk in itertools.islice(cases(small=True), 0, None, 3):
        check(misaligned(native.prepare(op)), op, chunk)


@contextmanager
def flush_to_zero():
    """As a library that was built with fast-math leaves the thread."""
    word, bits = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}[platform.machine()]
    libm, saved = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    flushing = type(saved)(*saved)
    flushing[word] |= bits
    libm.fesetenv(flushing)
    try:
        yield
    finally:
        libm.fesetenv(saved)


@pytest.mark.skipif(sys.platform != "linux", reason="sets the mode through Linux's fenv_t")
def test_the_callers_flush_mode_changes_nothing_and_stays(native):
    tiny, grid = np.float32([1e-40, -3e-42, 1e-45]), Granularity().grid((3,))
    codes = Loading(dtypes.INT8, float(tiny[0]))
    for op, data, out in [
        (Cast(dtypes.FLOAT32, dtypes.FLOAT64), tiny, "f8"),
        (Quantize(FLOATS, Encoding(dtypes.INT16, grid), fit=Fit()), tiny, "i2"),
        (Quantize(codes, Encoding(dtypes.INT8, grid)), np.int8([1, -7, 100]), "i1"),
    ]:

        def flushing(chunk, op=op):
            with flush_to_zero():
                tally = native.prepare(op)(chunk)
                assert not (tiny * np.float32(2)).view(np.uint32)[0]
            return tally

        role = {"chosen" if getattr(op, "fit", None) else "given": Parameters(tiny[:1].copy())}
        check(flushing, op, Chunk(0, 3, data, np.zeros(3, out), **role))


class Watched(Memory):
    """A matrix of int8 that notes how long each read is, and fails as often as it is told to."""

    def __init__(self, rng, shape, failures=0):
        super().__init__(dtypes.INT8, shape, rng.integers(-128, 128, math.prod(shape), np.int8))
        self.reads, self.failures = [], failures

    def read(self, start, count, buffer):
        if start and self.failures:
            self.failures -= 1
            raise OSError("the disk failed")
        self.reads.append(count)
        return super().read(start, count, buffer)


def product_with(rng, b, transposed):
    """A product, and a chunk of two rows for it."""
    depth, columns = b.shape[:: -1 if transposed else 1]
    op = Product(dtypes.UINT8, 3, b, transposed, rng.integers(-128, 128, columns, np.int32), None)
    a = rng.integers(0, 256, 2 * depth, np.uint8)
    return op, Chunk(0, 2 * columns, a, np.zeros(2 * columns, np.int32))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(301, 150), (75, 2500), (5003, 3)], ids=str)
def test_threads_share_the_packing_of_b_in_pieces(native, shape, transposed, rng, monkeypatch):
    monkeypatch.setattr(cpu_vectorised, "PACK_VALUES", 4096)
    b = Watched(rng, shape)
    op, chunk = product_with(rng, b, transposed)
    kernel = native.prepare(op)
    assert not b.reads
    chunks = [chunk._replace(out=chunk.out.copy()) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(kernel, chunks))
    assert sum(b.reads) == b.size and max(b.reads) <= max(4096, 4 * shape[1])
    assert kernel.packed.nbytes <= b.nbytes + 3 * op.columns + 256
    check(kernel, op, chunk)
    kernel(chunk)
    assert all(np.array_equal(other.out, chunk.out) for other in chunks)


def test_a_failed_read_of_b_leaves_no_gap_in_it(native, rng, monkeypatch):
    monkeypatch.setattr(cpu_vectorised, "PACK_VALUES", 4096)
    op, chunk = product_with(rng, Watched(rng, (100, 100), failures=1), False)
    kernel = native.prepare(op)
    with pytest.raises(OSError, match="the disk failed"):
        kernel(chunk)
    check(kernel, op, chunk)


def test_the_best_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("QTOOL_ISA", raising=False)
    description = require_device("cpu-vectorised").description
    assert description == max(abi.supported(), key=abi.INSTRUCTION_SETS.index)


def test_a_missing_instruction_set_is_refused(monkeypatch):
    require_device("cpu-vectorised")
    missing = next(isa for isa in abi.INSTRUCTION_SETS if isa not in abi.supported())
    monkeypatch.setenv("QTOOL_ISA", missing)
    with pytest.raises(DeviceError, match=f"QTOOL_ISA is '{missing}'.*choose from"):
        open_device("cpu-vectorised")


@pytest.mark.parametrize(
    "beside, reason",
    [("numpy", "installed without a C compiler"), ("CMakeLists.txt", "not built in this checkout")],
)
def test_without_the_core_auto_says_why_it_is_slow(beside, reason, monkeypatch, tmp_path):
    (tmp_path / "qtool/native").mkdir(parents=True)
    (tmp_path / beside).touch()
    monkeypatch.setattr(abi, "FOLDER", str(tmp_path / "qtool/native"))
    monkeypatch.setattr(abi, "supported", abi.supported.__wrapped__)
    with pytest.raises(DeviceError, match=reason):
        open_device("cpu-vectorised")
    device, notice = open_device("auto")
    assert device.name == "cpu-ref" and reason in notice
