"""Runs a float model with one layer changed, and measures the error of the model's output.

A change to a layer leaves all that comes before it as it was. So the float tensors between the
layers are kept for a batch of samples, and only the rest of the model runs again.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from qtool.errors import InputError
from qtool.graph.inputs import ModelInput
from qtool.graph.model import Node, Value
from qtool.graph.verify.pairs import Pair, Pairing, real_values
from qtool.graph.verify.runner import Part, Runner
from qtool.run.stream import cut
from qtool.types.dtype import NDArray

Sample = dict[Value, NDArray]  # the tensors of one sample
BATCH_VALUES = 1 << 26  # of the largest tensor, for all samples of a batch


class Rounding(NamedTuple):
    """Rounds real values to multiples of `step`, unless that is 0, and clips them to a range."""

    step: float
    lowest: float = -math.inf
    highest: float = math.inf

    @classmethod
    def of(cls, codes: Value) -> Rounding:
        if not codes.dtype.is_integer:
            raise InputError(f"{codes.name!r} is {codes.dtype}, and verify takes integer codes")
        step, dtype = float(codes.scale), codes.dtype
        return cls(step, *((end - codes.offset) * step for end in (dtype.lowest, dtype.highest)))

    def __call__(self, x: NDArray) -> NDArray:
        if not self.step:
            return np.asarray(x.clip(self.lowest, self.highest))
        y = np.asarray(x / self.step)
        np.rint(y, out=y)
        y *= self.step
        return np.clip(y, self.lowest, self.highest, out=y)


@dataclass(eq=False)
class Trial:
    """A change to one layer of the float model, and the error that it gives."""

    constants: Mapping[Value, NDArray] = field(default_factory=dict)
    roundings: Mapping[Value, Rounding] = field(default_factory=dict)
    noise: float = 0  # the power of the output's error, as a part of the output's own

    @classmethod
    def as_quantized(cls, pair: Pair) -> Trial:
        """Return the change that the quantized model makes."""
        return cls(
            {twin: real_values(v).reshape(twin.shape) for twin, v in pair.constants.items()},
            {twin: Rounding.of(value) for twin, value in pair.outputs.items()},
        )


class Agreement(NamedTuple):
    """How near the quantized model's outputs are to the float model's."""

    noise: float
    top1: float | None  # None if the first output has no classes to choose from


def decibels(noise: float) -> float | None:
    """Return the SQNR, or None if there is no error."""
    return -10 * math.log10(noise) if noise else None


class Trials:
    def __init__(
        self, runner: Runner, pairing: Pairing, feeds: Sequence[ModelInput], pool: Executor
    ) -> None:
        self.runner, self.pairing, self.feeds, self.pool = runner, pairing, feeds, pool
        self.graph = runner.source.model
        self.samples = max(feed.examples for feed in feeds)
        self.outputs = [value for value in self.graph.outputs if value.type_name == "float32"]
        if not self.outputs:
            raise InputError(f"{runner.source.label} has no float32 output whose error could count")
        self.advance: Callable[[int], None] = lambda samples: None
        self._signals = dict.fromkeys(self.outputs, 0.0)  # each output's sum of squares
        self._makers = {value: node for node in self.graph.nodes for value in node.outputs}
        self._readers: dict[Value | None, list[Node]] = defaultdict(list)
        for node in self.graph.nodes:
            for value in node.inputs:
                self._readers[value].append(node)

    def agreement(self, quantized: Runner) -> Agreement:
        """Run both models as they are. This comes first, since it finds the outputs' power."""
        program, graph = quantized.whole(), quantized.source.model
        errors, votes = dict.fromkeys(self.outputs, 0.0), []

        def run(sample: Sample) -> Sample:
            arrays = [_as_input(value, sample[self.pairing.twins[value]]) for value in graph.inputs]
            found = dict(zip(graph.outputs, program(arrays), strict=True))
            return {
                twin: (v.real(found[v]) if v.scales.size else found[v]).reshape(sample[twin].shape)
                for twin, v in self.pairing.outputs.items()
                if twin in sample
            }

        for batch in self._batches():
            for sample, found in zip(batch, self.pool.map(run, batch), strict=True):
                for output in self.outputs:
                    self._signals[output] += _power(sample[output])
                    errors[output] += _power(found[output] - sample[output])
                first = self.outputs[0]
                if axes := [i for i, length in enumerate(sample[first].shape) if length > 1]:
                    is_channels_first = len(first.shape) == 4 and self.runner.channels_first
                    axis = 1 if is_channels_first and 1 in axes else axes[-1]
                    votes.append(np.mean(found[first].argmax(axis) == sample[first].argmax(axis)))
                self.advance(1)
        for output, signal in self._signals.items():
            if not 0 < signal < math.inf:
                found_instead = "only zeros" if signal == 0 else "NaN or infinity"
                raise InputError(f"for these samples, {output.name!r} holds {found_instead}")
        return Agreement(self._noise(errors), float(np.mean(votes)) if votes else None)

    def measure(self, trials: Mapping[Pair, Sequence[Trial]]) -> None:
        """Fill in each trial's `noise`."""
        for batch, pair in self.walk(trials):
            rest = self._prepared(self.outputs, self._unaffected(batch[0], pair))
            for trial in trials[pair]:
                run = partial(self._errors, self._changed(pair, trial), rest)
                trial.noise += sum(map(self._noise, self.pool.map(run, batch)))
            self.advance(len(batch))

    def walk(self, pairs: Collection[Pair]) -> Iterator[tuple[list[Sample], Pair]]:
        """Yield each layer in order, with samples that have its float inputs and results."""
        for batch in self._batches():
            done: set[Node] = set()
            for pair in (pair for pair in self.pairing.pairs if pair in pairs):
                wanted = [*pair.inputs, *pair.results]
                done.update(self._part(wanted, batch[0]).nodes)
                self._extend(batch, wanted)
                yield batch, pair
                for value in batch[0].keys() - {*self.graph.inputs, *self.outputs}:
                    if done.issuperset(self._readers[value]):
                        for sample in batch:
                            del sample[value]

    def _batches(self) -> Iterator[list[Sample]]:
        """Yield samples that have the float model's inputs and outputs."""
        largest = max(value.size for value in (*self._makers, *self.graph.inputs))
        for part in cut(range(self.samples), max(1, BATCH_VALUES // largest)):
            batch = [{feed.value: _read(feed, number) for feed in self.feeds} for number in part]
            self._extend(batch, self.outputs)
            yield batch

    def _extend(self, batch: Sequence[Sample], wanted: Sequence[Value]) -> None:
        compute = self._prepared(wanted, batch[0].keys())
        for sample, found in zip(batch, list(self.pool.map(compute, batch)), strict=True):
            sample.update(found)

    def _unaffected(self, known: Collection[Value], pair: Pair) -> set[Value]:
        """Return the layer's results, and the known tensors that do not depend on them."""
        later = set(pair.results)
        for node in self.graph.nodes:
            if later.intersection(node.inputs):
                later.update(node.outputs)
        return set(known) - later | set(pair.results)

    def _changed(self, pair: Pair, trial: Trial) -> Callable[[Sample], Sample]:
        """Return a function that gives a sample's results of this layer under the trial."""
        runs_again = trial.constants or pair.keeps_scale
        known = pair.inputs if runs_again else pair.results
        compute = self._prepared(pair.results, {*known, *self.graph.inputs}, trial.constants)

        def changed(sample: Sample) -> Sample:
            found = compute(sample)
            return found | {value: rounded(found[value]) for value, rounded in roundings}

        def changed_by_itself(sample: Sample) -> Sample:
            """Its inputs have had this rounding already, so only what it rounds anew is its own."""
            found = compute(sample | {v: roundings[0][1](sample[v]) for v in pair.inputs})
            return found | {
                v: sample[v] + (rounded(found[v]) - found[v]) for v, rounded in roundings
            }

        roundings = list(trial.roundings.items())
        return changed_by_itself if pair.keeps_scale and roundings else changed

    def _errors(
        self, changed: Callable[[Sample], Sample], rest: Callable[[Sample], Sample], sample: Sample
    ) -> dict[Value, float]:
        results = changed(sample)
        if all(np.array_equal(array, sample[value]) for value, array in results.items()):
            return {}
        found = rest(sample | results)
        return {output: _power(found[output] - sample[output]) for output in self.outputs}

    def _noise(self, errors: Mapping[Value, float]) -> float:
        """Return the outputs' error. Each counts the same, whatever its size and its unit."""
        return sum(error / self._signals[v] for v, error in errors.items()) / len(self.outputs)

    def _prepared(
        self,
        wanted: Sequence[Value],
        known: Collection[Value],
        constants: Mapping[Value, NDArray] | None = None,
    ) -> Callable[[Sample], Sample]:
        """Return a function that gives the wanted tensors of a sample that has the known ones."""
        part = self._part(wanted, known)._replace(constants=constants or {})
        at_hand = [value for value in wanted if value in known]
        program = self.runner.part(part) if part.nodes else lambda arrays: []

        def compute(sample: Sample) -> Sample:
            arrays = program([sample[value] for value in part.inputs])
            return {v: sample[v] for v in at_hand} | dict(zip(part.outputs, arrays, strict=True))

        return compute

    def _part(self, wanted: Sequence[Value], known: Collection[Value]) -> Part:
        outputs = [value for value in dict.fromkeys(wanted) if value not in known]
        nodes, open_values = set(), list(outputs)
        while open_values:
            node = self._makers.get(open_values.pop())
            if node and node not in nodes:
                nodes.add(node)
                open_values += [value for value in node.inputs if value and value not in known]
        in_order = [node for node in self.graph.nodes if node in nodes]
        read = (value for node in in_order for value in node.inputs if value and value in known)
        made = {value for node in in_order for value in node.outputs}
        return Part(in_order, [v for v in dict.fromkeys(read) if v not in made], outputs, {})


def _read(feed: ModelInput, number: int) -> NDArray:
    first = number if feed.examples > 1 else 0
    array = np.array(feed.read(range(first, first + 1))[0])
    if not np.isfinite(array).all():
        raise InputError(f"{feed.entry.name} holds NaN or infinity in sample {number}")
    return array


def _as_input(value: Value, array: NDArray) -> NDArray:
    """Return a float model's input as the quantized model takes it."""
    if not value.scales.size:
        return array
    codes = np.rint(array / value.scale) + value.offset
    return np.asarray(codes.clip(value.dtype.lowest, value.dtype.highest), value.dtype.storage)


def _power(array: NDArray) -> float:
    return float(np.square(array, dtype=np.float64).sum())
