"""Holds one call of a kernel equal to cpu-ref."""

import numpy as np
import pytest

from qtool.devices.cpu_ref import Reference
from qtool.ops.base import Parameters

GUARD = 64  # bytes on either side of an output, which must stay as they are


def _writing_to(chunk, out, **chosen):
    return chunk._replace(out=out, chosen=Parameters(**chosen) if chosen else None)


def check(kernel, op, chunk):
    """Run `kernel` and cpu-ref on copies of the chunk. All outputs and counts must be equal."""
    outputs = {"out": chunk.out} | (chunk.chosen._asdict() if chunk.chosen else {})
    names = [name for name, array in outputs.items() if array is not None]
    wanted = {name: outputs[name].copy() for name in names}
    expected = Reference().prepare(op)(_writing_to(chunk, **wanted))

    padded = {name: np.full(outputs[name].nbytes + 2 * GUARD, 0xA5, np.uint8) for name in names}
    views = {name: padded[name][GUARD:-GUARD].view(outputs[name].dtype) for name in names}
    before = chunk.data.tobytes()
    tally = kernel(_writing_to(chunk, **views))

    assert chunk.data.tobytes() == before, "the input changed"
    for name in names:
        guards = np.concatenate([padded[name][:GUARD], padded[name][-GUARD:]])
        assert (guards == 0xA5).all(), f"a write beside {name}"
    assert tally.unfit == expected.unfit, f"{tally} is not {expected}"
    if expected.unfit:
        return
    for name in reversed(names):
        bits = f"u{views[name].itemsize}"
        got, want = views[name].view(bits), wanted[name].view(bits)
        wrong = np.flatnonzero(got != want)
        assert not wrong.size, (
            f"{name} differs in {wrong.size} of {got.size} items, first at {wrong[:4]}: "
            f"{got[wrong[:4]]} is not {want[wrong[:4]]}"
        )
    for name in ("saturated", "nans", "subnormal", "max_error"):
        assert getattr(tally, name) == getattr(expected, name), f"{tally} is not {expected}"
    # Weighed by an importance, a subnormal value keeps few of its bits.
    slack = {"signal": 0, "noise": 0, "output_signal": 1e-70, "output_noise": 1e-70}
    for name in slack:
        close = pytest.approx(getattr(expected, name), rel=1e-4, abs=slack[name])
        assert getattr(tally, name) == close, f"{tally} is not {expected}"
