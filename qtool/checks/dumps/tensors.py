"""A graph's tensors for all examples, as the check computes them one layer at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from weakref import finalize

import numpy as np

from qtool.arrays import Memory, Reader
from qtool.checks.dumps.readings import Reading
from qtool.checks.spans import read_span
from qtool.graph.model import Layer, Value
from qtool.graph.step import Known, Step
from qtool.graph.trace import traced_shape
from qtool.run.stream import Stream, cut
from qtool.storage.disk import Region, Spool
from qtool.types.dtype import NDArray
from qtool.types.table import INT64

IN_MEMORY = 1 << 22  # bytes of a tensor, for all examples; a larger one waits in a spool file


@dataclass(frozen=True, eq=False)
class Held:
    """What the chip is taken to have held in a tensor: an input, a dump, or a layer's result."""

    read: Callable[[range], NDArray]
    undumped: frozenset[Layer] = frozenset()  # the layers that made it since the last whole dumps
    restored: Held | None = None  # what it held if the dumps that differ are all that is wrong
    is_only_stored: bool = False  # whether that is known to be so
    doubt: str | None = None  # why the chip may have held something that no dump shows


class Result(NamedTuple):
    """A layer that was run."""

    step: Step
    inputs: Mapping[Value, Held]
    values: Mapping[Value, Reader]

    def example(self, index: int) -> Known:
        """Return the inputs of one example."""
        return {value: held.read(range(index, index + 1)) for value, held in self.inputs.items()}

    @property
    def undumped(self) -> frozenset[Layer]:
        return frozenset().union(*(held.undumped for held in self.inputs.values()))

    @property
    def doubt(self) -> str | None:
        return next((held.doubt for held in self.inputs.values() if held.doubt), None)

    @property
    def restored_inputs(self) -> dict[Value, Held]:
        """Its inputs without the dumps that differ; empty if there are none."""
        inputs = {value: held.restored or held for value, held in self.inputs.items()}
        return inputs if inputs != self.inputs else {}


def examples_of(value: Value, values: Reader) -> Callable[[range], NDArray]:
    """Return a function that reads some examples of a tensor, in its own type and shape."""

    def read(part: range) -> NDArray:
        found = read_span(values, range(part.start * value.size, part.stop * value.size))
        with np.errstate(all="ignore"):
            return found.astype(value.dtype.storage).reshape(len(part), *value.shape)

    return read


def computed(stream: Stream, step: Step, inputs: Mapping[Value, Held], examples: int) -> Result:
    def run(part: range) -> Known:
        return step.run(stream, {value: held.read(part) for value, held in inputs.items()})

    largest = max(value.size for value in (*step.layer.results, *inputs))
    return Result(step, inputs, gathered(stream, step.layer.results, run, examples, largest))


def gathered(
    stream: Stream,
    values: tuple[Value, ...],
    run: Callable[[range], Known],
    examples: int,
    largest: int,
) -> dict[Value, Reader]:
    """Return these tensors for all examples, of which `run` gives a few at a time."""
    arrays = {value: _room(stream, value, examples) for value in values}

    def work(part: range) -> None:
        for value, found in run(part).items():
            whole = np.broadcast_to(found, (len(part), *value.shape))
            arrays[value].write(part.start * value.size, whole.ravel())

    stream.each(cut(range(examples), max(1, stream.chunk_values // largest)), work)
    return dict(arrays)


def _room(stream: Stream, value: Value, examples: int) -> Memory | Region:
    shape, nbytes = traced_shape(value, examples), value.dtype.nbytes(value.size) * examples
    if nbytes <= IN_MEMORY:
        return Memory(value.dtype, shape)
    spool = Spool(stream.spool_folder, value.name)
    region = Region(value.dtype, shape, *spool.reserve(nbytes))
    finalize(region, spool.close)
    return region


class Completed(Reader):
    """A dump, less a number for each channel, and with the result where it has no values."""

    def __init__(self, dump: Reading, result: Reader, less: NDArray | None = None) -> None:
        is_changed = dump.known is not None or less is not None
        wide = dump.dtype if dump.dtype.is_float or not is_changed else INT64
        super().__init__(wide, result.shape)
        self.dump, self.result, self.less = dump, result, less

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        span, known = range(start, start + count), self.dump.known
        buffer[:] = read_span(self.dump, span)
        if self.less is not None:
            buffer -= self.less[np.arange(start, span.stop) % self.less.size]
        if self.dump.is_printed:
            right = read_span(self.result, span)
            np.copyto(buffer, right, where=_prints_as(right, buffer))
        if known is not None:
            missing = ~known[np.arange(start, span.stop) % known.size]
            buffer[missing] = read_span(self.result, span)[missing]
        return buffer


def _prints_as(values: NDArray, printed: NDArray) -> NDArray:
    """Tell which floats give these numbers if they are printed with `%g`, or 4 to 7 decimals."""
    wide = values.astype(np.float64)
    with np.errstate(all="ignore"):
        units = [10.0**-places for places in range(4, 8)]
        rounded = [
            np.rint(wide / unit) * unit
            for unit in (*units, 10 ** (np.floor(np.log10(np.abs(wide))) - 5))
        ]
    return np.asarray(np.any([found.astype(printed.dtype) == printed for found in rounded], axis=0))
