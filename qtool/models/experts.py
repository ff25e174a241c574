"""Experts that are stored as one 3-d tensor, seen as a linear layer each; and the way back.

`experts.down_proj` holds a matrix for each expert, and `experts.gate_up_proj` two: gate, then up.
Llama 4 stores them transposed, as K x N.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from qtool.arrays import Entry, Header, Reader, Shifted, Writer
from qtool.errors import InputError
from qtool.formats.base import Input, Writers
from qtool.models.names import WEIGHT, expert_of
from qtool.models.views import Transposed, TransposedPart, with_entries
from qtool.types.dtype import Shape

PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
STACK_OF = {projection: kind for kind, members in PROJECTIONS.items() for projection in members}
_STACK = re.compile(rf"(.*\.experts)\.({'|'.join(PROJECTIONS)})")


def _weights(stack: str, shape: Shape) -> Iterator[tuple[str, Shape, int]]:
    """Yield the name, the shape and the start of each weight in a stack of N x K matrices."""
    parent, _, kind = stack.rpartition(".")
    experts, outputs, width = shape
    rows = outputs // len(PROJECTIONS[kind])
    for expert in range(experts):
        for index, projection in enumerate(PROJECTIONS[kind]):
            start = (expert * outputs + index * rows) * width
            yield f"{parent}.{expert}.{projection}{WEIGHT}", (rows, width), start


def split_experts(source: Input, transposed: bool) -> Input:
    """Return a view of the source in which each stack is replaced by its weights."""
    entries: dict[str, Entry[Reader]] = {}
    origins = {}
    for name, entry in source.entries.items():
        stack = entry.values
        holds_floats = len(stack.shape) == 3 and stack.dtype.is_wide_float and stack.size
        if not (holds_floats and _STACK.fullmatch(name)):
            entries[name] = entry
            continue
        stack = Transposed(stack) if transposed else stack
        for weight, shape, start in _weights(name, stack.shape):
            entries[weight], origins[weight] = Entry(weight, Shifted(stack, shape, start)), name
    return with_entries(source, entries, origins)


class Restacked:
    """An output's entries, with its single experts put together again in stacks of K x N."""

    def __init__(self, entries: Iterable[Entry[Header]]) -> None:
        self.entries: list[Entry[Header]] = []
        self.first_weights: dict[str, str] = {}  # of each stack
        self._places: dict[str, tuple[str, Shape, int]] = {}
        members: dict[str, dict[str, Header]] = {}
        for entry in entries:
            expert = expert_of(entry.name)
            if expert and expert.projection in STACK_OF:
                stack = f"{expert.parent}.{STACK_OF[expert.projection]}"
                members.setdefault(stack, {})[entry.name] = entry.values
            else:
                self.entries.append(entry)
        for stack, weights in members.items():
            self._add(stack, weights)

    def _add(self, stack: str, weights: dict[str, Header]) -> None:
        self.first_weights[stack], first = next(iter(weights.items()))
        each = len(PROJECTIONS[stack.rpartition(".")[2]])
        experts, outputs, width = len(weights) // each, first.shape[0] * each, first.shape[-1]
        wanted = {}
        for name, shape, start in _weights(stack, (experts, outputs, width)):
            self._places[name] = stack, shape, start
            wanted[name] = first.dtype, shape
        if wanted != {name: (values.dtype, values.shape) for name, values in weights.items()}:
            raise InputError(f"the experts of {stack!r} are not a full set of one type and shape")
        self.entries.append(Entry(stack, Header(first.dtype, (experts, width, outputs))))

    def writer(self, name: str, stored: Writers) -> Entry[Writer] | None:
        """Return the writer of a weight that lies in a stack, and None for any other."""
        if name not in self._places:
            return None
        stack, shape, start = self._places[name]
        return Entry(name, TransposedPart(stored[stack].values, shape, start))
