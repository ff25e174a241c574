"""A GGUF output as llama-quantize writes it: its order of tensors, and the keys that it sets."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from qtool.arrays import Entry, Header
from qtool.formats.base import Output, listed
from qtool.formats.gguf import GgufInput
from qtool.formats.statistics import StatisticsFile
from qtool.models.targets.llama_cpp.mixes import FILE_TYPES, fitting_type
from qtool.models.targets.llama_cpp.model import LlamaCppModel, file_order, trimmed
from qtool.plan.layout import Layout
from qtool.types.dtype import DType
from qtool.types.table import FLOAT32

# What ggml loads, unless it is built with other limits.
NAME_BYTES = 63
RANK = 4


class Intent(NamedTuple):
    """The mix that was asked for."""

    file_type: int
    types: Mapping[str, DType]  # before any fallback


class LlamaCpp(Layout):
    def __init__(
        self, model: LlamaCppModel, intent: Intent | None, activations: StatisticsFile | None
    ) -> None:
        self.model, self.intent, self.activations = model, intent, activations

    def arrange(self, output: Output) -> Output:
        """A GGUF file in which no tensor changes its type keeps its order and its keys."""
        if not _changed(output):
            return output
        entries = output.entries
        if output.carried and self.model.is_for_llama_cpp:
            entries = [_as_ggml_stores(entry) for entry in entries]
            entries.sort(key=lambda entry: file_order(entry.name))
        keys = {"general.quantization_version": "uint32:2"}
        if (file_type := self._file_type(output)) is not None:
            keys["general.file_type"] = f"uint32:{file_type}"
        given = output.metadata
        keys = {name: text for name, text in keys.items() if name not in given} | dict(given)
        keys |= {name: text for name, text in self._importance_keys().items() if name not in given}
        return output._replace(entries=entries, metadata=keys)

    def cautions(self, output: Output) -> list[str]:
        source, changed = output.carried, _changed(output)
        if not (source and self.model.architecture):
            return bare_cautions(output)
        groups = {"are copied, since qtool does not decode their types": list(source.others)}
        if self.model.is_for_llama_cpp:
            groups["have types that llama.cpp does not run"] = [
                entry.name for entry in changed if entry.values.dtype not in FILE_TYPES
            ]
            groups["are among those that llama.cpp may run only as they were: --skip them"] = [
                entry.name
                for entry in changed
                if entry.values.dtype is not FLOAT32 and not self.model.converts(entry.name)
            ]
        return [
            f"these tensors {what} ({listed(names, 3)})" for what, names in groups.items() if names
        ]

    def _file_type(self, output: Output) -> int | None:
        """`general.file_type`: the mix if most tensors follow it, or else a new commonest type."""
        results = {entry.name: entry.values for entry in output.entries}
        if self.intent:
            following = sum(
                results[name].dtype is fitting_type(dtype, results[name].shape[-1])
                for name, dtype in self.intent.types.items()
                if name in results
            )
            if 2 * following > len(self.intent.types):
                return self.intent.file_type
        source, others = output.carried, 0
        if isinstance(source, GgufInput):
            others = sum(math.prod(source.tensors[name].shape) for name in source.others)
            before = {name: entry.values for name, entry in source.entries.items()}
            if self._commonest(before, others) is self._commonest(results, others):
                return None
        commonest = self._commonest(results, others)
        return FILE_TYPES.get(commonest) if commonest else None

    def _commonest(self, tensors: Mapping[str, Header], undecoded: int) -> DType | None:
        """The type of most values in the matrices; None if the `undecoded` values are more."""
        sizes = Counter[DType | None]()
        for name in list(filter(self.model.converts, tensors)) or tensors:
            sizes[tensors[name].dtype] += tensors[name].size
        sizes[None] = undecoded
        return max(sizes, key=sizes.__getitem__)

    def _importance_keys(self) -> dict[str, str]:
        seen = self.activations
        if seen is None:
            return {}
        keys = {
            "file": _file_name(seen.label),
            "dataset": seen.dataset and _file_name(seen.dataset),
            "entries_count": f"uint32:{len(seen.importance)}",
            "chunks_count": f"uint32:{seen.chunks}" if seen.chunks > 0 else "",
        }
        return {f"quantize.imatrix.{name}": text for name, text in keys.items() if text}


def _changed(output: Output) -> list[Entry[Header]]:
    """The results that the input, if it is a GGUF file, has in another type."""
    source = output.carried
    before = source.entries if isinstance(source, GgufInput) else {}
    return [
        entry
        for entry in output.entries
        if entry.name not in before or entry.values.dtype is not before[entry.name].values.dtype
    ]


def _as_ggml_stores(entry: Entry[Header]) -> Entry[Header]:
    values = Header(entry.values.dtype, trimmed(entry.values.shape))
    return Entry(entry.name, values, entry.granularity, entry.parameters)


def _file_name(path: str) -> str:
    """The value of a key: no folder, and at most 127 bytes."""
    return "string:" + os.fsencode(os.path.basename(path))[:127].decode(errors="ignore")


def bare_cautions(output: Output) -> list[str]:
    """The warnings for a GGUF file that has only tensors."""
    cautions = [
        "llama.cpp will not run this file, which has tensors but no model's keys or tokenizer: for "
        "that, start from the output of its convert_hf_to_gguf.py"
    ]
    if beyond := [
        entry.name
        for entry in output.entries
        if len(os.fsencode(entry.name)) > NAME_BYTES or len(entry.values.shape) > RANK
    ]:
        cautions.append(
            f"ggml will not open this file, since its limits are names of {NAME_BYTES} bytes and "
            f"{RANK} dimensions ({listed(beyond, 3)})"
        )
    return cautions
