"""cl: OpenCL 1.2 kernels through pyopencl. They and their host code are in `qtool.cl`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from qtool.cl import driver, elementwise, gemm, operands, quantize, reductions
from qtool.cl.geometry import MAX_COUNT
from qtool.cl.lanes import Lane
from qtool.cl.programs import Programs
from qtool.devices.base import Device
from qtool.errors import DeviceError
from qtool.ops.base import Chunk, Kernel, Op, Tally
from qtool.ops.calibrate import Costs, Histogram, Ranges
from qtool.ops.cast import Cast
from qtool.ops.dequantize import Dequantize
from qtool.ops.gemm import Product, Stage
from qtool.ops.quantize import Quantize
from qtool.types.table import FLOAT64

Job = Callable[[Lane, Chunk], Tally]
FUNCTIONS: dict[type[Op], Callable[..., Tally]] = {
    Cast: elementwise.cast,
    Dequantize: elementwise.dequantize,
    Quantize: quantize.quantize,
    Ranges: reductions.ranges,
    Costs: reductions.costs,
    Histogram: reductions.histogram,
}


class OpenCL(Device):
    name = "cl"
    largest_chunk = 1 << 23

    def __init__(self, device: Any, disabled: frozenset[str]) -> None:
        driver.check_linker(device)
        self.description = driver.describe(device)
        self.traits = driver.Traits.of(device, disabled)
        # On a GPU the threads mostly copy into pinned memory, and it takes several to fill the bus.
        self.max_threads = 8 if self.traits.gpu else 2
        self.chunk_values = 1 << 22 if self.traits.gpu else 1 << 20
        self.any_chunk = self.traits.gpu
        self.product_rows = 1024 if self.traits.gpu else 256
        self.programs = Programs(driver.cl.Context([device]), self.traits)
        self._idle: list[Lane] = []

    def prepare(self, op: Op) -> Kernel:
        return partial(self._run, self.job(op))

    def job(self, op: Op) -> Job:
        """What runs `op` on a lane, if this device can do it exactly."""
        if isinstance(op, Cast):
            operands.check_types(self.traits, op.source, op.target)
        if isinstance(op, Quantize | Ranges | Costs | Histogram):
            operands.check_source(self.traits, op.source)
        stage = op.stage if isinstance(op, Product) else op
        if isinstance(stage, Stage) and stage.variant == "float64":
            operands.check_types(self.traits, FLOAT64)
        if isinstance(op, Product):
            return gemm.ProductJob(op, self.traits.ptx)
        return gemm.StageJob(op) if isinstance(op, Stage) else partial(FUNCTIONS[type(op)], op)

    def _run(self, job: Job, chunk: Chunk) -> Tally:
        if chunk.count > MAX_COUNT:
            raise DeviceError(
                f"cl takes {MAX_COUNT} values at a time, not {chunk.count}: use --device cpu"
            )
        with driver.reported(self.description):
            try:
                lane = self._idle.pop()
            except IndexError:
                lane = Lane(self.programs)
            tally = job(lane, chunk)
        self._idle.append(lane)  # after a failure it is dropped, with whatever it had queued
        return tally


def list_devices() -> list[str]:
    """The descriptions of cl:0, cl:1 and so on."""
    with driver.reported("listing its devices"):
        return [driver.describe(device) for device in driver.devices()]


def open_device(selector: str) -> Device:
    """The selected device. It is opened once in a process, and keeps its programs and lanes."""
    with driver.reported("opening the device"):
        devices = driver.devices()
        gpus = [number for number, device in enumerate(devices) if driver.is_gpu(device)]
        number = int(selector) if selector.isdigit() else min(gpus, default=0)
        if number >= len(devices) or (selector == "gpu" and not gpus):
            found = "; ".join(f"cl:{n} is {text}" for n, text in enumerate(list_devices()))
            raise DeviceError(f"there is no device cl:{selector}: {found}")
        return _open(number, driver.disabled_features())


@cache
def _open(number: int, disabled: frozenset[str]) -> OpenCL:
    return OpenCL(driver.devices()[number], disabled)
