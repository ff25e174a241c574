"""Option values as people give them, on the command line, in a recipe or from Python."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from qtool.arrays import Reader
from qtool.errors import InputError
from qtool.interop import from_array
from qtool.types.dtype import NDArray
from qtool.types.grid import Granularity

Numbers = float | Sequence[float] | NDArray | np.generic | Reader
BlockSize = int | str | Sequence[int]
Choice = TypeVar("Choice", bound=str)

UNITS = {"": 1}
UNITS |= {prefix: 1000**power for power, prefix in enumerate("kmgt", 1)}
UNITS |= {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgt", 1)}
_SIZE = rf"(\d{{1,15}}(?:\.\d{{1,15}})?) ?({'|'.join(UNITS)})b?"


def parse_numbers(text: str) -> NDArray | None:
    """Parse a number, a fraction such as 1/255, or a list of them, or return None."""
    words = re.split(r"\s*,\s*|\s+", re.sub(r"\s*/\s*", "/", text).strip("[]() \t\r\n").rstrip(","))
    try:
        pairs = [(word.split("/", 1) if "/" in word else (word, 1)) for word in words]
        values = np.array([float(top) / float(bottom) for top, bottom in pairs])
    except (ValueError, ZeroDivisionError):
        return None
    if all(word.lstrip("+-").isdecimal() for word in words) and np.abs(values).max() < 2**53:
        values = values.astype(np.int64)  # a bias of integers is not quantized
    return values if len(words) > 1 else values.reshape(())


def as_reader(values: Numbers, option: str) -> Reader:
    if isinstance(values, Reader):
        return values
    try:
        return from_array(values)
    except InputError:
        raise InputError(f"{option} takes numbers, not {values!r}") from None


def flag_of(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def integer(value: Any, option: str) -> int:
    """Return a Python or NumPy integer as Python's, and refuse anything else."""
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{option} takes a whole number, not {value!r}") from None


def choice(value: object, choices: Sequence[Choice], option: str) -> Choice:
    for candidate in choices:
        if str(value).strip().lower() == candidate:
            return candidate
    raise InputError(f"{option} cannot be {value!r}: choose from {', '.join(choices)}")


def byte_count(size: object, flag: str) -> int:
    """Parse a size in bytes. GB is 10^9, and GiB 2^30."""
    found = re.fullmatch(_SIZE, str(size).strip().lower())
    if not found:
        raise InputError(f"{flag} is a number with a unit, like 8GB or 7.5GiB, not {size!r}")
    whole, _, decimals = found[1].partition(".")
    return int(int(whole + decimals) * UNITS[found[2]] // 10 ** len(decimals))


def granularity(axis: int | None, block_size: BlockSize | None, along: int | None) -> Granularity:
    if block_size is None:
        return Granularity(axis, None, along)
    text = "x".join(map(str, np.array(block_size, object, ndmin=1))).strip()
    sizes = re.fullmatch(r"[(\[]?(\d+)(?:\s*[xX,]\s*(\d+))?[)\]]?", text)
    if not sizes:
        raise InputError(f"--block-size is a length or RxC, like 32 or 128x128, not {block_size!r}")
    size = (int(sizes[1]), int(sizes[2])) if sizes[2] else int(sizes[1])
    return Granularity(axis, size, along)


def as_list(given: str | Iterable[str]) -> list[str]:
    """Return the values of a repeatable option, which Python may also give as one text."""
    return [given] if isinstance(given, str) else list(given)


def key_values(given: Mapping[str, str] | Iterable[str]) -> dict[str, str]:
    """Parse `--metadata`, from a mapping or from texts of the form KEY=VALUE."""
    if isinstance(given, Mapping):
        pairs = [tuple(pair) for pair in given.items()]
    else:
        pairs = [tuple(text.split("=", 1)) for text in as_list(given)]
    for pair in pairs:
        texts = all(
            isinstance(part, str) and not re.search("[\ud800-\udfff]", part) for part in pair
        )
        if len(pair) != 2 or not pair[0] or not texts:
            raise InputError(
                f"--metadata takes KEY=VALUE as UTF-8 text, not {'='.join(map(str, pair))!r}"
            )
    return {pair[0]: pair[1] for pair in pairs}


def refuse_unused(reason: str, **options: object) -> None:
    """Refuse the first of these options that was given."""
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{flag_of(name)} {reason}")
