"""Where output goes: a file that appears whole or not at all, or a pipe that is written through."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qtool import system
from qtool.errors import InputError
from qtool.storage.disk import PIECE, Bytes, File, Spool, blaming


def label_of(target: str) -> str:
    return "standard output" if target == "-" else target


def status_of(target: str) -> os.stat_result | None:
    """Return the status of what is at `target` now, with links followed, or None."""
    try:
        return os.fstat(1) if target == "-" else os.stat(target)
    except FileNotFoundError:
        return None


def is_stream(name: str) -> bool:
    """Say whether this is a pipe, a device or an open descriptor, and no ordinary file."""
    if name in ("-", "/dev/stdin", "/dev/stdout") or name.startswith(("/dev/fd/", "/proc/")):
        return True
    return os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name))


def spool_folder(target: str) -> Path | None:
    """Return where spool files go: beside the output, or None for the system's temporary folder."""
    if is_stream(target):
        return None
    path = Path(os.path.realpath(target))
    return path.parent.parent if "{name}" in path.name else path.parent  # that folder is new


def check_writable(target: str, folder: bool) -> None:
    """Refuse a place that cannot take a binary file, or with `folder` a folder."""
    if not target:
        raise InputError("the name of the output is empty")
    status = status_of(target)
    if status and stat.S_ISDIR(status.st_mode) and not folder:
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), target)
    if status and stat.S_ISCHR(status.st_mode) and _is_terminal(target):
        raise InputError(
            f"{label_of(target)} is a terminal, and the result is binary: name a file with -o, or "
            "redirect it"
        )
    parent = spool_folder(target)
    if parent and not parent.is_dir():
        raise InputError(f"{target}: its folder does not exist: create it first")
    if parent and not os.access(parent, os.W_OK | os.X_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), target)


def _is_terminal(target: str) -> bool:
    if target == "-":
        return system.is_terminal(1)
    with open(os.open(target, system.PROBING), "wb", 0) as device:
        return system.is_terminal(device.fileno())


def temporary_name(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".qtool-{os.urandom(6).hex()}.tmp")


@contextmanager
def new_file(path: str, label: str, size: int = 0) -> Iterator[File]:
    with blaming(label):
        file = File(open(path, "x+b", buffering=0), label)  # noqa: SIM115
    try:
        file.allocate(0, size)
        yield file
    finally:
        file.close()


@contextmanager
def whole_file(target: str) -> Iterator[str]:
    """Give a path at which to build a file. On a clean exit, that file becomes `target`."""
    if is_stream(target):
        import tempfile

        with _pipe(target, 0) as pipe, tempfile.TemporaryDirectory(prefix="qtool-") as folder:
            path = os.path.join(folder, "output")
            yield path
            with open(path, "rb") as built:
                while piece := built.read(PIECE):
                    pipe.send(piece)
        return
    final = os.path.realpath(target)  # a symbolic link stays, and what it points to is replaced
    path = temporary_name(final)
    try:
        yield path
        with blaming(target):
            if earlier := status_of(final):
                # Without this, a power cut could leave neither the old contents nor the new.
                system.sync(path)
                with suppress(PermissionError):  # some file systems have no modes
                    os.chmod(path, stat.S_IMODE(earlier.st_mode) & 0o777)
            system.replace(path, final)
    except BaseException:
        with suppress(OSError):
            os.unlink(path)
        raise


@contextmanager
def open_sink(target: str, size: int, in_order: int = 0, allocate: bool = True) -> Iterator[File]:
    """Give a file of `size` bytes, to write by offset.

    The caller promises to write the first `in_order` bytes in order, so a pipe need not spool them.
    """
    if is_stream(target):
        with _pipe(target, in_order, size) as pipe:
            yield pipe
    else:
        with whole_file(target) as path, new_file(path, target, size * allocate) as file:
            yield file


class Pipe(File):
    """Sends its first `in_order` bytes as they come, and spools the rest until `commit`.

    The first write (a header) waits for the second, and the last one for `commit`, so that the
    reader of a failed run finds the stream cut short.
    """

    def __init__(self, target: str, in_order: int, size: int) -> None:
        label = label_of(target)
        with blaming(label):
            stream = open(1 if target == "-" else target, "wb", 0, closefd=target != "-")  # noqa: SIM115
        super().__init__(stream, label)
        system.widen_pipe(stream.fileno(), PIECE)
        self._in_order = in_order
        self._held: list[bytes] = []
        self._spool = Spool(None, label)
        self._later = size - in_order

    def write(self, offset: int, data: Bytes) -> None:
        if offset >= self._in_order:
            self._spool.reserve(0)[0].write(offset - self._in_order, data)
        elif offset == 0 or offset + len(data) == self._in_order:
            self._held.append(bytes(data))
        else:
            self._release()
            self.send(data)

    def send(self, data: Bytes) -> None:
        rest = memoryview(data)
        with blaming(self.label):
            while rest:
                with system.writing_to_pipe():
                    rest = rest[os.write(self.stream.fileno(), rest) :]

    def commit(self) -> None:
        self._release()
        if self._later:
            for piece in self._spool.reserve(0)[0].pieces(0, self._later):
                self.send(piece)

    def close(self) -> None:
        self._spool.close()
        super().close()

    def _release(self) -> None:
        while self._held:
            self.send(self._held.pop(0))


@contextmanager
def _pipe(target: str, in_order: int, size: int = 0) -> Iterator[Pipe]:
    pipe = Pipe(target, in_order, size)
    try:
        yield pipe
        pipe.commit()
    finally:
        pipe.close()
