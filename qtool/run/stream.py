"""Moves chunks through kernels. Each thread reads, computes and writes its own, so all overlap.

`map` fills a Writer from a Reader, and `each` shares any work among the threads. A `Computed`
Reader runs a kernel as it is read, so ops chain without a copy.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar, cast

import numpy as np

from qtool.arrays import Header, Memory, Reader, Writer
from qtool.devices import open_device
from qtool.devices.base import Device
from qtool.errors import Error, InputError
from qtool.ops.base import Chunk, Kernel, Op, Tally
from qtool.run import workers
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.grid import ceil_div

Item = TypeVar("Item")
Compute = Callable[[int, int, NDArray], None]
# Times the threads, the least that a chunk is halved to: for each, they queue for Python's lock.
HALVED_VALUES = 1 << 20


class _Cancelled(Exception):
    """Another thread has failed."""


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[object, NDArray] = {}


class Stream:
    """A device with its threads. Each job takes a `branch`, which has a tally of its own."""

    def __init__(
        self, device: Device, threads: int | None = None, spool_folder: Path | None = None
    ) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"--threads must be 1 or more, not {threads}")
        wanted = int(threads or workers.usable_cpus())
        self.device, self.spool_folder = device, spool_folder
        self.threads = min(wanted, device.max_threads or wanted)
        self.advance: Callable[[int], None] = lambda values: None
        forced = os.environ.get("QTOOL_CHUNK", "")
        if forced and not (forced.isdecimal() and int(forced)):
            raise InputError(f"QTOOL_CHUNK must be a number of values, not {forced!r}")
        self.forced_chunk = int(forced or 0)
        # Whole bytes of any packing.
        self.chunk_values = 4 * ceil_div(self.forced_chunk or device.chunk_values, 4)
        self.tally = Tally()
        self._sharing = 1  # the threads at work in this branch, whose times are averaged
        # All branches share the rest.
        self._kernels: dict[Op, Kernel] = {}
        self._once: dict[object, tuple[threading.Lock, list[Any]]] = {}
        self._scratch = _Scratch()
        self._failed, self._interrupted = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._turn = threading.Condition()
        self._positions: dict[Reader | Writer, int] = {}
        self._in_transfer: dict[threading.Thread, Reader | Writer] = {}

    def branch(self, threads: int | None = None) -> Stream:
        branch = object.__new__(Stream)
        branch.__dict__ = self.__dict__.copy()
        branch.tally, branch.threads, branch._sharing = Tally(), threads or self.threads, 1
        return branch

    def kernel(self, op: Op) -> Kernel:
        return self._kernels.get(op) or self._kernels.setdefault(op, self.device.prepare(op))

    def host_kernel(self, op: Op) -> Kernel:
        """Return the kernel of an op that is no work for OpenCL, and that reports name as such."""
        if op not in self._kernels and self.device.name == "cl":
            self._kernels[op] = open_device("auto")[0].prepare(op)
        return self.kernel(op)

    def call(self, op: Op, chunk: Chunk) -> Tally:
        return self.timed(self.kernel(op), chunk)

    def timed(self, kernel: Kernel, chunk: Chunk) -> Tally:
        """Run a kernel. Its time goes to `tally` at once, and its counts only through `count`."""
        started = perf_counter()
        tally = kernel(chunk)
        if tally.seconds:
            self.count(Tally(seconds=tally.seconds))
            tally.seconds = {}
        else:
            self._spend("compute", started)
        return tally

    def count(self, tally: Tally) -> Tally:
        with self._lock:
            self.tally.add(tally)
        return tally

    def once(self, key: object, compute: Callable[[], Item]) -> Item:
        """Return a result that several jobs need.

        The first to ask computes it, and the others wait.
        """
        lock, results = self._once.setdefault(key, (threading.Lock(), []))
        with lock:
            if not results:
                results.append(compute())
        return cast(Item, results[0])

    def parts(self, span: range, reader: Reader, *others: Header) -> Iterator[range]:
        """Cut `span` into chunks. Large ones halve toward its end, so threads finish together."""
        among = reader.size
        while (left := span.stop - span.start) > self.chunk_values:
            if among // 2 >= max(left, 2 * self.threads**2 * HALVED_VALUES):
                among //= 2
            step = self.step(reader, *others, among=among)
            yield span[:step]
            span = span[step:]
        if span:
            yield span

    def step(self, reader: Reader, *others: Header, among: int | None = None) -> int:
        """Return the chunk size between these arrays: large if none of them needs a buffer."""
        step = self.chunk_values
        direct = isinstance(reader, Memory) and all(isinstance(other, Memory) for other in others)
        if direct and self.device.any_chunk and not self.forced_chunk:
            share = ceil_div(among or reader.size, 2 * self.threads * step)
            step = max(step, min(share * step, self.device.largest_chunk))
        return step + -step % math.lcm(reader.group, *[other.dtype.group for other in others])

    def buffer(self, role: object, dtype: DType, count: int) -> NDArray:
        """Return this thread's scratch space for `role`."""
        nbytes, buffers = dtype.nbytes(count), self._scratch.buffers
        if role not in buffers or buffers[role].size < nbytes:
            buffers[role] = np.empty(nbytes, np.uint8)
        return buffers[role][:nbytes].view(dtype.storage)

    def fetch(self, reader: Reader, start: int, count: int, role: object = "in") -> NDArray:
        """Return a chunk that stays valid until this thread fetches for the same role again."""
        if isinstance(reader, Memory):
            return reader.view(start, count)
        return self._read(reader, start, count, self.buffer(role, reader.dtype, count))

    def map(self, reader: Reader, writer: Writer, parts: Iterable[range] | None = None) -> None:
        def move(part: range) -> None:
            start, count = part.start, len(part)
            if isinstance(writer, Memory):
                buffer = writer.view(start, count)
            else:
                buffer = self.buffer("out", reader.dtype, count)
            data = self._read(reader, start, count, buffer)
            if data is not buffer or not isinstance(writer, Memory):
                self._phase("write", writer, start, count, lambda: writer.write(start, data))
            self.advance(count)

        if parts is None:
            source = reader.source or reader if isinstance(reader, Computed) else reader
            parts = self.parts(range(reader.size), source, writer)
        self.each(parts, move)

    def through(self, source: Reader, dtype: DType, apply: Callable[[Chunk], object]) -> Reader:
        """Return what `apply` makes of each chunk of `source`."""

        # Each link of a chain needs a scratch buffer of its own.
        link, depth = source, 0
        while isinstance(link, Computed) and link.source:
            link, depth = link.source, depth + 1

        def compute(start: int, count: int, buffer: NDArray) -> None:
            apply(Chunk(start, count, self.fetch(source, start, count, depth), buffer))

        return Computed(dtype, source.shape, compute, source)

    def each(self, items: Iterable[Item], work: Callable[[Item], None]) -> None:
        """Hand the items out in order. Of several failures, the earliest item's is raised."""
        if self.threads == 1:
            for item in items:
                if self._failed.is_set():
                    raise _Cancelled
                work(item)
            return
        rest = enumerate(items)  # lazy: a pipe's header can promise any number of chunks
        first = list(islice(rest, self.threads))
        queue, lock = chain(first, rest), threading.Lock()
        errors: dict[int, Exception] = {}

        def serve() -> None:
            index = 0
            try:
                while not self._failed.is_set():
                    with lock:
                        numbered = next(queue, None)
                    if numbered is None:
                        break
                    index, item = numbered
                    work(item)
            except _Cancelled:
                pass
            except Exception as error:
                errors[index] = error
                self._fail()

        self._sharing = max(1, len(first))
        helpers = []
        try:
            for _ in first[1:]:
                helpers.append(workers.start(serve))
            serve()
            self._wait_for(helpers)
        except BaseException:  # a signal
            self._interrupted.set()
            self._fail()
            self._wait_for(helpers)
            raise
        self._sharing = 1
        if errors:
            raise errors[min(errors)]
        if self._failed.is_set():
            raise _Cancelled

    def _wait_for(self, helpers: list[workers.Helper]) -> None:
        """Wait until the helpers end: one inside a driver would abort the process at its exit.

        After a failure, one that a pipe holds up is left. After a signal, so is any that reads or
        writes, since a read may decode a whole file. Closing the files ends those.
        """
        for thread, done in helpers:
            while not done.wait(0.05):
                array = self._in_transfer.get(thread)
                ending = self._failed if array and array.sequential else self._interrupted
                if array and ending.is_set():
                    break

    def _read(self, reader: Reader, start: int, count: int, buffer: NDArray) -> NDArray:
        if not count:
            return buffer
        if isinstance(reader, Computed):
            return reader.read(start, count, buffer)
        return self._phase("read", reader, start, count, lambda: reader.read(start, count, buffer))

    def _phase(
        self, phase: str, array: Reader | Writer, start: int, count: int, work: Callable[[], Item]
    ) -> Item:
        """Time a read or a write, which first waits for its turn if the array is sequential."""
        thread = threading.current_thread()
        self._in_transfer[thread] = array
        try:
            if array.sequential:
                self._wait_for_turn(array, start)
            started = perf_counter()
            result = work()
        except Error as error:
            error.located = True  # only files fail here, and their errors name them
            raise
        finally:
            self._in_transfer.pop(thread, None)
        if self._interrupted.is_set():  # this thread may have been left, and must start no kernel
            raise _Cancelled
        self._spend(phase, started)
        if array.sequential:
            with self._turn:
                self._positions[array] = start + count
                self._turn.notify_all()
        return result

    def _wait_for_turn(self, array: Reader | Writer, start: int) -> None:
        with self._turn:
            self._turn.wait_for(
                lambda: self._failed.is_set() or self._positions.setdefault(array, 0) == start
            )
        if self._failed.is_set():
            raise _Cancelled

    def _spend(self, phase: str, started: float) -> None:
        with self._lock:
            self.tally.spend(phase, (perf_counter() - started) / self._sharing)

    def _fail(self) -> None:
        with self._turn:
            self._failed.set()
            self._turn.notify_all()


class Computed(Reader):
    """An array whose chunks `compute(start, count, buffer)` fills, from those of `source`."""

    def __init__(self, dtype: DType, shape: Shape, compute: Compute, source: Reader | None = None):
        super().__init__(dtype, shape)
        self.compute, self.source = compute, source

    @property
    def group(self) -> int:
        return math.lcm(self.dtype.group, self.source.group if self.source else 1)

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        self.compute(start, count, buffer)
        return buffer


def cut(part: range, step: int) -> Iterator[range]:
    return (range(start, min(start + step, part.stop)) for start in part[::step])
