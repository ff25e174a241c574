"""A model's inputs: which array stands for which, and how many of them it holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats.base import listed
from qtool.graph.channels import from_file
from qtool.graph.model import Graph, Value
from qtool.types.dtype import NDArray, Shape


class ModelInput(NamedTuple):
    """The array that holds `examples` values for one input of the model."""

    value: Value
    entry: Entry[Reader]  # its name is what messages call it
    examples: int

    def read(self, part: range) -> NDArray:
        """Return these examples, in the type of the model's input."""
        given, dtype, size = self.entry.values, self.value.dtype, self.value.size
        start = part.start * size - part.start * size % given.group
        count = part.stop * size - start
        values = given.dtype.decode(given.chunk(start, count), count)[count - len(part) * size :]
        with np.errstate(all="ignore"):
            converted = values.astype(dtype.storage, copy=False)
        if given.dtype is not dtype and dtype.is_integer and (converted != values).any():
            raise InputError(
                f"{self.entry.name} holds {values[converted != values][0]}, and the model takes "
                f"{dtype} codes. {way_to_codes(self.value)}"
            )
        return from_file(self.value, converted.reshape(len(part), *self.value.in_file.shape))


def needed_inputs(graph: Graph, given: int) -> list[Value]:
    """Return the model's inputs. Those that no layer needs, such as a shape, may be left out."""
    used = {value for layer in graph.layers for value in layer.inputs.values()}
    for choice in (graph.inputs, [value for value in graph.inputs if value in used]):
        if len(choice) == given:
            return list(choice)
    wanted = (f"{v.name!r} ({v.type_name} {list(v.in_file.shape)})" for v in graph.inputs)
    count = "1 input" if len(graph.inputs) == 1 else f"{len(graph.inputs)} inputs"
    raise InputError(
        f"the model has {count}, and got {given}: give one for each of {listed(wanted, show=str)}"
    )


def feeds_of(values: Sequence[Value], entries: Sequence[Entry[Reader]]) -> list[ModelInput]:
    """Pair the arrays with the inputs. Each holds equally many examples, or one that serves all."""
    feeds = [
        ModelInput(value, entry, _examples(value.in_file, entry))
        for value, entry in zip(values, entries, strict=True)
    ]
    if len({feed.examples for feed in feeds} - {1}) > 1:
        found = ", ".join(f"{feed.entry.name} has {feed.examples}" for feed in feeds)
        raise InputError(f"the inputs must hold equally many examples, but {found}")
    return feeds


def _examples(value: Value, entry: Entry[Reader]) -> int:
    """Return how many values of this input an array holds, or refuse it."""
    given, wanted = entry.values, f"{value.dtype} {list(value.shape)}"
    if value.dtype.is_float and (entry.quantized or not given.dtype.is_float):
        raise InputError(
            f"{entry.name} is {given.dtype}, and the model takes {wanted}: convert it with qtool "
            f"{'dequantize' if entry.quantized else f'cast --dtype {value.dtype}'}"
        )
    if given.dtype.is_float and not value.dtype.is_float:
        raise InputError(
            f"{entry.name} is {given.dtype}, and the model takes {wanted}. {way_to_codes(value)}"
        )
    if value.scales.size == 1 and entry.quantized and not _has_parameters_of(value, entry):
        raise InputError(
            f"{entry.name} holds codes with another scale or offset than the model's input. "
            f"Convert them with qtool quantize {_flags_for(value)}"
        )
    if not (given.size and value.size) or given.size % value.size or not _fits(given.shape, value):
        raise InputError(
            f"{entry.name} is {list(given.shape)}, and the model takes {list(value.shape)}, or "
            f"several of those along the first axis"
        )
    return given.size // value.size


def _fits(shape: Shape, value: Value) -> bool:
    """Return whether an array has the wanted shape, apart from axes of length 1, or is flat.
    or in rows, as a text file holds it.
    """
    given, wanted = ([n for n in lengths if n != 1] for lengths in (shape, value.shape))
    if len(given) <= 1 or wanted in (given, given[1:]):
        return True
    if len(shape) == len(value.shape) and shape[1:] == value.shape[1:]:
        return True
    return len(shape) == 2 and shape[1] in (math.prod(wanted[i:]) for i in range(len(wanted)))


def _has_parameters_of(value: Value, entry: Entry[Reader]) -> bool:
    own = {"scale": value.scale, "offset": value.offset}
    stored = entry.parameters
    return stored.keys() == own.keys() and all((stored[k].values() == own[k]).all() for k in own)


def way_to_codes(value: Value) -> str:
    if value.scales.size != 1:
        return f"Convert it with qtool cast --dtype {value.dtype}"
    return f"Make codes from real values with qtool quantize {_flags_for(value)} --match tflite"


def _flags_for(value: Value) -> str:
    return f"--dtype {value.dtype} --scale {np.float32(value.scale)!s} --offset {value.offset}"
