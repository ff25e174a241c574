"""Computes a model's layer under a mistake."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from qtool.arrays import Reader
from qtool.checks.dumps import fits
from qtool.checks.mistakes import Change, Mistake, mistake_words
from qtool.checks.spans import within
from qtool.checks.subject import (
    STAGE_CHANGES,
    STEP,
    Number,
    Subject,
    Sums,
    Trial,
    changed_stage,
    finished,
    staged,
)
from qtool.errors import DeviceError, InputError
from qtool.graph.codes import activation_limits
from qtool.graph.model import Layer, Value
from qtool.graph.operators import OPERATORS, step_of
from qtool.graph.records import Rule
from qtool.graph.step import Known, Step, WeightedStep
from qtool.ops.convolution import Axis, Convolution
from qtool.ops.truncation import TRUNCATIONS
from qtool.run.stream import Stream, cut
from qtool.types.dtype import NDArray
from qtool.types.table import INT8

# Changes of the main input. A layer is computed as ever after them.
OF_INPUT = ("input", "image", "pixels", "last_channels")
# Changes that give another convolution, which the device can run as it runs the right one.
OF_OP = {"bias", "multiplier", "first_scale", "weights", "padding_before", "padding_stays"}
OF_OP |= {"input_offset", "output_offset", "padding"}


class Kernel:
    """A layer's step, with the mistakes that have a meaning for it."""

    def __init__(self, stream: Stream, step: Step, rule: Rule, reads_pixels: bool) -> None:
        self.stream, self.step, self.rule = stream, step, rule
        self.numbers: dict[str, Number] = {}
        self.changes: set[str] = set()
        self.source = step.reads[0].dtype if step.reads else None
        if len(step.layer.results) > 1 or not self.source:
            return
        self.words = mistake_words(step.layer.output.dtype, self.source)
        self.numbers = {name: Number(v.offset, v.dtype) for name, v in _with_offsets(step).items()}
        self.changes = {*OPERATORS[step.layer.operator].mistakes, "input"}
        if "padding" in self.changes and "input_offset" in self.numbers:
            padding = {"padding": self.numbers["input_offset"]}
            self.numbers = self.numbers | padding if isinstance(step, WeightedStep) else padding
        self.changes.discard("padding")  # it is a number, and no switch
        is_weighted = isinstance(step, WeightedStep)
        further = {
            "multiplier": "rounding" in self.changes,
            "output_scale": "rounding" in self.changes and not is_weighted,
            "pixels": reads_pixels,
            "tiling": "window" in step.layer.options,
            "stuck_sum": is_weighted,
            "last_channels": is_weighted,
        }
        self.changes |= {name for name, applies in further.items() if applies}
        if isinstance(step, WeightedStep) and step.op.stage is None:
            self.changes -= STAGE_CHANGES - {"sum_bits", "stuck_sum"}

    def subject(self, inputs: Callable[[int], Known], result: Reader, size: int) -> Subject:
        """Say how to compute the layer under each mistake. One example has `size` values."""

        if not self.changes:
            return Subject(result, step=size, source=self.source)

        def fitted(part: range, found: NDArray, differs: NDArray) -> Iterator[Mistake]:
            return self._fitted(inputs(part.start // size), found, differs)

        return Subject(
            result,
            lambda part: self._trial(inputs(part.start // size), part),
            self.changes,
            self.numbers,
            size,
            self.source,
            fitted=fitted,
        )

    def whole(self, known: Known, change: Change) -> NDArray | None:
        """Return the output for one example under a change; None if that has no meaning."""
        step, output = self.step, self.step.layer.output
        if isinstance(step, WeightedStep) and (op := _other_op(step.op, change)):
            try:
                stream = Stream(self.stream.device, 1)  # whose kernel goes when it does
                return replace(step, op=op, tail=None).run(stream, known)[output]
            except DeviceError:
                pass
        trial, result = (
            self._trial(known, range(output.size)),
            np.empty(output.size, output.dtype.storage),
        )
        width = output.shape[-1] if output.shape else 1
        for span in cut(range(output.size), max(1, STEP // 2 // width) * width):
            if (values := trial(change, span)) is None:
                return None
            result[span.start : span.stop] = values
        return result.reshape(1, *output.shape)

    def _trial(self, known: Known, part: range) -> Trial:
        """A change is tried on several spans in turn, so what it needs whole is kept."""
        step, arrays = self.step, self.step.arrays(known)
        layer = (
            _Weighted(self, step, *arrays)
            if isinstance(step, WeightedStep)
            else _OnHost(self, arrays)
        )
        latest: list[tuple[Change | None, NDArray | None]] = [(None, None)]

        def run(change: Change, span: range) -> NDArray | None:
            if latest[0][0] is not change:
                latest[0] = change, layer.whole(change)
            whole = latest[0][1]
            return None if whole is None else layer.finish(whole, change, span, within(span, part))

        return run

    def _fitted(self, known: Known, found: NDArray, differs: NDArray) -> Iterator[Mistake]:
        step = self.step
        x, source = step.arrays(known)[0], step.reads[0]
        if isinstance(step, WeightedStep):
            sums = step.sums(self.stream, x).astype(np.int64)
            yield from fits.left_out_channels(step.op, x, sums, found, differs)
        if "tiling" in self.changes and source.offsets.size == 1:
            fills = [source.offset, 0]
            if not isinstance(step, WeightedStep):
                fills.append(int(source.dtype.lowest))
            shaped = differs.reshape(step.layer.output.shape)
            yield from fits.seams(step.layer.options["window"], list(dict.fromkeys(fills)), shaped)


def multiplier_subject(step: Step, part: str | None, right: Reader) -> Subject:
    """Say what a layer's multipliers or shifts are under a mistake. Other constants have none."""
    if part not in ("multiplier", "shift") or not isinstance(step, WeightedStep):
        return Subject(right)

    def run(change: Change, span: range) -> NDArray:
        return np.asarray(getattr(changed_stage(step.stage, change), part)[span.start : span.stop])

    return Subject(right, lambda part: run, ["multiplier", "first_scale"])


class _Weighted:
    """A layer with weights on one input. The device gives its sums, and NumPy its stage."""

    def __init__(self, kernel: Kernel, step: WeightedStep, x: NDArray) -> None:
        self.stream, self.step, self.op, self.x = kernel.stream, step, step.op, x
        self.sums = Sums(lambda codes: step.sums(self.stream, codes), x, self.op.offset)

    @cached_property
    def total(self) -> NDArray:
        return np.asarray(self.op.weights.sum(axis=(1, 2, 3), dtype=np.int64))

    def whole(self, change: Change) -> NDArray | None:
        """Return the sums, before any change of an offset."""
        op = self.op
        if change.keys() & OF_INPUT:
            x = _changed_input(self.x, change, op.channels, op.offset)
            return None if x is self.x else self.sums.of(x)
        if "tiling" in change:
            return np.asarray(change["tiling"].computed(self.sums.of, self.x))
        if "other_weights" in change:  # a weight below 0 is then 256 larger
            negative = replace(op, weights=(op.weights < 0).astype(op.weights.dtype))
            return np.asarray(self.sums.right + 256 * self._sums_of(negative))
        if change.keys() & {"weights", "padding_before"}:
            other = _other_op(op, change)
            return None if other is None else self._sums_of(other)
        return self.sums.right

    def finish(self, whole: NDArray, change: Change, span: range, inside: slice) -> NDArray | None:
        op = self.op
        found = self.sums.under(change, inside) if whole is self.sums.right else whole[inside]
        if "padding" in change or "padding_stays" in change:
            total = self.total[np.arange(span.start, span.stop) % op.filters]
            held = change.get("padding", op.padding) - change.get("input_offset", op.offset)
            found = found + held * (total - self.sums.weight[inside])
        return staged(op.stage, found, span, change)

    def _sums_of(self, op: Convolution) -> NDArray:
        stream = Stream(self.stream.device, 1)
        return replace(self.step, op=op).sums(stream, self.x).astype(np.int64).reshape(-1)


class _OnHost:
    """Any other layer: the operator's own code, with other offsets, options or another rule."""

    def __init__(self, kernel: Kernel, arrays: list[NDArray]) -> None:
        self.has_clamp = "clamp" in kernel.changes
        self.stream, self.step, self.rule, self.arrays = (
            kernel.stream,
            kernel.step,
            kernel.rule,
            arrays,
        )

    def whole(self, change: Change) -> NDArray | None:
        layer, output = self.step.layer, self.step.layer.output
        if change.get("rounding", "floor") not in TRUNCATIONS:
            return None
        try:
            if not (self.has_clamp and change.keys() & {"clamp", "output_offset"}):
                return self._computed(change)
            moved = change.get("output_offset", output.offset) - output.offset
            limits = activation_limits(layer)
            return finished(self.unclamped + moved, output.dtype, limits, output.offset, change)
        except (InputError, OverflowError):  # the operator refuses such an offset
            return None

    @cached_property
    def unclamped(self) -> NDArray:
        """Five runs, with offsets a whole range apart, each show one stretch of these values."""
        output = self.step.layer.output
        offsets = (output.offset + k * (2**output.dtype.bits - 1) for k in range(-2, 3))
        parts = [self._computed({"output_offset": z, "clamp": "none"}) for z in offsets]
        saturated = 2 * int(output.dtype.lowest + output.dtype.highest)  # what the others add
        return np.asarray(np.sum(parts, axis=0, dtype=np.int64) - saturated)

    def finish(self, whole: NDArray, change: Change, span: range, inside: slice) -> NDArray | None:
        return whole[inside]

    def _computed(self, change: Change) -> NDArray:
        step, (x, *others) = self.step, self.arrays
        if change.keys() - {*OF_INPUT, "tiling"}:
            step = step_of(_with(step, change), _rounding(step.layer, self.rule, change))

        def run(x: NDArray) -> NDArray:
            return np.ravel(step.compute(self.stream, x, *others))

        if "tiling" in change:
            return np.asarray(change["tiling"].computed(run, x))
        return run(_changed_input(x, change, 0, 0))


def _changed_input(x: NDArray, change: Change, depth: int, offset: int) -> NDArray:
    if block := change.get("last_channels"):
        left_over = range(depth - depth % block, depth)
        return (
            fits.without_channels(x, left_over, depth, offset) if depth > block and left_over else x
        )
    return next((change[key](x) for key in OF_INPUT if key in change), x)


def _other_op(op: Convolution, change: Change) -> Convolution | None:
    """Return the convolution under a change; None if it is the same, or no convolution at all."""
    numbers = [change[key] for key in ("input_offset", "padding", "output_offset") if key in change]
    if not change.keys() <= OF_OP or any(not INT8.lowest <= n <= INT8.highest for n in numbers):
        return None
    weights = change["weights"](op.weights) if "weights" in change else op.weights
    down, across = _moved(op.down, change), _moved(op.across, change)
    if change.keys() & {"weights", "padding_before"}:
        is_same = (down, across) == (op.down, op.across) and np.array_equal(weights, op.weights)
        weights = np.ascontiguousarray(weights)
        return None if is_same else replace(op, weights=weights, down=down, across=across)
    offset = change.get("input_offset", op.offset)
    padding = change.get("padding", op.padding if "padding_stays" in change else offset)
    stage = op.stage and changed_stage(op.stage, change)
    if stage and not (stage.shift.min() >= -30 and stage.shift.max() <= 31):
        return None
    return replace(op, offset=offset, padding=padding, stage=stage)


def _with_offsets(step: Step) -> Mapping[str, Value]:
    """Return the layer's tensors of codes, by the name of their offset in a change."""
    named = dict(zip(("input_offset", "second_offset"), step.reads, strict=False))
    named["output_offset"] = step.layer.output
    return {k: v for k, v in named.items() if v.offsets.size == 1 and v.dtype.is_integer}


def _moved(axis: Axis, change: Change) -> Axis:
    if "padding_before" not in change:
        return axis
    total = max(0, axis.places - (axis.inputs - 1) * axis.spacing - 1)
    return axis._replace(before=change["padding_before"](total))


def _rounding(layer: Layer, rule: Rule, change: Change) -> Rule:
    """Return the rule with another rounding. One that has no choice gives way to one that has."""
    rounding = change.get("rounding") or change.get("multiplier")
    if rounding is None:
        return rule
    rules = rule, *OPERATORS[layer.operator].rules
    own = next((r for r in rules if r.rounding and layer.x.dtype in r.types), rule)
    return replace(own, rounding=rounding, lanes=None)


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
    if "output_scale" in change:
        scales = layer.output.scales * np.float32(change["output_scale"])
        others[layer.output] = replace(layer.output, scales=scales)
    inputs = {name: others.get(value, value) for name, value in layer.inputs.items()}
    outputs = tuple(others.get(value, value) for value in layer.outputs)
    return replace(layer, inputs=inputs, outputs=outputs, options=options)
