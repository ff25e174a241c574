"""Says why a layer harms the output, and measures what would help.

A layer's error has parts: each constant's, and the rounding and the clipping of its output. Each
part is tried alone, the largest is described, and its remedies are tried in their turn.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qtool.graph.model import Value
from qtool.graph.verify.pairs import Pair, real_values
from qtool.graph.verify.trials import Rounding, Trial, Trials, decibels

MOSTLY_UNUSED = 0.5  # a range of which less is used wastes a bit or more
OUTLIER = 4  # times the typical filter's largest weight
HELPS = 0.8  # a remedy must leave at most this part of the error, which is a gain of 1 dB
FILTER_AXES = {"depthwise_conv_2d": 3, "convtranspose": 1, "matmul": -1, "gemm": 1}


class Extent(NamedTuple):
    """What a float tensor held, for all samples."""

    lowest: float
    highest: float
    clipped: float  # the part of its values that lie outside the range of its codes


class Reason(NamedTuple):
    kind: str
    text: str
    remedies: Mapping[str, Trial]  # each has only what it does otherwise than the quantized model


def explain(trials: Trials, noises: Mapping[Pair, float]) -> dict[Pair, dict[str, Any]]:
    """Return the `cause` and the `remedies` of each of these layers, whose errors are given."""
    extents = _extents(trials, list(noises))
    parts = {pair: _parts(pair, extents) for pair in noises}
    trials.measure({pair: list(own) for pair, own in parts.items()})
    reasons = {pair: own[max(own, key=lambda t: t.noise)]() for pair, own in parts.items()}
    remedies = {
        pair: {text: _applied(pair, change) for text, change in reason.remedies.items()}
        for pair, reason in reasons.items()
    }
    trials.measure({pair: list(own.values()) for pair, own in remedies.items()})
    return {
        pair: {
            "cause": {"kind": reason.kind, "text": reason.text},
            "remedies": [
                {"text": text, "sqnr_db": decibels(trial.noise)}
                for text, trial in remedies[pair].items()
                if trial.noise < HELPS * noises[pair]
            ],
        }
        for pair, reason in reasons.items()
    }


def _applied(pair: Pair, change: Trial) -> Trial:
    own = Trial.as_quantized(pair)
    return Trial({**own.constants, **change.constants}, {**own.roundings, **change.roundings})


def _extents(trials: Trials, pairs: Sequence[Pair]) -> dict[Value, Extent]:
    """Return the extent of each of these layers' outputs, by the quantized model's tensor."""
    seen: dict[Value, list[Extent]] = {}
    for batch, pair in trials.walk(pairs):
        for twin, codes in pair.outputs.items():
            step, lowest, highest = Rounding.of(codes)
            for x in (sample[twin] for sample in batch):
                outside = np.mean((x < lowest - step / 2) | (x > highest + step / 2))
                seen.setdefault(codes, []).append(Extent(x.min(), x.max(), float(outside)))
        trials.advance(len(batch))
    columns = {codes: np.array(rows).T for codes, rows in seen.items()}
    return {
        codes: Extent(float(lowest.min()), float(highest.max()), float(clipped.mean()))
        for codes, (lowest, highest, clipped) in columns.items()
    }


def _parts(pair: Pair, extents: Mapping[Value, Extent]) -> dict[Trial, Callable[[], Reason]]:
    """Return a trial for each part of the layer's error, with a function that describes it."""
    whole, parts = Trial.as_quantized(pair), dict[Trial, Callable[[], Reason]]()
    for twin, array in whole.constants.items():
        parts[Trial({twin: array})] = partial(_of_constant, pair, twin)
    for twin, rounding in whole.roundings.items():
        about = twin, pair.outputs[twin], extents[pair.outputs[twin]]
        parts[Trial({}, {twin: Rounding(rounding.step)})] = partial(_of_rounding, *about)
        parts[Trial({}, {twin: rounding._replace(step=0)})] = partial(_of_clipping, *about)
    return parts


def _of_clipping(twin: Value, codes: Value, seen: Extent) -> Reason:
    text = (
        f"its output's range clips: {_percent(seen.clipped)} of the values lie outside "
        f"{_span(Rounding.of(codes))}, and they reach {_span(seen)}"
    )
    return Reason("clipping", text, _other_ranges(twin, codes, seen))


def _of_rounding(twin: Value, codes: Value, seen: Extent) -> Reason:
    own, remedies = Rounding.of(codes), _other_ranges(twin, codes, seen)
    used = (min(seen.highest, own.highest) - max(seen.lowest, own.lowest)) / (
        own.highest - own.lowest
    )
    if used < MOSTLY_UNUSED:
        text = (
            f"its output's range is mostly unused: the values stay within {_span(seen)}, which is "
            f"{_percent(used)} of {_span(own)}"
        )
        return Reason("unused-range", text, remedies)
    text = f"its output's range fits, but {codes.dtype.bits} bits make steps of {own.step:.3g}"
    return Reason("rounding", text, remedies)


def _other_ranges(twin: Value, codes: Value, seen: Extent) -> dict[str, Trial]:
    """Return the samples' own range at the present width, and at 16 bits."""
    lowest, highest = min(seen.lowest, 0), max(seen.highest, 0)
    widths = {f"calibrating the output's range to {_span(seen)}": codes.dtype.bits}
    if codes.dtype.bits < 16:
        widths["16-bit activations"] = 16
    return {
        text: Trial({}, {twin: Rounding((highest - lowest) / (2**bits - 1))})
        for text, bits in widths.items()
    }


def _of_constant(pair: Pair, twin: Value) -> Reason:
    codes, original = pair.constants[twin], real_values(twin)
    role = "weights" if len(twin.shape) > 1 else "biases"
    if not (codes.scales.size and codes.dtype.is_integer):
        remedies = {f"the float model's {role}": Trial({twin: original})}
        return Reason("changed", f"its {role} are not the float model's", remedies)
    values, step = original.reshape(codes.shape), codes.spread(codes.scales)
    wanted = values / np.maximum(step, np.finfo(np.float32).tiny) + codes.spread(codes.offsets)
    lowest, highest = codes.dtype.lowest, codes.dtype.highest
    # Symmetric weights stop a code short of the lowest, and float32 cannot hold every int32.
    slack = 1.01 + 1e-6 * np.abs(wanted)
    refitted = {f"quantizing the {role} again": _refitted(twin, codes, codes.axis)}
    if moved := np.mean(np.abs(wanted.clip(lowest, highest) - codes.constant().values()) > slack):
        text = f"{_percent(moved)} of its {role} lie more than a step from the float model's"
        return Reason("changed", text, refitted)
    if clipped := np.mean((wanted < lowest - slack) | (wanted > highest + slack)):
        text = f"the range of its {role} clips: {_percent(clipped)} of them lie outside it"
        return Reason("clipping", text, refitted)
    used = 2 * float(np.abs(wanted - codes.spread(codes.offsets)).max()) / (highest - lowest)
    if used < MOSTLY_UNUSED and codes.dtype.bits < 32:
        text = f"the range of its {role} is mostly unused: they take up {_percent(used)} of it"
        return Reason("unused-range", text, refitted)
    coarse = f"{codes.dtype.bits} bits round its {role} too coarsely"
    if codes.axis is not None or role == "biases":
        return Reason(
            "rounding", coarse, {f"leaving the {role} in floats": Trial({twin: original})}
        )
    return _under_one_scale(pair, twin, coarse)


def _under_one_scale(pair: Pair, twin: Value, otherwise: str) -> Reason:
    assert pair.node
    codes, weights = pair.constants[twin], real_values(twin)
    axis = 0 if pair.node.options.get("transB") else FILTER_AXES.get(pair.node.operator, 0)
    peaks = np.abs(np.moveaxis(weights, axis, 0)).reshape(weights.shape[axis], -1).max(1)
    remedies = {"a scale per channel": _refitted(twin, codes, axis)}
    typical, largest = float(np.median(peaks[peaks > 0])), int(peaks.argmax())
    if peaks[largest] < OUTLIER * typical:
        return Reason("rounding", otherwise, remedies)
    text = (
        f"an outlier filter sets the one scale of its weights: filter {largest} reaches "
        f"{peaks[largest]:.3g}, and the typical one {typical:.3g}"
    )
    return Reason("outlier", text, remedies)


def _refitted(twin: Value, codes: Value, axis: int | None) -> Trial:
    """Return the float constant, rounded under symmetric scales that fit it along this axis."""
    values = real_values(twin).reshape(codes.shape)
    others = tuple(i for i in range(values.ndim) if axis is None or i != axis % values.ndim)
    step = np.abs(values).max(others, keepdims=True) / (2 ** (codes.dtype.bits - 1) - 1)
    rounded = np.rint(values / np.where(step > 0, step, 1)) * step
    return Trial({twin: rounded.astype(np.float32).reshape(twin.shape)})


def _span(ends: Extent | Rounding) -> str:
    return f"[{ends.lowest:.3g}, {ends.highest:.3g}]"


def _percent(part: float | np.floating[Any]) -> str:
    return f"{100 * part:.2g}%" if part < 0.995 else "100%"
