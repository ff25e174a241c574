"""Which tensors of an input are converted, and by which planner."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats.base import Input, listed
from qtool.plan.job import Planner
from qtool.types.table import FLOAT32


class Override(NamedTuple):
    """The tensors that an entry of a recipe matches, and their own planner."""

    globs: Sequence[str]
    planner: Planner | None  # None skips the tensors


class Selection(NamedTuple):
    planner: Planner  # for the tensors that no override matches
    way_out: str  # what to do if that planner accepts none of the tensors
    tensors: Sequence[str] = ()
    skips: Sequence[str] = ()
    overrides: Sequence[Override] = ()

    def assign(self, source: Input) -> tuple[dict[str, Planner], list[str]]:
        """Return the planner of each tensor that is to be converted, and the warnings."""
        warnings: list[str] = []
        entries = source.entries
        planners: dict[str, Planner | None] = {}
        named: set[str] = set()  # selected by a glob, whatever the default would be
        weights = set(source.vendor.weight_of.values() if source.vendor else ())

        def by_default(name: str, planner: Planner) -> bool:
            """To quantize, another program's weights count as the floats that they stand for."""
            entry = entries[name]
            if planner.scales and name in weights:
                entry = Entry(name, Reader(FLOAT32, entry.values.shape))
            return planner.by_default(entry)

        for override in self.overrides:
            names = [
                name
                for glob in override.globs
                for name in in_modules(source, glob) or _matches(source, glob, "the recipe's rule")
                if name not in planners
            ]
            if not names:
                globs = listed(override.globs)
                raise InputError(f"earlier rules take all that the recipe's rule {globs} matches")
            planners |= dict.fromkeys(names, override.planner)
            if override.planner and not any(by_default(n, override.planner) for n in names):
                named.update(names)
        planners = {name: planners.get(name, self.planner) for name in entries}

        if self.tensors:
            named = set()
        for glob in self.tensors:
            names = _matches(source, glob, "--tensor")
            # A glob that takes in tensors which the op cannot convert is not meant for those.
            able = [n for n in names if (planner := planners[n]) and planner.accepts(entries[n])]
            named.update(able or names)
        for glob in self.skips:
            skipped = in_modules(source, glob)
            planners |= dict.fromkeys(skipped)
            if not skipped:
                warnings.append(f"--skip {glob!r} matches no tensor")

        def wanted(name: str, planner: Planner) -> bool:
            if name in named or not source.container:
                return True
            return not self.tensors and by_default(name, planner)

        chosen = {n: planner for n, planner in planners.items() if planner and wanted(n, planner)}
        notes = self._leave_reserved(source, chosen, warnings)
        if not chosen and notes:
            raise InputError(f"{source.label}: {'; '.join(notes)}. Name one with --tensor")
        if not chosen:
            kinds = ", ".join(sorted({entry.values.dtype.name for entry in entries.values()}))
            can_name = any(map(self.planner.accepts, entries.values()))
            way_out = "name one with --tensor" if can_name else self.way_out
            raise InputError(
                f"{source.label}: no tensor is selected for this operation. It has "
                f"{listed(entries)}{f' ({kinds})' if kinds else ''}; {way_out}"
            )
        if rest := self.planner.rest:
            chosen = {name: rest for name, entry in entries.items() if rest.accepts(entry)} | chosen
        return chosen, warnings + notes

    def _leave_reserved(
        self, source: Input, chosen: dict[str, Planner], warnings: list[str]
    ) -> list[str]:
        """Take out what the file's own program needs as it is, unless the user named it exactly."""
        reasons = {**(source.unscalable if self.planner.scales else {}), **source.reserved}
        globs = [*self.tensors, *(glob for override in self.overrides for glob in override.globs)]
        exact = {source.aliases.get(n, n) for n in (glob.removeprefix("/") for glob in globs)}
        left: dict[str, list[str]] = {}
        for name in [name for name in chosen if name in reasons]:
            if name in exact or not source.container:
                warnings.append(f"{name!r} is converted as asked, but {reasons[name]}")
            else:
                left.setdefault(reasons[name], []).append(name)
                del chosen[name]
        return [f"left alone: {listed(names)}: {why}" for why, names in left.items()]


def in_modules(source: Input, glob: str) -> list[str]:
    """Return the tensors that match, or else those of the modules whose names or ends do."""
    for pattern in (glob, f"{glob}[./]*", f"*[./]{glob}[./]*"):
        if names := _matches(source, pattern, None):
            return names
    return []


def _matches(source: Input, glob: str, option: str | None) -> list[str]:
    """Return the names that a glob matches. One that exists as typed wins, brackets and all."""
    for exact in (glob, glob.removeprefix("/")):
        if exact in source.entries or exact in source.aliases:
            return [source.aliases.get(exact, exact)]
    names = {name: name for name in source.entries} | dict(source.aliases)
    found = [
        names[name] for name in names if fnmatchcase(name, glob) or fnmatchcase("/" + name, glob)
    ]
    if found or option is None:
        return list(dict.fromkeys(found))
    for name, reason in source.others.items():
        if name == glob or fnmatchcase(name, glob):
            raise InputError(f"{source.label}: {name!r} is {reason}, not real numbers")
    raise InputError(f"{source.label}: {option} {glob!r} matches none of {listed(source.entries)}")
