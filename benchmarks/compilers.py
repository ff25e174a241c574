"""The C core as Clang builds it, beside GCC's build: the same calls, on one thread.

Both are built in build/compilers/, which takes minutes the first time. Only the CPU time inside
the core counts. $QTOOL_BENCHMARK_CLANG names another Clang, such as clang-19.
"""

import os
import subprocess
import time
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np

import qtool
from benchmarks.harness import Goal, Row, Timing
from benchmarks.threads import normal
from qtool.devices import cpu_vectorised_abi as abi
from qtool.devices import open_device
from qtool.ops.base import Chunk
from qtool.ops.convolution import Axis, Convolution
from qtool.ops.gemm import Stage
from qtool.types.ggml import GGML_TYPES
from qtool.types.table import INT8, INT16, INT32, INT64

ROOT = Path(__file__).parents[1]
ROWS, COLUMNS = SHAPE = (1024, 4096)
REPEATS = 9
OURS = {"device": "cpu-vectorised", "threads": 1}
FLOAT8 = "float8_e4m3fn"
GRANULARITIES = {
    "per tensor": {},
    "first axis": {"axis": 0},
    "last axis": {"axis": 1},
    "blocks of 32": {"block_size": 32},
}


class TimedCore(abi.Core):
    seconds = 0.0

    def execute(self, *arguments):
        started = time.thread_time()
        call = super().execute(*arguments)
        self.seconds += time.thread_time() - started
        return call


def build(compiler, isa):
    folder = ROOT / "build/compilers" / compiler
    configure = ["-S", ROOT, "-B", folder, f"-DCMAKE_C_COMPILER={compiler}"]
    for arguments in configure, ["--build", folder, "-j", str(os.cpu_count()), "-t", f"core-{isa}"]:
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    return TimedCore(str(folder / f"core-{isa}.so"))


@cache
def values(dtype, rows=ROWS):
    spread = 1 if "float" in dtype else 5000 if dtype in ("int16", "int32", "int64") else 20
    return qtool.cast(normal((rows, COLUMNS)) * spread, dtype)


def into_one_output(function, *arguments, **options):
    """A function that makes this call, always into the same memory, and returns that."""
    out = function(*arguments, **options).data
    return lambda: function(*arguments, out=out, **options, **OURS).data


def quantize(source, target, granularity):
    options = GRANULARITIES[granularity] | {"dtype": target}
    chosen = qtool.quantize(values(source), **options)
    options.update(scale=chosen.scale, offset=chosen.offset)
    run = into_one_output(qtool.quantize, values(source), **options)
    return f"quantize {source} to {target}, {granularity}", run


def choose(source, target, granularity, calibrate="minmax"):
    x = values(source, ROWS // 8 if calibrate == "mse" else ROWS)
    options = GRANULARITIES[granularity] | {"dtype": target, "calibrate": calibrate, "stats": True}
    name = f"{calibrate} scales and statistics, {source} to {target}, {granularity}"
    return name, into_one_output(qtool.quantize, x, **options)


def dequantize(source, target, granularity):
    q = qtool.quantize(values("float32"), dtype=source, **GRANULARITIES[granularity])
    run = into_one_output(qtool.dequantize, q, dtype=target)
    return f"dequantize {source} to {target}, {granularity}", run


def cast(source, target):
    return f"cast {source} to {target}", into_one_output(qtool.cast, values(source), target)


def stage(family, match=None):
    rng = np.random.default_rng(2)
    multiplier, shift = {
        "float": (rng.uniform(0.002, 0.005, COLUMNS).astype(np.float32), None),
        "fixed-point": (rng.integers(2**30, 2**31, COLUMNS), 7),
        "integer": (rng.integers(30, 60, COLUMNS), 14),
    }[family]
    options = {"stage": family, "multiplier": multiplier, "shift": shift, "match": match}
    run = into_one_output(qtool.requantize_gemm, values("int32"), offset=128, **options)
    return f"{family} stage, {match or 'default rule'}", run


def product(a_type, size=768):
    a, b = (values(dtype).data[:size, :size].copy() for dtype in (a_type, "int8"))
    scales = {"a_scale": 0.02, "b_scale": 0.003, "scale": 0.2}
    run = into_one_output(qtool.requantize_gemm, a, b, match="tflite", **scales)
    return f"product of {a_type} and int8, {size} cubed", run


def convolution(source, groups, depth, filters, taps):
    """Eight images of 32x32. int8 codes go through a stage; int16 ones give int64 sums."""
    weights = np.resize(values("int8").data, (filters, taps, taps, depth))
    axis, zeros = Axis(32, 32, taps, before=taps // 2), np.zeros(filters, np.int32)
    fused = Stage(INT32, INT8, "double", zeros, zeros + 2**30, zeros + 7, 3, -128, 127)
    ending = (INT32, fused) if source is INT8 else (INT64, None)
    op = Convolution(source, 0, 0, weights, groups, axis, axis, *ending)
    x = np.resize(values(source.name).data, 8 * 32 * 32 * op.channels)
    out = np.zeros(8 * 32 * 32 * filters, op.target.storage)

    def run():
        open_device("cpu-vectorised")[0].prepare(op)(Chunk(0, out.size, x, out))
        return out

    kind = "depthwise" if groups > 1 else "dense"
    return f"{kind} convolution of {source}, {taps}x{taps}, {op.channels} channels", run


def encode(dtype, weighted):
    importance = np.exp(normal(COLUMNS)) if weighted else None
    options = {"dtype": dtype, "importance": importance, "stats": True}
    run = into_one_output(qtool.quantize, values("float16", 64), **options)
    return f"encode {dtype}" + " with importance" * weighted, run


def decode(dtype):
    q = qtool.quantize(values("float16", 256), dtype=dtype)
    return f"decode {dtype}", into_one_output(qtool.dequantize, q, dtype="float16")


JOBS = [
    partial(quantize, "float32", "uint8", "per tensor"),
    *(partial(quantize, "float32", "int8", g) for g in list(GRANULARITIES)[1:]),
    partial(quantize, "float32", "int16", "per tensor"),
    partial(quantize, "float32", "int4", "blocks of 32"),
    partial(quantize, "float32", FLOAT8, "per tensor"),
    partial(quantize, "bfloat16", "int8", "first axis"),
    partial(quantize, "bfloat16", "int4", "blocks of 32"),
    partial(quantize, "float16", "uint8", "per tensor"),
    partial(quantize, "float16", "int8", "last axis"),
    partial(choose, "float32", "uint4", "blocks of 32"),
    partial(choose, "bfloat16", "int4", "blocks of 32"),
    partial(choose, "bfloat16", "mxfp4", "blocks of 32"),
    partial(choose, "bfloat16", FLOAT8, "first axis"),
    partial(choose, "float32", "int8", "last axis"),
    partial(choose, "float32", "int8", "per tensor", "percentile"),
    partial(choose, "bfloat16", "int4", "blocks of 32", "mse"),
    partial(choose, "float32", "uint8", "first axis", "mse"),
    partial(choose, "bfloat16", FLOAT8, "first axis", "mse"),
    partial(dequantize, "uint8", "float32", "per tensor"),
    partial(dequantize, "int8", "float32", "first axis"),
    partial(dequantize, "int8", "float32", "last axis"),
    partial(dequantize, "int8", "float16", "first axis"),
    partial(dequantize, FLOAT8, "float32", "per tensor"),
    partial(dequantize, FLOAT8, "bfloat16", "first axis"),
    *(partial(dequantize, "int4", t, "blocks of 32") for t in ("float32", "float16", "bfloat16")),
    *(partial(dequantize, codes, "bfloat16", "blocks of 32") for codes in ("uint4", "mxfp4")),
    *(partial(cast, "float32", t) for t in ("float16", "bfloat16", FLOAT8, "int8", "float64")),
    *(partial(cast, s, "float32") for s in ("float16", "bfloat16", "uint8", "float64")),
    partial(cast, "int32", "int8"),
    partial(cast, "int64", "int32"),
    partial(stage, "float", "onnxruntime"),
    partial(stage, "fixed-point", "tflite-single"),
    partial(stage, "fixed-point", "tflite"),
    partial(stage, "integer"),
    *(partial(product, a_type) for a_type in ("uint8", "int8", "int16")),
    partial(convolution, INT8, 1, 16, 16, 3),
    partial(convolution, INT8, 1, 64, 64, 3),
    partial(convolution, INT8, 1, 128, 128, 1),
    partial(convolution, INT8, 64, 1, 64, 3),
    partial(convolution, INT16, 1, 32, 32, 3),
    partial(convolution, INT16, 64, 1, 64, 3),
    *(partial(encode, row.name, weighted) for row in GGML_TYPES for weighted in (False, True)),
    *(partial(decode, dtype) for dtype in ("q8_0", "q4_0", "q4_k", "q6_k", "iq4_xs")),
]


def race_cores(run, cores, repeats=REPEATS):
    """Each core's time for `run`, in turns. The first turn checks that their results are equal."""
    timings, results = {name: Timing([]) for name in cores}, set()
    for turn in range(1 + repeats):
        for name, core in cores.items():
            core.seconds = 0.0
            with mock.patch.object(abi, "load", return_value=core):
                out = run()
            assert core.seconds, "the core was not called"
            if turn:
                timings[name].seconds.append(core.seconds)
            else:
                results.add(out.tobytes())
                out.fill(0)
    assert len(results) == 1, "the builds give different results"
    return timings


def rows():
    clang, built = os.environ.get("QTOOL_BENCHMARK_CLANG", "clang"), abi.supported()
    instruction_sets = [isa for isa in built if isa in ("avx2", built[-1])]
    cores = {isa: {cc: build(cc, isa) for cc in ("gcc", clang)} for isa in instruction_sets}
    for make in JOBS:
        name, run = make()
        row = Row(name)
        for isa in instruction_sets:
            timings = race_cores(run, cores[isa])
            row.timings |= {f"{isa}, {cc}": timing for cc, timing in timings.items()}
            ratio = timings[clang].median / timings["gcc"].median
            row.goals.append(Goal(f"{isa}: time over GCC's", ratio, 1.3, at_most=True))
        yield row
