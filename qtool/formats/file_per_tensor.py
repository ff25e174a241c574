"""Writes a folder with one file for each tensor, for a target such as `golden/{name}.hex`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager

from qtool.arrays import copy
from qtool.errors import InputError
from qtool.formats import record, table
from qtool.formats.base import Output, Writers
from qtool.formats.folder_output import check_replaceable, marker
from qtool.formats.foreign import suffix_of
from qtool.formats.text.c_header import Scope
from qtool.storage.disk import Region, Spool
from qtool.storage.folders import whole_folder
from qtool.storage.sink import check_writable, spool_folder


def check(output: Output) -> dict[str, Output]:
    """Return the output of each file by its name."""
    folder, pattern = os.path.split(output.target)
    if not folder:
        raise InputError(f"{pattern} needs a folder of its own: give -o FOLDER/{pattern}")
    check_writable(folder, folder=True)
    check_replaceable(output._replace(target=folder))
    row = table.BY_SUFFIX[suffix_of(pattern)]
    files: dict[str, Output] = {}
    owners: dict[str, str] = {}  # in lower case, as some file systems ignore the case
    scope = Scope(os.path.basename(os.path.abspath(folder)), set())
    for entry in output.entries:
        name = pattern.replace(table.NAME, re.sub(r"(?a)^\.|[^\w.-]", "_", entry.name))
        if (other := owners.setdefault(name.lower(), entry.name)) != entry.name:
            raise InputError(f"{other!r} and {entry.name!r} would both be {name}: leave one out")
        one = output._replace(target=os.path.join(folder, name), entries=[entry], source=None)
        placement = row.module.check(one)
        files[name] = one._replace(placement=scope if row is table.C_HEADER else placement)
    return files


@contextmanager
def write(output: Output) -> Iterator[Writers]:
    """Write the files. The tensors wait in one spool file, so only one is open at a time."""
    folder, module = (
        os.path.dirname(output.target),
        table.BY_SUFFIX[suffix_of(output.target)].module,
    )
    with whole_folder(folder) as path, closing(Spool(spool_folder(folder), folder)) as spool:
        stored = {
            entry.name: record.rebuilt(
                entry, lambda _, part: Region(part.dtype, part.shape, *spool.reserve(part.nbytes))
            )
            for entry in output.entries
        }
        yield dict(stored)
        for name, one in output.placement.items():
            entry = stored[one.entries[0].name]
            with module.write(one._replace(target=os.path.join(path, name))) as writers:
                copy(entry.values, writers[entry.name].values)
                for role, part in entry.parameters.items():
                    copy(part, writers[entry.name].parameters.get(role))
        for name, text in marker(output.placement).items():
            with open(os.path.join(path, name), "xb") as file:
                file.write(text)
        check_replaceable(output._replace(target=folder))  # again: the run may have taken long
