"""How cpu-vectorised scales with threads, beside a copy on as many."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np

import qtool
from benchmarks.harness import Goal, Row, race
from qtool.run.workers import usable_cpus

SHAPE = (32768, 8192)  # 1 GiB of float32: far beyond any cache


@cache
def _pool(threads):
    return ThreadPoolExecutor(threads)


def in_threads(function, rows, threads):
    """Call `function` with each thread's slice of `rows` rows."""
    parts = [slice(rows * i // threads, rows * (i + 1) // threads) for i in range(threads)]
    others = [_pool(threads).submit(function, part) for part in parts[1:]]
    function(parts[0])
    for other in others:
        other.result()


def threaded_copy(source, out, threads):
    in_threads(lambda part: np.copyto(out[part], source[part]), len(source), threads)


def normal(shape):
    """Seeded float32 values. Their period is a prime, so that rows differ."""
    return np.resize(np.random.default_rng(0).standard_normal(1_000_003, np.float32), shape)


def rows():
    threads = min(16, usable_cpus())
    x = normal(SHAPE)
    floats, codes = np.empty_like(x), np.empty(SHAPE, np.uint8)
    q = qtool.quantize(x, scale=0.04, offset=128)
    accumulators = qtool.cast(x * 4096, "int32").data
    jobs = {
        "quantize float32 to uint8": partial(qtool.quantize, x, scale=0.04, offset=128, out=codes),
        "quantize float32 to uint8, min-max per row": partial(qtool.quantize, x, axis=0, out=codes),
        "dequantize uint8 to float32": partial(qtool.dequantize, q, out=floats),
        "cast float32 to float16": partial(qtool.cast, x, "f16", out=np.empty(SHAPE, np.float16)),
        "float stage": partial(qtool.requantize_gemm, accumulators, multiplier=0.01, out=codes),
    }
    for name, job in jobs.items():
        job = partial(job, device="cpu-vectorised")
        alone = job(threads=1).data.copy()
        assert np.array_equal(job(threads=threads).data, alone), (
            f"{name}: threads change the result"
        )
        contenders = {f"qtool on {n}": partial(job, threads=n) for n in (1, threads)}
        contenders |= {f"copy on {n}": partial(threaded_copy, x, floats, n) for n in (1, threads)}
        timings = race(contenders, repeats=7)
        ours, copy = (
            timings[f"{who} on 1"].median / timings[f"{who} on {threads}"].median
            for who in ("qtool", "copy")
        )
        note = f"qtool gains {ours:.1f} times, a copy {copy:.1f}"
        goal = Goal("share of a copy's gain", ours / copy, 0.8)
        yield Row(f"{name}, 2^28 values, {threads} threads against 1", timings, [goal], note)
