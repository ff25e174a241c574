"""Reads a header's little-endian fields in order, through a window of bounded size."""

from __future__ import annotations

import struct
from typing import Any

from qtool.formats import limits
from qtool.storage.input_file import InputFile

WINDOW = 1 << 18
_LENGTH = struct.Struct("<Q")


def encoded(text: str) -> bytes:
    """Encode a GGUF string. Bytes that were not UTF-8 in the input come back as they were."""
    data = text.encode(errors="surrogateescape")
    return _LENGTH.pack(len(data)) + data


class Cursor:
    def __init__(self, file: InputFile, limit: int = limits.GGUF_HEADER_BYTES) -> None:
        self.file = file
        self.position = 0
        self._limit = limit  # on the position
        self._window = b""
        self._start = 0  # of the window, in the file

    def skip(self, count: int) -> None:
        self.position += count
        limits.at_most(self.position, self._limit, "or more bytes of header", self.file.label)
        self.file.require(self.position)

    def take(self, count: int) -> bytes:
        first = self.position
        self.skip(count)
        if self.position > self._start + len(self._window):
            self._start, self._window = first, self.file.peek(first, max(count, WINDOW))
        return self._window[first - self._start : self.position - self._start]

    def number(self, code: str) -> Any:
        """Read one value, by its letter in `struct`."""
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def name(self, length_code: str = "Q") -> str:
        length = self.number(length_code)
        limits.at_most(length, limits.GGUF_NAME_BYTES, "bytes in a name", self.file.label)
        return self.take(length).decode(errors="surrogateescape")

    def skip_strings(self, count: int) -> None:
        """Skip strings. A tokenizer has up to a million, so the inner loop does all it can."""
        unpack = _LENGTH.unpack_from
        while count:
            self.skip(self.number("Q"))  # moves the window, if need be
            count -= 1
            window, at = self._window, self.position - self._start
            last = len(window) - 8
            while count and at <= last:
                at += 8 + unpack(window, at)[0]
                count -= 1
            self.skip(self._start + at - self.position)
