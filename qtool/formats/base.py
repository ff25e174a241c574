"""What a file format provides: an `Input` to read, and a context in which to write."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from qtool.arrays import Entry, Header, Reader, Writer
from qtool.errors import InputError
from qtool.storage.disk import File
from qtool.storage.input_file import InputFile
from qtool.storage.sink import open_sink
from qtool.types.dtype import DType, Shape

Writers = dict[str, Entry[Writer]]

LONE_NAME = "data"  # the name of the one tensor of a file that names none


class ReadOptions(NamedTuple):
    dtype: DType | None = None  # --input-dtype
    shape: Shape | None = None  # --shape
    follow_external: bool = False
    spool_folder: Path | None = None  # beside the output where there is one
    dtype_caveat: str = ""  # follows any advice to give --input-dtype
    needs_tensors: bool = True  # whether to refuse a file that has only `others`
    word_bits: int | None = None  # --word-bits
    # What the run expects, for text that does not say: the first type that holds it, and a shape.
    likely_types: tuple[DType, ...] = ()
    likely_shape: Shape | None = None


class Opaque(NamedTuple):
    """Data that qtool cannot read as numbers. Two are equal if both of their fields are."""

    description: str  # its type and shape, for people to read: "C64 [2, 3]"
    pieces: Iterable[bytes]  # its bytes, in pieces of any size, read as they are asked for


class Vendor(NamedTuple):
    """What models/vendors found in an input that another program quantized."""

    method: str | None  # its `quant_method`; None if no config states one
    stored: Mapping[str, Entry[Reader]]  # the tensors as the files hold them
    weight_of: Mapping[str, str]  # for those that are a part of a weight, its name in `entries`
    unread: str | None = None  # why `entries` has the stored tensors, and no weights


class Input:
    """An open file or folder. Its headers are checked; its data is read on demand."""

    label: str  # what the user typed, for messages
    path: Path | None  # None for standard input
    suffix: str  # its format's usual suffix, or "" for a folder
    container: bool  # whether it names its tensors; false too when `FILE:NAME` picked one
    # Tensors of a type in the table, in file order, without the arrays that are their parameters.
    entries: dict[str, Entry[Reader]]
    # What else has a name here, and why it is no tensor: "complex data", "text".
    others: Mapping[str, str] = {}
    # Tensors that are left alone unless the user names them exactly, each with the reason.
    reserved: Mapping[str, str] = {}
    unscalable: Mapping[str, str] = {}  # the same, for quantize only
    # Further names of tensors (HDF5 links), each with the name that its tensor has in `entries`.
    aliases: Mapping[str, str] = {}
    # Why a name cannot be read or carried over. Each stops a run, unless another tensor is picked.
    refusals: Mapping[str, str] = {}
    # The device and inode of each file that is read, to know it under any name.
    identities: frozenset[tuple[int, int]] = frozenset()
    # The names that `FILE:NAME` passed over.
    unpicked: Sequence[str] = ()
    vendor: Vendor | None = None
    untyped: bool = False  # whether it holds plain numbers, whose type says nothing
    word_bits: int | None = None  # of a file of hex words: the width at which they are read

    def paths(self) -> list[str]:
        """Return the files or the folder that it is read from."""
        return [str(self.path)] if self.path else []

    def pick(self, name: str) -> None:
        """Narrow this input to one tensor, as `FILE:NAME` does."""
        if not self.container:
            raise InputError(f"{self.label} holds one unnamed tensor: leave out {':' + name!r}")
        if name in self.refusals:
            raise InputError(self.refusals[name])
        if name in self.others:
            raise InputError(f"{self.label}: {name!r} is {self.others[name]}, not real numbers")
        entry = self.entries.get(self.aliases.get(name, name))
        if entry is None:
            near = [other for other in self.entries if name in other] or self.entries
            raise InputError(f"{self.label} has no tensor {name!r}: it has {listed(near)}")
        beside = [*self.entries, *self.others, *self.refusals]
        self.unpicked = [other for other in beside if other != entry.name]
        self.entries = {name: Entry(name, entry.values, entry.granularity, entry.parameters)}
        self.container = False
        self.others = self.aliases = self.refusals = {}

    def opaque(self, name: str) -> Opaque:
        """Return the description and the bytes of something in `others`."""
        raise NotImplementedError

    def described_keys(self) -> dict[str, dict[str, Any]]:
        """Describe each of the file's keys: its `type`, `value`, and an array's `length`."""
        return {}

    def described_model(self) -> dict[str, Any] | None:
        """Return the `inputs`, `outputs` and `operators` of a file that holds a graph."""
        return None

    def cautions(self, results: Sequence[Entry[Header]]) -> list[str]:
        """Warn of what this file's own program would make of these results, or raise InputError.

        It is asked only if the output has this input's format. A tensor that is copied unchanged
        has the very `values` that it has in `entries`.
        """
        return []

    def missing_from(self, suffix: str) -> list[str]:
        """List what the input holds beside tensors that has no place in a `suffix` file."""
        return [] if suffix == self.suffix else list(map(repr, [*self.others, *self.aliases]))

    def read_file(self, name: str) -> bytes | None:
        """Return a checkpoint folder's file of that name, such as config.json, if there is one."""
        return None

    def spool(self) -> None:
        """Replace sequential readers in `entries` by ones that can be read again."""

    def finish(self) -> None:
        """Refuse an input that has changed, or that ends wrongly. Call it after the last read."""

    def close(self) -> None:
        """Release files and spools."""


class FileInput(Input):
    """An input that is one file."""

    def __init__(self, file: InputFile, suffix: str, container: bool) -> None:
        self.input_file = file
        self.label = file.label
        self.path = file.path
        self.identities = frozenset([file.identity])
        self.suffix = suffix
        self.container = container

    def spool(self) -> None:
        self.input_file.spool()
        for entry in self.entries.values():
            entry.values.sequential = False

    def finish(self) -> None:
        self.input_file.drain()
        self.input_file.check_unchanged()

    def close(self) -> None:
        self.input_file.close()


class Output(NamedTuple):
    """Everything about an output that is known before its first byte."""

    target: str  # a path, or "-"
    entries: list[Entry[Header]]
    # Where the tensors come from. What it holds beside its `entries` (metadata, attributes, links,
    # `others`, a folder's other files) is carried over, unless `FILE:NAME` picked one tensor.
    source: Input | None = None
    inputs: tuple[Input, ...] = ()  # all that the run reads: replacing one needs `force`
    force: bool = False
    bare: bool = False
    # For a folder: the source entry whose shard a new name joins, and files to write in place of
    # the source's.
    origins: Mapping[str, str] = {}
    files: Mapping[str, bytes] = {}
    outdated: Sequence[str] = ()  # files of the source that would be untrue of the output
    metadata: Mapping[str, str] = {}  # keys to set, with their values as --metadata takes them
    word_bits: int | None = None  # --word-bits
    split_bytes: int | None = None  # --split-size
    notes: Mapping[str, str] = {}  # what text files say of a tensor in a comment, by its name
    placement: Any = None  # what the format's `check` worked out, if its `write` needs that again

    def notes_on(self, name: str) -> list[str]:
        return self.notes.get(name, "").splitlines()

    @property
    def carried(self) -> Input | None:
        """The source, if what it holds beside its tensors is to be carried over."""
        return self.source if self.source and self.source.container else None

    def open(self, size: int, in_order: int = 0) -> AbstractContextManager[File]:
        """Open the target as one file of `size` bytes. See `open_sink` for `in_order`."""
        # A pipe's header may claim any size, so no disk space is reserved on its word.
        entries = self.source.entries.values() if self.source else ()
        certain = not any(entry.values.sequential for entry in entries)
        return open_sink(self.target, size, in_order, allocate=certain)


class Format(Protocol):
    """What the module of a file format offers."""

    def read(self, file: InputFile, options: ReadOptions) -> Input:
        """Check the headers, and read no data."""

    def check(self, output: Output) -> object:
        """Refuse what this format cannot hold. `write` finds the result in `output.placement`."""

    def write(self, output: Output) -> AbstractContextManager[Writers]:
        """Give a writer for each entry. A clean exit commits; any other leaves nothing."""


def listed(names: Iterable[str], most: int = 8, show: Callable[[str], str] = repr) -> str:
    """Join a few names for a message, quoted so that they stay text, and count the rest."""
    rest = iter(names)
    shown = ", ".join(map(show, islice(rest, most))) or "none"
    more = sum(1 for _ in rest)
    return f"{shown} and {more:,} more" if more else shown
