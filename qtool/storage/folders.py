"""A folder that appears whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qtool import system
from qtool.storage.disk import blaming
from qtool.storage.sink import temporary_name


@contextmanager
def whole_folder(target: str) -> Iterator[str]:
    """Give an empty folder to fill. On a clean exit, it becomes `target`."""
    final = os.path.realpath(target)
    path = temporary_name(final)
    try:
        with blaming(target):
            os.mkdir(path)
        yield path
        with blaming(target):
            _commit(path, final)
    finally:
        shutil.rmtree(path, ignore_errors=True)  # a failed output, or the one that was replaced


def files_below(folder: str) -> list[str]:
    """Return every file and link below a folder, by relative path."""
    paths = (path for path in Path(folder).rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _commit(path: str, final: str) -> None:
    """Move the new folder into place. An earlier one ends up at `path`."""
    if not (os.path.exists(final) and os.listdir(final)):
        with suppress(FileNotFoundError):
            os.rmdir(final)
        os.rename(path, final)
        return
    for name in files_below(path):
        system.sync(os.path.join(path, name))
    system.sync(path)
    if system.swap_folders(path, final):
        return
    aside = temporary_name(final)
    try:
        os.rename(final, aside)
        os.rename(path, final)
    finally:
        if os.path.exists(aside):
            os.rename(aside, path if os.path.exists(final) else final)
