"""A model's inputs: which array stands for which, and how many of them it holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats.base import listed
from qtool.formats.tflite_model import Model, Value
from qtool.types.dtype import NDArray, Shape


class ModelInput(NamedTuple):
    """The array that holds `examples` values for one input of the model."""

    value: Value
    entry: Entry[Reader]  # its name is what messages call it
    examples: int

    def read(self, part: range) -> NDArray:
        """These examples, in the type of the model's input."""
        given, dtype, size = self.entry.values, self.value.dtype, self.value.size
        start = part.start * size - part.start * size % given.group
        count = part.stop * size - start
        values = given.dtype.decode(given.chunk(start, count), count)[count - len(part) * size :]
        with np.errstate(all="ignore"):
            converted = values.astype(dtype.storage, copy=False)
        if given.dtype is not dtype and dtype.is_integer and (converted != values).any():
            raise InputError(
                f"{self.entry.name} holds {values[converted != values][0]}, and the model takes "
                f"{dtype} codes. {_way_out(self.value)}"
            )
        return converted.reshape(len(part), *self.value.shape)

    def caution(self) -> str | None:
        stored, value = self.entry.parameters, self.value
        if not (stored and value.scales.size == 1):
            return None
        own = {"scale": value.scale, "offset": value.offset}
        if all((stored[k].values() == own[k]).all() for k in own if k in stored):
            return None
        return (
            f"{self.entry.name} stores another scale or offset than the model's input "
            f"({np.float32(value.scale)!s} and {value.offset}); its codes are taken as they are"
        )


def needed_inputs(model: Model, given: int) -> list[Value]:
    """The model's inputs. Those that only repeat a shape that it states may be left out."""
    repeats = {layer.optional(0) for layer in model.layers if layer.operator == "transpose_conv"}
    repeats |= {layer.optional(1) for layer in model.layers if layer.operator == "reshape"}
    for choice in (model.inputs, [value for value in model.inputs if value not in repeats]):
        if len(choice) == given:
            return list(choice)
    wanted = (f"{value.name!r} ({value.type_name} {list(value.shape)})" for value in model.inputs)
    raise InputError(
        f"the model has {len(model.inputs)} input{'s' * (len(model.inputs) != 1)}, and got "
        f"{given}: give one for each of {listed(wanted, show=str)}"
    )


def feeds_of(values: Sequence[Value], entries: Sequence[Entry[Reader]]) -> list[ModelInput]:
    """Pair the arrays with the inputs. Each holds equally many examples, or one that serves all."""
    feeds = [_feed(value, entry) for value, entry in zip(values, entries, strict=True)]
    if len({feed.examples for feed in feeds} - {1}) > 1:
        found = ", ".join(f"{feed.entry.name} has {feed.examples}" for feed in feeds)
        raise InputError(f"the inputs must hold equally many examples, but {found}")
    return feeds


def _feed(value: Value, entry: Entry[Reader]) -> ModelInput:
    given, wanted = entry.values, f"{value.dtype} {list(value.shape)}"
    if value.dtype.is_float and (entry.quantized or not given.dtype.is_float):
        raise InputError(
            f"{entry.name} is {given.dtype}, and the model takes {wanted}: convert it with qtool "
            f"{'dequantize' if entry.quantized else 'cast'}"
        )
    if given.dtype.is_float and not value.dtype.is_float:
        raise InputError(
            f"{entry.name} is {given.dtype}, and the model takes {wanted}. {_way_out(value)}"
        )
    if not (given.size and value.size) or given.size % value.size or not _fits(given.shape, value):
        raise InputError(
            f"{entry.name} is {list(given.shape)}, and the model takes {list(value.shape)}, or "
            f"several of those along the first axis"
        )
    return ModelInput(value, entry, given.size // value.size)


def _fits(shape: Shape, value: Value) -> bool:
    """Whether an array has the wanted shape, apart from axes of length 1; or is that shape, flat
    or in rows, as a text file holds it.
    """
    given, wanted = ([n for n in lengths if n != 1] for lengths in (shape, value.shape))
    if len(given) <= 1 or wanted in (given, given[1:]):
        return True
    if len(shape) == len(value.shape) and shape[1:] == value.shape[1:]:
        return True
    return len(shape) == 2 and shape[1] in (math.prod(wanted[i:]) for i in range(len(wanted)))


def _way_out(value: Value) -> str:
    if value.scales.size != 1:
        return "See qtool cast"
    return (
        f"Make codes from real values with qtool quantize --dtype {value.dtype} --scale "
        f"{np.float32(value.scale)!s} --offset {value.offset} --match tflite"
    )
