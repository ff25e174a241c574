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


@pytest.mark.parametrize("is_pipe", [False, True])
def test_an_interrupted_run_leaves_a_reading_thread_which_then_computes_nothing(stream, is_pipe):
    under_way, data_comes, ended = (threading.Event() for _ in range(3))
    computed = []

    class Slow(Reader):
        sequential = is_pipe

        def read(self, start, count, buffer):
            under_way.set()
            data_comes.wait(60)
            return buffer

    def read_and_compute():
        try:
            computed.append(stream.fetch(Slow(FLOAT32, (4,)), 0, 4))
        finally:
            ended.set()

    interrupt(stream, read_and_compute, under_way)
    assert not ended.is_set()
    data_comes.set()
    assert ended.wait(60) and not computed
