"""Open files that threads read and write by offset, and the arrays that lie in them."""

from __future__ import annotations

import errno
import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from qtool import system
from qtool.arrays import Reader, Writer
from qtool.errors import InputError
from qtool.types.dtype import DType, NDArray, Shape

PIECE = 1 << 20  # bytes copied at a time
PAGE = 1 << 12
Bytes = bytes | bytearray | memoryview
Result = TypeVar("Result")


def blame(error: OSError, label: str) -> OSError:
    """Give `error` the name that the user knows, in place of none or a temporary one."""
    error.filename, error.filename2 = label, None
    return error


@contextmanager
def blaming(label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        blame(error, label)
        raise


def identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def descriptor_share() -> int:
    """Return how many shards one folder may hold open.

    A run has several folders, and other files.
    """
    return system.most_open_files() // 8


class File:
    """An open file, with the name that messages give it."""

    def __init__(self, stream: BinaryIO, label: str) -> None:
        self.stream = stream
        self.label = label
        self._released: str | None = None  # its path, once it is no longer held open

    def release(self) -> None:
        """Give up the descriptor. From now on, each read or write opens the file by its path."""
        self._released = os.path.abspath(self.stream.name)
        File.close(self)

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Return `function(descriptor, *arguments)`. An error gets this file's label."""
        try:
            if self._released is None:
                return function(self.stream.fileno(), *arguments)
            with open(self._released, self.stream.mode.replace("x", "r"), 0) as stream:
                return function(stream.fileno(), *arguments)
        except OSError as error:
            raise blame(error, self.label) from None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            count = self.call(system.read_at, buffer, offset)
            if not count:
                raise self.truncated(offset, offset + len(buffer))
            offset, buffer = offset + count, buffer[count:]

    def read(self, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        for offset in range(start, stop, PIECE):
            yield self.read(offset, min(PIECE, stop - offset))

    def write(self, offset: int, data: Bytes) -> None:
        rest = memoryview(data)
        while rest:
            count = self.call(system.write_at, rest, offset)
            offset, rest = offset + count, rest[count:]

    def allocate(self, offset: int, count: int) -> None:
        """Take the blocks now, which finds a full disk at once and makes writes cheaper."""
        if count > PIECE and hasattr(os, "posix_fallocate"):
            try:
                self.call(os.posix_fallocate, offset, count)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise

    def copy(self, offset: int, origin: File, start: int, count: int) -> None:
        """Write here, at `offset`, the `count` bytes that `origin` has from `start` on."""
        for i, piece in enumerate(origin.pieces(start, start + count)):
            self.write(offset + i * PIECE, piece)

    def truncated(self, found: int, needed: int) -> InputError:
        return InputError(
            f"{self.label} is truncated: it ends after {found:,} bytes, and should have at least "
            f"{needed:,}. Copy or produce it again"
        )

    def close(self) -> None:
        with blaming(self.label):
            self.stream.close()


class Cursor(io.RawIOBase):
    """A file of `size` bytes as a library's stream, whose position no other read moves."""

    def __init__(self, file: File, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        self._file.read_into(self._position, part)
        self._position += len(part)
        return len(part)


class Spool:
    """Scratch space in one file that has no name, made when it is first needed."""

    def __init__(self, folder: Path | None, label: str) -> None:
        self._folder = folder
        self._label = f"{label} (its spool file in {folder or 'the temporary folder'})"
        self._file: File | None = None
        self._used = 0
        self._lock = threading.Lock()

    def reserve(self, nbytes: int) -> tuple[File, int]:
        """Set `nbytes` aside, and return the spool file and their offset in it."""
        with self._lock, blaming(self._label):
            if self._file is None:
                import tempfile

                stream: Any = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
                self._file = File(stream, self._label)
            # Large arrays start on a page, so that runs of whole pages are written as such.
            start = self._used + (-self._used % PAGE if nbytes > PIECE else 0)
            self._file.allocate(start, nbytes)
            self._used = start + nbytes
            return self._file, start

    def close(self) -> None:
        if self._file:
            self._file.close()


class Region(Reader, Writer):
    """An array in C order at some offset of a file. Only one that is read may be big-endian."""

    def __init__(
        self, dtype: DType, shape: Shape, file: File, offset: int, swapped: bool = False
    ) -> None:
        super().__init__(dtype, shape)
        self.file = file
        self.offset = offset
        self.swapped = swapped

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        self.file.read_into(self.offset + self.dtype.nbytes(start), buffer.view(np.uint8).data)
        return buffer.byteswap(inplace=True) if self.swapped else buffer

    def write(self, start: int, data: NDArray) -> None:
        self.file.write(self.offset + self.dtype.nbytes(start), data.view(np.uint8).data)

    def pieces(self) -> Iterator[bytes]:
        return self.file.pieces(self.offset, self.offset + self.nbytes)
