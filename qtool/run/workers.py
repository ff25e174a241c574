"""Threads that outlive a call, since starting them would take as long as a small job.

They are daemons, unlike an executor's: one that is stuck on a pipe must not hold up Ctrl-C.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

_idle: list[SimpleQueue[tuple[Callable[[], None], threading.Event]]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def start(function: Callable[[], None]) -> threading.Event:
    """Run a function that raises nothing on another thread. The event is set when it ends."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
    done = threading.Event()
    inbox.put((function, done))
    return done


def _serve(inbox: SimpleQueue[tuple[Callable[[], None], threading.Event]]) -> None:
    while True:
        function, done = inbox.get()
        function()
        del function  # it holds the caller's arrays
        _idle.append(inbox)
        done.set()
