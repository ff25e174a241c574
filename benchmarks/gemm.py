"""The 8-bit matrix product with its output stage, beside ONNX Runtime's QLinearMatMul."""

from functools import partial

import numpy as np

import qtool
from benchmarks.cpu import OURS, with_avx2
from benchmarks.cpu_peers import onnx_runtime
from benchmarks.harness import Goal, Row, race
from qtool.devices.cpu_vectorised_abi import supported

SIZE = 2048


def product(a_type, b_type):
    rng, shape = np.random.default_rng(0), (SIZE, SIZE)
    # B has seven bits: on a CPU without VNNI, ONNX Runtime's product saturates on eight.
    a = rng.integers(0, 256, shape, np.uint8).view(a_type)
    b = (rng.integers(-64, 64, shape) + 64 * (b_type == "uint8")).astype(b_type)
    a_offset, offset = (np.array(125 * (a_type == "uint8") + n, a_type) for n in (3, 1))
    b_offset = np.array(64 * (b_type == "uint8"), b_type)
    a_scale, b_scale, scale = np.float32([0.02, 0.003, 0.2])
    out, theirs = np.zeros((2, *shape), a_type)

    scales = {"a_scale": a_scale, "b_scale": b_scale, "scale": scale}
    offsets = {"a_offset": a_offset, "b_offset": b_offset, "offset": offset}
    ours = partial(
        qtool.requantize_gemm, a, b, match="onnxruntime", out=out, **scales, **offsets, **OURS
    )
    constants = [a_scale, a_offset, b, b_scale, b_offset, scale, offset]
    peer = onnx_runtime("QLinearMatMul", a, a_type, constants, theirs, a_type, (shape, shape))
    contenders = {"qtool": ours, "ONNX Runtime": peer}
    if "avx512" in supported():
        contenders["qtool with AVX2"] = with_avx2(ours)
    peer()
    for name, function in contenders.items():
        out.fill(0)
        function()
        assert name == "ONNX Runtime" or np.array_equal(out, theirs), f"{name} gives another result"

    timings = race(contenders, repeats=21)
    goal = Goal("times ONNX Runtime", timings["ONNX Runtime"].median / timings["qtool"].median, 1)
    speed = 2 * SIZE**3 / timings["qtool"].median / 1e9
    note = f"{speed:.0f} Gop/s; qtool packs B in every call, ONNX Runtime once beforehand"
    return Row(f"{a_type} times {b_type}, {SIZE} cubed, with the stage", timings, [goal], note)


def rows():
    yield product("uint8", "int8")
    yield product("uint8", "uint8")
    yield product("int8", "int8")
