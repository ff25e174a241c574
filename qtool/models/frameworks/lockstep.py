"""Takes all batches through a model together, one block at a time.

Each batch runs the model's own `forward` in a greenlet, which pauses before every block. So no
family needs code here, whatever its blocks hand to each other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from greenlet import getcurrent, greenlet

_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict)


class Lockstep:
    """Only the current block, and what lies outside the blocks, is on `device` and in `dtype`."""

    def __init__(self, model: Any, device: Any, dtype: Any | None) -> None:
        self._model, self._device, self._dtype = model, device, dtype
        self._blocks = list(dict.fromkeys(_blocks_of(model)))

    def run(
        self, calls: Sequence[Callable[[], None]], advance: Callable[[], None] = lambda: None
    ) -> Iterator[Any]:
        """Yield each block once all calls are past it. `advance` counts each one's steps."""
        main, runs = getcurrent(), list(map(greenlet, calls))

        def pause(block: Any, arguments: object) -> None:
            main.switch(block)

        with ExitStack() as stack:
            stack.enter_context(self._placed(_outside(self._model, set(self._blocks))))
            for block in self._blocks:
                stack.enter_context(block.register_forward_pre_hook(pause))
            for run in runs:
                stack.callback(run.throw)  # after an error, it frees what the others hold
            waiting = {run: run.switch() for run in runs}
            while waiting := {run: block for run, block in waiting.items() if not run.dead}:
                block = next(iter(waiting.values()))
                with self._placed([*block.parameters(), *block.buffers()]):
                    for run in [run for run in waiting if waiting[run] is block]:
                        waiting[run] = run.switch()
                        advance()
                yield block

    @contextmanager
    def _placed(self, tensors: Iterable[Any]) -> Iterator[None]:
        stored = [(tensor, tensor.data) for tensor in tensors]
        for tensor, data in stored:
            tensor.data = data.to(self._device, self._dtype if data.is_floating_point() else None)
        try:
            yield
        finally:
            for tensor, data in stored:
                tensor.data = data


def _blocks_of(module: Any) -> Iterator[Any]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        if isinstance(module, _LISTS) and not isinstance(child, _LISTS):
            yield child
        else:
            yield from _blocks_of(child)


def _outside(module: Any, blocks: set[Any]) -> Iterator[Any]:
    yield from module.parameters(recurse=False)
    yield from module.buffers(recurse=False)
    for child in module.children():
        if child not in blocks:
            yield from _outside(child, blocks)
