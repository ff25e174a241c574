"""A job is one tensor's work; a planner makes the jobs of one operation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from qtool.arrays import Entry, Header, Reader, Writer
from qtool.errors import Error
from qtool.ops.base import Op, Tally
from qtool.run.stream import Stream
from qtool.types.dtype import Shape
from qtool.types.grid import PER_TENSOR


class Job:
    """Copies a tensor unchanged. Subclasses convert it."""

    chooses_scales = False
    measures_error = False
    min_sqnr: float | None = None

    def __init__(self, source: Entry[Reader], result: Entry[Header] | None = None) -> None:
        self.source = source
        self.result = result or source
        self.ops: list[Op] = []  # all that the device must support
        self.warnings: list[str] = []  # running the job may add more
        # Parameters to report that the result does not store.
        self.applied: Mapping[str, Header] = {}
        self.granularity = PER_TENSOR

    def rule(self) -> object:
        """Equal for two jobs on the same tensor and parameters if their arithmetic is the same."""
        return self.ops

    def rereads(self, stream: Stream) -> bool:
        """Whether the values are read more than once."""
        return False

    def shortfall(self, tally: Tally) -> str | None:
        """Why the result fails `--min-sqnr`, if it does."""
        sqnr = tally.sqnr_db
        if self.min_sqnr is None or sqnr is None or sqnr >= self.min_sqnr:
            return None
        return f"SQNR {sqnr:.2f} dB is below --min-sqnr {self.min_sqnr:g}"

    def run(self, stream: Stream, out: Entry[Writer]) -> Tally:
        for name, reader in self.source.parameters.items():
            copy(reader, out.parameters.get(name))
        return stream.map(self.source.values, out.values)


class Planner:
    """An operation with its options."""

    def by_default(self, entry: Entry[Reader]) -> bool:
        """Whether this tensor of a container is converted when the user names none."""
        return self.accepts(entry)

    def accepts(self, entry: Entry[Reader]) -> bool:
        """Whether a glob that matches this tensor among others selects it."""
        raise NotImplementedError

    def plan(self, entry: Entry[Reader]) -> Job:
        raise NotImplementedError

    def matching(self, runtime: str | None) -> Planner | None:
        """The same operation under another runtime's rule, if it takes `--match`."""
        return None


def copy(reader: Reader, writer: Writer | None, step: int = 1 << 18) -> None:
    """Copy on this thread. An output that keeps no parameters has no writer for them."""
    if writer:
        for start in range(0, reader.size, step):
            writer.write(start, reader.chunk(start, min(step, reader.size - start)))


def position(index: int, shape: Shape) -> list[int]:
    """The coordinates of a flat index."""
    return [int(i) for i in np.unravel_index(index, shape)]


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Put the file or tensor in front of an error's message, unless it is named there."""
    try:
        yield
    except Error as error:
        if not str(error).startswith(subject.partition(": ")[0]):
            error.args = (f"{subject}: {error}",)
        raise
