"""`qtool observe`: runs a model over text, and writes the statistics of its weights' inputs.

A run on a few tokens comes first. It shows which weights are used, which of them share their
input, and after which block an input is complete and can be written.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from qtool.errors import Error, InputError
from qtool.formats.base import Input, Writers
from qtool.formats.statistics import Weight
from qtool.formats.statistics_file import PRODUCTS, SQUARES, TOKENS
from qtool.models.frameworks.corpus import batches
from qtool.models.frameworks.lockstep import Lockstep
from qtool.models.frameworks.models import reason
from qtool.models.frameworks.products import InputSums, Use, Watcher
from qtool.models.frameworks.stored_names import Matrices, stored_weights
from qtool.ops.products import triangle

TRIAL_TOKENS = 32
CPU_BATCH, GPU_BATCH = 1024, 8192  # tokens


class _Done(Exception):
    """The head has its input. Nothing needs the logits."""


@dataclass
class SharedInput:
    """One input, with the first weight that takes it."""

    name: str
    experts: int
    width: int
    sums: dict[int, InputSums] = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)  # of each expert, once it is written


def _is_fast_on_cpu(dtype: Any) -> bool:
    """16 bits take a third of float32's time with instructions for them, and far more without."""
    able: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return dtype == torch.bfloat16 and bool(able.get("avx512_bf16") or able.get("amx_bf16"))


class Observer:
    def __init__(self, model: Any, tokenizer: Any, source: Input, windows: Sequence[Any]) -> None:
        self._model, self._label = model, source.label
        self.device = torch.accelerator.current_accelerator(True) or torch.device("cpu")
        on_cpu = self.device.type == "cpu"
        widened = torch.float32 if on_cpu and not _is_fast_on_cpu(model.dtype) else None
        self._lockstep = Lockstep(model, self.device, widened)
        self._batches = batches(windows, model, tokenizer, CPU_BATCH if on_cpu else GPU_BATCH)
        self.layers: dict[Any, SharedInput] = {}  # by that first weight

        uses: list[Use] = []
        trial = batches([windows[0][:, :TRIAL_TOKENS]], model, tokenizer, TRIAL_TOKENS)
        with self._running(uses.append):
            blocks = list(self._lockstep.run([partial(self._forward, *trial)]))
        self.steps = len(blocks) * len(self._batches)
        self._last_step = {p: step for step, block in enumerate(blocks) for p in block.parameters()}
        head = getattr(model.get_output_embeddings(), "weight", None)
        at_head = [index for index, use in enumerate(uses) if use.weight is head]
        self._head = head if at_head == [len(uses) - 1] else None
        self.weights: list[Weight] = list(
            stored_weights(source.entries.values(), self._matrices(uses))
        )
        needed = {weight.input for weight in self.weights}
        self.layers = {p: layer for p, layer in self.layers.items() if layer.name in needed}

    def run(self, writers: Writers, diagonal: bool, advance: Callable[[], None]) -> None:
        left = dict(self.layers)

        def see(use: Use) -> None:
            if layer := left.get(use.weight):
                if use.expert not in layer.sums:
                    layer.sums[use.expert] = InputSums(layer.width, diagonal, self.device)
                layer.sums[use.expert].add(use.inputs)
            if use.weight is self._head:
                raise _Done

        calls = [partial(self._forward, batch) for batch in self._batches]
        with self._running(see):
            for step, _ in enumerate(self._lockstep.run(calls, advance)):
                for weight in [weight for weight in left if self._last_step.get(weight) == step]:
                    self._write(left.pop(weight), writers)
        for layer in left.values():
            self._write(layer, writers)

    def _matrices(self, uses: Sequence[Use]) -> Iterator[Matrices]:
        """Each weight that text reaches. This fills in `layers`."""
        inputs, turned = defaultdict(list), {use.weight: use.transposed for use in uses}
        for weight, _, expert, x in uses:  # they are all alive, so no address is used twice
            inputs[weight].append((expert, x.data_ptr(), x.numel(), x.stride()[-2:]))
        names = {weight: name for name, weight in self._model.named_parameters()}
        for weight in self._last_step:  # experts that are modules, and that the trial missed
            if weight.ndim == 2 and "expert" in names[weight] and "bias" not in names[weight]:
                turned.setdefault(weight, False)
        shared: dict[object, SharedInput] = {}
        for weight, transposed in turned.items():
            values = weight.data.mT if transposed else weight.data
            values = values[None] if values.ndim == 2 else values
            experts, _, width = values.shape
            key = (experts, width, *inputs.get(weight, [names[weight]]))
            if key not in shared:
                name = names[weight].removesuffix(".weight")
                shared[key] = self.layers[weight] = SharedInput(name, experts, width)
            yield Matrices(names[weight], shared[key].name, values)

    def _forward(self, batch: dict[str, Any]) -> None:
        inputs: dict[str, Any] = {name: tokens.to(self.device) for name, tokens in batch.items()}
        if "use_cache" in inspect.signature(self._model.forward).parameters:
            inputs["use_cache"] = False
        with suppress(_Done):
            self._model(**inputs)

    @contextmanager
    def _running(self, see: Callable[[Use], None]) -> Iterator[None]:
        with ExitStack() as stack:
            if self.device.type == "cuda":  # TF32 holds 16-bit inputs exactly, and sums in float32
                matmul = torch.backends.cuda.matmul
                stack.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
                matmul.allow_tf32 = True
            try:
                with torch.no_grad(), Watcher(see):
                    yield
            except (Error, OSError, MemoryError):
                raise
            except torch.OutOfMemoryError as error:
                raise InputError(
                    f"{self.device} is out of memory: lower --max-tokens, or give --diagonal"
                ) from error
            except Exception as error:
                name = type(self._model).__name__
                raise InputError(
                    f"{self._label}: this {name} does not run on the text: {reason(error)}"
                ) from error

    def _write(self, layer: SharedInput, writers: Writers) -> None:
        products = writers.get(layer.name + PRODUCTS)
        for expert in range(layer.experts):
            sums = layer.sums.pop(expert, None) or InputSums(layer.width, not products, "cpu")
            layer.tokens.append(sums.tokens)
            if not np.isfinite(squares := sums.mean_squares()).all():
                raise InputError(
                    f"{self._label}: the inputs of {layer.name!r} hold NaN or infinity. Check "
                    "the weights before it with qtool inspect"
                )
            writers[layer.name + SQUARES].values.write(expert * layer.width, squares)
            start = expert * triangle(layer.width)
            for piece in sums.mean_products():
                writers[layer.name + PRODUCTS].values.write(start, piece)
                start += piece.size
        writers[layer.name + TOKENS].values.write(0, np.array(layer.tokens, np.int64))
