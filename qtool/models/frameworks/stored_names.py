"""Finds the tensors of a checkpoint that a loaded model's parameters came from.

transformers renames, stacks, joins and transposes tensors as it loads them. Their values stay.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import numpy as np
import torch

from qtool.arrays import Entry, Reader
from qtool.formats.statistics import Weight
from qtool.formats.statistics_file import sample_of, sampled_columns


class Matrices(NamedTuple):
    """A parameter of the model."""

    name: str
    input: str
    values: Any  # [experts or 1, N, K]


def stored_weights(
    entries: Iterable[Entry[Reader]], parameters: Iterable[Matrices]
) -> Iterator[Weight]:
    known: defaultdict[object, list[tuple[Matrices, int]]] = defaultdict(list)
    for parameter in parameters:
        _, height, width = parameter.values.shape
        # The second half of the rows may have been a tensor of its own.
        rows = parameter.values[:, [0, height // 2]][..., sampled_columns(width)]
        for expert, row in np.ndindex(rows.shape[:2]):
            known[_key(parameter.name, width, rows[expert, row])].append((parameter, expert))
    for entry in entries:
        shape = entry.values.shape
        if not (len(shape) in (2, 3) and entry.values.size and entry.values.dtype.is_wide_float):
            continue
        for transposed in (False, True):
            sample = sample_of(entry.values, transposed)
            found = known.get(_key(entry.name, shape[-1 - transposed], torch.tensor(sample)), [])
            if not sample.any():  # zeros prove nothing
                found = [(p, expert) for p, expert in found if p.name.endswith(entry.name)]
            if found:
                parameter, expert = max(found, key=lambda pair: _likeness(entry.name, *pair))
                part = expert if len(shape) == 2 and len(parameter.values) > 1 else None
                yield Weight(entry.name, parameter.input, part, transposed, tuple(sample.tolist()))
                break


def _key(name: str, width: int, sample: Any) -> object:
    """A float32 tensor may have been loaded as bfloat16."""
    return *_numbers(name)[:1], width, *sample.bfloat16().tolist()


def _numbers(name: str) -> list[str]:
    return re.findall(r"\.([0-9]+)\.", name)


def _likeness(name: str, parameter: Matrices, expert: int) -> tuple[bool, float]:
    """It decides between matrices that began as copies of each other, as experts may."""
    same_expert = _numbers(name)[1:] == [str(expert)]
    return same_expert, SequenceMatcher(None, name, parameter.name).ratio()
