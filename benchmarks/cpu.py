"""cpu-vectorised on 2^26 values in memory, beside its peers and a threaded copy."""

import os
import statistics
import time
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import numpy as np

import qtool
from benchmarks.cpu_peers import THREADS, NumPy, PyTorch, numpy_type, onnx_runtime, onnx_type
from benchmarks.harness import Goal, Row, race
from benchmarks.threads import normal, threaded_copy
from qtool.devices.cpu_vectorised_abi import supported

ROWS, COLUMNS = SHAPE = (8192, 8192)
BLOCK = 32
REPEATS = 31
SLOW = 0.15  # seconds: a peer that takes longer is timed three times only
OURS = {"device": "cpu-vectorised", "threads": THREADS}
ARRAY_PEERS = {"NumPy": NumPy(), "PyTorch": PyTorch()}
FLOAT8 = "float8_e4m3fn"
# The options, the shape of the scales, and their shape beside [row, block, value] arrays.
GRANULARITIES = {
    "per tensor": ({}, (), (1, 1, 1)),
    "first axis": ({"axis": 0}, (ROWS,), (ROWS, 1, 1)),
    "last axis": ({"axis": 1}, (COLUMNS,), (1, 1, COLUMNS)),
    "blocks of 32": ({"block_size": BLOCK}, (ROWS, COLUMNS // BLOCK), (ROWS, COLUMNS // BLOCK, 1)),
}


class Job(NamedTuple):
    name: str
    ours: object  # a function that fills `out`, as each of `peers` does
    peers: dict
    data: np.ndarray
    out: np.ndarray
    copy_share: float | None  # the least share of a copy's bandwidth
    as_float32: object = None  # for narrower input: the same job on float32 values
    lead: tuple[str, float] | None = None  # a peer, and the least speed-up over it


@cache
def values(dtype):
    if "float" in dtype:
        return normal(SHAPE).astype(numpy_type(dtype))
    middle, spread = {"uint8": (128, 20), "int32": (0, 5000)}.get(dtype, (0, 20))
    return (normal(SHAPE) * spread + middle).astype(dtype)


def output(dtype):
    if dtype in ("int4", "uint4"):
        return np.zeros((ROWS, COLUMNS // 2), np.uint8)
    return np.zeros(SHAPE, numpy_type(dtype))


def flat_if_packed(out):
    return out if out.shape == SHAPE else out.reshape(-1)


def parameters(granularity, codes):
    """Ours as options, ONNX's as constants and attributes, and a view for the array peers."""
    options, shape, broadcast = GRANULARITIES[granularity]
    typical = {"int4": 0.6, "int16": 0.0003, FLOAT8: 0.02}.get(codes, 0.04)
    scale = np.asarray(typical * np.random.default_rng(1).uniform(1, 1.5, shape), np.float32)
    offset = 128 if codes == "uint8" else 0
    constants = [scale, np.full(shape, offset, numpy_type(codes))]

    def view(array):
        return array.reshape(ROWS, broadcast[1], -1)

    return options | {"scale": scale, "offset": offset}, constants, scale.reshape(broadcast), view


def onnx_attributes(options):
    return {name: options[name] for name in ("axis", "block_size") if name in options}


def quantize(source, target, granularity, lead=None):
    x, out = values(source), output(target)
    options, constants, scale, view = parameters(granularity, target)
    ours = partial(qtool.quantize, dtype=target, out=flat_if_packed(out), **options, **OURS)
    peers = {
        name: peer.quantize(view(x), scale, options["offset"], view(out), target)
        for name, peer in ARRAY_PEERS.items()
    }
    if source == "float32":  # ONNX wants the scales in the input's type
        arguments = x, source, constants, out, target, (SHAPE, SHAPE)
        peers["ONNX Runtime"] = onnx_runtime(
            "QuantizeLinear", *arguments, **onnx_attributes(options)
        )
    share = (0.85 if target in ("int8", "uint8") else 0.7) if source == "float32" else None
    wide = None if share else partial(ours, values("float32"))
    name = f"quantize {source} to {target}, {granularity}"
    return Job(name, partial(ours, x), peers, x, out, share, wide, lead)


def dequantize(source, target, granularity):
    options, constants, scale, view = parameters(granularity, source)
    q, out = qtool.quantize(values("float32"), dtype=source, **options), output(target)
    data = q.data.reshape(ROWS, -1).view(np.uint8 if source == "int4" else numpy_type(source))
    peers = {
        name: peer.dequantize(view(data), source, scale, options["offset"], view(out))
        for name, peer in ARRAY_PEERS.items()
    }
    if target == "float32":  # ONNX wants the scales in the output's type
        arguments = data, source, constants, out, target, (SHAPE, SHAPE)
        peers["ONNX Runtime"] = onnx_runtime(
            "DequantizeLinear", *arguments, **onnx_attributes(options)
        )
    ours = partial(qtool.dequantize, q, dtype=target, out=out, **OURS)
    return Job(f"dequantize {source} to {target}, {granularity}", ours, peers, data, out, 0.85)


def cast(source, target, lead=None):
    x, out = values(source), output(target)
    peers = {name: peer.cast(x, out) for name, peer in ARRAY_PEERS.items()}
    arguments = x, source, [], out, target, (SHAPE, SHAPE)
    peers["ONNX Runtime"] = onnx_runtime("Cast", *arguments, to=onnx_type(target))
    overflow = "wrap" if "int" in source else "saturate"  # as the peers do
    ours = partial(qtool.cast, dtype=target, overflow=overflow, out=out, **OURS)
    share = 0.85 if (source, target) == ("float32", "int8") else 0.7 if x.itemsize == 4 else None
    wide = partial(ours, values("float32")) if x.itemsize < 4 else None
    return Job(f"cast {source} to {target}", partial(ours, x), peers, x, out, share, wide, lead)


def stage(family, match=None):
    a, out, rng = values("int32"), output("uint8"), np.random.default_rng(2)
    bias = rng.integers(-500, 500, COLUMNS, np.int32)
    multiplier, shift, offset = {
        "float": (rng.uniform(0.002, 0.005, COLUMNS).astype(np.float32), None, 128),
        "fixed-point": (rng.integers(2**30, 2**31, COLUMNS), 7, 128),
        "integer": (rng.integers(30, 60, COLUMNS), 14, 30_000),
    }[family]
    options = {"stage": family, "bias": bias, "multiplier": multiplier, "shift": shift}
    ours = partial(qtool.requantize_gemm, a, offset=offset, match=match, out=out, **options, **OURS)
    peers = {
        name: peer.stage(family, a, bias, multiplier, shift, offset, out)
        for name, peer in ARRAY_PEERS.items()
    }
    return Job(f"{family} stage, int32 to uint8, per column", ours, peers, a, out, 0.7)


JOBS = [
    partial(quantize, "float32", "uint8", "per tensor"),
    *(partial(quantize, "float32", "int8", g) for g in list(GRANULARITIES)[1:]),
    partial(quantize, "float32", "int16", "per tensor"),
    partial(quantize, "float32", "int4", "blocks of 32", ("ONNX Runtime", 2)),
    partial(quantize, "float32", FLOAT8, "per tensor"),
    partial(quantize, "bfloat16", "int8", "first axis"),
    partial(quantize, "bfloat16", "int4", "blocks of 32"),
    partial(quantize, "float16", "uint8", "per tensor"),
    partial(quantize, "float16", "int8", "last axis"),
    partial(dequantize, "uint8", "float32", "per tensor"),
    partial(dequantize, "int8", "float32", "first axis"),
    partial(dequantize, "int8", "float32", "last axis"),
    partial(dequantize, "int4", "float32", "blocks of 32"),
    partial(dequantize, FLOAT8, "float32", "per tensor"),
    partial(dequantize, "int8", "float16", "first axis"),
    partial(dequantize, "int4", "bfloat16", "blocks of 32"),
    partial(cast, "float32", "float16"),
    partial(cast, "float32", "bfloat16"),
    partial(cast, "float32", FLOAT8, ("PyTorch", 1.7)),
    partial(cast, "float32", "int8"),
    partial(cast, "int32", "int8"),
    partial(cast, "float16", "float32"),
    partial(cast, "bfloat16", "float32"),
    partial(cast, "uint8", "float32"),
    partial(stage, "float", "onnxruntime"),
    partial(stage, "fixed-point", "tflite-single"),
    partial(stage, "integer"),
]


def with_avx2(function):
    def run():
        with mock.patch.dict(os.environ, QTOOL_ISA="avx2"):
            function()

    return run


def race_politely(contenders, repeats=REPEATS):
    """PyTorch's threads spin for a while after a call: let them stop before the next is timed."""
    return race(contenders, repeats, after=lambda name: name == "PyTorch" and time.sleep(0.03))


def verified(job, contenders):
    """Each contender's time for one call, whose output must be qtool's bit for bit."""
    job.ours()
    bits, seconds = job.out.view(np.uint8), {}
    wanted = bits.copy()
    for name, function in contenders.items():
        bits.fill(0x5A)
        started = time.perf_counter()
        function()
        seconds[name] = time.perf_counter() - started
        assert np.array_equal(bits, wanted), f"{job.name}: {name} gives another result"
    return seconds


def measure(job):
    ours = {"qtool": job.ours}
    if "avx512" in supported():
        ours["qtool with AVX2"] = with_avx2(job.ours)
    seconds = verified(job, ours | job.peers)
    slow = {name: peer for name, peer in job.peers.items() if seconds[name] > SLOW}
    if job.as_float32:
        ours["qtool from float32"] = job.as_float32
    x = values("float32")
    ours["copy of float32"] = partial(threaded_copy, x, output("float32"), THREADS)
    timings = race_politely(ours | {n: p for n, p in job.peers.items() if n not in slow})
    timings |= race_politely(slow, 3)

    def speed_up(name):
        return timings[name].median / timings["qtool"].median

    goals = [Goal("times the fastest peer", min(map(speed_up, job.peers)), 1)]
    if job.lead:
        goals.append(Goal(f"times {job.lead[0]}", speed_up(job.lead[0]), job.lead[1]))
    if job.copy_share:
        share = speed_up("copy of float32") * (job.data.nbytes + job.out.nbytes) / (2 * x.nbytes)
        goals.append(Goal("share of a copy's bandwidth", share, job.copy_share))
    if job.as_float32:
        goals.append(Goal("time over float32's", 1 / speed_up("qtool from float32"), 1, True))
    if "qtool with AVX2" in timings:
        goals.append(Goal("AVX2's time over AVX-512's", speed_up("qtool with AVX2"), 1.7, True))
    return Row(job.name, timings, goals)


def choosing_scales(source, target, granularity):
    out, options = flat_if_packed(output(target)), GRANULARITIES[granularity][0]
    run = partial(qtool.quantize, values(source), dtype=target, out=out, **options, **OURS)
    chosen = run()
    codes = chosen.data.copy()
    given = partial(run, scale=chosen.scale, offset=chosen.offset)
    assert np.array_equal(given().data, codes), "the chosen scales give other codes"
    contenders = {
        "given scales": given,
        "min-max": run,
        "with statistics": partial(run, stats=True),
    }
    timings = race(contenders, REPEATS)
    goals = [
        Goal(
            f"{name} over given", timings[name].median / timings["given scales"].median, most, True
        )
        for name, most in [("min-max", 1.6), ("with statistics", 2.3)]
    ]
    return Row(f"choose scales, {source} to {target}, {granularity}", timings, goals)


def matching(name, run, runtimes):
    """Every rule beside the default one. Their results differ by design; the tests check them."""
    timings = race({r or "default": partial(run, match=r, **OURS) for r in runtimes}, REPEATS)
    slowest = max(timing.median for timing in timings.values()) / timings["default"].median
    return Row(f"--match, {name}", timings, note=f"the slowest takes {slowest:.2f} of the default")


def rows():
    leads = []
    for make in JOBS:
        row = measure(make())
        leads.append(row.goals[0].value)
        yield row
    mean = Goal("times the fastest peer", statistics.geometric_mean(leads), 2.5)
    yield Row(f"geometric mean of these {len(leads)} rows, {THREADS} threads", goals=[mean])

    yield choosing_scales("float32", "int4", "blocks of 32")
    yield choosing_scales("float32", "uint4", "blocks of 32")
    yield choosing_scales("bfloat16", "int4", "blocks of 32")
    yield choosing_scales("float32", "int8", "first axis")
    yield choosing_scales("float32", "uint8", "first axis")

    codes = {"offset": 128, "out": output("uint8")}
    run = partial(qtool.quantize, values("float32"), scale=0.04, **codes)
    yield matching("quantize", run, [None, "tflite", "acl-neon", "acl-neon-20.08", "torch"])
    run = partial(qtool.requantize_gemm, values("int32"), multiplier=0.004, **codes)
    runtimes = [None, "onnxruntime", "tflite", "tflite-single", "litert-opt", "litert-ref"]
    yield matching("output stage", run, runtimes)
