"""The same command gives the same file on every device, thread count and chunk size."""

from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same, require_device

import qtool
from qtool.arrays import Memory
from qtool.devices import open_device
from qtool.devices.base import Device
from qtool.run import stream
from qtool.types.table import FLOAT32

COMMANDS = [
    "quantize x.npy --scale 0.03 --offset 120",
    "quantize x.npy",
    "quantize x.npy --dtype int8 --axis 0",
    "quantize x.npy --dtype uint8 --axis 1 --calibrate mse",
    "quantize x.npy --dtype int16 --axis -1 --scale-dtype float16",
    "quantize x.npy --dtype int4 --calibrate mse",
    "quantize x.npy --dtype uint4 --block-size 16 --calibrate mse --scale-dtype bfloat16",
    "quantize x.npy --dtype int4 --block-size 4 --block-axis 1",
    "quantize x.npy --dtype fp8 --block-size 4x8 --calibrate mse",
    "quantize x.npy --dtype int8 --calibrate percentile --percentile 97.5",
    "quantize x.npy --dtype mxfp4 --calibrate mse",
    "quantize x.npy --dtype mxfp8",
    "quantize x.npy --dtype nvfp4",
    "quantize x.npy --dtype nvfp4 --fake",
    "quantize q.npy --dtype uint8",
    "dequantize q.npy --dtype bfloat16",
    "cast x.npy --dtype int4",
    "requantize-gemm acc.npy --multiplier 0.001 --bias bias.npy --stage fixed-point",
    "requantize-gemm a.npy b.npy --multiplier 0.001 --bias bias.npy --a-offset 3",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_same_file(command, device, run, rng, monkeypatch):
    x = rng.standard_t(4, (3, 13, 37)).astype(np.float32)
    np.save("x.npy", x)
    qtool.save("q.npy", qtool.quantize(x, dtype="int4", block_size=5, device="cpu-ref"))
    np.save("acc.npy", rng.integers(-9999, 99999, x.shape, np.int32))
    np.save("bias.npy", rng.integers(-9999, 9999, 37, np.int32))
    np.save("a.npy", rng.integers(0, 256, (3, 13, 21), np.uint8))
    np.save("b.npy", rng.integers(-128, 128, (21, 37), np.int8))
    run(command, "-o want.npy --device cpu-ref --threads 1")
    for chunk, threads in [("", 2), ("14", 3), ("100", 1), ("482", 4)]:
        monkeypatch.setenv("QTOOL_CHUNK", chunk)
        run(command, f"-o got.npy --device {device} --threads {threads}")
        assert Path("got.npy").read_bytes() == Path("want.npy").read_bytes(), chunk


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (1,), (1, 1, 1)])
def test_empty_and_scalar_tensors_keep_their_shape(shape, device):
    x = np.full(shape, 3, np.float32)
    given = qtool.quantize(x, scale=0.5, offset=1, device=device)
    assert_same(given, np.full(shape, 7, np.uint8))
    assert_same(qtool.dequantize(given, device=device), x)
    assert_same(qtool.cast(x, "int8", device=device), x.astype(np.int8))
    stage = qtool.requantize_gemm(x.astype(np.int32), multiplier=2, device=device)
    assert_same(stage, np.full(shape, 6, np.uint8))
    for axis in (None, *range(len(shape))):
        chosen = qtool.quantize(x, dtype="int4", axis=axis, calibrate="mse", device=device)
        assert chosen.shape == shape
        assert np.shape(chosen.scale) == (() if axis is None else (shape[axis],))
        assert np.all(chosen.scale > 0)


@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"axis": 1}, {"block_size": 32}])
def test_tensors_of_many_chunks(options, device, rng):
    x = rng.standard_normal((1531, 2050), np.float32)
    want = qtool.quantize(x, dtype="uint4", device="cpu-ref", stats=True, **options)
    got = qtool.quantize(x, dtype="uint4", device=device, threads=3, stats=True, **options)
    for name in ("data", "scale", "offset", "saturated"):
        assert_same(getattr(got, name), getattr(want, name))
    assert round(got.sqnr_db - want.sqnr_db, 2) == 0


def test_chunks_that_shrink_toward_the_end_of_an_array(rng, monkeypatch):
    require_device("cpu-vectorised")
    monkeypatch.setattr(Device, "chunk_values", 100)
    monkeypatch.setattr(stream, "HALVED_VALUES", 100)
    x, on = rng.standard_normal((99, 205), np.float32), {"device": "cpu-vectorised", "threads": 3}
    values = Memory.of(x, FLOAT32)
    parts = list(stream.Stream(open_device("cpu-vectorised")[0], 3).parts(range(7, x.size), values))
    assert [index for part in parts for index in part] == list(range(7, x.size))
    assert (len(parts[0]), len(parts[-2])) == (3400, 500)

    options = {"dtype": "int4", "axis": 0, "scale": rng.uniform(0.2, 0.4, 99).astype(np.float32)}
    got, want = qtool.quantize(x, **options, **on), qtool.quantize(x, **options, device="cpu-ref")
    assert_same(got.data, want.data)
    assert_same(qtool.dequantize(got, **on), qtool.dequantize(want, device="cpu-ref"))
