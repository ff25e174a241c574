"""A GGUF model as an input: one file, or all the files of a split model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from qtool.arrays import Entry
from qtool.errors import InputError
from qtool.formats import limits
from qtool.formats.base import FileInput, Input, ReadOptions, listed
from qtool.formats.foreign import refuse_lfs_pointer
from qtool.formats.gguf.header import FileHeader, Stored, read_header
from qtool.formats.gguf.keys import SPLIT_KEYS, whole_number
from qtool.storage.disk import Region, descriptor_share
from qtool.storage.input_file import InputFile

SUFFIX = ".gguf"


class GgufInput(FileInput):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file, SUFFIX, container=True)
        with ExitStack() as opened:
            self.parts = list(_parts(read_header(file), opened))
            self.tensors = self._merged()  # all of them, whatever `pick` does
            self._opened = opened.pop_all()
        self.identities = frozenset(part.file.identity for part in self.parts)
        self.keys = {k: key for k, key in self.parts[0].keys.items() if k not in SPLIT_KEYS}
        self.entries = {
            name: Entry(name, Region(tensor.dtype, tensor.shape, tensor.file, tensor.offset))
            for name, tensor in self.tensors.items()
        }

    def paths(self) -> list[str]:
        return [str(part.file.path) for part in self.parts if part.file.path]

    def described_keys(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"type": key.kind, "length": key.length, "value": key.value}
            for name, key in self.keys.items()
        }

    def missing_from(self, suffix: str) -> list[str]:
        missing = super().missing_from(suffix)
        if self.keys and suffix != SUFFIX:
            missing.insert(0, f"the keys ({listed(self.keys, 2)})")
        return missing + [
            f"{part.extra_bytes:,} bytes after the last tensor of {part.file.label}"
            for part in self.parts
            if part.extra_bytes
        ]

    def finish(self) -> None:
        for part in self.parts:
            part.file.check_unchanged()

    def close(self) -> None:
        self._opened.close()
        super().close()

    def _merged(self) -> dict[str, Stored]:
        tensors: dict[str, Stored] = {}
        for part in self.parts:
            for tensor in part.tensors:
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise InputError(
                        f"{part.file.label} is damaged: two tensors are named {tensor.name!r:.80}"
                    )
            limits.at_most(len(tensors), limits.TENSORS, "tensors", self.label)
        promised = whole_number(self.parts[0].keys, "split.tensors.count", len(tensors))
        if len(self.parts) > 1 and promised != len(tensors):
            raise InputError(
                f"{self.label}: its {len(self.parts)} files hold {len(tensors):,} tensors, and "
                f"should hold {promised:,}: copy or download them again"
            )
        return tensors


def read(file: InputFile, options: ReadOptions) -> Input:
    return GgufInput(file)


def part_name(path: str, index: int, count: int) -> str:
    """Return llama.cpp's name for one file of the model that `path` would hold whole."""
    stem, suffix = os.path.splitext(path)
    return f"{stem}-{index + 1:05}-of-{count:05}{suffix}"


def _parts(named: FileHeader, opened: ExitStack) -> Iterator[FileHeader]:
    """Yield the headers of all files of the model, in order. Any one of them names the model."""
    label = named.file.label
    count, own = whole_number(named.keys, "split.count"), whole_number(named.keys, "split.no")
    if count <= 1:
        yield named
        return
    stem = re.fullmatch(rf"(?is)(.*)-{own + 1:05}-of-{count:05}(\.gguf)", label)
    if not stem or not 0 <= own < count:
        raise InputError(
            f"{label} is part {own + 1} of a model in {count} files. To find the others, qtool "
            f"needs a name that ends in -{own + 1:05}-of-{count:05}.gguf"
        )
    for index in range(count):
        if index == own:
            yield named
            continue
        path = part_name(stem[1] + stem[2], index, count)
        if not os.path.isfile(path):
            raise InputError(f"{label}: its part {path!r} is missing: copy or download it again")
        file = InputFile(path, None)
        opened.callback(file.close)
        refuse_lfs_pointer(file)
        part = read_header(file)
        wanted = (index, count, whole_number(named.keys, "split.tensors.count"))
        if tuple(whole_number(part.keys, name) for name in SPLIT_KEYS) != wanted:
            raise InputError(
                f"{path} is not part {index + 1} of {label}: copy or download it again"
            )
        if index >= descriptor_share():
            file.release()
        yield part
