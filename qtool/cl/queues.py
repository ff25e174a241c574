"""Queues: each carries one chunk at a time to the device, through kernels, and back.

Each calling thread has a queue to itself, so one chunk's transfers overlap the work on the others.
Queues are kept for later calls, because making their buffers is slow. A chunk takes as few commands
as it can: NVIDIA's driver runs those of all queues on one thread, and a small one holds it up too.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from qtool.cl.driver import Traits, cl
from qtool.cl.programs import TOTALS, Defines, Programs
from qtool.cl.staging import Event, Staging
from qtool.ops.base import Tally
from qtool.types.dtype import NDArray, Shape
from qtool.types.grid import ceil_div

Buffer = Any
PADDING = 128  # bytes: kernels read and write whole vectors
REMEMBERED = 1 << 16  # bytes: a queue compares parameters up to this size with the ones it has


class GroupTooLarge(Exception):
    """The driver allows a kernel smaller work-groups than its device does. Holds that limit."""


def _capacity(nbytes: int) -> int:
    """Round a size up by at most an eighth, so that similar chunks share a buffer."""
    unit = max(4096, 1 << nbytes.bit_length() >> 4)
    return ceil_div(nbytes + PADDING, unit) * unit


class Queue:
    """An OpenCL command queue with its own buffers. Its work is complete after `finish`.

    A buffer is named by its role, such as "data" or "out". What it holds lasts for one chunk.
    """

    def __init__(self, programs: Programs, traits: Traits, spares: dict[str, Buffer]) -> None:
        """Make a queue. All queues of a device share `spares`, which `lasting` explains."""
        self.programs, self.traits, self._spares = programs, traits, spares
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._commands = cl.CommandQueue(programs.context, properties=profiling)
        self._staging = Staging(self._commands, traits.tuning)
        self._buffers: dict[str, Buffer] = {}
        self._parameters: dict[str, bytes] = {}  # what the buffers of these roles hold
        self._kernels: dict[object, Any] = {}  # found here without putting their source together
        self._events: dict[str, list[Event]] = defaultdict(list)  # by phase
        self._unused = self.buffer("unused", 0)  # pyopencl before 2026.1.3 takes no null argument
        # Counters for the kernels to add to. They run on: `finish` gives what they have gained.
        self._counts = np.zeros(TOTALS, np.uint32)
        self.totals = self.zeros("totals", self._counts.nbytes)

    def buffer(self, role: str, nbytes: int) -> Buffer:
        self._parameters.pop(role, None)
        self._buffers[role] = self._large_enough(self._buffers.get(role), nbytes)
        return self._buffers[role]

    def lasting(self, owner: object, role: str, nbytes: int) -> Buffer:
        """Return a buffer for all queues and chunks. When `owner` is gone, the next one gets it."""
        buffer = self._large_enough(self._spares.pop(role, None), nbytes)
        weakref.finalize(owner, self._spares.__setitem__, role, buffer).atexit = False
        return buffer

    def constant(self, owner: object, role: str, array: NDArray) -> Buffer:
        """Return a `lasting` copy of a small array."""
        padded = np.concatenate([array.reshape(-1).view(np.uint8), np.zeros(PADDING, np.uint8)])
        buffer = self.lasting(owner, role, array.nbytes)
        self._events["upload"] += self._staging.upload(buffer, padded)
        self._staging.drain()
        return buffer

    def clear(self, buffer: Buffer, nbytes: int) -> Buffer:
        cl.enqueue_fill_buffer(self._commands, buffer, np.uint32(0), 0, nbytes)
        return buffer

    def zeros(self, role: str, nbytes: int) -> Buffer:
        return self.clear(self.buffer(role, nbytes), nbytes)

    def upload(self, role: str, array: NDArray | None) -> Buffer:
        if array is None:
            return None
        buffer = self.buffer(role, array.nbytes)
        self._events["upload"] += self._staging.upload(buffer, np.ascontiguousarray(array))
        return buffer

    def parameters(self, role: str, array: NDArray | None) -> Buffer:
        """Upload an array that kernels only read, unless it is the same as for the chunk before."""
        if array is None or array.nbytes > REMEMBERED:
            return self.upload(role, array)
        if self._parameters.get(role) != (content := array.tobytes()):
            self.upload(role, array)
            self._parameters[role] = content
        return self._buffers[role]

    def download(self, role: str, array: NDArray) -> None:
        """Fill `array` by the end of `finish`."""
        self._events["download"] += self._staging.download(self._buffers[role], array)

    def launch(self, name: str, defines: Defines, groups: Shape, *arguments: object) -> None:
        """Start `groups` work-groups. Arguments are buffers, None, uints, and arrays as structs."""
        key, size = (name, *defines.items()), defines.get("GROUP_SIZE", self.traits.group_size)
        if key not in self._kernels:
            self._kernels[key] = self.programs.kernel(name, defines, self.traits, arguments)
            query = cl.kernel_work_group_info.WORK_GROUP_SIZE
            limit = self._kernels[key].get_work_group_info(query, self.programs.device)
            if size > limit:
                raise GroupTooLarge(limit)
        kernel, group = self._kernels[key], (size, 1)[: len(groups)]
        with self.programs.launching:
            kernel.set_args(*[self._unused if value is None else value for value in arguments])
            event = cl.enqueue_nd_range_kernel(
                self._commands, kernel, groups, group, g_times_l=True
            )
        self._events["compute"].append(event)

    def finish(self, counted: bool = True) -> Tally:
        """Wait for all commands, and return a tally with their times and any totals."""
        before = self._counts.copy()
        if counted:
            self.download("totals", self._counts)
        self._staging.drain()
        events, self._events = self._events, defaultdict(list)
        if events["compute"]:
            cl.wait_for_events(events["compute"])  # unlike clFinish, it reports failures
        saturated, nans, unfit, subnormal = (self._counts - before)[:, :4].sum(axis=0).tolist()
        tally = Tally(saturated, nans, unfit, subnormal)
        for phase, of_phase in events.items():
            tally.spend(phase, 1e-9 * sum(map(_nanoseconds, of_phase)))
        return tally

    def close(self) -> None:
        """Give up a queue whose chunk failed, and leave the driver no work to do at exit."""
        with suppress(cl.Error):  # the first failure is the one to report
            self._staging.unpin()
            self._commands.finish()

    def _large_enough(self, buffer: Buffer, nbytes: int) -> Buffer:
        if buffer is None or buffer.size < nbytes + PADDING:
            return cl.Buffer(self.programs.context, cl.mem_flags.READ_WRITE, _capacity(nbytes))
        return buffer


def _nanoseconds(event: Event) -> int:
    start = event.get_profiling_info(cl.profiling_info.START)
    return int(event.get_profiling_info(cl.profiling_info.END) - start)
