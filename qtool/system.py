"""What differs between Windows and other systems. No other module asks which one it runs on."""

from __future__ import annotations

import errno
import io
import mmap
import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

WINDOWS = sys.platform == "win32"
LIBRARY_SUFFIX = ".dll" if WINDOWS else ".so"
LIBRARIES_LOCK_FILES = WINDOWS  # a file that a library has opened by name cannot be replaced


def is_terminal(descriptor: int) -> bool:
    """Say whether this is a terminal. To Windows, the null device is one too, but has no size."""
    if WINDOWS:
        with suppress(OSError, ValueError):
            return bool(os.get_terminal_size(descriptor))
        return False
    return os.isatty(descriptor)


if sys.platform == "win32":
    import _winapi
    import msvcrt

    STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
    PROBING = os.O_WRONLY
    _SHARE_READ_WRITE_DELETE = 7
    _locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)

    def open_descriptor(path: str, flags: int) -> int:
        """Open an input for `open`, so that it can be replaced while it is being read."""
        access, existing = _winapi.GENERIC_READ, _winapi.OPEN_EXISTING
        try:
            handle = _winapi.CreateFile(path, access, _SHARE_READ_WRITE_DELETE, 0, existing, 0, 0)
        except OSError as error:
            raise OSError(error.errno, os.strerror(error.errno or 0), path) from None
        return msvcrt.open_osfhandle(handle, flags & os.O_NOINHERIT)

    @contextmanager
    def _positioned(descriptor: int, offset: int) -> Iterator[io.FileIO]:
        """Give the file at `offset`. Windows has one position for all threads, so they queue."""
        with _locks[descriptor], io.FileIO(descriptor, "r+", closefd=False) as file:
            before = file.tell()
            file.seek(offset)
            try:
                yield file
            finally:
                file.seek(before)

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        with _positioned(descriptor, offset) as file:
            return file.readinto(buffer)

    def write_at(descriptor: int, data: memoryview, offset: int) -> int:
        with _positioned(descriptor, offset) as file:
            return file.write(data)

    def sync(path: str) -> None:
        if not os.path.isdir(path):  # a folder cannot be opened, and NTFS journals it
            with open(path, "r+b") as file:
                os.fsync(file.fileno())

    def replace(new: str, old: str) -> None:
        """Move the file `new` to `old`. An open file cannot be replaced, but it can be moved."""
        try:
            os.replace(new, old)
        except PermissionError:
            aside = new + ".old"
            os.rename(old, aside)
            try:
                os.rename(new, old)
            finally:
                if os.path.exists(old):
                    with suppress(OSError):
                        os.unlink(aside)
                else:
                    os.rename(aside, old)

    def swap_folders(first: str, second: str) -> bool:
        return False

    def most_open_files() -> int:
        return 8192  # the C runtime's limit

    def widen_pipe(descriptor: int, nbytes: int) -> None:
        """Leave the pipe as it is: only its maker can choose its size."""

    def new_pages(nbytes: int) -> mmap.mmap:
        return mmap.mmap(-1, nbytes)

    def after_fork(in_child: Callable[[], object]) -> None:
        """Do nothing, since no process is forked."""

else:
    import fcntl

    STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    PROBING = os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK  # opens a device without waiting for it
    _AT_FDCWD, _RENAME_EXCHANGE = -100, 2
    open_descriptor = os.open
    write_at = os.pwrite
    replace = os.replace

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        """Read into `buffer` from `offset` on, and return how many bytes came."""
        return os.preadv(descriptor, [buffer], offset)

    def sync(path: str) -> None:
        """Wait until a file's data, or a folder's names, are on the disk."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def swap_folders(first: str, second: str) -> bool:
        """Swap two folders in one step, as Linux can on most file systems. Say if that worked."""
        import ctypes

        swap = getattr(ctypes.CDLL(None), "renameat2", None)
        names = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
        return bool(swap and swap(*names, _RENAME_EXCHANGE) == 0)

    def most_open_files() -> int:
        return os.sysconf("SC_OPEN_MAX")

    def widen_pipe(descriptor: int, nbytes: int) -> None:
        """Ask Linux for a pipe that holds a whole chunk, which saves most context switches."""
        with suppress(AttributeError, OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, nbytes)

    def new_pages(nbytes: int) -> mmap.mmap:
        """Allocate memory that goes back to the system as soon as it is freed."""
        return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0))

    def after_fork(in_child: Callable[[], object]) -> None:
        os.register_at_fork(after_in_child=in_child)


@contextmanager
def writing_to_pipe() -> Iterator[None]:
    """Raise BrokenPipeError if the reader has gone. Windows calls that an invalid argument."""
    try:
        yield
    except OSError as error:
        if WINDOWS and error.errno == errno.EINVAL:
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
        raise


def is_console(descriptor: int) -> bool:
    """Say whether this is Windows' console, which takes Unicode only from Python's own stream."""
    return WINDOWS and is_terminal(descriptor)


def log_encoding() -> str | None:
    """Return the encoding for redirected text. Windows' own would lose most of Unicode."""
    if WINDOWS and "PYTHONIOENCODING" not in os.environ:
        return "utf-8"
    return getattr(sys.stdout or sys.stderr, "encoding", None)


def names_a_folder(path: str) -> bool:
    return path.endswith(("/", os.sep))
