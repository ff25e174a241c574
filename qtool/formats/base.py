"""What a file format provides: an `Input` to read, and a context in which to write."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from qtool.arrays import Entry, Header, Reader
from qtool.dtypes import DType, Shape

LONE_NAME = "data"  # the name of the one tensor of a file that names none


class ReadOptions(NamedTuple):
    dtype: DType | None = None  # --input-dtype
    shape: Shape | None = None  # --shape
    follow_external: bool = False
    spool_folder: Path | None = None  # beside the output where there is one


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
    # What the user should hear before these tensors become codes, if anything.
    codes_warning: str | None = None

    def spool(self) -> None:
        """Replace sequential readers in `entries` by ones that can be read again."""

    def finish(self) -> None:
        """Make the checks that a stream allows only once it has been read to its end."""

    def close(self) -> None:
        """Release files and spools."""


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
