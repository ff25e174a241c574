"""The protocol behind which the three devices stand."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

from qtool.ops.base import Kernel, Op


class Device:
    """A device module has one function, `open_device(selector: str) -> Device`.

    The selector is what follows the colon in `cl:gpu`, or "". It raises `DeviceError`, with the
    reason and the way out, if there is no such device.
    """

    name: str  # canonical: cpu-ref, cpu-vectorised or cl
    description: str  # the instruction set, or the device and its driver
    notice: str | None = None  # a warning, if this is not the device that a user would expect
    chunk_values = 1 << 18  # how many values a call should get
    any_chunk = False  # whether it may get more between arrays in memory, which need no buffers
    largest_chunk = 1 << 25  # and if so, up to how many; Ctrl-C waits for a chunk
    max_threads: int | None = None  # more callers than this gain nothing
    product_rows = 256  # how many rows of a matrix product a call should get
    fewest_product_rows = 1  # and how few, so that more threads have work

    def check(self) -> None:
        """Raise `DeviceError` if the device opens but can run nothing. This may take a while."""

    def prepare(self, op: Op) -> Kernel:
        """Return a kernel that equals `op.reference`, or raise `DeviceError` with the reason.

        This is called for every tensor, and by `qtool devices` for every type, so costly work
        waits for the kernel's first call. Any number of threads may call a kernel at once.
        A kernel may tally its own `upload`, `compute` and `download` seconds.
        """
        raise NotImplementedError


class SharedWork:
    """Numbered pieces of work that a kernel needs done once, such as packing a product's B."""

    def __init__(self, pieces: Iterable[int]) -> None:
        self._left = {piece: threading.Lock() for piece in pieces}

    def complete(self, do: Callable[[int], object]) -> None:
        """Do the pieces that no other thread has taken, then wait for the rest."""
        for wait in (False, True):
            for piece, lock in self._left.copy().items():
                if lock.acquire(wait):
                    try:
                        if piece in self._left:
                            do(piece)
                            del self._left[piece]
                    finally:
                        lock.release()
