"""cpu-vectorised against cpu-ref, kernel by kernel, on every instruction set that this CPU has."""

import ctypes
import ctypes.util
import itertools
import math
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from conftest import require_device
from kernel_cases import GROUPS, MSE, cases, check, check_all

from qtool import dtypes
from qtool.devices import cpu_vectorised_abi as abi
from qtool.devices import open_device
from qtool.errors import DeviceError
from qtool.grid import Granularity
from qtool.ops.base import Chunk, Encoding, Source
from qtool.ops.calibrate import Fit, Ranges
from qtool.ops.cast import Cast
from qtool.ops.gemm import Product
from qtool.ops.quantize import Quantize

FLOATS = Source(dtypes.FLOAT32)


@pytest.fixture(params=abi.INSTRUCTION_SETS)
def native(request, monkeypatch):
    require_device("cpu-vectorised")
    if request.param not in abi.supported():
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv("QTOOL_ISA", request.param)
    device = open_device("cpu-vectorised")[0]
    assert device.description == request.param
    return device


@pytest.mark.parametrize("group", GROUPS)
def test_kernels_equal_the_reference(native, group):
    check_all(native, group)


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
        encoding = Encoding(dtypes.UINT4, grid, offset=None)

        start = int(rng.integers(size)) // 2 * 2
        count = int(rng.integers(1, size - start + 1))
        spans = list(grid.spans(9000))
        whole = spans[i % len(spans)]
        for op, first, n in [
            (Quantize(FLOATS, encoding), start, count),
            (Ranges(FLOATS, encoding), start, count),
            (Quantize(FLOATS, encoding, fit=MSE if i % 5 == 0 else Fit()), whole.start, len(whole)),
        ]:
            blocks = len(grid.window(first, n))
            scale, offset = rng.random(blocks, np.float32) + 0.1, rng.integers(0, 16, blocks, "u1")
            out = (
                np.zeros(2 * blocks, "f4")
                if isinstance(op, Ranges)
                else np.zeros((n + 1) // 2, "u1")
            )
            check(native.prepare(op), op, Chunk(first, n, x[first : first + n], out, scale, offset))


def test_indices_beyond_32_bits(native):
    rng, start, count = np.random.default_rng(1), 2**33 + 6, 5000
    for granularity in (Granularity(0), Granularity(1), Granularity(None, 32, 1)):
        grid = granularity.grid((2**24, 1001))
        op, scale = (
            Quantize(FLOATS, Encoding(dtypes.INT8, grid)),
            rng.random(len(grid.window(start, count)), "f4"),
        )
        chunk = Chunk(start, count, rng.standard_normal(count, "f4"), np.zeros(count, "i1"), scale)
        check(native.prepare(op), op, chunk)


def test_large_calls_that_bypass_the_cache(native):
    count = 2**21 + 37
    x = np.random.default_rng(3).standard_normal(count, np.float32)
    x[100_000] = 1e9  # its tile is written twice: quickly, then with care
    for target in (dtypes.FLOAT16, dtypes.INT32):
        op = Cast(dtypes.FLOAT32, target)
        check(native.prepare(op), op, Chunk(0, count, x * 9, np.zeros(count, target.storage)))


def at_odd_address(array):
    if array is None:
        return None
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype)
    moved[:] = array
    return moved


def test_buffers_need_no_alignment(native):
    def misaligned(kernel):
        def run(chunk):
            moved = Chunk(chunk.start, chunk.count, *map(at_odd_address, chunk[2:]))
            tally = kernel(moved)
            for array, result in zip(chunk[3:], moved[3:], strict=True):
                if array is not None:
                    array[:] = result
            return tally

        return run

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
    codes = Source(dtypes.INT8, float(tiny[0]))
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

        check(flushing, op, Chunk(0, 3, data, np.zeros(3, out), tiny[:1].copy()))


def test_threads_share_one_product_kernel(native):
    rng = np.random.default_rng(2)
    b = rng.integers(-128, 128, (300, 1500), np.int8)
    op = Product(dtypes.UINT8, 3, b, rng.integers(-128, 128, 1500, np.int32), None)
    kernel, out = native.prepare(op), np.zeros(2 * 1500, np.int32)
    chunks = [Chunk(0, out.size, rng.integers(0, 256, 600, np.uint8), out) for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda chunk: check(kernel, op, chunk), chunks))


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


def test_without_the_core_auto_says_why_it_is_slow(monkeypatch, tmp_path):
    monkeypatch.setattr(abi, "FOLDER", str(tmp_path))
    monkeypatch.setattr(abi, "supported", abi.supported.__wrapped__)
    with pytest.raises(DeviceError, match="without a C compiler"):
        open_device("cpu-vectorised")
    device, notice = open_device("auto")
    assert device.name == "cpu-ref" and "without a C compiler" in notice
