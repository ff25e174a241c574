"""Takes many runs of a model forward together.

Each run is the model's own `forward` in a greenlet, which its watcher pauses before a product.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet

from qtool.models.frameworks.watcher import Watcher


class Run(Watcher):
    """A watcher that can pause its run of the model."""

    stop: Hashable | None = None  # where it waits; None once it has ended
    greenlet: Any

    def pause(self, stop: Hashable) -> None:
        """Wait for `resume`. PyTorch has set this watcher aside by now, so no other run sees it."""
        self.stop = stop
        getcurrent().parent.switch()

    def resume(self) -> None:
        self.stop = None
        self.greenlet.switch()


@contextmanager
def started(runs: Iterable[tuple[Run, Any]], forward: Callable[[Any, Run], Any]) -> Iterator[None]:
    """Take each run, with its batch, to its first stop."""
    with ExitStack() as stack:
        for run, batch in runs:
            run.greenlet = greenlet(partial(forward, batch, run))
            run.greenlet.watcher = run
            stack.callback(run.greenlet.throw)  # after an error, this frees what the run holds
            run.resume()
        yield
