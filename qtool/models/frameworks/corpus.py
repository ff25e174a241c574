"""The text of `qtool observe`, plain or in JSON records, as batches of a model's inputs."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from qtool.errors import InputError
from qtool.formats.base import listed
from qtool.models.frameworks.models import reason
from qtool.models.frameworks.samples import kind_of, text_sample
from qtool.models.frameworks.text import windows

FIELDS = ("messages", "conversations", "text", "content")  # the first that a record has is used
ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_VALUE = re.compile(r"\S")


def documents(text: str, label: str, fields: Sequence[str], tokenizer: Any) -> Iterator[str]:
    """The text of each record."""
    for offset, record in _records(text, label):
        try:
            yield "\n\n".join(_text_of(value, tokenizer) for value in _values(record, fields))
        except InputError as error:
            line = text.count("\n", 0, offset) + 1
            raise InputError(f"{label}, line {line}: {error}") from error


def _records(text: str, label: str) -> Iterator[tuple[int, Any]]:
    """JSON values, one after another. An array, unless it is one chat, is a list of records."""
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


def _text_of(value: Any, tokenizer: Any) -> str:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
    if not _is_chat(value):
        raise InputError(f"{value!r:.60} is neither text nor a list of messages")
    if not tokenizer.chat_template:
        raise InputError("this is a chat, and the model has no chat template: give it plain text")
    turns = [
        turn
        if "role" in turn
        else {"role": ROLES.get(str(turn["from"]), turn["from"]), "content": turn["value"]}
        for turn in value
    ]
    try:
        chat = tokenizer.apply_chat_template(turns, tokenize=False) if turns else ""
    except Exception as error:
        raise InputError(f"the model's chat template refuses it: {reason(error)}") from error
    return _text_of(chat, tokenizer)


def first_windows(
    texts: Iterable[str], tokenizer: Any, config: Any, length: int, most: int
) -> tuple[list[Any], bool]:
    """Windows of `most` tokens in all, and whether that was the whole text."""
    found: list[Any] = []
    for text in texts:
        for window in windows(text, tokenizer, config, length, allow_none=True):
            if window.numel() > most:
                return found + [window[:, :most]] * (most > 1), False
            found.append(window)
            most -= window.numel()
    return found, True


def batches(all_windows: Iterable[Any], model: Any, tokenizer: Any, tokens: int) -> list[Any]:
    """The model's keyword arguments. A batch has windows of one length, so nothing is padding."""
    kind, by_length = kind_of(model), defaultdict(list)
    for window in all_windows:
        by_length[window.numel()].append(text_sample(kind, window, model.config, tokenizer).inputs)
    return [
        {name: torch.cat([one[name] for one in alike[first : first + step]]) for name in alike[0]}
        for length, alike in by_length.items()
        for step in [max(1, tokens // length)]
        for first in range(0, len(alike), step)
    ]
