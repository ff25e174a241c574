"""Writes the file of `--save-stage`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from qtool import formats
from qtool.arrays import Entry, Reader, copy
from qtool.errors import InputError
from qtool.formats.base import Output
from qtool.plan.files import FilePlan
from qtool.plan.saved_stage import stage_output
from qtool.run.files import Files
from qtool.storage.side_file import check_side_file


def saving_stage(path: str, planned: FilePlan, files: Files) -> AbstractContextManager[None]:
    """Refuse at once a stage file that cannot be written, and write it on a clean exit."""
    if path in ("", "-"):
        raise InputError("--save-stage needs the name of a file")
    check_side_file(path, "--save-stage", [planned.output.target, *map(str, files.paths())])
    output = Output(path, [], inputs=tuple(files.inputs), word_bits=planned.output.word_bits)
    return saved(*stage_output(planned.plan.jobs, output))


@contextmanager
def saved(output: Output, entries: list[Entry[Reader]]) -> Iterator[None]:
    with formats.create_output(output) as writers:
        for entry in entries:
            copy(entry.values, writers[entry.name].values)
        yield
