"""Reads a user's text, plain or in JSON records, as windows of tokens, and batches them."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Any

import torch

from qtool.errors import InputError
from qtool.formats.base import listed
from qtool.models.calibration.text import Text, TextFile
from qtool.models.frameworks.models import reason
from qtool.models.frameworks.samples import kind_of, text_sample
from qtool.models.frameworks.text import windows

FIELDS = ("messages", "conversations", "text", "content")  # the first that a record has is used
ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
TEMPLATE_INPUTS = ("tools", "documents")  # keys beside a chat that its template writes out
_VALUE = re.compile(r"\S")


def read_windows(text: Text, tokenizer: Any, config: Any) -> tuple[list[Any], bool]:
    """Return the text's first windows, each of shape [1, tokens], and whether they are all of it.

    Several files take turns, so that each has its share of `max_tokens`.
    """
    of_each_file = [_windows_of(file, text, tokenizer, config) for file in text.files]
    found: list[Any] = []
    left = text.max_tokens
    for window in chain.from_iterable(zip_longest(*of_each_file)):
        if window is None:
            continue
        if window.numel() > left:
            if left > 1:
                found.append(window[:, :left])
            return found, False
        found.append(window)
        left -= window.numel()
    return found, True


def _windows_of(file: TextFile, text: Text, tokenizer: Any, config: Any) -> Iterator[Any]:
    documents = _documents(file, text.fields, tokenizer) if file.has_records else [file.content]
    is_empty = True
    for document in documents:
        for window in windows(document, tokenizer, config, text.context, text.max_tokens):
            is_empty = False
            yield window
    if is_empty:
        raise InputError(f"{file.label} has no text of two tokens or more, by the tokenizer")


def _documents(file: TextFile, fields: Sequence[str], tokenizer: Any) -> Iterator[str]:
    """Yield the text of each record."""
    for offset, record in _records(file.content, file.label):
        try:
            parts = [_text_of(value, record, tokenizer) for value in _values(record, fields)]
        except InputError as error:
            line = file.content.count("\n", 0, offset) + 1
            raise InputError(f"{file.label}, line {line}: {error}") from error
        yield "\n\n".join(parts)


def _records(text: str, label: str) -> Iterator[tuple[int, Any]]:
    """Yield each record with its offset. An array, unless it is one chat, is a list of them."""
    decode, end = json.JSONDecoder().raw_decode, 0
    while found := _VALUE.search(text, end):
        try:
            value, end = decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{label} is not JSON lines: {error}") from None
        several = isinstance(value, list) and not _is_chat(value)
        yield from ((found.start(), record) for record in (value if several else [value]))


def _values(record: Any, fields: Sequence[str]) -> list[Any]:
    if not isinstance(record, dict):
        return [record]
    names = fields or [name for name in FIELDS if name in record][:1]
    if not (names and record.keys() >= set(names)):
        raise InputError(f"the record has {listed(record)}: name those with text with --field")
    return [record[name] for name in names if record[name] is not None]


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and ("role" in turn or turn.keys() >= {"from", "value"})
        for turn in value
    )


def _text_of(value: Any, record: Any, tokenizer: Any) -> str:
    if _is_chat(value):
        value = _chat_text(value, record if isinstance(record, dict) else {}, tokenizer)
    if not isinstance(value, str):
        raise InputError(f"{value!r:.60} is neither text nor a list of messages")
    return value.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def _chat_text(turns: list[Any], record: dict[str, Any], tokenizer: Any) -> str:
    """Write a chat in the model's template, with all that its record says beside the turns."""
    if tokenizer is None or not tokenizer.chat_template:
        raise InputError("this is a chat, and the model has no chat template: give it plain text")
    if not turns:
        return ""
    messages = [_message(turn) for turn in turns]
    if record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": record["system"]})
    extras = {name: _parsed(record[name]) for name in TEMPLATE_INPUTS if record.get(name)}
    try:
        extras |= record.get("chat_template_kwargs") or {}
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **extras))
    except Exception as error:
        raise InputError(f"the model's chat template refuses it: {reason(error)}") from error


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    """Return a turn as chat templates expect it. Tables of data write null for an absent key."""
    if "role" not in turn:
        return {"role": ROLES.get(str(turn["from"]), turn["from"]), "content": turn["value"]}
    message = {"content": ""} | {key: value for key, value in turn.items() if value is not None}
    if isinstance(calls := _parsed(message.get("tool_calls")), list):
        return message | {"tool_calls": [_call(call) for call in calls]}
    return message


def _call(call: Any) -> Any:
    """Servers log a call's arguments as JSON text, and templates take them as an object."""
    if not isinstance(call, dict):
        return call
    if "function" in call:
        return call | {"function": _call(call["function"])}
    return call | {"arguments": _parsed(call.get("arguments") or {})}


def _parsed(value: Any) -> Any:
    """Return what JSON text stands for, and any other value as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def batches(all_windows: Iterable[Any], model: Any, tokenizer: Any, tokens: int) -> list[Any]:
    """Return the model's arguments for batches of equally long windows, which need no padding."""
    kind, by_length = kind_of(model), defaultdict(list)
    for window in all_windows:
        by_length[window.numel()].append(text_sample(kind, window, model.config, tokenizer).inputs)
    return [
        {name: torch.cat([one[name] for one in alike[first : first + step]]) for name in alike[0]}
        for length, alike in by_length.items()
        for step in [max(1, tokens // length)]
        for first in range(0, len(alike), step)
    ]
