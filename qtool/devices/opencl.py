"""cl: OpenCL 1.2 kernels through pyopencl. They and their host code are in `qtool.cl`."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from qtool.cl import driver, elementwise, gemm, ggml, operands, quantize, reductions
from qtool.cl.convolution import ConvolutionLauncher
from qtool.cl.geometry import MAX_COUNT
from qtool.cl.programs import Programs
from qtool.cl.queues import Buffer, GroupTooLarge, Queue
from qtool.devices.base import Device
from qtool.errors import DeviceError
from qtool.ops.base import Chunk, Kernel, Op, Tally
from qtool.ops.calibrate import Costs, Histogram, Ranges
from qtool.ops.cast import Cast
from qtool.ops.convolution import Convolution, is_convolution
from qtool.ops.dequantize import Dequantize
from qtool.ops.gemm import Product, Stage, WideStage
from qtool.ops.ggml import DecodeBlocks, EncodeBlocks
from qtool.ops.quantize import Quantize

Launcher = Callable[[Queue, Chunk], Tally]  # sends a chunk through the kernels of one op
FUNCTIONS: dict[type[Op], Callable[..., Tally]] = {
    Cast: elementwise.cast,
    Dequantize: elementwise.dequantize,
    Quantize: quantize.quantize,
    Ranges: reductions.ranges,
    Costs: reductions.costs,
    Histogram: reductions.histogram,
    EncodeBlocks: ggml.encode,
    DecodeBlocks: ggml.decode,
}
# These keep their op's arrays on the device.
CLASSES: dict[type[Op], Callable[[Any, Queue], Launcher]] = {
    Stage: gemm.StageLauncher,
    Product: gemm.ProductLauncher,
    WideStage: ConvolutionLauncher,
    Convolution: ConvolutionLauncher,
}


def _deferred(make: Callable[[Queue], Launcher]) -> Launcher:
    """Return a launcher that is made at its first call, and again if work-groups shrink."""
    made: dict[driver.Traits, Launcher] = {}
    lock = threading.Lock()

    def launcher(queue: Queue, chunk: Chunk) -> Tally:
        with lock:
            if queue.traits not in made:
                made[queue.traits] = make(queue)
        return made[queue.traits](queue, chunk)

    return launcher


class OpenCL(Device):
    name = "cl"
    any_chunk = True

    def __init__(self, device: Any, disabled: frozenset[str]) -> None:
        driver.check_linker(device)
        self.description = driver.describe(device)
        self.traits = driver.Traits.of(device, disabled)
        tuning = self.traits.tuning
        self.max_threads, self.chunk_values = tuning.threads, tuning.chunk_values
        self.largest_chunk = tuning.largest_chunk
        self.product_rows = self.fewest_product_rows = tuning.product_rows
        self.programs = Programs(driver.cl.Context([device]), self.traits)
        self._idle: list[Queue] = []
        self._spares: dict[str, Buffer] = {}
        # These OpenCL objects are never released, not even as Python exits. Releasing a queue gives
        # the driver's threads work, and they crash if the driver is unloaded meanwhile. In a forked
        # child, which lacks those threads, the release itself crashes.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def check(self) -> None:
        self.programs.check_compiler()

    def prepare(self, op: Op) -> Kernel:
        return partial(self._call, self.launcher(op))

    def launcher(self, op: Op) -> Launcher:
        """Return the host's side of `op`, or raise `DeviceError` if it would not be exact."""
        if type(op) not in (*FUNCTIONS, *CLASSES):
            raise DeviceError(f"cl has no kernel for {type(op).__name__}: use --device cpu")
        operands.check(self.traits, op)
        if type(op) in FUNCTIONS:
            return partial(FUNCTIONS[type(op)], op)
        return _deferred(partial(CLASSES[Convolution if is_convolution(op) else type(op)], op))

    def _call(self, launcher: Launcher, chunk: Chunk) -> Tally:
        if chunk.count > MAX_COUNT:
            raise DeviceError(
                f"cl takes {MAX_COUNT} values at a time, not {chunk.count}: use --device cpu"
            )
        with driver.reported(self.description):
            try:
                queue = self._idle.pop()
            except IndexError:
                queue = Queue(self.programs, self.traits, self._spares)
            try:
                tally = launcher(queue, chunk)
            except BaseException as error:
                queue.close()
                if not isinstance(error, GroupTooLarge):
                    raise
                self.traits = self.traits.within(*error.args)
                return self._call(launcher, chunk)  # no output is written yet
        self._idle.append(queue)
        return tally


def list_devices() -> list[str]:
    """Return the descriptions of cl:0, cl:1 and so on."""
    with driver.reported("listing its devices"):
        return [driver.describe(device) for device in driver.devices()]


def open_device(selector: str) -> Device:
    """Return the selected device. A process opens it once, and keeps its programs and queues."""
    disabled = driver.disabled_features()
    with driver.reported("opening the device"):
        *preferred, last = _candidates(selector)
        # The last one needs no trial, as nothing could take its place.
        number = next((number for number in preferred if _works(number, disabled)), last)
        device = _open(number, disabled)
        if not (selector or device.traits.gpu) and any(map(driver.is_gpu, driver.devices())):
            device.notice = "cl runs on the CPU, as the GPU's driver fails: see `qtool devices`"
        return device


def _candidates(selector: str) -> list[int]:
    """Return the numbers of the devices that `selector` allows, those of GPUs first."""
    devices = driver.devices()
    numbers = sorted(range(len(devices)), key=lambda number: not driver.is_gpu(devices[number]))
    if selector.isdigit():
        numbers = [number for number in numbers if number == int(selector)]
    elif selector == "gpu":
        numbers = [number for number in numbers if driver.is_gpu(devices[number])]
    if not numbers:
        found = "; ".join(f"cl:{n} is {text}" for n, text in enumerate(list_devices()))
        raise DeviceError(f"there is no device cl:{selector}: {found}")
    return numbers


@cache
def _works(number: int, disabled: frozenset[str]) -> bool:
    try:
        _open(number, disabled).check()
    except (DeviceError, driver.cl.Error):
        return False
    return True


@cache
def _open(number: int, disabled: frozenset[str]) -> OpenCL:
    return OpenCL(driver.devices()[number], disabled)
