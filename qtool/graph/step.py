"""A step is a layer that is ready to run under one rule.

Every array here has one axis more than its tensor: the first counts the model's inputs that run
together. A constant's has length 1, and broadcasts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qtool.graph.model import Layer, Value
from qtool.ops.base import Chunk
from qtool.ops.convolution import Convolution
from qtool.ops.gemm import Stage
from qtool.run.stream import Stream
from qtool.types.dtype import DType, NDArray

Known = Mapping[Value, NDArray]


def array_of(value: Value, known: Known) -> NDArray:
    return known[value] if value.data is None else value.constant().values()[None]


def output_in(room: NDArray | None, size: int, dtype: DType) -> NDArray:
    """Return the flat array for a result: the `room` that waits for it, or else a new one."""
    return room if room is not None and room.size == size else np.empty(size, dtype.storage)


class Tail(NamedTuple):
    """In each run of `run` results, those from `first` on come from another step."""

    step: Step
    run: int
    first: int


@dataclass(frozen=True, eq=False)
class Step:
    layer: Layer
    reads: tuple[Value, ...]  # the inputs whose arrays it takes when it runs
    # What it worked out from the layer's scales, such as multipliers, for `--keep constants`.
    numbers: Mapping[str, ArrayLike] = field(default_factory=dict, kw_only=True)
    tail: Tail | None = field(default=None, kw_only=True)

    def run(
        self, stream: Stream, known: Known, room: NDArray | None = None
    ) -> dict[Value, NDArray]:
        """Return the layer's results, given the arrays of those `reads` that are no constants.

        `room` is where its output is wanted in the end. A step may save a copy by using it.
        """
        computed = self._compute_in(room, stream, *self.arrays(known))
        arrays = [computed] if isinstance(computed, np.ndarray) else computed
        results = {
            value: np.ascontiguousarray(array, value.dtype.storage).reshape(-1, *value.shape)
            for value, array in zip(self.layer.results, arrays, strict=True)
        }
        if self.tail:
            (other, run, first), output = self.tail, self.layer.output
            rest = other.run(stream, known)[output]
            results[output].reshape(-1, run)[:, first:] = rest.reshape(-1, run)[:, first:]
        return results

    def arrays(self, known: Known) -> list[NDArray]:
        return [array_of(value, known) for value in self.reads]

    def compute(self, stream: Stream, *arrays: NDArray) -> NDArray | Sequence[NDArray]:
        raise NotImplementedError

    def _compute_in(
        self, room: NDArray | None, stream: Stream, *arrays: NDArray
    ) -> NDArray | Sequence[NDArray]:
        return self.compute(stream, *arrays)


@dataclass(frozen=True, eq=False)
class HostStep(Step):
    """A step that NumPy computes, whatever the device."""

    function: Callable[..., NDArray | Sequence[NDArray]]

    def compute(self, stream: Stream, *arrays: NDArray) -> NDArray | Sequence[NDArray]:
        with np.errstate(all="ignore"):
            return self.function(*arrays)


@dataclass(frozen=True, eq=False)
class WeightedStep(Step):
    """A layer with weights, as the convolution `op` that the device runs."""

    op: Convolution

    @property
    def stage(self) -> Stage:
        assert self.op.stage
        return self.op.stage

    @cached_property
    def without_stage(self) -> Convolution:
        return replace(self.op, stage=None)

    def compute(self, stream: Stream, *arrays: NDArray) -> NDArray:
        return self._compute_in(None, stream, *arrays)

    def accumulators(self, stream: Stream, known: Known) -> NDArray:
        """Return the sums before the bias is added, in the output's shape."""
        return self.sums(stream, *self.arrays(known))

    def sums(self, stream: Stream, x: NDArray) -> NDArray:
        return self._convolve(stream, self.without_stage, x)

    def _compute_in(self, room: NDArray | None, stream: Stream, *arrays: NDArray) -> NDArray:
        return self._convolve(stream, self.op, arrays[0], room)

    def _convolve(
        self, stream: Stream, op: Convolution, x: NDArray, room: NDArray | None = None
    ) -> NDArray:
        codes = np.ascontiguousarray(x, op.source.storage).reshape(-1)
        size = len(x) * self.layer.output.size
        out = output_in(room, size, op.target)
        stream.call(op, Chunk(0, size, codes, out))
        return out.reshape(len(x), *self.layer.output.shape)
