"""How a model's layer computes its output under a mistake."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from qtool.arrays import Reader
from qtool.checks.mistakes import Change
from qtool.checks.spans import within
from qtool.checks.subject import (
    STAGE_CHANGES,
    Number,
    Subject,
    Sums,
    Trial,
    finished,
    staged,
    truncated,
)
from qtool.errors import InputError
from qtool.formats.tflite_model import Layer, Value
from qtool.graph.operators import OPERATORS
from qtool.graph.step import Step, activation_limits, away, window
from qtool.graph.weighted import WeightedStep
from qtool.ops.base import Chunk
from qtool.ops.convolution import Axis, Convolution, padded
from qtool.ops.truncation import TRUNCATIONS
from qtool.run.stream import Stream
from qtool.types.dtype import NDArray

Inputs = Callable[[range], Mapping[Value, NDArray]]  # a layer's, for some examples
RESCALING = ("add", "sub", "mul", "mean", "relu", "relu6", "leaky_relu")
TWO_INPUTS = ("add", "sub", "mul")


def subject_of(stream: Stream, step: Step, rule: str, inputs: Inputs, result: Reader) -> Subject:
    """Say how to compute the layer under each mistake, one example at a time."""
    layer, output = step.layer, step.layer.output
    plain = Subject(result, step=output.size, source=step.reads[0].dtype if step.reads else None)

    def trial(part: range) -> Trial:
        example = part.start // output.size
        known = inputs(range(example, example + 1))
        if isinstance(step, WeightedStep):
            return _weighted(stream, step, known, part)
        return _on_host(stream, step, rule, known, part)

    numbers = {name: Number(v.offset, v.dtype) for name, v in _with_offsets(step).items()}
    changes = set[str]()
    if isinstance(step, WeightedStep):
        changes = {*STAGE_CHANGES, "other_input", "other_weights", "weights"}
        if layer.operator != "fully_connected":
            changes |= {"image", "padding_stays", "padding_before"}
            numbers["padding"] = numbers["input_offset"]
    elif layer.operator == "average_pool_2d":
        changes = {"rounding", "pool_padding", "padding_before"}
    elif layer.operator in RESCALING:
        changes = {"rounding", "clamp"} if layer.operator in TWO_INPUTS else {"rounding"}
    elif layer.operator == "pad" and "input_offset" in numbers:
        numbers = {"padding": numbers["input_offset"]}
    return plain._replace(trial=trial, changes=changes, numbers=numbers)


def _with_offsets(step: Step) -> dict[str, Value]:
    """The layer's tensors of codes, by the name of their offset in a change."""
    named = dict(zip(("input_offset", "second_offset"), step.reads, strict=False))
    named["output_offset"] = step.layer.output
    return {k: v for k, v in named.items() if v.offsets.size == 1 and v.dtype.is_integer}


def _weighted(
    stream: Stream, step: WeightedStep, known: Mapping[Value, NDArray], part: range
) -> Trial:
    op, (x,) = step.op, step.arrays(known)
    sums = Sums(lambda codes: step.sums(stream, codes), x, op.offset)
    total = op.weights.sum(axis=(1, 2, 3), dtype=np.int64)

    def run(change: Change, span: range) -> NDArray | None:
        inside = within(span, part)
        found = sums.under(change, inside)
        if "padding" in change or "padding_stays" in change:
            outside = total[np.arange(span.start, span.stop) % op.filters] - sums.weight[inside]
            held = change.get("padding", op.padding) - change.get("input_offset", op.offset)
            found = found + held * outside
        if "image" in change:
            found = sums.of(change["image"](x))[inside]
        if other := _other_convolution(step.without_stage, change):
            out = np.empty(len(part), op.accumulator.storage)
            other.reference(Chunk(0, out.size, x.reshape(-1), out))
            found = out[inside].astype(np.int64)
        return staged(op.stage, found, span, change)

    return run


def _other_convolution(op: Convolution, change: Change) -> Convolution | None:
    if "weights" in change and op.weights[0, ..., 0].size > 1:
        return replace(op, weights=change["weights"](op.weights))
    if "other_weights" in change:
        return replace(op, weights=op.weights.view(np.uint8))
    down, across = _moved(op.down, change), _moved(op.across, change)
    return None if (down, across) == (op.down, op.across) else replace(op, down=down, across=across)


def _moved(axis: Axis, change: Change) -> Axis:
    if "padding_before" not in change:
        return axis
    total = max(0, axis.places - (axis.inputs - 1) * axis.spacing - 1)
    return axis._replace(before=change["padding_before"](total))


def _on_host(
    stream: Stream, step: Step, rule: str, known: Mapping[Value, NDArray], part: range
) -> Trial:
    """The operator's own code, on a layer whose offsets or rule are changed."""
    layer, output, arrays = step.layer, step.layer.output, step.arrays(known)

    def computed(change: Change, span: range, **options: object) -> NDArray:
        changed = _with(replace(layer, options={**layer.options, **options}), step, change)
        other = OPERATORS[layer.operator](changed, change.get("rounding", rule))
        return other.compute(stream, *arrays).reshape(-1)[within(span, part)]

    def run(change: Change, span: range) -> NDArray | None:
        if layer.operator == "average_pool_2d":
            means = _average(layer, arrays[0], change)
            return None if means is None else means.reshape(-1)[within(span, part)]
        if change.get("rounding", "floor") not in TRUNCATIONS:
            return None
        try:
            if "clamp" not in change:
                return computed(change, span)
            # Each run shows one stretch of the result before its clamp, and they add up to it.
            width, offset = 2**output.dtype.bits - 1, change.get("output_offset", output.offset)
            shifted = ({"output_offset": offset + k * width} for k in range(-2, 3))
            parts = [computed(c, span, fused_activation_function="none") for c in shifted]
        except (InputError, OverflowError):  # the operator refuses such an offset
            return None
        unclamped = np.asarray(np.sum(parts, axis=0, dtype=np.int64)) + 2
        limits = activation_limits(layer)
        return finished(unclamped, output.dtype, limits, offset - output.offset, change)

    return run


def _with(layer: Layer, step: Step, change: Change) -> Layer:
    """The layer with other offsets. A `pad` fills with its offset, so that one is its padding."""
    if "padding" in change:
        change = dict.fromkeys(("input_offset", "output_offset"), change["padding"])
    others = {
        value: replace(value, offsets=np.array([change[name]]))
        for name, value in _with_offsets(step).items()
        if name in change
    }
    inputs = tuple(value and others.get(value, value) for value in layer.inputs)
    return replace(layer, inputs=inputs, outputs=(others.get(layer.output, layer.output),))


def _average(layer: Layer, x: NDArray, change: Change) -> NDArray | None:
    images, options = x.reshape(-1, *x.shape[-3:]).astype(np.int64), layer.options
    down = _moved(window(layer, "h", x.shape[-3], options["filter_height"]), change)
    across = _moved(window(layer, "w", x.shape[-2], options["filter_width"]), change)

    def summed(values: NDArray, fill: int) -> NDArray:
        whole = padded(values, down, across, fill)
        taps = np.ndindex(down.taps, across.taps)
        return np.asarray(sum(whole[:, down.tap(i), across.tap(j)] for i, j in taps))

    counted, offset = change.get("pool_padding"), layer.input(0).offset
    means = summed(images, offset * (counted == "offset"))
    means = means / summed(np.ones_like(images[..., :1]), bool(counted))
    codes = truncated(means, 0, change["rounding"]) if "rounding" in change else away(means)
    return None if codes is None else np.clip(codes, *activation_limits(layer))
