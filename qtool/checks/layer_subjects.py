"""How a model's layer computes its output under a mistake."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from qtool.arrays import Reader
from qtool.checks.mistakes import Change
from qtool.checks.spans import within
from qtool.checks.subject import Number, Subject, Sums, Trial, finished, staged
from qtool.errors import InputError
from qtool.graph.codes import activation_limits
from qtool.graph.model import Layer, Value
from qtool.graph.operators import OPERATORS, step_of
from qtool.graph.records import Rule
from qtool.graph.step import Step, WeightedStep
from qtool.ops.base import Chunk
from qtool.ops.convolution import Axis, Convolution
from qtool.ops.truncation import TRUNCATIONS
from qtool.run.stream import Stream
from qtool.types.dtype import NDArray

Inputs = Callable[[range], Mapping[Value, NDArray]]  # a layer's, for some examples


def subject_of(stream: Stream, step: Step, rule: Rule, inputs: Inputs, result: Reader) -> Subject:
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
    changes = set(OPERATORS[layer.operator].mistakes)
    if "padding" in changes and "input_offset" in numbers:
        padding = {"padding": numbers["input_offset"]}
        numbers = numbers | padding if isinstance(step, WeightedStep) else padding
    changes.discard("padding")  # it is a number, and no switch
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
    stream: Stream, step: Step, rule: Rule, known: Mapping[Value, NDArray], part: range
) -> Trial:
    """The operator's own code, on a layer whose offsets or rule are changed."""
    layer, output, arrays = step.layer, step.layer.output, step.arrays(known)

    def computed(change: Change, span: range) -> NDArray:
        other = step_of(_with(step, change), _rounding(layer, rule, change))
        return np.ravel(other.compute(stream, *arrays))[within(span, part)]

    def run(change: Change, span: range) -> NDArray | None:
        if change.get("rounding", "floor") not in TRUNCATIONS:
            return None
        try:
            if "clamp" not in change:
                return computed(change, span)
            # Each run shows one stretch of the result before its clamp, and they add up to it.
            width, offset = 2**output.dtype.bits - 1, change.get("output_offset", output.offset)
            shifted = (offset + k * width for k in range(-2, 3))
            parts = [computed({"output_offset": z, "clamp": "none"}, span) for z in shifted]
        except (InputError, OverflowError):  # the operator refuses such an offset
            return None
        unclamped = np.asarray(np.sum(parts, axis=0, dtype=np.int64)) + 2
        limits = activation_limits(layer)
        return finished(unclamped, output.dtype, limits, offset - output.offset, change)

    return run


def _rounding(layer: Layer, rule: Rule, change: Change) -> Rule:
    """Return the rule with another rounding. One that has no choice gives way to one that has."""
    if "rounding" not in change:
        return rule
    rules = rule, *OPERATORS[layer.operator].rules
    own = next((r for r in rules if r.rounding and layer.x.dtype in r.types), rule)
    return replace(own, rounding=change["rounding"], lanes=None)


def _with(step: Step, change: Change) -> Layer:
    """Return the layer with other offsets or options. Padding holds the offset of its layer."""
    layer, options = step.layer, dict(step.layer.options)
    if "clamp" in change:
        options.pop("activation", None)
    if "pool_padding" in change:
        options["counted_padding"] = layer.x.offset if change["pool_padding"] == "offset" else 0
    if "window" in options:
        options["window"] = tuple(_moved(axis, change) for axis in options["window"])
    if "padding" in change:
        change = dict.fromkeys(("input_offset", "output_offset"), change["padding"])
    others = {
        value: replace(value, offsets=np.array([change[name]]))
        for name, value in _with_offsets(step).items()
        if name in change
    }
    inputs = {name: others.get(value, value) for name, value in layer.inputs.items()}
    outputs = tuple(others.get(value, value) for value in layer.outputs)
    return replace(layer, inputs=inputs, outputs=outputs, options=options)
