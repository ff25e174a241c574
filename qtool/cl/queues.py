"""Queues: each carries one chunk at a time to the device, through kernels, and back.

Each calling thread has a queue to itself, so one chunk's transfers overlap the work on the others.
Queues are kept for later calls, because pinning their memory is slow.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from qtool.cl.driver import Traits, cl
from qtool.cl.programs import TOTALS, Defines, Programs
from qtool.ops.base import Tally
from qtool.types.dtype import NDArray, Shape
from qtool.types.grid import ceil_div

Buffer = Any
PADDING = 128  # bytes: kernels read and write whole vectors


class GroupTooLarge(Exception):
    """The driver allows a kernel smaller work-groups than its device does. Holds that limit."""


def _capacity(nbytes: int) -> int:
    """Room to grow by up to an eighth, so that chunks of about one size share a buffer."""
    unit = max(4096, 1 << nbytes.bit_length() >> 4)
    return ceil_div(nbytes + PADDING, unit) * unit


class Queue:
    """An OpenCL command queue with its own buffers. Nothing is waited for until `finish`.

    A buffer is named by its role, such as "data" or "out". What it holds lasts for one chunk.
    """

    def __init__(self, programs: Programs, traits: Traits) -> None:
        self.programs, self.traits = programs, traits
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._commands = cl.CommandQueue(programs.context, properties=profiling)
        self._buffers: dict[str, Buffer] = {}
        self._pinned: dict[str, NDArray] = {}
        self._kernels: dict[object, Any] = {}  # a kernel holds its arguments, so it is not shared
        self._events: list[tuple[str, Any]] = []
        self._unused = self.buffer("unused", 0)  # pyopencl before 2026.1.3 takes no null argument
        self._deliveries: list[tuple[NDArray, NDArray]] = []

    def buffer(self, role: str, nbytes: int) -> Buffer:
        if role not in self._buffers or self._buffers[role].size < nbytes + PADDING:
            flags = cl.mem_flags.READ_WRITE
            self._buffers[role] = cl.Buffer(self.programs.context, flags, _capacity(nbytes))
        return self._buffers[role]

    def zeros(self, role: str, nbytes: int) -> Buffer:
        buffer = self.buffer(role, nbytes)
        cl.enqueue_fill_buffer(self._commands, buffer, np.uint32(0), 0, nbytes)
        return buffer

    def totals(self) -> Buffer:
        """Counters for the kernels to add to, which `finish` reads."""
        return self.zeros("totals", 4 * math.prod(TOTALS))

    def constant(self, array: NDArray) -> Buffer:
        """A copy of a small array, for all queues and chunks to read."""
        padded = np.concatenate([array.reshape(-1).view(np.uint8), np.zeros(PADDING, np.uint8)])
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.programs.context, flags, hostbuf=padded)

    def matrix(self, shape: Shape, pieces: Iterable[tuple[int, int, NDArray]]) -> Buffer:
        """A matrix of bytes for all queues to read: zeros, with each piece at a row and column."""
        buffer = cl.Buffer(self.programs.context, cl.mem_flags.READ_WRITE, math.prod(shape))
        cl.enqueue_fill_buffer(self._commands, buffer, np.uint32(0), 0, buffer.size)
        for row, column, piece in pieces:
            place = {"buffer_origin": (column, row), "buffer_pitches": shape[1:]}
            extent = {"host_origin": (0, 0), "region": piece.shape[::-1]}
            cl.enqueue_copy(self._commands, buffer, np.ascontiguousarray(piece), **place, **extent)
        return buffer

    def upload(self, role: str, array: NDArray | None, shape: Shape | None = None) -> Buffer:
        """Copy `array` to the device. A matrix may be padded with zeros to a larger `shape`."""
        if array is None:
            return None
        staged = self._staging(role, shape or array.shape, array.dtype)
        if shape:
            rows, columns = array.shape
            staged[:rows, :columns], staged[:rows, columns:], staged[rows:] = array, 0, 0
        else:
            staged[:] = array
        buffer = self.buffer(role, staged.nbytes)
        self._copy("upload", buffer, staged)
        return buffer

    def download(self, role: str, array: NDArray, pitch: int | None = None) -> None:
        """Fill `array` by the end of `finish`. A matrix's rows may be `pitch` items apart."""
        staged = self._staging(role, (len(array), pitch) if pitch else array.shape, array.dtype)
        self._copy("download", staged, self._buffers[role])
        self._deliveries.append((array, staged[..., : array.shape[-1]]))

    def launch(self, name: str, defines: Defines, groups: Shape, *arguments: object) -> None:
        """Start `groups` work-groups. Arguments are buffers, None, uints, and arrays as structs."""
        key, size = (name, *defines.items()), defines.get("GROUP_SIZE", self.traits.group_size)
        if key not in self._kernels:
            self._kernels[key] = self.programs.kernel(name, defines, self.traits)
            query = cl.kernel_work_group_info.WORK_GROUP_SIZE
            limit = self._kernels[key].get_work_group_info(query, self.programs.device)
            if size > limit:
                self._commands.finish()
                raise GroupTooLarge(limit)
        kernel, group = self._kernels[key], (size, 1)[: len(groups)]
        for index, value in enumerate(arguments):
            value = self._unused if value is None else value
            kernel.set_arg(index, np.uint32(value) if isinstance(value, int) else value)
        event = cl.enqueue_nd_range_kernel(self._commands, kernel, groups, group, g_times_l=True)
        self._events.append(("compute", event))

    def finish(self, counted: bool = True) -> Tally:
        """Wait for all commands. The tally has their times, and the totals if there are any."""
        counts = np.zeros(TOTALS, np.uint32)
        if counted:
            self.download("totals", counts)
        events, deliveries = self._events, self._deliveries
        self._events, self._deliveries = [], []
        cl.wait_for_events([event for _, event in events])  # unlike clFinish, it reports failures
        for array, staged in deliveries:
            array[...] = staged
        saturated, nans, unfit, subnormal = counts[:, :4].sum(axis=0).tolist()
        tally = Tally(saturated, nans, unfit, subnormal)
        start, end = cl.profiling_info.START, cl.profiling_info.END
        for phase, event in events:
            nanoseconds = event.get_profiling_info(end) - event.get_profiling_info(start)
            tally.spend(phase, nanoseconds * 1e-9)
        return tally

    def _copy(self, phase: str, to: object, source: object) -> None:
        self._events.append((phase, cl.enqueue_copy(self._commands, to, source, is_blocking=False)))

    def _staging(self, role: str, shape: Shape, dtype: np.dtype[Any]) -> NDArray:
        """Pinned memory: transfers from it are several times as fast, and do not block."""
        nbytes = math.prod(shape) * dtype.itemsize
        if role not in self._pinned or self._pinned[role].size < nbytes:
            flags, size = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, _capacity(nbytes)
            buffer = cl.Buffer(self.programs.context, flags, size)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            self._pinned[role] = cl.enqueue_map_buffer(
                self._commands, buffer, access, 0, size, "u1"
            )[0]
        return self._pinned[role][:nbytes].view(dtype).reshape(shape)
