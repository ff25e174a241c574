"""Raw `.bin` and `.raw` files: values in C order, little-endian, and nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from qtool.arrays import Entry
from qtool.errors import InputError
from qtool.formats import limits
from qtool.formats.base import LONE_NAME, FileInput, Input, Output, ReadOptions, Writers
from qtool.storage.disk import Region
from qtool.storage.input_file import InputFile
from qtool.storage.sink import Pipe


class _RawInput(FileInput):
    def spool(self) -> None:
        super().spool()
        self.finish()

    def finish(self) -> None:
        super().finish()
        values, found = self.entries[LONE_NAME].values, self.input_file.drain()
        if found != values.nbytes:
            raise InputError(
                f"{self.label} has {found:,} bytes, and {values.dtype} {values.shape} takes "
                f"{values.nbytes:,}: check --input-dtype and --shape"
            )


def read(file: InputFile, options: ReadOptions) -> Input:
    if options.dtype is None:
        raise InputError(
            f"{file.label} does not say what it holds: for raw values, give --input-dtype and "
            f"--shape{options.dtype_caveat}"
        )
    shape = options.shape
    if shape is None:
        file.spool()
        shape = (options.dtype.count(file.size),)
    options.dtype.check_rows(shape)
    values = Region(options.dtype, limits.checked_shape(shape, "--shape"), file, 0)
    values.sequential = file.piped
    opened = _RawInput(file, ".bin", container=False)
    opened.entries = {LONE_NAME: Entry(LONE_NAME, values)}
    if not file.piped:
        opened.finish()
    return opened


def check(output: Output) -> None:
    """Accept the output, since any one tensor fits."""


def size(output: Output) -> int:
    return output.entries[0].values.nbytes


@contextmanager
def write(output: Output) -> Iterator[Writers]:
    (entry,) = output.entries
    with output.open(entry.values.nbytes, in_order=entry.values.nbytes) as file:
        values = Region(entry.values.dtype, entry.values.shape, file, 0)
        values.sequential = isinstance(file, Pipe)
        yield {entry.name: Entry(entry.name, values)}
