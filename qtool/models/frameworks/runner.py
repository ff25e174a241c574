"""A model that is ready to run on its calibration text: loaded, placed, and its layers known."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from qtool.errors import Error, InputError
from qtool.formats.base import listed
from qtool.models.calibration.text import Text
from qtool.models.frameworks import corpus
from qtool.models.frameworks.layers import Layer, Trial
from qtool.models.frameworks.models import load_model, reason
from qtool.models.frameworks.own_text import cache_bytes, write_windows
from qtool.models.frameworks.placement import Placement
from qtool.models.frameworks.ranks import join
from qtool.models.frameworks.samples import LENGTHS, kind_of
from qtool.models.frameworks.text import load_tokenizer, window_length
from qtool.models.frameworks.watcher import Finished, Watcher

TRIAL_TOKENS = 32
CPU_BATCH, GPU_BATCH = 1024, 16384  # tokens


@dataclass(eq=False)
class Batch:
    number: int  # among those of all ranks
    inputs: dict[str, Any]
    routes: list[Any] = field(default_factory=list)  # see Watcher
    # How much each token counts, by a layer's turn, its expert, and the number of the use.
    weights: dict[tuple[int, int, int], Any] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return int(self.inputs["input_ids"].numel())

    def weights_of(self, layer: Layer, expert: int, use: int, tokens: int) -> Any:
        """Return the tokens' weights, or None if no gradient has reached the layer."""
        found = self.weights.get((layer.turn, expert, use))
        if found is not None and len(found) != tokens:  # a router has made another choice
            return found.new_zeros(tokens)
        return found


class Runner:
    def __init__(self, path: str, text: Text, dtype: str = "auto") -> None:
        self.label, (self.ranks, device) = path, join()
        try:
            self.model, missing, _ = load_model(
                path, attention=None, experts_implementation="eager", dtype=dtype
            )
        except InputError as error:
            if os.path.isdir(path):
                raise
            raise InputError(
                f"{error}. Give --model DIR, the checkpoint that it was made from"
            ) from error
        model = self.model.requires_grad_(False)
        if (kind := kind_of(model)) not in LENGTHS:
            raise InputError(f"{path} is a model for {kind}, and qtool calibrates on text alone")
        if (tokenizer := load_tokenizer([path])) is None:
            raise InputError(f"{path} has no tokenizer: copy the model's tokenizer files into it")
        if not text.files and kind != "causal":
            raise InputError(f"{path} is a {kind} model, which writes no text: give it --text FILE")
        self.tokenizer, self.warnings = tokenizer, []
        if missing:
            names = listed(sorted(missing), 3)
            self.warnings.append(f"{path} lacks weights, which are random: {names}")

        self.windows: list[Any] = []  # empty until the model has written them
        if text.files:
            self.windows, whole = corpus.read_windows(text, tokenizer, model.config)
            self.window_count, self.tokens = len(self.windows), sum(map(torch.numel, self.windows))
            if not whole:
                self.warnings.append(
                    f"only the first {text.max_tokens:,} tokens are used: --max-tokens takes more"
                )
        else:
            length = window_length(model.config, min(text.context, text.max_tokens))
            self.window_count = text.max_tokens // length
            self.tokens = self.window_count * length
        self.batches: list[Batch] = []
        self.placement = Placement(model, device)
        self._takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        self.layers, self.steps, self.predicts = self._try_out()

    @property
    def batch_tokens(self) -> int:
        """A GPU's batch takes a small part of its memory, chiefly for the logits."""
        if self.placement.on_cpu:
            return CPU_BATCH
        rows = max(layer.shape[1] for layer in self.layers.values())
        return max(CPU_BATCH, min(GPU_BATCH, self.placement.memory // (64 * rows)))

    @property
    def cache_bytes(self) -> int:
        """How large the KV cache grows while the model writes its text."""
        if self.windows:
            return 0
        return cache_bytes(self.model, self.placement, self.tokens // self.ranks.count)

    def write_text(self, advance: Callable[[int], None]) -> Any:
        """Return the windows that the model writes, as one tensor."""
        shape = self.window_count, self.tokens // self.window_count
        with self.placement.keeping_blocks(), self._experts_together():
            return write_windows(
                self.model, self.tokenizer, self.placement, self.ranks, shape, advance
            )

    def make_batches(self, written: Any | None) -> None:
        """Take this rank's share of the user's windows, or of those that the model has written."""
        if written is not None:
            self.windows = list(written.split(1))
        every = corpus.batches(self.windows, self.model, self.tokenizer, self.batch_tokens)
        self.batches = self.ranks.share([Batch(*numbered) for numbered in enumerate(every)])

    def forward(self, batch: Batch, watcher: Watcher) -> Any:
        """Run the model on a batch, until it ends or the watcher has finished."""
        inputs: dict[str, Any] = {k: v.to(self.placement.device) for k, v in batch.inputs.items()}
        if self._takes_cache:
            inputs["use_cache"] = False
        with suppress(Finished), watcher:
            return self.model(**inputs)

    def not_finite(self) -> InputError:
        """Return the error for predictions that are NaN, with the weights that cause them."""
        broken = [name for name, p in self.model.named_parameters() if not p.isfinite().all()]
        cause = f", as {listed(broken, 2)} holds NaN or infinity" if broken else ""
        return InputError(f"{self.label}: its predictions are not finite{cause}")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Give all work with the model its settings, and turn its failures into errors."""
        device = self.placement.device
        with ExitStack() as stack:
            if device.type == "cuda":  # TF32 holds 16-bit inputs exactly, and sums in float32
                matmul = torch.backends.cuda.matmul
                stack.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
                matmul.allow_tf32 = True
                # cuDNN plans attention anew for each length, which takes most of a text's time.
                cuda = torch.backends.cuda
                stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
                cuda.enable_cudnn_sdp(False)
            try:
                with torch.no_grad():
                    yield
            except (Error, OSError, MemoryError):
                raise
            except torch.OutOfMemoryError as error:
                raise InputError(f"{device} is out of memory: lower --max-tokens") from error
            except Exception as error:
                name = type(self.model).__name__
                raise InputError(
                    f"{self.label}: this {name} does not run on the text: {reason(error)}"
                ) from error

    def _try_out(self) -> tuple[dict[Any, Layer], int, bool]:
        """Return the layers, the number of steps, and whether the model gives logits."""
        made_up = torch.arange(self.tokens // self.window_count) % self.tokenizer.vocab_size
        tokens = self.windows[0] if self.windows else made_up
        window = tokens.reshape(1, -1)[:, :TRIAL_TOKENS]
        [inputs] = corpus.batches([window], self.model, self.tokenizer, TRIAL_TOKENS)
        with self.running():
            trial = Trial(self.model, self.placement.blocks)
            self.placement.entered = lambda hidden: setattr(trial, "residual", hidden)
            output = self.forward(Batch(0, inputs), trial)
        self.placement.entered = lambda hidden: None
        logits = output.get("logits") if isinstance(output, Mapping) else None
        layers = trial.layers()
        if not any(layer.is_multiplied for layer in layers.values()):
            raise InputError(f"{self.label}: the text reaches none of its matrices")
        return layers, trial.steps, logits is not None and logits.shape[-1] > 1

    @contextmanager
    def _experts_together(self) -> Iterator[None]:
        """Let a GPU multiply all experts in one call, while nothing watches them."""
        has_stacks = any(layer.shape[0] > 1 for layer in self.layers.values())
        is_quicker = self.placement.device.type == "cuda" and self.placement.dtype.itemsize == 2
        with ExitStack() as stack:
            if has_stacks and is_quicker:
                with suppress(ValueError):  # the family has no such code
                    self.model.set_experts_implementation("grouped_mm")
                    stack.callback(self.model.set_experts_implementation, "eager")
            yield
