"""Moves chunks through kernels. Each thread reads, computes and writes its own, so all overlap.

There are two primitives: `map` fills a Writer from a Reader, and `reduce` shows a Reader's chunks
to a function. A `Computed` Reader runs a kernel as it is read, so ops chain without a copy.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from time import perf_counter
from typing import TypeVar

from qtool.arrays import Memory, Reader, Writer
from qtool.devices.base import Device
from qtool.errors import InputError
from qtool.ops.base import Chunk, Kernel, Op, Tally
from qtool.run import workers
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.grid import ceil_div

Item = TypeVar("Item")


class _Cancelled(Exception):
    """Another thread has failed."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tally = Tally()
        self.sharing = 1  # threads at work on the same tensor
        self.nested = False  # whether the other threads are busy with work like ours
        self.buffers: dict[object, NDArray] = {}


class Stream:
    def __init__(self, device: Device, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"--threads must be 1 or more, not {threads}")
        wanted = threads or workers.usable_cpus()
        self.device = device
        self.threads = min(wanted, device.max_threads or wanted)
        self.advance: Callable[[int], None] = lambda values: None
        forced = os.environ.get("QTOOL_CHUNK", "")
        if forced and not (forced.isdecimal() and int(forced)):
            raise InputError(f"QTOOL_CHUNK must be a number of values, not {forced!r}")
        self.forced_chunk = int(forced or 0)
        self.chunk_values = 2 * ceil_div(self.forced_chunk or device.chunk_values, 2)
        self._kernels: dict[Op, Kernel] = {}
        self._thread = _Thread()
        self._failed = False
        self._turn = threading.Condition()
        self._positions: dict[Reader | Writer, int] = {}

    def kernel(self, op: Op) -> Kernel:
        kernel = self._kernels.get(op)
        if kernel is None:
            kernel = self._kernels[op] = self.device.prepare(op)
        return kernel

    def call(self, op: Op, chunk: Chunk, counted: bool = True) -> Tally:
        """Run a kernel. Its time goes to the tally of the work in hand; if `counted`, all does."""
        started = perf_counter()
        tally = self.kernel(op)(chunk)
        if not tally.seconds:
            self._spend("compute", started)
        self._thread.tally.add(tally if counted else Tally(seconds=tally.seconds))
        return tally

    def step(self, *arrays: Reader | Writer) -> int:
        """The chunk size between these arrays: large if none of them needs a buffer."""
        direct = all(isinstance(array, Memory) for array in arrays)
        if self.forced_chunk or not (direct and self.device.any_chunk):
            return self.chunk_values
        share = ceil_div(arrays[0].size, 2 * self.threads * self.chunk_values)
        return max(self.chunk_values, min(share * self.chunk_values, self.device.largest_chunk))

    def buffer(self, role: object, dtype: DType, count: int) -> NDArray:
        """This thread's scratch space for `role`."""
        nbytes, buffers = dtype.nbytes(count), self._thread.buffers
        if role not in buffers or buffers[role].size < nbytes:
            buffers[role] = self.device.buffer(nbytes)
        return buffers[role][:nbytes].view(dtype.storage)

    def fetch(self, reader: Reader, start: int, count: int, role: object = "in") -> NDArray:
        """A chunk that stays valid until this thread fetches for the same role again."""
        if isinstance(reader, Memory):
            return reader.view(start, count)
        return self._read(reader, start, count, self.buffer(role, reader.dtype, count))

    def map(self, reader: Reader, writer: Writer, runs: Iterable[range] | None = None) -> Tally:
        def move(run: range) -> None:
            start, count = run.start, len(run)
            if isinstance(writer, Memory):
                buffer = writer.view(start, count)
            else:
                buffer = self.buffer("out", reader.dtype, count)
            data = self._read(reader, start, count, buffer)
            if data is not buffer or not isinstance(writer, Memory):
                with self._phase("write", writer, start, count):
                    writer.write(start, data)
            self.advance(count)

        if runs is None:
            source = reader.source if isinstance(reader, Computed) else reader
            runs = cut(range(reader.size), self.step(source, writer))
        return self.each(runs, move)

    def reduce(
        self, reader: Reader, visit: Callable[[int, int, NDArray], None], runs: Iterable[range]
    ) -> Tally:
        """Call `visit(start, count, data)` for each run, on any thread and in any order."""
        return self.each(
            runs, lambda run: visit(run.start, len(run), self.fetch(reader, run.start, len(run)))
        )

    def each(self, items: Iterable[Item], work: Callable[[Item], None]) -> Tally:
        """Hand the items out in order. Of several failures, the earliest item's is raised."""
        thread = self._thread
        rest = enumerate(items)  # lazy: a pipe's header can promise any number of chunks
        first = list(islice(rest, 1 if thread.nested else self.threads))
        count, queue, lock = max(1, len(first)), chain(first, rest), threading.Lock()
        tallies = [Tally() for _ in range(count)]
        errors: dict[int, BaseException] = {}
        spare = iter(tallies)

        def serve() -> None:
            before = thread.tally, thread.sharing, thread.nested
            thread.tally, thread.sharing = next(spare), count
            thread.nested = thread.nested or count > 1
            index = 0
            try:
                while not self._failed:
                    with lock:
                        numbered = next(queue, None)
                    if numbered is None:
                        break
                    index, item = numbered
                    work(item)
            except _Cancelled:
                pass
            except BaseException as error:
                errors[index if isinstance(error, Exception) else -1] = error
                self._fail()
            finally:
                thread.tally, thread.sharing, thread.nested = before

        helpers = [workers.start(serve) for _ in range(count - 1)]
        try:
            serve()
            for done in helpers:
                # After a failure, a thread that is blocked on a pipe is not waited for.
                while not done.wait(0.5) and not (self._failed and self._positions):
                    pass
        except BaseException:
            self._fail()
            raise
        if errors:
            raise errors[min(errors)]
        if self._failed:
            raise _Cancelled
        for other in tallies[1:]:
            tallies[0].add(other)
        return tallies[0]

    def _read(self, reader: Reader, start: int, count: int, buffer: NDArray) -> NDArray:
        if not count:
            return buffer
        if isinstance(reader, Computed):
            return reader.read(start, count, buffer)
        with self._phase("read", reader, start, count):
            return reader.read(start, count, buffer)

    @contextmanager
    def _phase(self, phase: str, array: Reader | Writer, start: int, count: int) -> Iterator[None]:
        """Time a read or a write, which first waits for its turn if the array is sequential."""
        if array.sequential:
            with self._turn:
                self._turn.wait_for(
                    lambda: self._failed or self._positions.setdefault(array, 0) == start
                )
            if self._failed:
                raise _Cancelled
        started = perf_counter()
        yield
        self._spend(phase, started)
        if array.sequential:
            with self._turn:
                self._positions[array] = start + count
                self._turn.notify_all()

    def _spend(self, phase: str, started: float) -> None:
        self._thread.tally.spend(phase, (perf_counter() - started) / self._thread.sharing)

    def _fail(self) -> None:
        with self._turn:
            self._failed = True
            self._turn.notify_all()


class Computed(Reader):
    """What `compute` makes of each chunk of `source`."""

    def __init__(
        self,
        stream: Stream,
        source: Reader,
        dtype: DType,
        compute: Callable[[Chunk], object],
        shape: Shape | None = None,
    ) -> None:
        super().__init__(dtype, source.shape if shape is None else shape)
        self.stream, self.source, self.compute = stream, source, compute
        self.depth: int = source.depth + 1 if isinstance(source, Computed) else 0

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        # The sizes differ for a matrix product, whose chunks are whole rows on both sides.
        first, length = (n * self.source.size // self.size for n in (start, count))
        data = self.stream.fetch(self.source, first, length, self.depth)
        self.compute(Chunk(start, count, data, buffer))
        return buffer


def cut(run: range, step: int) -> Iterator[range]:
    return (range(start, min(start + step, run.stop)) for start in run[::step])
