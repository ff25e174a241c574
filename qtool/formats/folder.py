"""A checkpoint folder: safetensors shards, their index, and the files that describe the model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from qtool.errors import InputError
from qtool.formats import limits, table
from qtool.formats.base import listed
from qtool.formats.safetensors import Contents, SafetensorsInput
from qtool.storage.disk import identity
from qtool.storage.input_file import InputFile

SUFFIX = ".safetensors"
WEIGHTS = "model" + SUFFIX
INDEX_SUFFIX = ".index.json"
MARKER = ".qtool"  # lists the files of a folder that qtool wrote
# Copies of the weights, which would be stale beside the converted ones.
_OTHER_WEIGHTS = (*table.FOREIGN_SUFFIXES, *table.BY_SUFFIX.keys() - {".npy", ".raw"})
_OTHER_FOLDERS = ("onnx", "openvino", "coreml", "original")


class FolderInput(Contents):
    def __init__(self, name: str) -> None:
        self.label = name
        self.path: Path = Path(name)
        self.suffix = ""
        self.container = True
        self.shards: dict[str, SafetensorsInput] = {}
        self.index_name: str | None = None
        self.index: dict[str, object] = {}
        with ExitStack() as opened:
            for shard, promised in self._shard_names().items():
                source = InputFile(os.path.join(name, shard), None)
                opened.callback(source.close)
                table.refuse_lfs_pointer(source)
                self.shards[shard] = SafetensorsInput(source)
                if missing := promised.difference(self.shards[shard].names):
                    raise InputError(
                        f"{source.label} lacks {listed(sorted(missing))}, which its index "
                        "promises: copy the checkpoint again"
                    )
            self._merge()
            self.files = list(self._files(""))  # those that are carried over, by relative path
            read = [*self.shards, *self.files, *filter(None, [self.index_name])]
            self.identities = frozenset(identity((self.path / file).stat()) for file in read)
            self._opened = opened.pop_all()

    def read_file(self, name: str) -> bytes | None:
        path = self.path / name
        if not path.is_file():
            return None
        limits.at_most(path.stat().st_size, limits.JSON_BYTES, "bytes", str(path))
        return path.read_bytes()

    def close(self) -> None:
        self._opened.close()

    def _shard_names(self) -> dict[str, set[str]]:
        """Each shard, with the tensors that the index says it has."""
        names = sorted(name for name in os.listdir(self.path) if not name.startswith("."))
        indexes = [name for name in names if name.endswith(SUFFIX + INDEX_SUFFIX)]
        if WEIGHTS in names:  # it wins over an index, as in transformers
            return {WEIGHTS: set()}
        if WEIGHTS + INDEX_SUFFIX in indexes:
            return self._read_index(WEIGHTS + INDEX_SUFFIX)
        if len(indexes) == 1:
            return self._read_index(indexes[0])
        shards = [name for name in names if table.suffix_of(name) == SUFFIX]
        for shard in shards:
            if numbered := re.fullmatch(r"(.*-)(\d+)(-of-(\d{1,6})\.safetensors)", shard):
                before, number, after, total = numbered.groups()
                for i in range(1, int(total) + 1):
                    self._require(f"{before}{i:0{len(number)}}{after}")
        if shards:
            return {shard: set() for shard in shards}
        for name in names:
            if table.suffix_of(name) in table.PICKLE_SUFFIXES or name.startswith("pytorch_model"):
                raise table.pickle_refusal(os.path.join(self.label, name))
        raise InputError(f"{self.label} is a folder without {SUFFIX} files: name a file in it")

    def _read_index(self, name: str) -> dict[str, set[str]]:
        where = os.path.join(self.label, name)
        self.index_name = name
        self.index = limits.json_object(self.read_file(name) or b"", where)
        places = self.index.get("weight_map")
        if not isinstance(places, dict) or not places:
            raise InputError(f"{where} is damaged: it has no weight_map")
        limits.at_most(len(places), limits.TENSORS, "tensors", where)
        shards: dict[str, set[str]] = {}
        for tensor, shard in places.items():
            plain = (
                isinstance(shard, str) and shard.isprintable() and not re.search(r"[/\\]", shard)
            )
            if not plain or table.suffix_of(shard) != SUFFIX:
                raise InputError(
                    f"{where} puts {tensor!r} in {shard!r:.120}: a shard must be the plain name "
                    f"of a {SUFFIX} file in this folder"
                )
            shards.setdefault(shard, set()).add(tensor)
        for shard in shards:
            self._require(shard)
        return dict(sorted(shards.items()))

    def _require(self, shard: str) -> None:
        if not os.path.isfile(self.path / shard):
            raise InputError(
                f"{self.label}: the shard {shard!r} is missing: copy or download it again"
            )

    def _merge(self) -> None:
        self.entries, self.foreign, self.metadata = {}, {}, {}
        others: dict[str, str] = {}
        self.shard_of: dict[str, str] = {}
        for shard, contents in self.shards.items():
            for name in contents.names:
                if self.shard_of.setdefault(name, shard) != shard:
                    raise InputError(
                        f"{self.label}: {name!r} is in both {self.shard_of[name]!r} and "
                        f"{shard!r}: name one of the files, or remove the other"
                    )
            self.entries |= contents.entries
            self.foreign |= contents.foreign
            self.metadata = contents.metadata | self.metadata
            others |= contents.others
        self.others = others
        limits.at_most(len(self.shard_of), limits.TENSORS, "tensors", self.label)

    def _files(self, inside: str) -> Iterator[str]:
        limits.at_most(inside.count("/"), limits.NESTING, "levels of folders", self.label)
        for item in sorted(os.scandir(self.path / inside), key=lambda item: item.name):
            name = inside + item.name
            suffix = table.suffix_of(item.name.removesuffix(INDEX_SUFFIX))
            if item.name.startswith("."):
                continue
            if item.is_dir():
                ours = os.path.exists(os.path.join(item.path, MARKER))
                another = ours or name in _OTHER_FOLDERS or name.startswith("checkpoint-")
                if not (another or item.is_symlink()):
                    yield from self._files(name + "/")
            # Safetensors in a subfolder are further parts of the model, not copies of it.
            elif suffix not in _OTHER_WEIGHTS or (inside and suffix == SUFFIX):
                if item.is_file():
                    yield name
                elif not os.path.exists(item.path):
                    raise InputError(
                        f"{self.label}: {name!r} is a link to nothing: copy or download it again"
                    )
