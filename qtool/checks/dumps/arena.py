"""Shows a dump as the chip's memory, beside the other tensors that may have lain there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from qtool.arrays import Reader
from qtool.checks.dumps.forms import NHWC
from qtool.checks.dumps.matching import Choice
from qtool.checks.dumps.names import Target
from qtool.checks.dumps.readings import Reading
from qtool.checks.dumps.reference import Reference
from qtool.checks.spans import read_span
from qtool.checks.stretches import OVERWRITTEN, STALE, Picture, Source
from qtool.graph.model import Value
from qtool.types.dtype import NDArray


def pictures(
    reference: Reference, choice: Choice, target: Target, result: Reader, part: range
) -> Iterator[Picture]:
    """Yield one example in the order of its dump, and then in the graph's, if that is another.

    The second is for a chip that puts its tensors into their form only to dump them.
    """
    readings = {
        found.value: reading for found, reading in choice.readings.items() if not found.part
    }
    dump, value = readings[target.value], target.value
    example, right = part.start // value.size, read_span(result, part)
    assert dump
    codes = dump.codes(example)
    if (_in_order(dump, codes) != _in_order(dump, codes.astype(right.dtype))).any():
        return  # it holds numbers that are no codes

    def as_stored(value: Value, values: NDArray, example: int) -> NDArray:
        reading = readings.get(value)
        if reading is None:
            return choice.form.layouts(value)[0].arranged(values)
        # Only its dump shows what its padding holds.
        stored, dumped = reading.way.layout.arranged(values), reading.codes(example)
        inside = reading.way.layout.arranged(np.ones(values.size, bool))[: dumped.size]
        stored = stored.copy()
        stored[: dumped.size][~inside] = dumped[~inside]
        return stored

    sources = partial(_sources, reference, target, example)
    found = codes.astype(right.dtype)
    yield Picture(as_stored(value, right, example), found, partial(sources, as_stored))
    if choice.form.order_of(value) != NHWC or choice.form.channels > 1:
        found = dump.example(example).astype(right.dtype)
        if dump.known is None:
            yield Picture(right, found, partial(sources, lambda value, values, example: values))


def _in_order(dump: Reading, codes: NDArray) -> NDArray:
    """Return the codes without their padding."""
    return np.asarray(codes[dump.way.layout.arranged(np.ones(dump.value.size, bool))[: codes.size]])


def _sources(
    reference: Reference,
    target: Target,
    example: int,
    arranged: Callable[[Value, NDArray, int], NDArray],
) -> list[Source]:
    """Return the tensors of this example, and those that the example before it left behind."""
    names = dict.fromkeys(reference.feeds, "the input")
    for layer in reference.graph.layers:
        names |= {value: name for name, value in layer.named_outputs.items()}
    own, sources = list(names).index(target.value) if target.value in names else 0, []
    for earlier in range(min(example, 1) + 1):
        tensors = reference.example(example - earlier)
        for place, (value, name) in enumerate(names.items()):
            if value in tensors and (earlier or value is not target.value):
                kind = STALE if earlier or place < own else OVERWRITTEN
                name = f"{name} for the input before" if earlier else name
                sources.append(
                    Source(kind, name, arranged(value, tensors[value], example - earlier))
                )
    return sources
