"""Turns one text into a model's tokens, and holds a short sample text."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from qtool.errors import InputError
from qtool.models.frameworks.models import located, reason

_TOKENIZER_FILE = re.compile(r"(tokenizer|vocab|tekken)\.(json|txt)|.*\.(model|spm)")
SPARE = 64  # tokens beyond those that are wanted, since a cut changes the last few

SAMPLE = """\
The ferry leaves the island at seven in the morning, and in winter it is still dark when the first \
passengers walk down to the harbour. Most of them work in the town on the other side of the bay. \
They know each other by sight, and they sit in the same places every day. The crossing takes forty \
minutes if the sea is calm, and more than an hour if the wind comes from the west.

Water boils at a lower temperature on a high mountain than it does at sea level, because the air \
above it presses down with less force. That is why rice and potatoes take longer to cook there. A \
pressure cooker does the opposite: it traps the steam, so that the water gets hotter before it \
boils.

"Have you seen my keys?" she asked.
"They were on the kitchen table last night," said her brother. "Did you look in your coat?"
She had not, and of course that was where she found them.

To find the average of a list of numbers, add them up and divide the sum by how many there are. \
For example, the average of 2, 4 and 9 is 15 divided by 3, which is 5. In Python:

def average(numbers):
    if not numbers:
        raise ValueError("the list is empty")
    return sum(numbers) / len(numbers)

The city council met on Tuesday to discuss next year's budget. After a long debate, its members \
voted to repair the old bridge, to keep the library open on Sundays, and to plant two hundred \
trees along the river. The work is expected to begin in the spring.
"""


def load_tokenizer(folders: Sequence[str]) -> Any:
    """Load that of the first folder or GGUF that has one. transformers would make one up."""
    for folder in folders:
        if os.path.isfile(folder) or any(map(_TOKENIZER_FILE.fullmatch, os.listdir(folder))):
            try:
                return transformers.AutoTokenizer.from_pretrained(**located(folder))
            except Exception as error:
                raise InputError(
                    f"the tokenizer of {folder} does not load: {reason(error)}"
                ) from error
    return None


def window_length(config: Any, wanted: int) -> int:
    """Return the wanted length, or less if the model has too few positions."""
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    positions = getattr(config, "max_target_positions", positions)
    if isinstance(positions, int) and positions > 0:
        return min(wanted, positions - 2)  # RoBERTa's first two are not for tokens
    return wanted


def windows(
    text: str, tokenizer: Any, config: Any, length: int, most: int = 1 << 16
) -> Iterator[Any]:
    """Yield the text in pieces of shape [1, at most `length`], each with the special tokens.

    Of a long text, little more than `most` tokens are yielded, and the rest is not tokenized.
    Without a tokenizer, each byte of the text stands for a token.
    """
    length, config = window_length(config, length), config.get_text_config()
    before: list[int] = []
    after: list[int] = []
    if tokenizer is None:
        tokens = [
            byte % getattr(config, "vocab_size", 256) for byte in text[: most + SPARE].encode()
        ]
    else:
        text, tokens = _opening(tokenizer, text, most + SPARE)
        before, after = special_tokens(tokenizer, text)
        if tokens[: len(before)] == before:  # a chat template has written them already
            tokens = tokens[len(before) :]
    step = max(2, length - len(before) - len(after))
    for first in range(0, len(tokens) - 1, step):
        yield torch.tensor([before + tokens[first : first + step] + after])


def special_tokens(tokenizer: Any, text: str = "") -> tuple[list[int], list[int]]:
    """Return the tokens that the tokenizer puts before and after a text."""
    # They show around any text that has tokens. Not every vocabulary has an "a".
    probe = "a" if _tokens(tokenizer, "a") else text
    bare, framed = _tokens(tokenizer, probe), _tokens(tokenizer, probe, special=True)
    start = framed.index(bare[0]) if bare else 0
    return framed[:start], framed[start + len(bare) :]


def _opening(tokenizer: Any, text: str, count: int) -> tuple[str, list[int]]:
    """Return the start of the text that has at least `count` tokens, or all of it, with them."""
    characters = 4 * count
    while True:
        tokens = _tokens(tokenizer, text[:characters])
        if len(tokens) >= count or characters >= len(text):
            return text[:characters], tokens
        characters *= 2


def _tokens(tokenizer: Any, text: str, special: bool = False) -> list[int]:
    try:
        return list(tokenizer(text, add_special_tokens=special)["input_ids"])
    except Exception as error:
        raise InputError(f"the model's tokenizer refuses the text: {reason(error)}") from error
