"""Keeps NumPy's BLAS to one thread while qtool's own threads call it.

Otherwise each of them would start work on every core, which takes several times as long.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

_lock = threading.Lock()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Set the limit unless it holds already, and lift it again on the same thread.

    Some builds of BLAS have one limit for the process, and others one for each thread. So this is
    called both by a thread that shares work out, and by those that do it.
    """
    with ExitStack() as stack:
        with _lock:
            if any(library["num_threads"] != 1 for library in _libraries().info()):
                stack.enter_context(_libraries().limit(limits=1))
        yield


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
