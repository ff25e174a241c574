"""Threads that outlive a call, since starting them would take as long as a small job.

They are daemons, unlike an executor's: one that is stuck on a pipe must not hold up Ctrl-C.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import NamedTuple

from qtool import system

ROOT = ""  # of /proc and /sys

Inbox = SimpleQueue[tuple[Callable[[], None], threading.Event]]
_idle: list[tuple[threading.Thread, Inbox]] = []
system.after_fork(_idle.clear)


class Helper(NamedTuple):
    """A thread that was given a function, and the event that is set when the function ends."""

    thread: threading.Thread
    done: threading.Event


def usable_cpus() -> int:
    """Return how many CPUs this process may run on, and its container's quota pays for."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min([len(affinity(0)) if affinity else os.cpu_count() or 1, *_quotas(ROOT)])


@cache
def _quotas(root: str) -> list[int]:
    """Return the quota, in CPUs and rounded up, of each control group that holds this process."""
    quotas = []
    for line in _read(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # The groups above limit it too. A container may see its own group as the topmost.
        steps = group.rstrip("/").split("/")
        for depth in range(1, len(steps) + 1):
            folder = f"{root}/sys/fs/cgroup{mount}{'/'.join(steps[:depth])}"
            match " ".join(_read(f"{folder}/{name}") for name in files).split():
                case [quota, period] if quota.isdecimal():  # no limit is "max" or -1
                    quotas.append(-(-int(quota) // int(period)))
    return quotas


def _read(path: str) -> str:
    with suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read()
    return ""


def start(function: Callable[[], None]) -> Helper:
    """Run a function that raises nothing on another thread."""
    try:
        thread, inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        thread = threading.Thread(target=_serve, args=(inbox,), daemon=True)
        thread.start()
    helper = Helper(thread, threading.Event())
    inbox.put((function, helper.done))
    return helper


def _serve(inbox: Inbox) -> None:
    while True:
        function, done = inbox.get()
        function()
        del function  # it holds the caller's arrays
        _idle.append((threading.current_thread(), inbox))
        done.set()
