"""All that a test bench needs to compute one layer, as tensors: `--keep constants`."""

from __future__ import annotations

import numpy as np

from qtool.arrays import Entry, Memory, Reader
from qtool.graph.codes import Numbers
from qtool.graph.model import Layer
from qtool.graph.step import Step
from qtool.types import table as dtypes

# The names of the two main operands in a test bench.
ROLES = {"x": "input", "y": "second"}


def constants_of(step: Step) -> list[Entry[Reader]]:
    """Return the layer's constant operands as the model stores them, and then its numbers."""
    layer, entries = step.layer, []
    for operand, value in layer.inputs.items():
        if value.data is not None and operand not in step.numbers:
            name = f"{layer.name}.{ROLES.get(operand, operand)}"
            granularity = value.entry(name).granularity
            entries.append(Entry[Reader](name, value.constant(), granularity, value.parameters()))
    for part, number in {**step.numbers, **_offsets(layer), **_geometry(layer)}.items():
        array = np.atleast_1d(number)
        if not isinstance(number, np.ndarray | np.generic) and array.dtype.kind == "i":
            array = array.astype(np.int32)
        entries.append(Entry(f"{layer.name}.{part}", Memory.of(array, dtypes.parse(array.dtype))))
    return entries


def _offsets(layer: Layer) -> Numbers:
    values = {ROLES.get(name, name): value for name, value in layer.inputs.items()}
    values["output"] = layer.outputs[0]
    return {
        f"{name}_offset": int(value.offsets[0])
        for name, value in values.items()
        if value.offsets.size and np.ptp(value.offsets) == 0 and "bias" not in name
    }


def _geometry(layer: Layer) -> Numbers:
    """Return a window's numbers, each down and across. Padding is above, below, left, right."""
    if "window" not in layer.options:
        return {}
    axes = layer.options["window"]
    return {
        "window": [axis.taps for axis in axes],
        "stride": [max(axis.stride, axis.spacing) for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "padding": [side for axis in axes for side in (axis.before, axis.after)],
    }
