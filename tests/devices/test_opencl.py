"""The cl device: its kernels against cpu-ref, with and without the optional features."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import pytest
from kernel_cases import GROUPS, cases, output_of
from kernel_check import check
from kernel_inputs import floats, stored, values_of
from opencl_cases import Launch, check_all, covering, device_with, in_new_process, run

import qtool
from qtool.arrays import Memory
from qtool.devices import open_device
from qtool.errors import DeviceError, InputError
from qtool.ops.base import Chunk, Encoding, Loading, Parameters
from qtool.ops.calibrate import Fit, Histogram, Ranges
from qtool.ops.cast import Cast
from qtool.ops.dequantize import Dequantize
from qtool.ops.gemm import Product, Stage
from qtool.ops.quantize import Quantize
from qtool.types import table as dtypes
from qtool.types.dtype import DType
from qtool.types.element import Float
from qtool.types.grid import Granularity
from qtool.types.packing import LOW_FIRST, WHOLE
from qtool.types.table import BFLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT8

# Nearly every case needs a program of its own, and a CPU driver takes a second to build one.
EVERY_CASE = os.environ.get("QTOOL_TEST_CL") == "all"
SHARDS = 16


@pytest.fixture
def without(cl, monkeypatch):
    """Opens the device as if it lacked some features."""

    def device(features):
        monkeypatch.setenv("QTOOL_CL_DISABLE", features)
        return open_device("cl")[0]

    return device


def grid_of(shape, **granularity):
    return Granularity(**granularity).resolve(shape).grid(shape)


def longest(group, wanted):
    """The case with the most values, among those whose op is `wanted`."""
    return max((case for case in cases(group) if wanted(case.op)), key=lambda c: c.chunk.count)


KINDS = {
    "to two bits": ("cast", lambda op: op == Cast(FLOAT64, dtypes.INT2)),
    "to a power of two": ("cast", lambda op: op == Cast(FLOAT32, dtypes.E8M0, as_onnx=True)),
    "NaN is lost": ("cast", lambda op: op == Cast(dtypes.E8M0, dtypes.E2M1)),
    "NaN has a sign": ("cast", lambda op: op == Cast(dtypes.E4M3FNUZ, FLOAT32, True, as_onnx=True)),
    "NaN is true": ("cast", lambda op: op == Cast(dtypes.E4M3FNUZ, dtypes.BOOL)),
    "narrow": ("quantize", lambda op: op.encoding.narrow and op.encoding.dtype.packed),
    "adds zero": ("quantize", lambda op: op.encoding.dtype is dtypes.E2M1),
    "signed scales": ("dequantize", lambda op: op.encoding.dtype is dtypes.E5M2FNUZ),
    "histogram": ("histogram", lambda op: op.source.dtype is FLOAT32),
    "stage": ("stage", lambda op: op.variant == "double" and op.bias.size == 203),
    "fused stage": ("product", lambda op: op.stage),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_case_of_each_kind(cl, kind):
    check_all(cl, [longest(*KINDS[kind])])


@pytest.mark.parametrize("group", ["convolution", "wide"])
def test_every_case_of_the_kernels_that_take_their_stage_as_an_argument(cl, group):
    check_all(cl, list(cases(group)))


@pytest.mark.toolchain
@pytest.mark.parametrize("group", GROUPS)
def test_each_type_and_switch(cl, group):
    def features(launch):
        """A fit launches five kernels, so it leaves most switches to the other groups."""
        if group == "fit":
            return {each for each in launch.switches() if each[:2] == ("quantize_blocks", "SCALE")}
        if group == "signed and weighted":
            defines = dict(launch.defines)
            if defines.get("WEIGHTED"):
                return {("WIDTH", defines["WIDTH"] == 1)}
            return {(launch.kernel, defines["SCALE"])} if defines.get("SIGNED_SCALES") else set()
        return {each for each in launch.switches() if each[1] != "SOURCE" or group != "quantize"}

    check_all(cl, covering(cl, cases(group), features))


if EVERY_CASE:

    @pytest.mark.parametrize("shard", range(SHARDS))
    @pytest.mark.parametrize("group", GROUPS)
    def test_every_case(cl, group, shard):
        found = list(cases(group))
        check_all(cl, found[len(found) * shard // SHARDS : len(found) * (shard + 1) // SHARDS])


@pytest.mark.toolchain
@pytest.mark.parametrize("group", ["cast", "quantize", "fit", "dequantize", "product"])
def test_kernels_need_no_optional_feature(without, group):
    found = [case for case in cases(group, small=True) if "float64" not in case.id]
    chosen = np.random.default_rng(1).permutation(len(found))[: 20 if EVERY_CASE else 1]
    check_all(without("division,float64,ptx"), [found[i] for i in chosen])


def small_float(exponent_bits, mantissa_bits, bias, specials):
    element = Float(
        exponent_bits=exponent_bits, mantissa_bits=mantissa_bits, bias=bias, specials=specials
    )
    packing = LOW_FIRST if element.bits < 8 else WHOLE
    return DType(f"new {element}", element=element, packing=packing, scaling=dtypes.RANGE)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "fields",
    [(4, 3, 11, "nan"), (5, 2, 15, "none"), (7, 0, 90, "nan"), (1, 0, 1, "none")],
    ids=["almost e4m3fn", "almost e5m2", "tiny values", "two bits"],
)
def test_a_new_small_float_is_one_row(cl, fields, rng):
    dtype, count = small_float(*fields), 4001
    encoding, scale = Encoding(dtype, grid_of((count,))), np.float32([3e-10])
    x, codes = floats(rng, FLOAT32, dtype, scale.repeat(count)), output_of(dtype, count)
    run(cl, Quantize(Loading(FLOAT32), encoding, stats=True), 0, count, x, codes, given=scale)
    codes = stored(np.resize(values_of(rng, dtype), count), dtype)
    run(cl, Dequantize(encoding, FLOAT32), 0, count, codes, x, given=-scale)


def test_a_row_that_no_kernel_was_written_for_is_refused(cl):
    odd = small_float(3, 2, 3, "none")
    plain, encoding = Encoding(INT8, grid_of((4,))), Encoding(odd, grid_of((4,)))
    for op in [
        Cast(odd, FLOAT32),
        Cast(FLOAT32, odd),
        Quantize(Loading(FLOAT32), encoding),
        Ranges(Loading(odd), plain),
        Histogram(Loading(odd), 21, (0, 0)),
        Dequantize(encoding, FLOAT32),
    ]:
        with pytest.raises(DeviceError, match="6 bits"):
            cl.prepare(op)


@pytest.mark.parametrize("transposed", [False, True])
def test_b_is_read_once_in_pieces_and_not_before_the_first_call(cl, transposed, rng):
    class Watched(Memory):
        def read(self, start, count, buffer):
            counts.append(count)
            return super().read(start, count, buffer)

    counts, shape = [], (cl.traits.tuning.panel_values // 700, 1499)
    b = Watched(INT8, shape, rng.integers(-128, 128, shape, "i1").ravel())
    op = Product(UINT8, 3, b, transposed, np.ones(shape[not transposed], "i4"), None)
    kernel = cl.prepare(op)
    assert not counts
    chunk = Chunk(0, op.columns, rng.integers(0, 256, op.depth, "u1"), np.empty(op.columns, "i4"))
    kernel(chunk)
    kernel(chunk)
    assert sum(counts) == b.size and max(counts) < b.size / 2
    check(kernel, op, chunk)


@pytest.mark.parametrize("transposed", [False, True])
def test_threads_share_the_upload_of_b_and_later_products_reuse_its_buffers(cl, transposed, rng):
    device = device_with(tuning=cl.traits.tuning._replace(panel_values=500))
    for depth, columns in [(192, 144), (67, 131), (64, 17)]:
        shape = (columns, depth) if transposed else (depth, columns)
        b = Memory(INT8, shape, rng.integers(-128, 128, depth * columns, "i1"))
        op = Product(UINT8, 3, b, transposed, rng.integers(1, 9, columns, "i4"), None)
        chunks = [
            Chunk(
                0, n * columns, rng.integers(0, 256, n * depth, "u1"), np.empty(n * columns, "i4")
            )
            for n in range(1, 150, 19)
        ]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(partial(check, device.prepare(op), op), chunks))
        if depth == 192:
            first = device._spares["b"]
        assert device._spares["b"] is first


def test_a_queue_sends_parameters_again_only_when_its_buffer_has_changed(cl, rng, monkeypatch):
    from qtool.cl.queues import Queue

    def upload(queue, role, array, real=Queue.upload):
        sent.append(role)
        return real(queue, role, array)

    monkeypatch.setattr(Queue, "upload", upload)
    quantize = partial(qtool.quantize, rng.normal(size=512).astype("f4"), dtype="int8")
    given, chosen = {"scale": 0.011}, {"block_size": 32}  # a kernel writes over the given scale
    steps = [(given, True), (given, False), (chosen, False), (given, True), ({"scale": 0.5}, True)]
    for options, is_sent in steps:
        sent = []
        ours, wanted = (quantize(device=device, **options) for device in ("cl", "cpu-ref"))
        assert np.array_equal(ours.data, wanted.data) and ("scale" in sent) == is_sent


def test_counts_stay_right_when_the_counters_of_a_queue_wrap(cl):
    device, op = device_with(), Cast(FLOAT32, INT8)
    chunk = 0, 500, np.full(500, 1e3, "f4"), np.empty(500, "i1")
    run(device, op, *chunk)
    (queue,) = device._idle
    queue._counts[:] = 2**32 - 1
    queue.upload("totals", queue._counts)
    for _ in range(2):
        run(device, op, *chunk)


@pytest.mark.parametrize("pieces", [1, 3])
def test_arrays_travel_in_pieces(cl, pieces, rng):
    device = device_with(tuning=cl.traits.tuning._replace(piece_bytes=1000, pieces=pieces))
    for count in (1, 250, 500, 4999):
        x = rng.normal(size=count).astype("f4")
        run(device, Cast(FLOAT32, BFLOAT16), 0, count, x, np.empty(count, np.uint16))


@cache
def beside_midpoints(count):
    """Integers x and s of 24 bits, whose quotient is as near as can be to a float32 midpoint."""
    rng, pairs = random.Random(0), []
    while len(pairs) < count:
        s, side = rng.randrange((1 << 23) + 1, 1 << 24, 2), rng.choice([-3, -1, 1, 3])
        if len(pairs) < 100:  # divisors of nearly all ones have the hardest reciprocals
            s = (1 << 24) - rng.choice([1, 3, 5, 7])
        midpoint = side * pow(s, -1, 1 << 25) % (1 << 25)  # midpoint * s = x * 2^25 + side
        if midpoint >> 24:
            pairs.append(((midpoint * s - side) >> 25, s))
    return np.array(pairs, np.float32).T


@pytest.mark.parametrize("features", ["", "division"])
@pytest.mark.parametrize("repeats", [1, 8], ids=["own scale", "shared scale"])
def test_quotients_beside_midpoints_are_rounded_correctly(without, features, repeats):
    rng = np.random.default_rng(0)
    x, s = beside_midpoints(100_000)
    # Quotients from 2^24 to 2^25 show all their bits as int32 codes.
    exponents = np.sort(rng.integers(-149, 78, s.size))  # sorted, so that most vectors are alike
    x, s = np.ldexp(x * rng.choice([-1, 1], x.size), exponents + 25), np.ldexp(s, exponents)
    x = np.repeat(x.astype("f4"), repeats)
    op = Quantize(Loading(FLOAT32), Encoding(INT32, grid_of(x.shape, block_size=repeats)))
    run(without(features), op, 0, x.size, x, np.empty(x.size, "i4"), given=s)


def test_subnormal_quotients_are_rounded_once(without):
    # A range over 254 steps is the scale, which is stored as the quotient came out.
    ties = np.arange(1, 1 << 23, 997) * 254 + 127
    ranges = np.ldexp(np.concatenate([ties, np.arange(1, 3000)]), -149).astype("f4")
    x = np.concatenate([np.nextafter(ranges, 0), ranges, np.nextafter(ranges, 1)])
    encoding = Encoding(UINT8, grid_of(x.shape, block_size=1), offset=1)
    op = Quantize(Loading(FLOAT32), encoding, fit=Fit())
    run(without("division"), op, 0, x.size, x, np.empty(x.size, "u1"), chosen=np.empty_like(x))


def test_float64_is_refused_where_the_device_has_none(without):
    one = np.ones(1, np.int32)
    for op in [
        Cast(FLOAT64, INT8),
        Cast(INT8, FLOAT64),
        Quantize(Loading(FLOAT64), Encoding(INT8, grid_of((4,)))),
        Stage(INT32, INT8, "float64", one, np.ones(1), one, 0, -128, 127),
    ]:
        with pytest.raises(DeviceError, match="no float64"):
            without("float64").prepare(op)


def test_tiny_scales_are_refused_where_denormals_are_flushed(without):
    device, encoding = without("denormals"), Encoding(INT8, grid_of((4,)))
    x, codes, tiny = np.float32([1, -2, 1e-40, 0]), np.ones(4, "i1"), np.float32([2.0**-101])
    given, chosen = (Quantize(Loading(FLOAT32), encoding, fit=fit) for fit in (None, Fit()))
    run(device, given, 0, 4, x, codes, given=np.float32([2.0**-100]))
    run(device, chosen, 0, 4, x, codes, chosen=np.zeros(1, "f4"))
    for op, data, out, scale in [
        (given, x, codes, tiny),
        (chosen, np.float32([1e-40, 0, -1e-41, 0]), codes, 0 * tiny),
        (Dequantize(encoding, FLOAT32), codes, x, tiny),
        (Dequantize(encoding, FLOAT32), codes, x, -tiny),
        (Quantize(Loading(FLOAT32), encoding._replace(dtype=dtypes.E2M1)), x, codes[:2], tiny + 1),
    ]:
        with pytest.raises(DeviceError, match="flushes denormals"):
            device.prepare(op)(Chunk(0, 4, data, out, Parameters(scale), Parameters(scale)))


def test_an_unknown_feature_is_an_error(without):
    with pytest.raises(InputError, match="'fp64': choose from division, float64"):
        without("fp64")


def test_threads_share_a_kernel_on_unaligned_read_only_memory(cl):
    op, rng = Cast(FLOAT32, BFLOAT16), np.random.default_rng(0)
    kernel = cl.prepare(op)

    def convert(x):
        data = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
        check(kernel, op, Chunk(0, x.size, data, np.empty(x.size, np.uint16)))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(convert, [rng.normal(size=1 + 2999 * i).astype("f4") for i in range(40)]))


def check_small_cases():
    """What runs under Oclgrind: cases of every kernel, and every way of finding blocks."""
    device = open_device("cl")[0]
    assert "Oclgrind" in device.description
    for group in GROUPS:
        if group == "ggml":  # Oclgrind computes in the host's floats, and does not promise so
            device.traits = device.traits._replace(division=True, denormals=True)
        quick = [case for case in cases(group, small=True) if case.chunk.data.nbytes < 40_000]
        check_all(device, covering(device, quick, Launch.geometry) + quick[::40])


@pytest.mark.toolchain
def test_kernels_are_clean_under_oclgrind(tmp_path):
    if not shutil.which("oclgrind"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("oclgrind is not installed")
    log = tmp_path / "log"
    command = ["oclgrind", "--data-races", "--log", log]
    in_new_process("test_opencl.check_small_cases()", command, QTOOL_CACHE_DIR=str(tmp_path))
    assert log.read_text() == ""  # Oclgrind exits 0 whatever it finds
