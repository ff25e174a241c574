"""Finds the layer of a loaded model that a tensor of a checkpoint or a GGUF belongs to.

transformers and llama.cpp's converter rename, stack, join, split and transpose tensors, and move
their rows. The signs in a row stay, so a tensor is recognised by the keys of two of its rows.
"""

from __future__ import annotations

from collections.abc import Iterable
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from qtool.arrays import Entry, Reader
from qtool.models.frameworks.layers import Layer
from qtool.models.names import expert_of, place
from qtool.ops.products import key_columns, keys_of, row_keys
from qtool.types.dtype import NDArray


class Origin(NamedTuple):
    layer: Layer
    expert: int  # the one that the tensor's first matrix belongs to
    transposed: bool  # whether the tensor is stored as K x N


class Finder:
    def __init__(self, layers: Iterable[Layer]) -> None:
        self._by_layer: dict[int | None, list[Layer]] = {}
        for layer in layers:
            self._by_layer.setdefault(place(layer.name + ".weight").layer, []).append(layer)

    def find(self, entry: Entry[Reader]) -> Origin | None:
        values = entry.values
        if not (len(values.shape) in (2, 3) and values.size and values.dtype.is_wide_float):
            return None
        layers = self._by_layer.get(place(entry.name).layer, [])
        for transposed in (False, True):
            fitting = [layer for layer in layers if layer.shape[2] == values.shape[-1 - transposed]]
            if not fitting:
                continue
            keys = _outer_keys(values, transposed)
            if not keys.any():  # zeros prove nothing
                fitting = [layer for layer in fitting if entry.name.startswith(layer.name)]
            found = [
                Origin(layer, int(expert), transposed)
                for layer in fitting
                for expert in np.flatnonzero((layer.keys[..., None] == keys).any(1).all(1))
            ]
            if found:
                return max(found, key=lambda origin: _likeness(entry.name, origin))
        return None


def _outer_keys(values: Reader, transposed: bool) -> NDArray:
    """Return the keys of the first and the last output of the tensor's first matrix."""
    height, width = values.shape[-2:]
    wanted = key_columns(height) if transposed else [0, height - 1]
    rows = np.array(
        [values.dtype.decode(values.chunk(int(n) * width, width), width) for n in wanted]
    )
    return row_keys(np.signbit(rows[:, [0, -1]].T)) if transposed else keys_of(rows)


def _likeness(name: str, origin: Origin) -> tuple[bool, float]:
    """Decide between matrices that began as copies of each other, as experts may."""
    expert = expert_of(name)
    same_expert = origin.expert == (expert.number if expert and origin.layer.shape[0] > 1 else 0)
    return same_expert, SequenceMatcher(None, name, origin.layer.name).ratio()
