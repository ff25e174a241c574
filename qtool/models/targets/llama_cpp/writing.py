"""A GGUF output as llama-quantize writes it: its order of tensors, and the keys that it sets."""

from __future__ import annotations

import ntpath
import os
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qtool.arrays import Entry, Header, Writer, position
from qtool.errors import InputError
from qtool.formats.base import Output, Writers, listed
from qtool.formats.gguf import GgufInput
from qtool.formats.statistics import StatisticsFile
from qtool.models.targets.llama_cpp.mixes import FILE_TYPES, fitting_type
from qtool.models.targets.llama_cpp.model import LlamaCppModel, file_order, trimmed
from qtool.models.targets.llama_cpp.names import NEED_FLOATS
from qtool.plan.layout import Layout
from qtool.types.dtype import DType, NDArray
from qtool.types.ggml import GgmlType
from qtool.types.ggml.packing import FLOAT_FIELDS
from qtool.types.table import FLOAT32

# What ggml loads, unless it is built with other limits.
NAME_BYTES = 63
RANK = 4
PATH_KEYS = ("quantize.imatrix.file", "quantize.imatrix.dataset")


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
        """Set the output's order and keys. They stay as they are if no tensor changes its type."""
        entries, keys = output.entries, dict(output.metadata)
        own = self._keys_without_folders() if output.carried else {}
        if changed := _changed(output):
            if output.carried and self.model.is_for_llama_cpp:
                _refuse_what_llama_cpp_cannot_run(changed)
                entries = [_as_ggml_stores(entry) for entry in entries]
                entries.sort(key=lambda entry: file_order(entry.name))
            first = {"general.quantization_version": "uint32:2"}
            if (file_type := self._file_type(output)) is not None:
                first["general.file_type"] = f"uint32:{file_type}"
            keys = {name: text for name, text in first.items() if name not in keys} | keys
            own |= self._importance_keys()
        keys |= {name: text for name, text in own.items() if name not in keys}
        return output._replace(entries=entries, metadata=keys)

    def writer(self, entry: Entry[Header], stored: Writers) -> Entry[Writer] | None:
        """A model's floats and copied blocks are checked here. The kernels check new blocks."""
        found, dtype = stored.get(entry.name), entry.values.dtype
        if found is None or not self.model.architecture:
            return found
        before = self.model.source.entries.get(entry.name)
        is_copied = before is not None and before.values.dtype is dtype
        if dtype.is_wide_float or (dtype.self_scaled and is_copied):
            return Entry(found.name, FiniteWriter(found.name, found.values))
        return found

    def cautions(self, output: Output) -> list[str]:
        if not (output.carried and self.model.architecture):
            return bare_cautions(output)
        unusual = [
            entry.name
            for entry in _changed(output)
            if entry.values.dtype is not FLOAT32 and not self.model.converts(entry.name)
        ]
        if not (unusual and self.model.is_for_llama_cpp):
            return []
        return [
            "llama-quantize leaves these tensors alone, and llama.cpp may run them only as they "
            f"were ({listed(unusual, 3)})"
        ]

    def _file_type(self, output: Output) -> int | None:
        """Return `general.file_type`: the mix if most tensors follow it, or else the commonest."""
        results = {entry.name: entry.values for entry in output.entries}
        if self.intent:
            following = sum(
                results[name].dtype is fitting_type(dtype, results[name].shape[-1])
                for name, dtype in self.intent.types.items()
                if name in results
            )
            if 2 * following > len(self.intent.types):
                return self.intent.file_type
        commonest = self._commonest(results)
        if isinstance(output.carried, GgufInput):
            before = {name: entry.values for name, entry in output.carried.entries.items()}
            if self._commonest(before) is commonest:
                return None
        return FILE_TYPES.get(commonest)

    def _commonest(self, tensors: Mapping[str, Header]) -> DType:
        """Return the type of most values in the matrices."""
        sizes = Counter[DType]()
        for name in list(filter(self.model.converts, tensors)) or tensors:
            sizes[tensors[name].dtype] += tensors[name].size
        return max(sizes, key=sizes.__getitem__)

    def _keys_without_folders(self) -> dict[str, str]:
        """Mend the input's own paths, since people publish these files."""
        paths = {name: self.model.text(name) for name in PATH_KEYS}
        return {name: _file_name(path) for name, path in paths.items() if ntpath.dirname(path)}

    def _importance_keys(self) -> dict[str, str]:
        statistics = self.activations
        if statistics is None:
            return {}
        keys = {
            "file": _file_name(statistics.label),
            "dataset": statistics.dataset and _file_name(statistics.dataset),
            "entries_count": f"uint32:{len(statistics.importance)}",
            "chunks_count": f"uint32:{statistics.chunks}" if statistics.chunks > 0 else "",
        }
        return {f"quantize.imatrix.{name}": text for name, text in keys.items() if text}


class FiniteWriter(Writer):
    """Refuses NaN and infinity, in floats or in the scales of ggml's blocks."""

    def __init__(self, name: str, stored: Writer) -> None:
        super().__init__(stored.dtype, stored.shape)
        self.name, self.stored, self.sequential = name, stored, stored.sequential

    def write(self, start: int, data: NDArray) -> None:
        if data.size and not _is_finite(self.dtype, data):
            values = self.dtype.decode(data, self.count_in(start, data))
            index = int(np.isfinite(values).argmin())
            raise InputError(
                f"{self.name!r} has {values[index]} at {position(start + index, self.shape)}, "
                "which spoils all that the model computes: mend or replace the input"
            )
        self.stored.write(start, data)


def _is_finite(dtype: DType, data: NDArray) -> bool:
    if isinstance(dtype, GgmlType):
        names = [name for name in FLOAT_FIELDS if name in dtype.packing.field_bits]
        return all(np.isfinite(dtype.packing.field(data, name)).all() for name in names)
    # The largest positive float has the largest signed bits, and the lowest the largest unsigned.
    highest, sign = dtype.as_float.highest_code, 1 << dtype.bits - 1
    signed, unsigned = data.view(f"i{data.itemsize}"), data.view(f"u{data.itemsize}")
    return bool(signed.max() <= highest and unsigned.max() <= sign + highest)


def _refuse_what_llama_cpp_cannot_run(changed: list[Entry[Header]]) -> None:
    for name, values, _, parameters in changed:
        if values.dtype not in FILE_TYPES and not parameters:  # the format refuses the others
            raise InputError(
                f"llama.cpp does not run {name!r} as {values.dtype}: give --dtype f16, bf16 or "
                "f32, or write a .safetensors file"
            )
        if name in NEED_FLOATS and values.dtype.self_scaled:
            raise InputError(f"llama.cpp runs {name!r} only as floats: leave it out with --skip")
        if len(trimmed(values.shape)) < 2 and values.dtype is not FLOAT32:
            raise InputError(
                f"llama.cpp runs norms and biases only as float32: leave {name!r} out with --skip"
            )


def _changed(output: Output) -> list[Entry[Header]]:
    """Return the results that the input, if it is a GGUF file, has in another type."""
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
    """Return a key's value with at most 127 bytes, and no folder of Linux or of Windows."""
    return "string:" + os.fsencode(ntpath.basename(path))[:127].decode(errors="ignore")


def bare_cautions(output: Output) -> list[str]:
    """Return the warnings for a GGUF file that has only tensors."""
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
