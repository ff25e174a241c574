"""A layout says how a run's results are named and stored, for the program that will read them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from qtool import formats
from qtool.arrays import Entry, Header, Reader, Writer
from qtool.formats.base import Input, Output, Writers
from qtool.formats.foreign import suffix_of
from qtool.formats.table import BY_SUFFIX


class Layout:
    """qtool's own layout, in which each tensor is stored with its record."""

    constants: Mapping[str, Reader] = {}  # the values of the tensors that `arrange` adds

    def inputs(self, source: Input, target: str) -> Iterable[Entry[Reader]]:
        """Return the tensors to plan: those that are converted, and those that are copied."""
        return source.entries.values()

    def arrange(self, output: Output) -> Output:
        """Return what is stored for the planned tensors, or refuse before anything is written."""
        return output

    def writer(self, entry: Entry[Header], stored: Writers) -> Entry[Writer] | None:
        """Make a planned tensor's writers from those of the stored ones; None drops the tensor."""
        return stored.get(entry.name)

    def cautions(self, output: Output) -> list[str]:
        """Warn of what the program that reads the output would make of it."""
        source, suffix = output.source, suffix_of(output.target)
        if source is None or not formats.is_container(output.target, source):
            return []
        own = BY_SUFFIX.get(source.suffix)
        return source.cautions(output.entries) if BY_SUFFIX.get(suffix, own) is own else []
