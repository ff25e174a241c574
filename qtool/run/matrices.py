"""Shares the host's work on several matrices among the threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from qtool.ops.sharing import Result, results_of
from qtool.run.blas import one_blas_thread
from qtool.run.stream import Stream

MOST_FOR_ONE_THREAD = 1 << 23  # weights: each thread holds its matrix, and several copies of it


@one_blas_thread()
def each_matrix(
    stream: Stream, sizes: Sequence[int], work: Callable[[int, Stream], Result]
) -> list[Result]:
    """Return what `work` gives for each matrix, which it is told by number, with a new branch.

    A small matrix has too few parts to keep many threads busy, so it gets one thread. Large ones
    take all threads in turn.
    """
    numbers = range(len(sizes))
    small = [n for n in numbers if sizes[n] <= MOST_FOR_ONE_THREAD and len(sizes) > 1]
    found = results_of(small, lambda number: work(number, stream.branch(1)), stream.each)
    done = dict(zip(small, found, strict=True))
    return [done[n] if n in done else work(n, stream.branch()) for n in numbers]
