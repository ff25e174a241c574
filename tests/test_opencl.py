"""The cl device: its kernels against cpu-ref, and how it finds, builds for and uses a driver."""

import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import require_device
from kernel_cases import GROUPS, MSE, cases, check

from qtool.devices import open_device
from qtool.errors import DeviceError, InputError
from qtool.ops.base import Chunk, Encoding, Loading
from qtool.ops.calibrate import Fit, Ranges
from qtool.ops.cast import Cast
from qtool.ops.dequantize import Dequantize
from qtool.ops.gemm import Stage
from qtool.ops.quantize import Quantize
from qtool.types.grid import Granularity, Grid
from qtool.types.table import BFLOAT16, FLOAT32, FLOAT64, INT4, INT8, INT32, UINT8

# Nearly every case needs a program of its own, and a CPU driver takes a second to build one.
# QTOOL_TEST_CL=all runs every case; by default each group has about this many.
EVERY_CASE = os.environ.get("QTOOL_TEST_CL") == "all"
SAMPLE = 6
SHARDS = 12 if EVERY_CASE else 1


@pytest.fixture
def cl():
    return require_device("cl")


@pytest.fixture
def without(cl, monkeypatch):
    """Opens the device as if it lacked some features."""

    def device(features):
        monkeypatch.setenv("QTOOL_CL_DISABLE", features)
        return open_device("cl")[0]

    return device


def sample(group, size, seed=0):
    found = list(cases(group, small=True))
    return [found[i] for i in np.random.default_rng(seed).permutation(len(found))[:size]]


def check_all(device, chosen):
    assert chosen
    for name, op, chunk in chosen:
        try:
            check(device.prepare(op), op, chunk)
        except (AssertionError, DeviceError) as error:
            error.add_note(name)
            raise


def run(device, op, *chunk):
    check(device.prepare(op), op, Chunk(*chunk))


def grid_of(shape, **granularity):
    return Granularity(**granularity).resolve(shape).grid(shape)


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("group", GROUPS)
def test_kernels_equal_the_reference(cl, group, shard):
    chosen = list(cases(group)) if EVERY_CASE else sample(group, SAMPLE)
    check_all(cl, chosen[len(chosen) * shard // SHARDS : len(chosen) * (shard + 1) // SHARDS])


@pytest.mark.parametrize("group", ["cast", "quantize", "fit", "dequantize", "product"])
def test_kernels_need_no_optional_feature(without, group):
    chosen = sample(group, 40 if EVERY_CASE else 2, seed=1)
    chosen = [case for case in chosen if "float64" not in case.id]
    check_all(without("division,float64,ptx"), chosen)


@pytest.mark.parametrize(
    "grid",
    [
        Grid((1, 1 << 30, 24), (1, 1, 8)),
        Grid((1, 1 << 33, 12), (1, 1 << 33, 1)),
        Grid((1, 3, (1 << 32) + 6), (1, 1, 100)),
        Grid((1 << 28, 7, 10), (1, 3, 4)),
    ],
    ids=["blocks", "columns", "long rows", "tiles"],
)
def test_chunks_beyond_32_bit_indices(cl, grid):
    rng, start, count = np.random.default_rng(0), (1 << 33) - 400, 1001
    blocks, encoding = len(grid.window(start, count)), Encoding(INT8, grid)
    x, scale = rng.normal(size=count).astype("f4"), rng.uniform(0.01, 0.1, blocks).astype("f4")
    run(cl, Quantize(Loading(FLOAT32), encoding), start, count, x, np.empty(count, "i1"), scale)
    run(cl, Ranges(Loading(FLOAT32), encoding), start, count, x, np.empty(2 * blocks, "f4"))


@pytest.mark.parametrize(
    ("granularity", "fit"),
    [({"block_size": 32}, Fit()), ({"axis": 0}, Fit()), ({"axis": 1}, MSE)],
    ids=["blocks", "rows", "columns"],
)
def test_many_work_groups_choose_scales_and_sum_errors_of_any_size(cl, granularity, fit):
    rng, shape = np.random.default_rng(0), (37, 4800)
    encoding = Encoding(INT4, grid_of(shape, **granularity), offset=None)
    op, blocks = Quantize(Loading(FLOAT32), encoding, fit=fit, stats=True), encoding.grid.blocks
    parameters = np.empty(np.prod(blocks), "f4"), np.empty(np.prod(blocks), "i1")
    for size in (1, 3e38, 1e-38):
        x = (rng.uniform(-1, 1, shape) * size).astype("f4").ravel()
        run(cl, op, 0, x.size, x, np.empty(x.size // 2, "u1"), *parameters)


def test_chunks_of_whole_work_groups(cl):
    """On a GPU, these get programs without any check for the end."""
    rng, count = np.random.default_rng(0), 1 << 19
    x = np.where(rng.random(count) < 0.01, np.nan, rng.normal(0, 99, count)).astype("f4")
    codes, scale = rng.integers(-128, 128, count, "i1"), rng.uniform(0.5, 1, 256).astype("f4")
    encoding, ones = Encoding(INT8, grid_of((count // 256, 256), axis=1)), np.ones(256, "i4")
    stage = Stage(INT8, INT8, "float", ones, scale * 2, ones, 0, -128, 127)
    run(cl, Quantize(Loading(FLOAT32), encoding, stats=True), 0, count, x, codes, scale)
    run(cl, Dequantize(encoding, FLOAT32), 0, count, codes, x, scale)
    run(cl, Cast(FLOAT32, INT8), 0, count, x, codes)
    run(cl, stage, 0, count, codes, codes.copy())


def beside_midpoints(rng, count):
    """Integers x and s of 24 bits, whose quotient is as near as can be to a float32 midpoint."""
    pairs = []
    while len(pairs) < count:
        s, side = int(rng.integers(1 << 22, 1 << 23)) * 2 + 1, int(rng.choice([-3, -1, 1, 3]))
        if len(pairs) < 100:  # divisors of nearly all ones have the hardest reciprocals
            s = (1 << 24) - int(rng.choice([1, 3, 5, 7]))
        midpoint = side * pow(s, -1, 1 << 25) % (1 << 25)  # midpoint * s = x * 2^25 + side
        if midpoint >> 24:
            pairs.append(((midpoint * s - side) >> 25, s))
    return np.array(pairs, np.float32).T


@pytest.mark.parametrize("features", ["", "division"])
@pytest.mark.parametrize("repeats", [1, 8], ids=["own scale", "shared scale"])
def test_quotients_beside_midpoints_are_rounded_correctly(without, features, repeats):
    rng = np.random.default_rng(0)
    x, s = beside_midpoints(rng, 100_000)
    # Quotients from 2^24 to 2^25 show all their bits as int32 codes.
    exponents = np.sort(rng.integers(-149, 78, s.size))  # sorted, so that most runs are alike
    x, s = np.ldexp(x * rng.choice([-1, 1], x.size), exponents + 25), np.ldexp(s, exponents)
    x = np.repeat(x.astype("f4"), repeats)
    op = Quantize(Loading(FLOAT32), Encoding(INT32, grid_of(x.shape, block_size=repeats)))
    run(without(features), op, 0, x.size, x, np.empty(x.size, "i4"), s)


def test_subnormal_quotients_are_rounded_once(without):
    # A range over 254 steps is the scale, which is stored as the quotient came out.
    ties = np.arange(1, 1 << 23, 997) * 254 + 127
    ranges = np.ldexp(np.concatenate([ties, np.arange(1, 3000)]), -149).astype("f4")
    x = np.concatenate([np.nextafter(ranges, 0), ranges, np.nextafter(ranges, 1)])
    encoding = Encoding(UINT8, grid_of(x.shape, block_size=1), offset=1)
    op = Quantize(Loading(FLOAT32), encoding, fit=Fit())
    run(without("division"), op, 0, x.size, x, np.empty(x.size, "u1"), np.empty_like(x))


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
    for op in (given, chosen):
        run(device, op, 0, 4, x, codes, np.float32([2.0**-100]))
    for op, data, out in [
        (given, x, codes),
        (chosen, np.float32([1e-40, 0, -1e-41, 0]), codes),
        (Dequantize(encoding, FLOAT32), codes, x),
    ]:
        with pytest.raises(DeviceError, match="flushes denormals"):
            device.prepare(op)(Chunk(0, 4, data, out, tiny.copy()))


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


def test_a_driver_error_is_reported_and_the_device_lives_on(cl, monkeypatch):
    from qtool.cl import driver

    op, chunk = Cast(FLOAT32, BFLOAT16), (0, 3, np.float32([1, 2, 3]), np.empty(3, np.uint16))
    with monkeypatch.context() as patch:  # a buffer of no bytes is an error to every driver
        empty = lambda *_, **__: driver.cl.Buffer(cl.programs.context, 0, 0)  # noqa: E731
        patch.setattr(driver.cl, "enqueue_nd_range_kernel", empty)
        with pytest.raises(DeviceError, match=r"OpenCL failed on .*INVALID_BUFFER_SIZE"):
            run(cl, op, *chunk)
    run(cl, op, *chunk)


def test_selectors(cl):
    from qtool.devices.opencl import list_devices

    listed = list_devices()
    assert [open_device(f"cl:{n}")[0].description for n in range(len(listed))] == listed
    assert open_device(f"cl:{listed.index(cl.description)}")[0] is cl
    with pytest.raises(DeviceError, match=f"no device cl:{len(listed)}: cl:0 is "):
        open_device(f"cl:{len(listed)}")
    if cl.traits.gpu:
        assert open_device("cl:gpu")[0] is cl
    else:
        with pytest.raises(DeviceError, match="no device cl:gpu"):
            open_device("cl:gpu")


@pytest.fixture
def convert(cl, folder, qtool_command):
    """Runs a small conversion in a new process, whose caches are all under ./cache."""
    np.save("in.npy", np.float32([0.5, -1, 300]))

    def run(out="out.npy", device="cl", status=0, **env):
        env = {"XDG_CACHE_HOME": str(folder / "cache"), "QTOOL_CACHE_DIR": "", **env}
        arguments = "cast", "in.npy", "--dtype", "int16", "-o", out, "-d", device, "-q"
        done = qtool_command(*arguments, env=env, status=status)
        if not status:
            assert not done.stderr
            assert np.load(out).tolist() == [0, -1, 300]
        return done.stderr.decode()

    return run


def test_the_cache_is_shared_reused_and_repaired(convert, folder):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(convert, ["a.npy", "b.npy", "c.npy"]))
    (entry,) = (folder / "cache/qtool").iterdir()
    first = entry.stat().st_ino
    convert()
    assert entry.stat().st_ino == first
    damaged = entry.read_bytes()[:-100]
    entry.write_bytes(damaged)
    convert()
    assert entry.read_bytes() != damaged


def test_a_cache_that_cannot_be_written_costs_only_a_build(convert, folder):
    (folder / "cache").write_text("a file, so that not even root can make folders in it")
    convert()


def test_without_a_driver_the_message_says_how_to_get_one(convert, folder):
    from qtool.cl.driver import cl

    if list(Path(cl.__file__).parent.glob(".libs/*.icd")):
        pytest.skip("the pocl extra's driver cannot be hidden")
    (folder / "vendors").mkdir()
    (folder / "vendors/broken.icd").write_text(str(folder / "missing.so"))
    hidden = {"OCL_ICD_VENDORS": str(folder / "vendors"), "OCL_ICD_FILENAMES": ""}
    message = convert(status=3, **hidden)
    assert "`pocl` extra" in message and "pocl-opencl-icd" in message
    convert(device="auto", **hidden)


def test_pocl_without_a_linker_names_binutils(cl, convert, folder):
    if "Portable Computing Language" not in cl.description:
        pytest.skip("only PoCL needs ld")
    assert "binutils" in convert(status=3, PATH=str(folder))


def check_small_cases():
    """What runs under Oclgrind: cases of every kernel, and every way of finding blocks."""
    device = open_device("cl")[0]
    assert "Oclgrind" in device.description
    for group in GROUPS:
        quick = (case for case in sample(group, 60) if case.chunk.data.nbytes < 40_000)
        check_all(device, list(itertools.islice(quick, 12)))


@pytest.mark.toolchain
def test_kernels_are_clean_under_oclgrind(tmp_path):
    if not shutil.which("oclgrind"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("oclgrind is not installed")
    log, script = tmp_path / "log", "import test_opencl; test_opencl.check_small_cases()"
    command = ["oclgrind", "--data-races", "--log", log, sys.executable, "-c", script]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "QTOOL_CACHE_DIR": str(tmp_path)}
    subprocess.run(command, env=env, check=True, timeout=900)
    assert log.read_text() == ""  # Oclgrind exits 0 whatever it finds
