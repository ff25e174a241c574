"""Takes labels such as `out[3] =` off a table's rows, and checks that they count up."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from qtool.formats.text.lines import NEWLINE, Block
from qtool.formats.text.numbers import hex_values
from qtool.types.dtype import NDArray

STARTS_A_NUMBER = r'[ \t,;|\[{"]*+[-+]?(?:\.?\d|(?i:nan|inf|infinity)\b)'
BARE_ROW = STARTS_A_NUMBER + r"[^:=\n]*+$"
OUT_OF_ORDER = "leaves a gap or goes back: dump one tensor, with all of its values in order"

_LABELLED = re.compile(
    rf"(?m)^(.*[:=])({STARTS_A_NUMBER}[-+.,;\da-fA-Fxzin \t\]}}]*(?:<repeats.*)?)$"
)
# An index as R prints it, or a time stamp, is a label though no colon ends it.
_WITHOUT_COLON = re.compile(r"\n( *\[[\d.:, ]++\]|\d+:\d\d[:.][\d:.]++)(?= +[-+]?\.?\d)")
_INDEX = re.compile(r"((?:\[[\d, ]+\])+|\([\d, ]+\)|(?<![\d.:])\d+)\s*[:=]$")
_NEVER_IN_UTF8 = b"\xff"
_DIGITS_ONLY = bytes(c if chr(c) in string.digits else ord(" ") for c in range(256))


class Count:
    """Checks, a block at a time, that addresses or indices keep to one way of counting."""

    def __init__(self) -> None:
        self.first: int | None = None
        self._ruled_out: set[int] = set()

    def first_fault(self, numbers: NDArray, ways: Sequence[NDArray]) -> int | None:
        """Return the index at which the last way fails. A way has the distances from the start."""
        if self.first is None:
            self.first = 0 if ways[0][0] else int(numbers[0])
        reach = 0
        for way in set(range(len(ways))) - self._ruled_out:
            if (wrong := numbers - self.first != ways[way]).any():
                self._ruled_out.add(way)
                reach = max(reach, int(wrong.argmax()))
        return reach if len(self._ruled_out) == len(ways) else None


def without_symbols(text: str) -> str:
    """Remove what gdb puts between an address and its colon, as in `0x4018 <arena+8>:`."""
    return re.sub(r" <.*>:", ":", text) if "<" in text else text


def with_plain_labels(text: str, example: str | None) -> str:
    """End every label with a colon, and remove gdb's symbols. `example` is a label, if known."""
    text = without_symbols(text)
    may_lack = example is None or _WITHOUT_COLON.match(f"\n{example[:-1]} 0")
    if may_lack and ("]" in text or ":" in text):
        text = _WITHOUT_COLON.sub(r"\g<0>:", f"\n{text}")[1:]
    return text


def first_bare_row(text: str) -> int | None:
    """Return where the first row without a label ends."""
    found = re.search(f"(?m)\n{BARE_ROW}", f"\n{text}")  # `^` would be tried at every character
    return found.end() - 1 if found else None


def find_label(blocks: Iterable[Block]) -> str | None:
    """Return the first label of the kind that has the most values; None if a row has no label."""
    values: Counter[bytes] = Counter()
    examples: dict[bytes, str] = {}
    for block in blocks:
        if first_bare_row(block.text) is not None:
            return None
        for found in _LABELLED.finditer(block.text):
            kind = found[1].encode().translate(None, _varying(found[1]))
            examples.setdefault(kind, found[1])
            values[kind] += len(block.with_text(found[2]).words)
            if values[kind] > 1000:
                return examples[kind]
    (kind, most), (_, next_most) = [*values.most_common(2), (b"", 0), (b"", 0)][:2]
    return examples[kind] if most > next_most else None


def _varying(label: str) -> bytes:
    """Return the characters in which labels of one kind may differ."""
    return ((string.hexdigits if label.startswith("0x") else string.digits) + " \t").encode()


def _split(text: bytes) -> tuple[bytes, bytes]:
    """Return all labels, and the text without them. A label runs to its line's last `:` or `=`."""
    characters = np.frombuffer(text + b"\n", np.uint8)
    is_mark = (characters == ord(":")) | (characters == ord("="))
    stops = np.flatnonzero(is_mark | (characters == NEWLINE))
    ends_label, lengths = is_mark[stops], np.diff(stops, prepend=-1)
    label_lengths = lengths[:-1:2]
    in_turn = ends_label[:-1:2].all() and not ends_label[1::2].any()
    if in_turn and label_lengths.size and (label_lengths == lengths[0]).all():
        # Labels of one length are each moved as one item, and then struck out.
        rest, starts = bytearray(text), stops[:-1:2] + 1 - lengths[0]
        items = np.ndarray(len(rest) + 1 - lengths[0], f"V{lengths[0]}", rest, strides=1)
        labels = items[starts].tobytes()
        items[starts] = _NEVER_IN_UTF8 * int(lengths[0])
        return labels, bytes(rest.translate(None, _NEVER_IN_UTF8))
    in_label = np.repeat(ends_label, lengths)
    return characters[in_label].tobytes(), characters[~in_label][:-1].tobytes()


def _numbers_in(labels: bytes, rows: int) -> NDArray:
    """Return all numbers in the labels of so many rows.

    Neighbouring labels mostly have their digits in the same columns, which are far quicker to read.
    """
    digits, width = np.frombuffer(labels, np.uint8) - ord("0"), len(labels) // rows
    is_digit = (digits < 10).tobytes()
    if is_digit != is_digit[:width] * rows:
        return np.fromstring(labels.translate(_DIGITS_ONLY), np.int64, sep=" ")
    spans = [found.span() for found in re.finditer(rb"\d+", labels[:width])]
    numbers = np.zeros((len(spans), rows), np.int64)
    for number, span in zip(numbers, spans, strict=True):
        for column in range(*span):
            number *= 10
            number += digits[column::width]
    return numbers.T.ravel()


class Labels:
    """The labels of one file, which all look like `example`."""

    def __init__(self, example: str) -> None:
        self.example, self._varying = example, _varying(example)
        self._kind = example.encode().translate(None, self._varying)
        any_digits = f"[{self._varying.decode()}]*+"
        self._pattern = any_digits + any_digits.join(map(re.escape, self._kind.decode()))
        # Rows without this label, and the rows of another array, are rows too, and so are refused.
        own = rf"{self._pattern}(?:{STARTS_A_NUMBER}|[ \t]*\S+ *$)"
        self.row = rf"{own}|{BARE_ROW}|.*\[\d+\] *[:=]{STARTS_A_NUMBER}"
        index = _INDEX.search(example)
        self._index = index[1] if index else ""
        self._count, self._rows, self._values, self._last_line = Count(), 0, 0, 0
        self._step, self._lengths = 1, np.zeros(1, np.int64)

    def taken_off(self, block: Block) -> Block:
        """Return the block without its labels."""
        labels, rest = _split(block.text.encode())
        values = block.with_text(rest.decode())
        widths = values.widths.copy()
        if block.line == self._last_line:  # a long row goes on
            self._values, widths[0] = self._values + widths[0], 0
        lines = np.flatnonzero(widths > 0)
        if labels.translate(None, self._varying) != self._kind * lines.size:
            found = re.search(rf"(?m)^(?!{self._pattern}[^:=\n]*\w[^:=\n]*$).*\S", block.text)
            problem = f"is no row with a label like {self.example!r:.40}: correct or remove it"
            raise block.error_at(found.start() if found else 0, problem)
        if lines.size and (fault := self._first_fault(labels, widths[lines])) is not None:
            earlier = block.text.split("\n")[: lines[fault]]
            raise block.error_at(sum(map(len, earlier)) + len(earlier), OUT_OF_ORDER)
        self._last_line = block.line + widths.size - 1 if values.widths[-1] else 0
        return values

    def _first_fault(self, labels: bytes, widths: NDArray) -> int | None:
        """Return the first row that is out of order. Labels count rows, values or bytes."""
        rows = self._rows + np.arange(widths.size)
        values = self._values + np.cumsum(widths) - widths
        self._rows, self._values = rows[-1] + 1, values[-1] + widths[-1]
        in_bytes = [values, 2 * values, 4 * values, 8 * values]
        if self.example.startswith("0x"):
            # Every label has an x where the example has one, and its address follows the first.
            digits = re.findall(rb"x([\da-fA-F]*)", labels)[:: self._kind.count(b"x")]
            addresses = Block("", 0, b" 0".join([b"", *digits]).decode())
            return self._count.first_fault(hex_values(addresses, *addresses.bounds), in_bytes)
        if not self._index:
            return None
        numbers = _numbers_in(labels, widths.size)
        if not numbers.size or numbers.size % widths.size:
            return 0
        indices = numbers.reshape(widths.size, -1)[:, -len(re.findall(r"\d+", self._index)) :]
        if self._index.isdecimal():
            if not rows[0] and widths.size > 1:
                self._step = max(0, indices[1, 0] - indices[0, 0])
            return self._count.first_fault(indices[:, 0], [rows * self._step, *in_bytes])
        if not rows[0]:
            self._count.first, self._origin = 0, np.minimum(indices[0], 1)
        indices = np.maximum(indices - self._origin, -1)
        self._lengths = np.maximum(self._lengths, indices.max(axis=0) + 1)
        strides = np.cumprod([1, *self._lengths[:0:-1]])[::-1]
        return self._count.first_fault(indices @ strides, [rows, values])
