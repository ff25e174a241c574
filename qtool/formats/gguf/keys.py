"""A GGUF file's keys: those that are read, and those that `--metadata` sets."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from qtool.errors import InputError
from qtool.formats import limits
from qtool.formats.gguf.cursor import Cursor, encoded

# The types of values, in the order of their numbers, each with its letter in `struct`.
# fmt: off
CODES = {
    "uint8": "B", "int8": "b", "uint16": "H", "int16": "h", "uint32": "I", "int32": "i",
    "float32": "f", "bool": "?", "string": "", "array": "", "uint64": "Q", "int64": "q",
    "float64": "d",
}
# fmt: on
KINDS = list(CODES)
# What may stand before a value in --metadata. The short ones are those of llama.cpp's tools.
PREFIXES = {kind: kind for kind in KINDS if kind != "array"}
PREFIXES |= {"int": "uint32", "float": "float32", "str": "string"}

ALIGNMENT = "general.alignment"
USUAL_ALIGNMENT = 32  # it is also the least with which llama.cpp maps a file
ARCHITECTURE = "general.architecture"
SPLIT_KEYS = {"split.no": "uint16", "split.count": "uint16", "split.tensors.count": "int32"}

# Of a long value, only this much is decoded. All of it is copied from file to file.
HELD_ITEMS = 16
HELD_TEXT_BYTES = 1 << 16


class Key(NamedTuple):
    kind: str  # of the value, or of an array's items
    value: Any  # for an array, a list of its first items
    length: int | None  # of an array
    stored: range | bytes  # its name, type and value: where the input has them, or the bytes


def read_keys(cursor: Cursor, count: int) -> dict[str, Key]:
    keys: dict[str, Key] = {}
    for _ in range(count):
        start, name = cursor.position, cursor.name()
        if name in keys or not name:
            raise InputError(
                f"{cursor.file.label} is damaged: the key {name!r:.80} is empty or occurs twice"
            )
        kind, length = _kind(cursor, name), None
        if kind == "array":
            kind, value, length = _array(cursor, name, depth=1)
        else:
            value = _value(cursor, kind, name, depth=0)
        keys[name] = Key(kind, value, length, range(start, cursor.position))
    return keys


def whole_number(keys: Mapping[str, Key], name: str, default: int = 0) -> int:
    """Return a key's value if it is an integer, or the first if it has one for each layer."""
    key = keys.get(name)
    if key is None or "int" not in key.kind or key.length == 0:
        return default
    return int(key.value[0] if key.length else key.value)


def alignment(keys: Mapping[str, Key], label: str) -> int:
    if ALIGNMENT not in keys:
        return USUAL_ALIGNMENT
    kind, value, length, _ = keys[ALIGNMENT]
    if kind != "uint32" or length is not None or value.bit_count() != 1:
        raise InputError(
            f"{label}: {ALIGNMENT} must be a uint32 and a power of two, not {kind} {value!r:.40}"
        )
    return int(value)


def key_from_text(name: str, text: str | Key, earlier: Key | None) -> Key:
    """Make the key for `--metadata NAME=TEXT`. Without a prefix, it keeps the type it had."""
    if isinstance(text, Key):  # qtool's own, which text could not describe
        return text
    where = f"--metadata {name!r}"
    if name in SPLIT_KEYS:
        raise InputError(f"{where}: qtool sets this key itself, for --split-size")
    if earlier and earlier.length is not None:
        raise InputError(f"{where}: this key is an array, and only single values can be set")
    prefix, colon, rest = text.partition(":")
    if colon and prefix in PREFIXES:
        kind, text = PREFIXES[prefix], rest
    elif earlier:
        kind = earlier.kind
    elif re.fullmatch(r"(?i)true|false|[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text):
        raise InputError(
            f"{where} is a new key, and {text!r} may be text or not: put str:, int:, float: or "
            "bool: before the value"
        )
    else:
        kind = "string"
    try:
        return new_key(name, kind, _parsed(text, kind))
    except (ValueError, KeyError, OverflowError, struct.error):
        raise InputError(
            f"{where}: {text!r} is no {kind}. For another type, put one of these before the "
            f"value: {', '.join(f'{prefix}:' for prefix in PREFIXES)}"
        ) from None


def new_key(name: str, kind: str, value: Any) -> Key:
    data = encoded(value) if kind == "string" else struct.pack(f"<{CODES[kind]}", value)
    return Key(kind, value, None, encoded(name) + struct.pack("<I", KINDS.index(kind)) + data)


def _parsed(text: str, kind: str) -> Any:
    if kind == "string":
        return text
    if kind == "bool":
        return {"true": True, "false": False}[text.strip().lower()]
    return int(text) if "int" in kind else float(text)


def _kind(cursor: Cursor, name: str) -> str:
    number: int = cursor.number("I")
    if number >= len(KINDS):
        raise InputError(
            f"{cursor.file.label} is damaged: the key {name!r:.80} has the unknown type {number}"
        )
    return KINDS[number]


def _value(cursor: Cursor, kind: str, name: str, depth: int) -> Any:
    if kind == "array":
        return _array(cursor, name, depth + 1)[1]
    if kind != "string":
        return cursor.number(CODES[kind])
    length = cursor.number("Q")
    held = cursor.take(min(length, HELD_TEXT_BYTES))
    cursor.skip(length - len(held))
    return held.decode(errors="replace")


def _array(cursor: Cursor, name: str, depth: int) -> tuple[str, list[Any], int]:
    """Read an array, and return the type of its items, the first of them, and their number."""
    limits.at_most(depth, limits.NESTING, "levels of arrays", f"{cursor.file.label}: {name!r:.80}")
    kind, length = _kind(cursor, name), cursor.number("Q")
    first = [_value(cursor, kind, name, depth) for _ in range(min(length, HELD_ITEMS))]
    rest = length - len(first)
    if kind == "string":
        cursor.skip_strings(rest)
    elif kind == "array":
        for _ in range(rest):
            _array(cursor, name, depth + 1)
    else:
        cursor.skip(rest * struct.calcsize(f"<{CODES[kind]}"))
    return kind, first, length
