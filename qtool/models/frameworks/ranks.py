"""The processes of `torchrun`, which share the windows of a text and add up their sums."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import distributed

Item = TypeVar("Item")
PATIENCE = timedelta(hours=2)  # the others wait while the first rank converts a large layer

# A group's threads let go of a tensor some time after its exchange has ended, and one that does so
# while Python exits aborts the process. They stop only when nothing refers to the group any more,
# and some of torch's modules keep the default group for ever. So qtool exchanges its tensors in a
# group of its own, and holds both groups weakly.
_groups: WeakValueDictionary[str, Any] = WeakValueDictionary()


class Ranks:
    """Without torchrun there is one rank, and nothing here does anything."""

    def __init__(self) -> None:
        in_group = "TORCHELASTIC_RUN_ID" in os.environ
        self.own: int = distributed.get_rank() if in_group else 0
        self.count: int = distributed.get_world_size() if in_group else 1

    @property
    def leads(self) -> bool:
        """Whether this is the rank that converts and writes."""
        return self.own == 0

    def share(self, items: Sequence[Item]) -> list[Item]:
        return list(items[self.own :: self.count])

    def add(self, tensors: Iterable[Any]) -> None:
        """Replace each tensor with its sum over the ranks."""
        if self.count > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor, group=_groups["own"])

    def keep_largest(self, tensor: Any) -> None:
        if self.count > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX, group=_groups["own"])

    def copy_from_leader(self, tensor: Any) -> None:
        if self.count > 1:
            distributed.broadcast(tensor, 0, group=_groups["own"])

    def collect(self, value: Item) -> list[Item]:
        """Return each rank's value, in their order."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, group=_groups["own"])
        return values


def join() -> tuple[Ranks, Any]:
    """Join torchrun's other processes, if there are any. Return the ranks, and this device."""
    device = torch.accelerator.current_accelerator(True) or torch.device("cpu")
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return Ranks(), device
    backend = "gloo"
    if device.type == "cuda":
        backend, device = "cpu:gloo,cuda:nccl", torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        distributed.init_process_group(backend, timeout=PATIENCE)
        _groups["default"] = distributed.group.WORLD
    if "own" not in _groups:
        _groups["own"] = distributed.new_group(timeout=PATIENCE)
    return Ranks(), device


@atexit.register
def _leave() -> None:
    """Destroy the groups that qtool made, unless the caller's program has already done so."""
    if "own" in _groups:
        distributed.destroy_process_group(_groups["own"])
    if "default" in _groups and _groups["default"] is distributed.group.WORLD:
        distributed.destroy_process_group()
