"""The cl device on an NVIDIA GPU, beside PyTorch: kernels, the matrix product, and whole arrays."""

import math
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import qtool
from benchmarks.harness import Goal, Row, Timing, race
from qtool.arrays import Memory
from qtool.devices import open_device
from qtool.errors import DeviceError
from qtool.ops.base import Chunk, Encoding, Loading, Op, Parameters
from qtool.ops.calibrate import Fit
from qtool.ops.cast import Cast
from qtool.ops.dequantize import Dequantize
from qtool.ops.gemm import Product, Stage
from qtool.ops.quantize import Quantize
from qtool.types.grid import Granularity
from qtool.types.table import BFLOAT16, E4M3, FLOAT16, FLOAT32, INT4, INT8, INT32, UINT8

try:
    import torch
except ImportError:
    torch = None

SHAPE = (1 << 16, 1 << 12)
SIZE = math.prod(SHAPE)
SIDE = 4096
REPEATS = 15
# A granularity, the view of the values in which its scales broadcast, and their shape there.
GRANULARITIES = {
    "per tensor": (Granularity(), SHAPE, (1, 1)),
    "first axis": (Granularity(axis=0), SHAPE, (SHAPE[0], 1)),
    "last axis": (Granularity(axis=1), SHAPE, (1, SHAPE[1])),
    "blocks of 32": (Granularity(block_size=32), (SIZE // 32, 32), (SIZE // 32, 1)),
    "128x128 tiles": (Granularity(block_size=(128, 128)), (512, 128, 32, 128), (512, 1, 32, 1)),
}


class Case(NamedTuple):
    """An op, and the same in PyTorch: `peer(data, *parameters)`."""

    name: str
    op: Op
    peer: object
    data: object
    parameters: tuple = ()
    scale: object = None


def rows():
    try:
        device = open_device("cl:gpu")[0]
    except DeviceError:
        device = None
    if not (device and device.traits.ptx and torch and torch.cuda.is_available()):
        yield Row("OpenCL on a GPU", note="not measured: needs an NVIDIA GPU and PyTorch with CUDA")
        return
    torch.manual_seed(0)
    source = torch.randn(SHAPE, device="cuda")
    copy = _time_torch(partial(torch.empty_like(source).copy_, source))
    bandwidth = 2 * source.nbytes / copy.median
    note = f"{bandwidth / 1e9:.0f} GB/s on {device.description}"
    yield Row("GPU: a copy of 2^28 float32 values", {"device copy": copy}, note=note)

    queue = replaying_queue(device)
    for case in elementwise_cases(source):
        row, moved = _compare(device, queue, case)
        row.goals.append(Goal("speed of torch.compile", _ratio(row), 0.95))
        share = moved / row.timings["qtool"].median / bandwidth
        if moved >= 5 * SIZE:
            row.goals.append(Goal("share of a copy's bandwidth", share, 0.9))
        else:
            row.note += f"; {share:.2f} of a copy's bandwidth"
        yield row
    for case in product_cases():
        row, _ = _compare(device, queue, case)
        row.note += f"; {2 * SIDE**3 / row.timings['qtool'].median / 1e12:.0f} Top/s"
        row.goals += [Goal("speed of torch", _ratio(row), 0.5), Goal("ahead", _ratio(row), 1)]
        yield row
    yield host_to_host(np.array(source.cpu().numpy()).reshape(-1))


def elementwise_cases(x):
    narrow = x.bfloat16()
    codes = torch.randint(-128, 128, SHAPE, dtype=torch.int8, device="cuda")
    for name in GRANULARITIES:
        yield _quantize(x, FLOAT32, E4M3 if "tiles" in name else INT8, name)
    yield _quantize(x, FLOAT32, UINT8, "per tensor", offset=128)
    yield _quantize(x, FLOAT32, INT4, "blocks of 32")
    yield _quantize(x.half(), FLOAT16, INT8, "first axis")
    yield _quantize(narrow, BFLOAT16, INT8, "last axis")
    yield _quantize(narrow, BFLOAT16, INT4, "blocks of 32")
    yield _quantize(narrow, BFLOAT16, E4M3, "per tensor")
    for name in ("first axis", "blocks of 32"):
        yield _min_max(x, name)
    for name in GRANULARITIES:
        yield _dequantize(codes, INT8, FLOAT32, name)
    yield _dequantize(codes, INT8, BFLOAT16, "first axis")
    yield _dequantize(codes.view(-1)[: SIZE // 2].view(torch.uint8), INT4, FLOAT16, "blocks of 32")
    for data, source, target in [
        (x, FLOAT32, FLOAT16),
        (x, FLOAT32, BFLOAT16),
        (x, FLOAT32, E4M3),
        (x * 30, FLOAT32, INT8),
        (narrow, BFLOAT16, FLOAT32),
    ]:
        peer = partial(_to, dtype=target)
        yield Case(f"cast {source} to {target}", Cast(source, target), peer, data)
    accumulators = (x * 2**15).int()
    for variant, columns in [("float-even", 1), ("float-even", SHAPE[1]), ("double-up", SHAPE[1])]:
        op, peer, parameters = _stage(variant, columns, typical=2**15)
        name = f"{variant} stage, {'per column' if columns > 1 else 'per tensor'}"
        yield Case(name, op, peer, accumulators, parameters)


def product_cases():
    a, b = torch.randint(-128, 128, (2, SIDE, SIDE), dtype=torch.int8, device="cuda")
    for variant in ("float-even", "double-up"):
        stage, finish, parameters = _stage(variant, SIDE, typical=2**19)
        op = Product(
            INT8, 0, Memory.of(b.cpu().numpy(), INT8), True, np.zeros(SIDE, np.int32), stage
        )

        def peer(a, b, *parameters, finish=finish):
            return finish(torch._int_mm(a, b), *parameters)

        # B in column order is the layout in which _int_mm is fastest.
        yield Case(f"product, {SIDE} cubed, {variant} stage", op, peer, a, (b.T, *parameters))


def _to(x, dtype):
    """PyTorch's form of a saturating cast."""
    if dtype.bits < 16:
        x = x.clamp(dtype.lowest, dtype.highest)
    if dtype is INT4:
        pairs = x.to(torch.int8).view(-1, 2)
        return (pairs[:, 0] & 15 | pairs[:, 1] << 4).view(torch.uint8)
    return x.to(getattr(torch, dtype.name))


def _encoding(dtype, name, offset=0):
    """The encoding, the view for broadcasting, and scales that clamp a few normal values."""
    granularity, view, shape = GRANULARITIES[name]
    scale = (3 + torch.rand(shape, device="cuda")) / (dtype.highest - offset)
    return Encoding(dtype, granularity.resolve(SHAPE).grid(SHAPE), offset=offset), view, scale


def _quantize(x, source, dtype, name, offset=0):
    encoding, view, scale = _encoding(dtype, name, offset)

    def peer(x, scale):
        scaled = x.float() / scale
        return _to(scaled if dtype.is_float else scaled.round() + offset, dtype)

    op = Quantize(Loading(source), encoding)
    return Case(f"quantize {source} to {dtype}, {name}", op, peer, x.view(view), (scale,), scale)


def _min_max(x, name):
    encoding, view, scale = _encoding(INT8, name)

    def peer(x, steps):
        scale = x.abs().amax(1, keepdim=True) / steps
        return _to((x / scale).round(), INT8), scale

    op, steps = Quantize(Loading(FLOAT32), encoding, fit=Fit()), torch.full((1,), 127.0).cuda()
    return Case(f"min-max float32 to int8, {name}", op, peer, x.view(view), (steps,), scale)


def _dequantize(codes, dtype, target, name):
    encoding, view, scale = _encoding(dtype, name)

    def peer(codes, scale):
        if dtype is INT4:
            signed = codes.view(torch.int8)
            codes = torch.stack([signed << 4 >> 4, signed >> 4], -1)
        return _to(codes.view(view).float() * scale, target)

    op = Dequantize(encoding, target)
    return Case(f"dequantize {dtype} to {target}, {name}", op, peer, codes, (scale,), scale)


def _stage(variant, columns, typical):
    """A stage for accumulators of about this size, PyTorch's form of it, and its parameters."""
    bias = torch.randint(-999, 999, (columns,), dtype=torch.int32, device="cuda")
    shift = torch.full_like(bias, typical.bit_length() - 6)
    fraction = (1 + torch.rand(columns, device="cuda") * 0.99) / 2

    def in_float(acc, bias, multiplier, shift):
        return _to(((acc + bias).float() * multiplier).round() + 3, INT8)

    def in_fixed_point(acc, bias, multiplier, shift):
        high = ((acc + bias).long() * multiplier + (1 << 30) >> 31).int()
        return _to((high + (1 << shift >> 1) >> shift) + 3, INT8)

    is_float = variant == "float-even"
    parameters = bias, fraction / 2**shift if is_float else (fraction * 2**31).int(), shift
    op = Stage(INT32, INT8, variant, *(p.cpu().numpy() for p in parameters), 3, -128, 127)
    return op, in_float if is_float else in_fixed_point, parameters


def replaying_queue(device):
    """A queue that can run a chunk's kernels again, on the data that is already on the device."""
    from qtool.cl.queues import Queue

    class Replaying(Queue):
        launches = []

        def upload(self, role, *arguments):
            if role == "data":
                self.launches = []
            return super().upload(role, *arguments)

        def launch(self, *arguments):
            self.launches.append(arguments)
            super().launch(*arguments)

        def replay(self):
            """The seconds of one round of the kernels, from their profiling events."""
            for arguments in self.launches * 4:
                super().launch(*arguments)
            return self.finish(counted=False).seconds["compute"] / 4

    return Replaying(device.programs, device.traits, {})


def _time_torch(function):
    """Timed on the device, with the calls queued ahead so that Python's share is hidden."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 4)]
    for event in events:
        for _ in range(4):
            function()
        event.record()
    torch.cuda.synchronize()
    return Timing([a.elapsed_time(b) / 4e3 for a, b in pairwise(events[3:])])


def _host(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy()


def _codes(result):
    """The first of a peer's results, as bytes."""
    return (result[0] if isinstance(result, tuple) else result).view(-1).view(torch.uint8)


def run_case(device, queue, case):
    """Run the op once, check it against PyTorch's exact eager result, and return both."""
    expected = _codes(case.peer(case.data, *case.parameters))
    scale = None if case.scale is None else Parameters(_host(case.scale).view(np.float32))
    count = SIDE * SIDE if isinstance(case.op, Product) else SIZE
    # An op takes the scales as given, or writes over them if it chooses its own.
    chunk = Chunk(0, count, _host(case.data), np.empty(len(expected), np.uint8), scale, scale)
    device.launcher(case.op)(queue, chunk)
    assert torch.equal(torch.from_numpy(chunk.out).cuda(), expected), f"{case.name} differs"
    return chunk, expected


def _compare(device, queue, case):
    """The row of a case, and how many bytes it moves."""
    chunk, expected = run_case(device, queue, case)
    torch.compiler.reset()
    compiled = partial(torch.compile(case.peer, dynamic=False), case.data, *case.parameters)
    wrong = int((_codes(compiled()) != expected).sum())
    timings = {"qtool": Timing([queue.replay() for _ in range(REPEATS + 3)][3:])}
    timings["torch.compile"] = _time_torch(compiled)
    note = "equal to eager PyTorch" + (f"; compiled, {wrong} bytes differ" if wrong else "")
    moved = sum(array.nbytes for array in (chunk.data, chunk.out, case.scale) if array is not None)
    return Row(f"GPU: {case.name}", timings, note=note), moved


def _ratio(row):
    ours, theirs = row.timings.values()
    return theirs.median / ours.median


def host_to_host(x):
    ours, theirs = np.empty(x.size, np.uint8), torch.empty(x.size, dtype=torch.uint8)
    scale = 2.0**-5  # PyTorch multiplies by the reciprocal, which is exact for this one

    def through_torch():
        codes = torch.quantize_per_tensor(torch.from_numpy(x).cuda(), scale, 128, torch.quint8)
        theirs.copy_(codes.int_repr())

    options = {"scale": scale, "offset": 128, "device": "cl", "out": ours}
    timings = race({"qtool": partial(qtool.quantize, x, **options), "torch": through_torch}, 7)
    assert np.array_equal(ours, theirs.numpy()), "the host arrays differ"
    row = Row("GPU: 1 GiB of float32 to uint8, host array to host array", timings)
    row.goals.append(Goal("speed of torch", _ratio(row), 3))
    return row
