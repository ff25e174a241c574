"""Gives each dump its tensor, for either way in which a chip may number its layers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from qtool.arrays import Header
from qtool.checks.dumps.names import INPUT, Target
from qtool.checks.dumps.readings import Stored
from qtool.checks.dumps.sources import Candidate, Sources
from qtool.errors import InputError
from qtool.formats.base import listed
from qtool.graph.trace import traced_shape


class Matches(NamedTuple):
    dumps: dict[Target, Stored]
    unmatched: list[str]


class Finder:
    """Goes by all names together, since they show what a name such as `output_1` means."""

    def __init__(self, sources: Sources, examples: int) -> None:
        self.spec, self.names, self.candidates = sources.spec, sources.names, sources.candidates
        self.examples, names = examples, sources.names
        given = [found.names[0] for found in self.candidates]
        self._has_bare_indices = any(names.has_index(n) and not names.whole(n) for n in given)
        ends = map(names.end_of_model, given)
        numbers = [end[1] for end in ends if end and end[0] is names.graph.outputs]
        # Files named output_N are the model's outputs, unless there are too many for that.
        self._first_output = 1 if numbers and max(numbers) == len(names.graph.outputs) else 0
        self._are_outputs = all(
            0 <= number - self._first_output < len(names.graph.outputs) for number in numbers
        )
        self._first = next(self._each_numbering())  # what cannot be read is refused now

    def numberings(self) -> Iterator[tuple[int, Matches]]:
        """Yield the dumps by their tensors, for each index that the first layer may have."""
        yield self._first
        with suppress(InputError):
            yield from self._each_numbering(self._first[0] + 1)

    def _each_numbering(self, start: int = 0) -> Iterator[tuple[int, Matches]]:
        """Layers may count from 1 if some dump has only an index to go by, and none has 0."""
        moved = [c for c in self.candidates if self._target(c, 0) != self._target(c, 1)]
        from_one = bool(moved) and all(self._target(found, 1) for found in moved)
        error = None
        for first in range(start, 2 if from_one else 1):
            try:
                yield first, self._matches(first)
                return
            except InputError as failure:  # under the wrong numbering, a dump may not even open
                error = error or failure
        if error:
            raise error

    def _matches(self, first: int) -> Matches:
        targets = [(found, self._target(found, first)) for found in self.candidates]
        dumped = {target.value for _, target in targets if target and not target.part}
        matches = Matches({}, [found.label for found, target in targets if target is None])
        for found, target in targets:
            if target and target.part == INPUT and target.value not in dumped:
                target = self.names.of.get(target.value, target)  # it is that tensor's only dump
                dumped.add(target.value)
            if target in matches.dumps:
                other = matches.dumps[target].label
                raise InputError(
                    f"{other} and {found.label} are both dumps of {target.name}: keep one"
                )
            if target:
                shape = traced_shape(target.value, 1 if target.is_constant else self.examples)
                matches.dumps[target] = found.open(Header(target.value.dtype, shape))
        if not matches.dumps:
            raise InputError(
                f"{self.spec} has no dump of a layer, only {listed(matches.unmatched)}: start each "
                f"name with its layer's index, as in {self.names.graph.layers[-1].name}"
            )
        return matches

    def _target(self, found: Candidate, first: int) -> Target | None:
        """Go by a whole name, then by an index, and then by a name such as `output_0`."""
        if found.target:
            return found.target
        # A name such as 001_conv_2d, numbered from 1, may happen to be another layer's.
        wholes = [self.names.whole(name) for name in found.names]
        if any(wholes) and not (first and self._has_bare_indices):
            return next(filter(None, wholes))
        for name in found.names:
            end = self.names.end_of_model(name)
            is_end = end and (self._are_outputs or end[0] is self.names.graph.inputs)
            if not is_end and self.names.has_index(name):
                return self.names.by_index(name, first)
        if end := self.names.end_of_model(found.names[0]):
            values, number = end
            number -= self._first_output if values is self.names.graph.outputs else 0
            return self.names.of.get(values[number]) if 0 <= number < len(values) else None
        return next(filter(None, wholes), None)
