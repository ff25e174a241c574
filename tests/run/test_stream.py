"""What the stream's threads may still be doing when a signal has ended a run."""

import threading
import time

import pytest

from qtool.arrays import Reader
from qtool.devices import open_device
from qtool.run.stream import Stream
from qtool.types.table import FLOAT32


@pytest.fixture
def stream():
    return Stream(open_device("cpu-ref")[0], threads=2)


def interrupt(stream, helpers_work, under_way):
    """Raise KeyboardInterrupt on this thread, once the other thread's work is under way."""
    caller = threading.current_thread()

    def work(item):
        if threading.current_thread() is caller:
            assert under_way.wait(60)
            raise KeyboardInterrupt
        helpers_work()

    with pytest.raises(KeyboardInterrupt):
        stream.each(range(100), work)


def test_an_interrupted_run_waits_for_the_chunks_under_way_and_starts_no_more(stream):
    under_way, finished = threading.Event(), []

    def compute():
        under_way.set()
        assert stream._failed.wait(60)
        time.sleep(0.3)
        finished.append(True)

    interrupt(stream, compute, under_way)
    assert finished == [True]


def test_an_interrupted_run_leaves_a_thread_that_waits_for_a_pipe(stream):
    under_way, data_comes, finished = threading.Event(), threading.Event(), []

    class SilentPipe(Reader):
        sequential = True

        def read(self, start, count, buffer):
            under_way.set()
            finished.append(data_comes.wait(60))
            return buffer

    interrupt(stream, lambda: stream.fetch(SilentPipe(FLOAT32, (4,)), 0, 4), under_way)
    assert not finished
    data_comes.set()
