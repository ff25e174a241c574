"""Where input comes from: a file, read by offset, or a pipe, read once unless it is spooled."""

from __future__ import annotations

import errno
import os
import stat
from pathlib import Path

from qtool import system
from qtool.errors import InputError
from qtool.storage.disk import PIECE, File, Spool, blaming, identity


def _version(status: os.stat_result) -> tuple[int, ...] | None:
    """Return what changes when a file is saved again.

    Its ctime would also change when it is renamed.
    """
    if stat.S_ISREG(status.st_mode):
        return *identity(status), status.st_size, status.st_mtime_ns
    return None


class InputFile(File):
    """An input file. What `peek` takes from a pipe is kept, so headers can be read again."""

    def __init__(self, name: str, spool_folder: Path | None) -> None:
        label = "standard input" if name == "-" else name
        with blaming(label):
            if name == "-":
                stream = open(0, "rb", 0, closefd=False)  # noqa: SIM115
            else:
                stream = open(name, "rb", 0, opener=system.open_descriptor)  # noqa: SIM115
        self._receive_into = stream.readinto
        super().__init__(stream, label)
        self.path = None if name == "-" else Path(name)
        self.scratch = Spool(spool_folder, label)
        self._copy = Spool(spool_folder, label)
        self._head = b""
        self._position = self._promised = 0
        status = os.fstat(stream.fileno())
        self.identity = identity(status)
        self._version = _version(status)
        self.size = status.st_size  # of a pipe, known once it is spooled
        self.piped = not stat.S_ISREG(status.st_mode) or stream.tell() > 0
        if stream.isatty():
            self.close()
            raise InputError(f"{label} is a terminal: name a file, or pipe one in")
        if self.piped:
            system.widen_pipe(stream.fileno(), PIECE)

    def peek(self, offset: int, count: int) -> bytes:
        """Return up to `count` bytes from `offset` on: fewer at the end of the input."""
        if not self.piped:
            return self.read(offset, max(0, min(count, self.size - offset)))
        buffer = bytearray(max(0, offset + count - len(self._head)))
        self._head += buffer[: self._receive(memoryview(buffer))]
        return self._head[offset : offset + count]

    def require(self, end: int) -> None:
        """Refuse a file that is shorter than its header says. A pipe shows that as it is read."""
        self._promised = end
        if not self.piped and end > self.size:
            raise self.truncated(self.size, end)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not self.piped:
            return super().read_into(offset, buffer)
        kept = self._head[offset : offset + len(buffer)]
        buffer[: len(kept)] = kept
        rest = buffer[len(kept) :]
        if rest and offset + len(kept) != self._position:
            raise RuntimeError(f"{self.label} is a pipe, and was read out of order")
        if self._receive(rest) < len(rest):
            raise self.truncated(self._position, offset + len(buffer))

    def spool(self) -> None:
        """Copy a pipe, of which only headers were read, to a file, and read that from now on."""
        if not self.piped:
            return
        copy, _ = self._copy.reserve(0)
        copy.write(0, self._head)
        buffer = memoryview(bytearray(PIECE))
        while count := self._receive(buffer):
            copy.write(self._position - count, buffer[:count])
        self.check_unchanged()
        self.stream.close()
        self.stream, self.size, self.piped = copy.stream, self._position, False
        self._version = None
        self.require(self._promised)

    def drain(self) -> int:
        """Read a pipe to its end, so that its writer can finish. Gives the input's length."""
        if not self.piped:
            return self.size
        buffer = memoryview(bytearray(PIECE))
        while self._receive(buffer):
            pass
        return self._position

    def check_unchanged(self) -> None:
        """Refuse a file that was written to since it was opened: old and new values may mix."""
        if self._version and self._version != _version(self.call(os.fstat)):
            raise InputError(
                f"{self.label} changed while it was being read: run again once it is complete"
            )

    def truncated(self, found: int, needed: int) -> InputError:
        self.check_unchanged()
        return super().truncated(found, needed)

    def close(self) -> None:
        super().close()
        self.scratch.close()
        self._copy.close()

    def _receive(self, buffer: memoryview) -> int:
        """Fill `buffer` from the pipe, however little it delivers at a time."""
        filled = 0
        with blaming(self.label):
            while filled < len(buffer):
                count = self._receive_into(buffer[filled:])
                if count is None:  # which must not pass for the end of the input
                    raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
                if not count:
                    break
                filled += count
        self._position += filled
        return filled
