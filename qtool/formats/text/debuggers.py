"""Memory as gdb, OpenOCD, U-Boot, xxd and `hexdump -C` print it: an address, then hex words."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from qtool.errors import InputError
from qtool.formats.text.lines import Block

_GDB = r"0x[\da-f]+(?: <.*>)?:(?:[ \t]+0x[\da-f]+)+ *$"
_OPENOCD = r"0x[\da-f]{8,}:(?:(?: [\da-f]{2})+|(?: [\da-f]{4})+|(?: (?:[\da-f]{8}){1,2})+) *$"
# The groups are the address, the words, and the column that shows the same bytes as text.
_HEXDUMP = re.compile(r"(?m)^([\da-f]{8}) ((?:  ?[\da-f]{2}){1,16}) +\|.*\|$")
# xxd -e sets a last short word to the right.
_XXD = re.compile(
    r"(?m)^([\da-f]{8}):((?: (?:[\da-fA-F]{2})+)*(?: (?:  ){,3}(?:[\da-f]{2})+(?=  ))?)"
    r"(?:  (.*))? ?$"
)
_AS_TEXT = bytes(c if 32 <= c < 127 else ord(".") for c in range(256))


def is_dump(start: Block) -> bool:
    """Tell whether text that is not named as hex starts with a debugger's dump."""
    lines = re.findall(r"(?m)^(?:0x[\da-f]+|[\da-f]{8})(?::| <|  .*\|$).*", start.text[: 1 << 14])
    lines = lines[:-1] or lines  # the last may be cut
    forms = f"{_GDB}|{_OPENOCD}|{_XXD.pattern[4:]}|{_HEXDUMP.pattern[4:]}"
    # Decimals after a time stamp of eight digits have no letter, leading zero or column of text.
    only_hex = any(re.search(r"^0x|[a-fA-F]| 0\d|  \S", line[:2] + line[8:]) for line in lines)
    return only_hex and all(re.match(forms, line) for line in lines)


def byte_order(start: Block, value_bits: int) -> int | None:
    """Return 1 if the words show their bytes in order, as xxd's do, and -1 if in reverse.

    None stands for text that has no column of text and is not xxd's: it has ordinary words.
    """
    if _HEXDUMP.search(start.text):
        return 1
    lines = [found.groups("") for found in islice(_XXD.finditer(start.text), 64) if found[2]]
    if not lines:
        return None
    words = lines[0][1].split()
    if not any(column.strip() for _, _, column in lines):
        counts_words = len(lines) > 1 and int(lines[1][0], 16) - int(lines[0][0], 16) == len(words)
        if len(words) < 2 or len(words[0]) != 4 or counts_words:
            return None
        orders = [1] if value_bits <= 8 else []
    else:
        orders = [
            order
            for order in (1, -1)
            if all(_shown(words, order) == column.strip() for _, words, column in lines)
        ]
    if len(orders) == 1 or (orders and len(words[0]) <= 4):
        return orders[0]
    raise InputError(
        f"{start.label} does not show in which order its words have their bytes: dump single "
        "bytes, as xxd -g1 does"
    )


def as_bytes(blocks: Iterable[Block], order: int) -> Iterator[Block]:
    """Write each line of the dump again as an address and single bytes, without its text."""

    def plain(line: re.Match[str]) -> str:
        return f"{line[1]}: {_bytes(line[2], order).hex(' ')}"

    for block in blocks:
        text = _XXD.sub(plain, _HEXDUMP.sub(plain, block.text))
        yield block.with_text(re.sub(r"(?m)^[\da-f]{8}$", "", text))  # hexdump ends with the length


def _bytes(words: str, order: int) -> bytes:
    return bytes.fromhex("".join(words.split()[::order]))[::order]


def _shown(words: str, order: int) -> str:
    return _bytes(words, order).translate(_AS_TEXT).decode().strip()
