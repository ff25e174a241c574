"""The entries of `targets` and `ignore`, which tell a consumer how each module is stored.

Consumers wrap and rename modules as they load them: `language_model.model.layers` becomes
`model.language_model.layers`, and a model without its head drops `model` or `bert`. So a module
is known by a pattern of the fewest last words that tell it from the modules that
are stored in other ways.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import dropwhile
from typing import NamedTuple

from qtool.models.families import Family, renamed
from qtool.models.names import TOWER

Words = tuple[str, ...]

ANY_NUMBER, ALL_BELOW = r"\d+", ".*"
WRAPPERS = ("model", "language_model")


class Ending(NamedTuple):
    """The last words of some modules' names, each word as a regular expression."""

    words: Words
    whole: bool = False  # whether only wrappers may come before them


class Patterns:
    """Patterns for the modules of one model, given the modules of each group."""

    def __init__(self, members: Mapping[str | None, list[str]], family: Family) -> None:
        self.family = family
        self.groups = {name: key for key in members for name in self._names(members[key])}
        self._owners: dict[int, dict[Ending, set[str | None]]] = {}

    def of(self, modules: Iterable[str]) -> list[str]:
        """Patterns that match these modules of one group, and no module of another."""
        layers: dict[tuple[Words, Words, bool], list[str]] = defaultdict(list)
        for words, whole in dict.fromkeys(map(self._ending, self._names(modules))):
            # Endings that differ only in the layer's number become one pattern.
            at = next((i for i, word in enumerate(words) if word.isdecimal()), len(words))
            layers[words[:at], words[at + 1 :], whole] += words[at : at + 1]
        patterns = []
        for (before, after, whole), numbers in layers.items():
            number = [f"({'|'.join(numbers)})"] if len(numbers) > 1 else numbers
            start = rf"(({'|'.join(WRAPPERS)})\.)*" if whole else r"(.*\.)?"
            patterns.append("re:" + start + r"\.".join([*before, *number, *after]) + "$")
        return patterns

    def _names(self, modules: Iterable[str]) -> Iterator[str]:
        for module in modules:
            yield from (module, renamed(module, self.family))

    def _ending(self, name: str) -> Ending:
        """Return the most general ending of this name that matches no module of another group."""
        for numbers in range(name.count(".") + 2):
            owners = self._owners_with(numbers)
            for ending in _endings(name, numbers):
                if len(owners[ending]) == 1:
                    return ending
        return Ending(tuple(map(re.escape, name.split("."))), whole=True)

    def _owners_with(self, numbers: int) -> dict[Ending, set[str | None]]:
        if numbers not in self._owners:
            owners = self._owners[numbers] = defaultdict(set)
            for name, group in self.groups.items():
                for ending in _endings(name, numbers):
                    owners[ending].add(group)
        return self._owners[numbers]


def _endings(name: str, numbers: int) -> Iterator[Ending]:
    """List the endings that match a name, the most general first, with its first `numbers` kept."""
    words = list(map(re.escape, dropwhile(WRAPPERS.__contains__, name.split("."))))
    # A tower or a set of experts goes as a whole, since consumers have their own names inside it.
    wholes = [
        [*words[: at + 1], ALL_BELOW]
        for at, word in enumerate(words[:-1])
        if word == "experts" or TOWER.fullmatch(word)
    ]
    for path in (*wholes, words):
        for first in reversed(range(len(path))):
            if not (path[first].isdecimal() or path[first] in (ALL_BELOW, *WRAPPERS)):
                yield Ending(_generalised(path[first:], numbers))
        yield Ending(_generalised(path, numbers), whole=True)


def _generalised(words: list[str], numbers: int) -> Words:
    """Return the words, with a pattern for any number in place of all but the first `numbers`."""
    loose = [at for at, word in enumerate(words) if word.isdecimal()][numbers:]
    return tuple(ANY_NUMBER if at in loose else word for at, word in enumerate(words))
