"""Writing a checkpoint folder: its shards, their index, and copies of its other files."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from qtool.arrays import Entry, Header
from qtool.errors import InputError
from qtool.formats import limits, record
from qtool.formats.base import Output, Writers, listed
from qtool.formats.folder import WEIGHTS, FolderInput
from qtool.formats.folder_files import MARKER
from qtool.formats.safetensors import Placement, single_placement
from qtool.storage.disk import File, blaming, descriptor_share, identity
from qtool.storage.folders import files_below, whole_folder
from qtool.storage.input_file import InputFile
from qtool.storage.sink import new_file


def check(output: Output) -> dict[str, Placement]:
    shards = _placements(output)
    check_replaceable(output)
    return shards


@contextmanager
def write(output: Output) -> Iterator[Writers]:
    with whole_folder(output.target) as path:
        with ExitStack() as files:
            yield _begin(output, path, files)
        check_replaceable(output)  # again: the run may have taken long


def _placements(output: Output) -> dict[str, Placement]:
    """Lay out the shards: a tensor stays in its own, and a new one joins its origin."""
    source = output.carried
    if not isinstance(source, FolderInput):
        return {WEIGHTS: single_placement(output)}
    groups: dict[str, list[Entry[Header]]] = {shard: [] for shard in source.shards}
    for entry in output.entries:
        origin = output.origins.get(entry.name, entry.name)
        groups[source.shard_of.get(origin) or next(iter(groups))].append(entry)
    shards = {
        shard: Placement(
            groups[shard], contents.foreign, {**contents.metadata, **output.metadata}, output.target
        )
        for shard, contents in source.shards.items()
    }
    if len(shards) > 1:
        record.check_names([name for part in shards.values() for name in part.names], output.target)
    return shards


def size(output: Output) -> int:
    texts, copies = _other_files(output)
    sizes = [shard.size for shard in output.placement.values()]
    return sum([*sizes, *map(len, texts.values()), *map(os.path.getsize, copies.values())])


def _other_files(output: Output) -> tuple[dict[str, bytes], dict[str, Path]]:
    """Return the files that are written beside the shards, and those that are copied."""
    source, shards = output.carried, output.placement
    texts, copies = dict(output.files), {}
    if isinstance(source, FolderInput):
        replaced = {*texts, *output.outdated}
        copies = {name: source.path / name for name in source.files if name not in replaced}
        if source.index_name:
            texts[source.index_name] = _index(source.index, shards)
    texts |= marker([*shards, *texts, *copies])
    return texts, copies


def _begin(output: Output, path: str, files: ExitStack) -> Writers:
    shards = output.placement
    texts, copies = _other_files(output)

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
        with create(name) as file, closing(InputFile(str(original), None)) as copied:
            file.copy(0, copied, 0, copied.size)
            copied.check_unchanged()
    writers: Writers = {}
    for number, (name, shard) in enumerate(shards.items()):
        file = files.enter_context(create(name, shard.size))
        if number >= descriptor_share():
            file.release()
        writers |= shard.begin(file)
    return writers


def marker(files: Iterable[str]) -> dict[str, bytes]:
    """Return the file that lists what qtool wrote into a folder, by its name."""
    return {MARKER: _json({record.KEY: record.VERSION, "files": sorted(files)})}


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _index(original: dict[str, object], shards: dict[str, Placement]) -> bytes:
    metadata = original.get("metadata")
    total = {"total_size": sum(shard.data_bytes for shard in shards.values())}
    places = sorted((name, file) for file, shard in shards.items() for name in shard.names)
    metadata = (metadata if isinstance(metadata, dict) else {}) | total
    return _json(original | {"metadata": metadata, "weight_map": dict(places)})


def check_replaceable(output: Output) -> None:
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
    if added := [name for name in files_below(target) if name not in ours]:
        raise InputError(
            f"{target} also holds {listed(added)}, which qtool did not write: move that away, or "
            "choose another output with -o"
        )
    if not output.force:
        raise InputError(f"{target} is an earlier output: replace it with --force, or use -o")
