"""A checkpoint folder: safetensors shards, their index, and the files that describe the model."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from qtool.errors import InputError
from qtool.formats import foreign, limits
from qtool.formats.base import listed
from qtool.formats.folder_files import OtherFiles
from qtool.formats.foreign import suffix_of
from qtool.formats.safetensors import Contents, SafetensorsInput
from qtool.storage.disk import descriptor_share, identity
from qtool.storage.input_file import InputFile

SUFFIX = ".safetensors"
WEIGHTS = "model" + SUFFIX
INDEX_SUFFIX = ".index.json"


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
                file = InputFile(os.path.join(name, shard), None)
                opened.callback(file.close)
                foreign.refuse_lfs_pointer(file)
                self.shards[shard] = SafetensorsInput(file)
                if len(self.shards) > descriptor_share():
                    file.release()
                if missing := promised.difference(self.shards[shard].names):
                    raise InputError(
                        f"{file.label} lacks {listed(sorted(missing))}, which its index "
                        "promises: copy the checkpoint again"
                    )
            self._merge()
            others = OtherFiles(self.path, name, self.shards)
            self.files, self._left = others.needed, others.left
            self.identities = frozenset(identity(os.stat(path)) for path in self.paths())
            self._opened = opened.pop_all()

    def paths(self) -> list[str]:
        read = [".", *self.shards, *self.files, *filter(None, [self.index_name])]
        return [str(self.path / part) for part in read]

    def read_file(self, name: str) -> bytes | None:
        path = self.path / name
        if not path.is_file():
            return None
        limits.at_most(path.stat().st_size, limits.JSON_BYTES, "bytes", str(path))
        return path.read_bytes()

    def missing_from(self, suffix: str) -> list[str]:
        files = [*self._left, *(self.files if suffix else ())]
        return super().missing_from(suffix) + list(map(repr, files))

    def finish(self) -> None:
        for shard in self.shards.values():
            shard.finish()

    def close(self) -> None:
        self._opened.close()

    def _shard_names(self) -> dict[str, set[str]]:
        """Return each shard, with the tensors that the index says it has."""
        names = sorted(name for name in os.listdir(self.path) if not name.startswith("."))
        indexes = [name for name in names if name.endswith(SUFFIX + INDEX_SUFFIX)]
        if WEIGHTS in names and not self._is_one_of_several():  # it wins, as in transformers
            return {WEIGHTS: set()}
        if WEIGHTS + INDEX_SUFFIX in indexes:
            return self._read_index(WEIGHTS + INDEX_SUFFIX)
        if len(indexes) == 1:
            return self._read_index(indexes[0])
        shards = [name for name in names if suffix_of(name) == SUFFIX]
        for shard in shards:
            if numbered := re.fullmatch(r"(.*-)(\d+)(-of-(\d{1,6})\.safetensors)", shard):
                before, number, after, total = numbered.groups()
                for i in range(1, int(total) + 1):
                    self._require(f"{before}{i:0{len(number)}}{after}")
        if shards:
            return {shard: set() for shard in shards}
        for name in names:
            if suffix_of(name) in foreign.PICKLE.suffixes.split() or name.startswith(
                "pytorch_model"
            ):
                raise foreign.PICKLE.error(os.path.join(self.label, name))
        raise InputError(f"{self.label} is a folder without {SUFFIX} files: name a file in it")

    def _is_one_of_several(self) -> bool:
        """Say whether an index names model.safetensors and other shards.

        If not, it is out of date.
        """
        with suppress(InputError):
            index = limits.json_object(self.read_file(WEIGHTS + INDEX_SUFFIX) or b"", self.label)
            if isinstance(places := index.get("weight_map"), dict):
                return {WEIGHTS} < set(map(str, places.values()))
        return False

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
            if not plain or suffix_of(shard) != SUFFIX:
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
