"""A folder that appears whole or not at all."""

from __future__ import annotations

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qtool.storage.disk import blaming
from qtool.storage.sink import sync, temporary_name

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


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
    return sorted(str(path.relative_to(folder)) for path in paths)


def _commit(path: str, final: str) -> None:
    """Move the new folder into place. An earlier one ends up at `path`."""
    if not (os.path.exists(final) and os.listdir(final)):
        os.rename(path, final)
        return
    for name in files_below(path):
        sync(os.path.join(path, name))
    sync(path)
    # Linux swaps two folders in one step, on most file systems. Elsewhere it takes three.
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    names = (_AT_FDCWD, os.fsencode(path), _AT_FDCWD, os.fsencode(final))
    if swap and swap(*names, _RENAME_EXCHANGE) == 0:
        return
    aside = temporary_name(final)
    try:
        os.rename(final, aside)
        os.rename(path, final)
    finally:
        if os.path.exists(aside):
            os.rename(aside, path if os.path.exists(final) else final)
