"""Finds the tensor of a model that each dump belongs to."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from qtool.arrays import Header, Reader
from qtool.checks.dump import open_dump
from qtool.errors import InputError
from qtool.formats import is_container
from qtool.formats.base import listed
from qtool.graph.model import Graph, Value
from qtool.graph.trace import traced_shape
from qtool.run.files import Files

# An index comes first, or after a word: 3.hex, 003_add, layer3_out.
_INDEX = re.compile(r"(?:(?:layer|op|node|out|output|dump|l)_?)*(\d+)(?:_|$)")
# These are a layer's other tensors, as `--keep` or a test bench writes them.
_NO_OUTPUT = {"acc", "accumulators", "bias", "in", "input", "multiplier", "offset", "scale"}
_NO_OUTPUT |= {"shift", "weight", "weights"}


class Dump(NamedTuple):
    label: str
    values: Reader
    wrong_size: str | None = None


class Dumps:
    """`found` has them by the model's tensor, and `unmatched` names the rest."""

    def __init__(self, files: Files, spec: str, model: Graph, examples: int) -> None:
        if not spec:
            raise InputError("--expect is empty: name a file or a folder")
        self.files, self.model, self.examples = files, model, examples
        self.found: dict[Value, Dump] = {}
        self.unmatched: list[str] = []
        self._by_index = {layer.index: layer.outputs[0] for layer in model.layers if layer.outputs}
        outputs = [value for layer in model.layers for value in layer.outputs]
        # A file's name cannot have all of a tensor's characters, so punctuation does not count.
        plain = [_plain(value.name) for value in outputs]
        self._by_name = {n: v for n, v in zip(plain, outputs, strict=True) if plain.count(n) == 1}
        self._by_name |= {value.name: value for value in outputs}
        self._by_name |= {layer.name: layer.outputs[0] for layer in model.layers if layer.outputs}
        if os.path.isdir(spec):
            for path in _files_in(Path(spec)):
                name = os.path.splitext(path.relative_to(spec))[0]
                self._add_file(str(path), self._tensor(name))
        elif not os.path.exists(spec) and spec != "-" and ":" in spec:  # FILE:NAME
            self._add_file(spec, self._tensor(spec.partition(":")[2]) or self._output(spec))
        else:
            named = self._by_name.get(_plain(Path(spec).stem))
            self._add_file(
                spec, named or (None if _holds_several(spec) else self._output(spec)), True
            )
        if not self.found:
            raise InputError(
                f"{spec} has no dump of a layer, only {listed(self.unmatched)}: start each name "
                f"with its layer's index, as in {model.layers[-1].name}"
            )

    def _tensor(self, name: str) -> Value | None:
        plain = _plain(name)
        if value := self._by_name.get(name) or self._by_name.get(plain):
            return value
        index = _INDEX.match(plain)
        if index and not _NO_OUTPUT & set(plain.split("_")):
            return self._by_index.get(int(index[1]))
        return None

    def _output(self, spec: str) -> Value:
        if len(self.model.outputs) != 1:
            raise InputError(
                f"the model has {len(self.model.outputs)} outputs, and {spec} could be any of "
                "them: name it after its layer, or give a folder of dumps"
            )
        return self.model.outputs[0]

    def _add_file(self, spec: str, value: Value | None, alone: bool = False) -> None:
        """`value` is the tensor that its name stands for. A container may name its own."""
        if value is None and not _holds_several(spec):
            self.unmatched.append(spec)
            return
        if value:
            like = Header(value.dtype, traced_shape(value, self.examples))
            source, wrong_size = open_dump(self.files, spec, like)
        else:
            source, wrong_size = self.files.open(spec), None
        source.spool()
        self.unmatched += [f"{spec}:{name}" for name in source.others]
        for name, entry in source.entries.items():
            own = self._tensor(name) if source.container else None
            if len(source.entries) == 1:
                own = own or value or (self._output(spec) if alone else None)
            label = f"{spec}:{name}" if source.container else spec
            if own is None:
                self.unmatched.append(label)
            elif own in self.found:
                raise InputError(
                    f"{self.found[own].label} and {label} are both dumps of {own.name!r}: keep one"
                )
            else:
                self.found[own] = Dump(label, entry.values, wrong_size)


def _holds_several(spec: str) -> bool:
    return spec != "-" and is_container(spec, None)


def _plain(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.lower()))


def _files_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if not (hidden or path.is_dir()):
            yield path
