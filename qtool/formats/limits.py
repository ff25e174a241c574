"""Limits on what a header may claim. They are checked before anything of that size is allocated."""

from __future__ import annotations

import json
import math
from typing import Any

from qtool.errors import InputError
from qtool.types.dtype import Shape

NPY_HEADER_BYTES = 1 << 16
RECORD_BYTES = 1 << 16
JSON_BYTES = 100_000_000  # a safetensors header, a shard index, a configuration
GGUF_HEADER_BYTES = 1 << 28
GGUF_KEYS = 1 << 16
GGUF_NAME_BYTES = (1 << 16) - 1  # of a key or a tensor
WORD_BITS = 4096  # in a word of a .hex file
RANK = 32
VALUES = 1 << 56  # so that an offset in bytes fits 63 bits
TENSORS = 1_000_000
NESTING = 100  # of HDF5 groups, subfolders or GGUF arrays


def at_most(found: int, limit: int, what: str, where: str) -> None:
    if found > limit:
        raise InputError(f"{where} has {found:,} {what}, and the limit is {limit:,}")


def checked_shape(shape: object, where: str) -> Shape:
    if not isinstance(shape, (list, tuple)) or [n for n in shape if type(n) is not int or n < 0]:
        raise InputError(f"{where} is damaged: {shape!r:.80} is not a shape")
    at_most(len(shape), RANK, "dimensions", where)
    if math.prod(filter(None, shape)) > VALUES:
        raise InputError(f"{where} claims the shape {shape!r:.80}, and the limit is 2^56 values")
    return tuple(shape)


def json_object(text: bytes | str, where: str) -> dict[str, Any]:
    """Parse a JSON object. A repeated key is an error: readers disagree on which one counts."""
    try:
        parsed = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise InputError(f"{where} is damaged: its JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{where} is damaged: {error}") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{where} is damaged: it is not a JSON object")
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    parsed = dict(pairs)
    if len(parsed) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r:.80} occurs twice")
            seen.add(key)
    return parsed
