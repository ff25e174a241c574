"""cpu-ref: the NumPy definitions, run as they stand."""

from __future__ import annotations

import numpy as np

from qtool.devices.base import Device
from qtool.ops.base import Chunk, Kernel, Op, Tally


class Reference(Device):
    name = "cpu-ref"
    description = f"NumPy {np.__version__}"
    chunk_values = 1 << 16

    def prepare(self, op: Op) -> Kernel:
        def kernel(chunk: Chunk) -> Tally:
            with np.errstate(all="ignore"):  # overflow and NaN have defined results
                return op.reference(chunk)

        return kernel


def open_device(selector: str) -> Device:
    return Reference()
