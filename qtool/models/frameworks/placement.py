"""Brings a model's blocks to the device as they are needed. The weights stay on the host too."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil
import torch
from torch.utils.checkpoint import checkpoint

_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict)
FEWEST_BLOCKS = 2  # the one at work, and the next, which the first batches have entered


class Placement:
    """The latest blocks, and what lies outside the blocks, are on `device` and in `dtype`.

    A float16 model runs in float32, as its activations can overflow and its gradients vanish.
    """

    def __init__(self, model: Any, device: Any) -> None:
        self.device, self.on_cpu = device, device.type == "cpu"
        keeps_type = model.dtype == torch.bfloat16 and (not self.on_cpu or _cpu_has_bfloat16())
        self.dtype = torch.bfloat16 if keeps_type else torch.float32
        self.memory = _memory_of(device)
        self.blocks = list(dict.fromkeys(_blocks_of(model)))
        self.entered: Callable[[Any], None] = lambda first_argument: None  # told of each block
        self._converts = model.dtype != self.dtype
        self._originals: dict[Any, Any] = {}
        self._placed: deque[Any] = deque()
        self._capacity = FEWEST_BLOCKS
        outside = list(_outside(model, set(self.blocks)))
        self.outside_bytes = self._bytes(outside)
        self.block_bytes = [self._bytes(block.parameters()) for block in self.blocks]
        self._place(outside)
        for block in self.blocks:
            block.forward = partial(self._run_block, block, block.forward)

    @property
    def whole_model_fits(self) -> bool:
        """Whether all blocks leave enough of the device's memory for the work."""
        stays_in_place = self.on_cpu and not self._converts
        return stays_in_place or self.outside_bytes + sum(self.block_bytes) < self.memory / 3

    @contextmanager
    def keeping_blocks(self) -> Iterator[None]:
        """Keep blocks on the device if all fit, for work that goes through them again and again."""
        self._capacity = len(self.blocks) if self.whole_model_fits else FEWEST_BLOCKS
        try:
            yield
        finally:
            self._capacity = FEWEST_BLOCKS
            self._evict(keep=0)
            if self.device.type == "cuda":  # a growing KV cache leaves pieces of every size behind
                torch.cuda.empty_cache()

    def bring(self, block: Any | None) -> None:
        if block is not None and block not in self._placed:
            self._evict(keep=self._capacity - 1)
            self._place([*block.parameters(), *block.buffers()])
            self._placed.append(block)

    def _run_block(self, block: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            self.bring(block)
            return forward(*args, **kwargs)

        self.entered(args[0] if args else kwargs.get("hidden_states"))
        if torch.is_grad_enabled() and not (self.on_cpu and self.whole_model_fits):
            # The backward pass runs the block again, so neither it nor its activations are kept.
            return checkpoint(run, *args, use_reentrant=False, **kwargs)
        return run(*args, **kwargs)

    def _place(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            data = self._originals.setdefault(tensor, tensor.data)
            converts = self._converts and data.is_floating_point()
            tensor.data = data.to(self.device, self.dtype if converts else None)

    def _evict(self, keep: int) -> None:
        while len(self._placed) > keep:
            block = self._placed.popleft()
            staying = {tensor for other in self._placed for tensor in other.parameters()}
            for tensor in block.parameters():
                if tensor not in staying:
                    tensor.data = self._originals[tensor]

    def _bytes(self, tensors: Iterable[Any]) -> int:
        return sum(tensor.numel() * self.dtype.itemsize for tensor in tensors)


def _cpu_has_bfloat16() -> bool:
    """Return whether the CPU has instructions for bfloat16, without which it is very slow."""
    able: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(able.get("avx512_bf16") or able.get("amx_bf16"))


def _memory_of(device: Any) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)


def _blocks_of(module: Any) -> Iterator[Any]:
    """Yield the members of the outermost lists of modules."""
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
