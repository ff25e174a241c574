"""Transfers between arrays and a device's buffers, through a ring of pinned memory.

A GPU reaches only pinned memory at the speed of its bus, and pinning an array takes longer than
copying it. So an array is copied through the ring in pieces, while the piece before is on the bus.
Pieces are large, since each is one more command for the driver.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from qtool.cl.driver import cl
from qtool.cl.tuning import Tuning
from qtool.types.dtype import NDArray

Event = Any


class Staging:
    """The ring of one command queue. Arrays are contiguous."""

    def __init__(self, commands: Any, tuning: Tuning) -> None:
        self._commands, self._piece_bytes = commands, tuning.piece_bytes
        self._blocking = tuning.pieces == 1  # there is no other piece to fill meanwhile
        self._flushes = tuning.flushes and not self._blocking
        self._ring = [self._pin() for _ in range(tuning.pieces)]
        self._free = self._ring.copy()
        # Each transfer under way: its event, its pinned memory, and where a download belongs.
        self._busy: deque[tuple[Event, NDArray, NDArray | None]] = deque()

    def upload(self, buffer: Any, array: NDArray) -> list[Event]:
        events = []
        for start, piece in self._pieces(array):
            pinned = self._take()
            staged = pinned[: piece.size]
            staged[:] = piece
            events.append(self._transfer(buffer, staged, dst_offset=start))
            self._busy.append((events[-1], pinned, None))
        return events

    def download(self, buffer: Any, array: NDArray) -> list[Event]:
        """Start copying `buffer` into `array`, which is complete after `drain`."""
        events = []
        for start, piece in self._pieces(array):
            pinned = self._take()
            events.append(self._transfer(pinned[: piece.size], buffer, src_offset=start))
            self._busy.append((events[-1], pinned, piece))
        return events

    def drain(self) -> None:
        while self._busy:
            self._free.append(self._complete_oldest())

    def unpin(self) -> None:
        """Queue the ring's release, which pyopencl would otherwise do at some later time."""
        for pinned in self._ring:
            mapping: Any = pinned.base
            mapping.release()

    def _pieces(self, array: NDArray) -> list[tuple[int, NDArray]]:
        data, step = np.frombuffer(array, np.uint8), self._piece_bytes
        return [(start, data[start : start + step]) for start in range(0, data.size, step)]

    def _transfer(self, to: object, source: object, **offset: int) -> Event:
        event = cl.enqueue_copy(self._commands, to, source, is_blocking=self._blocking, **offset)
        if self._flushes:
            self._commands.flush()
        return event

    def _take(self) -> NDArray:
        return self._free.pop() if self._free else self._complete_oldest()

    def _complete_oldest(self) -> NDArray:
        event, pinned, destination = self._busy.popleft()
        if event.command_execution_status != cl.command_execution_status.COMPLETE:
            event.wait()  # even a needless wait gives up Python's lock, which is slow to get back
        if destination is not None:
            destination[:] = pinned[: destination.size]
        return pinned

    def _pin(self) -> NDArray:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        buffer = cl.Buffer(self._commands.context, flags, self._piece_bytes)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        pinned: NDArray = cl.enqueue_map_buffer(
            self._commands, buffer, access, 0, self._piece_bytes, np.uint8
        )[0]
        return pinned
