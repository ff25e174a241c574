"""Writing a checkpoint folder, which appears whole or not at all."""

from __future__ import annotations

import ctypes
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from qtool.arrays import Entry, Header
from qtool.errors import InputError
from qtool.formats import limits, record
from qtool.formats.base import Output, Writers, listed
from qtool.formats.folder import MARKER, WEIGHTS, FolderInput
from qtool.formats.safetensors import Contents, Layout
from qtool.storage.disk import PIECE, File, blaming, identity
from qtool.storage.sink import new_file, sync, temporary_name

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check(output: Output) -> None:
    _layouts(output)
    _check_replaceable(output)


@contextmanager
def write(output: Output) -> Iterator[Writers]:
    final = os.path.realpath(output.target)
    path = temporary_name(final)
    try:
        with blaming(output.target):
            os.mkdir(path)
        with ExitStack() as files:
            yield _begin(output, path, files)
        _check_replaceable(output)  # again: the run may have taken long
        with blaming(output.target):
            _commit(path, final)
    finally:
        shutil.rmtree(path, ignore_errors=True)  # a failed output, or the one that was replaced


def _layouts(output: Output) -> dict[str, Layout]:
    """Every tensor stays in its shard, and a new one joins that of its origin."""
    source = output.carried
    if not isinstance(source, FolderInput):
        kept = (source.foreign, source.metadata) if isinstance(source, Contents) else ({}, {})
        return {WEIGHTS: Layout(output.entries, *kept, output.target)}
    groups: dict[str, list[Entry[Header]]] = {shard: [] for shard in source.shards}
    for entry in output.entries:
        origin = output.origins.get(entry.name, entry.name)
        groups[source.shard_of.get(origin) or next(iter(groups))].append(entry)
    layouts = {
        shard: Layout(groups[shard], contents.foreign, contents.metadata, output.target)
        for shard, contents in source.shards.items()
    }
    record.check_names((name for part in layouts.values() for name in part.names), output.target)
    return layouts


def _begin(output: Output, path: str, files: ExitStack) -> Writers:
    source, layouts = output.carried, _layouts(output)
    texts, copies = dict(output.files), {}
    if isinstance(source, FolderInput):
        copies = {name: source.path / name for name in source.files if name not in texts}
        if source.index_name:
            texts[source.index_name] = _index(source.index, layouts)
    texts[MARKER] = _json(
        {record.KEY: record.VERSION, "files": sorted([*layouts, *texts, *copies])}
    )

    @contextmanager
    def create(name: str, size: int = 0) -> Iterator[File]:
        label, place = os.path.join(output.target, name), Path(path, name)
        with blaming(label):
            place.parent.mkdir(parents=True, exist_ok=True)
        with new_file(str(place), label, size) as file:
            yield file

    for name, text in texts.items():
        with create(name) as file:
            file.write(0, text)
    for name, original in copies.items():
        with create(name) as file, original.open("rb") as stream:
            while piece := stream.read(PIECE):
                file.write(stream.tell() - len(piece), piece)
    writers: Writers = {}
    for name, layout in layouts.items():
        writers |= layout.begin(files.enter_context(create(name, layout.size)))
    return writers


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _index(original: dict[str, object], layouts: dict[str, Layout]) -> bytes:
    metadata = original.get("metadata")
    total = {"total_size": sum(layout.data_bytes for layout in layouts.values())}
    places = sorted((name, shard) for shard, layout in layouts.items() for name in layout.names)
    metadata = (metadata if isinstance(metadata, dict) else {}) | total
    return _json(original | {"metadata": metadata, "weight_map": dict(places)})


def _contents(folder: str) -> list[str]:
    """Every file and link below a folder, by relative path."""
    paths = (path for path in Path(folder).rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(str(path.relative_to(folder)) for path in paths)


def _check_replaceable(output: Output) -> None:
    target = output.target
    if not os.path.exists(os.path.realpath(target)):
        return
    if identity(os.stat(target)) == identity(os.stat(".")):
        raise InputError(f"{target} is the current folder: name a new one with -o")
    if not os.listdir(target):
        return
    marker = Path(target, MARKER)
    if not marker.is_file():
        raise InputError(
            f"{target} has content that qtool did not write, so it is never replaced: choose "
            "another output with -o"
        )
    limits.at_most(marker.stat().st_size, limits.JSON_BYTES, "bytes", str(marker))
    written = limits.json_object(marker.read_bytes(), str(marker)).get("files")
    ours = {MARKER, *map(str, written if isinstance(written, list) else [])}
    if added := [name for name in _contents(target) if name not in ours]:
        raise InputError(
            f"{target} also holds {listed(added)}, which qtool did not write: move that away, or "
            "choose another output with -o"
        )
    if not output.force:
        raise InputError(f"{target} is an earlier output: replace it with --force, or use -o")


def _commit(path: str, final: str) -> None:
    """Move the new folder into place. An earlier one ends up at `path`."""
    if not (os.path.exists(final) and os.listdir(final)):
        os.rename(path, final)
        return
    for name in _contents(path):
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
